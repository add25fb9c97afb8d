"""Sparse operators beside torch's CSR and BSR, SciPy and dense torch, and sparse models beside eager."""

import warnings

import matrices
import torch

import tilewright as tw
from benchmarks import operator_cases
from benchmarks.operator_cases import sparse_products
from benchmarks.operators import beside_peers, speed_over
from benchmarks.runner import Benchmark, in_new_process, peak_mebibytes
from tilewright.records import text

warnings.filterwarnings("ignore", "Sparse .* (beta state|implicitly disabled)")


def traffic_and_knobs(kernel, figures):
    size = kernel.op.sizes[0]
    return {
        "of bandwidth": f"{kernel.op.bytes(size) / figures['seconds'] / figures['bandwidth']:.0%}",
        "knobs": " ".join(f"{knob}={value}" for knob, value in kernel.knobs[size].items() if value),
    }


def model_row(model, eager_model, inputs, settings):
    from benchmarks.model_cases import call_of

    tw.tune_model(model, (), inputs, settings.db, settings.time_limit, trials=settings.trials, progress=False)
    ours, eager = call_of(tw.compile(model, settings.db), inputs), call_of(eager_model, inputs)
    error = (ours() - eager()).abs().max()
    speed, seconds = speed_over(ours, eager, seconds=15, most=60)
    return {"time": text.duration(seconds), "speed-up": speed, "from eager": f"{error:.1e}"}


def gcn(name, settings):
    from benchmarks import model_cases  # only here, since transformers would count towards the peak memory below

    model, cases = model_cases.gcn(*model_cases.GRAPHS[name])
    yield model_row(model, model, cases["one graph"], settings)


def pruned_minilm(zeros, settings):
    """Eager gets the same weights as dense tensors, since it has no sparse linear layer for a batch."""
    from benchmarks import model_cases

    (model, cases), (dense, _) = (model_cases.pruned_minilm(zeros, sparse) for sparse in (True, False))
    yield model_row(model, dense, cases["128 tokens"], settings)


def large_product(side, settings):
    """Make a matrix with five elements in a row, load a kernel and run it. Return the row of the process's peak."""
    torch.manual_seed(0)
    a = matrices.from_coordinates(*torch.randint(side, (2, 5 * side)), side)
    op, x = tw.ops.spmm(a, 16), torch.randn(side, 16)
    with warnings.catch_warnings(action="ignore"):
        assert tw.load(op, settings.db, fallback=True).bind(a=a)(x).shape == x.shape
    return [{"peak MiB": peak_mebibytes()}]


measure = beside_peers(("torch", "torch_bsr", "scipy", "torch_dense"), rounds=20, more_columns=traffic_and_knobs)
BENCHMARKS = {
    "spmm": Benchmark(sparse_products(tw.ops.spmm), measure, time_limit=12),
    "sddmm": Benchmark(sparse_products(tw.ops.sddmm), measure, time_limit=12),
    "spmv": Benchmark(sparse_products(operator_cases.spmv), measure, time_limit=12),
    "layer": Benchmark(sparse_products(operator_cases.sparse_layer, only_weights=True), measure, time_limit=12),
    "gcn": Benchmark({name: name for name in ("20,000 nodes", "170,000 nodes")}, gcn, time_limit=60),
    "minilm": Benchmark({"80% zeros": 0.8, "90% zeros": 0.9}, pruned_minilm, time_limit=96),
    "memory": Benchmark({"1,000,000²": 1_000_000}, lambda *arguments: in_new_process(large_product, *arguments)),
}
