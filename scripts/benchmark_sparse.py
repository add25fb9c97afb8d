"""Sparse kernels against torch's CSR and BSR, SciPy and dense torch. Run nothing else meanwhile.

    python scripts/benchmark_sparse.py [--db FILE] [--time-limit S] [SECTION ...]

Every matrix is made here, from a seed.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import tilewright as tw
from tilewright.benchmark import comparison
from tilewright.measure import timing
from tilewright.records import text
from tilewright.search_space.hardware import detect

PEERS = ("torch", "torch_bsr", "scipy", "torch_dense")


def pruned(rows, columns, zeros, block=1):
    kept = torch.rand(rows // block, columns // block) >= zeros
    return kept.repeat_interleave(block, 0).repeat_interleave(block, 1).float().to_sparse()


def listed(rows, columns, side):
    ones = torch.ones(len(rows))
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), ones, (side, side)).coalesce()


def power_law(nodes, degree):
    """Chung and Lu's graph, with degrees of exponent 2.3 and the nodes in random order."""
    weights = torch.arange(1, nodes + 1.0)[torch.randperm(nodes)] ** (-1 / 1.3)
    ends = torch.multinomial(weights, nodes * degree, replacement=True).view(2, -1)
    loops = torch.arange(nodes)
    return listed(torch.cat([*ends, loops]), torch.cat([*ends.flip(0), loops]), nodes)


def stencil(side, axes, corners):
    offsets = torch.cartesian_prod(*[torch.arange(-1, 2)] * axes)
    points = torch.cartesian_prod(*[torch.arange(side)] * axes)
    neighbours = points.unsqueeze(1) + (offsets if corners else offsets[offsets.abs().sum(1) <= 1])
    inside = ((neighbours >= 0) & (neighbours < side)).all(2)
    return listed(inside.nonzero()[:, 0], (neighbours[inside] * side ** torch.arange(axes).flip(0)).sum(1), side**axes)


# Each with the n of its SpMM, which is also the k of its SDDMM.
MATRICES = {
    "pruned 70%": (lambda: pruned(768, 768, 0.7), 128),
    "pruned 80%": (lambda: pruned(3072, 768, 0.8), 128),
    "pruned 90%": (lambda: pruned(768, 3072, 0.9), 128),
    "pruned 95%": (lambda: pruned(2048, 2048, 0.95), 32),
    "4×4 blocks, 80%": (lambda: pruned(1024, 1024, 0.8, 4), 64),
    "32×32 blocks, 90%": (lambda: pruned(3072, 768, 0.9, 32), 128),
    "power law, small": (lambda: power_law(20_000, 10), 64),
    "power law, large": (lambda: power_law(170_000, 14), 32),
    "5-point stencil": (lambda: stencil(400, 2, corners=False), 16),
    "27-point stencil": (lambda: stencil(40, 3, corners=True), 32),
}
OPERATORS = {
    "spmm": tw.ops.spmm,
    "sddmm": tw.ops.sddmm,
    "spmv": lambda a, _: tw.ops.spmv(a),
    "layer": lambda a, n: tw.ops.spmm(a, n, side="right", transpose=True, bias=True),
}


def operator_rows(section, db, limit):
    for name, (make, n) in MATRICES.items():
        if section == "layer" and "%" not in name:
            continue
        torch.manual_seed(0)
        op = OPERATORS[section](make(), n)
        tw.tune(op, db, time_limit=limit, progress=False)
        kernel = tw.load(op, db)
        figures = comparison.compare(kernel, op.sizes[0], PEERS, cold=False, rounds=20).figures()
        yield {
            "matrix": name,
            "time": text.duration(figures["seconds"]),
            **{peer: text.times(figures[f"over_{peer}"]) for peer in PEERS},
            "speedup": round(figures["speedup"], 2),
            "quartiles": "{speedup_low:.2f}-{speedup_high:.2f}".format(**figures),
            "of peak": f"{figures['share_of_peak']:.0%}",
            "of bandwidth": f"{op.bytes(op.sizes[0]) / figures['seconds'] / figures['bandwidth']:.0%}",
            "error (peer's)": "{error:.1e} ({peer_error:.1e})".format(**figures),
            "knobs": " ".join(f"{knob}={value}" for knob, value in kernel.knobs[op.sizes[0]].items() if value),
        }


