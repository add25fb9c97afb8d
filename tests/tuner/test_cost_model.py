"""The models and the strategy, on recorded and on made-up timings. Nothing is built or timed."""

import dataclasses
import importlib
import random
import statistics
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.cost_model import boosting, prior
from tilewright.cost_model.candidates import CandidatePool, guess
from tilewright.cost_model.features import FeatureExtractor
from tilewright.cost_model.neighbourhood import Neighbourhood
from tilewright.cost_model.training_sets import training_set
from tilewright.ops import registry
from tilewright.records.store.store import Store
from tilewright.search import stopping
from tilewright.search.loop import strategy_for
from tilewright.search.strategy import Strategy
from tilewright.search_space.hardware import Hardware, detect
from tilewright.search_space.space import Workload, identity
from tilewright.serving.selection import select

HARDWARE = Hardware("test", "avx512")


def space_of(m, n, k, hardware=HARDWARE):
    return registry.space_of(Workload(tw.ops.linear(m, n, k), m, hardware, 2))


SPACE = space_of(128, 1536, 384)


def cost(knobs, space=SPACE):
    """A machine on which the analytic model and the prior are wrong, in ways that can be learned."""
    quirks = (knobs["unroll"] != 1) + (knobs["prefetch"] != "none") + (knobs["vectors"] != 2)
    return space.estimate(knobs) / space.estimate(space.analytic_best) * 1.15**quirks


def search(seed, trials):
    strategy, noise, seen = Strategy(CandidatePool(SPACE, False, [prior.shipped()]), seed), random.Random(seed), []
    while len(seen) < trials:
        batch = [proposal.knobs for proposal in strategy.propose(4)]
        strategy.observe([(knobs, cost(knobs) * noise.gauss(1, 0.02)) for knobs in batch])
        seen += batch
    return seen


@pytest.fixture
def taught(db, record):
    """Store a search of some shape on that machine."""

    def store(space, costs=cost, **fields):
        rng, workload = random.Random(0), space.workload
        place = {"operator": workload.op.to_dict(), "size": workload.size, "hardware": workload.hardware.to_dict()}
        candidates = list({identity(knobs): knobs for knobs in (space.sample(rng) for _ in range(60))}.values())
        times = [costs(knobs, space) for knobs in candidates]
        outcomes = [{"seconds": time * 1e-3} if time else {"status": "crash"} for time in times]
        with Store(db, write=True) as database:
            database.add(record(knobs=k, **place, **own, **fields) for k, own in zip(candidates, outcomes, strict=True))
        return min(zip(candidates, times, strict=True), key=lambda pair: pair[1] or 1e9)[0]

    return store


def first_picks(db, space, count):
    with Store(db) as database:
        return [proposal.knobs for proposal in strategy_for(space, False, 0, Neighbourhood(database)).propose(count)]


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "scripts")
        yield importlib.import_module("measured"), importlib.import_module("replay")


def test_a_prior_ranks_operators_that_it_was_not_trained_on(scripts):
    measured, replay = scripts
    surveys = measured.read()
    large = [survey for survey in surveys if survey.name]
    fresh = measured.prior_without(surveys, large)
    replays = [replay.Replay(survey, fresh) for survey in large]
    assert len(replays) >= 12
    (top_1, top_5), (analytic_1, analytic_5) = (
        np.mean([replay.curve(order(each))[[0, 4]] for each in replays], axis=0)
        for order in (replay.Replay.ranked, replay.Replay.analytic)
    )
    assert top_1 > max(0.9, analytic_1) and top_5 > max(0.96, analytic_5)
    searched = statistics.mean(replay.trials_needed(each.searched(seed=0, trials=1)) for each in replays)
    assert searched < 0.35 * statistics.mean(each.random_trials() for each in replays)
    # A feature that was added or renamed since the prior was trained would do nothing.
    assert sorted(fresh.names) == sorted(prior.shipped().names)


def test_every_surveyed_candidate_is_still_in_its_space(scripts):
    """Users' records name such candidates too."""
    assert all(record.knobs in survey.space for survey in scripts[0].read() for record in survey.records)


def test_numpy_reads_the_prior_as_xgboost_does():
    rng, booster = random.Random(0), boosting.xgboost.Booster(model_file=prior.PATH)
    table = FeatureExtractor(SPACE, cold=True)([SPACE.sample(rng) for _ in range(50)])
    theirs = booster.inplace_predict(table.rows(booster.feature_names), predict_type="margin")
    assert np.ptp(theirs) > 0.01
    np.testing.assert_allclose(prior.shipped()(table).totals - table.totals, theirs, atol=1e-5)


