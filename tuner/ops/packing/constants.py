"""This module packs a dense operator's constants into the layouts that its kernel reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from tilewright.ops.packing import code_panels, code_tiles, memory, panels
from tilewright.search_space.cuda.code_tiles import CodeTiles
from tilewright.search_space.layouts.base import Fragments, Layouts, Omitted, PitchedRows
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.specs import TensorSpec


def pack(op: Operator, constants: Mapping[str, Any], layouts: Layouts) -> list[torch.Tensor]:
    """Return a packed, private copy of each constant, in the order of `op.constants`.

    A constant is a tensor or a `QuantizedWeight`. A constant that `layouts` does not list is copied as it is.
    """

    @functools.cache
    def stage_inputs() -> dict[str, torch.Tensor]:
        """Return all constants as flat real tensors, which is how a constant stage reads them."""
        tensors = {spec.name: _flat(spec, constants[spec.name]) for spec in op.constants}
        return {name: torch.view_as_real(t).flatten() if t.is_complex() else t for name, t in tensors.items()}

    def pack_one(spec: TensorSpec) -> torch.Tensor:
        """Return one constant in its layout, or a flat copy if it has none. An omitted one becomes a single byte."""
        layout, value = layouts.get(spec.name), constants[spec.name]
        if layout is None:
            return memory.duplicate(_flat(spec, value))
        if isinstance(layout, Panels):
            return panels.pack(stage_inputs(), layout)
        if isinstance(layout, CodePanels):
            tensors = code_panels.portable_tensors(stage_inputs(), layout) if layout.sources else value.tensors
            return code_panels.pack(tensors, layout)
        if isinstance(layout, Fragments):
            assert isinstance(op, QuantizedLinear)
            return code_tiles.pack(value, CodeTiles(op))
        if isinstance(layout, PitchedRows):
            assert isinstance(op, Linear)
            return _pitched_rows(op, layout, value)
        assert isinstance(layout, Omitted)
        return torch.zeros(1, dtype=torch.uint8, device="cpu")

    return [pack_one(spec) for spec in op.constants]


def _pitched_rows(op: Linear, layout: PitchedRows, weight: torch.Tensor) -> torch.Tensor:
    """Copy a weight into rows that are padded with zeros to the layout's pitch."""
    rows = weight if layout.along_k == (op.weight_layout == "nk") else weight.T
    packed = rows.new_zeros(len(rows), layout.pitch)
    packed[:, : rows.shape[1]] = rows
    return packed.flatten()


def _flat(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's elements as a vector, in the order in which the operator has them in memory."""
    strides = spec.strides_at(1)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return tensor.permute(sorted(range(tensor.ndim), key=lambda axis: -strides[axis])).contiguous().view(-1)
