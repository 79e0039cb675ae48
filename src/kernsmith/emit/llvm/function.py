"""Prints a kernel's statements as a function with the launch signature of the CPU runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from kernsmith.emit.llvm.dots import dot_product
from kernsmith.emit.llvm.indices import Indices, integer
from kernsmith.emit.llvm.memory import Buffers
from kernsmith.emit.llvm.operations import operation
from kernsmith.emit.llvm.writer import Scope, Value, Writer, constant, element_of, suffix
from kernsmith.ir.expr import Apply, Const, Dot, Expr, Holds, IndexValue, Op, Read, walk
from kernsmith.ir.index import Var
from kernsmith.ir.kernel import For, If, Kernel, Let, Prefetch, Statement, Store
from kernsmith.ir.size import greatest
from kernsmith.targets.dots import DOTS
from kernsmith.targets.hardware import Cpu

_LONG = 56  # Operations. Skipping so many repays a branch that goes wrong now and then.


def llvm_module(kernels: Mapping[str, Kernel], cpu: Cpu) -> str:
    declarations: dict[str, str] = {}
    functions = [_Function(kernel, declarations).text(symbol) for symbol, kernel in kernels.items()]
    # Without these, LLVM splits 512-bit vectors in two on most processors that have them.
    width = 8 * cpu.vector_bytes
    attributes = f'attributes #0 = {{ nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}" }}'
    return "\n".join([*functions, *declarations.values(), attributes, ""])


def _is_long(value: Expr, beside: Sequence[Expr]) -> bool:
    """Whether a value is much arithmetic, and nothing else, on what the others compute anyway."""
    if not isinstance(value, Apply) or len(parts := set(walk(value))) < _LONG:
        return False
    own = [part for part in parts.difference(walk(*beside)) if not isinstance(part, Const)]
    return len(own) >= _LONG and all(isinstance(part, Apply) for part in own)


class _Function:
    def __init__(self, kernel: Kernel, declarations: dict[str, str]) -> None:
        self._kernel = kernel
        self._writer = Writer(declarations)
        self._indices = Indices(self._writer, self._value)
        self._buffers = Buffers(self._writer, self._indices)
        self._values: dict[int, Value] = {}

    def text(self, symbol: str) -> str:
        kernel, writer, bases = self._kernel, self._writer, self._buffers.bases

        def slot(array: str, element: str, position: int) -> Value:
            address = writer.effect(f"getelementptr {element}, ptr %{array}, i64 {position}", "ptr")
            return writer.effect(f"load {element}, {address}", element)

        for tensor in kernel.registers:
            element = element_of(tensor.dtype, in_memory=True)
            bases[tensor] = writer.effect(f"alloca [{greatest(tensor.size)} x {element}], align 64", "ptr")
        for tensor, offset in kernel.shared:
            bases[tensor] = writer.effect(f"getelementptr i8, ptr %scratch, i64 {offset}", "ptr")
        bases.update({tensor: slot("buffers", "ptr", n) for n, tensor in enumerate(kernel.parameters)})
        self._indices.counters.update({dim: slot("sizes", "i64", n) for n, dim in enumerate(kernel.sizes)})
        self._loop(kernel.item, Value("%begin", "i64"), Value("%end", "i64"), kernel.body)
        header = f"define void @{symbol}(ptr %buffers, ptr %sizes, ptr noalias %scratch, i64 %begin, i64 %end) #0 {{"
        return "\n".join([header, *writer.scopes[0].lines, "  ret void", "}"])

    def _value(self, node: Expr) -> Value:
        if (value := self._values.get(id(node))) is not None:
            return value
        match node:
            case Read():
                value = self._buffers.load(node)
            case Apply(Op.SELECT, (condition, then, otherwise)) if _is_long(otherwise, beside=(condition, then)):
                value = self._skipping(self._value(condition), self._value(then), otherwise)
            case Apply(_, args):
                value = operation(self._writer, node, [self._value(arg) for arg in args])
            case Dot(atom, total, first, second):
                assert self._indices.lane is not None
                running = self._writer.widened(self._value(total), greatest(self._indices.lane.extent))
                words = [self._buffers.words(operand, DOTS[atom].terms) for operand in (first, second)]
                value = dot_product(self._writer, node, running, words)
            case Const(number, dtype):
                value = constant(number, dtype)
            case Holds(guard):
                value = self._indices.guard(guard)
            case IndexValue(index):
                value = self._writer.converted("sext", self._indices.index(index), "i64")
            case _:
                raise TypeError(f"no instruction for {node!r}")
        self._values[id(node)] = value
        return value

    def _skipping(self, test: Value, then: Value, otherwise: Expr) -> Value:
        """A choice whose second value is computed only if some lane wants it."""
        writer = self._writer
        if test.level < writer.level:  # It may all be lifted out of this loop, which is better still.
            return writer.select(test, then, self._value(otherwise))
        name, outer, known, least = writer.fresh("long"), writer.scopes[-1], dict(self._values), writer.least_level
        everywhere = test
        if test.lanes:
            everywhere = writer.effect(writer.call_text(f"llvm.vector.reduce.and.{suffix(test)}", "i1", test), "i1")
        writer.scopes.append(Scope(name))
        writer.least_level = writer.level
        chosen = writer.select(test, then, self._value(otherwise))
        scope, self._values, writer.least_level = writer.scopes.pop(), known, least
        then, before, after = writer.widened(then, chosen.lanes), outer.block, f"{name}.after"
        outer.lines += [f"  br {everywhere}, label %{after}, label %{name}", f"{name}:", *scope.lines]
        outer.lines += [f"  br label %{after}", f"{after}:"]
        outer.block = after
        sources = f"[{then.text}, %{before}], [{chosen.text}, %{scope.block}]"
        return writer.effect(f"phi {chosen.type} {sources}", chosen.element, chosen.lanes)

    def _statements(self, body: Sequence[Statement]) -> None:
        writer, indices = self._writer, self._indices
        for statement in body:
            self._values.clear()
            match statement:
                case Store(buffers, address, values, lane, mask):
                    indices.lane = lane
                    for buffer, value in zip(buffers, [self._value(value) for value in values], strict=True):
                        self._buffers.store(buffer, address, value, mask)
                    indices.lane = None
                case For(var, inner, starts, stops):
                    start = reduce(partial(writer.intrinsic, "smax"), map(indices.index, starts), integer(0))
                    stop = reduce(
                        partial(writer.intrinsic, "smin"), map(indices.index, stops), indices.extent(var.extent)
                    )
                    self._loop(var, start, stop, inner)
                case Let(var, index, inner):
                    indices.counters[var] = indices.index(index)
                    self._buffers.forget()
                    self._statements(inner)
                case If(guard, inner, otherwise):
                    self._branch(indices.guard(guard), inner, otherwise)
                case Prefetch(buffer, address):
                    # For reading, into the second-level cache, as data.
                    hint = self._buffers.pointer(buffer, address), "i32 0", "i32 2", "i32 1"
                    writer.line("  " + writer.call_text("llvm.prefetch.p0", "void", *hint))

    def _scope(self, label: str, body: Sequence[Statement]) -> Scope:
        self._writer.scopes.append(Scope(label))
        self._buffers.forget()
        self._statements(body)
        self._buffers.forget()
        return self._writer.scopes.pop()

    def _loop(self, var: Var, start: Value, stop: Value, body: Sequence[Statement]) -> None:
        writer = self._writer
        head, outer = writer.fresh("loop"), writer.scopes[-1]
        counter, after = f"%{head}.i", f"{head}.after"
        runs = writer.binary("icmp slt", start, stop)
        self._indices.counters[var] = Value(counter, "i64", 0, writer.level + 1)
        scope = self._scope(head, body)
        outer.lines += [
            f"  br {runs}, label %{head}, label %{after}",
            f"{head}:",
            f"  {counter} = phi i64 [{start.text}, %{outer.block}], [{counter}.next, %{scope.block}]",
            *scope.lines,
            f"  {counter}.next = add nuw nsw i64 {counter}, 1",
            f"  {counter}.more = icmp ne i64 {counter}.next, {stop.text}",
            f"  br i1 {counter}.more, label %{head}, label %{after}",
            f"{after}:",
        ]
        outer.block = after

    def _branch(self, test: Value, then: Sequence[Statement], otherwise: Sequence[Statement]) -> None:
        name, outer = self._writer.fresh("if"), self._writer.scopes[-1]
        arms = {
            label: self._scope(label, body) for label, body in ((f"{name}.then", then), (f"{name}.else", otherwise))
        }
        outer.lines.append(f"  br {test}, label %{name}.then, label %{name}.else")
        for label, scope in arms.items():
            outer.lines += [f"{label}:", *scope.lines, f"  br label %{name}.after"]
        outer.lines.append(f"{name}.after:")
        outer.block = f"{name}.after"
