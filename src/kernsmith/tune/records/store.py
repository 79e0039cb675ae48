"""The SQLite file behind a database: its format, its transactions, and what its failures mean to a user."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from kernsmith.ir.errors import Error
from kernsmith.tune.records.record import FORMAT

_APPLICATION_ID = int.from_bytes(b"ksdb")
_LOCK_PATIENCE_SECS = 60
_SCHEMA = (
    # `record` is the whole record as JSON, but for `beaten`. The other columns repeat what queries select by.
    """CREATE TABLE records (
        id TEXT PRIMARY KEY, task_key TEXT NOT NULL, target TEXT NOT NULL, precision TEXT NOT NULL,
        family TEXT NOT NULL, failed INTEGER NOT NULL, is_default INTEGER NOT NULL, beaten INTEGER NOT NULL,
        seconds REAL NOT NULL, record TEXT NOT NULL)""",
    "CREATE INDEX by_task ON records (task_key, target, precision)",
    "CREATE INDEX by_family ON records (family, target)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class Store:
    """A file, or memory if there is no path. A file is open only during a transaction, so threads and forked
    processes can share the object, and it is created by the first write."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._memory = None if path else sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._memory_lock = threading.Lock()

    def query(self, statement: str, values: tuple[object, ...] = ()) -> list[tuple[str, str, int]]:
        """The rows of a SELECT of `id, record, beaten`."""
        with self._explained():
            if self.path and not self.path.exists():
                return []
            with self._transaction("BEGIN") as connection:
                return connection.execute(statement, values).fetchall() if self._is_set_up(connection) else []

    @contextmanager
    def writing(self, sync: bool = True) -> Iterator[sqlite3.Connection]:
        """A transaction that is kept whole or not at all. Other writers wait for it.

        Without `sync` it survives the death of the process but not a power cut, and does not wait for the disk.
        """
        with self._explained():
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._transaction("BEGIN IMMEDIATE", sync) as connection:
                if not self._is_set_up(connection):
                    for statement in _SCHEMA:
                        connection.execute(statement)
                yield connection

    def shrink(self) -> None:
        """Give the space of deleted records back to the file system."""
        with self._explained(), self._connection() as connection:
            connection.execute("VACUUM")

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        if self._memory:
            with self._memory_lock:
                yield self._memory
        else:
            # SQLite would take a file of one byte for an empty database, and write over it.
            if self.path and self.path.exists() and self.path.stat().st_size == 1:
                raise sqlite3.DatabaseError("file is not a database")
            with closing(sqlite3.connect(str(self.path), _LOCK_PATIENCE_SECS, isolation_level=None)) as connection:
                yield connection

    @contextmanager
    def _transaction(self, begin: str, sync: bool = True) -> Iterator[sqlite3.Connection]:
        with self._connection() as connection, connection:
            connection.execute(f"PRAGMA synchronous = {'NORMAL' if sync else 'OFF'}")
            connection.execute(begin)
            yield connection

    def _is_set_up(self, connection: sqlite3.Connection) -> bool:
        """Whether the tables exist. A file that is not wholly ours is refused."""
        application, version, page_bytes, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version, pragma_page_size"
        ).fetchone()
        if not (application or tables):
            return False
        if application != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it belongs to another program")
        if version != FORMAT:
            raise sqlite3.DatabaseError(f"it has format {version}, and this version of kernsmith reads format {FORMAT}")
        if self.path and self.path.stat().st_size % page_bytes:
            raise sqlite3.DatabaseError("it is truncated")
        return True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise Error(
                f"cannot use the tuning database {self.path}: {error}. "
                "Check the folder's free space and permissions, or choose another work_dir"
            ) from None
        except sqlite3.DatabaseError as error:
            raise Error(
                f"cannot use the tuning database {self.path}: {error}. "
                "It was left as it is: move it away, or choose another work_dir"
            ) from None
