"""Generates the engine for processors: it fills in the thread pool's records from a model's tables."""

from __future__ import annotations

import ctypes

from kernsmith.export.engine import (
    Device,
    Engine,
    Frame,
    Launch,
    Model,
    Status,
    allocate_tables,
    arena_needed,
    constant_count,
    free_fields,
    grid_of,
    launch_at,
    sizes_of,
    slot_offset,
)
from kernsmith.runtime import pool_code, system
from kernsmith.runtime.records import SPIN_NANOSECONDS, Call, Pool, Share, Step, word_fields
from kernsmith.runtime.words import WORD_BYTES, Code, Word


class CpuDevice(Device):
    _fields_ = word_fields("pool")


class CpuFrame(Frame):
    _fields_ = [("call", Call), *word_fields("areas")]  # noqa: RUF012


def open_device(code: Code, device: Word) -> None:
    threads = device[Device.choice]
    size = threads * ctypes.sizeof(Share) + ctypes.sizeof(Pool)
    pool = device[CpuDevice.pool] = code.call(system.allocate, size)
    code.require(pool, Status.NO_MEMORY)
    code.library("memset", pool, 0, size)
    pool[Pool.threads] = threads
    pool[Pool.spin_nanoseconds] = (code.call(system.allowed_processors) < threads).choose(0, SPIN_NANOSECONDS)


def close_device(code: Code, device: Word) -> None:
    with code.when(device[CpuDevice.pool]):
        code.call(pool_code.stop, device[CpuDevice.pool])
    free_fields(code, device, CpuDevice.pool)


def open_frame(code: Code, frame: Word) -> None:
    model, call, pool = frame[Frame.model], frame.field(CpuFrame.call), frame[Frame.device][CpuDevice.pool]
    threads, row_length, row_count = pool[Pool.threads], model[Model.slot_count], model[Model.row_count]
    allocate_tables(
        code,
        call,
        (Call.steps, model[Model.launch_count] * (ctypes.sizeof(Step) // WORD_BYTES)),
        (Call.buffers, model[Model.slot_uses]),
        (Call.scratch, threads),
        (Call.rows, row_count * row_length),
    )
    call[Call.pool], call[Call.step_count], call[Call.slots] = pool, model[Model.launch_count], model[Model.slots]
    call[Call.row_length], call[Call.row_count] = row_length, row_count

    stride = model[Model.scratch_bytes] + system.SCRATCH_GAP
    areas = frame[CpuFrame.areas] = code.call(system.allocate, stride * threads)
    code.require(areas, Status.NO_MEMORY)
    with code.counting(0, threads) as thread:
        call[Call.scratch].item(thread).store(areas + thread * stride)
    with code.counting(0, row_count) as row, code.counting(0, count := constant_count(model)) as number:
        address = model[Model.constants].item(row * count + number).load()
        call[Call.rows].item(row * row_length + model[Model.first_constant] + number).store(address)


def close_frame(code: Code, frame: Word) -> None:
    free_fields(code, frame.field(CpuFrame.call), Call.steps, Call.buffers, Call.scratch, Call.rows)
    free_fields(code, frame, CpuFrame.areas, Frame.arena)


def resize(code: Code, frame: Word) -> None:
    model, needed = frame[Frame.model], code.call(arena_needed, frame)
    with code.when(frame[Frame.arena_bytes] < needed):
        free_fields(code, frame, Frame.arena)
        arena = frame[Frame.arena] = code.call(system.allocate, needed)
        frame[Frame.arena_bytes] = arena.choose(needed, 0)
        code.require(arena, Status.NO_MEMORY)
    with code.counting(model[Model.first_temporary], model[Model.slot_count]) as slot:
        code.call(_place, frame, slot, frame[Frame.arena] + slot_offset(frame, slot))
    with code.counting(0, model[Model.launch_count]) as number:
        launch, step = launch_at(frame, number), frame.field(CpuFrame.call)[Call.steps] + number * ctypes.sizeof(Step)
        step[Step.function], step[Step.grid] = launch[Launch.code], grid_of(frame, number)
        step[Step.wave], step[Step.sizes] = launch[Launch.wave], sizes_of(frame, launch)
        step[Step.first_buffer], step[Step.buffer_count] = launch[Launch.first_buffer], launch[Launch.buffer_count]


def _place(code: Code, frame: Word, slot: Word, address: Word) -> None:
    call = frame.field(CpuFrame.call)
    with code.counting(0, call[Call.row_count]) as row:
        call[Call.rows].item(row * call[Call.row_length] + slot).store(address)


def bind(code: Code, frame: Word, ends: Word, count: Word) -> None:
    with code.counting(0, frame[Frame.model][Model.first_constant]) as slot:
        code.call(_place, frame, slot, ends.item(slot).load())


def launch(code: Code, frame: Word, runs: Word) -> None:
    call = frame.field(CpuFrame.call)
    call[Call.runs] = runs
    frame[Frame.nanoseconds] = code.call(pool_code.run, call)


def collect(code: Code, frame: Word, ends: Word) -> None:
    """Kernels write the caller's memory directly."""


ENGINE = Engine(CpuDevice, CpuFrame, open_device, close_device, open_frame, close_frame, resize, bind, launch, collect)
