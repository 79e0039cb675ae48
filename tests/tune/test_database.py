"""Records are kept, found, moved and protected."""

import json
import resource
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pretend_tuning import copied, factors_of, pretend_tune, transpose

import kernsmith as ks
from kernsmith.ir.trace import Call, Decision, Trace
from kernsmith.tune.search.point import Move

TRACE = Trace((Decision("tile", (4, 2)), Call("split", ("s1.i0", 4, None, True))))


def record(task="a", seconds=1.0, **fields):
    values = {"task_name": task, "task_key": task, "target": "here", "trace": TRACE, "run_secs": (seconds,)}
    return ks.TuningRecord(**values | fields)


def filled(database):
    failure = record(run_secs=(), failure="crashed")
    database.add([record("a", 3), record("a", 1), failure, record("b", 2), record("a", 5, target="there")])
    return database


def summary(records):
    return [(each.task_name, each.seconds) for each in records]


@pytest.fixture(params=["folder", "memory"])
def database(request, tmp_path):
    return filled(ks.Database(tmp_path / "a folder") if request.param == "folder" else ks.Database.in_memory())


def test_successes_and_failures_are_listed_apart(database):
    assert summary(database.get_all_tuning_records()) == [("a", 3), ("a", 1), ("b", 2), ("a", 5)]
    assert [each.failure for each in database.failures()] == ["crashed"]
    assert summary(database.get_top_k(database.records()[0], 5)) == [("a", 1), ("a", 3)]
    assert summary(database.get_top_k("b")) == [("b", 2)]


def test_the_top_records_of_a_task_on_a_target():
    database, _ = pretend_tune(max_trials_global=9)
    (task,) = ks.extract_tasks(transpose(name="renamed"))
    times = sorted(each.seconds for each in database.records())
    assert [each.seconds for each in database.get_top_k(task, 4, "cpu")] == times[:4]
    assert database.get_top_k(task, 4, "nvidia/nvidia-h100") == []


def test_pruning_keeps_the_best_for_each_task_and_target(database, tmp_path):
    best = [("a", 1), ("b", 2), ("a", 5)]
    for _ in range(2):
        database.dump_pruned(tmp_path / "pruned")
    assert summary(ks.Database(tmp_path / "pruned").records()) == best
    assert len(database.records()) == 5
    assert database.prune() == 2
    assert summary(database.records()) == best


def test_merging_adds_each_record_once(database):
    other = filled(ks.Database.in_memory())
    assert (database.merge(other), database.merge(other), database.merge(database)) == (5, 0, 0)
    with pytest.raises(ks.Error, match="no tuning database in"):
        database.merge("no such folder")


def test_export_and_import_lose_nothing(database, tmp_path):
    odd = record('"; DROP TABLE records; */ <script> \u2028 é', point=(Move("tile", (4, 2), 3),), extents=(1, 2))
    database.add([odd])
    database.settle(database.records()[0], [])
    assert database.export_jsonl(tmp_path / "all.jsonl") == 6
    other = ks.Database.in_memory()
    assert other.import_jsonl(tmp_path / "all.jsonl") == 6
    assert other.records() == database.records()
    assert other.records()[-1] == odd
    assert summary(other.best_records())[0] == ("a", 3)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: json.dumps(data)[:-9],
        lambda data: "[1, 2]",
        lambda data: "[" * 100_000,
        lambda data: json.dumps(data | {"format": 2}),
        lambda data: json.dumps(data | {"run_secs": [-1]}),
        lambda data: json.dumps(data | {"run_secs": []}),
        lambda data: json.dumps(data | {"trace": [["split", {"code": "print()"}]]}),
        lambda data: json.dumps(data | {"point": [[1]]}),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(spoil, tmp_path):
    (tmp_path / "bad.jsonl").write_text(f"{json.dumps(record().to_json())}\n{spoil(record().to_json())}\n")
    database = ks.Database.in_memory()
    with pytest.raises(ks.Error, match=r"line 2 of .*bad\.jsonl"):
        database.import_jsonl(tmp_path / "bad.jsonl")
    assert database.records() == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda line: f"```json\n{line}\n```", "one whole JSON object, and is not valid at column 1, '```json'"),
        (lambda line: f"[\n{line}\n]", "one whole JSON object, and is not valid at column 2, its end"),
        (lambda line: f"[{line}]", "it is a JSON array"),
        (lambda line: line.replace('"format": 1', '"format": "1"'), "'format' must be a whole number, not \"1\""),
        (lambda line: line.replace("[1.0]", "[NaN]"), r"'run_secs' must be a list of numbers above 0, not \[NaN\]"),
        (lambda line: line.replace("[1.0]", f"[{10**400}]"), "'run_secs' must be"),
        (lambda line: line.replace('"here"', r'"\ud800"'), "'target' must be text"),
        (lambda line: line.replace('"uses": 1', '"uses": 0'), "'work' must be"),
        (lambda line: line.replace('"task_name"', '"name"'), "it has no field 'task_name'"),
    ],
)
def test_a_refused_import_says_what_is_wrong(change, cause, tmp_path):
    (tmp_path / "bad.jsonl").write_text(change(json.dumps(record().to_json())))
    with pytest.raises(ks.Error, match=cause):
        ks.Database.in_memory().import_jsonl(tmp_path / "bad.jsonl")


