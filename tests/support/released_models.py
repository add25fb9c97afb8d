"""The models that tests/released/46f6c2a was written from. The data is frozen, so they must never change."""

import hashlib
import json
import tarfile
from pathlib import Path

import torch
from released_cases import counts, numbers
from torch import nn

from tilewright.runtime import openmp


def filled(model):
    """Give a model weights that depend on no library's generator."""
    with torch.no_grad():
        for salt, (name, parameter) in enumerate(model.named_parameters()):
            is_norm_weight = parameter.ndim == 1 and "norm" in name.lower() and name.endswith("weight")
            parameter.copy_(numbers(*parameter.shape, salt=salt) / 4 + (1 if is_norm_weight else 0))
    return model.eval()


def encoder():
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    return filled(transformers.BertModel(transformers.BertConfig(vocab_size=64, max_position_embeddings=32, **sizes)))


def language_model():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 64}
    config = transformers.LlamaConfig(
        **sizes, **tokens, num_hidden_layers=1, tie_word_embeddings=True, architectures=["LlamaForCausalLM"]
    )
    return filled(transformers.LlamaForCausalLM(config))


def classifier():
    """Two convolutions and a linear layer, for calibration."""
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()]
    return filled(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)))


def small_network():
    return filled(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)))


def features():
    return numbers(4, 16)


def tokens(batch, length, salt=0):
    """An encoder's inputs. The last row of a batch is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    if batch > 1:
        mask[-1, length // 2 :] = 0
    return {"input_ids": counts(batch, length, below=64, salt=salt), "attention_mask": mask}


def images(batch, salt=0):
    return numbers(batch, 3, 8, 8, salt=salt)


class Calls(nn.Module):
    """A module around a bound kernel, for torch.export."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + 1


def extract_stored(archive_path, folder):
    """Unpack stored.tar.xz. It leaves out each model's copy of torch's OpenMP runtime, which is put back here."""

    def digest(content):
        return hashlib.sha256(content).hexdigest()[:32]

    with tarfile.open(archive_path) as archive:
        archive.extractall(folder, filter="data")
    runtime = Path(openmp.path()).read_bytes()
    for manifest_path in folder.glob("*/tilewright-model.json"):
        manifest = json.loads(manifest_path.read_text())
        manifest["model"]["openmp"] = name = f"openmp-{digest(runtime)}.so"
        manifest["checksum"] = digest(json.dumps(manifest["model"], sort_keys=True).encode())
        manifest_path.with_name(name).write_bytes(runtime)
        manifest_path.write_text(json.dumps(manifest))
