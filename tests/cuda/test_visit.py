"""scripts/gpu_visit.py, with the emulator for a GPU."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.benchmark import comparison
from tilewright.measure.worker import Worker
from tilewright.packs import storage, writing
from tilewright.records.store.store import Store

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def visit(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr("gpu_kit.write_wheels", lambda folder, _: folder.mkdir(exist_ok=True))  # that needs a network
    return importlib.import_module("gpu_visit")


@pytest.fixture
def small(visit, monkeypatch):
    """All of it but streams and graphs, on fewer and smaller operators."""
    timed = {"doubled": (visit.function(lambda x: x * 2, (4, 64)), 1.0), "product": (visit.low_bit(1, 32, 256), 3.0)}
    monkeypatch.setattr(visit, "TIMED", timed)
    monkeypatch.setattr(visit, "PEERS", ["torch"])
    monkeypatch.setattr(visit, "TRIALS", 2)
    monkeypatch.setattr(visit.gpu_checks, "SAMPLED", [])
    monkeypatch.setattr(visit.gpu_checks, "TRIALS", 1)
    monkeypatch.setattr(visit.gpu_checks, "CHECKS", [c for c in visit.gpu_checks.CHECKS if "cuda" not in c.__name__])
    return visit


def lines(path):
    return set(path.read_text().splitlines()) if path.exists() else set()


def test_a_visit_that_is_cut_short_goes_on_at_a_fresh_host(emulated, small, tmp_path, monkeypatch, capsys):
    small.prepare(kit := tmp_path / "kit", "cuda:sm_90", tmp_path / "none.db")
    monkeypatch.setattr("tilewright.measure.bench.Bench._build", lambda *_: pytest.fail("the host has no TVM"))
    bench, perform, timed, saved = comparison.bench, Worker.perform, [], []

    def on_a_fresh_host(name):
        monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / name / "cache"))
        passed = small.visit(shutil.copytree(kit, tmp_path / name / "kit"), tmp_path / name / "out")
        shutil.copytree(tmp_path / name / "out", kit, dirs_exist_ok=True)
        return passed

    def noting_what_is_saved(worker, order, task, deadline):
        if task.stage == "trial":
            saved.append(len(lines(tmp_path / "first/out/records.jsonl")))
        return perform(worker, order, task, deadline)

    def stopping_at_inductor(named, db, threads, peers, *others):
        timed.append((named[0][0], "inductor" in peers))
        if "inductor" in peers and not (tmp_path / "second").exists():
            assert len(json.loads((tmp_path / "first/out/figures.json").read_text())) == 2
            raise KeyboardInterrupt
        return bench(named, db, threads, ["torch"], *others)

    monkeypatch.setattr(Worker, "perform", noting_what_is_saved)
    monkeypatch.setattr(comparison, "bench", stopping_at_inductor)
    assert not on_a_fresh_host("first")
    printed, records, jobs = capsys.readouterr().out, lines(kit / "records.jsonl"), len(storage.read(kit).entries)
    assert "STOPPED" in printed and "FAILED" not in printed, printed
    assert saved[:jobs] == sorted(set(saved[:jobs])) and saved[jobs - 1] < len(records)
    assert timed == [("doubled", False), ("product", False), ("doubled", True)]

    assert on_a_fresh_host("second")
    assert timed[3:] == [("doubled", True)] and lines(kit / "records.jsonl") == records
    assert [row["name"] for row in json.loads((kit / "figures.json").read_text())] == ["doubled", "product"]
    assert {path.name for path in (tmp_path / "second/out").iterdir()} == {"records.jsonl", "figures.json"}


def test_prepare_saves_as_it_goes_and_resumes(emulated, small, tmp_path, db, record, monkeypatch):
    monkeypatch.setattr(small.gpu_checks, "operators", list)
    monkeypatch.setattr(small, "TRIALS", 1)
    add, added, kit = writing.PackBuilder.add, [], tmp_path / "kit"

    def stopping_once(builder, job, *others):
        added.append(job.name)
        if len(added) == 2:
            raise KeyboardInterrupt
        add(builder, job, *others)

    monkeypatch.setattr(writing.PackBuilder, "add", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        small.prepare(kit, "cuda:sm_90", db)
    assert [entry.name for entry in storage.read(kit).entries] == ["doubled"] and not (kit / "run").exists()
    small.prepare(kit, "cuda:sm_90", db)
    pack = storage.read(kit)
    assert [entry.name for entry in pack.entries] == ["doubled", "product"] and (kit / "run").exists()
    assert added == ["doubled", "product", "product"]

    with Store(db, write=True) as database:
        database.add([record()])
    monkeypatch.setattr("gpu_kit.MOST_BYTES", 1000)
    with pytest.raises(tw.Error, match="a visit carries at most"):
        small.prepare(kit, "cuda:sm_90", db)
    assert added[3:] == ["doubled", "product"] and not (kit / "run").exists()  # new records, so a new pack


def test_run_installs_its_wheels_and_keeps_the_log_and_the_status(tmp_path):
    kit, output = tmp_path / "a kit", tmp_path / "an output"
    for name in ("wheels", "scripts"):
        (kit / name).mkdir(parents=True)
    with zipfile.ZipFile(kit / "wheels/carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
        wheel.writestr("carried-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 1\n")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    (kit / "scripts/gpu_visit.py").write_text("import carried, sys; print(sys.argv[1:]); sys.exit(3)")
    command = ["bash", shutil.copyfile(SCRIPTS / "gpu_host", kit / "run"), output]
    done = subprocess.run(command, env={**os.environ, "PYTHON": sys.executable}, capture_output=True, check=False)
    assert done.returncode == 3
    assert str(["visit", str(kit), "--output", str(output)]) in lines(output / "log.txt")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_on_a_real_gpu(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(visit, "TIMED", {})
    visit.prepare(tmp_path / "visit", "cuda", tmp_path / "none.db")
    assert visit.visit(tmp_path / "visit")
