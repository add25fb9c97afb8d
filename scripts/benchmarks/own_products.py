"""Products as users write them, beside the built-in operators that compute the same. Both are tuned alike."""

import products

from benchmarks.operators import speed_over, tuned
from benchmarks.runner import Benchmark
from tilewright.records import text

CASES = products.cases(product=(128, 1536, 1024), batch=(12, 256, 256, 64), image=(128, 28, 128))


def beside_built_in(make_pair, settings):
    pair = make_pair()
    users = products.bound(tuned(pair.written, settings, weights="warm"), pair.inputs)
    built_in = products.bound(tuned(pair.built_in, settings, weights="warm"), pair.built_in_inputs)
    speed, seconds = speed_over(users, built_in, seconds=2, most=200)
    yield {"time": text.duration(seconds), "over the built-in": speed}


BENCHMARKS = {"products": Benchmark(CASES, beside_built_in, trials=16)}
