"""A dense operator's constants, as its kernel takes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilewright.ops.packing import code_panels, code_tiles, memory, panels
from tilewright.search_space.cuda.code_tiles import CodeTiles
from tilewright.search_space.layouts.base import Fragments, Layouts, Omitted, PitchedRows
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.specs import TensorSpec


def pack(op: Operator, constants: Mapping[str, Any], layouts: Layouts) -> list[torch.Tensor]:
    """Private copies, in the order of the operator's constants."""
    packer = _Packer(op, constants)
    return [
        _METHODS[type(layouts[spec.name])](packer, layouts[spec.name], constants[spec.name])
        if spec.name in layouts
        else memory.duplicate(_flat(spec, constants[spec.name]))
        for spec in op.constants
    ]


class _Packer:
    def __init__(self, op: Any, constants: Mapping[str, Any]) -> None:
        self.op, self.constants = op, constants

    @functools.cached_property
    def flat(self) -> dict[str, torch.Tensor]:
        """What a constant stage reads."""
        tensors = {spec.name: _flat(spec, self.constants[spec.name]) for spec in self.op.constants}
        return {name: torch.view_as_real(t).flatten() if t.is_complex() else t for name, t in tensors.items()}

    def panels(self, layout: Panels, _: Any) -> torch.Tensor:
        return panels.pack(self.flat, layout)

    def code_panels(self, layout: CodePanels, weight: Any) -> torch.Tensor:
        return code_panels.pack(code_panels.staged(self.flat, layout) if layout.sources else weight.tensors, layout)

    def fragments(self, _: Fragments, weight: Any) -> torch.Tensor:
        return code_tiles.pack(weight, CodeTiles(self.op))

    def pitched_rows(self, layout: PitchedRows, weight: torch.Tensor) -> torch.Tensor:
        rows = weight if layout.along_k == (self.op.weight_layout == "nk") else weight.T
        packed = rows.new_zeros(len(rows), layout.pitch)
        packed[:, : rows.shape[1]] = rows
        return packed.flatten()


_METHODS: dict[type, Callable[..., torch.Tensor]] = {
    Panels: _Packer.panels,
    CodePanels: _Packer.code_panels,
    Fragments: _Packer.fragments,
    PitchedRows: _Packer.pitched_rows,
    Omitted: lambda *_: torch.zeros(1, dtype=torch.uint8, device="cpu"),
}


def _flat(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in the order in which the operator has them in memory."""
    strides = spec.strides_at(1)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return tensor.permute(sorted(range(tensor.ndim), key=lambda axis: -strides[axis])).contiguous().view(-1)
