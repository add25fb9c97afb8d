"""Check and time the CUDA back end in visits of ten minutes to a GPU.

    python scripts/gpu_visit.py prepare DIR [--target cuda:sm_80] [--db FILE]    # in the clone; it needs no GPU
    bash DIR/run [OUTPUT]                                                        # on the GPU; it needs no network

`run` installs the wheels in DIR and takes the step `visit`. That measures the pack, runs the GPU tests, and prints a
table against cuBLAS, torch's int4 kernel and Inductor. It writes records.jsonl and figures.json as it goes. Put them
into DIR, and the next visit resumes. Import the records into FILE, and the next pack learns from them.
"""

import argparse
import json
import signal
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import gpu_checks
import torch
import torch.nn.functional as F
from programs import rms_norm

import tilewright as tw
from tilewright.benchmark import comparison
from tilewright.ops import batch_matmul, from_function, linear, quantized_linear, registry
from tilewright.packs import measuring, storage
from tilewright.records import import_records, text
from tilewright.records.store.output_file import replacing
from tilewright.runtime import gpu

TRIALS = 24
# Installing and importing come before these, and all must end within ten minutes.
MEASURING_SECONDS, ALL_SECONDS = 270, 530
FIGURES = "figures.json"
PEERS = ["torch", "torch_int4"]


def low_bit(m, n, k):
    return lambda: quantized_linear(m, n, k, tw.WeightFormat("uint4", 128, scale_dtype="float16"), dtype="float16")


def function(call, *shapes):
    return lambda: from_function(call, [torch.empty(shape, dtype=torch.float16) for shape in shapes])


# Each row has the operator's constructor and the speed-up that it should reach, if any. That is over Inductor for a
# function, and over cuBLAS for any other operator.
TIMED = {
    "float16 4096³": (lambda: linear(4096, 4096, 4096, dtype="float16"), 0.8),
    **{f"float16 m={m}": (lambda m=m: linear(m, 4096, 4096, dtype="float16"), 1.0) for m in (1, 16, 64)},
    "float16 2048×3072×768, bias and GELU": (
        lambda: linear(2048, 3072, 768, dtype="float16", bias=True, epilogue="gelu"),
        None,
    ),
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


def prepare(folder, target, db, python="3.12"):
    """Write the kit for a visit, with the operators that are tested and those that are timed."""
    import gpu_kit  # imported late: it needs XGBoost, and is not part of the kit

    from tilewright.search.session import TuningTask

    wanted = [(None, op, gpu_checks.TRIALS) for op in gpu_checks.operators()]
    wanted += [(name, make(), TRIALS) for name, (make, _) in TIMED.items()]
    jobs = [(TuningTask(op, size, name, "auto"), trials) for name, op, trials in wanted for size in op.sizes]
    gpu_kit.write(folder, jobs, target, db, python)


def attempt(name, step):
    """Run a step and tell whether it passed. A failure is only printed, so that the visit goes on."""
    start = time.monotonic()
    try:
        step()
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()[-3000:]}", flush=True)
        return False
    print(f"passed {name} ({time.monotonic() - start:.0f} s)", flush=True)
    return True


def row_of(figures):
    """Return the printed table's row for one operator's figures."""
    floor = TIMED[figures["name"]][1]
    reached = figures["over_inductor" if figures["operator"]["family"] == "function" else "over_torch"]
    return {
        "operator": figures["name"],
        "time": text.duration(figures["seconds"]),
        "cuBLAS or eager": text.times(figures["over_torch"]),
        "torch int4": text.times(figures["over_torch_int4"]),
        "Inductor": text.times(figures["over_inductor"]),
        "floor": floor and reached and f"{floor}×, {'met' if reached >= floor else 'missed'}",
        "error (peer's)": "{error:.1e} ({peer_error:.1e})".format(**figures),
    }


class Figures:
    """This class keeps the timings, as a row for each operator and card.

    A row from an earlier visit is kept as long as the same kernel is the best.
    """

    def __init__(self, folder, output):
        self.db, self.path, self.card = folder / measuring.DATABASE, output / FIGURES, gpu.detect().model
        earlier = [json.loads(path.read_bytes()) for path in (folder / FIGURES, self.path) if path.exists()]
        self.rows = {(row["name"], row.get("card")): row for rows in earlier for row in rows}
        self.save()

    def measure(self, name, op, peers):
        """Time an operator beside the peers, unless its row is up to date."""
        knobs, row = list(tw.load(op, self.db, target="cuda").knobs.values()), self.rows.get((name, self.card))
        if not (row and row["knobs"] == knobs and set(peers) <= set(row["peers"])):
            (row,) = comparison.bench([(name, op)], self.db, None, peers, "cold", 30, "cuda")
            self.rows[name, self.card] = {**row, "card": self.card, "knobs": knobs, "peers": peers}
            self.save()

    def save(self):
        with replacing(self.path) as file:
            json.dump(list(self.rows.values()), file, indent=1)

    def print(self):
        text.print_table(
            [row_of(row) for (name, card), row in self.rows.items() if name in TIMED and card == self.card]
        )


def steps(folder, output, figures):
    """Yield the name and the function of each step.

    Inductor compiles slowly, so all rows are first timed without it.
    """

    def measure():
        if (folder / measuring.RECORDS).exists():
            import_records(folder / measuring.RECORDS, folder / measuring.DATABASE)
        measuring.measure(folder, output / measuring.RECORDS, MEASURING_SECONDS, progress=False)

    yield "measuring", measure
    for check in gpu_checks.CHECKS:
        yield check.__name__, partial(check, folder)
    timed = {e.name: registry.operator_from(e.operator) for e in storage.read(folder).entries if e.name in TIMED}
    for name, op in timed.items():
        yield name, partial(figures.measure, name, op, PEERS)
    for name, op in timed.items():
        if op.family == "function":
            yield f"{name} against Inductor", partial(figures.measure, name, op, [*PEERS, "inductor"])


def visit(folder, output=None):
    """Take all the steps, and tell whether they passed. When the time is up, stop at once."""
    print(gpu.detect(), f"torch {torch.__version__}", flush=True)
    (output := output or folder).mkdir(parents=True, exist_ok=True)
    figures = Figures(folder, output)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(ALL_SECONDS)
    try:
        passed = [attempt(name, step) for name, step in steps(folder, output, figures)]
    except KeyboardInterrupt:
        print(f"STOPPED before the end; the next visit goes on from {measuring.RECORDS} and {FIGURES}")
        passed = [False]
    finally:
        signal.alarm(0)
    figures.print()
    return all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["prepare", "visit"])
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--target", default="cuda:sm_90")
    parser.add_argument("--db", type=Path, default=Path("tuning.db"))
    parser.add_argument("--python", default="3.12", help="the version on the GPU's host")
    parser.add_argument("--output", type=Path, help="where a visit writes; by default DIR")
    arguments = parser.parse_args()
    try:
        if arguments.step == "prepare":
            prepare(arguments.folder, arguments.target, arguments.db, arguments.python)
        elif not visit(arguments.folder, arguments.output):
            sys.exit(1)
    except tw.Error as error:
        sys.exit(f"gpu_visit: {error}")


if __name__ == "__main__":
    main()
