"""What commit db2cb5b stored. Every later release must open it whole: never write data/ again."""

import json
import platform
import shutil

import pytest
import released_cases as cases
import torch

import tilewright as tw
from tilewright.models.tuning.tune import operators_of
from tilewright.ops import registry
from tilewright.records import Database, import_records
from tilewright.serving.selection import choice_of

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it was tuned for x86-64")


@pytest.fixture
def old(unpacked, tmp_path):
    (tmp_path / "old.db").write_bytes(unpacked("tuning.db"))
    return tmp_path / "old.db"


def contents(db):
    with Database(db) as database:
        return list(database.records())


def test_operators_keep_their_keys(data, operators):
    keys = json.loads((data / "keys.json").read_text())["operators"]
    assert {name: op.key for name, (op, _, _) in operators.items()} == keys


def test_a_models_layers_and_groups_differ_only_in_their_run_time_sizes(data):
    def without_sizes(key):
        fields = json.loads(key)
        if fields["family"] == "group":
            return fields["digest"]
        return str({**fields, "m": None, "height": None, "width": None})

    stored = json.loads((data / "keys.json").read_text())["model"]
    found = [op.key for op in operators_of(cases.Model(), cases.IMAGE)]
    assert sorted(map(without_sizes, found)) == sorted(map(without_sizes, stored))


def test_the_records_of_every_family_open_whole(old, db, unpacked, tmp_path):
    (tmp_path / "records.jsonl").write_bytes(unpacked("records.jsonl"))
    import_records(tmp_path / "records.jsonl", db)
    records = contents(old)
    assert contents(db) == records
    assert [r.id for r in records] == [json.loads(line)["id"] for line in unpacked("records.jsonl").splitlines()]
    assert len({record.operator["family"] for record in records}) == 16
    for record in records:
        assert registry.operator_from(record.operator).key == record.key.operator
        assert choice_of(record)
    stale = {(finding.kind, finding.record.operator["family"]) for finding in tw.check_records(old)}
    assert stale == {("stale", family) for family in ("batch_matmul", "conv2d", "function")}


@on_x86
def test_the_records_still_serve_correct_kernels(old, operators, assert_serves):
    for name, (op, _, _) in operators.items():
        kernel = tw.load(op, old, threads=2, fallback=True)
        assert "default schedule" not in (kernel.fallback or "")
        assert_serves(kernel, name)


@on_x86
def test_the_operators_of_a_model_still_load(old, data):
    keys = json.loads((data / "keys.json").read_text())["model"]
    stored = {record.key.operator: record.operator for record in contents(old)}
    for key in keys:
        kernel = tw.load(registry.operator_from(stored[key]), old, threads=2, fallback=True)
        assert "default schedule" not in (kernel.fallback or "")


def test_every_layout_packs_the_same_bytes(unpacked, operators):
    stored = json.loads(unpacked("layouts.json"))
    for name, op, constants, _ in cases.layouts(operators):
        digests = stored.pop(name)
        assert digests == {layout: cases.packed_digest(op, constants, json.loads(layout)) for layout in digests}, name
    assert not stored


def test_a_quantised_folder_gives_the_same_output(data):
    model = tw.load_quantized(data / "quantized")
    assert sum(isinstance(module, tw.QuantizedLinear) for module in model.modules()) == 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    expected = torch.tensor(json.loads((data / "logits.json").read_text()))
    torch.testing.assert_close(model(cases.TOKENS).logits[:, -1], expected, atol=1e-5, rtol=0)


@on_x86
def test_a_pack_is_still_measured(data, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ISA", "sse2")
    (result,) = tw.measure_pack(shutil.copytree(data / "pack", tmp_path / "pack"), progress=False)
    assert result.best.status == "ok" and result.best.operator["dtype"] == "bfloat16"
