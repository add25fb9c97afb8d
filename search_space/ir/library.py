"""The functions that built-in operators and ATen lowerings are composed from.

Their arithmetic is written in TE, in schedules/te/dense.py. library.json holds that code as it reads into the IR, so
that serving needs no TVM, and a test holds the two equal.
"""

from __future__ import annotations

import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import (
    TENSORS,
    Expr,
    Size,
    cast,
    compute_dtype,
    const,
    fixed,
    nodes,
    rewrite,
    substitute,
)
from tilewright.search_space.ir.program import Program

STORED = Path(__file__).with_name("library.json")
# A function is stored in this dtype, which holds its constants best, and takes on that of its arguments.
ANY_DTYPE = "float64"


class TensorLike(Protocol):
    """A tensor as the library uses it: either a `te.Tensor` or a tensor of the IR."""

    @property
    def shape(self) -> Sequence[Size]: ...

    @property
    def dtype(self) -> str: ...

    def __getitem__(self, indices: Size | Sequence[Size], /) -> object: ...


Tensor = TypeVar("Tensor", bound=TensorLike)


class Library(ABC, Generic[Tensor]):
    """The building blocks of operators' definitions, over either TE's tensors or the IR's.

    A subclass supplies the four abstract methods for its kind of tensor. The others are written in terms of those.
    """

    @abstractmethod
    def call(self, name: str, *arguments: Tensor | Size) -> Tensor:
        """Call the function of this name in schedules/te/dense.py."""

    @abstractmethod
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: int, scale: float, *, narrow: bool
    ) -> Tensor:
        """Return attention over float32 tensors. The arguments are those of `tensors.attention`."""

    @abstractmethod
    def compute(self, shape: Sequence[Size], element: Callable[..., Any]) -> Tensor:
        """Return the tensor whose element at some indices is `element(*indices)`."""

    @abstractmethod
    def convert(self, value: Any, dtype: str) -> object:
        """Convert a tensor's element or a number to `dtype`."""

    def shape(self, x: Tensor) -> Sequence[Size]:
        """Return the shape of `x`, with each fixed extent as a Python int."""
        return list(x.shape)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == dtype else self.compute(x.shape, lambda *i: self.convert(x[i], dtype))

    def widened(self, x: Tensor) -> Tensor:
        """Convert `x` to the dtype in which its products are summed."""
        return self.cast(x, "int32" if x.dtype in ("int8", "uint8") else compute_dtype(str(x.dtype)))

    def transposed(self, x: Tensor) -> Tensor:
        """Swap the last two axes of `x`."""
        return self.compute((*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda *i: x[(*i[:-2], i[-1], i[-2])])

    def scaled(self, x: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return x
        return self.call("multiply", x, self.compute(x.shape, lambda *_: self.convert(factor, x.dtype)))

    def along(self, like: Tensor, vector: Tensor, axis: int) -> Tensor:
        """Broadcast a vector that runs along `axis` to the shape of `like`."""
        return self.compute(like.shape, lambda *i: vector[i[axis]])

    def affine(self, x: Tensor, factors: Tensor, terms: Tensor | None, axis: int) -> Tensor:
        """Return x · factors + terms in float32. Both vectors run along `axis`."""
        scaled = self.call("multiply", self.cast(x, "float32"), self.along(x, factors, axis))
        return self.biased(scaled, terms, axis)

    def biased(self, x: Tensor, bias: Tensor | None, axis: int, factor: float = 1) -> Tensor:
        """Add factor · bias along `axis`. As in torch.addmm, a factor of 0 ignores even a NaN."""
        if bias is None or factor == 0:
            return x
        bias = self.scaled(self.cast(bias, x.dtype), factor)
        return self.call("add", x, self.along(x, bias, axis))

    def finished(self, x: Tensor, steps: Sequence[str], residual: Tensor | None, dtype: str) -> Tensor:
        """Apply the steps of an epilogue to `x`, and round the result once to `dtype`."""
        for step in steps:
            if step == "residual":
                assert residual is not None
                x = self.call("add", x, self.cast(residual, x.dtype))
            else:
                x = self.call(step, x)
        return self.cast(x, dtype)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return self.call("matmul", self.widened(a), self.widened(b))

    def conv2d(self, x: Tensor, weight: Tensor, groups: int, *window: Sequence[int]) -> Tensor:
        """Convolve `x` with `weight`. `window` is the stride, the padding and the dilation."""
        sizes = groups, weight.shape[0] // groups, *(size for pair in window for size in pair)
        return self.call("conv2d", self.widened(x), self.widened(weight), *sizes)

    def scaled_dot_product(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: int, scale: float | None
    ) -> Tensor:
        """Compute torch's `scaled_dot_product_attention` on tensors of four axes. The result is float32."""

        def bias(*i: Size) -> object:
            mask_axes = zip(i[len(i) - len(added.shape) :], self.shape(added), strict=True)
            return added[tuple(0 if isinstance(extent, int) and extent == 1 else index for index, extent in mask_axes)]

        if mask is not None:
            added = self.call("mask_bias", mask) if mask.dtype == "bool" else self.cast(mask, "float32")
            mask = self.compute((*q.shape[:3], k.shape[2]), bias)
        factor = fixed(self.shape(q)[3]) ** -0.5 if scale is None else scale
        q32, k32, v32 = (self.cast(operand, "float32") for operand in (q, k, v))
        return self.attention(q32, k32, v32, mask, causal, factor, narrow=q.dtype == "bfloat16")


class IrLibrary(Library[Expr]):
    """The library over the IR's tensors. It instantiates the functions that library.json stores."""

    def call(self, name: str, *arguments: Expr | Size) -> Expr:
        """Instantiate a stored function. Its first axis stands for all leading axes of the first argument."""
        stored, first = _stored(name), arguments[0]
        assert isinstance(first, Expr)
        rank = len(first.shape) - len(stored.inputs[0].shape) + 1
        instances: dict[Expr, Expr] = {}  # for each tensor of the stored function, the one that stands for it here
        sizes: dict[str, Size] = {}
        for operand, argument in zip(stored.inputs, arguments, strict=True):
            if isinstance(argument, Expr):
                instances[operand.tensor], shape = argument, argument.shape
            else:  # a size is stored as the extent of a tensor that nothing reads
                shape = (argument,)
            for stored_extent, extent in zip(reversed(operand.shape), reversed(shape), strict=False):
                sizes[str(stored_extent)] = extent
        batch = stored.inputs[0].shape[0]

        def element(stage: Expr, i: Sequence[Size], r: Sequence[Size] = ()) -> Expr:
            def loaded(load: Expr) -> Expr:
                return instances[load.tensor][
                    (*i[:rank], *load.indices[1:]) if load.tensor.shape[0] == batch else load.indices
                ]

            names = {**tensors.axes("i", (0, *i[rank:])), **tensors.axes("r", r)}
            return _in_dtype(substitute(stage.body, sizes | names), first.dtype, loaded)

        for stage in (node for node in stored.nodes if node.op in TENSORS[1:]):
            shape = (*first.shape[:rank], *substitute(stage.shape[1:], sizes))
            if stage.op == "reduce":
                over = substitute(stage.over, sizes)
                instances[stage] = tensors.reduce(stage.kind, shape, over, functools.partial(element, stage))
            else:
                instances[stage] = tensors.compute(shape, lambda *i, stage=stage: element(stage, i))
        return instances[stored.results[0]]

    def activate(self, name: str, x: Expr) -> Expr:
        """Apply the activation of this name to one value."""
        return _in_dtype(_stored(name).results[0].body, x.dtype, lambda _: x)

    def attention(
        self, q: Expr, k: Expr, v: Expr, bias: Expr | None, causal: int, scale: float, *, narrow: bool
    ) -> Expr:
        """Return attention as one node, since its kernel uses an online softmax and not the definition's stages."""
        return tensors.attention(q, k, v, bias, causal, scale, narrow=narrow)

    def compute(self, shape: Sequence[Size], element: Callable[..., Expr]) -> Expr:
        return tensors.compute(shape, element)

    def convert(self, value: Expr | float, dtype: str) -> Expr:
        return cast(value, dtype)


IR = IrLibrary()


@functools.cache
def _stored(name: str) -> Program:
    return Program.from_data(json.loads(STORED.read_bytes())[name])


def _in_dtype(body: Expr, dtype: str, loaded: Callable[[Expr], Expr]) -> Expr:
    """Return a stored body with `dtype` in place of `ANY_DTYPE`, and each load replaced by `loaded(load)`."""

    def rule(node: Expr) -> Expr:
        if node.op == "const" and node.dtype == ANY_DTYPE:
            return const(float(node.number), dtype)
        return Expr(node.op, dtype, *node.args) if node.dtype == ANY_DTYPE else node

    return rewrite(body, rule, {node: loaded(node) for node in nodes(body) if node.op == "load"})
