"""These tests need a GPU, and gpu_visit.py runs them. They use only kernels from its pack, so they need no TVM.

Measuring that pack is itself the test of the kernels' numbers: each candidate is checked against its reference.
"""

import contextlib
import dataclasses
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.models.tuning import tune
from tilewright.ops import batch_matmul, from_function, linear, quantized_linear
from tilewright.packs import storage
from tilewright.records import Database
from tilewright.records.store.store import Store
from tilewright.runtime import gpu
from tilewright.search_space.weight_formats import CODE_TYPES

TRIALS = 3
LAYER = linear(tw.Dynamic(8), 40, 2048, dtype="float16", bias=True)
# On Hopper its best candidate has two kernels, of which the second starts early and uses TMA.
LARGE = quantized_linear(512, 4096, 1024, "uint4", group_size=128, dtype="float16")
SAMPLED = [
    LARGE,
    linear(tw.Dynamic(77), 203, 333, bias=True, epilogue="gelu+residual", alpha=0.5),
    linear(130, 72, 16384, dtype="float16", transpose_output=True, weight_layout="kn"),
    linear(tw.Dynamic(33), 100, 75, dtype="bfloat16", epilogue="silu"),
    *(
        batch_matmul(3, tw.Dynamic(72), 136, 200, dtype=dtype, transpose_a=transposed, transpose_b=transposed)
        for dtype in ("float32", "float16", "int8")
        for transposed in (False, True)
    ),
    linear(tw.Dynamic(150), 203, 328, dtype="bfloat16", bias=True, epilogue="gelu+residual"),
    batch_matmul(tw.Dynamic(3), 72, tw.Dynamic(77), 208, dtype="int8", transpose_b=True),
    *(
        quantized_linear(m, 88, 704, name, group_size=64, dtype=dtype)
        for number, name in enumerate(CODE_TYPES)
        for m, dtype in [((1, 20, 100)[number % 3], "float16"), ((100, 1, 20)[number % 3], "bfloat16")]
    ),
    *(quantized_linear(m, 88, 700, tw.WeightFormat("uint8", 20, act_order=True), activations="int8") for m in (2, 70)),
    quantized_linear(70, 88, 704, tw.WeightFormat("uint4", 32, zeros="rescale")),
    quantized_linear(70, 88, 704, tw.WeightFormat("int8", scales="none"), dtype="int8"),
    from_function(lambda x: (x.log_softmax(-1), x.var(0)), [randn(37, 5003)]),
    from_function(lambda table, ids: F.embedding(ids, table).sin().sum(), [randn(99, 64), torch.randint(99, (3000,))]),
]


