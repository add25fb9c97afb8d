"""Rounds a weight one input at a time, and moves each error into the inputs that are still to come, so that the layer's
results change least. This is the method of Frantar et al., "GPTQ" (2022)."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.ops.weights import rounding
from tilewright.ops.weights.bits import pack_bits
from tilewright.search_space.weight_formats import WeightFormat

_DAMPING = 0.02  # of the mean variance. It keeps the inverse finite, and guards against too few samples.
_BLOCK = 128


def quantize(weight: torch.Tensor, form: WeightFormat, moments: torch.Tensor) -> dict[str, Any]:
    """The arguments of a `QuantizedWeight`. `moments` is the sum of x·xᵀ over the layer's inputs.

    The grids are fixed first. So the largest inputs can go first, and the groups are still runs of inputs.
    """
    (n, k), sizes = weight.shape, moments.diagonal()
    damping = _DAMPING * float(sizes.mean()) or 1.0
    found, order = rounding.quantize(weight, form, sizes + damping), sizes.argsort(descending=True)
    damped = moments[order][:, order].double() + damping * torch.eye(k, dtype=torch.float64)
    # Row i says how the error of input i is best spread over the later ones.
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    spread = (spread / spread.diagonal()[:, None]).float()

    def by_group(name: str, absent: float) -> torch.Tensor:
        own = torch.tensor([[absent]]) if found[name] is None else found[name]
        return own.T.float().expand(form.groups(k), -1).contiguous()

    scales, zeros, groups = by_group("scales", 1), by_group("zeros", 0), (order // (form.group_size or k)).tolist()
    rest, codes = weight.T[order].float().contiguous(), torch.empty(k, n, dtype=torch.uint8)
    for start in range(0, k, _BLOCK):
        stop = min(start + _BLOCK, k)
        for i in range(start, stop):  # a finished row of `rest` holds its error
            grid = scales[groups[i]], zeros[groups[i]], form
            rest[i].addmv_(rest[start:i].T, spread[start:i, i], alpha=-1)
            codes[i] = rounding.codes_of(rest[i], *grid)
            rest[i] -= rounding.values_of(codes[i], *grid)
        rest[stop:].addmm_(spread[start:stop, stop:].T, rest[start:stop], alpha=-1)
    return found | {"codes": pack_bits(codes[order.argsort()].T.contiguous(), form.codes.bits)}
