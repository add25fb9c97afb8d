"""The schema of the SQLite file, and a way to open it that does no harm if it belongs to another program."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from tilewright.errors import DatabaseError, InputError
from tilewright.records.record import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"TLWR")
# A merge of millions of records holds the lock for a while.
_LOCK_SECONDS = 300
# Room for the indexes of a million records, which a merge touches at random.
_WRITER_CACHE_KIB = 96 << 10

# The file keeps SQLite's rollback journal, not a write-ahead log: it is then one file that can be
# copied or made read-only, and reading it creates nothing.
_SCHEMA = (
    """CREATE TABLE workloads (id INTEGER PRIMARY KEY, operator TEXT NOT NULL, size INTEGER NOT NULL,
    hardware TEXT NOT NULL, threads INTEGER NOT NULL, UNIQUE (operator, size, hardware, threads))""",
    "CREATE TABLE runs (id INTEGER PRIMARY KEY, data TEXT NOT NULL UNIQUE)",
    """CREATE TABLE records (id INTEGER PRIMARY KEY, hash TEXT NOT NULL UNIQUE,
    workload INTEGER NOT NULL REFERENCES workloads, run INTEGER NOT NULL REFERENCES runs,
    version INTEGER NOT NULL, created TEXT NOT NULL, stage TEXT NOT NULL, status TEXT NOT NULL, knobs TEXT NOT NULL,
    seconds REAL, samples TEXT NOT NULL, baseline_seconds REAL, error REAL, predicted REAL,
    log TEXT NOT NULL)""",
    "CREATE INDEX ranking ON records (workload, version, stage, status, seconds / baseline_seconds)",
    "CREATE INDEX by_run ON records (run)",
    "CREATE INDEX unsafe ON records (workload, version, knobs) WHERE status IN ('wrong', 'crash')",
)
# This table is created when the first model is stored.
_PROFILES = """CREATE TABLE model_profiles (name TEXT NOT NULL, hardware TEXT NOT NULL, threads INTEGER NOT NULL,
    created TEXT NOT NULL, hash TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (name, hardware, threads))"""


def path_of(name: str, value: str | os.PathLike[str]) -> Path:
    """Return an argument as a `Path`, or raise an error that calls the argument `name`."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value) or not str(value):
        raise InputError(f"{name} must be a path, not {value!r}")
    return Path(value)


def connect(path: Path, *, write: bool) -> sqlite3.Connection:
    """Open a record database and check its format. With `write`, create it if it is missing."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a record database")
    if not path.exists() and not write:
        raise InputError(f"there is no database at {path}")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise _not_ours(path)
    uri = path.absolute().as_uri()
    with reporting(path):
        if path.exists():
            _refuse_foreign(path, uri)
        else:
            with contextlib.suppress(OSError):  # SQLite's own file would be at most 0644, whatever the umask
                os.mknod(path, 0o666)
        # A reader asks for write access too, where it can get it, to roll back a killed writer.
        connection = _open(f"{uri}?mode={'rwc' if write else 'rw'}")
        try:
            if write and _is_empty(connection):
                _initialise(connection)
            if _is_empty(connection):  # The file's creator was killed before its first commit.
                connection.close()
                connection = _open("file::memory:")
                _initialise(connection)
            _check(connection, path)
            if write:
                # Writing into a damaged file could spread the damage.
                if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                    raise corrupt(path, " ".join(verdict.split()))
                connection.execute(f"PRAGMA cache_size = -{_WRITER_CACHE_KIB}")
            connection.execute(f"PRAGMA query_only = {int(not write)}")
        except BaseException:
            connection.close()
            raise
    return connection


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into Tilewright's errors, which name the file."""
    try:
        yield
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_NOTADB":
            raise _not_ours(path) from None
        if name.startswith("SQLITE_CORRUPT") or str(error).startswith(("Could not decode", "malformed JSON")):
            raise corrupt(path, str(error)) from None
        raise DatabaseError(f"{path}: {error}") from None


@contextlib.contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Hold the write lock for the block. Commit if the block ends normally, and roll back otherwise."""
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def has_profiles(connection: sqlite3.Connection, path: Path) -> bool:
    """Return whether the database has the table of model profiles."""
    with reporting(path):
        row = connection.execute("SELECT sql FROM sqlite_master WHERE name = 'model_profiles'").fetchone()
    if row and _without_spaces(row) != _without_spaces((_PROFILES,)):
        raise corrupt(path, "its table model_profiles was altered")
    return bool(row)


def create_profiles(connection: sqlite3.Connection, path: Path) -> None:
    """Create the table of model profiles if it is missing. The caller must have begun a transaction."""
    if not has_profiles(connection, path):
        connection.execute(_PROFILES)


def _open(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, uri=True, timeout=_LOCK_SECONDS, isolation_level=None)
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def _is_empty(connection: sqlite3.Connection) -> bool:
    return _pragma(connection, "schema_version") == 0 and _pragma(connection, "application_id") == 0


def _initialise(connection: sqlite3.Connection) -> None:
    with transaction(connection):
        if _is_empty(connection):  # another writer may have been first
            for statement in _SCHEMA:
                connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _refuse_foreign(path: Path, uri: str) -> None:
    """Raise if the file is not a record database, without changing it.

    An ordinary connection would replay another program's journal or log, so the file is opened as immutable.
    """
    if path.stat().st_size == 1:  # SQLite takes this for an empty file, and would overwrite it
        raise _not_ours(path)
    # A file in the middle of a write can look damaged from here, so errors are left to the real open.
    with contextlib.suppress(sqlite3.Error), contextlib.closing(_open(f"{uri}?immutable=1")) as immutable:
        if not _is_empty(immutable):
            _check_header(immutable, path)


def is_sqlite(path: Path) -> bool:
    """Return whether the file is an SQLite database that is not empty.

    SQLite itself reads the file, because closing it in any other way would drop this process's locks on it.
    """
    try:
        with contextlib.closing(_open(f"{path.absolute().as_uri()}?immutable=1")) as immutable:
            return not _is_empty(immutable)
    except sqlite3.Error as error:
        return getattr(error, "sqlite_errorname", "") == "SQLITE_CORRUPT"


def _check_header(connection: sqlite3.Connection, path: Path) -> None:
    if _pragma(connection, "application_id") != APPLICATION_ID:
        raise _not_ours(path)
    if (version := _pragma(connection, "user_version")) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade Tilewright"
        )


def _check(connection: sqlite3.Connection, path: Path) -> None:
    """Raise unless the header and the schema are those of a record database."""
    _check_header(connection, path)
    # Users may add indexes and views of their own. A trigger would run someone's SQL on our writes.
    entries = connection.execute("SELECT type, sql FROM sqlite_master WHERE sql IS NOT NULL").fetchall()
    has_schema = _without_spaces(_SCHEMA) <= _without_spaces(tuple(sql for _, sql in entries))
    if not has_schema or any(kind == "trigger" for kind, _ in entries):
        raise corrupt(path, "its schema was altered")


def _without_spaces(statements: tuple[str, ...]) -> set[str]:
    return {"".join(statement.split()) for statement in statements}


def corrupt(path: Path, reason: str) -> InputError:
    """Return the error to raise for a damaged database."""
    return InputError(f"{path} is corrupt ({reason[:300]}); it was left as it is")


def _not_ours(path: Path) -> InputError:
    return InputError(f"{path} is not a Tilewright database; it was left as it is")
