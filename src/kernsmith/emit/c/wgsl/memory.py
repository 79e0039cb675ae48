"""Accesses to memory in a language with no pointers: each goes through a small function over arrays of words.

An array's elements are as wide as its narrowest access, which is known only once the kernel is printed. Where less
than a word is stored they are atomic, since other threads may be storing the rest of that word.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from kernsmith.emit.c.indices import Indices
from kernsmith.emit.c.memory import Buffers, words_type
from kernsmith.emit.c.operations import bitcast
from kernsmith.emit.c.writer import Writer, unsigned
from kernsmith.ir.expr import Memory, Tensor
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index
from kernsmith.ir.size import greatest
from kernsmith.targets.atoms import VECTOR_BYTES, WORD


@dataclass(eq=False)
class WordArray:
    """A variable of the module. A binding has no `bytes` of its own."""

    name: str
    attributes: str
    bytes: int = 0
    width: int = VECTOR_BYTES // WORD
    atomic: bool = False

    def declaration(self) -> str:
        element = "atomic<uint>" if self.atomic else words_type(self.width)
        count = f", {self.bytes // (self.width * WORD)}" if self.bytes else ""
        return f"{self.attributes} {self.name}: array<{element}{count}>;"


class Page(NamedTuple):
    """A tensor's bytes from `start` lie in an array from `offset`."""

    start: int
    array: WordArray
    offset: int


class _Verb(Enum):
    LOAD = "load"
    STORE = "store"
    PATCH = "patch"  # Stores less than a word.


class WordBuffers(Buffers):
    """Registers are plain arrays, as in C. Every other tensor must be given `pages`."""

    def __init__(self, writer: Writer, indices: Indices) -> None:
        super().__init__(writer, indices)
        self.pages: dict[Tensor, list[Page]] = {}
        self._accessors: dict[str, tuple[Tensor, _Verb, int]] = {}

    def place(self, tensor: Tensor, address: Index) -> str:
        place = super().place(tensor, address)
        if address.within(greatest(tensor.size)):
            return place
        # A constant index outside an array is refused, even in a branch that is never taken.
        return place.replace("[", "[at_run_time(", 1)[:-1] + ")]"

    def guarded(self, tensor: Tensor, address: Index, guard: Guard, fill: str) -> str:
        element, writer = self.load(tensor, address), self._writer
        if guard.always:
            return element
        name = writer.declared(writer.type(tensor.dtype), fill, constant=False)
        writer.line(writer.only_if(self._indices.guard(guard), f"{name} = {element};"))
        return name

    def load(self, tensor: Tensor, address: Index) -> str:
        if tensor.memory is Memory.REGISTER:
            return super().load(tensor, address)
        dtype = tensor.dtype
        if dtype.bytes < WORD:
            return self.unpacked(self._run(tensor, address, 1), self._shift(tensor, address), dtype)
        return bitcast(self._writer, self._run(tensor, address, dtype.bytes // WORD), unsigned(dtype), dtype)

    def store(self, tensor: Tensor, address: Index, value: str) -> str:
        if tensor.memory is Memory.REGISTER:
            return super().store(tensor, address, value)
        dtype = tensor.dtype
        verb, bits = (
            _Verb.PATCH if dtype.bytes < WORD else _Verb.STORE,
            bitcast(self._writer, value, dtype, unsigned(dtype)),
        )
        return f"{self._call(tensor, address, verb, max(dtype.bytes // WORD, 1), bits)};"

    def _run(self, tensor: Tensor, address: Index, count: int) -> str:
        if tensor.memory is Memory.REGISTER:
            return super()._run(tensor, address, count)
        return self._call(tensor, address, _Verb.LOAD, count)

    def store_words(self, tensor: Tensor, address: Index, words: Sequence[str]) -> str:
        if tensor.memory is Memory.REGISTER:
            return super().store_words(tensor, address, words)
        return f"{self._call(tensor, address, _Verb.STORE, len(words), self._vector(words))};"

    def _call(self, tensor: Tensor, address: Index, verb: _Verb, count: int, *value: str) -> str:
        for page in self.pages[tensor]:
            page.array.width = min(page.array.width, count)
            page.array.atomic |= verb is _Verb.PATCH
        name = f"{verb.value}{count}_{self.names[tensor]}"
        self._accessors[name] = tensor, verb, count
        return f"{name}({', '.join([self._position(tensor, address), *value])})"

    def declarations(self) -> Iterator[str]:
        """The arrays and the functions that the accesses so far need."""
        arrays = (page.array for tensor, _, _ in self._accessors.values() for page in self.pages[tensor])
        yield from (array.declaration() for array in dict.fromkeys(arrays))
        yield from (self._accessor(name, *access) for name, access in self._accessors.items())

    def _accessor(self, name: str, tensor: Tensor, verb: _Verb, count: int) -> str:
        size, type, pages = tensor.dtype.bytes, words_type(count), self.pages[tensor]
        signature = f"(i: int) -> {type}" if verb is _Verb.LOAD else f"(i: int, v: {type})"
        lines = [f"let word = i{ {1: ' >> 2', 2: ' >> 1', 4: '', 8: ' * 2'}[size] };"]
        if verb is _Verb.PATCH:
            lines += [f"let shift = uint(i & {WORD // size - 1}) * {8 * size}u;", f"let ones = {256**size - 1}u;"]
        for page, following in zip(pages, [*pages[1:], None], strict=True):
            access = _access(page, verb, count)
            ending = "" if verb is _Verb.LOAD else " return;"
            lines.append(f"if (word < {following.start // WORD}) {{ {access}{ending} }}" if following else access)
        return f"fn {name}{signature} {{ {' '.join(lines)} }}"


def _access(page: Page, verb: _Verb, count: int) -> str:
    """The statements that load or store `count` words at `word`."""
    array, width = page.array, page.array.width
    first = "word" if width == 1 else f"(word >> {width.bit_length() - 1})"
    steps = ((page.offset - page.start) // (WORD * width) + n for n in range(count // width))
    places = [f"{array.name}[{first}{f' + {step}' if step else ''}]" for step in steps]
    if verb is _Verb.PATCH:
        return f"atomicAnd(&{places[0]}, ~((ones ^ v) << shift)); atomicOr(&{places[0]}, v << shift);"
    if verb is _Verb.LOAD:
        parts = (f"atomicLoad(&{place})" if array.atomic else place for place in places)
        return f"return {words_type(count)}({', '.join(parts)});"
    values = [f"v.{'xyzw'[n : n + width]}" for n in range(0, count, width)] if count > width else ["v"]
    store = "atomicStore(&{}, {});" if array.atomic else "{} = {};"
    return " ".join(map(store.format, places, values))
