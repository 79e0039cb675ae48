"""`kernsmith show`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any

import typer

import kernsmith as ks
from kernsmith.cli import options
from kernsmith.cli.output import say, say_json, say_table
from kernsmith.ir.errors import Error
from kernsmith.tune.wording import printable


class Form(StrEnum):
    TASKS = "tasks"
    SCHEDULE = "schedule"
    SOURCE = "source"
    ASM = "asm"


def show(
    source: options.Source,
    task: Annotated[str, typer.Option(metavar="NAME", help="Only this task, or those whose names contain it.")] = "",
    form: Annotated[Form, typer.Option("--as", help="What to print of each task.")] = Form.TASKS,
    target: options.TargetSpec = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    work_dir: options.WorkDir = None,
    dim: options.Dims = None,
    dtype: options.ElementType = None,
    json: options.Json = False,
) -> None:
    """Print a model's tasks, or the schedule, source or assembly that each would be compiled with."""
    from kernsmith import build
    from kernsmith.tune.records.lookup import best_schedules

    hardware = options.target_of(target, threads)
    every = ks.extract_tasks(options.module_of(source, dim, dtype), hardware, precision)
    tasks = [each for each in every if each.name == task] or [each for each in every if task in each.name]
    if task and not tasks:
        raise Error(f"no task's name contains {task!r}: the tasks are {', '.join(each.name for each in every)}")

    entries: list[dict[str, Any]] = []
    for each, (schedule, origin) in zip(tasks, best_schedules(tasks, hardware, work_dir, precision), strict=True):
        inputs, outputs = (
            [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors] for tensors in (each.inputs, each.outputs)
        )
        entry: dict[str, Any] = {"name": each.name, "weight": each.weight, "flops": each.flops, "origin": origin}
        entry |= {"inputs": inputs, "outputs": outputs}
        match form:
            case Form.SCHEDULE:
                entry[form] = f"{schedule.trace}\n\n{schedule.program}"
            case Form.SOURCE:
                entry[form] = build.source(schedule.program, hardware)
            case Form.ASM:
                entry[form] = build.assembly(schedule.program, hardware)
        entries.append(entry)
    if json:
        say_json({"target": str(hardware), "tasks": entries})
    elif form is Form.TASKS:
        rows = [
            [
                e["name"],
                e["weight"],
                f"{e['flops'] / 1e6:,.2f}",
                e["origin"],
                f"{' '.join(e['inputs'])} -> {' '.join(e['outputs'])}",
            ]
            for e in entries
        ]
        say_table(["Task", ">Uses", ">MFLOP", "Schedule", "Tensors"], rows)
    else:
        say("\n\n".join(f"== {printable(entry['name'])} ({entry['origin']})\n{entry[form]}" for entry in entries))
