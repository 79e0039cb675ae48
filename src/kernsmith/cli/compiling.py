"""`kernsmith tune` and `kernsmith compile`."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kernsmith as ks
from kernsmith.cli import options
from kernsmith.cli.destination import Destination, destination_at
from kernsmith.cli.output import note, say, say_json, say_table
from kernsmith.tune.wording import counted, microseconds, percent, speedup

if TYPE_CHECKING:
    from kernsmith.tune.progress import Progress
    from kernsmith.tune.trials.runner import Runner

_OUTPUT = typer.Option(
    "--output", "-o", metavar="PATH", help="Where to save it: FILE.ksx, FILE.so or a FOLDER/ for the web."
)


def tune(
    source: options.Source,
    seconds: Annotated[float | None, typer.Option(help="Wall time for tuning. Default: 60, without --trials.")] = None,
    trials: Annotated[int | None, typer.Option(help="The most schedules to measure, over all tasks.")] = None,
    strategy: Annotated[str, typer.Option(help="The search strategy.")] = "auto",
    parallel: Annotated[int | None, typer.Option(metavar="BUILDERS", help="Processes that compile.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds allowed to build or to run one candidate.")] = None,
    task: Annotated[list[str] | None, typer.Option(help="Tune only the tasks whose names contain this.")] = None,
    seed: Annotated[int | None, typer.Option(help="The search's seed.")] = None,
    output: Annotated[str | None, _OUTPUT] = None,
    target: options.TargetSpec = None,
    host: options.Host = None,
    runner: options.RunnerUrl = "local",
    threads: options.Threads = None,
    precision: options.Precision = None,
    work_dir: options.WorkDir = None,
    dim: options.Dims = None,
    dtype: options.ElementType = None,
    json: options.Json = False,
) -> None:
    """Search for fast schedules, keep them in the database, and print each task's default and tuned time."""
    from kernsmith.tune.display import Display
    from kernsmith.tune.trials.runner import runner_at

    destination = None if output is None else destination_at(output)
    limit: dict[str, Any] = {} if timeout is None else {"timeout_sec": timeout}
    builder, device = ks.LocalBuilder(max_workers=parallel, **limit), runner_at(runner, **limit)
    hardware = _target(device, target, threads, host, destination)
    module = options.module_of(source, dim, dtype)
    note(f"Tuning {source} for {hardware}")
    try:
        with closing(Display(tasks=False)) as display:
            database = ks.tune(
                module,
                hardware,
                work_dir=work_dir,
                seconds=seconds,
                max_trials_global=trials,
                op_names=task or None,
                strategy=strategy,
                builder=builder,
                runner=device,
                callbacks=[display],
                precision=precision,
                seed=seed,
            )
    except KeyboardInterrupt:
        note("Stopped. Every finished trial is kept, and the same command goes on from there.")
        raise
    progress = display.progress
    assert progress is not None
    if not json:
        _say_times(progress)
    saved = None if destination is None else _save(module, hardware, database, precision, destination, json)
    if json:
        totals = {"default_secs": progress.default_secs, "best_secs": progress.best_secs}
        say_json(
            {"target": str(hardware), **asdict(progress), **totals, "database": str(database.path), **(saved or {})}
        )


def compile(
    source: options.Source,
    output: Annotated[str, _OUTPUT],
    target: options.TargetSpec = None,
    host: options.Host = None,
    runner: options.RunnerUrl = "local",
    threads: options.Threads = None,
    precision: options.Precision = None,
    work_dir: options.WorkDir = None,
    dim: options.Dims = None,
    dtype: options.ElementType = None,
    json: options.Json = False,
) -> None:
    """Save an executable, a library or a web folder, with the best stored schedules and defaults for the rest."""
    from kernsmith.tune.trials.runner import runner_at

    destination = destination_at(output)
    hardware = _target(runner_at(runner), target, threads, host, destination)
    saved = _save(options.module_of(source, dim, dtype), hardware, ks.Database(work_dir), precision, destination, json)
    if json:
        say_json({"target": str(hardware), **saved})


def _target(
    runner: Runner, spec: str | None, threads: int | None, host: str | None, destination: Destination | None
) -> ks.Target:
    if destination is None:
        return runner.target("cpu" if spec is None else spec, threads, host=host)
    target = runner.target(destination.spec(spec), threads, host=host)
    destination.check(target)
    return target


def _save(
    module: ks.Module, target: ks.Target, database: ks.Database, precision: str | None, to: Destination, quiet: bool
) -> dict[str, Any]:
    note(f"Compiling for {target}")
    started = time.perf_counter()
    executable = ks.compile(module, target, database=database, precision=precision)
    to.write(executable)
    seconds, size = time.perf_counter() - started, to.bytes()
    if not quiet:
        origins = ", ".join(f"{n} {origin}" for origin, n in Counter(k.origin for k in executable.kernels).items())
        count = counted(len(executable.kernels), "kernel")
        say(f"Wrote {to} in {seconds:.1f} s: {size / 1e6:,.2f} MB, {count} ({origins})")
    kernels = [{"name": kernel.name, "origin": kernel.origin} for kernel in executable.kernels]
    return {"output": str(to.path), "bytes": size, "compile_secs": seconds, "kernels": kernels}


def _say_times(progress: Progress) -> None:
    rows = [
        [
            *(task.name, task.weight, task.trials, microseconds(task.default_secs), microseconds(task.best_secs)),
            speedup(task.default_secs, task.best_secs),
            f"{task.flops / task.best_secs / 1e9:,.1f}" if task.best_secs else "-",
            percent(task.limit_share),
            task.state,
        ]
        for task in progress.tasks
    ]
    before, after = progress.default_secs or None, progress.best_secs or None
    rows.append(
        ["Total", "", progress.trials, microseconds(before), microseconds(after), speedup(before, after), "", "", ""]
    )
    numbers = [">Uses", ">Trials", ">Default us", ">Tuned us", ">Speedup", ">GFLOP/s", ">Of limit"]
    say_table(["Task", *numbers, "Search"], rows)
