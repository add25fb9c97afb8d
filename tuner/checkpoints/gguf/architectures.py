"""What the metadata and the names of a GGUF file mean to transformers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.errors import InputError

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


class Metadata:
    """The values under an architecture's name."""

    def __init__(self, values: Mapping[str, Any], architecture: str) -> None:
        self._values, self._prefix = values, f"{architecture}."

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(self._prefix + key, default)

    def __getitem__(self, key: str) -> Any:
        return self.positive(key, None)

    def positive(self, key: str, default: Any) -> Any:
        found = self.get(key, default)
        if isinstance(found, bool) or not isinstance(found, int | float) or not 0 < found < math.inf:
            raise InputError(f"{self._prefix}{key} must be a positive number, not {repr(found)[:60]}")
        return found


@dataclass(frozen=True)
class Architecture:
    """Attributes:
    paired: Whether the rows of q and k have each rotary pair side by side, where transformers has two halves.
    norm_offset: What the file has added to the weights of norms.
    transposed: Whether the blocks' float weights are (k, n) in transformers.
    """

    model: str
    settings: Callable[[Metadata, Shapes], dict[str, Any]]
    names: Mapping[str, str] = field(default_factory=lambda: _LLAMA_NAMES)
    paired: bool = False
    norm_offset: int = 0
    transposed: bool = False

    def name_of(self, tensor: str) -> str:
        found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", tensor)
        if not found or found[2] not in self.names:
            raise InputError(f"it has the tensor {tensor[:100]}, which is not supported")
        block = f"{self.names['blk']}.{found[1]}." if found[1] else ""
        return f"{block}{self.names[found[2]]}.{found[3]}"


def _rotary(data: Metadata) -> dict[str, Any]:
    own = {"rope_type": "default", "rope_theta": data.positive("rope.freq_base", 10000.0)}
    kind, factor = (
        data.get("rope.scaling.type", "linear"),
        data.get("rope.scaling.factor") or data.get("rope.scale_linear"),
    )
    if kind == "none" or (kind == "linear" and factor in (None, 1)):
        return own
    extras = (
        "attn_factor",
        "yarn_log_multiplier",
        "yarn_ext_factor",
        "yarn_attn_factor",
        "yarn_beta_fast",
        "yarn_beta_slow",
    )
    if kind not in ("linear", "yarn") or any(data.get(f"rope.scaling.{name}") is not None for name in extras):
        raise InputError(f"its rope.scaling, of the type {kind!r}, is not supported")
    if kind == "yarn":
        own["original_max_position_embeddings"] = data["rope.scaling.original_context_length"]
    return own | {"rope_type": kind, "factor": data.positive("rope.scaling.factor", factor)}


def _decoder(data: Metadata, _: Shapes, partial: bool = False) -> dict[str, Any]:
    heads = data["attention.head_count"]
    depth, rotary = data.positive("attention.key_length", data["embedding_length"] // heads), _rotary(data)
    if depth % 2:
        raise InputError(f"its heads have {depth} features, and rotary positions need an even number")
    if not data.get("attention.causal", True):
        raise InputError("its attention is not causal, so it is no model that generates")
    if data.get("expert_count"):
        raise InputError("it is a mixture of experts, which is read from GPTQ, AWQ and compressed-tensors folders only")
    if (turned := data.get("rope.dimension_count", depth)) != depth:
        if not partial:
            raise InputError(f"its rope.dimension_count is {turned}, and its heads have {depth}")
        rotary["partial_rotary_factor"] = turned / depth
    return {
        "hidden_size": data["embedding_length"],
        "intermediate_size": data["feed_forward_length"],
        "num_hidden_layers": data["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": data.positive("attention.head_count_kv", heads),
        "head_dim": depth,
        "max_position_embeddings": data["context_length"],
        "rms_norm_eps": data["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rotary,
    }


def _llama(data: Metadata, shapes: Shapes) -> dict[str, Any]:
    biases = {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    return _decoder(data, shapes) | biases


def _phi3(data: Metadata, shapes: Shapes) -> dict[str, Any]:
    own = _decoder(data, shapes, partial=True)
    lengths = {"original_max_position_embeddings": data["context_length"]}
    return own | lengths | {"sliding_window": data.get("attention.sliding_window") or None}


def _gemma3(data: Metadata, shapes: Shapes) -> dict[str, Any]:
    own = _decoder(data, shapes)
    if data.get("final_logit_softcapping"):
        own["final_logit_softcapping"] = data["final_logit_softcapping"]
    local = {"rope_type": "default", "rope_theta": data.positive("rope.freq_base_swa", 10000.0)}
    # The file does not state the scale of the queries. llama.cpp tells the one exception by its 62 blocks.
    scalar = own["hidden_size"] // own["num_attention_heads"] if own["num_hidden_layers"] == 62 else own["head_dim"]
    window, period = data.get("attention.sliding_window"), data.get("attention.sliding_window_pattern", 6)
    kinds = [window and (number + 1) % period for number in range(own["num_hidden_layers"])]
    return own | {
        "rope_parameters": {"full_attention": own["rope_parameters"], "sliding_attention": local},
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in kinds],
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or own["max_position_embeddings"],
    }


def _gpt2(data: Metadata, _: Shapes) -> dict[str, Any]:
    keys = {"n_embd": "embedding_length", "n_inner": "feed_forward_length", "n_layer": "block_count"}
    keys |= {"n_head": "attention.head_count", "n_positions": "context_length"}
    return {name: data[key] for name, key in (keys | {"layer_norm_epsilon": "attention.layer_norm_epsilon"}).items()}


ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", _llama, paired=True),
    "qwen2": Architecture("Qwen2ForCausalLM", _decoder),
    "qwen3": Architecture("Qwen3ForCausalLM", _decoder),
    "phi3": Architecture("Phi3ForCausalLM", _phi3, {**_LLAMA_NAMES, "ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Architecture("Gemma3ForCausalLM", _gemma3, _GEMMA_NAMES, norm_offset=1),
    "gpt2": Architecture("GPT2LMHeadModel", _gpt2, _GPT2_NAMES, transposed=True),
}


def with_rope_factors(config: Mapping[str, Any], factors: torch.Tensor) -> dict[str, Any]:
    """The file has Llama 3's scaling of the rotary frequencies as a tensor, and transformers as a formula."""
    own, low, high, length = config.get("rope_parameters", {}), 1.0, 4.0, 8192
    if own.get("rope_type") == "default" and factors.shape == (config["head_dim"] // 2,):
        frequencies = own["rope_theta"] ** -(torch.arange(len(factors), dtype=torch.float64) / len(factors))
        kept, factor = ((length * frequencies / math.tau - low) / (high - low)).clamp(0, 1), float(factors.max())
        if torch.allclose(1 / (kept + (1 - kept) / factor), factors.double(), rtol=1e-4):
            ends = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
            return {**config, "rope_parameters": {**own, **ends, "rope_type": "llama3", "factor": factor}}
    raise InputError(f"its {ROPE_FACTORS} is not Llama 3's scaling, which is the only one that is supported")
