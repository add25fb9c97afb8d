"""Wrote the folder 46f6c2a/ at that commit. It shows what the data is, and is never run over it again.

PYTHONPATH=tests/support python tests/released/freeze_46f6c2a.py FOLDER
"""

import json
import os
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import released_cases as cases
import released_models as models
import torch

import tilewright as tw

TUNING = {"db": "tuning.db", "trials": 1, "threads": 2}


def saved_model(name, model, kwargs):
    tw.tune_model(model, kwargs=kwargs, **TUNING)
    tw.save_model(model, name, kwargs=kwargs, db="tuning.db", threads=2)
    return tw.load_model(name)


def whole_models():
    """Save each kind of model, and return what it answered at sizes other than its example's."""
    inputs, answers = models.tokens(3, 7), {}
    served = saved_model("encoder", models.encoder(), models.tokens(2, 12))
    answers["encoder"] = served(**inputs)["last_hidden_state"]

    model = models.encoder()
    tw.quantize(model, "int8", activations="int8", calibration=[models.tokens(3, 7, salt) for salt in range(16)])
    served = saved_model("int8_encoder", model, models.tokens(2, 12))
    answers["int8_encoder"] = served(**inputs)["last_hidden_state"]

    model = models.classifier()
    tw.quantize(model, "int8", activations="int8", calibration=[models.images(3, salt) for salt in range(8)])
    tw.save_quantized(model, "calibrated_weights")
    answers["calibrated_weights"] = model(models.images(3))
    answers["int8_classifier"] = saved_model("int8_classifier", model, {"input": models.images(2)})(models.images(3))

    model = models.language_model()
    tw.quantize(model, "int4", group_size=32, activations="int8", embeddings="int8")
    tw.save_quantized(model, "low_bit_weights")
    answers["low_bit_weights"] = model(cases.TOKENS).logits[:, -1]
    served = saved_model("language_model", model, models.tokens(2, 6))
    result = served.generate(
        cases.TOKENS, torch.ones_like(cases.TOKENS), max_new_tokens=8, return_dict_in_generate=True, output_logits=True
    )
    answers["generated"], answers["generated_logits"] = result.sequences, result.logits[-1]
    return {name: answer.tolist() for name, answer in answers.items()}


def kernels():
    """Pickle a kernel of each family, export one with torch, and bundle them with a model's."""
    operators = {name: case for name, case in cases.operators().items() if name != "scheduled"}
    ops = [op for op, _, _ in operators.values()]
    tw.tune(ops, **TUNING)
    pickled = {name: tw.load(op, "tuning.db", threads=2) for name, (op, _, _) in operators.items()}
    _, (x, weight, bias), _ = operators["quantized"]
    pickled["bound"] = pickled["quantized"].bind(weight=weight, bias=bias)
    pickled["module"] = tw.QuantizedLinear(weight, bias, m=7)
    Path("kernels.pickle").write_bytes(pickle.dumps(pickled))
    program = torch.export.export(models.Calls(pickled["bound"]), (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of source files
    torch.export.save(program, "program.pt2")
    tuned = tw.tune_model(cases.Model(), cases.IMAGE, **TUNING)
    tw.export([*ops, *(result.op for result in tuned.results)], "bundle", "tuning.db")


def without_openmp(entry):
    """GCC's OpenMP runtime is not ours to keep. The tests put torch's copy back."""
    entry.uname = entry.gname = ""
    return None if Path(entry.name).name.startswith("openmp-") else entry


def main(folder):
    folder.mkdir()
    os.environ["TILEWRIGHT_ISA"] = "sse2"  # every x86-64 host can run it
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("answers.json").write_text(json.dumps(whole_models()))
        kernels()
        tw.records.export_records("tuning.db", "records.jsonl")
        with tarfile.open(folder / "stored.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=without_openmp)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]).absolute())
