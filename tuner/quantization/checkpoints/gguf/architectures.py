"""Translates a GGUF file's metadata and tensor names into a configuration and the names of transformers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.quantization.checkpoints.gguf.metadata import Metadata

Shapes = Mapping[str, tuple[int, ...]]

_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GEMMA_NAMES = {
    **_LLAMA_NAMES,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT2_NAMES = {
    **{"token_embd": "transformer.wte", "position_embd": "transformer.wpe", "output_norm": "transformer.ln_f"},
    **{"output": "lm_head", "blk": "transformer.h", "attn_norm": "ln_1", "ffn_norm": "ln_2"},
    **{"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
}
ROPE_FACTORS = "rope_freqs.weight"
EMBEDDING = "token_embd.weight"

# The keys of features that no architecture here has, each with the values that leave its feature off.
_SWITCHED_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("expert_used_count", "expert_group_count", "expert_group_used_count"), (0,)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "nextn_predict_layers"), (0,)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), (1,)),
    "rope.scaling.yarn_log_multiplier": (0,),
    "pooling_type": (0, -1),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
_USUAL_YARN = {
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
}


@dataclass(frozen=True)
class Architecture:
    """An architecture says how its GGUF files map to a model of transformers.

    Attributes:
        model: The name of the class in transformers.
        settings: The function that makes the model's configuration from the architecture's keys and the shapes.
        names: The name in transformers of each part of a tensor's name.
        paired: The rows of q and k have each rotary pair side by side, where transformers has two halves.
        norm_offset: The number that the file has added to the weights of norms.
        transposed: The blocks' float weights are (k, n) in transformers.
    """

    model: str
    settings: Callable[[Metadata, Shapes], dict[str, Any]]
    names: Mapping[str, str] = field(default_factory=lambda: _LLAMA_NAMES)
    paired: bool = False
    norm_offset: int = 0
    transposed: bool = False

    def name_of(self, tensor: str) -> str:
        """Return the name that a tensor of the file has in transformers."""
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", tensor)
        if not match or match[2] not in self.names:
            raise InputError(f"it has the tensor {tensor[:100]}, which is not supported")
        block = f"{self.names['blk']}.{match[1]}." if match[1] else ""
        return f"{block}{self.names[match[2]]}.{match[3]}"

    def config(self, keys: Metadata, shapes: Shapes) -> dict[str, Any]:
        """Return the model's configuration, and refuse the features that it cannot express."""
        if not keys.get("attention.causal", True):
            raise InputError("its attention is not causal, so it is no model that generates")
        if keys.get("expert_count", 0):
            raise InputError(
                "it is a mixture of experts, which is read from GPTQ, AWQ and compressed-tensors folders only"
            )
        config = self.settings(keys, shapes)
        # Each serves a kind of norm or of attention, so an architecture that has not read it has no such layer.
        keys.ignore("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "rope.freq_base_swa")
        for key, values in _SWITCHED_OFF.items():
            if key not in config:
                keys.accept(key, *values)
        return config | {"vocab_size": _checked_size(keys, "vocab_size", shapes, EMBEDDING, 0, required=False)}


@dataclass(frozen=True)
class _Sizes:
    """The sizes that every architecture has. They agree with the tensors, so a model of them fits in memory."""

    blocks: int  # transformer layers
    width: int  # the hidden size
    feed_forward: int
    heads: int
    key_heads: int
    depth: int  # the size of one head


def _extent(shapes: Shapes, tensor: str, axis: int) -> int:
    if tensor not in shapes:
        raise InputError(f"{tensor} is missing")
    if len(shapes[tensor]) != 2 or not all(shapes[tensor]):
        raise InputError(f"{tensor} has shape {shapes[tensor]}, and must be a matrix")
    return shapes[tensor][axis]


def _checked_size(keys: Metadata, key: str, shapes: Shapes, tensor: str, axis: int, required: bool = True) -> int:
    """Return the size under a key, which must be the extent of this axis of this tensor."""
    extent = _extent(shapes, tensor, axis)
    size = keys.size(key, None if required else extent)
    if size != extent:
        raise InputError(f"its {keys.prefix}{key} is {size}, but {tensor} has shape {shapes[tensor]}")
    return size


def _sizes(keys: Metadata, shapes: Shapes) -> _Sizes:
    """Read the model's sizes from the metadata, and check them against the shapes of its tensors."""
    blocks = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
    if keys.size("block_count") != blocks:
        raise InputError(f"its {keys.prefix}block_count is {keys.size('block_count')}, but it has {blocks} blocks")
    width = _checked_size(keys, "embedding_length", shapes, EMBEDDING, 1)
    feed_forward = _checked_size(keys, "feed_forward_length", shapes, "blk.0.ffn_down.weight", 1)
    heads = keys.size("attention.head_count")
    depth = keys.size("attention.key_length", max(width // heads, 1))
    keys.accept("attention.value_length", depth)
    queries = _extent(shapes, "blk.0.attn_output.weight", 1)
    if heads * depth != queries:
        raise InputError(
            f"its {keys.prefix}attention.head_count is {heads} and its attention.key_length is {depth}, "
            f"but its queries have {queries} features"
        )
    if "blk.0.attn_qkv.weight" in shapes:
        key_features = (_extent(shapes, "blk.0.attn_qkv.weight", 0) - queries) // 2
    else:
        key_features = _extent(shapes, "blk.0.attn_k.weight", 0)
    key_heads = keys.size("attention.head_count_kv", heads)
    if key_heads * depth != key_features or heads % key_heads:
        raise InputError(
            f"its {keys.prefix}attention.head_count_kv is {key_heads}, "
            f"but its keys have {key_features} features, for {heads} heads of {depth}"
        )
    return _Sizes(blocks, width, feed_forward, heads, key_heads, depth)


def _rotary(keys: Metadata) -> dict[str, object]:
    """Return transformers' `rope_parameters`."""
    rotary = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10000.0)}
    kind = keys.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise InputError(f"its {keys.prefix}rope.scaling.type is {kind!r:.60}, which is not supported")
    # The factor has an older name, `finetuned` is a remark, and the others matter only to YaRN.
    keys.ignore("rope.scale_linear", "rope.scaling.finetuned", "rope.scaling.original_context_length", *_USUAL_YARN)
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    if keys.get(factor_key, 0.0) in (0, 1) or kind == "none":
        return rotary
    if kind == "yarn":
        for key, value in _USUAL_YARN.items():
            keys.accept(key, value)
        original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
        rotary["original_max_position_embeddings"] = original
    return rotary | {"rope_type": kind, "factor": keys.positive(factor_key)}


def _decoder(keys: Metadata, shapes: Shapes, partial_rotary: bool = False) -> dict[str, Any]:
    """Return the settings that Llama's descendants share. With `partial_rotary`, part of a head may stay unturned."""
    sizes, rotary = _sizes(keys, shapes), _rotary(keys)
    turned = keys.size("rope.dimension_count", sizes.depth)
    if turned > sizes.depth or (turned < sizes.depth and not partial_rotary):
        raise InputError(f"its {keys.prefix}rope.dimension_count is {turned}, and its heads have {sizes.depth}")
    if turned % 2:
        raise InputError(f"its heads turn {turned} features, and rotary positions need an even number")
    if turned < sizes.depth:
        rotary["partial_rotary_factor"] = turned / sizes.depth
    return {
        "hidden_size": sizes.width,
        "intermediate_size": sizes.feed_forward,
        "num_hidden_layers": sizes.blocks,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_heads,
        "head_dim": sizes.depth,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rotary,
    }


def _window(keys: Metadata) -> int | None:
    """Return the length of the sliding window, or None if there is none."""
    return keys.size("attention.sliding_window") if keys.get("attention.sliding_window", 0) else None


def _full_attention(keys: Metadata, shapes: Shapes) -> dict[str, Any]:
    config = _decoder(keys, shapes)
    if (window := _window(keys)) and window < config["max_position_embeddings"]:
        raise InputError(f"its {keys.prefix}attention.sliding_window is not supported in this architecture")
    return config


def _llama(keys: Metadata, shapes: Shapes) -> dict[str, object]:
    biases = {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    return _full_attention(keys, shapes) | biases


def _phi3(keys: Metadata, shapes: Shapes) -> dict[str, Any]:
    config = _decoder(keys, shapes, partial_rotary=True)
    if (scaling := config["rope_parameters"]["rope_type"]) != "default":
        raise InputError(
            f"its {keys.prefix}rope.scaling.type is {scaling!r}, which is not supported in this architecture"
        )
    return config | {"original_max_position_embeddings": keys.size("context_length"), "sliding_window": _window(keys)}


def _sliding_blocks(keys: Metadata, blocks: int) -> list[bool]:
    """Return whether each block's attention slides. The file has a flag for each, or the period of full ones."""
    key = "attention.sliding_window_pattern"
    if isinstance(keys.raw(key), list):
        flags = keys.items(key, int, bool)
        if len(flags) != blocks:
            raise InputError(f"its {keys.prefix}{key} has {len(flags)} items, but it has {blocks} blocks")
        return [bool(flag) for flag in flags]
    period = keys.get(key, 6)
    if period < 0:
        raise InputError(f"{keys.prefix}{key} must not be negative")
    return [period == 0 or (block + 1) % period != 0 for block in range(blocks)]


def _gemma3(keys: Metadata, shapes: Shapes) -> dict[str, Any]:
    """Return Gemma 3's configuration, whose sliding and full attention layers have separate rotary settings."""
    config, window = _decoder(keys, shapes), _window(keys)
    blocks = config["num_hidden_layers"]
    if keys.get("final_logit_softcapping", 0.0):
        config["final_logit_softcapping"] = keys.positive("final_logit_softcapping")
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10000.0)}
    # The file does not state the scale of the queries. llama.cpp tells the one exception by its 62 blocks.
    scalar = config["hidden_size"] // config["num_attention_heads"] if blocks == 62 else config["head_dim"]
    sliding = _sliding_blocks(keys, blocks)
    return config | {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "layer_types": ["sliding_attention" if slides and window else "full_attention" for slides in sliding],
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or config["max_position_embeddings"],
    }


