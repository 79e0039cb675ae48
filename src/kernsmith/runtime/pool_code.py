"""Generates the thread pool, and the loop that runs a launch list on it.

A launch's items are cut into units, and each thread is dealt a contiguous share of them. A thread claims units from the
front of its own share, and then from the back of the others'. It reads the launch only after a claim, which keeps the
launch from ending. So a worker may arrive at any time, or never: nothing waits for threads, only for units.
A launch in waves is dealt one wave at a time.

The orderings hold on weakly ordered processors. A launch and all earlier results are published by the release that
deals a share, and read after the acquire that claims from it. Results come back by the release that counts units off.
"""

from __future__ import annotations

import ctypes

from kernsmith.runtime import system
from kernsmith.runtime.records import Call, Pool, Share, Step
from kernsmith.runtime.words import Code, Variable, Word

UNITS_A_THREAD = 32
POLLS_BEFORE_YIELDING = 2000
YIELDING_PATIENCE = 16  # Times the spinning patience.
_HALF = 32  # Bits in each end of a share's range.


def _share_of(pool: Word, thread: Word) -> Word:
    return pool + ctypes.sizeof(Pool) + thread * ctypes.sizeof(Share)


def _unit_count(pool: Word, items: Word) -> Word:
    most = pool[Pool.threads] * UNITS_A_THREAD
    return (items < most).choose(items, most)


def _ends(units: Word) -> tuple[Word, Word]:
    return units >> _HALF, units & (2**_HALF - 1)


def _has_units(share: Word) -> Word:
    front, back = _ends(share.field(Share.units).load("seq_cst"))
    return front < back


def run_items(code: Code, call: Word, step: Word, thread: Word, begin: Word, end: Word) -> None:
    buffers, scratch = call[Call.buffers].item(step[Step.first_buffer]), call[Call.scratch].item(thread).load()
    step[Step.function](buffers, step[Step.sizes], scratch, begin, end)


