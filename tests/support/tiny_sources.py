"""Tiny models in folders, as `tilewright build` takes them."""

import json
import string

import torch
import transformers
from safetensors.torch import load_file, save_file

from tilewright.cli.sources import Source

WORDS = ["the", "cat", "dog", "sat", "on", "mat", "query", "The", "Cat", ":"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.ascii_lowercase]
WIDTH, POSITIONS = 16, 24


def bert(folder, model_class=transformers.BertModel, **settings):
    """Save a BERT of one layer with a cased tokenizer, and return the folder."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=POSITIONS,
        initializer_range=0.3,
        **settings,
    )
    model_class(config).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_weights(folder, change):
    """Rewrite the checkpoint as `change` makes it from the dictionary of its tensors."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def load(model, **options):
    """Load a model as `build` does."""
    return Source(str(model), **options).load(None, 8, one_call=True)
