"""The constructors in this package describe the operators that can be tuned.

An operator states what to compute: shapes, dtypes and options. `tilewright.tune` searches for a fast kernel for it.
Describing an operator loads neither torch nor TVM, unless it is made from their objects.
"""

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

    from tilewright.ops.sparse.matrix import SparseInput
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
    """Describe the linear layer y = epilogue(alpha · x·Wᵀ + beta · bias).

    The kernel is called as `kernel(x, weight[, bias][, residual])`.

    Args:
        m: The number of rows of x, which is the product of its batch axes. With `Dynamic(1, 16, 128)`, the kernel is
            tuned at those sizes and runs at any.
        n: The number of output features.
        k: The number of input features.
        dtype: The dtype of every operand: float32, float16 or bfloat16. Sums are kept in float32.
        bias: If true, the kernel takes a bias of shape (n,).
        epilogue: The steps that follow the product: relu, gelu, gelu_tanh, silu, relu6, hardswish or residual. Several
            are joined by "+" and applied left to right. residual adds an input of the output's shape.
        alpha: The factor of the product.
        beta: The factor of the bias.
        weight_layout: The order of the weight's axes: "nk" as in `torch.nn.Linear`, or "kn".
        transpose_output: If true, the result has shape (n, m) and not (m, n).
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
    """Describe the linear layer y = epilogue(x·Wᵀ + bias), where W is a `QuantizedWeight`.

    The kernel is called as `kernel(x, weight[, bias][, residual])`. `m`, `n`, `k`, `bias` and `epilogue` mean the same
    as in `linear`.

    Args:
        weight: The weight's `format`, or the name of a low-bit dtype such as "uint4". A name stands for the format that
            `QuantizedWeight.from_float` makes from it and `group_size`.
        group_size: The number of consecutive inputs that share a scale, if `weight` is a name.
        activations: The arithmetic. "float32" computes with the dequantised weight. "int8" rounds x to 8 bits inside
            the call, which is faster and less exact. The default is float32, or int8 if x holds integers.
        dtype: The dtype of x: float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int8, or int4 (two to a byte).
        out_dtype: The dtype of the result, the bias and the residual: float32, float16, bfloat16 or int32. The default
            is x's dtype if that is one of these, an exact int32 for integers with no scales, and otherwise float32.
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
    """Describe epilogue(a @ b), where a has shape (batch, m, k) and b has shape (batch, k, n).

    The kernel is called as `kernel(a, b[, residual])`.

    Args:
        dtype: The dtype of a and b. The result has it too, except that int8 operands give int32.
        transpose_a: If true, a has shape (batch, k, m).
        transpose_b: If true, b has shape (batch, n, k).
        epilogue: The steps that follow the product, as in `linear`.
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
    """Describe the convolution epilogue(`F.conv2d(x, weight, bias, ...)`).

    The kernel is called as `kernel(x, weight[, bias][, residual])`. x has shape (batch, channels, height, width).
    `stride`, `padding`, `dilation` and `groups` mean the same as in torch, and `bias` and `epilogue` as in `linear`.

    Args:
        filters: The number of output channels.
        kernel: The height and width of a filter, or one number for both.
        layout: The order of x, the residual and the result in memory: "nchw", or "nhwc" for channels-last. Their shapes
            are torch's either way.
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
    """Describe `F.scaled_dot_product_attention` on tensors of shape (batch, heads, length, depth).

    The kernel is called as `kernel(q, k, v[, mask])`.

    Args:
        queries: The length of q.
        keys: The length of k and v.
        depth: The size of one head.
        kv_heads: The number of heads of k and v, if several query heads share one.
        causal: If true, query i sees keys 0 to i, as in torch. A decoding step is not causal: it sees all its keys.
        mask: The kind of mask that the kernel takes. "bool" and "float" have shape (batch, 1, queries, keys), and
            "padding" is a bool mask of shape (batch, 1, 1, keys).
        scale: The factor of the scores. The default is 1/√depth.
    """
    from tilewright.search_space.operators.named import Attention

    return Attention(
        batch, heads, heads if kv_heads is None else kv_heads, queries, keys, depth, str(dtype), causal, mask, scale
    )


def spmm(
    a: SparseInput,
    n: int | Dynamic,
    *,
    side: str = "left",
    transpose: bool = False,
    bias: bool = False,
    epilogue: str | None = None,
) -> Spmm:
    """Describe epilogue(a @ x + bias), the product of a sparse matrix and a dense one.

    The kernel is called as `kernel(a, x[, bias][, residual])`.

    Args:
        a: A sparse tensor of torch or SciPy. The kernel is tuned on it, and is right for any tensor of the same shape
            and dtype.
        n: The number of columns of x, or of its rows if `side` is "right".
        side: "left" computes a @ x, and "right" computes x @ a.
        transpose: If true, the product uses a's transpose. A pruned linear layer is `side="right", transpose=True`.
        bias: If true, the kernel takes a bias, which runs along the result's last axis.
        epilogue: The steps that follow the product, as in `linear`.
    """
    from tilewright.ops.sparse import constructors

    return constructors.operator(Spmm, a, n=n, side=side, transpose=transpose, bias=bias, epilogue=epilogue)


