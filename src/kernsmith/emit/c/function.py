"""Prints a kernel's statements as a function with the launch signature of the GPU runtimes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernsmith.emit.c.dialects import Dialect
from kernsmith.emit.c.memory import Buffers, is_packed
from kernsmith.emit.c.ptx import inline_ptx
from kernsmith.emit.c.stores import Values
from kernsmith.emit.c.writer import Writer
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Read, Tensor
from kernsmith.ir.index import Index, Var
from kernsmith.ir.kernel import Assign, Barrier, For, If, Instruction, Kernel, Let, Shuffle, Statement, Store
from kernsmith.ir.size import Size, greatest
from kernsmith.targets.atoms import VECTOR_BYTES, WARP, WORD


def _flattened(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from _flattened((*getattr(statement, "body", ()), *getattr(statement, "otherwise", ())))


def stored_to(kernel: Kernel) -> set[Tensor]:
    return {tensor for s in _flattened(kernel.body) if isinstance(s, Store) for tensor in s.buffers}


class Function:
    def __init__(self, kernel: Kernel, dialect: Dialect, buffers: type[Buffers] = Buffers) -> None:
        self._kernel, self._dialect = kernel, dialect
        self._writer = Writer(dialect, kernel.rough)
        self._values = Values(self._writer, buffers)
        self._indices, self._buffers = self._values.indices, self._values.buffers

    def text(self, symbol: str) -> str:
        kernel, dialect, writer = self._kernel, self._dialect, self._writer
        assert kernel.thread is not None
        with writer.block(f"{dialect.kernel.format(threads=kernel.thread.extent)} {symbol}({self._parameters()})"):
            self._declare_memory()
            for tensor in kernel.registers:
                self._declare_registers(tensor)
            for n, dim in enumerate(kernel.sizes):
                type = self._indices.type(Index.of(Size.of(dim)))
                self._indices.names[dim] = writer.declared(type, self._size(n), "n")
            self._declare_item()
            self._declare(kernel.thread, dialect.thread)
            if kernel.tensor_maps:
                # Counters and descriptors can then live in the registers that a warp shares.
                self._declare(warp := Var("warp", kernel.thread.extent // WARP), dialect.warp)
                self._indices.warps[kernel.thread] = warp.index
            for counter in kernel.counters:
                self._declare(counter, "0", constant=False)
            self._statements(kernel.body)
        return "\n".join(writer.lines)

    def _parameters(self) -> str:
        kernel, dialect, written = self._kernel, self._dialect, stored_to(self._kernel)
        parameters = [
            f"{self._pointer(tensor)} {dialect.restrict} {self._name(tensor, 'g')}"
            if tensor in written
            # The compiler is free to load what is read-only and restricted early, ahead of the wait for it.
            else f"const {self._pointer(tensor)} {dialect.restrict * (not kernel.overlapped)} {self._name(tensor, 'g')}"
            for tensor in kernel.parameters
        ]
        parameters += [f"{dialect.types[DType.INT64]} size{n}" for n in range(len(kernel.sizes))]
        parameters += [f"{dialect.tensor_map} map{n}" for n in range(len(kernel.tensor_maps))]
        return ", ".join(parameters)

    def _size(self, number: int) -> str:
        return f"size{number}"

    def _name(self, tensor: Tensor, prefix: str) -> str:
        return self._buffers.names.setdefault(tensor, self._writer.fresh(prefix))

    def _pointer(self, tensor: Tensor) -> str:
        return f"{self._dialect.qualifiers[tensor.memory]}{self._writer.type(tensor.dtype, in_memory=True)}*"

    def _declare_memory(self) -> None:
        kernel, writer = self._kernel, self._writer
        if kernel.shared:
            writer.line(self._dialect.shared.format(chunks=max(-(-kernel.shared_bytes // VECTOR_BYTES), 1)))
        for tensor, offset in kernel.shared:
            pointer = self._pointer(tensor)
            writer.line(f"{pointer} const {self._name(tensor, 's')} = ({pointer})(shared + {offset // VECTOR_BYTES});")

    def _declare_registers(self, tensor: Tensor) -> None:
        dialect, name, count = self._dialect, self._name(tensor, "r"), max(greatest(tensor.size), 1)
        if is_packed(tensor):
            words = -(-count * tensor.dtype.bytes // WORD)
            self._writer.line(dialect.zeroed_array.format(type="uint", name=name, count=words))
        else:
            self._writer.line(dialect.array.format(type=self._writer.type(tensor.dtype), name=name, count=count))

    def _declare_item(self) -> None:
        self._declare(self._kernel.item, self._dialect.item)

    def _declare(self, var: Var, text: str, constant: bool = True) -> None:
        self._indices.names[var] = self._writer.declared(self._indices.type(Index.of(var.extent)), text, "i", constant)

    def _statements(self, body: Sequence[Statement]) -> None:
        writer, indices, values = self._writer, self._indices, self._values
        for statement in body:
            values.start()
            match statement:
                case Store():
                    values.store(statement)
                case For():
                    self._loop(statement)
                case Let(var, index, inner):
                    self._declare(var, indices.index(index))
                    if index.var in indices.warps:
                        indices.warps[var] = indices.warps[index.var]
                    self._statements(inner)
                case If(guard, inner, otherwise):
                    with writer.block(f"if ({indices.guard(guard)})"):
                        self._statements(inner)
                    if otherwise:
                        with writer.block("else"):
                            self._statements(otherwise)
                case Barrier(scope, _, shared_only):
                    writer.line(self._dialect.shared_barrier if shared_only else self._dialect.barriers[scope])
                case Assign(var, (value,)):
                    writer.line(f"{indices.names[var]} = {values.integer(value)};")
                case Shuffle(distance, (Read(tensor, (address,)), source)):
                    moved = self._dialect.shuffle.format(value=values.value(source), distance=distance)
                    writer.line(self._buffers.store(tensor, address, f"({writer.type(tensor.dtype)}){moved}"))
                case Instruction():
                    writer.line(inline_ptx(statement, values))

    def _loop(self, loop: For) -> None:
        writer, indices = self._writer, self._indices
        limits = [[Index.of(0), *loop.starts], [Index.of(loop.var.extent), *loop.stops]]
        type, ends = indices.type(*limits[0], *limits[1]), []
        for (first, *others), tighter in zip(limits, "><", strict=True):
            end = indices.index(first)
            for other in others:
                end, text = writer.named(type, end), writer.named(type, indices.index(other))
                end = writer.named(type, writer.choice(f"{text} {tighter} {end}", text, end))
            ends.append(end)
        self._hint_unrolling(loop)
        name = indices.names[loop.var] = writer.fresh("i")
        counter = self._dialect.variable.format(type=type, name=name, value=ends[0])
        with writer.block(f"for ({counter} {name} < {ends[1]}; {name}++)"):
            self._statements(loop.body)

    def _hint_unrolling(self, loop: For) -> None:
        # The compiler may unroll an innermost loop as it sees fit, and no other.
        if loop.unrolled or any(not isinstance(s, Store | If) for s in _flattened(loop.body)):
            self._writer.line("#pragma unroll" if loop.unrolled else "#pragma unroll 1")
