"""Reads the settings of a GPTQ, AWQ or auto-round folder. Each key is used, known not to matter, or refused.

Writers keep adding keys that change what the same tensors mean, so one that is unknown is refused too.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops.quantized_weight import QuantizedWeight

_SYNONYMS = {
    "method": "quant_method",
    **dict.fromkeys(("format", "version"), "checkpoint_format"),
    **dict.fromkeys(("w_bit", "wbits"), "bits"),
    **dict.fromkeys(("q_group_size", "groupsize"), "group_size"),
}
_READ = ("quant_method", "checkpoint_format", "bits", "group_size", "desc_act", "static_groups", "dynamic", "meta")
_FORMATS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm", "gemv")}
# auto-round's names for those layouts.
_PACKINGS = {
    "auto_round:auto_gptq": ("gptq", "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), ("gptq", "gptq_v2")),
    "auto_round:auto_awq": ("awq", "gemm"),
}

# For each key of an unsupported feature, this has the feature's name and the values that leave it off.
_UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    **dict.fromkeys(("rotation", "rotation_config", "rotation_configs"), ("weights in a rotated basis", ())),
    "activation": ("quantised activations", ()),
    "act_bits": ("quantised activations", (16, 32)),
    **dict.fromkeys(("static_kv_dtype", "static_attention_dtype"), ("quantised attention", ())),
    "adapter": ("a low-rank correction of the weights", ()),
    "is_marlin_format": ("Marlin's layout", ()),
    "awq_gemm_checkpoint": ("AWQ's layout under GPTQ's name", ()),
    "pack_dtype": ("words that are not int32", ("int32", "torch.int32")),
    "data_type": ("codes that are not integers", ("int", "int_sym", "int_asym", "rtn_int", "rtn_int_sym")),
}

_IRRELEVANT = {
    # The tensors show these.
    *("sym", "zero_point", "scale_dtype", "lm_head", "modules_to_not_convert", "modules_in_block_to_quantize"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "quant_block_list", "to_quant_block_names"),
    *("inside_layer_modules", "outside_layer_modules", "supported_types"),
    # These say where the tensors came from.
    *("provider", "autoround_version", "transformers_version", "model_name_or_path", "model_file_base_name"),
    # These say how the codes were chosen.
    *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "seqlen", "nsamples", "seed"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "act_group_aware", "mse", "cache_block_outputs"),
    *("iters", "lr", "minmax_lr", "amp", "gradient_accumulate_steps", "low_gpu_mem_usage", "use_quant_input"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "device", "parallel_packing"),
    # These mean something only beside an `act_bits` or a `static_…_dtype`, which are refused.
    *("act_data_type", "act_dynamic", "act_group_size", "act_sym"),
    *("static_kv_granularity", "static_attention_granularity"),
    # These choose among other programs' kernels.
    *("backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
}


@dataclass(frozen=True)
class QuantizationConfig:
    """The configuration says how a GPTQ or AWQ folder stores its layers.

    Attributes:
        bits, group_size: The values in the folder's settings, unchecked. Reading a layer checks them.
        shuffled: The groups are not runs of inputs, so a layer needs its `g_idx`.
        per_layer: Layers may have bits and groups of their own.
        writer: "gptqmodel" if the settings say that it wrote the tensors, and else None.
    """

    method: str
    format: str
    bits: Any
    group_size: Any
    shuffled: bool
    per_layer: bool
    writer: str | None
    marker = "qweight"  # the tensor that each quantised layer has
    activations = None

    def take_weight(self, tensors: dict[str, torch.Tensor], layer: str, k: int) -> QuantizedWeight:
        """Remove the tensors of a layer with `k` inputs from `tensors`, and return its weight."""
        taken: Any = {key: tensors.pop(f"{layer}.{key}", None) for key in ("qweight", "qzeros", "scales")}
        bits, group_size, g_idx = self.bits, self.group_size, tensors.pop(f"{layer}.g_idx", None)
        if self.method == "awq":
            if g_idx is not None and (g_idx.flatten().diff() < 0).any():
                raise InputError("its g_idx shuffles the groups, which AWQ's layouts do not")
            return QuantizedWeight.from_awq(**taken, group_size=group_size, version=self.format)
        if self.per_layer and taken["qweight"].ndim:
            bits, group_size = len(taken["qweight"]) * 32 // k, None
        version = 2 if self.format == "gptq_v2" else 1
        weight = QuantizedWeight.from_gptq(
            **taken, g_idx=g_idx, bits=bits, version=version, group_size=group_size, writer=self.writer
        )
        if self.shuffled and g_idx is None and weight.format.groups(k) > 1:
            raise InputError("desc_act says that its groups are shuffled, and its g_idx is missing")
        return weight


def read_config(sources: Mapping[str, Mapping[str, object]]) -> QuantizationConfig:
    """Combine the settings of several files, given by the files' names. A later file's bits and groups count."""
    sources = {file: _translate_auto_round(settings) for file, settings in sources.items()}
    pairs = [
        (_canonical_key(key), value)
        for settings in sources.values()
        for key, value in settings.items()
        if value is not None
    ]
    named = dict(pairs)
    by_keys = "awq" if any("w_bit" in settings for settings in sources.values()) else "gptq"
    if (method := _agreed("quant_method", pairs) or by_keys) not in _FORMATS:
        raise InputError(f"it was quantised by {method!r}; gptq, awq, auto-round and compressed-tensors can be read")
    for file, settings in sources.items():
        _check(settings, file)
    if (form := _agreed("checkpoint_format", pairs) or _FORMATS[method][0]) not in _FORMATS[method]:
        raise InputError(
            f"{method}'s checkpoint_format or version must be {' or '.join(_FORMATS[method])}, not {form!r}"
        )
    if method == "awq" and named.setdefault("bits", 4) != 4:
        raise InputError(f"it is AWQ with {named['bits']!r} bits; only 4 can be read")
    rules = named.get("dynamic") or {}
    if not isinstance(rules, dict) or not all(isinstance(rule or {}, dict) for rule in rules.values()):
        raise InputError("dynamic must map patterns of layers to their settings")
    # Only GPTQ's tensors show a layer's bits and groups.
    common: dict[str, Any] = {"quant_method": method, "checkpoint_format": form}
    common |= {name: named.get(name) for name in ("bits", "group_size") if method == "awq"}
    for pattern, rule in rules.items():
        _check(rule or {}, f"dynamic[{pattern!r}]")
        for key, value in (rule or {}).items():
            if common.get(_canonical_key(key), value) != value:
                raise InputError(f"dynamic[{pattern!r}] gives some layers their own {key}, which is not supported")
    shuffled = bool(named.get("desc_act") and not named.get("static_groups"))
    writer = "gptqmodel" if any(key == "meta" and _names_gptqmodel(value) for key, value in pairs) else None
    return QuantizationConfig(method, form, named.get("bits"), named.get("group_size"), shuffled, bool(rules), writer)


def _names_gptqmodel(meta: object) -> bool:
    """Tell whether GPTQModel signed the folder, with a `quantizer` such as "gptqmodel:7.7.0", alone or in a list."""
    quantizer = meta.get("quantizer") if isinstance(meta, dict) else None
    names = quantizer if isinstance(quantizer, list) else [quantizer]
    return any(str(name).partition(":")[0] == "gptqmodel" for name in names)


def _translate_auto_round(settings: Mapping[str, object]) -> Mapping[str, object]:
    """Return auto-round's settings as those of the layout that it packs in, and any other settings as they are."""
    if settings.get("quant_method") != "auto-round":
        return settings
    remaining = dict(settings)
    packing, rules = remaining.pop("packing_format", None), remaining.pop("extra_config", None) or {}
    if not isinstance(packing, str) or packing not in _PACKINGS:
        raise InputError(f"its packing_format is {packing!r}; {', '.join(_PACKINGS)} can be read")
    if isinstance(rules, dict):  # a layer of 16 bits or more is stored as floats
        rules = {
            name: rule for name, rule in rules.items() if not isinstance(rule, dict) or rule.get("bits") not in (16, 32)
        }
    method, layout = _PACKINGS[packing]
    return remaining | {"quant_method": method, "checkpoint_format": layout, "dynamic": rules}


