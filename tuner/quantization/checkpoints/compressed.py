"""Reads folders of the compressed-tensors library, as llm-compressor writes them. A layer's tensors show its format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.errors import InputError
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.weights import foreign

METHOD = "compressed-tensors"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_KNOWN = {
    *("quant_method", "format", "config_groups", "sparsity_config", "ignore", "version", "quantization_status"),
    *("global_compression_ratio", "kv_cache_scheme", "run_compressed"),
}
# These only round activations or the cache, which here are rounded more finely, or not at all.
_UNUSED = ("input_scale", "input_zero_point", "output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale")


class Scheme(NamedTuple):
    """A scheme says how a checkpoint's weight is quantised."""

    bits: int  # the width of a code
    group_size: int | None  # the number of inputs that share a scale
    block_rows: int  # the number of rows that share a scale


@dataclass(frozen=True)
class CompressedConfig:
    """The configuration says how a compressed-tensors folder stores its layers.

    Attributes:
        schemes: The schemes that the folder's weights may have.
        activations: "int8", if every scheme asks for that.
    """

    schemes: tuple[Scheme, ...]
    activations: str | None
    marker = "weight_scale"

    def take_weight(self, tensors: dict[str, torch.Tensor], layer: str, k: int) -> QuantizedWeight:
        names = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
        weight, packed, scales, zeros, g_idx, shape = (tensors.pop(f"{layer}.{name}", None) for name in names)
        if shape is not None and shape.flatten().tolist()[-1:] != [k]:
            raise InputError(f"its weight has shape {tuple(shape.tolist())}, and the model's has {k} inputs")
        codes = weight if packed is None else packed
        return QuantizedWeight(**foreign.read_compressed(codes, scales, zeros, g_idx, k, self.schemes))


def read_config(settings: Mapping[str, Any]) -> CompressedConfig:
    """Read the `quantization_config` of config.json, and refuse what is not supported."""
    if unknown := [key for key, value in settings.items() if value and key not in _KNOWN]:
        raise InputError(f"config.json has a {unknown[0]}, which changes what the weights mean and is not supported")
    try:
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise InputError(f"its weights are stored as {sparse!r}, which is not supported")
        groups = [group for group in settings["config_groups"].values() if group.get("weights")]
        for form in (settings.get("format"), *(group.get("format") for group in groups)):
            if form is not None and form not in _FORMATS:
                raise InputError(f"it has the format {form!r}; {', '.join(_FORMATS[:-1])} can be read")
        schemes = []
        for weights in (group["weights"] for group in groups):
            rows, inputs = weights.get("block_structure") or (1, weights.get("group_size"))
            schemes.append(Scheme(int(weights["num_bits"]), int(inputs) if inputs and inputs > 0 else None, int(rows)))
        roundings = [group.get("input_activations") or {} for group in groups]
        int8_inputs = all((rounding.get("type"), rounding.get("num_bits")) == ("int", 8) for rounding in roundings)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"its config_groups are not those of compressed-tensors: {error!r}") from None
    return CompressedConfig(tuple(schemes), "int8" if int8_inputs else None)


def without_unused(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Leave out the scales and zero points of activations and of the cache."""
    return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] not in _UNUSED}
