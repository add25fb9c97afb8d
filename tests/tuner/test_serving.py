import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.measure import binaries
from tilewright.measure.bench import Bench
from tilewright.ops import registry
from tilewright.records.store.store import Store
from tilewright.search_space.cpu.program import ProgramSpace
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload
from tilewright.serving.selection import select

OP = tw.ops.linear(64, 96, 512)
OTHER_ISA = "neon" if detect().isa != "neon" else "avx512"


@pytest.fixture
def builds(monkeypatch):
    """The knobs of every build from here on."""
    seen, build = [], Bench._build
    monkeypatch.setattr(Bench, "_build", lambda *arguments: seen.append(arguments[2]) or build(*arguments))
    return seen


@pytest.fixture
def add(db, record):
    """Store a winner of OP for some machine and thread count, and return its knobs."""

    def store(hardware, threads, seconds=1e-3, **fields):
        knobs = registry.space_of(Workload(OP, OP.m, hardware, threads)).analytic_best
        place = {"operator": OP.to_dict(), "size": OP.m, "hardware": hardware.to_dict(), "threads": threads}
        place["knobs_version"] = ProgramSpace.version
        with Store(db, write=True) as database:
            database.add([record(**{**place, "stage": "final", "knobs": knobs, "seconds": seconds, **fields})])
        return knobs

    return store


def works(kernel):
    op = kernel.op
    return bool(kernel(torch.ones(op.m, op.k), torch.ones(op.n, op.k)).eq(op.k).all())


def test_loading_never_tunes_and_never_creates_a_database(db, builds):
    with pytest.raises(tw.NotTuned, match="no database"):
        tw.load(OP, db)
    assert builds == []
    with pytest.warns(UserWarning, match="default schedule"):
        kernel = tw.load(OP, db, fallback=True)
    assert works(kernel)
    assert "no database" in kernel.fallback
    assert not db.exists()


def test_the_record_for_this_host_and_the_nearest_thread_count(db, add):
    add(dataclasses.replace(detect(), isa=OTHER_ISA, extensions=()), 2, seconds=1e-9)
    with pytest.raises(tw.NotTuned, match="other instructions"):
        select(OP, db, 2, fallback=False)
    foreign = add(dataclasses.replace(detect(), model="Another CPU"), 2, seconds=1e-8)
    with pytest.raises(tw.NotTuned, match="tuned for Another CPU"):
        select(OP, db, 2, fallback=False)
    assert select(OP, db, 2, fallback=True).choices[OP.m].knobs == foreign

    own = {threads: add(detect(), threads, seconds=1e-3 / threads) for threads in (1, 8)}
    for asked, served in ((1, 1), (2, 1), (4, 8), (64, 8)):
        chosen = select(OP, db, asked, fallback=True)
        assert (chosen.threads, chosen.choices[OP.m].knobs, chosen.fallback) == (served, own[served], None)
    assert tw.load(OP, db, threads=2).threads == 1


def test_knobs_outside_the_space_are_never_built(db, add, builds):
    knobs = registry.space_of(Workload(OP, OP.m, detect(), 2)).analytic_best
    add(detect(), 2, knobs={**knobs, "rows": 100_000})
    with pytest.raises(tw.NotTuned, match="outside the space"):
        tw.load(OP, db, threads=2)
    assert builds == []


def test_a_kernel_compiles_at_most_once_and_a_damaged_one_is_rebuilt(tuned, operators, builds, python, monkeypatch):
    op, home = operators["decode"], tuned.parent / "cache"
    assert works(tw.load(op, tuned))
    assert builds == []  # tuning left its winner in the cache
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(home))
    for _ in range(2):
        tw.export(op, tuned.parent / "bundle", tuned)
    assert len(builds) == 1
    serving = tw.load(op, tuned)
    for library in home.glob("*.so"):
        library.write_bytes(library.read_bytes()[:1000])
    assert works(serving)
    assert works(tw.load(op, tuned))
    assert len(builds) == 2

    script = "import sys, tilewright as tw; tw.load(tw.ops.linear(1, 40, 24), sys.argv[1]); print(*sys.modules)"
    assert not {"tvm", "xgboost"} & set(python(script, tuned, CC="no-such-compiler").split())