def _gpt2(keys: Metadata, shapes: Shapes) -> dict[str, object]:
    sizes = _sizes(keys, shapes)
    return {
        "n_embd": sizes.width,
        "n_inner": sizes.feed_forward,
        "n_layer": sizes.blocks,
        "n_head": sizes.heads,
        "n_positions": _checked_size(keys, "context_length", shapes, "position_embd.weight", 0),
        "layer_norm_epsilon": keys.positive("attention.layer_norm_epsilon"),
    }


ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", _llama, paired=True),
    "qwen2": Architecture("Qwen2ForCausalLM", _full_attention),
    "qwen3": Architecture("Qwen3ForCausalLM", _full_attention),
    "phi3": Architecture("Phi3ForCausalLM", _phi3, {**_LLAMA_NAMES, "ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Architecture("Gemma3ForCausalLM", _gemma3, _GEMMA_NAMES, norm_offset=1),
    "gpt2": Architecture("GPT2LMHeadModel", _gpt2, _GPT2_NAMES, transposed=True),
}


def with_rope_factors(config: Mapping[str, Any], factors: torch.Tensor) -> dict[str, Any]:
    """Add Llama 3's scaling of the rotary frequencies, which the file has as a tensor and transformers as a formula."""
    rotary = config.get("rope_parameters", {})
    low, high, length = 1.0, 4.0, 8192  # the constants of Llama 3's formula
    if rotary.get("rope_type") == "default" and factors.shape == (config["head_dim"] // 2,):
        frequencies = rotary["rope_theta"] ** -(torch.arange(len(factors), dtype=torch.float64) / len(factors))
        kept, factor = ((length * frequencies / math.tau - low) / (high - low)).clamp(0, 1), float(factors.max())
        if torch.allclose(1 / (kept + (1 - kept) / factor), factors.double(), rtol=1e-4):
            ends = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
            return {**config, "rope_parameters": {**rotary, **ends, "rope_type": "llama3", "factor": factor}}
    raise InputError(f"its {ROPE_FACTORS} is not Llama 3's scaling, which is the only one that is supported")
