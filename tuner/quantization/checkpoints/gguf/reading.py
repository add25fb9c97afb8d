"""Reads a GGUF file as a checkpoint for transformers' model of the same architecture."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tilewright.errors import InputError
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.quantization.checkpoints.checkpoint import Checkpoint
from tilewright.quantization.checkpoints.gguf import architectures, container
from tilewright.quantization.checkpoints.gguf.architectures import ARCHITECTURES, EMBEDDING, ROPE_FACTORS, Architecture
from tilewright.quantization.checkpoints.gguf.blocks import TYPES, BlockType
from tilewright.quantization.checkpoints.gguf.generation import generation_settings
from tilewright.quantization.checkpoints.gguf.metadata import Metadata
from tilewright.quantization.checkpoints.gguf.vocabulary import Vocabulary, read_vocabulary
from tilewright.quantization.quantized_embedding import OWN_TABLE
from tilewright.transformers_compat import optional

if TYPE_CHECKING:
    from gguf import ReaderTensor

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_HEAD = "output.weight"
# These keys say what a file is and who made it, and how. The last two are the marks of much-used publishers.
_DESCRIPTIVE_KEYS = ("general.*", "split.*", "quantize.*", "training.*", "mradermacher.*", "nicoboss.*")


@dataclass(frozen=True)
class Blocks:
    """This is GGUF's layout: a low-bit layer's tensor is the bytes of its rows, in blocks of the layer's type."""

    types: Mapping[str, BlockType]
    marker = "blocks"
    activations = None

    def take_weight(self, tensors: dict[str, torch.Tensor], layer: str, k: int) -> QuantizedWeight:
        return self.types[layer].weight(tensors.pop(f"{layer}.{self.marker}"))


def read(path: Path) -> Checkpoint:
    """Return the file's model. Any key that may change the model's results is used or refused."""
    with _naming(path):
        return _checkpoint(*container.open_file(path))


def tokenizer_files(path: Path) -> dict[str, bytes]:
    """Return by name the files of a tokenizer that gives llama.cpp's ids, or none if the file has no vocabulary."""
    optional("tokenizers")
    from tilewright.quantization.checkpoints.gguf.tokenizer import build_files

    with _naming(path):
        metadata, _ = container.open_file(path)
        return build_files(metadata)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Put the file's path before the message of any `InputError` that is raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checkpoint(metadata: Metadata, stored: Mapping[str, ReaderTensor]) -> Checkpoint:
    """Check a GGUF file's metadata and tensors, and return them as a checkpoint with transformers' names."""
    if metadata.get("split.count", 0) not in (0, 1):
        raise InputError("it is one part of several; join them with llama-gguf-split --merge")
    metadata.accept("general.type", "model")
    if (name := metadata.get("general.architecture", "")) not in ARCHITECTURES:
        raise InputError(f"its architecture is {name!r:.60}; {', '.join(ARCHITECTURES)} can be read")
    architecture, tied = ARCHITECTURES[name], _HEAD not in stored
    for tensor in stored.values():
        if (kind := tensor.tensor_type.name) not in (*_FLOATS, *TYPES) or (kind in TYPES and tensor.data.ndim != 2):
            raise InputError(f"{tensor.name} is of the type {kind}; {', '.join((*_FLOATS, *TYPES))} can be read")
    vocabulary = read_vocabulary(metadata)
    config = _config(architecture, metadata.under(name), vocabulary, stored)
    generation = generation_settings(metadata, vocabulary)
    metadata.ignore(*_DESCRIPTIVE_KEYS, "tokenizer.*")  # `tokenizer_files` answers for the tokenizer's keys
    metadata.refuse_the_rest()
    embedding, head = (architecture.name_of(key).removesuffix(".weight") for key in (EMBEDDING, _HEAD))
    tensors: dict[str, torch.Tensor] = {}
    types, embeddings = dict[str, BlockType](), dict[str, str]()
    for key, tensor in stored.items():
        if key == ROPE_FACTORS:
            continue
        layer, _, part = architecture.name_of(key).rpartition(".")
        if (kind := tensor.tensor_type.name) in TYPES:
            if layer == embedding:
                layer = embeddings[embedding] = head if tied else f"{embedding}.{OWN_TABLE}"
            types[layer], part = TYPES[kind], Blocks.marker
        tensors[f"{layer}.{part}"] = _as_in_transformers(architecture, config, key, _tensor(tensor), kind in TYPES)
    return Checkpoint(config, generation, tensors, foreign=Blocks(types), embeddings=embeddings)


def _config(
    architecture: Architecture, keys: Metadata, vocabulary: Vocabulary, stored: Mapping[str, ReaderTensor]
) -> dict[str, object]:
    """Return the contents of a `config.json` for the file."""
    config = architecture.config(keys, {name: tuple(map(int, tensor.shape[::-1])) for name, tensor in stored.items()})
    if ROPE_FACTORS in stored:
        config = architectures.with_rope_factors(config, _tensor(stored[ROPE_FACTORS]))
    if (tokens := len(vocabulary.spellings)) > config["vocab_size"]:
        raise InputError(
            f"its tokenizer.ggml.tokens has {tokens} items, but {EMBEDDING} has {config['vocab_size']} rows"
        )
    return config | {
        "model_type": getattr(optional("transformers"), architecture.model).config_class.model_type,
        "architectures": [architecture.model],
        "tie_word_embeddings": _HEAD not in stored,
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": vocabulary.roles.get("eos"),
        "pad_token_id": vocabulary.roles.get("padding"),
    }


def _tensor(stored: ReaderTensor) -> torch.Tensor:
    data = torch.from_numpy(stored.data)
    return data.view(_FLOATS.get(stored.tensor_type.name, torch.uint8))


def _as_in_transformers(
    architecture: Architecture, config: Mapping[str, Any], name: str, tensor: torch.Tensor, coded: bool
) -> torch.Tensor:
    """Undo what llama.cpp's converter did to a tensor. A `coded` tensor holds blocks of bytes, and not floats."""
    if architecture.paired and (".attn_q." in name or ".attn_k." in name) and not len(tensor) % config["head_dim"]:
        return torch.unflatten(tensor, 0, (-1, config["head_dim"] // 2, 2)).transpose(1, 2).flatten(0, 2)
    if architecture.norm_offset and name.endswith("norm.weight"):
        return tensor.float() - architecture.norm_offset
    as_columns = architecture.transposed and name.startswith("blk.") and tensor.ndim == 2 and not coded
    return tensor.T.contiguous() if as_columns else tensor
