"""Replay search strategies on the surveyed records. It takes no measurement.

    python scripts/replay.py [--plot FILE]

No operator is ranked by a prior that was trained on it.
"""

import argparse
import functools
import math
import random
import statistics

import measured
import numpy as np

from tilewright.cost_model.candidates import CandidatePool
from tilewright.cost_model.training_sets import cost_of
from tilewright.records import text
from tilewright.search.strategy import Strategy
from tilewright.search_space.space import identity

FOLDS = 6
SEEDS = 5
BATCH = 4
NEAR = 1.03
SHOWN = (1, 2, 4, 8, 16, 32, 64)


class Replay:
    """A replay runs search strategies on one survey's recorded times.

    Each strategy returns the slowdowns of the candidates, in the order in which it would try them. A slowdown is a
    candidate's time divided by the best time.
    """

    def __init__(self, survey, prior):
        self.survey, self.prior = survey, prior
        self.candidates = [record.knobs for record in survey.records]
        self.records = {identity(record.knobs): record for record in survey.records}
        costs = np.array([cost_of(record) or math.inf for record in survey.records])
        self.slowdowns = costs / costs.min()

    def pool(self, models):
        return CandidatePool(self.survey.space, self.survey.cold, models, among=self.candidates)

    def analytic(self):
        """Order the candidates by the analytic estimate alone."""
        return self.slowdowns[np.argsort(self.pool([]).table.totals, kind="stable")]

    @functools.cached_property
    def _rated(self):
        return self.pool([self.prior])

    def ranked(self):
        """Order the candidates by the prior, which learns nothing from the trials."""
        return self.slowdowns[np.argsort(self._rated.table.totals, kind="stable")]

    def searched(self, seed, trials=SHOWN[-1]):
        """Run the real search until it has taken `trials` and is near the best. It sees each time with 1% of noise."""
        strategy, noise, order = Strategy(self._rated, seed), random.Random(seed), []
        while len(order) < trials or min(order) > NEAR:
            batch = [proposal.knobs for proposal in strategy.propose(BATCH)]
            if not batch:
                break
            times = [self.slowdowns[self._rated.index_of(knobs)] for knobs in batch]
            seen = [None if math.isinf(time) else time * noise.lognormvariate(0, 0.01) for time in times]
            strategy.observe(list(zip(batch, seen, strict=True)))
            order += times
        return np.array(order)

    def random_trials(self):
        """Return the mean number of random draws that it takes to find a candidate near the best."""
        return (len(self.slowdowns) + 1) / (np.sum(self.slowdowns <= NEAR) + 1)

    def random_curve(self):
        rng = np.random.default_rng(0)
        return np.mean([curve(rng.permutation(self.slowdowns)) for _ in range(500)], axis=0)


def curve(order):
    """Return the best time divided by the best time so far, after each trial."""
    scores = 1 / np.minimum.accumulate(order)[: SHOWN[-1]]
    return np.pad(scores, (0, SHOWN[-1] - len(scores)), "edge")


def trials_needed(order):
    """Return the number of the first trial that is near the best."""
    return int(np.argmax(order <= NEAR)) + 1


def held_out(surveys):
    """Return a replay of each survey, with a prior that was not trained on it."""
    folds = [surveys[first::FOLDS] for first in range(FOLDS)]
    priors = [measured.prior_without(surveys, fold) for fold in folds]
    return [Replay(survey, priors[number % FOLDS]) for number, survey in enumerate(surveys)]


def top(replays, order):
    """Format the mean top-1 and top-5 scores of the strategy `order`."""
    scores = np.array([curve(order(replay))[[0, 4]] for replay in replays])
    return "{:.3f} {:.3f}".format(*scores.mean(axis=0))


def report(replays):
    """Print the tables that compare the strategies, and return each strategy's mean curve."""
    rows, curves, needed = [], {"search": [], "prior alone": [], "analytic order": [], "random": []}, []
    for replay in replays:
        searches = [replay.searched(seed) for seed in range(SEEDS)]
        ordered_curves = np.mean(list(map(curve, searches)), axis=0), curve(replay.ranked()), curve(replay.analytic())
        for strategy_curves, scores in zip(curves.values(), (*ordered_curves, replay.random_curve()), strict=True):
            strategy_curves.append(scores)
        ours = statistics.mean(map(trials_needed, searches))
        needed.append((ours, trials_needed(replay.analytic()), replay.random_trials()))
        rows.append(
            {
                "operator": replay.survey.name,
                "measured": f"{len(replay.candidates)} of {len(replay.survey.space)}",
                "top-1, top-5": top([replay], Replay.ranked),
                "analytic": top([replay], Replay.analytic),
                "trials to 3%: search, analytic, random": "{:.1f} {:.0f} {:.1f}".format(*needed[-1]),
            }
        )
    text.print_table(rows)
    print(f"mean top-1 and top-5: {top(replays, Replay.ranked)}; analytic order: {top(replays, Replay.analytic)}")
    print("mean trials to 3%: search {:.1f}, analytic order {:.1f}, random {:.1f}".format(*np.mean(needed, axis=0)))
    print(f"geometric mean of search over random: {statistics.geometric_mean(n[0] / n[2] for n in needed):.2f}")
    means = {name: np.mean(scores, axis=0) for name, scores in curves.items()}
    text.print_table([{"after": name, **{str(n): f"{c[n - 1]:.3f}" for n in SHOWN}} for name, c in means.items()])
    return means


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, scores), style in zip(curves.items(), ("-", "--", "-.", ":"), strict=True):
        axes.plot(range(1, len(scores) + 1), scores, style, label=name)
    axes.set_xscale("log")
    axes.set_xticks(SHOWN, map(str, SHOWN))
    axes.set(xlabel="trials", ylabel="best time over the best so far")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    surveys = measured.read()
    replays = held_out(surveys)
    curves = report([replay for replay in replays if replay.survey.name])
    small = [replay for replay in replays if not replay.survey.name]
    print(f"{len(small)} small samples: {top(small, Replay.ranked)}; analytic order: {top(small, Replay.analytic)}")
    others = [survey for survey in surveys if survey.cpu != surveys[0].cpu]
    prior = measured.prior_without(surveys, others)
    foreign = [Replay(survey, prior) for survey in others]
    print(f"{len(foreign)} on an unseen CPU: {top(foreign, Replay.ranked)}; analytic: {top(foreign, Replay.analytic)}")
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
