"""The low-bit linear layer against its targets. Run nothing else meanwhile.

    python scripts/benchmark_lowbit.py [--db FILE] [--only NAME] [SECTION ...]

It needs the `bench` extra, and about an hour on two cores. With --db, a second run skips the tuning.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import tilewright as tw
from tilewright.benchmark import comparison
from tilewright.benchmark.passes import over
from tilewright.measure import timing
from tilewright.measure.conditions import constant_bytes, is_cold
from tilewright.ops import registry
from tilewright.ops.packing.constants import pack
from tilewright.records import output, text
from tilewright.search_space.hardware import detect
from tilewright.search_space.operators.weight_formats import CODE_TYPES
from tilewright.workloads import files

TRIALS = 32
THREADS = 2
ROUNDS = 40


def in_format(op, dtype, activations="int8", grouped=True):
    form = tw.WeightFormat(dtype, op.weight.group_size if grouped else None)
    return dataclasses.replace(op, weight=form, activations=activations)


def tuned(op, db):
    tw.tune(op, db, trials=TRIALS, progress=False)
    return tw.load(op, db)


def against(peers, dtype, shapes, db, grouped=True):
    rows = []
    for name, shape in shapes:
        op = in_format(shape, dtype, grouped=grouped)
        figures = comparison.compare(tuned(op, db), op.m, peers, is_cold(op, op.m, "auto"), ROUNDS).figures()
        rows.append({"name": name, "operator": op.to_dict(), "size": op.m, **figures})
        print(f"{name}: {figures['speedup']:.2f}×", file=sys.stderr)
    output.write(rows, "table", comparison.for_people)
    speedups = [row["speedup"] for row in rows]
    print(f"geometric mean {statistics.geometric_mean(speedups):.3f}×, lowest {min(speedups):.3f}×")
    print(f"largest error over the fastest peer's: {max(row['error'] / row['peer_error'] for row in rows):.4f}")


def cold_pass(kernel):
    """A call that goes through cold copies, their number, the error, and the bytes held over the weight's."""
    op = kernel.op
    constants, variables, expected = registry.tensor_side(op).showcase(op.m, torch.Generator().manual_seed(0))
    count = timing.cold_copies(constant_bytes(op), detect())
    call = over([kernel.bind(**constants) for _ in range(count)], variables["x"])
    held = sum(tensor.nbytes for tensor in pack(op, constants, kernel.code.layouts)) / constants["weight"].nbytes
    return call, count, float((call() - expected).abs().max()), held


def beside(kernel, other):
    """One kernel's figures, with its speed over that of another's `cold_pass`."""
    call, count, error, held = cold_pass(kernel)
    ours, theirs = timing.interleave([call, other[0]], seconds=1, most=200)
    return {
        "time": text.duration(statistics.median(ours) / count),
        "speed-up": timing.ratio(theirs, ours) * count / other[1],
        "error": f"{error:.1e}",
        "bytes held": f"{held:.3f}×",
    }


def show(rows):
    text.print_table([{**row, "speed-up": text.times(row["speed-up"])} for row in rows])
    speedups = [row["speed-up"] for row in rows]
    print(f"geometric mean {statistics.geometric_mean(speedups):.3f}×, lowest {min(speedups):.3f}×")


def two_bits(shapes, db):
    """uint2 over uint4, at m=1 on cold weights."""
    rows = []
    for name, op in shapes:
        if op.m == 1:
            two, four = (tuned(in_format(op, dtype), db) for dtype in ("uint2", "uint4"))
            rows.append({"name": name, "dot": two.knobs[1]["dot"], **beside(two, cold_pass(four))})
    show(rows)


def formats(shapes, db):
    """Every format and kind of arithmetic, untuned, over the tuned float32 kernel, at m=1 on cold weights."""
    rows = []
    for name, shape in shapes:
        if shape.m == 1:
            dense = cold_pass(tuned(tw.ops.linear(1, shape.n, shape.k), db))
            for dtype, codes in CODE_TYPES.items():
                for activations in ("float32", "int8") if codes.grid else ("float32",):
                    with warnings.catch_warnings(action="ignore"):
                        kernel = tw.load(in_format(shape, dtype, activations), f"{db}.none", fallback=True)
                    labels = {"name": name, "weight": dtype, "activations": activations, "dot": kernel.knobs[1]["dot"]}
                    rows.append(labels | beside(kernel, dense))
    show(rows)


EIGHT_BIT_PEERS = ["onnxruntime", "onnxruntime_dynamic", "fbgemm"]
SECTIONS = {
    "uint4": functools.partial(against, ["onnxruntime"], "uint4"),
    "int4": functools.partial(against, ["onnxruntime"], "int4"),
    "int8": functools.partial(against, EIGHT_BIT_PEERS, "int8"),
    "int8_channel": functools.partial(against, EIGHT_BIT_PEERS, "int8", grouped=False),
    "uint2": two_bits,
    "formats": formats,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--db")
    parser.add_argument("--only", action="append", metavar="NAME", help="a row of lowbit.csv; default all")
    arguments = parser.parse_args()
    shapes = files.read(Path(__file__).with_name("lowbit.csv"))
    if unknown := (set(arguments.sections) - set(SECTIONS)) | (set(arguments.only or ()) - set(dict(shapes))):
        parser.error(f"there is no section or row {unknown.pop()}")
    shapes = [(name, op) for name, op in shapes if name in (arguments.only or [name])]
    torch.set_num_threads(THREADS)
    print(detect())
    with tempfile.TemporaryDirectory() as folder:
        for section in arguments.sections or SECTIONS:
            print(f"\n== {section}", flush=True)
            SECTIONS[section](shapes, arguments.db or f"{folder}/tuning.db")


if __name__ == "__main__":
    main()