def test_after_the_generator_changes_records_load_but_no_old_binary_does(tuned, operators, builds, monkeypatch):
    monkeypatch.setattr(binaries, "generator", lambda: "a later release")
    monkeypatch.setattr(ProgramSpace, "version", ProgramSpace.version + 1)
    assert works(tw.load(operators["decode"], tuned))
    assert len(builds) == 1
    result = tw.tune(operators["decode"], tuned, trials=2, threads=2, progress=False)
    assert sum(record.stage == "trial" for record in result.records) == 2
    assert result.best.knobs_version == ProgramSpace.version


def test_the_generator_hash_covers_the_schedules(monkeypatch):
    before, read = binaries.generator(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == "microkernel.py"))
    assert binaries.generator.__wrapped__() != before


SERVE_A_BUNDLE = """
import sys
for name in ("tvm", "xgboost", "numpy", "rich", "typer", "platformdirs", "filelock"):
    sys.modules[name] = None
import torch, tilewright as tw
op = tw.ops.linear(tw.Dynamic(1, 32), 70, 48, epilogue="residual")
y = tw.load(op, bundle=sys.argv[1])(torch.ones(5, 48), torch.ones(70, 48), torch.ones(5, 70))
print(y.unique().tolist())
"""


def test_a_bundle_runs_with_no_compiler(tuned, operators, tmp_path, python):
    tw.export(operators["dynamic"], tmp_path / "kernels", tuned)
    tw.export([operators["decode"]], tmp_path / "kernels", tuned)
    moved = shutil.move(tmp_path / "kernels", tmp_path / "else where")
    assert python(SERVE_A_BUNDLE, moved, PATH="", TILEWRIGHT_CACHE=str(tmp_path / "none")).strip() == "[49.0]"
    assert not (tmp_path / "none").exists()
    assert works(tw.load(operators["decode"], bundle=moved))
    with pytest.raises(tw.NotTuned, match="has no kernel for"):
        tw.load(operators["layer"], bundle=moved)


def test_a_bundle_and_the_cache_share_one_launcher(tuned, operators, tmp_path):
    folder = tw.export(operators["decode"], tmp_path / "kernels", tuned)
    assert tw.load(operators["decode"], bundle=folder).code.launcher is tw.load(operators["layer"], tuned).code.launcher


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda manifest, _: manifest.update(version=99), "needs a newer Tilewright"),
        (lambda manifest, _: manifest.update(format="other"), "not a bundle's manifest"),
        (lambda manifest, _: manifest["content"]["kernels"][0]["layout"].update(vectors=7), "was altered"),
        (lambda _, folder: next(folder.glob("linear-*")).write_bytes(b"\x7fELF"), "linear-.* is damaged"),
        (lambda _, folder: next(folder.glob("launcher-*")).unlink(), "launcher-.*missing"),
    ],
)
def test_a_damaged_bundle_is_refused(tuned, operators, tmp_path, damage, cause):
    folder = tw.export(operators["decode"], tmp_path / "kernels", tuned)
    manifest = json.loads((folder / "manifest.json").read_text())
    damage(manifest, folder)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(tw.Error, match=cause):
        tw.load(operators["decode"], bundle=folder)


def test_a_bundle_refuses_a_cpu_that_lacks_its_instructions(tuned, operators, tmp_path, monkeypatch):
    folder = tw.export(operators["decode"], tmp_path / "kernels", tuned)
    other = dataclasses.replace(detect(), isa=OTHER_ISA, extensions=())
    monkeypatch.setattr("tilewright.search_space.hardware.detect", lambda: other)
    with pytest.raises(tw.Error, match=f"this CPU lacks {min(detect().vector.flags)}"):
        tw.load(operators["decode"], bundle=folder)


def test_a_failed_export_writes_nothing(tuned, operators, tmp_path):
    with pytest.raises(tw.NotTuned):
        tw.export([operators["decode"], OP], tmp_path / "kernels", tuned)
    assert not (tmp_path / "kernels").exists()
