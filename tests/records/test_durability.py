import contextlib
import json
import random
import sqlite3
import subprocess
import sys
import time

import pytest

import tilewright as tw
from tilewright.records import Database

# Commits batches for ever, or for a number of them, and reports each once it is committed.
WRITER = """
import dataclasses, json, resource, sys
from tilewright import Error
from tilewright.records.store.store import Store
from tilewright.records.store.validation import from_json
db, template, run, batches, size, room = sys.argv[1:]
template = from_json(json.loads(template))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), int(room)))
try:
    with Store(db, write=True) as store:
        for batch in range(int(batches)):
            store.add(dataclasses.replace(template, run=run, knobs={"batch": batch, "n": n}) for n in range(int(size)))
            print(batch, flush=True)
except Error as error:
    sys.exit(str(error))
"""
READS = ["list", "best", "show", "export", "check", "prune --dry-run"]


@pytest.fixture
def writer(db, record):
    def start(run, batches=10**9, size=1, room=-1):
        arguments = map(str, (db, json.dumps(record().to_dict()), run, batches, size, room))
        command = [sys.executable, "-c", WRITER, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


def assert_sound(db):
    assert "damaged" not in [finding.kind for finding in tw.check_records(db)]


def test_a_kill_at_any_moment_loses_no_committed_record(db, writer, contents):
    rng = random.Random(0)
    for run in map(str, range(10)):
        with writer(run, size=40) as process:
            first = process.stdout.readline()
            time.sleep(rng.random() * 0.05)
            process.kill()
            committed = len((first + process.stdout.read()).split())
        assert sum(record.run == run for record in contents(db)) in (40 * committed, 40 * (committed + 1))
    assert_sound(db)


def test_a_full_disk_loses_no_committed_record(db, writer, contents):
    process = writer("full", size=25, room=200_000)
    out, message = process.communicate(timeout=120)
    assert process.returncode == 1
    assert message.startswith(f"{db}: ")
    assert len(contents(db)) == 25 * len(out.split()) > 0
    assert writer("later", batches=1).communicate() == ("0\n", "")
    assert_sound(db)


def test_eight_writers_at_once(db, writer, contents):
    processes = [writer(f"writer-{number}", batches=30) for number in range(8)]
    assert [process.communicate(timeout=240)[1] for process in processes] == [""] * 8
    assert len(contents(db)) == 240
    assert_sound(db)


def execute(path, *statements):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        for statement in statements:
            connection.execute(statement)


def foreign(path):
    path.unlink()
    execute(path, "PRAGMA journal_mode = WAL", "CREATE TABLE recipes (name)")


SPOILERS = {
    "text": (lambda path: path.write_text("name,m,n,k\n" * 100), "not a Tilewright database"),
    "one byte": (lambda path: path.write_text("\n"), "not a Tilewright database"),
    "foreign": (foreign, "not a Tilewright database"),
    "newer": (lambda path: execute(path, "PRAGMA user_version = 2"), "upgrade Tilewright"),
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:10_000]), "corrupt"),
    "scribbled": (
        lambda path: path.write_bytes((old := path.read_bytes())[:4096] + b"\xaa" * (len(old) - 4096)),
        "corrupt",
    ),
    "trigger": (
        lambda path: execute(path, "CREATE TRIGGER t AFTER INSERT ON records BEGIN DELETE FROM records; END"),
        "corrupt",
    ),
}


@pytest.mark.parametrize("kind", SPOILERS)
def test_a_file_that_cannot_be_trusted_is_refused_by_name_and_left_alone(cli, save, search, tmp_path, kind):
    good, bad, (spoil, cause) = save("good.db", search()), save("bad.db", search()), SPOILERS[kind]
    spoil(bad)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    commands = [["records", *read.split()] for read in (*READS, "prune")]
    for command in (*commands, ["records", "merge", good], ["tune", "linear", "--m=1", "--n=1", "--k=1"]):
        status, out, message = cli(*command, "--db", bad)
        assert status != 0
        assert "bad.db" in message
        assert cause in out + message
    with pytest.raises(tw.Error, match=cause):
        tw.load(tw.ops.linear(1, 1, 1), bad, fallback=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", [*READS, "prune", "report", "diff a b", "diff a.db b.db"])
def test_a_read_command_never_creates_a_file(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    status, _, message = cli("records", *command.split())
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "there is no database" in message


def test_a_database_killed_before_its_first_commit_is_empty(db):
    db.touch()
    with Database(db) as database:
        assert list(database.records()) == []
    assert db.stat().st_size == 0


def test_a_read_only_database_is_read_and_loaded_from(tmp_path, python):
    folder = tmp_path / "read only?#"
    folder.mkdir()
    tw.tune(tw.ops.linear(2, 8, 8), folder / "t.db", trials=1, progress=False)
    (folder / "t.db").chmod(0o444)
    folder.chmod(0o555)
    script = """
import ctypes, sys, tilewright as tw
# Give up every capability, or file permissions would not bind root.
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
print(len(list(tw.records.Database(sys.argv[1]).records())), tw.load(tw.ops.linear(2, 8, 8), sys.argv[1]).fallback)
try:
    tw.records.prune(sys.argv[1], keep=0)
except tw.Error as error:
    print(error)
"""
    out = python(script, folder / "t.db")
    folder.chmod(0o755)
    assert out.startswith("2 None\n")
    assert "readonly" in out
