"""`WeightFields` is what the quantisers and the readers of checkpoints return."""

from __future__ import annotations

from typing import TypedDict

import torch

from tilewright.search_space.weight_formats import WeightFormat


class WeightFields(TypedDict):
    """The keyword arguments of a `QuantizedWeight`, whose attributes describe them."""

    format: WeightFormat
    shape: tuple[int, int]
    codes: torch.Tensor
    scales: torch.Tensor | None
    zeros: torch.Tensor | None
    order: torch.Tensor | None
