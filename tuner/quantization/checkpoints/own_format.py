"""The file that `save_quantized` writes: a model's state dict, with a description of its layers in the metadata."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from torch.nn import Module

from tilewright import temporary
from tilewright.errors import InputError
from tilewright.json_files import parse_json
from tilewright.quantization.checkpoints import calibrated
from tilewright.quantization.checkpoints.checkpoint import Arithmetic, Checkpoint, StoredUnit, read_safetensors
from tilewright.quantization.quantized_embedding import QuantizedEmbedding
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.transformers_compat import optional

FILE_NAME = "tilewright.safetensors"
_VERSION = 2
_METADATA_KEY = "tilewright"


def write(model: Module, path: Path) -> None:
    """Write a model that has low-bit or calibrated layers. The file replaces an older one atomically."""
    modules = dict(model.named_modules(remove_duplicate=False)) if isinstance(model, Module) else {}
    layers = {name: module for name, module in modules.items() if name and isinstance(module, QuantizedLinear)}
    units = calibrated.stored_units(modules)
    if not (units or layers):
        raise InputError("expected a model with low-bit layers, as after tilewright.quantize")
    for name, layer in layers.items():
        if layer.op.epilogue or layer.op.out_dtype != layer.op.dtype:
            raise InputError(f"{name} has an epilogue or an out_dtype of its own; save the model's state_dict instead")
    tensors, tied = _distinct_tensors(model)
    config = _settings(model, "config")
    description = {
        "version": _VERSION,
        "layers": {
            name: Arithmetic(activations=layer.op.activations, dtype=layer.op.dtype) for name, layer in layers.items()
        },
        "tied": tied,
        "config": config and {**config, "architectures": [_class_name(model)]},
        "generation": _settings(model, "generation_config"),
    }
    if units:
        description["calibrated"] = units
    if embeddings := _embedding_tables(modules, layers):
        description["embeddings"] = embeddings
    safetensors = optional("safetensors")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.replacing(path) as draft:
            draft.touch()
            mode = draft.stat().st_mode  # from the umask; safetensors makes a file that only its owner can read
            optional("safetensors.torch").save_file(tensors, draft, {_METADATA_KEY: json.dumps(description)})
            draft.chmod(mode)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot write {path}: {error}") from None


def read(path: Path) -> Checkpoint:
    """Read a file that `write` wrote."""
    tensors, metadata = read_safetensors(path)
    description = parse_json(metadata.get(_METADATA_KEY, "{}"), path)
    try:
        if description["version"] > _VERSION:
            raise InputError(f"{path} has format {description['version']}, which needs a newer Tilewright")
        arithmetic = {
            str(name): Arithmetic(activations=layer["activations"], dtype=layer["dtype"])
            for name, layer in description["layers"].items()
        }
        tensors |= {alias: tensors[name] for alias, name in description["tied"].items()}
        config, generation = (description[key] and dict(description[key]) for key in ("config", "generation"))
        units = [
            StoredUnit(host=unit["host"] and str(unit["host"]), layers={**unit["layers"]})
            for unit in description.get("calibrated", ())
        ]
        embeddings = {str(name): str(table) for name, table in description.get("embeddings", {}).items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} was not written by save_quantized: {error!r}") from None
    if config:  # `architectures` names the class that was saved, whatever code the model first came with
        config.pop("auto_map", None)
    return Checkpoint(config, generation, tensors, arithmetic=arithmetic, calibrated=units, embeddings=embeddings)


def _distinct_tensors(model: Module) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the state dict with each tensor once, and for each further name of a tensor its first name."""
    tensors, tied = {}, {}
    first_names: dict[torch.Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in first_names:
            tied[name] = first_names[tensor]
        else:
            first_names[tensor] = name
            tensors[name] = tensor.detach().contiguous()
    return tensors, tied


def _embedding_tables(modules: dict[str, Module], layers: dict[str, QuantizedLinear]) -> dict[str, str]:
    """Return for each low-bit embedding the name of the layer whose weight it reads."""
    layer_names, tables = {layer: name for name, layer in layers.items()}, {}
    for name, module in modules.items():
        if isinstance(module, QuantizedEmbedding):
            if module.table not in layer_names:
                raise InputError(
                    f"{name} shares the weight of a head that is no part of the model; save the whole model"
                )
            tables[name] = layer_names[module.table]
    return tables


def _class_name(model: Module) -> str:
    """Name a class that is not transformers' own with its module, so that no stock class is built in its place."""
    kind = type(model)
    return kind.__name__ if kind.__module__.startswith("transformers.") else f"{kind.__module__}.{kind.__name__}"


def _settings(model: Module, name: str) -> dict[str, object] | None:
    """Return a configuration of a transformers model as JSON data, or None if the model has none."""
    to_json = getattr(getattr(model, name, None), "to_json_string", None)
    return json.loads(to_json()) if to_json else None
