"""Prints accesses to tensors: by element, or by aligned runs of 32-bit words.

Registers hold small elements packed into words, as memory does, so that a vector passes through them untouched.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernsmith.emit.c.indices import Indices
from kernsmith.emit.c.operations import bitcast, constant
from kernsmith.emit.c.writer import Writer, unsigned
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Memory, Read, Tensor
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Index, Var
from kernsmith.ir.size import greatest, product
from kernsmith.targets.atoms import VECTOR_BYTES, WORD

BANKS = 128  # The bytes of one row of shared memory's banks.


def is_packed(tensor: Tensor) -> bool:
    return tensor.memory is Memory.REGISTER and tensor.dtype.bytes < WORD


def words_type(count: int) -> str:
    return "uint" if count == 1 else f"uint{count}"


def run_length(tensor: Tensor, address: Index, lane: Var) -> int:
    """How many lanes one access to words serves; zero where elements must be taken one by one."""
    sizes = (VECTOR_BYTES, VECTOR_BYTES // 2, WORD) if tensor.memory is not Memory.REGISTER else (WORD,)
    runs = (size // tensor.dtype.bytes for size in sizes if tensor.dtype.bytes <= WORD)
    return next((n for n in runs if n > 1 and greatest(lane.extent) % n == 0 and address.is_aligned_run(lane, n)), 0)


class Buffers:
    def __init__(self, writer: Writer, indices: Indices) -> None:
        self.names: dict[Tensor, str] = {}
        self._writer = writer
        self._indices = indices

    def place(self, tensor: Tensor, address: Index) -> str:
        """The element as something to assign to, or to take the address of; of packed registers, its word."""
        name = self.names[tensor]
        if is_packed(tensor):
            address //= WORD // tensor.dtype.bytes
        elif tensor.memory is Memory.CLUSTER:
            part = product(tensor.shape[1:])
            type, owner = self._writer.type(tensor.dtype, in_memory=True), self._indices.index(address // part)
            name = f"(({type}*)in_block({name}, {owner}))"
            address %= part
        return f"{name}[{self._position(tensor, address)}]"

    def _position(self, tensor: Tensor, address: Index) -> str:
        """Within a row of a swizzle, a chunk's number is xor-ed with the number of its row of banks."""
        if not tensor.swizzle:
            return self._indices.index(address)
        chunk, row = VECTOR_BYTES // tensor.dtype.bytes, tensor.swizzle // tensor.dtype.bytes
        turn = address // (BANKS // tensor.dtype.bytes) % (row // chunk) * chunk
        if turn == ZERO or tensor.memory not in (Memory.SHARED, Memory.CLUSTER):
            return self._indices.index(address)
        start, within, turned = (self._indices.index(i) for i in (address // row * row, address % row, turn))
        return f"{start} + (({within}) ^ ({turned}))"

    def _shift(self, tensor: Tensor, address: Index) -> str:
        bits = self._indices.index(address % (WORD // tensor.dtype.bytes) * tensor.dtype.bits)
        return self._writer.dialect.shift_count.format(f"({bits})")

    def load(self, tensor: Tensor, address: Index) -> str:
        text = self.place(tensor, address)
        if is_packed(tensor):
            return self.unpacked(text, self._shift(tensor, address), tensor.dtype)
        return f"({text} != 0)" if tensor.dtype is DType.BOOL else text

    def guarded(self, tensor: Tensor, address: Index, guard: Guard, fill: str) -> str:
        element = self.load(tensor, address)
        return element if guard.always else f"({self._indices.guard(guard)} ? {element} : {fill})"

    def store(self, tensor: Tensor, address: Index, value: str) -> str:
        place = self.place(tensor, address)
        if is_packed(tensor):
            shift = self._shift(tensor, address)
            kept = f"{place} & ~({2**tensor.dtype.bits - 1}u << {shift})"
            value = f"({kept}) | ({self.packed([value], tensor.dtype)} << {shift})"
        return f"{place} = {value};"

    def unpacked(self, word: str, shift: str, dtype: DType) -> str:
        if dtype.bytes == WORD:
            return bitcast(self._writer, word, DType.UINT32, dtype)
        bits = self._writer.converted(f"({word} >> {shift})", DType.UINT32, unsigned(dtype))
        return f"({bits} != 0)" if dtype is DType.BOOL else bitcast(self._writer, bits, unsigned(dtype), dtype)

    def packed(self, values: Sequence[str], dtype: DType) -> str:
        """The word that holds these elements, the first in its lowest bits."""
        parts = [self._writer.cast("uint", bitcast(self._writer, value, dtype, unsigned(dtype))) for value in values]
        return "(" + " | ".join(f"({part} << {n * dtype.bits})" if n else part for n, part in enumerate(parts)) + ")"

    def _run(self, tensor: Tensor, address: Index, count: int) -> str:
        """A run of words, as one value."""
        place = self.place(tensor, address)
        if is_packed(tensor):
            return place
        return f"*({self._writer.dialect.qualifiers[tensor.memory]}{words_type(count)}*)&{place}"

    def _vector(self, words: Sequence[str]) -> str:
        return self._writer.dialect.words.format(count=len(words), items=", ".join(words)) if words[1:] else words[0]

    def load_words(self, access: Read, lane: Var) -> list[str]:
        """The words of an aligned run. One that is masked in part is loaded by elements."""
        dtype, writer, (address,) = access.dtype, self._writer, access.indices
        lanes, each = greatest(lane.extent), WORD // dtype.bytes
        type, place = (
            words_type(lanes // each),
            self._run(access.tensor, address.substituted({lane: ZERO}), lanes // each),
        )
        if access.guard.always:
            name = writer.named(type, place)
        else:
            fill = constant(writer, access.fill, dtype)
            filled = self._vector([self.packed([fill] * each, dtype)] * (lanes // each))
            name = writer.declared(type, filled, constant=False)
            branches = [(access.guard.everywhere({lane}), place)]
            if lane in access.guard.variables:
                places = ({lane: Index.of(number)} for number in range(lanes))
                items = [
                    self.guarded(access.tensor, address.substituted(p), access.guard.substituted(p), fill)
                    for p in places
                ]
                words = [self.packed(items[n : n + each], dtype) for n in range(0, lanes, each)]
                branches.append((access.guard.somewhere({lane}), self._vector(words)))
            cases = (writer.only_if(self._indices.guard(guard), f"{name} = {text};") for guard, text in branches)
            writer.line(" else ".join(cases))
        return [f"{name}.{field}" for field in "xyzw"[: lanes // each]] if lanes > each else [name]

    def store_words(self, tensor: Tensor, address: Index, words: Sequence[str]) -> str:
        return f"{self._run(tensor, address, len(words))} = {self._vector(words)};"
