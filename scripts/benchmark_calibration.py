"""The perplexity of a language model at 4 bits, by each way of rounding, beside a GGUF file of it. It calibrates on the
first half of Python's manual, and scores the second half and this project's licence.

    python scripts/benchmark_calibration.py NAME FILE.gguf
"""

import copy
import math
import pydoc_data.topics
import sys
import warnings
from pathlib import Path

import torch
import transformers

import tilewright as tw

LENGTH, FITTED_PIECES, SCORED_PIECES = 512, 24, 4
FORMAT = tw.WeightFormat("int4", 32, scale_dtype="float16")


def main(name, file):
    warnings.filterwarnings("ignore", "(?s).*using the default schedule")
    tokenizer, topics = transformers.AutoTokenizer.from_pretrained(name), pydoc_data.topics.topics

    def pieces(texts, count):
        every = torch.tensor([tokenizer(" ".join(" ".join(texts).split())).input_ids]).split(LENGTH, dim=1)[:-1]
        return every[:: max(len(every) // count, 1)][:count]

    # Some topics quote others.
    paragraphs = list(dict.fromkeys(part for key in sorted(topics) for part in topics[key].split("\n\n")))
    fitted, half = pieces(paragraphs[: len(paragraphs) // 2], FITTED_PIECES), paragraphs[len(paragraphs) // 2 :]
    scored = [pieces(texts, SCORED_PIECES) for texts in (half, [(Path(__file__).parents[1] / "LICENSE").read_text()])]

    def show(title, model):
        losses = (torch.stack([model(ids, labels=ids).loss for ids in own]).mean() for own in scored)
        size = sum({x.data_ptr(): x.nbytes for x in list(model.state_dict().values())}.values())
        print(f"{title}: {size / 1e6:.1f} MB;", *(f"{math.exp(loss):.2f}" for loss in losses), flush=True)

    show("float32", original := transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    show(Path(file).name, tw.load_quantized(file, activations="int8"))
    for title, calibration in (("searched scales", None), ("calibrated", fitted)):
        model = copy.deepcopy(original)
        tw.quantize(model, FORMAT, activations="int8", calibration=calibration, embeddings="int8")
        show(title, model)


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
