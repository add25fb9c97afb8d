"""Tunes single operators, and times their kernels beside peers or beside each other."""

import functools
import statistics

import torch

import tilewright as tw
from tilewright.benchmark import comparison
from tilewright.benchmark.passes import over
from tilewright.measure import timing
from tilewright.measure.conditions import constant_bytes
from tilewright.ops import registry
from tilewright.search_space.hardware import detect


def tuned(op, settings, **options):
    """Tune the operator within the settings' budget, and return its kernel."""
    tw.tune(op, settings.db, trials=settings.trials, time_limit=settings.time_limit, progress=False, **options)
    return tw.load(op, settings.db)


def beside_peers(peers, rounds, is_cold=lambda op: False, more_columns=lambda kernel, figures: {}):
    """Return a measure for cases that each make an operator. `is_cold` says which are timed on cold weights."""

    def measure(make_operator, settings):
        kernel = tuned(op := make_operator(), settings)
        figures = comparison.compare(kernel, op.sizes[0], peers, is_cold(op), rounds).figures()
        row = comparison.for_people({"name": None, "operator": {"family": op.family}, "size": op.sizes[0], **figures})
        yield {**row, "operator": None, "speed-up": figures["speedup"], **more_columns(kernel, figures)}

    return measure


class Contestant:
    """A kernel on sample inputs. With cold weights, one call passes through enough copies to leave the caches.

    Attributes:
        layers: The number of kernel calls in one `call`.
        constants, expected: The sample's constants, and its float64 result.
    """

    def __init__(self, kernel, size, cold):
        generator = torch.Generator().manual_seed(0)
        self.constants, variables, self.expected = registry.tensor_side(kernel.op).showcase(size, generator)
        self.layers = timing.cold_copies(constant_bytes(kernel.op), detect()) if cold else 1
        copies = [kernel.bind(**self.constants) for _ in range(self.layers)]
        inputs = [tensor.clone() for tensor in variables.values()]
        self.call = over(copies, *inputs) if cold else functools.partial(copies[0], *inputs)


def speed_over(call, other, seconds, most):
    """Time two calls in turn. Return the first one's speed over the other's, and its median seconds."""
    samples, other_samples = timing.interleave([call, other], seconds, most)
    return timing.ratio(other_samples, samples), statistics.median(samples)
