"""Compiled models against eager, Inductor and ONNX Runtime. Run nothing else meanwhile.

    python scripts/benchmark_models.py [--db FILE] [--time-limit S] [NAME ...]

It needs the extras bench and models, and takes about an hour on two cores. Each model gets a process of its own.
"""

import argparse
import copy
import functools
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import models
import torch
import transformers

import tilewright as tw
from tilewright.benchmark import runtimes
from tilewright.benchmark.exports import exported
from tilewright.benchmark.models import timed
from tilewright.capture.examples import Example
from tilewright.measure import timing
from tilewright.records import text
from tilewright.search_space.hardware import detect

THREADS = 2
MODELS = models.LISTED | models.MORE
LOW_BIT = {"smollm2_int8": ("int8", 64), "smollm2_uint4": ("uint4", 64)}
SECTIONS = {"listed": models.LISTED, "more": models.MORE, "low-bit": LOW_BIT}


def call(model, inputs):
    if "max_new_tokens" in inputs:
        return lambda: model.generate(**inputs)
    return lambda: model(**inputs)[0]


def inductor(model, inputs):
    """`generate` gets a static cache, which is how transformers is meant to be compiled."""
    if "max_new_tokens" not in inputs:
        return call(runtimes.inductor(model, **inputs), inputs)
    twin = copy.copy(model)
    twin.forward = torch.compile(model.forward, mode="max-autotune", dynamic=False)
    run = call(twin, inputs | {"cache_implementation": "static"})
    with torch._inductor.config.patch(freezing=True):
        run(), run()
    return run


def onnx_runtime(model, inputs):
    """It has no loop for `generate`."""
    if "max_new_tokens" in inputs:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = exported("onnxruntime", Example(model, (), inputs), Path(folder))
        return functools.partial(
            runtimes.onnxruntime(str(path), THREADS), {name: x.numpy() for name, x in inputs.items()}
        )


def row_of(name, case, calls):
    ours, expected = calls["ours"](), calls["eager"]()
    samples = timed(calls, 20)
    own = samples.pop("ours")
    ratios = {peer: timing.ratio(times, own) for peer, times in samples.items()}
    fastest = min(ratios, key=ratios.get)
    low, _, high = statistics.quantiles((a / b for a, b in zip(samples[fastest], own, strict=True)), n=4)
    seconds = statistics.median(own)
    return {
        "model": name,
        "case": case,
        "time": f"{models.NEW_TOKENS / seconds:.1f} tokens/s" if case == "generate" else text.duration(seconds),
        **{peer: text.times(ratios.get(peer)) for peer in ("eager", "inductor", "onnxruntime")},
        "speedup": round(ratios[fastest], 3),
        "quartiles": f"{low:.2f}-{high:.2f}",
        "from eager": f"{(ours != expected).sum()} tokens"
        if case == "generate"
        else f"{(ours - expected).abs().max():.1e}",
    }


def tuned(model, cases, db, limit):
    """Returns the least share of torch's time that a case has in our kernels."""
    examples = [inputs for case, inputs in cases.items() if case != "generate"]
    results = [
        tw.tune_model(model, kwargs=x, db=db, time_limit=limit / len(examples), progress=False) for x in examples
    ]
    return min(result.coverage for result in results)


def compare(name, db, limit):
    model, cases = MODELS[name]()
    coverage, fast = tuned(model, cases, db, limit), tw.compile(model, db)
    for case, inputs in cases.items():
        peers = {
            "eager": call(model, inputs),
            "inductor": inductor(model, inputs),
            "onnxruntime": onnx_runtime(model, inputs),
        }
        calls = {"ours": call(fast, inputs), **{peer: run for peer, run in peers.items() if run}}
        yield row_of(name, case, calls) | {"covered": f"{coverage:.1%}"}


def perplexity(model):
    ids = models.tokens(models.SMOLLM2, 1024)["input_ids"]
    return f"{math.exp(model(ids, labels=ids).loss):.2f}"


def low_bit(name, db, limit):
    (model, cases), (low, _) = MODELS["smollm2"](), MODELS["smollm2"]()
    tw.quantize(low, *LOW_BIT[name], activations="int8", db=db)
    tuned(low, cases, db, limit)
    calls = {"ours": call(tw.compile(low, db), cases["generate"]), "eager": call(model, cases["generate"])}
    yield row_of(name, "generate", calls) | {"perplexity (float32's)": f"{perplexity(low)} ({perplexity(model)})"}


def peak_memory(name, db, compiled):
    model, cases = MODELS[name]()
    model = tw.compile(model, db, release_weights=True) if compiled else model
    for inputs in [*cases.values()] * 2:
        call(model, inputs)()
    yield int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def in_a_process(function, *arguments):
    command = [sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def rows_of(name, db, limit):
    if name in LOW_BIT:
        return in_a_process(low_bit, name, db, limit)
    rows = in_a_process(compare, name, db, limit)
    ((eager,), (ours,)) = map(functools.partial(in_a_process, peak_memory, name, db), (False, True))
    return [row | {"peak MiB (eager's)": f"{ours:.0f} ({eager:.0f}): {ours / eager:.2f}×"} for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS | LOW_BIT)}; default all")
    parser.add_argument("--db")
    parser.add_argument("--time-limit", type=float, default=120, help="of tuning, for each model")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS | LOW_BIT):
        parser.error(f"unknown model {unknown.pop()}")
    torch.set_num_threads(THREADS)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.call:
        function, *values = json.loads(arguments.call)
        with torch.no_grad():
            print(json.dumps(list(globals()[function](*values))))
        return
    print(detect())
    with tempfile.TemporaryDirectory() as folder:
        for section, names in SECTIONS.items():
            rows = []
            for name in (name for name in names if name in (arguments.names or names)):
                rows += (found := rows_of(name, arguments.db or f"{folder}/tuning.db", arguments.time_limit))
                text.print_table(found, stderr=True)
            if rows:
                print(f"\n== {section}")
                text.print_table(rows)
                speedups = [row["speedup"] for row in rows]
                print(
                    f"geometric mean {statistics.geometric_mean(speedups):.3f}×, lowest {min(speedups):.3f}×",
                    flush=True,
                )


if __name__ == "__main__":
    main()
