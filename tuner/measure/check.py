"""The check that every kernel passes before it is timed or served."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.errors import Error
from tilewright.ops import codes
from tilewright.ops.reference.error_bounds import gap
from tilewright.ops.tensors.base import Case
from tilewright.runtime import dlpack
from tilewright.runtime.code import Layer

# The margin is the number of guard elements on each side of an operand. An odd one also moves the operand off its
# natural alignment. A GPU's margin is aligned, since its kernel would be given an aligned copy otherwise.
_MARGIN, _GPU_MARGIN = 257, 272
# Bytes of all ones are a NaN in every float dtype.
_POISON = 0xFF


class WrongResult(Error):
    """Raised when a kernel disagrees with the reference."""


class OperandGuard:
    """Surrounds a kernel's operands with NaNs, and fills its outputs with them.

    That exposes a kernel which reads too far, writes too far, or leaves an element unwritten.
    """

    def __init__(self, gpu: torch.device | None = None) -> None:
        self._device, self._margin = gpu or torch.device("cpu"), _GPU_MARGIN if gpu else _MARGIN
        self._inputs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._outputs: list[torch.Tensor] = []

    def input(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a guarded copy of an input."""
        self._inputs.append((tensor, copy := self._fenced(tensor)[1].copy_(tensor)))
        return copy

    def output(self, like: torch.Tensor) -> torch.Tensor:
        """Return a guarded output, filled with NaNs, with the shape, strides and dtype of `like`."""
        raw, tensor = self._fenced(like)
        self._outputs.append(raw)
        return tensor

    def verify(self) -> None:
        """Raise `WrongResult` if the kernel wrote outside an output or changed an input."""
        if not all((torch.cat([raw[: self._margin], raw[-self._margin :]]) == _POISON).all() for raw in self._outputs):
            raise WrongResult("the kernel wrote outside its output")
        if not all(_is_unchanged(original, copy.cpu()) for original, copy in self._inputs):
            raise WrongResult("the kernel changed an input")

    def _fenced(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a buffer of poisoned bytes, and a tensor within it that has the shape, strides and dtype of `like`."""
        size = (dlpack.reach(like) + 2 * self._margin) * like.itemsize
        raw = torch.full((size,), _POISON, dtype=torch.uint8, device=self._device)
        return raw.view(-1, like.itemsize), raw.view(like.dtype).as_strided(like.shape, like.stride(), self._margin)


def _is_unchanged(original: torch.Tensor, copy: torch.Tensor) -> bool:
    return torch.equal(original, copy) or torch.allclose(original, copy, rtol=0, atol=0, equal_nan=True)


def check(
    layer: Layer, cases: Sequence[Case], dtype: torch.dtype, gpu: torch.device | None = None, growth: int = 1
) -> float:
    """Run a kernel on each case and return its largest absolute error, or raise `WrongResult`.

    `growth` multiplies the tolerances.
    """
    worst = 0.0
    for case in cases:
        guard = OperandGuard(gpu)
        inputs = [guard.input(tensor if case.like else tensor.contiguous()) for tensor in case.variables.values()]
        outs = tuple(map(guard.output, case.like or [torch.empty(case.expected.shape, dtype=dtype, device="meta")]))
        layer(*inputs, out=outs if len(outs) > 1 else outs[0])
        guard.verify()
        for out, (expected, tolerance) in zip(outs, case.results, strict=True):
            if growth > 1 and out.is_floating_point():  # a larger error may also tip the last rounding
                tolerance = tolerance * growth + expected.abs().nan_to_num(0, 0) * torch.finfo(out.dtype).eps
            worst = max(worst, compared(codes.plain(out.cpu()), expected, tolerance))
    return worst


def compared(out: torch.Tensor, expected: torch.Tensor, tolerance: torch.Tensor) -> float:
    """Return the largest absolute error of an output, or raise `WrongResult` if any element is beyond its tolerance."""
    if out.is_complex():
        out = torch.view_as_real(out)
    elif out.dtype == torch.bool:
        out = out.view(torch.uint8)
    # Where the exact result is too large for the dtype, its infinity is the right answer.
    error = gap(out, expected).masked_fill_(out.isinf() & (out == expected.to(out.dtype)), 0)
    wrong = error > tolerance
    if not expected.is_floating_point():  # float64 does not tell all int64 apart
        wrong |= (out != expected) & (tolerance == 0)
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        raise WrongResult(
            f"{int(wrong.sum())} of {out.numel()} elements are wrong; at {index} of {tuple(out.shape)} it gave "
            f"{float(out[index]):.9g}, not {float(expected[index]):.9g} ± {float(tolerance[index]):.2g}"
        )
    return float(error.nan_to_num_(0, 0).max()) if error.numel() else 0