def network():
    """Return a small seeded model with a float layer, a norm and a 4-bit layer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 32)).eval()
    model[3] = tw.QuantizedLinear(tw.QuantizedWeight.from_float(model[3].weight.detach(), "uint4", 32), fallback=True)
    return model


def operators():
    """Return every operator whose kernels the tests need in the pack."""
    return [LAYER, *tune.operators_of(network(), randn(8, 64)), *SAMPLED]


def bound_layer(folder):
    """Return `LAYER` bound to random weights, an input for it, and a function that gives the expected result."""
    weight, bias, x = (t.half().to(gpu.device()) for t in (randn(40, 2048) / 45, randn(40), randn(8, 2048)))
    layer = tw.load(LAYER, folder / "tuning.db", target="cuda").bind(weight, bias)
    return layer, x, lambda x: F.linear(x.float(), weight.float(), bias.float()).half()


def every_candidate_gave_the_right_numbers(folder):
    with Database(folder / "tuning.db") as database:
        failed = [r for r in database.records() if r.status != "ok" and not r.log.startswith("ptxas:")]
    assert not failed, "\n".join(f"{r.id} {r.status}: {r.log[-300:]}" for r in failed[:20])


def views_and_out_work(folder):
    layer, x, expected = bound_layer(folder)
    shifted, out = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x), x.new_empty(8, 43)[:, 3:]
    for view in (x, x, shifted, x[:, None], x[:0], x.T.contiguous().T):
        assert_close(layer(view), expected(view), atol=2e-3, rtol=2e-3)
    assert_close(layer(x, out=out), expected(x), atol=2e-3, rtol=2e-3)


def kernels_run_on_the_current_cuda_stream(folder):
    layer, x, expected = bound_layer(folder)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # on any other stream, the kernel would overtake the copy
        result = layer(late.copy_(x))
    torch.cuda.synchronize()
    assert_close(result, expected(x), atol=2e-3, rtol=2e-3)


def a_cuda_graph_replays_them(folder):
    layer, x, expected = bound_layer(folder)
    other, graph = randn(8, 64, device="cuda"), torch.cuda.CUDAGraph()
    with compiled(folder) as fast, torch.no_grad():
        fast(other)
        with torch.cuda.graph(graph):
            results = layer(x), layer(x), fast(other)
        x.normal_(), other.normal_(), graph.replay()
        assert_close(results, (expected(x), expected(x), fast(other)), atol=2e-3, rtol=2e-3)


def a_new_thread_and_a_cuda_graph_run_a_large_layer(folder):
    weight, x = tw.QuantizedWeight.from_float(randn(4096, 1024) / 32, LARGE.weight), randn(512, 1024).half().cuda()
    layer, graph = tw.load(LARGE, folder / "tuning.db", target="cuda").bind(weight), torch.cuda.CUDAGraph()

    def compare(result, inputs):
        assert_close(result, F.linear(inputs.float(), weight.dequantize().cuda()).half(), atol=2e-3, rtol=2e-3)

    with ThreadPoolExecutor(1) as thread:
        compare(thread.submit(layer, x).result(), x)
    with torch.cuda.graph(graph):
        results = [layer(x * sign) for sign in (1, -1, 1)]
    for _ in range(5):
        x.normal_(), graph.replay()
        for result, sign in zip(results, (1, -1, 1), strict=True):
            compare(result, x * sign)


@contextlib.contextmanager
def compiled(folder):
    """Yield the compiled network, from a copy of the records in which torch is always the slower.

    With the real records, `tw.compile` would leave to torch the steps at which torch is faster.
    """
    with tempfile.TemporaryDirectory() as scratch:
        with Store(folder / "tuning.db") as measured, Store(db := Path(scratch, "tuning.db"), write=True) as copy:
            copy.add(dataclasses.replace(record, baseline_seconds=1.0) for record in measured.records() if record.gain)
        yield tw.compile(network().to(gpu.device()), db=db)


def a_compiled_model_uses_them(folder):
    model, x = network(), randn(5, 64)
    with compiled(folder) as fast, torch.no_grad():
        assert_close(fast(x.to(gpu.device())).cpu(), model[:3](x) @ model[3].weight.dequantize().T, atol=1e-4, rtol=0)
        explanation = tw.explain(fast)
    assert (len(explanation.tuned), len(explanation.fallback)) == (3, 0), explanation


def a_fault_costs_one_candidate(folder):
    pack = storage.read(folder)
    entry = next(entry for entry in pack.entries if entry.operator == LAYER.to_dict())
    good, source = entry.candidates[0], (folder / entry.candidates[0].file).read_bytes()
    # Every vector is stored one byte off its alignment.
    faulty = source.replace(b"*(uint4 *)to =", b"*(uint4 *)((uchar *)to + 1) =")
    contents = {good.file: source, (name := storage.file_name(faulty, ".cu")): faulty}
    other = {**good.knobs, "stages": 3 if good.knobs["stages"] == 4 else 4}
    entry = dataclasses.replace(entry, candidates=[storage.Candidate(other, name), good])
    with tempfile.TemporaryDirectory() as scratch:
        storage.write(Path(scratch), dataclasses.replace(pack, entries=[entry]), contents)
        (result,) = tw.measure_pack(scratch, progress=False)
    assert [record.status for record in result.records] == ["crash", "ok", "ok"], result.records


CHECKS = [
    every_candidate_gave_the_right_numbers,
    views_and_out_work,
    kernels_run_on_the_current_cuda_stream,
    a_cuda_graph_replays_them,
    a_new_thread_and_a_cuda_graph_run_a_large_layer,
    a_compiled_model_uses_them,
    a_fault_costs_one_candidate,
]
