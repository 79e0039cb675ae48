"""Databases of tuning records: in a folder, in memory, or an ordered union of several."""

from __future__ import annotations

import gc
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Task
from kernsmith.runtime.files import cache_folder, checked_path, written_whole
from kernsmith.targets import Target
from kernsmith.tune.records.record import Owner, TuningRecord
from kernsmith.tune.records.store import Store
from kernsmith.tune.settings import check_count

FILE_NAME = "tuning.sqlite"
PathLike: TypeAlias = str | os.PathLike[str]

_COLUMNS = frozenset(("task_key", "target", "precision", "family", "failed", "is_default"))
_BEST_FIRST = "beaten, seconds, rowid"
_PLACES = f"""SELECT id, record, beaten, rowid AS age,
    row_number() OVER (PARTITION BY task_key, target, precision ORDER BY {_BEST_FIRST}) AS place FROM records"""
_UPSERT = """INSERT INTO records VALUES (?,?,?,?,?,?,?,?,?,?) ON CONFLICT (id)
    DO UPDATE SET failed = excluded.failed, seconds = excluded.seconds, record = excluded.record"""
_OF_OWNER = "task_key = ? AND target = ? AND precision = ?"

logger = logging.getLogger("kernsmith")


class Database:
    """The records in a folder, by default the user's cache. Any number of processes may read and write it at once.

    Methods that take `**where` keep the records with the given `task_key`, `target`, `precision`, `family`,
    `failed` or `is_default`.
    """

    def __init__(self, work_dir: PathLike | None = None) -> None:
        if not isinstance(work_dir, str | os.PathLike | None):
            raise Error(f"a database is a Database or the path of its folder, not {type(work_dir).__name__}")
        folder = (cache_folder() if work_dir is None else checked_path(work_dir)).absolute()
        if os.path.isfile(folder):
            raise Error(f"{folder} is a file: a database is named by its folder, which holds {FILE_NAME}")
        self._store = Store(folder / FILE_NAME)
        self.records(limit=0)  # A damaged file is reported now, before any work depends on it.

    @staticmethod
    def in_memory() -> Database:
        """An empty database that touches no file."""
        database = object.__new__(Database)
        database._store = Store(None)
        return database

    @staticmethod
    def of(source: Database | PathLike | None) -> Database:
        return source if isinstance(source, Database) else Database(source)

    @property
    def path(self) -> Path | None:
        """The file that new records go to; None in memory."""
        return self._store.path

    def __repr__(self) -> str:
        return f"Database({str(self.path.parent)!r})" if self.path else "Database.in_memory()"

    def records(self, limit: int | None = None, **where: str | bool) -> list[TuningRecord]:
        """Successes and failures, oldest first; with a limit, only the newest."""
        statement = f"SELECT id, record, beaten FROM records {_condition(where)} ORDER BY rowid DESC LIMIT ?"
        return _all_at_once(self._read(statement, *where.values(), -1 if limit is None else limit))[::-1]

    def best_records(self, count: int = 1, **where: str | bool) -> list[TuningRecord]:
        """The `count` best successes for each task, target and precision, best first."""
        where["failed"] = False
        statement = (
            f"SELECT id, record, beaten FROM ({_PLACES} {_condition(where)}) WHERE place <= ? ORDER BY place, age"
        )
        return list(self._read(statement, *where.values(), count))

    def get_all_tuning_records(self) -> list[TuningRecord]:
        """Every successful trial, oldest first."""
        return self.records(failed=False)

    def failures(self) -> list[TuningRecord]:
        """Every failed trial, oldest first. Each has its reason as `failure`, and no times."""
        return self.records(failed=True)

    def get_top_k(
        self, task: Task | TuningRecord | str, top_k: int = 1, target: Target | str | None = None
    ) -> list[TuningRecord]:
        """The best records of a task, best first. It is given as a Task, by one of its records, or by name."""
        from kernsmith.graph import task_key

        check_count("top_k", top_k)
        where: dict[str, str | bool] = {}
        if isinstance(task, TuningRecord):
            where = task.owner._asdict()
        elif isinstance(task, Task):
            where = {"task_key": task_key(task)}
        if target is not None:
            where["target"] = Target.of(target).key
        found = self.best_records(top_k, **where)
        return [record for record in found if not isinstance(task, str) or record.task_name == task][:top_k]

    def add(self, records: Iterable[TuningRecord], sync: bool = True) -> int:
        """Store all of the records or none. Returns how many were new. `sync` waits for the disk."""
        rows = [_row(record) for record in records]
        with self._store.writing(sync) as connection:
            return connection.executemany("INSERT OR IGNORE INTO records VALUES (?,?,?,?,?,?,?,?,?,?)", rows).rowcount

    def update(self, records: Iterable[TuningRecord]) -> None:
        """Store records in place of those with their ids."""
        with self._store.writing(sync=False) as connection:
            connection.executemany(_UPSERT, map(_row, records))

    def settle(self, winner: TuningRecord, finalists: Sequence[TuningRecord]) -> None:
        """Store the finalists' new times, and put the winner before every other record of its task."""
        with self._store.writing() as connection:
            connection.executemany(_UPSERT, map(_row, finalists))
            connection.execute(f"UPDATE records SET beaten = id != ? WHERE {_OF_OWNER}", (winner.id, *winner.owner))
            connection.execute(
                f"UPDATE records SET record = json_remove(record, '$.source') WHERE {_OF_OWNER} AND beaten"
                """ AND instr(record, '"source":') AND json_valid(record)""",
                winner.owner,
            )

    def merge(self, other: Database | PathLike) -> int:
        """Add another database's records, failures included. Returns how many were new."""
        source = Database.of(other)
        if not isinstance(other, Database) and source.path and not source.path.exists():
            raise Error(f"there is no tuning database in {source.path.parent}")
        return self.add(source._each())

    def dump_pruned(self, destination: Database | PathLike) -> Database:
        """Add the best record of each task to the destination, which then compiles to the same tuned kernels."""
        pruned = Database.of(destination)
        pruned.add(self.best_records())
        return pruned

    def prune(self) -> int:
        """Delete all but the best record of each task. Returns how many went."""
        if not self.records(limit=1):
            return 0
        with self._store.writing() as connection:
            kept = f"SELECT id FROM ({_PLACES} WHERE NOT failed) WHERE place = 1"
            removed = connection.execute(f"DELETE FROM records WHERE id NOT IN ({kept})").rowcount
        self._store.shrink()
        return removed

    def export_jsonl(self, path: PathLike) -> int:
        """Write every record as one line of JSON. Returns how many."""
        count = 0
        with written_whole(path) as partial, partial.open("w") as file:
            for record in self._each():
                file.write(json.dumps(record.to_json()) + "\n")
                count += 1
        return count

    def import_jsonl(self, path: PathLike) -> int:
        """Add the records of an exported file, all or none. Returns how many were new."""
        try:
            lines = checked_path(path).read_bytes().splitlines()
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None

        def parsed(number: int, line: bytes) -> TuningRecord:
            try:
                return _parsed(line, _number)
            except Error as error:
                raise Error(f"cannot import line {number} of {path}: {error}. Nothing was imported") from None

        if not any(map(bytes.strip, lines)):
            logger.warning("%s holds no records", path)
        return self.add(parsed(number, line) for number, line in enumerate(lines, 1) if line.strip())

    def _each(self) -> Iterable[TuningRecord]:
        """Every record, one at a time."""
        return self._read("SELECT id, record, beaten FROM records ORDER BY rowid")

    def _read(self, statement: str, *values: object) -> Iterator[TuningRecord]:
        for identity, text, beaten in self._store.query(statement, values):
            try:
                yield replace(_parsed(text), beaten=bool(beaten))
            except Error as error:
                logger.warning("skipped the record %r in %s: %s", identity, self.path, error)


