"""The process in which one installation of Tilewright prepares and times the cases of the suite `releases`.

It runs on older releases too, so it keeps to names that those have. Each line on its standard input is an order in
JSON, and gets a line in answer.
"""

import functools
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
import transformers
from PIL import Image

import tilewright as tw
from benchmarks import model_cases, operator_cases
from benchmarks.operator_cases import low_bit_layers, sparse_products
from tilewright.ops import registry

THREADS = 2
# A process that has seen the CPUs busy uses fewer threads, for up to a tenth of a second after they are free again.
SETTLE_SECONDS, SAMPLE_SECONDS = 0.15, 0.04


def kernel_call(make_operator, folder, trials):
    op, db = make_operator(), folder / "tuning.db"
    tw.tune(op, db, trials=trials, progress=False)
    constants, variables, _ = registry.tensor_side(op).showcase(op.sizes[0], torch.Generator().manual_seed(0))
    return functools.partial(tw.load(op, db).bind(**constants), *variables.values())


def prepared_model(make_model, case, precision):
    """Return the model in this precision, the inputs to tune and save it with, and the inputs of the case."""
    model, cases = make_model()
    example = cases["prefill" if case == "generate" else case]
    if precision == "int8":
        tw.quantize(model, "int8", activations="int8", calibration=[example] * 4)
    elif precision == "uint4":
        tw.quantize(model, "uint4", 32, activations="int8")
    return model, example, cases[case]


def compiled_call(make_model, case, precision, folder, trials):
    model, example, inputs = prepared_model(make_model, case, precision)
    tw.tune_model(model, (), example, folder / "tuning.db", None, trials=trials, progress=False)
    return model_cases.call_of(tw.compile(model, folder / "tuning.db"), inputs)


def saved_call(source, options, case, folder, trials):
    """Build the model with the command line, which tunes exactly what it saves in every release."""
    if not (saved := folder / "_".join([Path(source).name, *options]).replace("/", "")).exists():
        command = [sys.executable, "-m", "tilewright", "build", source, f"--output={saved}", f"--trials={trials}"]
        options = [*options, f"--db={folder}/tuning.db", f"--threads={THREADS}", "--time-limit=3600"]
        subprocess.run([*command, *options], cwd=folder.parent, check=True, capture_output=True)
    served = tw.load_model(saved)
    if case == "image":
        images = [Image.open(folder.parent / "test" / "0.png")]
        processor = transformers.AutoImageProcessor.from_pretrained(folder.parent / "random" / "convnext-tiny")
        inputs = processor(images, return_tensors="pt")
    else:
        inputs = model_cases.tokens(source, model_cases.PROMPT_TOKENS if case == "generate" else case)
    arrays = {spec.name: inputs[spec.name].numpy() for spec in served.inputs}
    if case == "generate":
        return functools.partial(served.generate, **arrays, max_new_tokens=32, min_new_tokens=32, do_sample=False)
    return functools.partial(served, **arrays)


def kernels(**lists):
    return {
        f"{title} {name}": functools.partial(kernel_call, make_operator)
        for title, cases in lists.items()
        for name, make_operator in cases.items()
    }


def compiled(make_model, case, precision="float32"):
    return functools.partial(compiled_call, make_model, case, precision)


def saved(source, options, case):
    return functools.partial(saved_call, source, options.split(), case)


MINILM, SMOLLM2, MODELS = model_cases.MINILM, model_cases.SMOLLM2, model_cases.LISTED | model_cases.MORE
INT8_TEXT, INT8_IMAGES = "--quantize=int8 --calibration=fit.txt", "--quantize=int8 --calibration=fit"
# Each case takes the installation's folder and a number of trials, and returns the call to time.
CASES = {
    "dense": kernels(listed=operator_cases.from_file("dense.csv"), more=operator_cases.from_file("dense_more.csv")),
    "low_bit": kernels(uint4=low_bit_layers("uint4"), int8=low_bit_layers("int8")),
    "functions": kernels(
        listed=operator_cases.fused_functions(first_list=True),
        more=operator_cases.fused_functions(first_list=False),
        conv=operator_cases.resnet50("nhwc"),
        windows=operator_cases.windows(),
        attention=operator_cases.attention(),
    ),
    "sparse": kernels(
        spmm=sparse_products(tw.ops.spmm),
        sddmm=sparse_products(tw.ops.sddmm),
        spmv=sparse_products(operator_cases.spmv),
    ),
    "compiled": {
        "minilm": compiled(MODELS["minilm"], "128 tokens"),
        "minilm, padded batch": compiled(MODELS["minilm"], "batch of 8"),
        "minilm, int8": compiled(MODELS["minilm"], "128 tokens", "int8"),
        "distilgpt2, prefill": compiled(MODELS["distilgpt2"], "prefill"),
        "distilgpt2, generate": compiled(MODELS["distilgpt2"], "generate"),
        "distilgpt2, uint4, generate": compiled(MODELS["distilgpt2"], "generate", "uint4"),
        "resnet50": compiled(MODELS["resnet50"], "one image"),
        "gcn": compiled(functools.partial(model_cases.gcn, *model_cases.GRAPHS["20,000 nodes"]), "one graph"),
        "pruned minilm": compiled(functools.partial(model_cases.pruned_minilm, 0.9, sparse=True), "128 tokens"),
    },
    "saved": {
        "minilm": saved(MINILM, "--length=128", 128),
        "minilm, 16 tokens": saved(MINILM, "--length=128", 16),
        "minilm, bfloat16": saved(MINILM, "--length=128 --dtype=bfloat16", 128),
        "minilm, int8": saved(MINILM, f"--length=128 {INT8_TEXT}", 128),
        "resnet50": saved("microsoft/resnet-50", "", "image"),
        "resnet50, int8": saved("microsoft/resnet-50", INT8_IMAGES, "image"),
        "smollm2, uint4, prefill": saved(SMOLLM2, "--quantize=uint4 --group-size=32 --activations=int8", 128),
        "smollm2, uint4, generate": saved(SMOLLM2, "--quantize=uint4 --group-size=32 --activations=int8", "generate"),
    },
}


def seconds_per_call(call, seconds):
    """Repeat the call for about this long, and at least once."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() < start + seconds:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def serve(folder, answers):
    """Obey ["prepare", benchmark, case, trials] and ["time"] until the input ends."""
    call = None
    for line in sys.stdin:
        order, *arguments = json.loads(line)
        if order == "prepare":
            benchmark, case, trials = arguments
            call = CASES[benchmark][case](folder, trials)
            call()
        seconds_per_call(call, SETTLE_SECONDS)
        print(seconds_per_call(call, SAMPLE_SECONDS), file=answers, flush=True)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not be taken for an answer
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    serve(Path(sys.argv[1]), answers)
