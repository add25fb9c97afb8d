"""Checks and times the CUDA back end in one visit of ten minutes to a GPU.

    python scripts/gpu_visit.py prepare DIR [--target cuda:sm_80] [--db FILE]    # wherever TVM is; it needs no GPU
    python scripts/gpu_visit.py visit DIR                                        # on the GPU; it needs no TVM

The visit measures the pack, runs the GPU tests, and prints a table against cuBLAS, torch's int4 kernel and Inductor.
It leaves records.jsonl and figures.json in DIR. Import those records into FILE, and the next pack learns from them.
"""

import argparse
import json
import signal
import sys
import time
import traceback
from pathlib import Path

import gpu_checks
import torch
import torch.nn.functional as F
from programs import rms_norm

import tilewright as tw
from tilewright.benchmark import comparison
from tilewright.ops import batch_matmul, from_function, linear, quantized_linear, registry
from tilewright.packs import manifest
from tilewright.records import text
from tilewright.runtime import gpu
from tilewright.search.options import Options

TRIALS = 16
MEASURING_SECONDS, ALL_SECONDS = 270, 570
PEERS = ["torch", "torch_int4"]


def low_bit(m, n, k):
    return lambda: quantized_linear(m, n, k, tw.WeightFormat("uint4", 128, scale_dtype="float16"), dtype="float16")


def function(call, *shapes):
    return lambda: from_function(call, [torch.empty(shape, dtype=torch.float16) for shape in shapes])


# Each with the speed-up that it should reach, if any: over Inductor for a function, and else over cuBLAS.
TIMED = {
    "float16 4096³": (lambda: linear(4096, 4096, 4096, dtype="float16"), 0.8),
    **{f"float16 m={m}": (lambda m=m: linear(m, 4096, 4096, dtype="float16"), 1.0) for m in (1, 16, 64)},
    "float32 2048³": (lambda: linear(2048, 2048, 2048), None),
    "int8 2048³": (lambda: batch_matmul(1, 2048, 2048, 2048, dtype="int8", transpose_b=True), None),
    "4-bit 1×8192×8192": (low_bit(1, 8192, 8192), 3.0),
    "4-bit 1×28672×8192": (low_bit(1, 28672, 8192), 3.0),
    "4-bit 16×8192×8192": (low_bit(16, 8192, 8192), None),
    "4-bit 512×4096×4096": (low_bit(512, 4096, 4096), None),
    "softmax": (function(lambda x: x.softmax(-1), (4096, 1024)), 1.0),
    "rms_norm": (function(rms_norm, (1024, 4096), (4096,)), 1.0),
    "bias_gelu": (function(lambda x, b: F.gelu(x + b), (1024, 3072), (3072,)), 1.0),
    "transpose_add": (function(lambda x, y: x + y.t(), (2048, 2048), (2048, 2048)), 1.0),
    "column_sum": (function(lambda x: x.sum(0), (4096, 2048)), 1.0),
}


def prepare(folder, target, db):
    # These need XGBoost, which the GPU's host may lack.
    from tilewright.packs import writing
    from tilewright.search.session import Job

    with writing.drafting(db, Options(None, None, None, 0, "normal", "auto", None, False, target=target)) as draft:
        for name, op, trials in (
            *((None, op, gpu_checks.TRIALS) for op in gpu_checks.operators()),
            *((name, make(), TRIALS) for name, (make, _) in TIMED.items()),
        ):
            for size in op.sizes:
                draft.add(Job(op, size, name, "auto"), trials)
    pack = draft.write(folder)
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"{folder}: {sum(len(entry.candidates) for entry in pack.entries)} candidates in {size / 2**20:.1f} MiB")


def attempt(name, step):
    """A failure must not waste the rest of the visit."""
    start = time.monotonic()
    try:
        step()
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()[-3000:]}", flush=True)
        return False
    print(f"passed {name} ({time.monotonic() - start:.0f} s)", flush=True)
    return True


def row_of(figures):
    floor = TIMED[figures["name"]][1]
    reached = figures["over_inductor"] or figures["over_torch"]
    return {
        "operator": figures["name"],
        "time": text.duration(figures["seconds"]),
        "cuBLAS or eager": text.times(figures["over_torch"]),
        "torch int4": text.times(figures["over_torch_int4"]),
        "Inductor": text.times(figures["over_inductor"]),
        "floor": floor and f"{floor}×, {'met' if reached >= floor else 'missed'}",
        "error (peer's)": "{error:.1e} ({peer_error:.1e})".format(**figures),
    }


def visit(folder):
    """Whether all that it checks is in order. It stops wherever it is when the time is up."""
    print(gpu.detect(), f"torch {torch.__version__}", flush=True)
    passed, figures = [], []

    def bench(entry):
        op = registry.operator_from(entry.operator)
        peers = [*PEERS, *["inductor"] * (op.family == "function")]
        figures.extend(comparison.bench([(entry.name, op)], folder / "tuning.db", None, peers, "cold", 30, "cuda"))
        (folder / "figures.json").write_text(json.dumps(figures, indent=1))

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(ALL_SECONDS)
    try:
        passed.append(
            attempt("measuring", lambda: tw.measure_pack(folder, time_limit=MEASURING_SECONDS, progress=False))
        )
        passed += [attempt(check.__name__, lambda check=check: check(folder)) for check in gpu_checks.CHECKS]
        timed = [entry for entry in manifest.read(folder).entries if entry.name in TIMED]
        passed += [attempt(entry.name, lambda entry=entry: bench(entry)) for entry in timed]
    except KeyboardInterrupt:
        print("STOPPED before the end; a second visit goes on from here")
        passed.append(False)
    finally:
        signal.alarm(0)
    text.print_table(list(map(row_of, figures)))
    return all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["prepare", "visit"])
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--target", default="cuda:sm_90")
    parser.add_argument("--db", type=Path, default=Path("tuning.db"))
    arguments = parser.parse_args()
    if arguments.step == "prepare":
        prepare(arguments.folder, arguments.target, arguments.db)
    elif not visit(arguments.folder):
        sys.exit(1)


if __name__ == "__main__":
    main()
