"""Saving and loading a quantised model."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tilewright import temporary
from tilewright.errors import InputError
from tilewright.models.sources import hugging_face
from tilewright.quantization import plain_layers
from tilewright.quantization.calibration.low_bit import replacement
from tilewright.quantization.checkpoints import adaptation, calibrated, files
from tilewright.quantization.checkpoints.files import OWN_FILE, OWN_VERSION, Checkpoint
from tilewright.quantization.checkpoints.gguf import reading as gguf
from tilewright.quantization.int8.calibration import install
from tilewright.quantization.quantized_embedding import OWN_TABLE, QuantizedEmbedding, scale_of
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.records.store.connection import path_of
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.specs import FLOATS

Module = torch.nn.Module

# Older checkpoints hold these, which models now compute.
_OBSOLETE = ("rotary_emb.inv_freq", "attn.bias", "attn.masked_bias", "position_ids")


def save_quantized(model: Module, folder: str | os.PathLike[str]) -> Path:
    """Write the model's state, and its configuration if it is from transformers, as one file in `folder`."""
    modules = dict(model.named_modules(remove_duplicate=False)) if isinstance(model, Module) else {}
    layers = {name: module.op for name, module in modules.items() if name and isinstance(module, QuantizedLinear)}
    if not (units := calibrated.described(model) if modules else []) and not layers:
        raise InputError("expected a model with low-bit layers, as after tilewright.quantize")
    if odd := [name for name, op in layers.items() if op.epilogue or op.out_dtype != op.dtype]:
        raise InputError(f"{odd[0]} has an epilogue or an out_dtype of its own; save the model's state_dict instead")
    tensors: dict[str, torch.Tensor] = {}
    names: dict[Any, str] = {}
    tied = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (first := names.setdefault(tensor, name)) == name:
            tensors[name] = tensor.detach().contiguous()
        else:
            tied[name] = first
    config, generation = (_settings(model, name) for name in ("config", "generation_config"))
    tables = {layer: name for name, layer in modules.items() if name in layers}
    embeddings = {name: tables.get(own.table) for name, own in modules.items() if isinstance(own, QuantizedEmbedding)}
    if stray := [name for name, table in embeddings.items() if table is None]:
        raise InputError(f"{stray[0]} shares the weight of a head that is no part of the model; save the whole model")
    described = {
        "version": OWN_VERSION,
        "layers": {name: {"activations": op.activations, "dtype": op.dtype} for name, op in layers.items()},
        "tied": tied,
        "config": config and {**config, "architectures": [_class_name(model)]},
        "generation": generation,
        **{name: own for name, own in (("calibrated", units), ("embeddings", embeddings)) if own},
    }
    path, safetensors = path_of("folder", folder) / OWN_FILE, hugging_face.optional("safetensors")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.replacing(path) as draft:
            draft.touch()
            mode = draft.stat().st_mode  # the umask's; safetensors makes a file that only its owner can read
            hugging_face.optional("safetensors.torch").save_file(tensors, draft, {"tilewright": json.dumps(described)})
            draft.chmod(mode)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot write {path}: {error}") from None
    return path


def _class_name(model: Module) -> str:
    """Name a class that is not transformers' own with its module, so that no stock class is built in its place."""
    kind = type(model)
    return kind.__name__ if kind.__module__.startswith("transformers.") else f"{kind.__module__}.{kind.__name__}"


def _settings(model: Module, name: str) -> Any:
    settings: Any = getattr(model, name, None)
    return json.loads(settings.to_json_string()) if hasattr(settings, "to_json_string") else None


