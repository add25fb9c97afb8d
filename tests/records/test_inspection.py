import csv
import dataclasses
import io
import json
import shlex

import pytest

import tilewright as tw
from tilewright.measure.bench import Bench, Rejected
from tilewright.records import Database, Filter

DYNAMIC = {"family": "linear", "m": [1, 16], "n": 128, "k": 32, "dtype": "float16"}
HOSTILE = ["=cmd|' /C calc'!A0", "x'); DROP TABLE records; --", "[bold red]a[/]\x1b[2J:smile:\n%s{0}", "100%_"]


@pytest.fixture
def fleet(save, search):
    other = {"model": "Big Xeon", "isa": "avx512"}
    return save(
        "fleet.db",
        [
            *search(run="aa11", name="Up"),
            *search(run="aa11", operator=DYNAMIC, size=16),
            *search(run="bb22", hardware=other, threads=8),
        ],
    )


@pytest.mark.parametrize(
    ("options", "listed", "best"),
    [
        ("", 48, 3),
        ("--operator LINEAR", 48, 3),
        ("--operator conv2d", 0, 0),
        ("--shape 8x64x32", 32, 2),
        ("--shape m=16,k=32", 16, 1),
        ("--shape m=1", 0, 0),
        ("--dtype fp16", 16, 1),
        ("--hardware xeon", 16, 1),
        ("--hardware avx2 --threads 8", 0, 0),
        ("--status failed", 3, 0),
        ("--stage final --run aa", 6, 2),
        ("--name up", 16, 1),
    ],
)
def test_filters(rows, fleet, options, listed, best):
    assert len(rows("list", "--db", fleet, *options.split())) == listed
    assert [row["knobs"]["rows"] for row in rows("best", "--db", fleet, *options.split())] == [1] * best


def test_the_three_formats_and_python_agree(cli, rows, fleet):
    with Database(fleet) as database:
        ids = [record.id for record in database.best(Filter(threads=2))]
        assert database.get(ids[0][:8].upper()).id == ids[0]
    options = ("best", "--db", fleet, "--threads", 2)
    assert [row["id"] for row in rows(*options)] == ids
    assert [row["id"] for row in csv.DictReader(io.StringIO(cli("records", *options, "--format", "csv")[1]))] == ids
    assert [line.split()[0] for line in cli("records", *options)[1].splitlines()[1:]] == [id[:10] for id in ids]


def test_a_cut_list_says_so(cli, fleet):
    _, out, message = cli("records", "list", "--db", fleet, "--limit", 5)
    assert len(out.splitlines()) == 6
    assert "more than these 5" in message


def test_show_explains_a_winner(cli, fleet):
    status, out, _ = cli("records", "show", "--db", fleet, "--name", "up")
    assert status == 0
    for fact in ("rows=1", "2.00× over torch's 2 ms", "of 100 GFLOP/s", "1e-06", "tilewright=0.1.0", "+100.0%"):
        assert fact in out
    for arguments in ((), ("zz",), ("--shape", "big")):
        assert cli("records", "show", "--db", fleet, *arguments)[0] == 2


def test_spread_and_roofline(record):
    timed = record(seconds=1e-6, samples=(1e-6, 9e-7, 1.1e-6, 5e-6, 8e-7))
    assert timed.spread == pytest.approx(0.2)
    assert timed.roofline == pytest.approx(0.32768)
    assert dataclasses.replace(timed, cold=True).roofline == pytest.approx(0.5632)


@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text(cli, rows, save, record, name):
    db = save("names.db", [record(name=name), record(name="1000", threads=1), record(status="crash", log=name)])
    assert [row["name"] for row in rows("list", "--db", db, f"--name={name}")] == [name]
    table = cli("records", "list", "--db", db)[1]
    assert len(table.splitlines()) == 4
    assert name.replace("\x1b", r"\x1b").replace("\n", r"\n") in table
    assert "\x1b" not in cli("records", "show", "--db", db, "--status", "crash")[1]
    cells = [
        cell
        for row in csv.reader(io.StringIO(cli("records", "list", "--db", db, "--format", "csv")[1]))
        for cell in row
    ]
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ({"seconds": 1.5e-3}, "slower"),
        ({"seconds": 0.5e-3}, "faster"),
        ({"seconds": 1.03e-3}, "noise"),
        ({"seconds": 2e-3, "baseline_seconds": 4e-3}, "noise"),  # a busy machine
        ({"baseline_seconds": 1e-3}, "noise"),  # a faster torch
        ({"seconds": 1.2e-3, "samples": (0.9e-3, 1e-3, 1.2e-3, 1.4e-3, 1.6e-3)}, "noise"),
        ({"seconds": 2e-3, "samples": (1e-3, *[2e-3] * 8)}, "noise"),  # as fast as ever in a quiet moment
        ({"seconds": 5e-3, "cold": True}, "incomparable"),
        ({"status": "wrong"}, "broken"),
    ],
)
def test_diff_tells_regressions_from_noise(cli, rows, save, record, new, verdict):
    before, after = record(run="a1", stage="final"), record(run="b2", stage="final", **new)
    databases, runs = (save("old.db", [before]), save("new.db", [after])), ("a", "b", "--db")
    assert [row["verdict"] for row in rows("diff", *databases)] == [verdict]
    assert [row["verdict"] for row in rows("diff", *runs, save("both.db", [before, after]))] == [verdict]
    failed = cli("records", "diff", *databases, "--fail-on-regression")[0]
    assert failed == (verdict in ("slower", "broken", "incomparable"))


def test_a_gate_that_compares_nothing_fails(cli, save, record):
    old, new = save("old.db", [record()]), save("new.db", [record(threads=4)])
    assert [difference.verdict for difference in tw.records.diff(old, new)] == ["removed", "added"]
    assert cli("records", "diff", old, new, "--fail-on-regression")[0] == 1
    assert "no run with the id" in cli("records", "diff", "run-1", "absent", "--db", old)[2]


def test_show_gives_the_code_and_reproduces_a_failure(cli, db, save, monkeypatch):
    best = tw.tune(tw.ops.linear(4, 32, 16), db, trials=1, progress=False).best
    shown = json.loads(cli("records", "show", best.id, "--db", db, "--tir", "--asm", "--format", "json")[1])
    assert "prim_func" in shown["tir"]
    assert "__tvm_ffi_main:" in shown["asm"]

    untimed = {"seconds": None, "samples": (), "baseline_seconds": None}
    failed = dataclasses.replace(best, status="build_error", log="ld: no space left", **untimed)
    hostile = dataclasses.replace(failed, knobs={**best.knobs, "prefetch": "__import__('os').abort()"})
    other = save("it's here.db", [failed, hostile])
    out = cli("records", "show", failed.id, "--db", other)[1]
    assert "ld: no space left" in out
    command = shlex.split(next(line for line in out.splitlines() if line.startswith("reproduce")))[2:]
    assert cli(*command)[1].startswith("ok: ")
    monkeypatch.setattr(Bench, "_build", lambda *_: Rejected("build_error", "ld: no space left"))
    assert cli(*command)[::2] == (1, "tilewright: build_error: ld: no space left\n")
    for option in ("--tir", "--reproduce"):
        assert "outside this release's space" in cli("records", "show", hostile.id, "--db", other, option)[2]
    assert [(f.kind, f.record) for f in tw.check_records(other)] == [("unusable", hostile)]
