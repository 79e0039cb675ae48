"""Prints loads and stores: scalar, contiguous, strided or gathered, each with or without a guard."""

from __future__ import annotations

import numpy as np

from kernsmith.emit.llvm.indices import Indices, integer
from kernsmith.emit.llvm.writer import Value, Writer, constant, element_of, suffix
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Const, Expr, Memory, Number, Read, Tensor, gathers, substituted
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import ZERO, Index, Part, Var
from kernsmith.ir.size import Extent, ceil_div, greatest, least

ZERO_BYTES = 1 << 16
ZEROS = f"@zeros = internal global [{ZERO_BYTES} x i8] zeroinitializer, align 64"


class Buffers:
    def __init__(self, writer: Writer, indices: Indices) -> None:
        self.bases: dict[Tensor, Value] = {}
        self._writer = writer
        self._indices = indices
        self._loaded: dict[Tensor, dict[tuple[Read, int], Value]] = {}
        self._origins: dict[tuple[Value, Tensor, Index], Value] = {}
        self._views: dict[Tensor, dict[int, Tensor]] = {}
        self._anchors: dict[tuple[Tensor, Guard, Index], Extent] = {}

    def forget(self) -> None:
        """Called where control flow joins or splits, past which earlier loads are not reused."""
        self._loaded.clear()
        self._origins.clear()

    def _offset(self, pointer: Value, tensor: Tensor, by: Value) -> Value:
        if by.text == "0":
            return pointer
        text = f"getelementptr {element_of(tensor.dtype, in_memory=True)}, {pointer}, {by}"
        return self._writer.pure(text, "ptr", max(pointer.lanes, by.lanes), pointer, by)

    def pointer(self, tensor: Tensor, address: Index, base: Value | None = None) -> Value:
        pointer = base or self.bases[tensor]
        if (lane := self._indices.lane) is not None and lane in address.variables:
            shared, own = address.separated({lane})
            return self._offset(self.pointer(tensor, shared, base), tensor, self._indices.index(own))
        # Unrolled neighbours differ only in their offsets. A gathered digit can change with a store.
        key = pointer, tensor, Index(address.terms, 0)
        if key not in self._origins or any(gathers(address)):
            for _, term in self._indices.terms(address):
                pointer = self._offset(pointer, tensor, term)
            self._origins[key] = pointer
        return self._offset(self._origins[key], tensor, self._indices.extent(address.offset))

    def _shape(self, address: Index) -> tuple[int, Extent | None, Index]:
        """The lanes that an address has, the stride between them if it is even, and the first lane's address."""
        lane = self._indices.lane
        if lane is None or lane not in address.variables:
            return 0, 0, address
        stride = address.stride(lane)
        return greatest(lane.extent), stride, address if stride is None else address.substituted({lane: ZERO})

    def load(self, access: Read) -> Value:
        lane = self._indices.lane
        key = access, greatest(lane.extent) if lane is not None and lane in access.variables else 0
        loaded = self._loaded.setdefault(access.tensor, {})
        # A gathered address can change with a store to another tensor.
        if key not in loaded or access.children:
            value = self._load(access)
            loaded[key] = self._writer.converted("trunc", value, "i1") if access.dtype is DType.BOOL else value
        return loaded[key]

    def words(self, start: Expr, count: int) -> Value:
        """So many elements from a read's on, as one integer. A read that its guard has settled is a constant."""
        word = DType.of(f"uint{count * start.dtype.bits}")

        def repeated(number: Number) -> int:
            return int(np.full(count, number, start.dtype.numpy).view(word.numpy)[0])

        if isinstance(start, Const):
            return constant(repeated(start.value), word)
        assert isinstance(start, Read)
        tensor, views = start.tensor, self._views.setdefault(start.tensor, {})
        view = views.setdefault(count, Tensor(tensor.name, (tensor.size // count,), word, tensor.memory))
        self.bases[view] = self.bases[tensor]
        return self.load(Read(view, (start.indices[0] // count,), start.guard, repeated(start.fill)))

    def _load(self, access: Read) -> Value:
        writer, tensor, (address,) = self._writer, access.tensor, access.indices
        lanes, stride, first = self._shape(address)
        if stride == -1 and (lane := self._indices.lane) is not None:
            forwards = substituted(access, {lane: lanes - 1 - lane.index})
            if isinstance(forwards, Read):
                value = self._load(forwards)
                return writer.shuffled(value, value, list(reversed(range(lanes))))
        if access.guard.always and tensor.memory is Memory.REGISTER and (column := self._column(tensor, address)):
            return column
        if stride is None and (repeated := self._repeated(access)):
            return repeated
        if access.guard.always and stride is not None:
            return self._strided(tensor, self.pointer(tensor, first), lanes, stride)
        fill = constant(access.fill, tensor.dtype, in_memory=True)
        test = Value("true", "i1") if access.guard.always else self._indices.guard(access.guard)
        if stride is not None and address.within(tensor.size) and (test.lanes or tensor.memory is Memory.REGISTER):
            return writer.select(test, self._strided(tensor, self.pointer(tensor, first), lanes, stride), fill)
        if test.lanes and not lanes:
            # One element, which some lanes want: far quicker loaded once than gathered.
            element = self._load(Read(tensor, (address,), Guard.inside([address], [tensor.size])))
            return writer.select(test, element, fill)
        if not test.lanes and isinstance(stride, int) and 0 <= stride * lanes * tensor.dtype.bytes < ZERO_BYTES // 2:
            value = self._strided(tensor, self._or_zeros(access, first, test), lanes, stride)
            return value if access.fill == 0 else writer.select(test, value, fill)
        lanes = max(lanes, test.lanes, 1)
        test = writer.widened(test, lanes)
        if stride not in (1, 2):
            return self._masked("gather", tensor, writer.widened(self.pointer(tensor, address), lanes), test, fill)
        # A load with no lane in use is harmless anywhere, but very slow where there is no page.
        uniform, _ = access.guard.separated({self._indices.lane} if self._indices.lane else set())
        start = (
            self.pointer(tensor, first)
            if uniform.always
            else self._or_zeros(access, first, self._indices.guard(uniform))
        )
        if stride == 1:
            return self._masked("load", tensor, start, test, fill)
        # Far quicker than a gather: load twice the lanes, with every other one masked.
        spread = [lanes if lane % 2 else lane // 2 for lane in range(2 * lanes)]
        wide = self._masked(
            "load", tensor, start, writer.shuffled(test, Value("zeroinitializer", "i1", lanes), spread), fill
        )
        return writer.shuffled(wide, wide, list(range(0, 2 * lanes, 2)))

    def _repeated(self, access: Read) -> Value | None:
        """Neighbouring elements that each fill several lanes, as one shorter load."""
        lane = self._indices.lane
        assert lane is not None
        shared, own = access.indices[0].separated({lane})
        match list(own.terms.items()):
            case [(Part(form, int(times), None), 1)] if (
                form.var is lane and isinstance(lane.extent, int) and times < lane.extent
            ):
                pass
            case _:
                return None
        short = Var(lane.name, ceil_div(lane.extent, times))
        # An element is wanted by the first lane that it fills, if by any.
        guard = access.guard.substituted({lane: short.index * times})
        if any(condition.stride(lane) not in (0, -1) for condition in access.guard.conditions) or access.children:
            return None
        self._indices.lane = short
        value = self._load(Read(access.tensor, (shared + short.index,), guard, access.fill))
        self._indices.lane = lane
        value = self._writer.shuffled(value, value, [n // times for n in range(lane.extent)])
        if access.guard.always:
            return value
        fill = constant(access.fill, access.dtype, in_memory=True)
        return self._writer.select(self._indices.guard(access.guard), value, fill)

    def _masked(self, kind: str, tensor: Tensor, pointer: Value, mask: Value, fill: Value) -> Value:
        fill = self._writer.widened(fill, mask.lanes)
        name = f"llvm.masked.{kind}.{suffix(fill)}.{suffix(pointer)}"
        text = self._writer.call_text(name, fill.type, _aligned(pointer, tensor), mask, fill)
        return self._writer.effect(text, fill.element, mask.lanes)

    def _column(self, tensor: Tensor, address: Index) -> Value | None:
        """A column of a square block of registers, by a network of shuffles that all the block's columns share."""
        lanes, stride, first = self._shape(address)
        if first.constant is None or stride != lanes or lanes.bit_count() != 1 or self._indices.lane is None:
            return None
        column = first.constant % lanes
        rows = [first - column + self._indices.lane.index + row * lanes for row in range(lanes)]
        if not rows[-1].within(tensor.size) or tensor.dtype is DType.BOOL:
            return None
        vectors = [self.load(Read(tensor, (row,))) for row in rows]
        # Each round halves the rows, keeping of each pair the lanes that agree with the column in one bit.
        while (half := len(vectors) // 2) > 0:
            picks = [(n & ~half | column & half) + lanes * bool(n & half) for n in range(lanes)]
            vectors = [self._writer.shuffled(a, b, picks) for a, b in zip(vectors, vectors[half:], strict=False)]
        return vectors[0]

    def _or_zeros(self, access: Read, address: Index, test: Value) -> Value:
        """A pointer to the element, or into a field of zeros where the guard fails.

        The choice is made outside the loops that the guard does not depend on, so padding costs them nothing.
        """
        tensor, room = access.tensor, ZERO_BYTES // 2 // access.dtype.bytes
        inner = ZERO
        for digit, term in reversed(self._indices.terms(address)):
            wider = inner + Index({digit: address.terms[digit]}, 0)
            if term.level <= test.level or least(wider.bounds[0]) < 0 or greatest(wider.bounds[1]) >= room // 2:
                break
            inner = wider
        # Unrolled neighbours under one guard share the choice too.
        outer = address - inner - address.offset
        anchor = self._anchors.setdefault((tensor, access.guard, outer), address.offset)
        if least(address.offset - anchor) < 0 or greatest(address.offset - anchor) >= room // 2:
            anchor = address.offset
        self._writer.declarations["zeros"] = ZEROS
        chosen = self._writer.select(test, self.pointer(tensor, outer + anchor), Value("@zeros", "ptr"))
        return self.pointer(tensor, inner + (address.offset - anchor), chosen)

    def _plain(self, tensor: Tensor, pointer: Value, lanes: int) -> Value:
        result = Value("", element_of(tensor.dtype, in_memory=True), lanes)
        return self._writer.effect(f"load {result.type}, {pointer}, align {tensor.dtype.bytes}", result.element, lanes)

    def _lanes(self, tensor: Tensor, pointer: Value, lanes: int, stride: Extent) -> list[Value]:
        return [self._offset(pointer, tensor, self._indices.extent(lane * stride)) for lane in range(lanes)]

    def _strided(self, tensor: Tensor, pointer: Value, lanes: int, stride: Extent) -> Value:
        if lanes == 0 or stride == 1:
            return self._plain(tensor, pointer, lanes)
        if stride == 2:
            # The second load ends on the last element wanted, so it stays inside the tensor.
            low = self._plain(tensor, pointer, lanes)
            high = self._plain(tensor, self._offset(pointer, tensor, integer(lanes - 1)), lanes)
            return self._writer.shuffled(low, high, [2 * n + (2 * n >= lanes) for n in range(lanes)])
        return self._writer.gathered([self._plain(tensor, at, 0) for at in self._lanes(tensor, pointer, lanes, stride)])

    def store(self, tensor: Tensor, address: Index, value: Value, mask: Guard) -> None:
        writer = self._writer
        for changed in (tensor, *self._views.get(tensor, {}).values()):
            self._loaded.pop(changed, None)
        lanes, stride, first = self._shape(address)
        test = Value("true", "i1") if mask.always else self._indices.guard(mask)
        if max(test.lanes, value.lanes) > lanes:
            # The address lost its lane because the mask leaves only one.
            lanes, stride = max(test.lanes, value.lanes), None
        value = writer.widened(writer.converted("zext", value, element_of(tensor.dtype, in_memory=True)), lanes)
        private = tensor.memory is not Memory.GLOBAL and address.within(tensor.size)
        count = lanes if mask.always else self._leading_lanes(mask)
        if count and (stride is None or not (mask.always or private)):
            if runs := self._runs(address, min(count, lanes)):
                return self._store_runs(tensor, value, runs)
        if stride is None or not (mask.always or private):
            pointer = (
                self.pointer(tensor, first) if stride == 1 else writer.widened(self.pointer(tensor, address), lanes)
            )
            name = f"llvm.masked.{'store' if stride == 1 else 'scatter'}.{suffix(value)}.{suffix(pointer)}"
            writer.line(
                "  " + writer.call_text(name, "void", value, _aligned(pointer, tensor), writer.widened(test, lanes))
            )
            return
        pointer = self.pointer(tensor, first)
        if not mask.always:
            value = writer.select(test, value, self._strided(tensor, pointer, lanes, stride))
        parts = [(value, pointer)]
        if lanes and stride != 1:
            parts = [
                (writer.extracted(value, n), at) for n, at in enumerate(self._lanes(tensor, pointer, lanes, stride))
            ]
        for part, at in parts:
            writer.line(f"  store {part}, {at}, align {tensor.dtype.bytes}")

    def _leading_lanes(self, mask: Guard) -> int | None:
        """How many lanes a mask keeps, if they are the first and their number is known."""
        if len(mask.conditions) != 1 or self._indices.lane is None:
            return None
        return (mask.conditions[0] + self._indices.lane.index + 1).constant

    def _runs(self, address: Index, count: int) -> list[tuple[Index, int]]:
        """The start and length of each run of the first lanes that lie side by side, if all lie at fixed distances."""
        lane = self._indices.lane
        if lane is None:
            return []
        shared, own = address.separated({lane})
        if own.variables != {lane} or any(gathers(own)):
            return []
        runs: list[tuple[Index, int]] = []
        for place in (shared + own.substituted({lane: Index.of(n)}) for n in range(count)):
            start, length = runs.pop() if runs and runs[-1][0] + runs[-1][1] == place else (place, 0)
            runs.append((start, length + 1))
        return runs

    def _store_runs(self, tensor: Tensor, value: Value, runs: list[tuple[Index, int]]) -> None:
        """In whole pieces: a masked or scattered store is slow on some processors, and on others goes lane by lane."""
        lane = 0
        for address, left in runs:
            while left:
                length = 1 << left.bit_length() - 1
                piece = self._writer.shuffled(value, value, list(range(lane, lane + length)))
                self._writer.line(f"  store {piece}, {self.pointer(tensor, address)}, align {tensor.dtype.bytes}")
                lane, address, left = lane + length, address + length, left - length


def _aligned(pointer: Value, tensor: Tensor) -> str:
    return f"{pointer.type} align {tensor.dtype.bytes} {pointer.text}"