def spmv(a: SparseInput, *, transpose: bool = False) -> Spmv:
    """Describe a @ x, the product of a sparse matrix (or its transpose) and a dense vector.

    The kernel is called as `kernel(a, x)`.
    """
    from tilewright.ops.sparse import constructors

    return constructors.operator(Spmv, a, transpose=transpose)


def sddmm(s: SparseInput, k: int) -> Sddmm:
    """Describe s * (a @ b), a dense product that is computed only where the sparse `s` stores an element.

    The kernel is called as `kernel(s, a, b)`, and returns a sparse tensor. a has `k` columns. A call copies b, unless b
    is the transpose of a contiguous matrix.
    """
    from tilewright.ops.sparse import constructors

    return constructors.operator(Sddmm, s, k=k)


def spgemm(a: SparseInput, b: SparseInput) -> Spgemm:
    """Describe a @ b for two sparse tensors. `kernel(a, b)` returns a sparse tensor."""
    from tilewright.ops.sparse import constructors

    return constructors.with_other(Spgemm, a, b)


def sparse_add(a: SparseInput, b: SparseInput | torch.Tensor) -> SparseAdd:
    """Describe a + b for a sparse `a`.

    `kernel(a, b)` returns a sparse tensor if b is sparse. A dense b is broadcast.
    """
    from tilewright.ops.sparse import constructors

    return constructors.with_other(SparseAdd, a, b)


def sparse_multiply(a: SparseInput, b: SparseInput | torch.Tensor) -> SparseMultiply:
    """Describe a * b for a sparse `a`. `kernel(a, b)` returns a sparse tensor. A dense b is broadcast."""
    from tilewright.ops.sparse import constructors

    return constructors.with_other(SparseMultiply, a, b)


def sparse_sum(a: SparseInput, dim: int | Sequence[int] | None = None, *, keepdim: bool = False) -> SparseSum:
    """Describe `a.sum(dim, keepdim)` for a sparse `a`. `kernel(a)` returns a sparse tensor if any axis remains."""
    from tilewright.ops.sparse import constructors

    return constructors.summed(a, dim, keepdim)


def from_function(
    function: Callable[..., object],
    example_inputs: Sequence[object],
    *,
    dynamic: Mapping[int, Mapping[int, Dynamic]] | None = None,
    constants: Sequence[int] = (),
) -> Traced:
    """Trace a torch function into one fused operator. `kernel(*inputs)` returns what the function returns.

    Args:
        function: A function of tensors and numbers, which must not change its inputs.
        example_inputs: The arguments to trace with. The operator is specific to the shapes, dtypes and strides of the
            tensors, and to the types of the numbers, but not to any values.
        dynamic: The sizes that are known only at run time, by input and axis, as in `{0: {1: Dynamic(16, 128)}}`. Axes
            that are given the same `Dynamic` object always have the same size.
        constants: The positions of the inputs that `bind` fixes, so that a product's weight is packed only once.
    """
    from tilewright.ops.aten import functions

    return functions.from_function(function, example_inputs, dynamic, constants)


def from_te(
    tensors: Sequence[object],
    *,
    dynamic: Mapping[Any, Dynamic] | None = None,
    constants: Sequence[int] = (),
    knobs: Mapping[str, Sequence[int | str]] | None = None,
    schedule: Callable[..., object] | None = None,
) -> Traced:
    """Make an operator from TVM tensor expressions.

    The placeholders among `tensors` are the inputs, and the others are the outputs. The options mean the same as in
    `from_tir`.
    """
    op: Traced = pkgutil.resolve_name("tilewright.ops.from_tvm:from_te")(tensors, dynamic, constants, knobs, schedule)
    return op


def from_tir(
    function: object,
    *,
    dynamic: Mapping[Any, Dynamic] | None = None,
    constants: Sequence[int] = (),
    knobs: Mapping[str, Sequence[int | str]] | None = None,
    schedule: Callable[..., object] | None = None,
) -> Traced:
    """Make an operator from a TVM PrimFunc. The buffers that it writes are the outputs, and the others the inputs.

    Args:
        dynamic: The sizes at which to tune each symbolic extent, by its variable or its name.
        constants: The positions, among the inputs, of those that `bind` fixes, so that they are packed only once.
        knobs: The values that each knob of `schedule` may take, by the knob's name.
        schedule: Your own schedule, to be tuned in place of Tilewright's. `schedule(sch, **knobs)` transforms an
            `s_tir.Schedule`.
    """
    op: Traced = pkgutil.resolve_name("tilewright.ops.from_tvm:from_tir")(function, dynamic, constants, knobs, schedule)
    return op
