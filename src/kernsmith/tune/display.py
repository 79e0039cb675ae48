"""Shows tuning's progress: live on a terminal and in a notebook, and as a line now and then elsewhere."""

from __future__ import annotations

import math
import sys
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from kernsmith.tune.progress import Callback, Progress, TaskProgress
from kernsmith.tune.records.record import TuningRecord
from kernsmith.tune.wording import counted, microseconds, percent, printable, speedup, write_line

LINE_SECONDS = 5
REDRAW_SECONDS = 0.25
NOTEBOOK_SECONDS = 1  # A browser that redraws takes a core from the kernel being timed.
LIVE_TASKS = 10
_HEADINGS = ("Uses", "Trials", "Default us", "Best us", "Speedup", "Of limit")


class Display(Callback):
    """Draws only when called: a thread that redrew by itself would disturb timing. It has to be closed.

    With `tasks` it ends on every task's figures, and otherwise on one line.
    """

    def __init__(self, tasks: bool = True) -> None:
        self.progress: Progress | None = None
        self._ends_with_tasks, self._console = tasks, Console(stderr=True)
        self._live: Live | None = None
        self._cell: Any = None
        self._next_time = 0.0

    def on_start(self, progress: Progress) -> None:
        self.progress = progress
        if self._console.is_jupyter:
            # Rich's own live display would need widgets.
            from IPython import display

            notebook: Any = display
            self._cell = notebook.display(_picture(progress, LIVE_TASKS), display_id=True)
        elif sys.stderr.isatty() and not self._console.is_dumb_terminal:
            self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
            self._live.update(_picture(progress, LIVE_TASKS), refresh=True)
        else:
            write_line(counted(len(progress.tasks), "task"), sys.stderr)

    def on_trial(self, record: TuningRecord, progress: Progress) -> None:
        self.progress = progress
        if progress.elapsed < self._next_time:
            return
        if self._cell is not None:
            self._cell.update(_picture(progress, LIVE_TASKS))
        elif self._live is not None:
            self._live.update(_picture(progress, LIVE_TASKS), refresh=True)
        else:
            write_line(_summary(progress), sys.stderr)
        pause = NOTEBOOK_SECONDS if self._cell else REDRAW_SECONDS if self._live else LINE_SECONDS
        self._next_time = progress.elapsed + pause

    def on_finish(self, progress: Progress) -> None:
        self.progress = progress
        self.close()
        if self._cell is not None:
            self._cell.update(_picture(progress, len(progress.tasks)))
            return
        for task in _slowest_first(progress) if self._ends_with_tasks else ():
            write_line(_task_line(task), sys.stderr)
        write_line(_summary(progress), sys.stderr)

    def close(self) -> None:
        """Give the terminal its cursor back."""
        if self._live is not None:
            self._live.stop()


def _summary(progress: Progress, gap: str = "  ") -> str:
    text = f"{progress.elapsed:5.1f} s"
    if left := progress.seconds_left:
        text += f", {math.ceil(left):,} s left"
    text += f"  {counted(progress.trials, 'trial')}"
    if progress.failures:
        text += f" ({progress.failures} failed)"
    if progress.devices > 1:
        text += f" on {progress.devices} devices"
    if measured := sum(task.best_secs is not None for task in progress.tasks):
        before, after = progress.default_secs, progress.best_secs
        text += f"{gap}model {microseconds(before)} -> {microseconds(after)} us ({speedup(before, after)})"
        if measured < len(progress.tasks):
            text += f" over {measured} of {len(progress.tasks)} tasks"
    return text


def _task_line(task: TaskProgress) -> str:
    text = f"  {printable(task.name)}: {counted(task.trials, 'trial')}"
    if task.best_secs is not None:
        text += f", {microseconds(task.default_secs)} -> {microseconds(task.best_secs)} us"
    if task.limit_share is not None:
        text += f", {percent(task.limit_share)} of the limit"
    return f"{text} ({task.state})"


def _slowest_first(progress: Progress) -> list[TaskProgress]:
    return sorted(progress.tasks, key=lambda task: -task.weight * (task.best_secs or 0))


def _picture(progress: Progress, rows: int) -> Padding:
    numbers = [Column(heading, justify="right", no_wrap=True) for heading in _HEADINGS]
    table = Table(Column("Slowest tasks", max_width=32), *numbers, box=None, pad_edge=False)
    for task in _slowest_first(progress)[:rows]:
        times = microseconds(task.default_secs), microseconds(task.best_secs)
        shares = speedup(task.default_secs, task.best_secs), percent(task.limit_share)
        name = Text(printable(task.name), no_wrap=True, overflow="ellipsis")
        table.add_row(name, str(task.weight), str(task.trials), *times, *shares)
    if (hidden := len(progress.tasks) - rows) > 0:
        table.add_row(Text(f"and {hidden} more", "dim"))
    left = progress.seconds_left
    done = 0.0 if left is None else progress.elapsed / (progress.elapsed + left or 1)
    # A padding can draw itself in a notebook, and a group cannot.
    return Padding(Group(table, ProgressBar(1, done, width=78), Text("\n" + _summary(progress, "\n  "))), expand=False)
