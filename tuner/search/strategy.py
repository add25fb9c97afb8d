"""Which candidates to measure next."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.search.cost_model import CostModel, Observation
from tilewright.search_space.space import Knobs, Space, identity

_SAMPLES = 400
_PARENTS = 4
_CLIMBS, _LEADERS = 2, 20
# What a knob value that was never tried adds to a score. It fades as the value is tried.
_CURIOSITY = 1.0
# One pick in this many is random, in case both the analytic order and the model are wrong.
_RANDOM_EVERY = 8


@dataclass(frozen=True)
class Proposal:
    knobs: Knobs
    cost: float | None  # predicted, relative to torch


def propose(space: Space, observations: Sequence[Observation], count: int, seed: int) -> list[Proposal]:
    """Up to `count` candidates that were never measured; fewer only if the space has run out."""
    rng = random.Random(f"{seed}/{len(observations)}")
    pool = _pool(space, observations, count, rng)
    if not pool:
        return []
    model = CostModel(space, observations, seed)
    scores = _climb(space, model, pool, {identity(observation.knobs) for observation in observations})
    tried = Counter(item for observation in observations for item in observation.knobs.items())

    def promise(i: int) -> float:
        return scores[i] + _CURIOSITY * sum(1 / (1 + tried[item]) ** 2 for item in pool[i].items())

    left, batch = list(range(len(pool))), []
    for number in range(len(observations), len(observations) + min(count, len(pool))):
        if pool[left[0]] == space.analytic_best:
            pick = left[0]
        else:
            pick = rng.choice(left) if (number + 1) % _RANDOM_EVERY == 0 else max(left, key=promise)
        left.remove(pick)
        tried.update(pool[pick].items())
        batch.append(Proposal(pool[pick], model.cost(scores[pick])))
    return batch


def _climb(space: Space, model: CostModel, pool: list[Knobs], measured: set[Any]) -> list[float]:
    """Score the pool, and extend it uphill from the best candidate of each knob value. A value is then
    judged in good company, and not by the knobs that happened to come with it."""
    scores, known = model.scores(pool), measured | {identity(knobs) for knobs in pool}
    expanded: set[int] = set()
    for _ in range(_CLIMBS):
        leaders = {item: i for i in sorted(range(len(pool)), key=scores.__getitem__) for item in pool[i].items()}
        starts = sorted(set(leaders.values()) - expanded, key=lambda i: -scores[i])[:_LEADERS]
        expanded.update(starts)
        near = {identity(knobs): knobs for i in starts for knobs in space.neighbours(pool[i])}
        if fresh := [knobs for key, knobs in near.items() if key not in known]:
            known.update(near)
            pool += fresh
            scores += model.scores(fresh)
    return scores


def _pool(space: Space, observations: Sequence[Observation], count: int, rng: random.Random) -> list[Knobs]:
    """The analytic best, the neighbours of the fastest so far, and a random sample."""
    fastest = sorted((o for o in observations if o.cost is not None), key=lambda o: o.cost or 0)
    parents = [space.nearest(o.knobs) for o in fastest[:_PARENTS]] or [space.analytic_best]
    near = [knobs for parent in parents for knobs in space.neighbours(parent)]
    sampled = [space.sample(rng) for _ in range(_SAMPLES)]
    measured = {identity(observation.knobs) for observation in observations}
    pool = {identity(knobs): knobs for knobs in (space.analytic_best, *near, *sampled)}
    fresh = [knobs for key, knobs in pool.items() if key not in measured]
    if len(fresh) < count:  # the space is nearly spent, so go through it
        rest = (knobs for knobs in space if identity(knobs) not in measured and identity(knobs) not in pool)
        fresh += itertools.islice(rest, count)
    return fresh
