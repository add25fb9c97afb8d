"""Fused functions, convolutions and attention. It takes about half an hour on two cores."""

from benchmarks import operator_cases
from benchmarks.operators import beside_peers
from benchmarks.runner import Benchmark

TRIALS = 16
beside_inductor = beside_peers(["torch", "inductor"], rounds=30)
beside_onednn = beside_peers(["torch", "onednn"], rounds=30)

BENCHMARKS = {
    "listed": Benchmark(operator_cases.fused_functions(first_list=True), beside_inductor, TRIALS),
    "more": Benchmark(operator_cases.fused_functions(first_list=False), beside_inductor, TRIALS),
    "conv": Benchmark(operator_cases.resnet50("nhwc"), beside_onednn, TRIALS),
    "conv_nchw": Benchmark(operator_cases.resnet50("nchw"), beside_onednn, TRIALS),
    "windows": Benchmark(operator_cases.windows(), beside_onednn, trials=8),
    "attention": Benchmark(operator_cases.attention(), beside_inductor, TRIALS),
}
