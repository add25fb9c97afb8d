"""What a short tuning is worth, and what it costs. It takes about an hour on two cores, half of it MetaSchedule's."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch

import tilewright as tw
from benchmarks.operators import Contestant
from benchmarks.runner import THREADS, Benchmark
from tilewright.measure import ray_fleet, timing, worker
from tilewright.measure.conditions import is_cold
from tilewright.ops import attention, conv2d, from_function, linear, quantized_linear
from tilewright.records import text
from tilewright.search.session import Session

HERE = Path(__file__).parent

# None of these is among the surveyed operators.
UNSEEN = [
    linear(160, 1152, 576),
    linear(1, 3584, 896),
    linear(14, 1792, 1280),
    linear(777, 96, 640, bias=True, epilogue="silu"),
    linear(40, 512, 4096),
    quantized_linear(1, 5120, 2560, "uint4", group_size=64, activations="int8"),
    quantized_linear(72, 1280, 1280, "int4", group_size=128, activations="int8"),
    conv2d(1, 128, 28, 28, 128, 3, padding=1, layout="nhwc"),
    conv2d(1, 512, 14, 14, 256, 1),
    attention(1, 12, 197, 197, 64),
]
AGAINST_METASCHEDULE = {
    "gemm 128×1536×384": lambda: linear(128, 1536, 384),
    "gemm 384×768×768": lambda: linear(384, 768, 768),
    "convolution 56×56×64": lambda: conv2d(1, 64, 56, 56, 64, 3, padding=1, layout="nhwc"),
    "softmax 12×384×384": lambda: from_function(lambda x: x.softmax(-1), [torch.randn(12, 384, 384)]),
}


def call_of(kernel):
    """Return a call of the kernel on weights that are as cold as they were in tuning."""
    size = kernel.op.sizes[0]
    return Contestant(kernel, size, is_cold(kernel.op, size, "auto")).call


def timed_search(op, db, **options):
    """Tune the operator. Return its kernel, and the seconds and the trials that the search took."""
    start = time.monotonic()
    result = tw.tune(op, db, progress=False, **options)
    return tw.load(op, db), time.monotonic() - start, sum(record.stage == "trial" for record in result.records)


def short_searches(op, settings):
    """Search with each budget from an empty database, and give each winner's time over that of 256 trials."""
    longest, _, _ = timed_search(op, settings.folder / f"unseen{UNSEEN.index(op)}.db", trials=256, seed=1)
    with tempfile.TemporaryDirectory() as empty, warnings.catch_warnings(action="ignore"):
        guessed = tw.load(op, f"{empty}/none.db", fallback=True)
        short, short_wall, _ = timed_search(op, f"{empty}/a.db", trials=16)
        usual, wall, trials = timed_search(op, f"{empty}/b.db")
    base, *samples = timing.interleave(list(map(call_of, (longest, guessed, short, usual))), seconds=4, most=1000)
    ratios = dict(zip(("no trial", "16 trials", "default"), (timing.ratio(s, base) for s in samples), strict=True))
    yield ratios | {"16 took": f"{short_wall:.1f} s", "default took": f"{wall:.1f} s, {trials} trials"}


def seconds_from_scratch(name, db, trials):
    """Return the wall time of tuning in a new process with an empty cache, imports and start-up included."""
    script = (
        "import sys, benchmarks.tuning as b;"
        f"b.tw.tune(b.AGAINST_METASCHEDULE[sys.argv[1]](), sys.argv[2], trials={trials}, threads=b.THREADS)"
    )
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.monotonic(), {**os.environ, "TILEWRIGHT_CACHE": cache}
        command = [sys.executable, "-c", script, name, db]
        subprocess.run(command, env=environment, cwd=HERE.parent, check=True, capture_output=True)
        return time.monotonic() - start


def beside_metaschedule(name, settings):
    """Give our winners' speed over that of MetaSchedule's winner, and the time that each search took."""
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    import tvm

    peer_folder = settings.folder / f"metaschedule{list(AGAINST_METASCHEDULE).index(name)}"
    if not (peer_folder / "winner.json").exists():
        command = [sys.executable, "-P", HERE / "metaschedule_peer.py", name, peer_folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    peer = json.loads((peer_folder / "winner.json").read_text())
    with tempfile.TemporaryDirectory() as empty:
        walls = [seconds_from_scratch(name, f"{empty}/{trials}.db", trials) for trials in (4, None)]
        calls = [call_of(tw.load(AGAINST_METASCHEDULE[name](), f"{empty}/{trials}.db")) for trials in (4, None)]
    operands = [tvm.runtime.tensor(torch.randn(shape).numpy()) for shape in peer["shapes"]]
    calls.append(functools.partial(tvm.runtime.load_module(str(peer_folder / "winner.so"))["main"], *operands))
    # Each has a thread pool of its own, which must have stopped spinning before the other is timed.
    rounds = timing.rounds(calls, sample_seconds=0.02, settle=0.3)
    short, usual, theirs = zip(*(next(rounds) for _ in range(15)), strict=True)
    yield {
        "MetaSchedule took": f"{peer['wall']:.0f} s, {peer['working trials']} good trials",
        "its time": text.duration(statistics.median(theirs)),
        "by its own timer": text.duration(peer["its own best"]),
        "4 trials took": f"{walls[0]:.1f} s",
        "4 trials": timing.ratio(theirs, short),
        "default took": f"{walls[1]:.1f} s",
        "default": timing.ratio(theirs, usual),
    }


def coordinator_cost(operators, settings):
    """Give the time that the coordinating process spends on a trial: ranking, sending and committing."""
    spent = {"searching": 0.0, "waiting": 0.0}

    def counted(owner, method, account, finish=lambda result: result):
        function = getattr(owner, method)

        def call(*arguments):
            start = time.monotonic()
            try:
                return finish(function(*arguments))
            finally:
                spent[account] += time.monotonic() - start

        return mock.patch.object(owner, method, call)

    with (
        tempfile.TemporaryDirectory() as empty,
        counted(ray_fleet.RayFleet, "collect", "waiting"),
        counted(worker.Worker, "perform", "waiting", finish=list),
        counted(Session, "search", "searching"),
    ):
        tw.tune(linear(1, 8, 8), f"{empty}/warm.db", trials=1, progress=False, ray=settings.ray)
        spent.update(searching=0, waiting=0)
        results = tw.tune(operators, f"{empty}/timed.db", trials=settings.trials, progress=False, ray=settings.ray)
    trials = sum(record.stage == "trial" for result in results for record in result.records)
    yield {
        "trials": trials,
        "spent on each": text.duration((spent["searching"] - spent["waiting"]) / trials),
        "waited for each": text.duration(spent["waiting"] / trials),
    }


BENCHMARKS = {
    "unseen": Benchmark({str(op)[:70]: op for op in UNSEEN}, short_searches),
    "metaschedule": Benchmark({name: name for name in AGAINST_METASCHEDULE}, beside_metaschedule),
    "coordinator": Benchmark({"five operators": UNSEEN[0:9:2]}, coordinator_cost, trials=32),
}
