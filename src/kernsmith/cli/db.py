"""`kernsmith db` and its commands."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import kernsmith as ks
from kernsmith.cli import options
from kernsmith.cli.output import note, say, say_json, say_table
from kernsmith.tune.wording import counted, microseconds

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at and manage the tuning database.")

File = Annotated[Path, typer.Argument(metavar="FILE.jsonl", help="One record on each line.", show_default=False)]


@app.command("list")
def list_records(
    failures: Annotated[bool, typer.Option("--failures", help="List the failed trials instead.")] = False,
    work_dir: options.WorkDir = None,
    json: options.Json = False,
) -> None:
    """List the best time of each task, for each target and precision."""
    database = ks.Database(work_dir)
    trials = Counter(record.owner for record in database.records())
    entries: list[dict[str, Any]] = [
        {
            "task": record.task_name,
            "task_key": record.task_key,
            "target": record.target,
            "precision": record.precision,
            "device": record.device,
            "trials": trials[record.owner],
            "seconds": None if failures else record.seconds,
            "failure": record.failure,
        }
        for record in (database.failures() if failures else database.best_records())
    ]
    if json:
        say_json(entries)
    elif not entries:
        note(f"There are no {'failures' if failures else 'records'} in {database.path}")
    elif failures:
        rows = [[entry["task"], entry["device"], str(entry["failure"]).partition("\n")[0]] for entry in entries]
        say_table(["Task", "Device", "Failure"], rows)
    else:
        numbers = {target: n for n, target in enumerate(dict.fromkeys(entry["target"] for entry in entries), 1)}
        rows = [
            [
                e["task"],
                e["trials"],
                microseconds(e["seconds"]),
                numbers[e["target"]],
                e["precision"] or "-",
                e["device"],
            ]
            for e in entries
        ]
        say_table(["Task", ">Trials", ">Best us", ">Target", "Precision", "Device"], rows)
        say("".join(f"\nTarget {number}: {target}" for target, number in numbers.items()))


@app.command()
def prune(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Copy the best records here, and delete none.")
    ] = None,
    work_dir: options.WorkDir = None,
    json: options.Json = False,
) -> None:
    """Delete all but the best record of each task."""
    database = ks.Database(work_dir)
    if output is None:
        _report("removed", database.prune(), json)
    else:
        database.dump_pruned(output)
        _report("copied", len(database.best_records()), json)


@app.command()
def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Other databases.", show_default=False)],
    work_dir: options.WorkDir = None,
    json: options.Json = False,
) -> None:
    """Add the records of other databases to this one."""
    _report("added", sum(map(ks.Database(work_dir).merge, folders)), json)


@app.command()
def export(file: File, work_dir: options.WorkDir = None, json: options.Json = False) -> None:
    """Write every record to a JSON Lines file."""
    _report("exported", ks.Database(work_dir).export_jsonl(file), json)


@app.command("import")
def import_records(file: File, work_dir: options.WorkDir = None, json: options.Json = False) -> None:
    """Add the records of an exported file, all or none."""
    _report("added", ks.Database(work_dir).import_jsonl(file), json)


def _report(verb: str, count: int, json: bool) -> None:
    if json:
        say_json({verb: count})
    else:
        say(f"{verb.capitalize()} {counted(count, 'record')}")
