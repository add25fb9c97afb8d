"""Real Roller hints as candidates. Needs the `bitblas` extra, and no GPU."""

import pytest
from gpu_cases import space_of

import tilewright as tw
from tilewright.cost_model.neighbourhood import Neighbourhood
from tilewright.measure import bitblas
from tilewright.records.store.store import Store
from tilewright.search import roller
from tilewright.search.loop import strategy_for

pytestmark = pytest.mark.skipif(not bitblas.installed(), reason="the bitblas extra is not installed")

OPERATORS = [
    tw.ops.linear(4096, 4096, 4096, dtype="float16"),
    tw.ops.linear(1024, 1024, 1024),
    tw.ops.linear(1, 4096, 4096, dtype="float16"),
    tw.ops.batch_matmul(4, 512, 512, 512, dtype="int8", transpose_b=True),
    tw.ops.quantized_linear(1, 8192, 8192, "uint4", group_size=128, dtype="float16"),
    tw.ops.quantized_linear(256, 4096, 4096, "nf4", group_size=64, dtype="float16"),
]


@pytest.mark.parametrize("op", OPERATORS, ids=str)
@pytest.mark.parametrize("isa", ["sm_80", "sm_90"])
def test_hints_become_candidates(op, isa):
    hints = roller.hints(space := space_of(op, isa))
    assert hints and all(roller.candidate_of(space, hint) in space for hint in hints)


def test_the_users_own_log_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (log := tmp_path / "out.log").write_text("mine")
    roller._process().stop()
    assert roller.hints(space_of(OPERATORS[0])) and log.read_text() == "mine"


@pytest.mark.parametrize("weight", ["uint3", "fp8_e5m2", "ternary"])
def test_a_format_that_it_lacks_gets_the_hints_of_the_nearest(weight):
    assert roller.seeds(space_of(tw.ops.quantized_linear(1, 4096, 4096, weight, group_size=128, dtype="float16")))


def test_a_hints_tiles_are_kept_and_it_is_tried_early(db):
    space = space_of(OPERATORS[0])
    hint, seeds = roller.hints(space)[0], roller.seeds(space)
    assert [seeds[0][name] for name in ("block_m", "block_n", "tile_m", "tile_n")] == [*hint["block"], *hint["shares"]]
    with Store(db, write=True) as database:
        first = [each.knobs for each in strategy_for(space, True, 0, Neighbourhood(database)).propose(4)]
    assert all(seed in first for seed in seeds)
