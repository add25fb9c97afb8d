"""The round trip of a pack, for the CPU. Those for GPUs are in tests/cuda."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.packs import storage
from tilewright.records import Database

TUNE = ("tune", "linear", "--m", "4,24", "--n", 96, "--k", 128, "--bias", "--trials", 3, "--threads", 2)
OP = tw.ops.linear(tw.Dynamic(4, 24), 96, 128, bias=True)


@pytest.fixture(scope="module")
def written(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("written")
    return tw.write_pack(tw.ops.linear(8, 32, 64), folder / "pack", folder / "none.db", trials=2)


@pytest.fixture
def pack(written, tmp_path):
    return shutil.copytree(written, tmp_path / "pack")


def test_the_round_trip_and_the_next_pack(cli, python, db, tmp_path):
    folder, lacking = tmp_path / "a pack; $(true)", tmp_path / "lacking"
    assert cli(*TUNE, "--db", db, "--pack", folder)[0] == 0
    first = storage.read(folder)
    assert [len(entry.candidates) for entry in first.entries] == [3, 3] and not db.exists()

    lacking.mkdir()
    for name in ("tvm", "xgboost", "scipy", "matplotlib"):
        (lacking / f"{name}.py").write_text("raise ImportError('not on this host')")
    # The script of the GPU visit must start on such a host too.
    command = "import gpu_visit; from tilewright.cli.main import main; main()"
    path = f"{lacking}:{Path(__file__).parents[2] / 'scripts'}"
    assert "records.jsonl" in python(command, "measure", folder, PYTHONPATH=path)
    assert tw.records.import_records(folder / "records.jsonl", db) > 6
    x, weight, bias = torch.randn(7, 128), torch.randn(96, 128), torch.randn(96)
    torch.testing.assert_close(tw.load(OP, db)(x, weight, bias), x @ weight.T + bias, atol=1e-4, rtol=0)
    assert not any(result.records for result in tw.measure_pack(folder, progress=False))

    assert cli(*TUNE, "--db", db, "--pack", folder)[0] == 0
    second = storage.read(folder)
    with Database(db) as database:
        best = {record.size: record.knobs for record in database.best()}
    for before, after in zip(first.entries, second.entries, strict=True):
        again = [each.knobs for each in after.candidates if each.knobs in [old.knobs for old in before.candidates]]
        assert again == [best[after.size]] == [after.candidates[0].knobs]
    assert {path.name for path in folder.iterdir()} == {*second.files, "manifest.json", "tuning.db", "records.jsonl"}
    (result,) = tw.measure_pack(folder, progress=False)
    assert sum(record.stage == "trial" for record in result.records) == 6


def test_another_host_resumes_from_the_records_alone(written, tmp_path, monkeypatch):
    """Each run is on a fresh host, and the first two have time for one candidate."""
    monkeypatch.setattr("tilewright.measure.bench.Bench._build", lambda *_: pytest.fail("the host has no TVM"))
    tried, carried = [], ""
    for number, limit in enumerate((0, 0, None)):
        monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / f"cache{number}"))
        folder = shutil.copytree(written, tmp_path / str(number))
        (folder / "records.jsonl").write_text(carried)
        (result,) = tw.measure_pack(folder, time_limit=limit, progress=False)
        tried.append([record.knobs for record in result.records if record.stage == "trial"])
        before, carried = carried, (folder / "records.jsonl").read_text()
        assert set(before.splitlines()) <= set(carried.splitlines())
        assert tw.load(result.op, folder / "tuning.db")(torch.ones(8, 64), torch.ones(32, 64)).eq(64).all()
    assert tried == [*([each.knobs] for each in storage.read(written).entries[0].candidates), []]


def test_tensors_travel_with_it(tmp_path):
    sparse = tw.ops.spmm((torch.rand(64, 64) < 0.1).float().to_sparse(), 16)
    tw.write_pack(sparse, tmp_path / "sparse", tmp_path / "none.db", trials=1)
    given = {"x": torch.ones(2, 8), "weight": torch.ones(8, 8)}
    tw.write_pack(tw.ops.linear(2, 8, 8), tmp_path / "given", tmp_path / "none.db", trials=1, inputs=given)
    inputs = [
        tw.measure_pack(tmp_path / name, time_limit=0, progress=False)[0].best.inputs for name in ("sparse", "given")
    ]
    assert inputs == ["normal", "given"]


def edit(folder, change):
    data = json.loads((folder / "manifest.json").read_text())
    change(data)
    (folder / "manifest.json").write_text(json.dumps(data))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("*.o")).write_bytes(b""), ".o is damaged"),
        (lambda folder: (folder / "manifest.json").unlink(), "is not a pack"),
        (lambda folder: edit(folder, lambda data: data["content"]["entries"][0]["operator"].update(k=1)), "altered"),
        (lambda folder: edit(folder, lambda data: data.update(version=3)), "newer Tilewright"),
    ],
)
def test_a_damaged_pack_is_refused(cli, pack, damage, message):
    damage(pack)
    status, _, errors = cli("measure", pack)
    assert (status, message in errors, (pack / "tuning.db").exists()) == (2, True, False)


def test_nothing_else_is_overwritten(pack, db, monkeypatch):
    before = {path: path.read_bytes() for path in pack.iterdir()}
    monkeypatch.setattr(storage, "MOST_BYTES", 1000)
    with pytest.raises(tw.InputError, match="fewer trials"):
        tw.write_pack(OP, pack, db, trials=1)
    assert {path: path.read_bytes() for path in pack.iterdir()} == before
    edit(pack, lambda data: data.update(format="tilewright-bundle"))
    with pytest.raises(tw.InputError, match="something else"):
        tw.write_pack(OP, pack, db, trials=1)