def test_an_export_that_other_tools_saved_again_is_read_the_same(tmp_path, caplog):
    original, database = record(point=(Move("tile", (4, 2), 3),), extents=(1, 2), id="x"), ks.Database.in_memory()
    line = json.dumps(json.loads(json.dumps(original.to_json()), parse_int=float), sort_keys=True)
    (tmp_path / "saved.jsonl").write_text(f"{line}\n \n", "utf-8-sig", newline="\r\n")
    database.import_jsonl(tmp_path / "saved.jsonl")
    assert database.records() == [original] and str(database.records()[0].trace) == str(TRACE)
    (tmp_path / "empty.jsonl").touch()
    assert database.import_jsonl(tmp_path / "empty.jsonl") == 0
    assert "empty.jsonl holds no records" in caplog.text


def test_only_the_winner_keeps_its_source():
    database, listener = pretend_tune(max_trials_global=30)
    assert sum(bool(each.source) for each in listener.records) > 2
    (winner,) = database.best_records()
    assert [each for each in database.records() if each.source] == [winner]
    assert winner.source == " ".join(map(str, factors_of(winner)))


def test_in_a_union_the_first_member_with_records_decides():
    first, second = ks.Database.in_memory(), filled(ks.Database.in_memory())
    union = ks.UnionDatabase(first, second)
    union.add([record("a", 9)])
    assert (len(first.records()), len(second.records()), len(union.records())) == (1, 5, 6)
    assert summary(union.best_records()) == [("a", 9), ("b", 2), ("a", 5)]
    assert summary(ks.UnionDatabase(second, first).best_records(target="here")) == [("a", 1), ("b", 2)]


def test_reading_creates_nothing_and_the_cache_can_be_moved(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNSMITH_CACHE", str(tmp_path / "cache"))
    assert ks.Database().records() == []
    assert ks.Database().prune() == 0
    assert list(tmp_path.iterdir()) == []
    ks.Database().add([record()])
    assert len(ks.Database(tmp_path / "cache").records()) == 1


def run_sql(path, statement):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.execute(statement)
    connection.close()


def foreign(path):
    path.unlink()
    run_sql(path, "CREATE TABLE records (name)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:8192]), "malformed"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:1]), "not a database"),
        (lambda path: path.write_text("a shopping list\n" * 100), "not a database"),
        (foreign, "another program"),
        (lambda path: run_sql(path, "PRAGMA user_version = 7"), "format 7"),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_left_alone(spoil, cause, tmp_path):
    database = filled(ks.Database(tmp_path))
    spoil(database.path)
    before = database.path.read_bytes()
    for use in (
        lambda: ks.Database(tmp_path),
        lambda: database.add([record()]),
        lambda: pretend_tune(work_dir=tmp_path),
    ):
        with pytest.raises(ks.Error, match=rf"tuning\.sqlite: .*{cause}"):
            use()
    assert database.path.read_bytes() == before


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ks.Error, match="is a file"):
        ks.Database(tmp_path / "file")
    with pytest.raises(ks.Error, match="cannot use the tuning database"):
        pretend_tune(work_dir=tmp_path / "file" / "below")


def test_an_unreadable_record_is_skipped_and_kept(tmp_path, caplog):
    database = filled(ks.Database(tmp_path))
    run_sql(database.path, "UPDATE records SET record = '{' WHERE seconds = 3")
    assert len(database.records()) == 4
    assert "skipped the record" in caplog.text


def test_a_full_disk_is_reported_and_loses_nothing(tmp_path):
    database = filled(ks.Database(tmp_path))
    before, limits = database.records(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (database.path.stat().st_size + 5000, limits[1]))
    try:
        with pytest.raises(ks.Error, match=r"tuning\.sqlite.*free space"):
            database.add(copied(before[0], device=f"{number:500}") for number in range(200))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert database.records() == before


def test_writers_that_start_together_lose_nothing(tmp_path):
    def write(name):
        for number in range(25):
            ks.Database(tmp_path).add([record(name, number + 1)], sync=False)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    assert len(ks.Database(tmp_path).records()) == 100


def test_a_writer_killed_in_a_transaction_leaves_what_was_there(tmp_path):
    before = filled(ks.Database(tmp_path)).records()
    script = """
import os, pathlib, sys
from kernsmith.tune.records.store import Store
with Store(pathlib.Path(sys.argv[1])).writing(sync=False) as connection:
    connection.execute("UPDATE records SET record = zeroblob(3000000)")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "tuning.sqlite"]).returncode == -9
    assert (tmp_path / "tuning.sqlite").stat().st_size > 1_000_000
    assert ks.Database(tmp_path).records() == before
