"""The perplexity of a language model at 4 bits, by each way of rounding, beside llama.cpp's Q4_0 file of it.

It calibrates on the first half of Python's manual, and scores the second half and this project's licence. The GGUF
file is the one that the suite `language` leaves in the same folder. Without it, that row is left out.
"""

import copy
import math
import pydoc_data.topics
import warnings
from pathlib import Path

import torch
import transformers

import tilewright as tw
from benchmarks.runner import Benchmark

LENGTH, FITTED_PIECES, SCORED_PIECES = 512, 24, 4
FORMAT = tw.WeightFormat("int4", 32, scale_dtype="float16")
LICENSE = Path(__file__).parents[2] / "LICENSE"


def pieces(tokenizer, texts, count):
    """Return `count` evenly spaced runs of tokens from the texts."""
    runs = torch.tensor([tokenizer(" ".join(" ".join(texts).split())).input_ids]).split(LENGTH, dim=1)[:-1]
    return runs[:: max(len(runs) // count, 1)][:count]


def perplexities(name, settings):
    warnings.filterwarnings("ignore", "(?s).*using the default schedule")
    tokenizer, topics = transformers.AutoTokenizer.from_pretrained(name), pydoc_data.topics.topics
    # Some topics quote others.
    paragraphs = list(dict.fromkeys(part for key in sorted(topics) for part in topics[key].split("\n\n")))
    middle = len(paragraphs) // 2
    fitted = pieces(tokenizer, paragraphs[:middle], FITTED_PIECES)
    scored = {"the manual": paragraphs[middle:], "the licence": [LICENSE.read_text()]}

    def row_of(weights, model):
        size = sum({tensor.data_ptr(): tensor.nbytes for tensor in list(model.state_dict().values())}.values())
        row = {"weights": weights, "size": f"{size / 1e6:.1f} MB"}
        for title, texts in scored.items():
            losses = [model(ids, labels=ids).loss for ids in pieces(tokenizer, texts, SCORED_PIECES)]
            row[title] = f"{math.exp(torch.stack(losses).mean()):.2f}"
        return row

    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    yield row_of("float32", original)
    if (file := settings.folder / f"{Path(name).name}-Q4_0.gguf").exists():
        yield row_of("llama.cpp's Q4_0", tw.load_quantized(file, activations="int8"))
    for weights, calibration in (("searched scales", None), ("calibrated", fitted)):
        model = copy.deepcopy(original)
        tw.quantize(model, FORMAT, activations="int8", calibration=calibration, embeddings="int8")
        yield row_of(weights, model)


BENCHMARKS = {"perplexity": Benchmark({"SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}, perplexities)}
