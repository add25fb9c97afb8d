import contextlib
import json
import sqlite3
import subprocess
import sys

import pytest

import tilewright as tw
from tilewright.records import Filter, export_records, import_records, limits, merge


@pytest.fixture
def exported(save, search, tmp_path):
    export_records(save("source.db", search(name="naïve\u2028☃")), tmp_path / "records.jsonl")
    return tmp_path / "records.jsonl"


def test_export_and_import_round_trip_and_twice_changes_nothing(cli, rows, exported, db, contents):
    assert rows("import", exported, "--db", db) == {"added": 16}
    before = db.read_bytes()
    assert rows("import", exported, exported, "--db", db) == {"added": 0}
    assert db.read_bytes() == before
    assert contents(db) == contents(db.with_name("source.db"))
    assert cli("records", "export", "--db", db)[1] == exported.read_text()


def test_import_from_a_pipe(exported, db, contents):
    command = [sys.executable, "-m", "tilewright", "records", "import", "-", "--db", db]
    subprocess.run(command, input=exported.read_bytes(), check=True, capture_output=True)
    assert len(contents(db)) == 16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_survives_windows_and_json_tools(exported, db, contents, encoding):
    lines = [json.dumps(json.loads(line), sort_keys=True, ensure_ascii=False) for line in exported.open()]
    lines = [line.replace("+00:00", "Z") for line in lines]
    exported.write_text("\r\n\r\n".join(lines).replace("100000000000.0", "100000000000"), encoding=encoding)
    import_records(exported, db)
    assert contents(db) == contents(db.with_name("source.db"))


def edited(**changes):
    return lambda data: json.dumps({**data, "id": None, **changes})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: json.dumps(data)[:-20], "not JSON"),
        (lambda data: "[1, 2]", "not a Tilewright record"),
        (lambda data: json.dumps({**data, "seconds": 1e-9}), "does not match its id"),
        (lambda data: json.dumps({k: v for k, v in data.items() if k != "knobs"}), "'knobs' is missing"),
        (lambda data: "[" * 100_000, "nested more than"),
        (lambda data: " " * (limits.LINE_BYTES + 1), "longer than"),
        (edited(format=2), "upgrade Tilewright"),
        (edited(surprise=1), "'surprise' is unknown"),
        (edited(seconds=float("nan")), "seconds must be"),
        (edited(seconds=-1), "seconds must be"),
        (edited(seconds=10**400), "seconds must be"),
        (edited(seconds=None), "only if"),
        (edited(threads=10**9), "threads must be"),
        (edited(threads=2.0), "threads must be"),
        (edited(size=2**70), "size must be"),
        (edited(knobs={"rows": {"py/object": "os.system"}}), "knobs must be"),
        (edited(operator={"family": "linear", "alpha": float("inf")}), "operator must be"),
        (edited(hardware=[]), "hardware must be"),
        (edited(status=["ok"]), "status must be"),
        (edited(log="\ud800"), "log must be"),
    ],
)
def test_a_bad_import_names_the_line_and_changes_nothing(cli, exported, save, record, tmp_path, spoil, cause):
    lines = exported.read_text().splitlines()
    lines[4] = spoil(json.loads(lines[4]))
    exported.write_text("\n".join(lines))
    existing = save("existing.db", [record()])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for target in (existing, tmp_path / "new.db"):
        status, _, message = cli("records", "import", exported, "--db", target)
        assert status == 2
        assert "records.jsonl, line 5" in message
        assert cause in message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_merging_in_any_order_gives_the_same_best_and_twice_changes_nothing(rows, save, search, tmp_path):
    a, b = save("a.db", search(run="a")), save("b.db", [*search(0.5, run="b"), *search(run="b", threads=4)])
    ab, ba = tmp_path / "ab.db", tmp_path / "ba.db"
    assert (merge([a, b], ab), merge([b, a], ba)) == (48, 48)
    before = ab.read_bytes()
    assert rows("merge", a, b, ab, "--db", ab) == {"added": 0}
    assert ab.read_bytes() == before
    assert rows("best", "--db", ab) == rows("best", "--db", ba)
    assert merge(b, tmp_path / "four.db", Filter(threads=4)) == 16


def test_a_merge_with_a_bad_source_changes_nothing(save, search, record, exported, contents):
    good, target = save("good.db", search()), save("target.db", [record()])
    with pytest.raises(tw.Error, match=r"records\.jsonl is not a Tilewright database"):
        merge([good, exported], target)
    with pytest.raises(tw.Error, match="use merge"):
        import_records(good, target)
    assert len(contents(target)) == 1


@pytest.mark.parametrize("command", ["export", "report"])
def test_an_output_never_replaces_a_database(cli, save, search, contents, command):
    db = save("precious.db", search())
    status, _, message = cli("records", command, "--db", db, "--output", db)
    assert (status, len(contents(db))) == (2, 16)
    assert "is a database" in message


def test_records_that_lost_their_run_are_not_skipped_in_silence(save, search, tmp_path):
    source = save("source.db", [*search(run="a"), *search(run="b")])
    with contextlib.closing(sqlite3.connect(source)) as connection, connection:
        connection.execute("DELETE FROM runs WHERE id = 1")
    for copy in (export_records, merge):
        with pytest.raises(tw.Error, match="missing runs"):
            copy(source, tmp_path / "copy")
