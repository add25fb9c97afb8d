"""Compiled models beside eager, Inductor and ONNX Runtime. Each model gets a process of its own.

It needs the extras bench and models, and takes about an hour on two cores.
"""

import copy
import functools
import math
import statistics
import tempfile
from pathlib import Path

import torch

import tilewright as tw
from benchmarks import model_cases
from benchmarks.model_cases import call_of
from benchmarks.runner import THREADS, Benchmark, in_new_process, peak_mebibytes
from tilewright.benchmark import runtimes
from tilewright.benchmark.exports import exported
from tilewright.benchmark.models import timed
from tilewright.capture.examples import Example
from tilewright.measure import timing
from tilewright.records import text

MODELS = model_cases.LISTED | model_cases.MORE


def inductor(model, inputs):
    """Return Inductor's call. `generate` gets a static cache, which is how transformers is meant to be compiled."""
    if "max_new_tokens" not in inputs:
        return call_of(runtimes.inductor(model, **inputs), inputs)
    twin = copy.copy(model)
    twin.forward = torch.compile(model.forward, mode="max-autotune", dynamic=False)
    run = call_of(twin, inputs | {"cache_implementation": "static"})
    with torch._inductor.config.patch(freezing=True):
        run(), run()
    return run


def onnx_runtime(model, inputs):
    """Return ONNX Runtime's call, or None for `generate`, for which it has no loop."""
    if "max_new_tokens" in inputs:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = exported("onnxruntime", Example(model, (), inputs), Path(folder))
        return functools.partial(
            runtimes.onnxruntime(str(path), THREADS), {name: x.numpy() for name, x in inputs.items()}
        )


def timed_row(case, calls):
    """Time "ours" among the peers in `calls`, of which one is "eager"."""
    result, expected = calls["ours"](), calls["eager"]()
    samples = timed(calls, 20)
    ours = samples.pop("ours")
    ratios = {peer: timing.ratio(times, ours) for peer, times in samples.items()}
    fastest = min(ratios, key=ratios.get)
    low, _, high = statistics.quantiles((a / b for a, b in zip(samples[fastest], ours, strict=True)), n=4)
    seconds = statistics.median(ours)
    if case == "generate":
        speed, error = f"{model_cases.NEW_TOKENS / seconds:.1f} tokens/s", f"{(result != expected).sum()} tokens"
    else:
        speed, error = text.duration(seconds), f"{(result - expected).abs().max():.1e}"
    return {
        "inputs": case,
        "time": speed,
        **{peer: text.times(ratios.get(peer)) for peer in ("eager", "inductor", "onnxruntime")},
        "speed-up": ratios[fastest],
        "quartiles": f"{low:.2f}-{high:.2f}",
        "from eager": error,
    }


def tune(model, cases, settings):
    """Tune the model for its cases, and return the least share of torch's time that one has in our kernels."""
    examples = [inputs for case, inputs in cases.items() if case != "generate"]
    options = {"db": settings.db, "time_limit": settings.time_limit / len(examples), "trials": settings.trials}
    return min(tw.tune_model(model, kwargs=inputs, progress=False, **options).coverage for inputs in examples)


def rows_beside_peers(name, settings):
    model, cases = MODELS[name]()
    coverage, fast = tune(model, cases, settings), tw.compile(model, settings.db)
    rows = []
    for case, inputs in cases.items():
        calls = {"ours": call_of(fast, inputs), "eager": call_of(model, inputs), "inductor": inductor(model, inputs)}
        if session := onnx_runtime(model, inputs):
            calls["onnxruntime"] = session
        rows.append(timed_row(case, calls) | {"covered": f"{coverage:.1%}"})
    return rows


def peak_memory(name, db):
    """Return the peak MiB of running the model's cases: compiled with the records in `db`, or with None in eager."""
    model, cases = MODELS[name]()
    model = tw.compile(model, db, release_weights=True) if db else model
    for inputs in [*cases.values()] * 2:
        call_of(model, inputs)()
    return peak_mebibytes()


def beside_peers(name, settings):
    rows = in_new_process(rows_beside_peers, name, settings)
    ours, eager = (in_new_process(peak_memory, name, db) for db in (settings.db, None))
    return [row | {"peak MiB (eager's)": f"{ours} ({eager}): {ours / eager:.2f}×"} for row in rows]


def perplexity(model):
    ids = model_cases.tokens(model_cases.SMOLLM2, 1024)["input_ids"]
    return f"{math.exp(model(ids, labels=ids).loss):.2f}"


def low_bit_rows(dtype, settings):
    (model, cases), (quantized, _) = MODELS["smollm2"](), MODELS["smollm2"]()
    tw.quantize(quantized, dtype, 64, activations="int8", db=settings.db)
    tune(quantized, cases, settings)
    fast, inputs = tw.compile(quantized, settings.db), cases["generate"]
    row = timed_row("generate", {"ours": call_of(fast, inputs), "eager": call_of(model, inputs)})
    return [row | {"perplexity (float32's)": f"{perplexity(quantized)} ({perplexity(model)})"}]


def rows_beside_saved(case, settings):
    """Time `tw.compile` beside the saved model, both from the records of one `tune_model`."""
    name, length, precision = case
    model, cases = model_cases.encoder(name) if length else model_cases.vision(name)
    inputs = model_cases.tokens(name, length) if length else cases["one image"]
    if precision == "int8":
        tw.quantize(model, "int8", activations="int8", calibration=[inputs] * 4)
    with torch.autocast("cpu", enabled=precision == "bfloat16"), tempfile.TemporaryDirectory() as folder:
        tw.tune_model(model, kwargs=inputs, db=settings.db, trials=settings.trials, progress=False)
        saved = tw.load_model(tw.save_model(model, folder, kwargs=inputs, db=settings.db))
        samples = timed(
            {"compiled": call_of(tw.compile(model, settings.db), inputs), "saved": call_of(saved, inputs)}, 5
        )
    ratios = [ours / theirs for ours, theirs in zip(samples["compiled"], samples["saved"], strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    seconds = text.duration(statistics.median(samples["saved"]))
    return [{"saved": seconds, "compiled time over that": middle, "quartiles": f"{low:.2f}-{high:.2f}"}]


E5 = "intfloat/e5-small-v2"
# Each has a model, the tokens of its input or None for an image, and a precision.
BESIDE_SAVED = {
    "e5-small, int8": (E5, 128, "int8"),
    "e5-small, bfloat16": (E5, 128, "bfloat16"),
    "e5-small, float32": (E5, 128, "float32"),
    "minilm, 128 tokens": (model_cases.MINILM, 128, "float32"),
    "minilm, 16 tokens": (model_cases.MINILM, 16, "float32"),
    "resnet50": ("microsoft/resnet-50", None, "float32"),
}
BENCHMARKS = {
    "saved": Benchmark(BESIDE_SAVED, functools.partial(in_new_process, rows_beside_saved), trials=1),
    "listed": Benchmark({name: name for name in model_cases.LISTED}, beside_peers, time_limit=120),
    "more": Benchmark({name: name for name in model_cases.MORE}, beside_peers, time_limit=120),
    "low_bit": Benchmark(
        {"smollm2_int8": "int8", "smollm2_uint4": "uint4"},
        functools.partial(in_new_process, low_bit_rows),
        time_limit=120,
    ),
}
