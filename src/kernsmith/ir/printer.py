"""Readable text for every form of the IR."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence

from kernsmith.ir.expr import Apply, Const, Dot, Expr, Gathered, Holds, IndexValue, Memory, Op, Operand, Read, Tensor
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Digit, Index, Part, Var
from kernsmith.ir.kernel import Assign, Barrier, For, If, Instruction, Kernel, Let, Prefetch, Shuffle, Statement, Store
from kernsmith.ir.program import Binding, Leaf, Loop, Program, Tree
from kernsmith.ir.size import Dim, Extent, Size, dims_of, resized
from kernsmith.ir.stage import Node, Recurrence, Reducer, Scatter, Stage

_LONGEST_TEXT = 10_000


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


class Printer:
    """Prints with the IR's own names, or `anonymous`ly, so that the text depends on structure alone."""

    def __init__(self, anonymous: bool = False) -> None:
        self._anonymous = anonymous
        self._names: dict[Tensor | Var, str] = {}
        self._dims: dict[Dim, Size] = {}
        self._texts: dict[Expr, str] = {}

    def name(self, thing: Tensor | Var) -> str:
        if self._anonymous:
            return self._names.setdefault(thing, f"{'t' if isinstance(thing, Tensor) else 'i'}{len(self._names)}")
        return thing.name if thing.name.isprintable() else repr(thing.name)

    def extent(self, extent: Extent) -> str:
        if self._anonymous and isinstance(extent, Size):
            for dim in dims_of(extent):
                self._dims.setdefault(dim, Size.of(Dim(f"d{len(self._dims)}<{dim.min}..{dim.max}>", dim.min, dim.max)))
            extent = resized(extent, self._dims)
        return f"({extent})" if " " in str(extent) else str(extent)

    def tensor(self, tensor: Tensor) -> str:
        memory = "" if tensor.memory is Memory.GLOBAL else f" in {tensor.memory.value}"
        swizzle = f" swizzled by {tensor.swizzle}" if tensor.swizzle else ""
        return f"{self.name(tensor)}: {tensor.dtype}[{', '.join(map(self.extent, tensor.shape))}]{memory}{swizzle}"

    def index(self, index: Index) -> str:
        terms = [self._digit(d) + ("" if c == 1 else f"*{self.extent(c)}") for d, c in index.terms.items()]
        if self._anonymous:
            terms.sort()
        return " + ".join(terms + [self.extent(index.offset)] * (index.offset != 0 or not terms)).replace("+ -", "- ")

    def _digit(self, digit: Digit) -> str:
        match digit:
            case Part(form, divisor, modulus):
                text = self.index(form) if form.var else f"({self.index(form)})"
                text += "" if divisor == 1 else f" // {self.extent(divisor)}"
                return f"({text})" if modulus is None else f"({text} % {self.extent(modulus)})"
            case Gathered(value, extent):
                return f"clamp({self.expr(value)}, {self.extent(extent)})"
        assert isinstance(digit, Var)
        return self.name(digit)

    def guard(self, guard: Guard) -> str:
        def condition(index: Index) -> str:
            negative = Index({d: -c for d, c in index.terms.items() if isinstance(c, int) and c < 0}, 0)
            return f"{self.index(negative)} <= {self.index(index + negative)}"

        return " and ".join(map(condition, guard.conditions)) or "True"

    def _element(self, tensors: Sequence[Tensor], indices: Sequence[Index]) -> str:
        return ", ".join(f"{self.name(tensor)}[{', '.join(map(self.index, indices))}]" for tensor in tensors)

    def expr(self, node: Expr) -> str:
        """A long expression prints as its digest, since one that shares its parts can be exponentially long."""
        if node not in self._texts:
            text = self._written_out(node)
            self._texts[node] = text if len(text) < _LONGEST_TEXT else f"e{digest(text)}"
        return self._texts[node]

    def _written_out(self, node: Expr) -> str:
        match node:
            case Const(value, dtype):
                return f"{dtype}({float(value) if dtype.is_float else int(value)})"
            case Operand(position):
                return f"${position}"
            case IndexValue(index):
                return f"({self.index(index)})"
            case Holds(guard):
                return f"({self.guard(guard)})"
            case Read(tensor, indices, guard, fill):
                element = self._element([tensor], indices)
                return element if guard.always else f"({element} if {self.guard(guard)} else {fill + 0})"
            case Apply(Op.CAST, (value,), dtype):
                return f"{dtype}({self.expr(value)})"
            case Apply(Op.BITCAST, (value,), dtype):
                return f"bitcast({self.expr(value)}, {dtype})"
            case Apply(op, args) if not op.value.isalnum():
                return "(" + f" {op.value} ".join(map(self.expr, args)) + ")"
            case Apply(op, args):
                return f"{op.value}({self._exprs(args)})"
            case Dot(atom):
                return f"{atom}({self._exprs(node.children)})"
        return object.__repr__(node)

    def _exprs(self, values: Iterable[Expr]) -> str:
        return ", ".join(map(self.expr, values))

    def _assignment(self, reducer: Reducer | None) -> str:
        if reducer is None:
            return "="
        if reducer.op is not None:
            return f"{reducer.op.value}="
        return f"fold({self._exprs(reducer.results)}; from {self._exprs(reducer.identities)})="

    def _ranges(self, axes: Sequence[Var]) -> str:
        return ", ".join(f"{self.name(axis)} < {self.extent(axis.extent)}" for axis in axes)

    def _condition(self, guard: Guard) -> str:
        return "" if guard.always else f" if {self.guard(guard)}"

    def node(self, node: Node) -> Iterator[str]:
        yield from map(self.tensor, node.outputs)
        match node:
            case Stage(outputs, axes, values, reduce_axes, reducer):
                ranges = self._ranges(axes + reduce_axes)
                element = self._element(outputs, [axis.index for axis in axes])
                yield f"  for {ranges or '()'}: {element} {self._assignment(reducer)} {self._exprs(values)}"
            case Scatter(output, base, axes, indices, value, reducer, guard):
                yield f"  copy of {self.name(base)}, then for {self._ranges(axes)}{self._condition(guard)}:"
                yield f"    {self._element([output], indices)} {self._assignment(reducer)} {self.expr(value)}"
            case Recurrence(_, axes, step, starts, steps, updates):
                yield f"  for {self._ranges(axes) or '()'}:"
                yield from ("    " + line for stage in starts for line in self.node(stage))
                yield f"    for {self._ranges([step])} in order:"
                yield from ("      " + line for stage in steps for line in self.node(stage))
                yield f"      carry {', '.join(map(self.name, updates))}"

    def function(
        self, inputs: Sequence[Tensor], constants: Iterable[Tensor], nodes: Iterable[Node], outputs: Sequence[Tensor]
    ) -> str:
        """A graph or a task. A constant that is also listed as an input keeps its place among them."""
        known = dict.fromkeys(constants)
        lines = [f"{'constant' if t in known else 'input'} {self.tensor(t)}" for t in dict.fromkeys((*inputs, *known))]
        lines += [line for node in nodes for line in self.node(node)]
        return "\n".join([*lines, f"return {', '.join(map(self.name, outputs))}"])

    def _tree(self, tree: Tree) -> Iterator[str]:
        match tree:
            case Loop(var, body, binding):
                marks = [binding.value] * (binding is not Binding.SERIAL)
                marks += ["in order"] * tree.ordered + ["peeled"] * tree.peeled
                marks += [f"in {tree.stages} stages"] * (tree.stages > 1) + ["specialised"] * bool(tree.specialised)
                marks += [f"prefetching {self.name(tensor)} for {outer}" for tensor, outer in tree.prefetched]
                yield f"for {self._ranges([var])}{''.join(f' {mark}' for mark in marks)}:"
                yield from _indented(line for child in body for line in self._tree(child))
            case Leaf(_, targets, indices, values, guard, reducer, _, initial):
                start = f" from {self._exprs(initial)}" if initial else ""
                start += f" by {tree.atom}" if tree.atom else ""
                element = self._element(targets, indices)
                yield f"{element} {self._assignment(reducer)} {self._exprs(values)}{start}{self._condition(guard)}"

    def program(self, program: Program) -> str:
        lines = [f"{'constant' if t in program.constant else 'input'} {self.tensor(t)}" for t in program.inputs]
        written = dict.fromkeys(tensor for leaf in program.leaves for tensor in leaf.targets)
        lines += [f"{'output' if t in program.outputs else 'buffer'} {self.tensor(t)}" for t in written]
        return "\n".join([*lines, *(line for tree in program.body for line in self._tree(tree))])

    def _statements(self, body: Sequence[Statement]) -> Iterator[str]:
        for statement in body:
            match statement:
                case Store(buffers, address, values, lane, mask):
                    lanes = f" for lanes {self._ranges([lane])}" if lane else ""
                    yield f"{self._element(buffers, [address])} = {self._exprs(values)}{lanes}{self._condition(mask)}"
                case For(var, _, starts, stops):
                    limits = [f", from {self.index(i)}" for i in starts] + [f", below {self.index(i)}" for i in stops]
                    yield f"for {self._ranges([var])}{''.join(limits)}:"
                case Let(var, value):
                    yield f"with {self.name(var)} = {self.index(value)}:"
                case If(guard):
                    yield f"if {self.guard(guard)}:"
                case Prefetch(buffer, address):
                    yield f"prefetch {self._element([buffer], [address])}"
                case Barrier(scope):
                    yield f"barrier on {scope.value} memory"
                case Shuffle(distance, (target, source)):
                    yield f"{self.expr(target)} = {self.expr(source)} of lane ^ {distance}"
                case Assign(var, operands):
                    yield f"{self.name(var)} = {self._exprs(operands)}"
                case Instruction(text, _, operands):
                    yield f"{text!r}({self._exprs(operands)})"
            yield from _indented(self._statements(getattr(statement, "body", ())))
            if isinstance(statement, If) and statement.otherwise:
                yield from ("else:", *_indented(self._statements(statement.otherwise)))

    def kernel(self, kernel: Kernel) -> str:
        counters = self._ranges([kernel.item, kernel.thread] if kernel.thread else [kernel.item])
        header = f"kernel({', '.join(map(self.tensor, kernel.parameters))}) for {counters}:"
        buffers = map(self.tensor, (*kernel.registers, *(tensor for tensor, _ in kernel.shared)))
        return "\n".join([header, *_indented([*buffers, *self._statements(kernel.body)])])