def drain(code: Code, pool: Word, thread: Word) -> None:
    """Run what is left of every share, the thread's own first. A claim takes a third: few, and small near the end."""
    with code.counting(0, threads := pool[Pool.threads]) as distance:
        share, own, done = _share_of(pool, (thread + distance) % threads), distance.equals(0), code.variable(0)
        with code.loop() as go_on_if:
            front, back = _ends(units := share.field(Share.units).load("monotonic"))
            go_on_if(front < back)
            count = (back - front + 2) // 3
            rest = own.choose(units + (count << _HALF), units - count)
            with code.when(share.field(Share.units).swap_and_acquire(units, rest)):
                first, items, low = share[Share.first], share[Share.count], own.choose(front, back - count)
                begin, end = (first + unit * items // _unit_count(pool, items) for unit in (low, low + count))
                code.call(run_items, share[Share.call], share[Share.step], thread, begin, end)
                done.set(done.get() + count)
        with code.when(done.get()):
            pool.field(Pool.unfinished).subtract_and_release(done.get())


def work(code: Code, share: Word) -> None:
    """A worker waits by spinning, then by yielding while a call is under way, and then by sleeping."""
    pool, since = share[Share.pool], code.variable(0)
    patience, asleep = pool[Pool.spin_nanoseconds], pool.field(Pool.asleep)
    with code.loop():
        code.call(drain, pool, share[Share.thread])
        since.set(system.nanoseconds(code))
        with code.loop() as go_on_if:
            go_on_if(_has_units(share).equals(0))
            system.relax(code)
            waited = system.nanoseconds(code) - since.get()
            expected = pool.field(Pool.owned).load("monotonic") & (waited < patience * YIELDING_PATIENCE)
            go_on_if((waited < patience) | expected)
            with code.when(patience < waited):
                system.yield_core(code)
        with code.when(_has_units(share).equals(0)):
            # Announced first and checked again, so that a launch dealt in between is not slept through.
            asleep.store(1, "seq_cst")
            with code.when(pool.field(Pool.stopping).load("seq_cst")):
                _wake(code, pool)  # Another worker may be about to sleep on this announcement.
                code.leave()
            with code.when(_has_units(share).equals(0)):
                system.sleep_while_set(code, asleep)


def _wake(code: Code, pool: Word) -> None:
    pool.field(Pool.asleep).store(0, "seq_cst")
    system.wake_all(code, pool.field(Pool.asleep))


def stop(code: Code, pool: Word) -> None:
    """End the workers of a pool that no call is using. A forked child has none."""
    with code.when(pool[Pool.started].equals(system.process(code))):
        pool.field(Pool.stopping).store(1, "seq_cst")
        _wake(code, pool)
        with code.counting(1, pool[Pool.threads]) as thread, code.when(worker := _share_of(pool, thread)[Share.worker]):
            system.join_thread(code, worker)


def acquire(code: Code, pool: Word) -> Word:
    """Take the pool if no other caller has it, and start its workers the first time."""
    threads, granted = pool[Pool.threads], code.variable(0)
    with code.when(threads - 1):
        granted.set(pool.field(Pool.owned).swap_and_acquire(0, 1))
    with code.when(granted.get()), code.when(pool[Pool.started].equals(0)):
        pool[Pool.started] = system.process(code)
        with code.counting(1, threads) as thread:
            share = _share_of(pool, thread)
            share[Share.pool], share[Share.thread] = pool, thread
            share[Share.worker] = system.start_thread(code, code.address_of(work), share)
    return granted.get()


def run_parallel(code: Code, pool: Word, call: Word, step: Word, first: Word, items: Word) -> None:
    threads, units = pool[Pool.threads], _unit_count(pool, items)
    unfinished, asleep = pool.field(Pool.unfinished), pool.field(Pool.asleep)
    unfinished.store(units, "monotonic")
    with code.counting(0, threads) as thread:
        front, back = ((edge * units + threads - 1) // threads for edge in (thread, thread + 1))
        share = _share_of(pool, thread)
        share[Share.step], share[Share.call], share[Share.first], share[Share.count] = step, call, first, items
        share.field(Share.units).store(front << _HALF | back, "release")
    code.builder.fence("seq_cst")
    with code.when(asleep.load("monotonic")):
        _wake(code, pool)
    code.call(drain, pool, 0)
    polls = code.variable(0)
    with code.loop() as go_on_if:
        go_on_if(unfinished.load("acquire"))
        system.relax(code)
        polls.set(polls.get() + 1)
        with code.when(polls.get() // POLLS_BEFORE_YIELDING):
            system.yield_core(code)


def _place_buffers(code: Code, call: Word, step: Word, addresses: Word) -> None:
    """Look up a step's buffers. One that has not moved is not written, so that it stays in the workers' caches."""
    first = step[Step.first_buffer]
    with code.counting(first, first + step[Step.buffer_count]) as position:
        address, buffer = (
            addresses.item(call[Call.slots].item(position).load()).load(),
            call[Call.buffers].item(position),
        )
        with code.when(address - buffer.load()):
            buffer.store(address)


def _run_step(code: Code, call: Word, step: Word, owner: Variable) -> None:
    """A caller that cannot have the pool works alone."""
    pool, grid = call[Call.pool], step[Step.grid]
    several = (grid < 2).equals(0)
    with code.when(several & owner.get().equals(0)):
        owner.set(code.call(acquire, pool))
    with code.when(shared := several & owner.get()):
        items = step[Step.wave].choose(step[Step.wave], grid)
        with code.counting(0, grid // items) as wave:
            code.call(run_parallel, pool, call, step, wave * items, items)
    with code.when(shared.equals(0)), code.when(grid):
        code.call(run_items, call, step, 0, 0, grid)


def run(code: Code, call: Word) -> Word:
    """Run the steps once or more, each time with the next row of addresses, and return the nanoseconds taken."""
    start, owner, before = system.nanoseconds(code), code.variable(0), code.variable(0)
    with code.counting(0, call[Call.runs]):
        row, times = call[Call.next_row], call[Call.times]
        with code.counting(0, call[Call.step_count]) as number:
            step = call[Call.steps] + number * ctypes.sizeof(Step)
            _place_buffers(code, call, step, call[Call.rows].item(row * call[Call.row_length]))
            with code.when(times):
                before.set(system.nanoseconds(code))
            _run_step(code, call, step, owner)
            with code.when(times):
                times.item(number).store(system.nanoseconds(code) - before.get())
        call[Call.next_row] = (row + 1) % call[Call.row_count]
    with code.when(owner.get()):
        call[Call.pool].field(Pool.owned).store(0, "release")
    return system.nanoseconds(code) - start
