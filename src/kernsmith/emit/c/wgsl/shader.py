"""Prints a kernel as an entry point of WGSL, whose buffers and sizes are variables of the module."""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.emit.c.function import Function, stored_to
from kernsmith.emit.c.wgsl.dialect import WGSL
from kernsmith.emit.c.wgsl.memory import Page, WordArray, WordBuffers
from kernsmith.ir.errors import ScheduleError
from kernsmith.ir.expr import Apply, Op, walk
from kernsmith.ir.index import Index
from kernsmith.ir.kernel import For, If, Kernel, Let, Statement, Store
from kernsmith.ir.size import Extent, greatest
from kernsmith.targets.atoms import VECTOR_BYTES
from kernsmith.targets.bindings import bindings, page_bytes
from kernsmith.targets.hardware import Gpu

MAX_LINES = 50_000
DIVISION_TURNS = 65  # The most that a division of 64 bits takes, or a remainder of floats.


def turns(body: Sequence[Statement]) -> Extent:
    """The most times that one thread comes to the test of a loop."""
    total: Extent = 0
    for statement in body:
        match statement:
            case For(var, inner, unrolled=unrolled):
                total += var.extent * turns(inner) + (0 if unrolled else var.extent + 1)
            case If(_, inner, otherwise):
                total += turns((*inner, *otherwise))
            case Let(_, _, inner):
                total += turns(inner)
            case Store(_, _, values, lane):
                divisions = [e for e in walk(*values) if isinstance(e, Apply) and e.op in (Op.DIV, Op.REM)]
                loops = sum(e.op is Op.REM if e.dtype.is_float else e.dtype.bits == 64 for e in divisions)
                total += loops * DIVISION_TURNS * (lane.extent if lane else 1)
    return total


class Shader(Function):
    """`number` tells the names of this kernel's variables from those of the module's others."""

    _buffers: WordBuffers

    def __init__(self, kernel: Kernel, gpu: Gpu, number: int) -> None:
        super().__init__(kernel, WGSL, WordBuffers)
        self._gpu, self._prefix = gpu, f"k{number}"
        self._bindings = bindings(kernel.parameters, stored_to(kernel), gpu)

    def text(self, symbol: str) -> str:
        function = super().text(symbol)
        declarations = list(self._buffers.declarations())
        if count := -(-len(self._kernel.sizes) // 4):
            place = f"@group(0) @binding({len(self._bindings)})"
            declarations.insert(0, f"{place} var<uniform> {self._prefix}sizes: array<vec4i, {count}>;")
        return "\n".join([*declarations, function])

    def _parameters(self) -> str:
        return (
            "@builtin(workgroup_id) block: vec3u, @builtin(num_workgroups) blocks: vec3u, "
            "@builtin(local_invocation_index) thread: uint"
        )

    def _size(self, number: int) -> str:
        return f"{self._prefix}sizes[{number // 4}][{number % 4}]"

    def _declare_memory(self) -> None:
        self._place_parameters()
        self._place_shared()
        for tensor, pages in self._buffers.pages.items():
            pages.sort(key=lambda page: page.start)
            self._name(tensor, f"{self._prefix}{tensor.memory.value[0]}")

    def _place_parameters(self) -> None:
        parameters = self._kernel.parameters
        for number, binding in enumerate(self._bindings):
            access = "read_write" if any(piece.written for piece in binding) else "read"
            array = WordArray(f"{self._prefix}binding{number}", f"@group(0) @binding({number}) var<storage, {access}>")
            for piece in binding:
                page = Page(piece.page * page_bytes(self._gpu), array, piece.offset)
                self._buffers.pages.setdefault(parameters[piece.buffer], []).append(page)

    def _place_shared(self) -> None:
        """Tensors that reuse each other's bytes lie in one array, and the others in their own."""
        array, start = None, 0
        for tensor, offset in sorted(self._kernel.shared, key=lambda pair: pair[1]):
            if array is None or offset >= start + array.bytes:
                array, start = WordArray(self._writer.fresh(f"{self._prefix}shared"), "var<workgroup>"), offset
            chunks = max(-(-greatest(tensor.size) * tensor.dtype.bytes // VECTOR_BYTES), 1)
            array.bytes = max(array.bytes, offset - start + chunks * VECTOR_BYTES)
            self._buffers.pages[tensor] = [Page(0, array, offset - start)]

    def _declare_item(self) -> None:
        super()._declare_item()
        item, limit = self._kernel.item, self._gpu.max_grid
        if greatest(item.extent) > limit**2:
            raise ScheduleError(f"a kernel needs {greatest(item.extent)} blocks, and the target allows {limit**2}")
        if greatest(item.extent) > limit:
            # The grid is folded into a rectangle, which may have a few blocks too many.
            test = f"{self._indices.names[item]} >= {self._indices.index(Index.of(item.extent))}"
            self._writer.line(self._writer.only_if(test, "return;"))

    def _hint_unrolling(self, loop: For) -> None:
        """WGSL has no such hint."""

    def _loop(self, loop: For) -> None:
        """An unrolled loop is written out, for the compiler would keep in memory the registers that it indexes."""
        if not loop.unrolled:
            return super()._loop(loop)
        writer, count = self._writer, greatest(loop.var.extent)
        start = len(writer.lines)
        with writer.block(""):
            self._declare(loop.var, "0")
            self._statements(loop.body)
        opening, declaration, *rest = writer.lines[start:]
        if start + count * len(rest) > MAX_LINES:
            raise ScheduleError(f"unrolling {loop.var.name} makes more than {MAX_LINES} lines; unroll less")
        for value in range(1, count):
            writer.lines += [opening, declaration.replace("= 0;", f"= {value};"), *rest]