def test_a_seed_repeats_and_no_candidate_does():
    seen = search(0, 24)
    assert len(set(map(identity, seen))) == 24
    assert seen == search(0, 24)


def test_the_search_overcomes_a_wrong_prior():
    ranked = sorted(SPACE, key=SPACE.estimate)
    optimum, rng = min(map(cost, ranked)), random.Random(0)
    found = statistics.mean(min(map(cost, search(seed, 48))) for seed in range(3))
    sampled = statistics.mean(min(cost(SPACE.sample(rng)) for _ in range(48)) for _ in range(20))
    assert found < 1.03 * optimum
    assert found < min(sampled, *map(cost, ranked[:48]))


def test_what_other_shapes_taught_decides_the_first_pick(db, taught):
    for shape in ((64, 1024, 512), (200, 768, 768), (96, 3072, 256)):
        taught(space_of(*shape), run=str(shape))
    assert cost(first_picks(db, SPACE, 1)[0]) < 0.85 * cost(guess(SPACE, cold=False))


def test_failures_on_other_shapes_are_avoided(db, taught):
    favourite = guess(SPACE, cold=False)["unroll"]
    taught(space_of(96, 1024, 512), lambda knobs, space: knobs["unroll"] != favourite and space.estimate(knobs) * 1e-6)
    assert all(knobs["unroll"] != favourite for knobs in first_picks(db, SPACE, 6))


def test_the_nearest_winner_seeds_a_search(db, taught):
    near = taught(space_of(128, 1536, 448), lambda knobs, _: 1 + random.Random(str(knobs)).random())
    taught(space_of(2, 64, 9000), run="far")
    with Store(db) as database:
        assert next(Neighbourhood(database).winners(SPACE)).knobs == SPACE.nearest(near)
    assert SPACE.nearest(near) in first_picks(db, SPACE, 2)


def test_records_that_make_no_sense_teach_nothing(db, taught, record):
    taught(space_of(96, 1024, 512), knobs_version=99)
    with Store(db, write=True) as database:
        place = {"operator": {"family": "linear", "m": "many"}, "hardware": HARDWARE.to_dict()}
        database.add(record(knobs={"rows": rows}, **place) for rows in range(9))
        assert Neighbourhood(database).training_sets(SPACE) == []
    assert len(first_picks(db, SPACE, 4)) == 4


def test_an_unseen_shape_follows_a_near_winner_with_no_measurement(db, taught):
    near, own = space_of(128, 1536, 400, detect()), space_of(128, 1536, 384, detect())
    usual = guess(own, cold=False)
    liked = near.nearest({**usual, "unroll": 2 if usual["unroll"] == 4 else 4})
    near.sample = lambda rng: rng.choice([liked, *near.neighbours(liked)][:6])
    assert taught(near, lambda knobs, _: 1 + (knobs != liked)) == liked
    chosen = select(own.workload.op, db, 2, fallback=True)
    assert chosen.choices[128].knobs == own.nearest(liked) != usual
    assert "default schedule" in chosen.fallback


def test_a_program_learns_which_of_its_steps_is_to_blame():
    rng = np.random.default_rng(0)
    table = FeatureExtractor(SPACE, False)([SPACE.analytic_best] * 80)
    values = np.stack([np.broadcast_to([0, 1], (80, 2)), rng.integers(2, size=(80, 2))], axis=-1).astype(np.float32)
    table = dataclasses.replace(table, names=("step", "knob"), values=values, times=np.zeros((80, 2)), kinds=("a", "b"))
    costs = 2 + 0.2 * values[:, 1, 1]
    learned = boosting.train([training_set(table, list(costs))], boosting.DATABASE)(table).totals
    assert learned[costs == 2].max() < learned[costs > 2].min()


def test_the_default_budget_ends_when_it_stalls_or_nears_the_roofline(record):
    def reason(times, **fields):
        return stopping.reason(SPACE, [record(seconds=t, knobs=SPACE.analytic_best, **fields) for t in times])

    assert reason([1e-3] * 12) is None
    assert reason([1e-3] * 30) == "stalled"
    assert reason([1e-3] * 29 + [9e-4]) is None
    assert reason([1e-3] * 30, status="crash") is None
    assert reason([1e-3] * 8, flops=96_000_000) == "near the roofline"
    assert reason([1e-3] * 2, flops=96_000_000) is None
