"""Writes a release's stored data into a new folder. data/ came from commit db2cb5b, and is never written again.

PYTHONPATH=tests/support python tests/released/freeze.py FOLDER
"""

import json
import lzma
import os
import random
import sys
import tempfile
from pathlib import Path

import released_cases as cases
import torch
import transformers

import tilewright as tw
from tilewright.measure.builder import Builder
from tilewright.models.tuning.tune import operators_of
from tilewright.ops import registry
from tilewright.runtime import toolchain
from tilewright.search_space.hardware import ISAS, Hardware, detect
from tilewright.search_space.layouts import serial
from tilewright.search_space.space import Workload


def records(folder, scratch, ops):
    """For this CPU, and for SSE2, which every x86-64 host can run."""
    for isa in ("", "sse2"):
        os.environ["TILEWRIGHT_ISA"] = isa
        tw.tune(ops, scratch / "tuning.db", trials=2, threads=2)
    model = tw.tune_model(cases.Model(), cases.IMAGE, db=scratch / "tuning.db", trials=1, threads=2)
    tw.records.export_records(scratch / "tuning.db", scratch / "records.jsonl")
    for name in ("tuning.db", "records.jsonl"):
        (folder / f"{name}.xz").write_bytes(lzma.compress((scratch / name).read_bytes()))
    keys = {name: op.key for name, op in ops.items()}
    found = sorted(op.key for op in operators_of(cases.Model(), cases.IMAGE))
    assert found == sorted(result.op.key for result in model.results)
    (folder / "keys.json").write_text(json.dumps({"operators": keys, "model": found}, indent=1) + "\n")
    return [result.op for result in model.results]


def bundle(folder, scratch, ops):
    """Its manifest, and the sources of its libraries."""
    manifest = json.loads((tw.export(ops, scratch / "bundle", scratch / "tuning.db") / "manifest.json").read_text())
    builder, kernels = Builder(), {}
    for op, entry in zip(ops, manifest["kernels"], strict=True):
        for binary in entry["binaries"]:
            workload = registry.workload_to(Workload(op, binary["size"], detect(), 2))
            kernels[binary["library"]] = builder.source(workload, binary["knobs"], "asm")
    launcher = {path.name: path.read_text() for path in toolchain.LAUNCHER_SOURCES}
    content = json.dumps({"manifest": manifest, "kernels": kernels, "launcher": launcher})
    (folder / "bundle.json.xz").write_bytes(lzma.compress(content.encode()))


def cut(data, cuts):
    return {key: cut(x, cuts) if isinstance(x, dict) else cuts.get(key, x) for key, x in data.items()}


def packings(folder, operators):
    found = {}
    for name, op, constants, listed in cases.layouts(operators):
        for isa in () if listed else ("avx512", "avx2", "sse2", "neon"):
            hardware = Hardware("any", isa, tuple(ISAS[isa].extensions), cores=2)
            space, rng = registry.space_of(Workload(op, op.sizes[-1], hardware, 2)), random.Random(0)
            listed += [serial.to_data(space.layouts(space.sample(rng))) for _ in range(12)]
        # So small a matrix is never cut up by its space.
        cuts = {"parts": 3, "block_k": 16}
        listed += [cut(layout, cuts) for layout in listed]
        found[name] = {json.dumps(layout): cases.packed_digest(op, constants, layout) for layout in listed}
    (folder / "layouts.json.xz").write_bytes(lzma.compress(json.dumps(found).encode()))


def quantized_folder(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, tie_word_embeddings=True, architectures=["LlamaForCausalLM"]
    )
    model = transformers.LlamaForCausalLM(config).eval()
    tw.quantize(model, "uint4", group_size=16, skip=["*mlp*", "lm_head"])
    tw.quantize(model, "nf4", skip=["lm_head"])
    tw.save_quantized(model, folder / "quantized")
    (folder / "logits.json").write_text(json.dumps(model(cases.TOKENS).logits[:, -1].tolist()) + "\n")


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    operators = cases.operators()
    ops = {name: op for name, (op, _, _) in operators.items()}
    packings(folder, operators)
    quantized_folder(folder)
    with tempfile.TemporaryDirectory() as scratch:
        of_model = records(folder, Path(scratch), ops)
        bundle(folder, Path(scratch), [op for op in (*ops.values(), *of_model) if op.family != "scheduled"])
        tw.write_pack(ops["half"], folder / "pack", Path(scratch, "none.db"), trials=1, threads=2)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