def load_quantized(
    folder: str | os.PathLike[str],
    model: Module | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    activations: str | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Any:
    """The model in a GGUF file, or in a folder from GPTQ, AWQ, auto-round, compressed-tensors or `save_quantized`.

    Its float weights are never made.

    Args:
        model: One of the same structure, to load into. Default: built by transformers, from the folder.
        dtype: Of the inputs and the other weights. Default: the given model's, or as we saved it, or float32.
        activations, db: As for `tilewright.quantize`. Default: as the folder says, or float32.
    """
    folder = path_of("folder", folder)
    wanted = dtype and getattr(torch, one_of("dtype", dtype_of(dtype), FLOATS))
    checkpoint = gguf.read(folder) if files.is_gguf(folder) else files.read(folder)
    activations = activations or (checkpoint.settings.activations if checkpoint.settings else None)
    try:
        built = _built(checkpoint) if model is None else model
        if not isinstance(built, Module):
            raise InputError(f"model must be a torch module, not a {type(model).__name__}")
        as_saved = checkpoint.settings is None and model is None
        with contextlib.ExitStack() as undo:
            adaptation.adapt(checkpoint, built, undo)
            layers = {
                name: _layer(checkpoint, built, name, wanted, as_saved, activations, db) for name in checkpoint.layers
            }
            units = [calibrated.take_unit(entry, checkpoint.tensors, built, wanted) for entry in checkpoint.calibrated]
            new: dict[str, Module] = {name: layer for name, layer in layers.items() if not _owner(checkpoint, name)}
            new |= {name: _embedding(built, name, table, layers) for name, table in checkpoint.embeddings.items()}
            values = _values(checkpoint, built, {*layers, *new, *(name for unit in units for name in unit.layers)})
            undo.pop_all()
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    plain_layers.swap(built, new)
    if model is None:
        vars(built)["name_or_path"] = str(folder)
    install(built, units, contextlib.ExitStack())
    for tensor, found in values.items():
        own = found.dtype if as_saved else tensor.dtype
        # A copy, so that the model does not depend on the file.
        copy = found.to(wanted or own if found.is_floating_point() else own, copy=True)
        if tensor.is_meta:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            torch.utils.swap_tensors(tensor, torch.nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy)
        else:
            tensor.data = copy
    return built


def _built(checkpoint: Checkpoint) -> Any:
    if checkpoint.config is None:
        raise InputError("it has no configuration to build a model from; pass model=")
    model = hugging_face.skeleton(checkpoint.config)
    if checkpoint.generation and model.can_generate():
        try:
            model.generation_config = type(model.generation_config).from_dict(dict(checkpoint.generation))
        except (TypeError, ValueError) as error:
            raise InputError(f"its generation settings are wrong: {error}") from None
    return model


def _part(model: Module, name: str) -> Any:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise InputError(f"the model has no layer {name}") from None


def _owner(checkpoint: Checkpoint, layer: str) -> str | None:
    """The embedding whose own table the layer is."""
    return next((name for name in checkpoint.embeddings if layer == f"{name}.{OWN_TABLE}"), None)


def _embedding(model: Module, name: str, table: str, layers: Mapping[str, QuantizedLinear]) -> Module:
    scale = scale_of(old := _part(model, name))
    if table not in layers or (layers[table].op.n, layers[table].op.k) != (old.num_embeddings, old.embedding_dim):
        raise InputError(f"{name} is to read {table}, which is no low-bit layer of its shape")
    return QuantizedEmbedding(layers[table], scale, tied=table != f"{name}.{OWN_TABLE}")


def _layer(
    checkpoint: Checkpoint, model: Module, name: str, dtype: Any, as_saved: bool, activations: str | None, db: Any
) -> QuantizedLinear:
    old = _part(model, _owner(checkpoint, name) or name)
    if isinstance(old, torch.nn.Embedding) and _owner(checkpoint, name):
        old = torch.nn.Linear(old.embedding_dim, old.num_embeddings, False, "meta", old.weight.dtype).train(
            old.training
        )
    if isinstance(old := getattr(old, OWN_TABLE, old), QuantizedLinear):
        shape, own_dtype = (old.op.n, old.op.k), old.op.dtype
    elif (float_weight := plain_layers.weight_of(old)) is not None:
        shape, own_dtype = (len(float_weight), float_weight.shape[1]), dtype_of(float_weight.dtype)
    else:
        raise InputError(f"{name} is a {type(old).__name__} in the model, not a linear layer")
    try:
        weight = checkpoint.take_weight(name, shape[1])
        if saved := checkpoint.arithmetic.get(name):
            activations, own_dtype = activations or saved["activations"], saved["dtype"] if as_saved else own_dtype
        if weight.shape != shape:
            raise InputError(f"its weight has shape {weight.shape}, and the model's {shape}")
        bias = checkpoint.tensors.pop(f"{name}.bias", None)
        if old.bias is None:  # some writers give every layer one, of zeros
            bias = bias if bias is not None and bias.any() else None
        elif bias is None:
            raise InputError("its bias is missing")
        return replacement(old, weight, bias, dtype or own_dtype, activations, db)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _values(checkpoint: Checkpoint, model: Module, layers: Any) -> dict[torch.Tensor, torch.Tensor]:
    """What each of the model's other tensors will hold. A tied one needs only one of its names."""
    own = {name: t for name, t in model.state_dict(keep_vars=True).items() if name.rpartition(".")[0] not in layers}
    values: dict[torch.Tensor, torch.Tensor] = {}
    for name, found in checkpoint.tensors.items():
        if name not in own:
            if not name.endswith(_OBSOLETE):
                raise InputError(f"the model has no place for {name}")
        elif found.shape != own[name].shape:
            raise InputError(f"{name} has shape {tuple(found.shape)}, and the model's {tuple(own[name].shape)}")
        elif (first := values.setdefault(own[name], found)) is not found and not torch.equal(first, found):
            raise InputError(f"the model ties {name} to another weight, and the checkpoint's differ")
    if missing := [name for name, tensor in own.items() if tensor not in values]:
        others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"{missing[0]} is missing{others}")
    return values
