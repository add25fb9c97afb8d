"""Wrote 46f6c2a/pickles.tar.xz with the package of that commit. It shows what the data is, and is never run again.

PYTHONPATH=tests/support python tests/released/freeze_pickles.py tests/released/46f6c2a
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

# A pickled saved model holds its folder's path. This one names the same folder in whichever directory is current.
CURRENT = Path("/proc/self/cwd")


def torch_modules():
    """Return models with each kind of Tilewright's layers, and the reports and results that came with them."""
    model = models.language_model()
    stored = {"report": tw.quantize(model, "int4", group_size=32, activations="int8", embeddings="int8")}
    # These leave out transformers' classes, whose pickles are not ours to keep loading. The head shares the table.
    layers = model.model.embed_tokens, model.model.layers[0].self_attn.q_proj, model.lm_head
    stored["low_bit"] = low_bit = torch.nn.Sequential(*layers)
    stored["calibrated"] = calibrated = models.classifier()
    batches = [models.images(3, salt) for salt in range(8)]
    stored["calibrated_report"] = tw.quantize(calibrated, "int8", activations="int8", calibration=batches)

    model = models.small_network()
    stored["model_result"] = tw.tune_model(model, models.features(), db="tuning.db", trials=1, threads=2)
    stored["compiled"] = compiled = tw.compile(model, db="tuning.db", threads=2)
    stored["compiled_function"] = tw.compile(torch.nn.functional.silu, db="tuning.db", threads=2)
    answers = {
        "low_bit": low_bit(cases.TOKENS),
        "calibrated": calibrated(models.images(3)),
        "compiled": compiled(models.features()),
    }
    stored["explanation"] = tw.explain(compiled)
    stored["results"] = tw.tune([tw.ops.linear(2, 8, 8)], db="tuning.db", trials=1, threads=2)
    stored["findings"] = tw.check_records("tuning.db")
    return stored, answers


def saved_models():
    """Return what the saved models of stored.tar.xz give, and one of those models."""
    encoder, language_model = (tw.load_model(CURRENT / name) for name in ("encoder", "language_model"))
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    generated = language_model.generate(cases.TOKENS, torch.ones_like(cases.TOKENS), **options)
    tw.save_model(lambda x: x.max(dim=1), "maximum", models.features(), db="tuning.db", threads=2)
    return {
        "saved_model": encoder,
        "inputs": encoder.inputs,
        "fields": encoder(**models.tokens(3, 7)),
        "named": tw.load_model("maximum")(models.features()),
        "generated": generated,
        "cache": generated.past_key_values,
    }


def without_owner(entry):
    entry.uname = entry.gname = ""
    return entry


def main(folder):
    os.environ["TILEWRIGHT_ISA"] = "sse2"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        stored, answers = torch_modules()
        models.extract_stored(folder / "stored.tar.xz", Path())
        stored |= saved_models()
        Path("pickles").mkdir()
        for name, value in stored.items():
            if isinstance(value, torch.nn.Module):
                torch.save(value, f"pickles/{name}.pt")
            else:
                Path(f"pickles/{name}.pickle").write_bytes(pickle.dumps(value))
        Path("pickles/answers.json").write_text(json.dumps({name: y.tolist() for name, y in answers.items()}))
        with tarfile.open(folder / "pickles.tar.xz", "w:xz") as archive:
            archive.add("pickles", filter=without_owner)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]).absolute())
