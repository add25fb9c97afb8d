"""The operators that can be tuned. Naming one loads neither torch nor TVM."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.ops.bitblas_config import from_bitblas
from tilewright.search_space.operators.base import Dynamic
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.operators.weight_formats import WeightFormat

if TYPE_CHECKING:
    import torch

__all__ = ["from_bitblas", "linear", "quantized_linear"]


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


def quantized_linear(
    m: int | Dynamic,
    n: int,
    k: int,
    weight: WeightFormat | str,
    *,
    group_size: int | None = None,
    activations: str | None = None,
    dtype: str | torch.dtype = "float32",
    out_dtype: str | torch.dtype | None = None,
    bias: bool = False,
    epilogue: str | None = None,
) -> QuantizedLinear:
    """y = epilogue(x·Wᵀ + bias) for a `QuantizedWeight`, called as `kernel(x, weight[, bias][, residual])`.

    Args:
        weight: The weight's `format`. A dtype's name and `group_size` give the one that `from_float` does.
        activations: "float32" computes with the dequantised weight. "int8" rounds x to 8 bits inside the
            call, which is faster and less exact. Default: float32, but int8 if x is integers already.
        dtype: Of x: float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int8, or int4 (two to a byte).
        out_dtype: Of the result, the bias and the residual: float32, float16, bfloat16 or int32. Default:
            that of x if it is one of these; an exact int32 for integers with no scales; else float32.

    The other arguments are those of `linear`.
    """
    form = WeightFormat.of(weight, group_size)
    return QuantizedLinear(m, n, k, form, activations or "", str(dtype), str(out_dtype or ""), bias, epilogue)
