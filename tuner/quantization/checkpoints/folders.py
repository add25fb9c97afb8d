"""`save_quantized` writes a quantised model to a folder, and `load_quantized` loads a quantised checkpoint."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from tilewright import transformers_compat
from tilewright.errors import InputError
from tilewright.quantization import plain_layers
from tilewright.quantization.checkpoints import adaptation, calibrated, files, own_format
from tilewright.quantization.checkpoints.checkpoint import Checkpoint
from tilewright.quantization.checkpoints.gguf import reading as gguf
from tilewright.quantization.low_bit import DatabasePath, replacement
from tilewright.quantization.quantized_embedding import OWN_TABLE, QuantizedEmbedding, scale_of
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.quantization.swapping import Unit, swap
from tilewright.records.store.connection import path_of
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.specs import FLOATS

# Older checkpoints of transformers hold these tensors, which its models compute.
_OBSOLETE = ("rotary_emb.inv_freq", "attn.bias", "attn.masked_bias", "position_ids")


def save_quantized(model: Module, folder: str | os.PathLike[str]) -> Path:
    """Write the model's state, and its configuration if it is from transformers, as one file in `folder`."""
    path = path_of("folder", folder) / own_format.FILE_NAME
    own_format.write(model, path)
    return path


def load_quantized(
    folder: str | os.PathLike[str],
    model: Module | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    activations: str | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Any:
    """Load the model in a GGUF file, or in a folder from GPTQ, AWQ, auto-round, compressed-tensors or `save_quantized`.

    Its float weights are never made.

    Args:
        model: A model of the same structure, to load into. Default: transformers builds one from the folder.
        dtype: The dtype of the inputs and of the other weights. Default: that of `model`, or else the one that
            `save_quantized` stored, or else float32.
        activations, db: These are the options of `tilewright.quantize`. Default: as the folder says, or float32.
    """
    folder = path_of("folder", folder)
    float_dtype = getattr(torch, one_of("dtype", dtype_of(dtype), FLOATS)) if dtype else None
    checkpoint = gguf.read(folder) if files.is_gguf(folder) else files.read(folder)
    activations = activations or (checkpoint.foreign.activations if checkpoint.foreign else None)
    try:
        target = _build(checkpoint) if model is None else model
        if not isinstance(target, Module):
            raise InputError(f"model must be a torch module, not a {type(model).__name__}")
        keeps_dtypes = checkpoint.foreign is None and model is None
        _Loader(checkpoint, target, float_dtype, keeps_dtypes, activations, db).load()
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    if model is None:
        vars(target)["name_or_path"] = str(folder)
    return target


def _build(checkpoint: Checkpoint) -> Module:
    """Have transformers build the checkpoint's model, with parameters that have no memory yet."""
    if checkpoint.config is None:
        raise InputError("it has no configuration to build a model from; pass model=")
    model = transformers_compat.skeleton(checkpoint.config)
    if checkpoint.generation and model.can_generate():
        try:
            model.generation_config = type(model.generation_config).from_dict(dict(checkpoint.generation))
        except (TypeError, ValueError) as error:
            raise InputError(f"its generation settings are wrong: {error}") from None
    assert isinstance(model, Module)
    return model


@dataclass(frozen=True)
class _Loader:
    """A loader puts a checkpoint's layers and tensors into a model.

    Attributes:
        dtype: The float dtype that the user asked for, if any.
        keeps_dtypes: Where the user asked for none, floats keep their stored dtype, and do not take the model's.
    """

    checkpoint: Checkpoint
    model: Module
    dtype: torch.dtype | None
    keeps_dtypes: bool
    activations: str | None
    db: DatabasePath

    def load(self) -> None:
        """Load the checkpoint. If it does not fit, the model is left as it was."""
        checkpoint = self.checkpoint
        with contextlib.ExitStack() as undo:
            adaptation.adapt(checkpoint, self.model, undo)
            layers = {name: self._layer(name) for name in checkpoint.layers}
            units = [
                calibrated.take_unit(stored, checkpoint.tensors, self.model, self.dtype)
                for stored in checkpoint.calibrated
            ]
            linear_layers = {name: layer for name, layer in layers.items() if not self._embedding_with_table(name)}
            embeddings = {name: self._embedding(name, table, layers) for name, table in checkpoint.embeddings.items()}
            units += [Unit(linear_layers), Unit(embeddings)]
            values = self._other_tensors({*layers, *(name for unit in units for name in unit.layers)})
            undo.pop_all()
        swap(self.model, units)
        for tensor, value in values.items():
            self._assign(tensor, value)

    def _submodule(self, name: str) -> Module:
        try:
            return self.model.get_submodule(name)
        except AttributeError:
            raise InputError(f"the model has no layer {name}") from None

    def _embedding_with_table(self, layer: str) -> str | None:
        """Return the name of the embedding whose private table this layer is, if it is one."""
        return next((name for name in self.checkpoint.embeddings if layer == f"{name}.{OWN_TABLE}"), None)

    def _embedding(self, name: str, table: str, layers: Mapping[str, QuantizedLinear]) -> QuantizedEmbedding:
        old = self._submodule(name)
        scale, shape = scale_of(old), (vars(old)["num_embeddings"], vars(old)["embedding_dim"])
        if table not in layers or (layers[table].op.n, layers[table].op.k) != shape:
            raise InputError(f"{name} is to read {table}, which is no low-bit layer of its shape")
        return QuantizedEmbedding(layers[table], scale, tied=table != f"{name}.{OWN_TABLE}")

    def _replaced_layer(self, name: str) -> Module:
        """Return the model's layer that a low-bit layer replaces. An embedding is returned as a linear layer."""
        embedding = self._embedding_with_table(name)
        old = self._submodule(embedding or name)
        if embedding and isinstance(old, torch.nn.Embedding):
            as_linear = torch.nn.Linear(old.embedding_dim, old.num_embeddings, False, "meta", old.weight.dtype)
            return as_linear.train(old.training)
        return old.table if isinstance(old, QuantizedEmbedding) else old

    def _layer(self, name: str) -> QuantizedLinear:
        """Take the named layer's weight and bias out of the checkpoint, and return its low-bit replacement."""
        old = self._replaced_layer(name)
        if isinstance(old, QuantizedLinear):
            shape, dtype = (old.op.n, old.op.k), old.op.dtype
        elif (float_weight := plain_layers.weight_of(old)) is not None:
            shape, dtype = (len(float_weight), float_weight.shape[1]), dtype_of(float_weight.dtype)
        else:
            raise InputError(f"{name} is a {type(old).__name__} in the model, not a linear layer")
        activations = self.activations
        if arithmetic := self.checkpoint.arithmetic.get(name):
            activations = activations or arithmetic["activations"]
            dtype = arithmetic["dtype"] if self.keeps_dtypes else dtype
        try:
            weight = self.checkpoint.take_weight(name, shape[1])
            if weight.shape != shape:
                raise InputError(f"its weight has shape {weight.shape}, and the model's {shape}")
            bias = self.checkpoint.tensors.pop(f"{name}.bias", None)
            if old.bias is None:  # some writers give every layer a bias of zeros
                bias = bias if bias is not None and bias.any() else None
            elif bias is None:
                raise InputError("its bias is missing")
            return replacement(old, weight, bias, self.dtype or dtype, activations, self.db)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def _other_tensors(self, replaced: Collection[str]) -> dict[torch.Tensor, torch.Tensor]:
        """Return the stored value of each tensor outside the replaced layers. A tied one needs only one name."""
        state = self.model.state_dict(keep_vars=True)
        tensors = {name: tensor for name, tensor in state.items() if name.rpartition(".")[0] not in replaced}
        values: dict[torch.Tensor, torch.Tensor] = {}
        for name, value in self.checkpoint.tensors.items():
            if name not in tensors:
                if name.endswith(_OBSOLETE):
                    continue
                raise InputError(f"the model has no place for {name}")
            if value.shape != tensors[name].shape:
                raise InputError(f"{name} has shape {tuple(value.shape)}, and the model's {tuple(tensors[name].shape)}")
            first_value = values.setdefault(tensors[name], value)
            if first_value is not value and not torch.equal(first_value, value):
                raise InputError(f"the model ties {name} to another weight, and the checkpoint's differ")
        if missing := [name for name, tensor in tensors.items() if tensor not in values]:
            others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(f"{missing[0]} is missing{others}")
        return values

    def _assign(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """Give a tensor of the model a copy of its value, so that the model does not depend on the file."""
        dtype = value.dtype if self.keeps_dtypes else tensor.dtype
        if self.dtype and value.is_floating_point():
            dtype = self.dtype
        copy = value.to(dtype, copy=True)
        if not tensor.is_meta:
            tensor.data = copy
        elif isinstance(tensor, torch.nn.Parameter):
            torch.utils.swap_tensors(tensor, torch.nn.Parameter(copy, tensor.requires_grad))
        else:
            torch.utils.swap_tensors(tensor, copy)
