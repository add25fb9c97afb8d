"""The search on made-up timings, in which the analytic model is wrong in ways that can be learned."""

import random
import statistics

import tilewright as tw
from tilewright.search.cost_model import CostModel, Observation
from tilewright.search.strategy import propose
from tilewright.search_space.cpu.linear import LinearSpace
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.space import Workload, identity

SPACE = LinearSpace(Workload(tw.ops.linear(128, 1536, 384), 128, Hardware("test", "avx512"), 2))


def cost(knobs):
    quirks = (knobs["unroll"] != 1) + (knobs["prefetch"] != "none") + (knobs["vectors"] != 5)
    return SPACE.estimate(knobs) / SPACE.estimate(SPACE.analytic_best) * 1.15**quirks


def search(seed, trials):
    seen, noise = [], random.Random(seed)
    while len(seen) < trials:
        seen += [Observation(p.knobs, cost(p.knobs) * noise.gauss(1, 0.02)) for p in propose(SPACE, seen, 8, seed)]
    return seen


def test_the_analytic_best_goes_first_and_a_seed_repeats():
    seen = search(0, 24)
    assert seen[0].knobs == SPACE.analytic_best
    assert len({identity(observation.knobs) for observation in seen}) == 24
    assert seen == search(0, 24)


def test_the_search_beats_random_sampling_and_the_analytic_order():
    ranked = sorted(SPACE, key=SPACE.estimate)
    optimum, rng = min(map(cost, ranked)), random.Random(0)
    found = statistics.mean(min(cost(o.knobs) for o in search(seed, 48)) for seed in range(3))
    sampled = statistics.mean(min(cost(SPACE.sample(rng)) for _ in range(48)) for _ in range(20))
    assert found < 1.02 * optimum
    assert found < min(sampled, *map(cost, ranked[:48]))


def test_the_model_learns_to_avoid_what_fails():
    rng = random.Random(0)
    samples = [SPACE.sample(rng) for _ in range(240)]
    model = CostModel(SPACE, [Observation(k, None if k["unroll"] == 4 else cost(k)) for k in samples[:40]], seed=0)
    ranked = sorted(zip(model.scores(samples[40:]), range(40, 240), strict=True), reverse=True)
    assert all(samples[i]["unroll"] != 4 for _, i in ranked[:20])
