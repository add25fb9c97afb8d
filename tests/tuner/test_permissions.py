"""What is written for others to read has the modes that the umask allows."""

import os
import stat

import pytest
import torch

import tilewright as tw


@pytest.fixture
def umask():
    """It gives the group more than the usual one does, and others less."""
    before = os.umask(0o007)
    yield 0o007
    os.umask(before)


def test_every_file_and_folder_honours_the_umask(tuned_once, operators, umask, tmp_path, monkeypatch, cli):
    pytest.importorskip("safetensors")
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "new/cache"))
    op, model = operators["decode"], torch.nn.Sequential(torch.nn.Linear(8, 8))
    tw.quantize(model, "int8")
    tw.save_quantized(model, tmp_path / "new/quantized")
    tw.records.export_records(tuned_once, tmp_path / "records.jsonl")
    tw.records.import_records(tmp_path / "records.jsonl", db := tmp_path / "imported.db")
    tw.export(op, tmp_path / "new/bundle", db)
    tw.measure_pack(tw.write_pack(op, tmp_path / "new/pack", db, trials=1), progress=False)
    assert cli("records", "report", "--db", db, "-o", tmp_path / "report.html")[0] == 0
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert {".safetensors", ".jsonl", ".db", ".so", ".o", ".json", ".html"} <= {path.suffix for path in modes}
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in modes}