def _canonical_key(key: str) -> str:
    return _SYNONYMS.get(key.lower(), key.lower())


def _agreed(name: str, pairs: list[tuple[str, object]]) -> str | None:
    """Return the value that all files give a setting. The tensors do not show which of two claims would be true."""
    values = sorted({str(value).lower() for key, value in pairs if key == name and value})
    if len(values) > 1:
        raise InputError(f"its settings give {name} as both {values[0]!r} and {values[1]!r}; keep the right one")
    return next(iter(values), None)


def _check(settings: Mapping[str, object], origin: str) -> None:
    """Refuse any setting that is unsupported or unknown. `origin` names the file or the rule that has the settings."""
    for key, value in settings.items():
        name, said = _canonical_key(key), f"{origin} has {json.dumps(key)}: {json.dumps(value)[:60]}"
        if value is None or value is False or value in ("", [], {}):
            continue
        if name == "backend" and str(value).lower() == "llm-awq":
            raise InputError(f"{said}, which means llm-awq's layout, and that is not supported")
        if name in _UNSUPPORTED:
            meaning, harmless = _UNSUPPORTED[name]
            if value not in harmless:
                raise InputError(f"{said}, which means {meaning}, and that is not supported")
        elif name not in _READ and name not in _IRRELEVANT:
            raise InputError(
                f"{said}, an unknown setting that may change what the weights mean; if it does not, move it into meta"
            )
