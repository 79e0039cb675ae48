"""A database that was written in each format version is still read, and its records still find their task."""

import shutil
from pathlib import Path

import pytest

import kernsmith as ks
from kernsmith.tune.records.record import FORMAT

FOLDER = Path(__file__).parents[1] / "fixtures" / f"database{FORMAT}"
TARGET = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell --num-cores=4"


def stored_module():
    x = ks.placeholder((48, 48), name="x")
    return ks.function([x], [ks.compute((48, 48), lambda i, j: x[j, i] + 1, name="turned")])


@pytest.fixture(params=["tuning.sqlite", "records.jsonl"])
def database(request, tmp_path):
    copy = Path(shutil.copy(FOLDER / request.param, tmp_path))
    database = ks.Database(tmp_path)
    if copy.suffix == ".jsonl":
        database.import_jsonl(copy)
    return database


def test_its_records_are_read(database):
    records = database.best_records(2) + database.failures()
    assert [(record.trace.decisions[0].value, record.run_secs, record.failure) for record in records] == [
        (4, (0.002,) * 3, None),
        (8, (0.003,) * 3, None),
        (16, (), "run failed: timed out after 5 s"),
    ]
    assert {(record.task_name, record.device, record.work.traffic) for record in records} == {
        ("turned", "a board", 2 * 4 * 48 * 48)
    }


def test_its_winner_is_found_and_replays(database):
    """A change to the key of a task or of a target orphans users' records, and so needs a new format."""
    ((program, origin),) = ks.apply_database(stored_module(), TARGET, database).programs.values()
    assert origin == "tuned"
    assert [loop.var.extent for loop in program.places[program.leaves[0].name][1]] == [12, 4, 48]
