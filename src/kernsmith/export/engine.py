"""A plan as tables of words, and what native code that runs such tables must provide.

A shared library holds one plan's tables and an engine. A remote agent holds an engine, and is sent tables.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, Size
from kernsmith.runtime.plan import Plan
from kernsmith.runtime.records import word_fields
from kernsmith.runtime.words import Body, Code, Operand, Word
from kernsmith.targets.hardware import Cpu, Hardware, Language


class Status(IntEnum):
    """What a native function returns. A negative value is the OpenCL driver's own code."""

    OK = 0
    BAD_ARGUMENT = 1
    BAD_SIZE = 2
    BAD_INDEX = 3
    BUSY = 4
    NO_MEMORY = 5
    NO_FEATURE = 6
    NO_DRIVER = 7
    NO_DEVICE = 8
    OVER_LIMIT = 9


MEANINGS = {
    Status.OK: "no error",
    Status.BAD_ARGUMENT: "an argument is null, out of range or misaligned, or an output overlaps another array",
    Status.BAD_SIZE: "a size is outside its bounds, or too small for the model",
    Status.BAD_INDEX: "an index that comes from data is out of range",
    Status.BUSY: "another thread is running this handle: give each thread its own",
    Status.NO_MEMORY: "out of memory",
    Status.NO_FEATURE: "the processor lacks a feature that the model was compiled for",
    Status.NO_DRIVER: "no OpenCL driver was found",
    Status.NO_DEVICE: "there is no OpenCL device with this number",
    Status.OVER_LIMIT: "a kernel needs more threads or local memory than the device allows it",
}


class Launch(ctypes.Structure):
    """`code` is a function's address on a CPU, and a position in `Model.sources` on a GPU."""

    _fields_ = word_fields(
        "code", "symbol", "threads", "wave", "first_buffer", "buffer_count", "first_size", "size_count"
    )


class Model(ctypes.Structure):
    """Slots are numbered as by `Plan.slot`. `constants` has `row_count` rows of addresses, which runs use in turn."""

    _fields_ = word_fields(
        *("launches", "launch_count", "slots", "slot_uses", "sources", "source_count", "scratch_bytes"),
        *("first_result", "first_constant", "first_temporary", "slot_count", "result_slots", "constants", "row_count"),
    )


class Device(ctypes.Structure):
    """The caller sets `choice`, a CPU's threads or a GPU's number, and `cache_folder`. `log` is null or a text."""

    _fields_ = word_fields("choice", "cache_folder", "log")


class Frame(ctypes.Structure):
    """The memory of one caller. It sets `device`, `model` and `numbers`, which holds the values of `extents`."""

    _fields_ = word_fields("device", "model", "numbers", "arena", "arena_bytes", "nanoseconds")


class Engine(NamedTuple):
    """Records start zeroed, and may be closed after any failure. Each function returns a status.

    `ends` holds a host address for each input and result.
    """

    device: type[Device]
    frame: type[Frame]
    open_device: Body  # (device)
    close_device: Body  # (device)
    open_frame: Body  # (frame)
    close_frame: Body  # (frame)
    resize: Body  # (frame): its numbers have changed.
    bind: Body  # (frame, ends, count): the first so many ends hold values.
    launch: Body  # (frame, runs): and set its nanoseconds.
    collect: Body  # (frame, ends): bring the results there.


def engine_for(hardware: Hardware) -> Engine:
    from kernsmith.export import cpu_engine, opencl_engine

    if isinstance(hardware, Cpu):
        return cpu_engine.ENGINE
    if hardware.language is Language.OPENCL:
        return opencl_engine.ENGINE
    raise Error(f"native libraries and remote runners are for CPU and OpenCL targets, not {hardware.language.value}")


class Storage(Protocol):
    """Somewhere to put constant data. Each method gives its address."""

    def table(self, values: Sequence[Any]) -> Operand: ...

    def text(self, text: str) -> Operand: ...


