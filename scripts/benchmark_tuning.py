"""What a short tuning is worth, and what it costs. Run nothing else meanwhile.

    python scripts/benchmark_tuning.py [--folder DIR] [SECTION ...]

It takes about an hour on two cores, half of it MetaSchedule's. With --folder, a second run skips the long searches.
The driver section also runs on a cluster, with --ray ADDRESS.
"""

import argparse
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

import metaschedule_peer
import torch

import tilewright as tw
from tilewright.benchmark.passes import over
from tilewright.measure import timing
from tilewright.measure.conditions import constant_bytes, is_cold
from tilewright.ops import attention, conv2d, from_function, linear, quantized_linear, registry
from tilewright.records import text
from tilewright.search_space.hardware import detect

HERE = Path(__file__).parent
THREADS = metaschedule_peer.THREADS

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
    """A call on weights as cold as they were in tuning, and how many layers it runs."""
    op, size = kernel.op, kernel.op.sizes[0]
    constants, variables, _ = registry.tensor_side(op).showcase(size, torch.Generator().manual_seed(0))
    if not is_cold(op, size, "auto"):
        layer = kernel.bind(**constants)
        return functools.partial(layer, *(tensor.clone() for tensor in variables.values()))
    copies = timing.cold_copies(constant_bytes(op), detect())
    return over([kernel.bind(**constants) for _ in range(copies)], *variables.values())


def tuned(op, db, **options):
    start = time.monotonic()
    result = tw.tune(op, db, progress=False, **options)
    return tw.load(op, db), time.monotonic() - start, sum(record.stage == "trial" for record in result.records)


def unseen(folder, _):
    """Each budget starts from an empty database. The winners are then timed side by side."""
    rows, columns = [], {"no trial": [], "16 trials": [], "default": []}
    for number, op in enumerate(UNSEEN):
        longest = tuned(op, folder / f"unseen{number}.db", trials=256, seed=1)[0]
        with tempfile.TemporaryDirectory() as own, warnings.catch_warnings(action="ignore"):
            guessed = tw.load(op, f"{own}/none.db", fallback=True)
            short, short_wall, _ = tuned(op, f"{own}/a.db", trials=16)
            usual, wall, trials = tuned(op, f"{own}/b.db")
        base, *samples = timing.interleave(list(map(call_of, (longest, guessed, short, usual))), seconds=4, most=1000)
        for column, taken in zip(columns.values(), samples, strict=True):
            column.append(timing.ratio(taken, base))
        shown = {name: text.times(column[-1]) for name, column in columns.items()}
        spent = {"16 took": f"{short_wall:.1f} s", "default took": f"{wall:.1f} s, {trials} trials"}
        rows.append({"time over that of 256 trials": str(op)[:70], **shown, **spent})
        print(*rows[-1].values(), file=sys.stderr)
    text.print_table(rows)
    print(", ".join(f"{name} {statistics.geometric_mean(column):.3f}×" for name, column in columns.items()))


def from_scratch(name, db, trials):
    """The wall time of a new process with an empty cache, imports and start-up included."""
    script = (
        "import sys, benchmark_tuning as b;"
        f"b.tw.tune(b.AGAINST_METASCHEDULE[sys.argv[1]](), sys.argv[2], trials={trials}, threads=b.THREADS)"
    )
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.monotonic(), {**os.environ, "TILEWRIGHT_CACHE": cache}
        subprocess.run(
            [sys.executable, "-c", script, name, db], env=environment, cwd=HERE, check=True, capture_output=True
        )
        return time.monotonic() - start


def metaschedule(folder, _):
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    import tvm

    rows, gains = [], []
    for number, (name, make) in enumerate(AGAINST_METASCHEDULE.items()):
        if not ((theirs := folder / f"metaschedule{number}") / "winner.json").exists():
            command = [sys.executable, HERE / "metaschedule_peer.py", name, theirs]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        peer = json.loads((theirs / "winner.json").read_text())
        with tempfile.TemporaryDirectory() as own:
            walls = [from_scratch(name, f"{own}/{trials}.db", trials) for trials in (4, None)]
            calls = [call_of(tw.load(make(), f"{own}/{trials}.db")) for trials in (4, None)]
        operands = [tvm.runtime.tensor(torch.randn(shape).numpy()) for shape in peer["shapes"]]
        calls.append(functools.partial(tvm.runtime.load_module(str(theirs / "winner.so"))["main"], *operands))
        # Each has a thread pool of its own, which must have stopped spinning before the other is timed.
        rounds = timing.rounds(calls, sample_seconds=0.02, settle=0.3)
        short, usual, its = zip(*(next(rounds) for _ in range(15)), strict=True)
        gains.append(timing.ratio(its, usual))
        rows.append(
            {
                "operator": name,
                "MetaSchedule": f"{peer['wall']:.0f} s, {peer['working trials']} good trials",
                "its time": text.duration(statistics.median(its)),
                "by its own timer": text.duration(peer["its own best"]),
                "4 trials": f"{walls[0]:.1f} s (1/{peer['wall'] / walls[0]:.0f}), {timing.ratio(its, short):.2f}×",
                "default": f"{walls[1]:.1f} s (1/{peer['wall'] / walls[1]:.0f}), {gains[-1]:.2f}×",
            }
        )
    text.print_table(rows)
    print(f"geometric mean {statistics.geometric_mean(gains):.2f}×")


def driver(_, ray):
    """The driver's cost is its time outside waiting for machines: ranking, sending, and committing."""
    from tilewright.measure import ray_fleet, worker
    from tilewright.search.session import Session

    spent = {"all": 0.0, "waiting": 0.0}

    def counted(function, name):
        def call(*arguments):
            start = time.monotonic()
            try:
                return function(*arguments)
            finally:
                spent[name] += time.monotonic() - start

        return call

    perform = worker.Worker.perform
    ray_fleet.RayFleet.collect = counted(ray_fleet.RayFleet.collect, "waiting")
    worker.Worker.perform = counted(lambda *arguments: list(perform(*arguments)), "waiting")
    Session.search = counted(Session.search, "all")
    with tempfile.TemporaryDirectory() as own:
        tw.tune(linear(1, 8, 8), f"{own}/warm.db", trials=1, progress=False, ray=ray)
        spent.update(all=0, waiting=0)
        results = tw.tune(UNSEEN[0:9:2], f"{own}/driver.db", trials=32, progress=False, ray=ray)
    trials = sum(record.stage == "trial" for result in results for record in result.records)
    own, theirs = (spent["all"] - spent["waiting"]) / trials, spent["waiting"] / trials
    print(f"{trials} trials: the driver spent {text.duration(own)} on each, and waited {text.duration(theirs)}")


SECTIONS = {"unseen": unseen, "metaschedule": metaschedule, "driver": driver}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--ray")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    torch.set_num_threads(THREADS)
    print(detect())
    with tempfile.TemporaryDirectory() as folder:
        for section in arguments.sections or SECTIONS:
            print(f"\n== {section}", flush=True)
            SECTIONS[section]((arguments.folder or Path(folder)).absolute(), arguments.ray)


if __name__ == "__main__":
    main()
