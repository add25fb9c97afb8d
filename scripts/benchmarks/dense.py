"""The float32 linear layer. It needs the extra bench, and takes about 80 minutes on two cores."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tilewright as tw
from benchmarks import operator_cases
from benchmarks.operators import Contestant, beside_peers, speed_over, tuned
from benchmarks.runner import THREADS, Benchmark, peak_mebibytes
from tilewright.benchmark.peers import PEERS
from tilewright.measure import timing
from tilewright.ops import linear
from tilewright.records import text

TRIALS = 64
MOST_COLD_ROWS = 16
DYNAMIC = linear(tw.Dynamic(1, 16, 128), 1536, 384)
# Each has a layer of a ragged or a run-time size, the m to call it with, and the round static layer beside it.
RAGGED = {
    "m=127": (linear(127, 768, 768), 127, linear(128, 768, 768)),
    "n=3073": (linear(512, 3073, 768), 512, linear(512, 3072, 768)),
    "n=65": (linear(512, 65, 768), 512, linear(512, 64, 768)),
    "k=769": (linear(128, 768, 769), 128, linear(128, 768, 768)),
    **{f"run-time m={m}": (DYNAMIC, m, linear(m if m <= 16 else 128, 1536, 384)) for m in (1, 16, 101, 128, 301)},
}
# Each has the shape of x, and whether the layer has a bias.
TINY = {"one row": ((1, 16), False), "with a bias": ((1, 16), True), "with batch axes too": ((2, 2, 16), True)}


def ragged(case, settings):
    op, m, round_op = case
    cold = m <= MOST_COLD_ROWS
    ours, other = Contestant(tuned(op, settings), m, cold), Contestant(tuned(round_op, settings), round_op.m, cold)
    speed, _ = speed_over(ours.call, other.call, seconds=4, most=1000)
    yield {"beside": round_op, "speed per FLOP": speed * op.flops(m) / round_op.flops(round_op.m)}


def tiny_call(case, settings):
    shape, has_bias = case
    x, weight, bias = torch.randn(shape), torch.randn(16, 16), torch.randn(16)
    constants = (weight, bias) if has_bias else (weight,)
    layer = tuned(linear(x.numel() // 16, 16, 16, bias=has_bias), settings).bind(*constants)
    eager = functools.partial(torch.nn.functional.linear, x, *constants)
    speed, seconds = speed_over(functools.partial(layer, x), eager, seconds=2, most=1000)
    yield {"time": text.duration(seconds), "over F.linear": speed}


def first_tunings(op, settings):
    """Run `tilewright tune` three times with an empty database and cache, and then time the three winners."""
    weight, x = torch.randn(op.n, op.k), torch.randn(op.m, op.k)
    calls, rows = [], []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            arguments = f"tune linear --m {op.m} --n {op.n} --k {op.k} --trials {settings.trials} --threads {THREADS}"
            command = [sys.executable, "-m", "tilewright", *arguments.split(), f"--seed={seed}", f"--db={folder}/t.db"]
            environment, start, peak = {**os.environ, "TILEWRIGHT_CACHE": folder}, time.monotonic(), 0
            with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
                while process.poll() is None:
                    peak = max(peak, largest_process(process.pid))
                    time.sleep(0.2)
            rows.append({"seed": seed, "took": f"{time.monotonic() - start:.1f} s", "largest process, MiB": peak})
            calls.append(functools.partial(tw.load(op, f"{folder}/t.db").bind(weight), x))
    samples = timing.interleave(calls, seconds=5, most=1000)
    ratios = [timing.ratio(times, samples[0]) for times in samples]
    for row, ratio in zip(rows, ratios, strict=True):
        yield row | {"time over the fastest winner's": ratio / min(ratios)}


def largest_process(pid):
    """Return the largest peak, in MiB, among a process and its descendants."""
    try:
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for file in lists for child in file.read_text().split()]
        return max([peak_mebibytes(pid), *map(largest_process, children)])
    except OSError:  # it has just ended
        return 0


beside_all_peers = beside_peers(list(PEERS), rounds=60, is_cold=lambda op: op.m <= MOST_COLD_ROWS)
BENCHMARKS = {
    "tuning": Benchmark({"128x1536x384": linear(128, 1536, 384)}, first_tunings, TRIALS),
    "tiny": Benchmark(TINY, tiny_call, TRIALS),
    "listed": Benchmark(operator_cases.from_file("dense.csv"), beside_all_peers, TRIALS),
    "more": Benchmark(operator_cases.from_file("dense_more.csv"), beside_all_peers, TRIALS),
    "random": Benchmark(operator_cases.random_layers(), beside_all_peers, TRIALS),
    "ragged": Benchmark(RAGGED, ragged, TRIALS),
}
