"""Reads a GGUF file as a checkpoint for transformers' model of the same architecture."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright.checkpoints.files import Checkpoint
from tilewright.checkpoints.gguf import architectures
from tilewright.checkpoints.gguf.architectures import ARCHITECTURES, ROPE_FACTORS, Architecture, Metadata
from tilewright.checkpoints.gguf.blocks import TYPES, BlockType
from tilewright.errors import InputError
from tilewright.frontend.hugging_face import optional
from tilewright.frontend.quantized_embedding import OWN_TABLE
from tilewright.ops.quantized_weight import QuantizedWeight

_TOKENS = "tokenizer.ggml.tokens"
# llama.cpp stops at these whatever the metadata says, so many files do not name the token that ends their turns.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Blocks:
    """The type of each low-bit layer, whose tensor is the bytes of its rows."""

    types: Mapping[str, BlockType]
    marker = "blocks"
    activations = None

    def take_weight(self, tensors: dict[str, torch.Tensor], layer: str, k: int) -> QuantizedWeight:
        return self.types[layer].weight(tensors.pop(f"{layer}.{self.marker}"))


def read(path: Path) -> Checkpoint:
    try:
        return _checkpoint(*_contents(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _contents(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its plain values and its tensors, by name."""
    gguf = optional("gguf")

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined,misc]
        """The package reads past the end as if there were nothing, and may then loop over a length of any size."""

        def _get(self, offset: int, dtype: Any, count: int = 1, *others: Any, **named: Any) -> Any:
            if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise EOFError
            return super()._get(offset, dtype, count, *others, **named)

    try:
        reader = Reader(path, "c")
        plain = (field for field in reader.fields.values() if len(field.data) < 1024 or field.name == _TOKENS)
        values = {field.name: field.contents() for field in plain}
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    except EOFError:
        raise InputError(f"it is truncated: it ends after {path.stat().st_size:,} bytes") from None
    except (IndexError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"it is not a GGUF file that can be read: {str(error)[:200]}") from None
    if reader.endianess.name.lower() != sys.byteorder:
        raise InputError("it is for CPUs of the other byte order")
    return values, {tensor.name: tensor for tensor in reader.tensors}


def _checkpoint(values: Mapping[str, Any], stored: dict[str, Any]) -> Checkpoint:
    if values.get("split.count", 0) not in (0, 1):
        raise InputError("it is one part of several; join them with llama-gguf-split --merge")
    if not isinstance(name := values.get("general.architecture"), str) or name not in ARCHITECTURES:
        raise InputError(f"its architecture is {repr(name)[:60]}; {', '.join(ARCHITECTURES)} can be read")
    for tensor in stored.values():
        if (kind := tensor.tensor_type.name) not in (*_FLOATS, *TYPES) or (kind in TYPES and tensor.data.ndim != 2):
            raise InputError(f"{tensor.name} is of the type {kind}; {', '.join((*_FLOATS, *TYPES))} can be read")
    if _EMBEDDING not in stored:
        raise InputError(f"{_EMBEDDING} is missing")
    architecture, tied = ARCHITECTURES[name], _HEAD not in stored
    config, generation = _configs(architecture, Metadata(values, name), values, stored)
    embedding, head = (architecture.name_of(each).removesuffix(".weight") for each in (_EMBEDDING, _HEAD))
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
    return Checkpoint(config, generation, tensors, settings=Blocks(types), embeddings=embeddings)


def _configs(architecture: Architecture, data: Metadata, values: Any, stored: Any) -> tuple[dict[str, Any], Any]:
    shapes = {name: tuple(map(int, tensor.shape[::-1])) for name, tensor in stored.items()}
    if data["block_count"] > len(shapes):
        raise InputError(f"its block_count is {data['block_count']}, and it has {len(shapes)} tensors")
    try:
        config = architecture.settings(data, shapes)
        config = (
            architectures.with_rope_factors(config, _tensor(stored[ROPE_FACTORS])) if ROPE_FACTORS in stored else config
        )
    except (TypeError, ZeroDivisionError) as error:
        raise InputError(f"its metadata has a value of the wrong kind: {error}") from None

    def token(kind: str) -> Any:
        return values.get(f"tokenizer.ggml.{kind}_token_id")

    tokens = {"bos_token_id": token("bos"), "eos_token_id": token("eos"), "pad_token_id": token("padding")}
    vocabulary = values[_TOKENS] if isinstance(values.get(_TOKENS), list) else []
    spelled = (number for number, text in enumerate(vocabulary) if text in _END_TOKENS)
    ends = [each for each in dict.fromkeys((*map(token, ("eos", "eot", "eom")), *spelled)) if each is not None]
    config |= {
        "model_type": getattr(optional("transformers"), architecture.model).config_class.model_type,
        "architectures": [architecture.model],
        "vocab_size": shapes[_EMBEDDING][0],
        "tie_word_embeddings": _HEAD not in stored,
    }
    return config | tokens, tokens | {"eos_token_id": ends or None}


def _tensor(stored: Any) -> torch.Tensor:
    data = torch.from_numpy(stored.data)
    return data.view(_FLOATS.get(stored.tensor_type.name, torch.uint8))


def _as_in_transformers(architecture: Architecture, config: Any, name: str, tensor: torch.Tensor, coded: bool) -> Any:
    if architecture.paired and (".attn_q." in name or ".attn_k." in name) and not len(tensor) % config["head_dim"]:
        return tensor.unflatten(0, (-1, config["head_dim"] // 2, 2)).transpose(1, 2).flatten(0, 2)
    if architecture.norm_offset and name.endswith("norm.weight"):
        return tensor.float() - architecture.norm_offset
    as_columns = architecture.transposed and name.startswith("blk.") and tensor.ndim == 2 and not coded
    return tensor.T.contiguous() if as_columns else tensor
