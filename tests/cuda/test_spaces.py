"""The GPU's spaces and their prior, against what an H100 measured."""

import dataclasses
import importlib
from pathlib import Path

import numpy as np
import pytest
from gpu_cases import space_of

import tilewright as tw
from tilewright.cost_model import prior
from tilewright.migrations import knobs as migrations
from tilewright.ops import registry
from tilewright.packs import storage

SCRIPTS = Path(__file__).parents[2] / "scripts"
DENSE = tw.ops.linear(4096, 4096, 4096, dtype="float16")
LOW_BIT = tw.ops.quantized_linear(1, 8192, 8192, "uint4", group_size=128, dtype="float16")


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("measured")


def test_every_measured_candidate_is_still_in_its_space(measured):
    surveys = [*measured.read(measured.GPU_PATH), *measured.read(SCRIPTS / "h100/records.jsonl.xz")]
    assert all(record.knobs in survey.space for survey in surveys for record in survey.records)


def test_the_prior_ranks_unseen_operators_better_than_the_analytic_model(measured):
    surveys = measured.read(measured.GPU_PATH)
    fresh, unseen = measured.prior_without(surveys, surveys[::3]), [each.training_sets[0] for each in surveys[::3]]
    learned, analytic = (
        np.mean([each.times[rate(each.table).totals.argmin()] for each in unseen]) for rate in (fresh, lambda t: t)
    )
    assert learned < min(analytic, 0.1)
    assert sorted(fresh.names) == sorted(prior.shipped(gpu=True).names)


def test_knobs_of_version_1_name_the_same_candidates():
    tiles = {"block_m": 256, "block_n": 128, "tile_m": 64, "tile_n": 64, "block_k": 64}
    dense = {**tiles, "stages": 4, "shared": "swizzled", "vector": 16, "split": 1, "group": 8}
    assert migrations.candidate(space_of(DENSE), dense, 1) == {**dense, "engine": "warps"}
    low_bit = {"engine": "gemv_mma", "block_m": 8, "warp_m": 8, "tiles": 2, "warps_n": 1, "slices": 8, "ahead": 1}
    assert migrations.candidate(space_of(LOW_BIT), {**low_bit, "split": 1}, 1) == {**low_bit, "split": 1, "early": 0}


@pytest.mark.parametrize("op", [DENSE, dataclasses.replace(LOW_BIT, m=512)], ids=["dense", "low-bit"])
def test_only_hopper_gets_warpgroups(op):
    hopper = space_of(op)
    later = dataclasses.replace(hopper.workload.hardware, extensions=("large_shared",))
    knobs = hopper.nearest({"engine": "warpgroups"})
    assert knobs["engine"] == "warpgroups" and not hopper.flags(knobs) <= later.flags
    for space in (space_of(op, "sm_80"), registry.space_of(dataclasses.replace(hopper.workload, hardware=later))):
        assert space.nearest(knobs)["engine"] != "warpgroups"


def test_a_pack_for_an_unknown_card_has_candidates_for_those_after_hopper(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.nvcc.find", lambda: None)
    (entry,) = storage.read(
        tw.write_pack(DENSE, tmp_path / "p", tmp_path / "no.db", target="cuda:sm_90", trials=3)
    ).entries
    assert [each.knobs["engine"] for each in entry.candidates] == ["warps", "warpgroups", "warpgroups"]
