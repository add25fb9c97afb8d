"""This module quantises a weight by the method of Frantar et al., "GPTQ" (2022).

It rounds one input at a time, and moves each error into the inputs that are still to come, so that the layer's results
change least.
"""

from __future__ import annotations

import torch

from tilewright.ops.weights import rounding
from tilewright.ops.weights.bits import pack_bits
from tilewright.ops.weights.fields import WeightFields
from tilewright.search_space.weight_formats import WeightFormat

# This share of the mean variance is added to each. It keeps the inverse finite, and guards against too few samples.
_DAMPING = 0.02
# The errors of this many inputs are passed on to the later ones in one matrix product.
_BLOCK = 128


def quantize(weight: torch.Tensor, form: WeightFormat, moments: torch.Tensor) -> WeightFields:
    """Return the arguments of a `QuantizedWeight`. `moments` is the sum of x·xᵀ over the layer's inputs.

    The scales and zeros are fixed first. So the largest inputs can go first, and the groups are still runs of inputs.
    """
    (n, k), variances = weight.shape, moments.diagonal()
    damping = _DAMPING * float(variances.mean()) or 1.0
    fields, order = rounding.quantize(weight, form, variances + damping), variances.argsort(descending=True)
    damped = moments[order][:, order].double() + damping * torch.eye(k, dtype=torch.float64)
    # Row i says how the error of input i is best spread over the later ones.
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    spread = (spread / spread.diagonal()[:, None]).float()

    def by_group(tensor: torch.Tensor | None, default: float) -> torch.Tensor:
        values = torch.tensor([[default]]) if tensor is None else tensor
        return values.T.float().expand(form.groups(k), -1).contiguous()

    scales, zeros = by_group(fields["scales"], 1), by_group(fields["zeros"], 0)
    groups = (order // (form.group_size or k)).tolist()
    remaining, codes = weight.T[order].float().contiguous(), torch.empty(k, n, dtype=torch.uint8)
    for start in range(0, k, _BLOCK):
        stop = min(start + _BLOCK, k)
        for i in range(start, stop):  # a finished row of `remaining` holds its error
            grid = scales[groups[i]], zeros[groups[i]], form
            remaining[i].addmv_(remaining[start:i].T, spread[start:i, i], alpha=-1)
            codes[i] = rounding.codes_of(remaining[i], *grid)
            remaining[i] -= rounding.values_of(codes[i], *grid)
        remaining[stop:].addmm_(spread[start:stop, stop:].T, remaining[start:stop], alpha=-1)
    fields["codes"] = pack_bits(codes[order.argsort()].T.contiguous(), form.codes.bits)
    return fields
