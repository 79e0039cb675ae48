"""Shows tuning's progress on standard error: live on a terminal, and as a line now and then elsewhere."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from kernsmith.cli.output import counted, microseconds, note, printable, speedup
from kernsmith.tune.progress import Callback, Progress
from kernsmith.tune.record import TuningRecord

LINE_SECONDS = 5
REDRAW_SECONDS = 0.25
LIVE_TASKS = 10


class Display(Callback):
    """Draws only when called: a thread that redrew by itself would take a core from the kernel being timed."""

    def __init__(self, live: Live | None) -> None:
        self.progress: Progress | None = None
        self._live = live
        self._next_time = 0.0

    def on_start(self, progress: Progress) -> None:
        self.progress = progress
        if self._live is None:
            note(counted(len(progress.tasks), "task"))
        else:
            self._live.update(_picture(progress), refresh=True)

    def on_trial(self, record: TuningRecord, progress: Progress) -> None:
        self.progress = progress
        if progress.elapsed < self._next_time:
            return
        if self._live is None:
            note(_summary(progress))
        else:
            self._live.update(_picture(progress), refresh=True)
        self._next_time = progress.elapsed + (LINE_SECONDS if self._live is None else REDRAW_SECONDS)

    def on_finish(self, progress: Progress) -> None:
        self.progress = progress
        note(_summary(progress))


@contextlib.contextmanager
def progress_display() -> Iterator[Display]:
    if not sys.stderr.isatty():
        yield Display(None)
        return
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield Display(live)


def _summary(progress: Progress) -> str:
    text = f"{progress.elapsed:5.1f} s  {counted(progress.trials, 'trial')}"
    if progress.failures:
        text += f" ({progress.failures} failed)"
    if measured := sum(task.best_secs is not None for task in progress.tasks):
        before, after = progress.default_secs, progress.best_secs
        text += f"  {microseconds(before)} -> {microseconds(after)} us ({speedup(before, after)})"
        if measured < len(progress.tasks):
            text += f" over {measured} of {len(progress.tasks)} tasks"
    return text


def _picture(progress: Progress) -> Group:
    limits = ((progress.elapsed, progress.seconds), (progress.trials, progress.max_trials))
    done = max((used / limit for used, limit in limits if limit), default=0)
    numbers = [Column(heading, justify="right") for heading in ("Uses", "Trials", "Default us", "Best us", "Speedup")]
    table = Table(Column("Slowest tasks", no_wrap=True, max_width=32), *numbers, box=None, pad_edge=False)
    for task in sorted(progress.tasks, key=lambda task: -task.weight * (task.best_secs or 0))[:LIVE_TASKS]:
        times = (
            microseconds(task.default_secs),
            microseconds(task.best_secs),
            speedup(task.default_secs, task.best_secs),
        )
        table.add_row(Text(printable(task.name)), str(task.weight), str(task.trials), *times)
    return Group(table, ProgressBar(1, min(done, 1), width=72), Text(f"\n{_summary(progress)}"))
