"""The check that every kernel passes before it is timed or served."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.errors import Error
from tilewright.ops.family import Case
from tilewright.runtime.kernel import Layer

# An odd margin also moves every operand off its natural alignment.
_MARGIN = 257
# Bytes of all ones are a NaN in every float dtype.
_POISON = 0xFF


class WrongResult(Error):
    """A kernel that disagrees with the reference."""


def check(layer: Layer, cases: Sequence[Case], dtype: torch.dtype) -> float:
    """The largest absolute error. Operands lie between NaNs and the output starts as NaNs, so
    reading too far, writing too far and not writing at all each show."""
    worst = 0.0
    for case in cases:
        inputs = {name: _fenced(t.shape, t.dtype)[1].copy_(t) for name, t in case.variables.items()}
        buffer, out = _fenced(case.expected.shape, dtype)
        layer(**inputs, out=out)
        if not (torch.cat([buffer[:_MARGIN], buffer[-_MARGIN:]]).view(torch.uint8) == _POISON).all():
            raise WrongResult("the kernel wrote outside its output")
        if not all(torch.equal(inputs[name], tensor) for name, tensor in case.variables.items()):
            raise WrongResult("the kernel changed an input")
        # Where the exact result is too large for the dtype, its infinity is the right answer.
        error = (out - case.expected).abs_().masked_fill_(out.isinf() & (out == case.expected.to(dtype)), 0)
        wrong = ~(error <= case.tolerance)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise WrongResult(
                f"{int(wrong.sum())} of {out.numel()} elements are wrong; at {at} of {tuple(out.shape)} it gave "
                f"{float(out[at]):.9g}, not {float(case.expected[at]):.9g} ± {float(case.tolerance[at]):.2g}"
            )
        worst = max(worst, float(error.max()) if error.numel() else 0)
    return worst


def _fenced(shape: torch.Size, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    buffer = torch.full(((shape.numel() + 2 * _MARGIN) * dtype.itemsize,), _POISON, dtype=torch.uint8).view(dtype)
    return buffer, buffer[_MARGIN:-_MARGIN].view(shape)
