"""The models of benchmark_models.py, and their inputs."""

import pydoc_data.topics

import torch
import transformers

# Python's own manual, which every installation has.
TEXT = " ".join(" ".join(pydoc_data.topics.topics[topic] for topic in ("execmodel", "objects", "naming")).split())
PROMPT_TOKENS, NEW_TOKENS = 32, 64


def tokens(name, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(tokenizer(TEXT, max_length=length, truncation=True, return_tensors="pt"))


def mixed_batch(name):
    words = TEXT.split()
    texts = [" ".join(words[100 * i : 100 * i + count]) for i, count in enumerate((9, 48, 21, 5, 33, 14, 40, 27))]
    return dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))


def encoder(name, batched=False):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    return model, {"128 tokens": tokens(name, 128), **({"batch of 8": mixed_batch(name)} if batched else {})}


def language(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    return model, {"prefill": tokens(name, 128), "generate": tokens(name, PROMPT_TOKENS) | options}


def vision(name, kind=transformers.AutoModelForImageClassification):
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return kind.from_pretrained(name, dtype=torch.float32), {"one image": {"pixel_values": image}}


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LISTED = {
    "minilm": lambda: encoder("sentence-transformers/all-MiniLM-L6-v2", batched=True),
    "distilgpt2": lambda: language("distilbert/distilgpt2"),
    "smollm2": lambda: language(SMOLLM2),
    "resnet50": lambda: vision("microsoft/resnet-50"),
}
MORE = {
    "distilbert": lambda: encoder("distilbert/distilbert-base-uncased"),
    "mpnet": lambda: encoder("sentence-transformers/all-mpnet-base-v2"),
    "dinov2": lambda: vision("facebook/dinov2-small", transformers.AutoModel),
}