class UnionDatabase(Database):
    """Several databases read as one. For each task the first that has records decides; writes go to the first."""

    def __init__(self, *members: Database | PathLike) -> None:
        if not members:
            raise Error("a union needs at least one database")
        self.members = tuple(map(Database.of, members))
        self._store = self.members[0]._store

    def __repr__(self) -> str:
        return f"UnionDatabase({', '.join(map(repr, self.members))})"

    def records(self, limit: int | None = None, **where: str | bool) -> list[TuningRecord]:
        found: dict[str, TuningRecord] = {}
        for member in self.members:
            for record in member.records(None if limit is None else limit - len(found), **where):
                found.setdefault(record.id, record)
        return list(found.values())

    def best_records(self, count: int = 1, **where: str | bool) -> list[TuningRecord]:
        tasks: dict[Owner, dict[str, TuningRecord]] = {}
        for member in self.members:
            for record in member.best_records(count, **where):
                tasks.setdefault(record.owner, {}).setdefault(record.id, record)
        return [record for found in tasks.values() for record in list(found.values())[:count]]

    def _each(self) -> Iterable[TuningRecord]:
        return self.records()


def _all_at_once(records: Iterable[TuningRecord]) -> list[TuningRecord]:
    """Records hold no cycles, and a collector that kept searching them for some would cost more than linear time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return list(records)
    finally:
        if was_enabled:
            gc.enable()


def _condition(where: dict[str, str | bool]) -> str:
    if unknown := where.keys() - _COLUMNS:
        raise Error(f"records cannot be selected by {min(unknown)!r}: use {', '.join(sorted(_COLUMNS))}")
    return "WHERE " + " AND ".join(f"{column} = ?" for column in where) if where else ""


def _row(record: TuningRecord) -> tuple[object, ...]:
    state = record.failure is not None, not record.point, record.beaten, record.seconds
    return record.id, *record.owner, record.family, *state, json.dumps(record.to_json())


def _number(text: str) -> float:
    """JSON has one kind of number, and some tools write 12 as 12.0."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _parsed(text: str | bytes, parse_float: Callable[[str], float] | None = None) -> TuningRecord:
    try:
        return TuningRecord.from_json(json.loads(text, parse_float=parse_float))
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos : error.pos + 20]) if error.doc[error.pos :] else "its end"
        raise Error(f"it must be one whole JSON object, and is not valid at column {error.colno}, {found}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(f"it is not valid JSON ({error})") from None
