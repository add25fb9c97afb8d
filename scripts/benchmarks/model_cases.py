"""The models that the benchmarks time. Each function returns a model, and the keyword inputs of its cases."""

import pydoc_data.topics

import torch
import transformers
from matrices import power_law

# Python's own manual, which every installation has.
TEXT = " ".join(" ".join(pydoc_data.topics.topics[topic] for topic in ("execmodel", "objects", "naming")).split())
PROMPT_TOKENS, NEW_TOKENS = 32, 64

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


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


class Gcn(torch.nn.Module):
    def __init__(self, features, hidden, classes):
        super().__init__()
        self.first, self.second = (torch.nn.Linear(*sizes) for sizes in ((features, hidden), (hidden, classes)))

    def forward(self, adjacency, x):
        x = torch.relu(adjacency @ (x @ self.first.weight.T) + self.first.bias)
        return torch.log_softmax(adjacency @ (x @ self.second.weight.T) + self.second.bias, 1)


def gcn(nodes, degree, *sizes):
    """Return a two-layer graph network of these sizes, whose input is a normalised power-law graph in CSR."""
    torch.manual_seed(0)
    graph = power_law(nodes, degree).to_sparse_csr()
    starts, columns = graph.crow_indices(), graph.col_indices()
    scale = starts.diff().rsqrt()
    values = scale.repeat_interleave(starts.diff()) * scale[columns]
    adjacency = torch.sparse_csr_tensor(starts.int(), columns.int(), values, graph.shape)
    inputs = {"adjacency": adjacency, "x": torch.randn(nodes, sizes[0])}
    return Gcn(*sizes), {"one graph": inputs}


def pruned_minilm(zeros, sparse):
    """Return MiniLM with this share of its encoder's smallest weights set to zero, stored as CSR if `sparse`."""
    model, cases = encoder(MINILM)
    for layer in model.encoder.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight.detach()
            weight = weight * (weight.abs() > weight.abs().quantile(zeros))
            layer.weight = torch.nn.Parameter(weight.to_sparse_csr() if sparse else weight, requires_grad=False)
    return model, cases


def call_of(model, inputs):
    """Return a call that generates, if the inputs ask for tokens, or else gives the model's first output."""
    if "max_new_tokens" in inputs:
        return lambda: model.generate(**inputs)
    if "adjacency" in inputs:
        return lambda: model(**inputs)
    return lambda: model(**inputs)[0]


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LISTED = {
    "minilm": lambda: encoder(MINILM, batched=True),
    "distilgpt2": lambda: language("distilbert/distilgpt2"),
    "smollm2": lambda: language(SMOLLM2),
    "resnet50": lambda: vision("microsoft/resnet-50"),
}
MORE = {
    "distilbert": lambda: encoder("distilbert/distilbert-base-uncased"),
    "mpnet": lambda: encoder("sentence-transformers/all-mpnet-base-v2"),
    "dinov2": lambda: vision("facebook/dinov2-small", transformers.AutoModel),
}
GRAPHS = {"20,000 nodes": (20_000, 10, 128, 64, 16), "170,000 nodes": (170_000, 14, 128, 128, 40)}
