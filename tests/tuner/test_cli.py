import json

import pytest

import tilewright as tw


def test_tune_bench_export_and_list(cli, db, tmp_path):
    shape = ["linear", "--m", "1,8", "--n", "48", "--k", "32", "--bias", "--epilogue", "gelu"]
    status, table, progress = cli("tune", *shape, "--name", "up", "--trials", 2, "--db", db)
    assert status == 0
    assert "gain" in table
    assert "tuning up" in progress

    records = json.loads(cli("records", "list", "--db", db, "--format", "json")[1])
    assert [(r["name"], r["size"]) for r in records if r["stage"] == "trial"] == [("up", 1)] * 2 + [("up", 8)] * 2

    figures = json.loads(cli("bench", "--db", db, "--rounds", 2, "--format", "json")[1])
    assert [row["size"] for row in figures] == [1, 8]
    assert all(row["speedup"] > 0 and row["error"] < 1e-4 and row["peer_error"] < 1e-4 for row in figures)

    assert cli("export", "--db", db, "--output", tmp_path / "kernels")[0] == 0
    op = tw.ops.linear(tw.Dynamic(1, 8), 48, 32, bias=True, epilogue="gelu")
    assert list(tw.load(op, bundle=tmp_path / "kernels").knobs) == [1, 8]


def test_doctor_builds_a_kernel_or_names_what_is_missing(cli, monkeypatch):
    status, report, _ = cli("doctor")
    assert status == 0
    assert "built and checked" in report
    monkeypatch.setenv("CC", "no-such-compiler")
    status, _, message = cli("doctor")
    assert status == 1
    assert "no-such-compiler" in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune", "name an operator"),
        ("tune conv", "neither an operator"),
        ("tune linear --m 1 --n 2", "--k: k is missing"),
        ("tune linear --m 1,024 --n 2 --k 3", "ambiguous"),
        ("tune linear --m 1 --n 2 --k 3 --dtype int3", "--dtype: dtype must be one of"),
        ("tune linear --m 1 --n 2 --k 3 --trials -1", "trials must be from 0"),
        ("tune absent.csv", "absent.csv: cannot read"),
        ("tune absent.csv --m 4", "--m needs an operator"),
        ("records list", "no database"),
        ("export", "no database"),
    ],
)
def test_bad_input_exits_with_2(cli, db, arguments, cause):
    status, out, message = cli(*arguments.split(), "--db", db)
    assert (status, out) == (2, "")
    assert cause in message
    assert not db.exists()


def test_help_records_and_naming_an_operator_load_no_heavy_module(tuned, python):
    script = """
import contextlib, io, sys, tilewright as tw
from tilewright.cli.main import app
tw.ops.linear(1, 2, 3)
with contextlib.redirect_stdout(io.StringIO()):
    for arguments in (["--help"], ["records", "list", "--db", sys.argv[1]]):
        app(arguments, standalone_mode=False)
print(*sys.modules)
"""
    assert not {"torch", "tvm", "tvm_ffi", "xgboost", "numpy", "matplotlib"} & set(python(script, tuned).split())
