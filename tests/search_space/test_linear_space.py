import itertools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.migrations import knobs as migrations
from tilewright.ops import registry
from tilewright.search_space.cpu.blocking import block_lengths, share
from tilewright.search_space.cpu.program import ProgramSpace
from tilewright.search_space.hardware import ISAS, Hardware, detect
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.space import Workload, identity


def space_of(m, n, k, isa="avx2", threads=2, **hardware):
    op = tw.ops.linear(m, n, k)
    return ProgramSpace(Workload(op, op.sizes[-1], Hardware("test", isa, **hardware), threads))


def test_counting_enumerating_and_sampling_agree():
    space = space_of(12, 96, 300)
    every = {identity(knobs) for knobs in space}
    assert len(every) == len(space) > 100
    rng = random.Random(0)
    assert {identity(space.sample(rng)) for _ in range(200)} <= every
    assert {identity(knobs) for knobs in space.neighbours(space.analytic_best)} <= every
    assert space.estimate(space.analytic_best) <= 1.02 * min(map(space.estimate, space))


@settings(max_examples=60)
@given(
    st.tuples(st.integers(0, 5000), st.integers(0, 5000), st.integers(0, 70000)),
    st.sampled_from([name for name, isa in ISAS.items() if not isa.gpu]),
    st.integers(1, 64),
)
def test_every_shape_has_candidates_whose_tile_fits_the_registers(shape, isa, threads):
    space, rng = space_of(*shape, isa, threads), random.Random(0)
    for knobs in (space.sample(rng) for _ in range(5)):
        assert knobs in space
        assert (knobs["rows"] + 1) * knobs["vectors"] + 1 <= ISAS[isa].registers
        assert knobs["threads"] <= threads
        assert 0 < space.estimate(knobs) < float("inf")


def test_a_cache_too_small_for_a_useful_block_still_gets_one():
    assert block_lengths(total=9, threads=1, most=2, least=3) == [2]


@pytest.mark.parametrize("shape", [(20000, 64, 128), (1, 512, 4096), (127, 3073, 768)])
@pytest.mark.parametrize("threads", [7, 60])
def test_tasks_cover_each_tile_once_and_are_balanced(shape, threads):
    space = space_of(*shape, "avx512", threads)
    knobs = space.analytic_best
    grid = space.steps(knobs)[0][0].grid(knobs)
    work = [
        list(itertools.product(range(*task.tiles), range(*task.panels), range(*task.chunks)))
        for task in map(grid.task, range(grid.count))
    ]
    covered = Counter(itertools.chain(*work))
    assert set(covered.values()) == {1}
    assert len(covered) == grid.tiles * grid.panels * grid.chunks
    used = knobs["threads"]
    assert used >= threads // 2
    loads = [sum(map(len, work[slice(*share(grid.count, used, thread))])) for thread in range(used)]
    assert max(loads) <= 1.3 * len(covered) / used


def test_the_space_follows_the_hardware_and_the_problem():
    def widest(space, knob):
        rng = random.Random(0)
        return max(space.sample(rng)[knob] for _ in range(300))

    assert widest(space_of(512, 512, 512, "avx512"), "rows") > widest(space_of(512, 512, 512, "avx2"), "rows")
    assert widest(space_of(512, 512, 65536, l2=2 << 20), "block_k") > widest(space_of(512, 512, 65536), "block_k")
    assert widest(space_of(1, 16, 16, threads=60), "threads") == 1
    assert space_of(1, 16, 65536, threads=8).analytic_best["slices"] > 1


def test_all_sizes_of_a_dynamic_operator_share_one_layout():
    op, rng = tw.ops.linear(tw.Dynamic(1, 16, 128), 1536, 384), random.Random(0)
    spaces = [ProgramSpace(Workload(op, size, detect(), 2)) for size in op.sizes]
    assert len({str(space.layouts(space.sample(rng))) for space in spaces for _ in range(50)}) == 1


def test_only_knobs_of_the_space_are_adopted():
    space = space_of(64, 64, 64)
    good = space.analytic_best
    assert migrations.candidate(space, good, space.version) == good
    assert migrations.candidate(space, good, space.version + 1) is None
    for bad in ({**good, "rows": 10**6}, {**good, "prefetch": "rm -rf"}, {**good, "extra": 1}, {}):
        assert migrations.candidate(space, bad, space.version) is None
        assert migrations.candidate(space, bad, space.version - 1) in space


def test_the_packed_layout_is_the_one_that_bundles_were_built_for():
    strips = Panels(n=130, k=77, lanes=16, vectors=3).strips
    assert [(s.count, s.columns, s.width, s.offset, s.along_k) for s in strips] == [
        (2, 48, 48, 0, False),
        (1, 32, 32, 7392, False),
        (1, 2, 2, 9856, True),
    ]


def test_equal_problems_have_one_key_that_round_trips():
    a = tw.ops.linear(tw.Dynamic(16, 1, 16), 8, 4, alpha=2, epilogue="residual + relu")
    b = tw.ops.linear(tw.Dynamic(1, 16), 8, 4, alpha=2.0, epilogue="residual+relu")
    assert a.key == b.key
    assert registry.operator_from(a.to_dict()) == b
    assert tw.ops.linear(1, 2, 3).key == '{"dtype":"float32","family":"linear","k":3,"m":1,"n":2}'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"m": -1}, "m must be from 0"),
        ({"n": 2.5}, "n must be an integer"),
        ({"k": 2**31}, "k must be from 0"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"epilogue": "tanh"}, "must be one of relu"),
        ({"epilogue": "relu+relu"}, "twice"),
        ({"alpha": float("nan")}, "alpha must be a finite"),
        ({"beta": 2}, "needs bias=True"),
        ({"bias": "no"}, "True or False"),
    ],
)
def test_bad_operators_name_the_cause(fields, cause):
    with pytest.raises(tw.Error, match=cause):
        tw.ops.linear(**{"m": 1, "n": 1, "k": 1, **fields})


def test_a_tall_run_time_m_is_not_sliced_for_the_sake_of_one_row():
    space = ProgramSpace(Workload(tw.ops.linear(tw.Dynamic(20000), 64, 128), 20000, Hardware("Test CPU", "avx512"), 2))
    assert {knobs["slices"] for knobs in space} == {1}