class Gcn(torch.nn.Module):
    def __init__(self, features, hidden, classes):
        super().__init__()
        self.first, self.second = (torch.nn.Linear(*sizes) for sizes in ((features, hidden), (hidden, classes)))

    def forward(self, adjacency, x):
        x = torch.relu(adjacency @ (x @ self.first.weight.T) + self.first.bias)
        return torch.log_softmax(adjacency @ (x @ self.second.weight.T) + self.second.bias, 1)


def gcn_rows(_, db, limit):
    for nodes, degree, *sizes in ((20_000, 10, 128, 64, 16), (170_000, 14, 128, 128, 40)):
        torch.manual_seed(0)
        graph = power_law(nodes, degree).to_sparse_csr()
        starts, columns = graph.crow_indices(), graph.col_indices()
        scale = starts.diff().rsqrt()
        values = scale.repeat_interleave(starts.diff()) * scale[columns]
        inputs = torch.sparse_csr_tensor(starts.int(), columns.int(), values, graph.shape), torch.randn(nodes, sizes[0])
        tw.tune_model(model := Gcn(*sizes), inputs, db=db, time_limit=5 * limit, progress=False)
        fast = tw.compile(model, db)
        error = (fast(*inputs) - model(*inputs)).abs().max()
        ours, eager = timing.interleave([lambda m=m, x=inputs: m(*x) for m in (fast, model)], 15, 60)
        yield {
            "nodes": nodes,
            "features": sizes,
            "time": text.duration(statistics.median(ours)),
            "speedup": round(timing.ratio(eager, ours), 2),
            "from eager": f"{error:.1e}",
        }


def pruned_model_rows(_, db, limit):
    """MiniLM's encoder layers without their smallest weights, as CSR. Eager has the same weights, dense, since it has
    no sparse linear layer for a batch."""
    import models

    for zeros in (0.8, 0.9):
        (dense, cases), (model, _) = models.LISTED["minilm"](), models.LISTED["minilm"]()
        inputs = cases["128 tokens"]
        for own, other in zip(model.encoder.modules(), dense.encoder.modules(), strict=True):
            if isinstance(own, torch.nn.Linear):
                other.weight.mul_(other.weight.abs() > other.weight.abs().quantile(zeros))
                own.weight = torch.nn.Parameter(other.weight.to_sparse_csr(), requires_grad=False)
        tw.tune_model(model, kwargs=inputs, db=db, time_limit=8 * limit, progress=False)
        fast = tw.compile(model, db)
        error = (fast(**inputs)[0] - dense(**inputs)[0]).abs().max()
        ours, eager = timing.interleave([lambda m=m, x=inputs: m(**x) for m in (fast, dense)], 10, 60)
        yield {
            "zeros": f"{zeros:.0%}",
            "time": text.duration(statistics.median(ours)),
            "speedup": round(timing.ratio(eager, ours), 2),
            "from eager": f"{error:.1e}",
        }


def million(db):
    """The peak of a process that makes the matrix, loads a kernel and runs it."""
    torch.manual_seed(0)
    a = listed(*torch.randint(1_000_000, (2, 5_000_000)), 1_000_000)
    op, x = tw.ops.spmm(a, 16), torch.randn(1_000_000, 16)
    with warnings.catch_warnings(action="ignore"):
        assert tw.load(op, db, fallback=True).bind(a=a)(x).shape == x.shape
    print(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024)


def memory_rows(_, db, __):
    peak = subprocess.run([sys.executable, __file__, "--million", "--db", db], stdout=subprocess.PIPE, check=True)
    yield {"matrix": "1,000,000², 5,000,000 non-zeros, n=16", "peak MiB": int(peak.stdout)}


SECTIONS = {
    **dict.fromkeys(OPERATORS, operator_rows),
    "gcn": gcn_rows,
    "minilm": pruned_model_rows,
    "memory": memory_rows,
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--db")
    parser.add_argument("--time-limit", type=float, default=12, help="of tuning, for each operator")
    parser.add_argument("--million", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    torch.set_num_threads(2)
    warnings.filterwarnings("ignore", "Sparse .* (beta state|implicitly disabled)")
    if arguments.million:
        return million(arguments.db)
    print(detect())
    with tempfile.TemporaryDirectory() as folder:
        for section in arguments.sections or SECTIONS:
            rows = list(SECTIONS[section](section, arguments.db or f"{folder}/tuning.db", arguments.time_limit))
            print(f"\n== {section}")
            text.print_table(rows)
            if speedups := [row["speedup"] for row in rows if "speedup" in row]:
                print(
                    f"geometric mean {statistics.geometric_mean(speedups):.2f}×, lowest {min(speedups):.2f}×",
                    flush=True,
                )


if __name__ == "__main__":
    main()
