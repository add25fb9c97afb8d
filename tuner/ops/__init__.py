"""The operators that can be tuned. Naming one loads neither torch nor TVM, unless it is made from their objects."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.ops.bitblas_config import from_bitblas
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.operators.sparse import Sddmm, SparseAdd, SparseMultiply, SparseSum, Spgemm, Spmm, Spmv
from tilewright.search_space.specs import Dynamic
from tilewright.search_space.weight_formats import WeightFormat

if TYPE_CHECKING:
    import torch

    from tilewright.search_space.operators.named import Attention, BatchMatmul, Conv2d
    from tilewright.search_space.operators.programs import Traced

__all__ = [
    "attention",
    "batch_matmul",
    "conv2d",
    "from_bitblas",
    "from_function",
    "from_te",
    "from_tir",
    "linear",
    "quantized_linear",
    "sddmm",
    "sparse_add",
    "sparse_multiply",
    "sparse_sum",
    "spgemm",
    "spmm",
    "spmv",
]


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
        epilogue: relu, gelu, gelu_tanh, silu, relu6, hardswish or residual, or several joined by "+" and
            applied left to right. residual adds one more input, of the output's shape.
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


def batch_matmul(
    batch: int | Dynamic,
    m: int | Dynamic,
    n: int | Dynamic,
    k: int | Dynamic,
    *,
    dtype: str | torch.dtype = "float32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    epilogue: str | None = None,
) -> BatchMatmul:
    """epilogue(a·b), called as `kernel(a, b[, residual])`, for a of shape (batch, m, k) and b of (batch, k, n).

    A transposed operand has its last two axes swapped. int8 operands give int32.
    """
    from tilewright.search_space.operators.named import BatchMatmul

    return BatchMatmul(batch, m, n, k, str(dtype), transpose_a, transpose_b, epilogue)


def conv2d(
    batch: int | Dynamic,
    channels: int,
    height: int | Dynamic,
    width: int | Dynamic,
    filters: int,
    kernel: int | tuple[int, int],
    *,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
    layout: str = "nchw",
    dtype: str | torch.dtype = "float32",
    bias: bool = False,
    epilogue: str | None = None,
) -> Conv2d:
    """epilogue(`F.conv2d`), called as `kernel(x, weight[, bias][, residual])`.

    Tensors have torch's shapes. With `layout="nhwc"`, x, the residual and the result are channels-last in memory.
    """
    from tilewright.search_space.operators.named import Conv2d

    shape = (batch, channels, height, width, filters)
    return Conv2d(*shape, kernel, stride, padding, dilation, groups, layout, str(dtype), bias, epilogue)


def attention(
    batch: int | Dynamic,
    heads: int,
    queries: int | Dynamic,
    keys: int | Dynamic,
    depth: int,
    *,
    kv_heads: int | None = None,
    causal: bool = False,
    mask: str | None = None,
    scale: float | None = None,
    dtype: str | torch.dtype = "float32",
) -> Attention:
    """`F.scaled_dot_product_attention`, called as `kernel(q, k, v[, mask])` on (batch, heads, length, depth).

    Args:
        kv_heads: The heads of k and v, if several query heads share one.
        causal: As in torch, query i sees keys 0 to i. A decoding step is not causal: it sees all its keys.
        mask: "bool" or "float", of shape (batch, 1, queries, keys), or "padding": bool (batch, 1, 1, keys).
    """
    from tilewright.search_space.operators.named import Attention

    return Attention(
        batch, heads, heads if kv_heads is None else kv_heads, queries, keys, depth, str(dtype), causal, mask, scale
    )


def spmm(
    a: Any,
    n: int | Dynamic,
    *,
    side: str = "left",
    transpose: bool = False,
    bias: bool = False,
    epilogue: str | None = None,
) -> Spmm:
    """epilogue(a @ x + bias) for a sparse `a`, called as `kernel(a, x[, bias][, residual])`.

    Args:
        a: A sparse tensor of torch or SciPy. The kernel is tuned on it, and is right for any of its shape and dtype.
        n: Columns of x; on the right side its rows.
        side: "right" computes x @ a.
        transpose: Use a's transpose. A pruned linear layer is `side="right", transpose=True`.
        bias, epilogue: As for `linear`. The bias runs along the result's last axis.
    """
    from tilewright.ops.sparse import constructors

    return constructors.operator(Spmm, a, n=n, side=side, transpose=transpose, bias=bias, epilogue=epilogue)


def spmv(a: Any, *, transpose: bool = False) -> Spmv:
    """a @ x for a sparse `a` and a vector, called as `kernel(a, x)`."""
    from tilewright.ops.sparse import constructors

    return constructors.operator(Spmv, a, transpose=transpose)


def sddmm(s: Any, k: int) -> Sddmm:
    """The sparse s * (a @ b), called as `kernel(s, a, b)`. a has k columns. b is copied unless it is a transpose."""
    from tilewright.ops.sparse import constructors

    return constructors.operator(Sddmm, s, k=k)


def spgemm(a: Any, b: Any) -> Spgemm:
    """The sparse a @ b of two sparse tensors, called as `kernel(a, b)`."""
    from tilewright.ops.sparse import constructors

    return constructors.with_other(Spgemm, a, b)


def sparse_add(a: Any, b: Any) -> SparseAdd:
    """a + b for a sparse `a`, called as `kernel(a, b)`. It is sparse if b is. A dense b is broadcast."""
    from tilewright.ops.sparse import constructors

    return constructors.with_other(SparseAdd, a, b)


def sparse_multiply(a: Any, b: Any) -> SparseMultiply:
    """The sparse a * b for a sparse `a`, called as `kernel(a, b)`. A dense b is broadcast."""
    from tilewright.ops.sparse import constructors

    return constructors.with_other(SparseMultiply, a, b)


def sparse_sum(a: Any, dim: int | Sequence[int] | None = None, *, keepdim: bool = False) -> SparseSum:
    """a.sum(dim) for a sparse `a`, called as `kernel(a)`. It is sparse if an axis is left."""
    from tilewright.ops.sparse import constructors

    return constructors.summed(a, dim, keepdim)


def from_function(
    function: Callable[..., Any],
    example_inputs: Sequence[Any],
    *,
    dynamic: Mapping[int, Mapping[int, Dynamic]] | None = None,
    constants: Sequence[int] = (),
) -> Traced:
    """A torch function, fused. `kernel(*inputs)` returns what it returns.

    Args:
        example_inputs: Tensors, whose shapes, dtypes and strides count, and numbers, whose types do.
        dynamic: Run-time sizes by input and axis, as in `{0: {1: Dynamic(16, 128)}}`. Axes that are given
            one Dynamic object have one size.
        constants: The places of inputs that `bind` fixes, so that a product's weight is packed once.
    """
    from tilewright.ops.aten import functions

    return functions.from_function(function, example_inputs, dynamic, constants)


def from_te(
    tensors: Sequence[Any],
    *,
    dynamic: Mapping[Any, Dynamic] | None = None,
    constants: Sequence[int] = (),
    knobs: Mapping[str, Sequence[int | str]] | None = None,
    schedule: Callable[..., Any] | None = None,
) -> Traced:
    """TE tensors: the placeholders among them are the inputs, and the others the outputs. See `from_tir`."""
    op: Traced = pkgutil.resolve_name("tilewright.ops.described:from_te")(tensors, dynamic, constants, knobs, schedule)
    return op


def from_tir(
    function: Any,
    *,
    dynamic: Mapping[Any, Dynamic] | None = None,
    constants: Sequence[int] = (),
    knobs: Mapping[str, Sequence[int | str]] | None = None,
    schedule: Callable[..., Any] | None = None,
) -> Traced:
    """A PrimFunc: the buffers that it writes are the outputs, and the others the inputs.

    Args:
        dynamic: The sizes to tune each symbolic extent at, by variable or by name.
        constants: The places among the inputs of those that `bind` takes, so that they are packed once.
        knobs, schedule: A space of your own. `schedule(sch, **knobs)` transforms an `s_tir.Schedule`.
    """
    op: Traced = pkgutil.resolve_name("tilewright.ops.described:from_tir")(
        function, dynamic, constants, knobs, schedule
    )
    return op
