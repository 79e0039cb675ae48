"""Generates the functions that a model's shared library exports, around an engine and the model's tables."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

from kernsmith.export.engine import MEANINGS, Device, Frame, Status, engine_for, extents, slot_bytes, stored_model
from kernsmith.export.features import feature_mask, present_features
from kernsmith.export.sizes import Sizes, named_sizes
from kernsmith.ir.expr import Tensor
from kernsmith.ir.size import greatest
from kernsmith.runtime import system
from kernsmith.runtime.memory import packed
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.records import word_fields
from kernsmith.runtime.words import WORD_BYTES, Code, Operand, Word
from kernsmith.targets.hardware import Cpu
from kernsmith.targets.processors import CACHE_LINE
from kernsmith.targets.target import MAX_THREADS

WEIGHTS = "kernsmith_weights"


class Options(ctypes.Structure):
    _fields_ = word_fields("threads", "device", "cache_folder")


class TensorForm(ctypes.Structure):
    """The shape goes on for `most_axes` words."""

    _fields_ = word_fields("name", "type", "bytes", "rank", "shape")


def most_axes(plan: Plan) -> int:
    return max([1, *(len(tensor.shape) for tensor in plan.inputs + plan.outputs)])


def meanings(plan: Plan) -> dict[Status, str]:
    """What each status means, with what is known of this model."""
    details = {
        Status.BAD_SIZE: ", ".join(f"{dim.name} is {dim.min} to {dim.max}" for dim in named_sizes(plan)),
        Status.BAD_INDEX: "; or ".join(dict.fromkeys(check.message for check in plan.checks)),
        Status.NO_FEATURE: ", ".join(sorted(plan.hardware.features)) if isinstance(plan.hardware, Cpu) else "",
    }
    return {status: f"{text} ({details[status]})" if details.get(status) else text for status, text in MEANINGS.items()}


class EntryPoints:
    """Each public method is the body of the function of that name. `offsets` places the constants after `WEIGHTS`."""

    def __init__(self, plan: Plan, offsets: Sequence[int]) -> None:
        self._plan, self._offsets = plan, offsets
        self._engine, self._extents = engine_for(plan.hardware), extents(plan)
        self._flag_offsets, flag_bytes = packed([_most_bytes(check.flag) for check in plan.checks], CACHE_LINE)

        class Handle(ctypes.Structure):
            _fields_ = (
                ("flags", ctypes.c_int8 * flag_bytes),
                *word_fields("busy", "is_sized"),
                ("sizes", ctypes.c_int64 * len(named_sizes(plan))),
                ("numbers", ctypes.c_int64 * len(self._extents)),
                ("ends", ctypes.c_int64 * plan.first_constant),
                ("device", self._engine.device),
                ("frame", self._engine.frame),
            )

        self._handle = Handle

    def define(self, code: Code, prefix: str) -> None:
        for body in (self.create, self.run, self.destroy, self.input, self.output, self.status_text):
            code.define(body, exported_as=f"{prefix}_{body.__name__}")

    def create(self, code: Code, place: Word, options: Word) -> None:
        code.require(place, Status.BAD_ARGUMENT)
        place.store(0)
        options = options.choose(options, code.record(0, 0, 0))
        if isinstance(cpu := self._plan.hardware, Cpu):
            needed = feature_mask(code.architecture, cpu.features)
            code.require((code.call(present_features) & needed).equals(needed), Status.NO_FEATURE)
            code.require(options[Options.threads] < MAX_THREADS + 1, Status.BAD_ARGUMENT)
            allowed = code.call(system.allowed_processors)
            usual = (allowed < cpu.threads).choose(allowed, cpu.threads)
            choice = options[Options.threads].choose(options[Options.threads], usual)
        else:
            choice = options[Options.device]
        code.require(handle := code.library("calloc", 1, ctypes.sizeof(self._handle)), Status.NO_MEMORY)
        with code.when(failure := code.call(self._open, handle, choice, options[Options.cache_folder])):
            code.call(self._close, handle)
            code.leave(failure)
        place.store(handle)

    def _open(self, code: Code, handle: Word, choice: Word, cache_folder: Word) -> Word:
        device, frame = handle.field(self._handle.device), handle.field(self._handle.frame)
        device[Device.choice], device[Device.cache_folder] = choice, cache_folder
        code.leave_on(code.call(self._engine.open_device, device))
        numbers, known = handle.field(self._handle.numbers), [e if isinstance(e, int) else 0 for e in self._extents]
        code.library("memcpy", numbers, code.table(known), len(known) * WORD_BYTES)
        constants = [[code.symbol(WEIGHTS, offset) for offset in self._offsets]]
        frame[Frame.model] = stored_model(self._plan, code, constants, code.symbol)
        frame[Frame.device], frame[Frame.numbers] = device, numbers
        return code.call(self._engine.open_frame, frame)

    def destroy(self, code: Code, handle: Word) -> None:
        with code.when(handle):
            code.call(self._close, handle)

    def _close(self, code: Code, handle: Word) -> None:
        with code.when((frame := handle.field(self._handle.frame))[Frame.device]):
            code.call(self._engine.close_frame, frame)
        code.call(self._engine.close_device, handle.field(self._handle.device))
        code.library("free", handle)

    def run(self, code: Code, handle: Word, sizes: Word, inputs: Word, outputs: Word) -> Word:
        code.require(handle, Status.BAD_ARGUMENT)
        code.require((busy := handle.field(self._handle.busy)).swap_and_acquire(0, 1), Status.BUSY)
        status = code.call(self._run_alone, handle, sizes, inputs, outputs)
        busy.store(0, "release")
        return status

    def _run_alone(self, code: Code, handle: Word, sizes: Word, inputs: Word, outputs: Word) -> None:
        plan, engine = self._plan, self._engine
        frame, ends = handle.field(self._handle.frame), handle.field(self._handle.ends)
        code.leave_on(code.call(self._resize, handle, sizes))
        code.leave_on(code.call(self._take_arrays, handle, inputs, outputs))
        first_flag = len(plan.inputs) + len(plan.outputs)
        for number, offset in enumerate(self._flag_offsets):
            ends.item(first_flag + number).store(handle.field(self._handle.flags) + offset)
        code.leave_on(code.call(engine.bind, frame, ends, len(plan.inputs)))
        code.leave_on(code.call(engine.launch, frame, 1))
        code.leave_on(code.call(engine.collect, frame, ends))
        with code.counting(first_flag, first_flag + len(plan.checks)) as slot:
            with code.counting(0, slot_bytes(frame, slot)) as position:
                code.require((ends.item(slot).load() + position).load_byte().equals(0), Status.BAD_INDEX)

    def _resize(self, code: Code, handle: Word, sizes: Word) -> None:
        """Nothing is done while the sizes stay the same."""
        kept, size = handle.field(self._handle.sizes), self._handle.sizes.size
        with code.when(handle[self._handle.is_sized]):
            if size:
                code.require(sizes, Status.BAD_ARGUMENT)
            code.require(code.library("memcmp", kept, sizes if size else kept, size).as_int, Status.OK)
        values = Sizes(code, self._plan, sizes)
        handle[self._handle.is_sized] = 0
        words = {extent: values.value(extent) for extent in dict.fromkeys(self._extents) if not isinstance(extent, int)}
        for position, extent in enumerate(self._extents):
            if not isinstance(extent, int):
                handle.field(self._handle.numbers).item(position).store(words[extent])
        code.leave_on(code.call(self._engine.resize, handle.field(self._handle.frame)))
        if size:
            code.library("memcpy", kept, sizes, size)
        handle[self._handle.is_sized] = 1

    def _take_arrays(self, code: Code, handle: Word, inputs: Word, outputs: Word) -> None:
        """Kernels assume that arrays are aligned, and that what they write is apart from all else."""
        plan, frame, ends = self._plan, handle.field(self._handle.frame), handle.field(self._handle.ends)
        tensors, written = plan.inputs + plan.outputs, plan.result_slots[: len(plan.outputs)]
        for table, first, count in ((inputs, 0, len(plan.inputs)), (outputs, len(plan.inputs), len(plan.outputs))):
            if count:
                code.require(table, Status.BAD_ARGUMENT)
                code.library("memcpy", ends.item(first), table, count * WORD_BYTES)
        used = sorted({*range(len(plan.inputs)), *written})
        rows = code.table([word for slot in used for word in (slot, tensors[slot].dtype.bytes, int(slot in written))])

        def array(number: Word) -> tuple[Word, Word, Word, Word]:
            slot, alignment, is_written = (rows.item(number * 3 + column).load() for column in range(3))
            return ends.item(slot).load(), slot_bytes(frame, slot), alignment, is_written

        with code.counting(0, len(used)) as number:
            start, size, alignment, is_written = array(number)
            with code.when(size):
                code.require(start.choose((start % alignment).equals(0), 0), Status.BAD_ARGUMENT)
                with code.counting(0, number) as earlier:
                    other, other_size, _, other_is_written = array(earlier)
                    overlap = (start < other + other_size) & (other < start + size) & (is_written | other_is_written)
                    code.require(other_size.choose(overlap, 0).equals(0), Status.BAD_ARGUMENT)

    def input(self, code: Code, index: Word, sizes: Word, form: Word) -> Operand:
        return self._describe(code, self._plan.inputs, index, sizes, form)

    def output(self, code: Code, index: Word, sizes: Word, form: Word) -> Operand:
        return self._describe(code, self._plan.outputs, index, sizes, form)

    def _describe(self, code: Code, tensors: Sequence[Tensor], index: Word, sizes: Word, form: Word) -> Operand:
        code.require(form, Status.BAD_ARGUMENT)
        values = Sizes(code, self._plan, sizes)
        shapes = [list(map(values.value, tensor.shape)) for tensor in tensors]
        for number, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
            with code.when(index.as_int.equals(number)):
                form[TensorForm.name], form[TensorForm.type] = code.text(tensor.name), code.text(tensor.dtype.value)
                form[TensorForm.rank], form[TensorForm.bytes] = len(shape), tensor.dtype.bytes
                for axis, length in enumerate(shape):
                    form.field(TensorForm.shape).item(axis).store(length)
                    form[TensorForm.bytes] *= length
                code.leave(Status.OK)
        return Status.BAD_ARGUMENT

    def status_text(self, code: Code, status: Word) -> Word:
        texts, status = meanings(self._plan), status.as_int
        with code.when(status < len(Status)):
            code.leave(code.table([code.text(texts[each]) for each in Status]).item(status).load())
        driver = "the OpenCL driver failed, and the status is its error code"
        return status.is_negative.choose(code.text(driver), code.text("not a status"))


def _most_bytes(tensor: Tensor) -> int:
    return math.prod(map(greatest, tensor.shape)) * tensor.dtype.bytes