def stored_model(
    plan: Plan, storage: Storage, constants: Sequence[Sequence[Operand]], function: Callable[[str], Operand]
) -> Operand:
    """The address of a `Model`, given the addresses of the constants and of a CPU's functions."""
    is_cpu = isinstance(plan.hardware, Cpu)
    launches: list[Operand] = []
    first_buffer = first_size = 0
    for step in plan.steps:
        launch = step.launch
        launches += _in_order(
            Launch,
            code=function(launch.symbol) if is_cpu else step.kernel,
            symbol=storage.text(launch.symbol),
            threads=launch.threads,
            wave=launch.wave,
            first_buffer=first_buffer,
            buffer_count=len(step.places),
            first_size=first_size,
            size_count=len(launch.sizes),
        )
        first_buffer, first_size = first_buffer + len(step.places), first_size + len(launch.sizes)
    sources = [] if is_cpu else [storage.text(kernel.code.decode()) for kernel in plan.kernels]
    model = _in_order(
        Model,
        launches=storage.table(launches),
        launch_count=len(plan.steps),
        slots=storage.table([plan.slot(place) for step in plan.steps for place in step.places]),
        slot_uses=first_buffer,
        sources=storage.table(sources),
        source_count=len(sources),
        scratch_bytes=plan.scratch_bytes,
        first_result=len(plan.inputs),
        first_constant=plan.first_constant,
        first_temporary=plan.first_temporary,
        slot_count=plan.first_temporary + len(plan.temporaries),
        result_slots=storage.table(plan.result_slots),
        constants=storage.table([address for row in constants for address in row]),
        row_count=len(constants),
    )
    return storage.table(model)


def _in_order(record: type[ctypes.Structure], **values: Operand) -> list[Operand]:
    return [values[field[0]] for field in record._fields_]


def extents(plan: Plan) -> list[Extent]:
    """A frame's numbers: each slot's bytes, each slot's offset in the arena, the grids, and the launches' sizes."""
    ends = [math.prod(tensor.shape, start=tensor.dtype.bytes) for tensor in (*plan.inputs, *plan.results)]
    return [
        *ends,
        *(constant.nbytes for constant in plan.constants),
        *(temporary.bytes for temporary in plan.temporaries),
        *[0] * plan.first_temporary,
        *(temporary.offset for temporary in plan.temporaries),
        *(step.launch.grid for step in plan.steps),
        *(Size.of(dim) for step in plan.steps for dim in step.launch.sizes),
    ]


def slot_bytes(frame: Word, slot: Operand) -> Word:
    return frame[Frame.numbers].item(slot).load()


def slot_offset(frame: Word, slot: Word) -> Word:
    return frame[Frame.numbers].item(frame[Frame.model][Model.slot_count] + slot).load()


def launch_at(frame: Word, number: Word) -> Word:
    return frame[Frame.model][Model.launches] + number * ctypes.sizeof(Launch)


def grid_of(frame: Word, number: Word) -> Word:
    grid = frame[Frame.numbers].item(frame[Frame.model][Model.slot_count] * 2 + number).load()
    return grid.is_negative.choose(0, grid)


def sizes_of(frame: Word, launch: Word) -> Word:
    """The address of a launch's sizes."""
    model = frame[Frame.model]
    return frame[Frame.numbers].item(
        model[Model.slot_count] * 2 + model[Model.launch_count] + launch[Launch.first_size]
    )


def constant_count(model: Word) -> Word:
    return model[Model.first_temporary] - model[Model.first_constant]


def arena_needed(code: Code, frame: Word) -> Word:
    model, most = frame[Frame.model], code.variable(0)
    with code.counting(model[Model.first_temporary], model[Model.slot_count]) as slot:
        end = slot_offset(frame, slot) + slot_bytes(frame, slot)
        most.set((most.get() < end).choose(end, most.get()))
    return most.get()


def allocate_tables(code: Code, record: Word, *tables: tuple[Any, Operand]) -> None:
    """Point each field at so many zeroed words, or leave the function."""
    for field, count in tables:
        record[field] = code.library("calloc", count + 1, 8)  # A count of zero may give a null pointer.
        code.require(record[field], Status.NO_MEMORY)


def free_fields(code: Code, record: Word, *fields: Any) -> None:
    for field in fields:
        code.library("free", record[field])
