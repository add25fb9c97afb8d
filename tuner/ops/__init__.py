"""The operators that can be tuned. Naming one loads neither torch nor TVM."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.search_space.operators.base import Dynamic
from tilewright.search_space.operators.linear import Linear

if TYPE_CHECKING:
    import torch

__all__ = ["linear"]


def linear(
    m: int | Dynamic,
    n: int,
    k: int,
    *,
    dtype: str | torch.dtype = "float32",
    bias: bool = False,
    epilogue: str | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    weight_layout: str = "nk",
    transpose_output: bool = False,
) -> Linear:
    """y = epilogue(alpha · x·Wᵀ + beta · bias), called as `kernel(x, weight[, bias][, residual])`.

    Args:
        m: Rows of x, all batch axes multiplied. `Dynamic(1, 16, 128)` leaves it to run time.
        n: Output features.
        k: Input features.
        dtype: float32, float16 or bfloat16, for every operand. Sums are float32.
        bias: Whether there is a bias of shape (n,).
        epilogue: relu, gelu, gelu_tanh, silu or residual, or several joined by "+" and applied left
            to right. residual adds one more input, of the output's shape.
        weight_layout: "nk" as in `torch.nn.Linear`, or "kn".
        transpose_output: Return (n, m) in place of (m, n).
    """
    return Linear(m, n, k, str(dtype), bias, epilogue, alpha, beta, weight_layout, transpose_output)
