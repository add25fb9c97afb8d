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
from typing import Any

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import TENSORS, Expr, cast, const, nodes, rewrite, substitute, wide
from tilewright.search_space.ir.program import Program

STORED = Path(__file__).with_name("library.json")
# A function is stored in this dtype, which holds its constants best, and takes on that of its arguments.
ANY_DTYPE = "float64"


class Library(ABC):
    """Subclasses say what a tensor is: TE's, or the IR's. The other methods only convert, move and call."""

    @abstractmethod
    def call(self, name: str, *arguments: Any) -> Any:
        """A function of schedules/te/dense.py."""

    @abstractmethod
    def attention(self, *arguments: Any, narrow: bool) -> Any: ...

    @abstractmethod
    def compute(self, shape: Sequence[Any], element: Callable[..., Any]) -> Any: ...

    @abstractmethod
    def convert(self, value: Any, dtype: str) -> Any:
        """An element or a number, in `dtype`."""

    def shape(self, x: Any) -> Sequence[Any]:
        """With each fixed extent as a Python number."""
        return list(x.shape)

    def cast(self, x: Any, dtype: str) -> Any:
        return x if x.dtype == dtype else self.compute(x.shape, lambda *i: self.convert(x[i], dtype))

    def widened(self, x: Any) -> Any:
        """In the dtype that its products are summed in."""
        return self.cast(x, "int32" if x.dtype in ("int8", "uint8") else wide(str(x.dtype)))

    def transposed(self, x: Any) -> Any:
        """With its last two axes swapped."""
        return self.compute((*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda *i: x[(*i[:-2], i[-1], i[-2])])

    def scaled(self, x: Any, factor: float) -> Any:
        if factor == 1:
            return x
        return self.call("multiply", x, self.compute(x.shape, lambda *_: self.convert(factor, x.dtype)))

    def along(self, like: Any, vector: Any, axis: int) -> Any:
        """The vector, spread over the shape of `like`."""
        return self.compute(like.shape, lambda *i: vector[i[axis]])

    def affine(self, x: Any, factors: Any, terms: Any, axis: int) -> Any:
        """In float32. Both vectors run along `axis`."""
        scaled = self.call("multiply", self.cast(x, "float32"), self.along(x, factors, axis))
        return self.biased(scaled, terms, axis)

    def biased(self, x: Any, bias: Any, axis: int, factor: float = 1) -> Any:
        """The vector runs along `axis`. As in torch.addmm, a factor of 0 ignores even a NaN."""
        if bias is None or factor == 0:
            return x
        bias = self.scaled(self.cast(bias, x.dtype), factor)
        return self.call("add", x, self.along(x, bias, axis))

    def finished(self, x: Any, steps: Sequence[str], residual: Any, dtype: str) -> Any:
        """After the steps of an epilogue, and rounded once."""
        for step in steps:
            x = self.call("add", x, self.cast(residual, x.dtype)) if step == "residual" else self.call(step, x)
        return self.cast(x, dtype)

    def matmul(self, a: Any, b: Any) -> Any:
        return self.call("matmul", self.widened(a), self.widened(b))

    def conv2d(self, x: Any, weight: Any, groups: int, *window: Sequence[int]) -> Any:
        """`window` is the stride, the padding and the dilation."""
        sizes = groups, weight.shape[0] // groups, *(size for pair in window for size in pair)
        return self.call("conv2d", self.widened(x), self.widened(weight), *sizes)

    def scaled_dot_product(self, q: Any, k: Any, v: Any, mask: Any, causal: int, scale: float | None) -> Any:
        """As torch's `scaled_dot_product_attention`, on four axes. The result is float32."""

        def bias(*i: Any) -> Any:
            own = zip(i[len(i) - len(added.shape) :], self.shape(added), strict=True)
            return added[tuple(0 if isinstance(extent, int) and extent == 1 else index for index, extent in own)]

        if mask is not None:
            added = self.call("mask_bias", mask) if mask.dtype == "bool" else self.cast(mask, "float32")
            mask = self.compute((*q.shape[:3], k.shape[2]), bias)
        factor = int(q.shape[3]) ** -0.5 if scale is None else scale
        operands = (self.cast(operand, "float32") for operand in (q, k, v))
        return self.attention(*operands, mask, causal, factor, narrow=q.dtype == "bfloat16")


class IrLibrary(Library):
    def call(self, name: str, *arguments: Any) -> Expr:
        """The stored function's first axis stands for all of the first argument's leading ones."""
        stored, first = _stored(name), arguments[0]
        rank = len(first.shape) - len(stored.inputs[0].shape) + 1
        made, sizes = dict[Expr, Expr](), dict[str, Any]()
        for operand, argument in zip(stored.inputs, arguments, strict=True):
            made[operand.tensor], shape = argument, argument.shape if isinstance(argument, Expr) else [argument]
            sizes |= {str(own): size for own, size in zip(reversed(operand.shape), reversed(shape), strict=False)}
        batch = stored.inputs[0].shape[0]

        def element(stage: Expr, i: Sequence[Any], r: Sequence[Any] = ()) -> Expr:
            def loaded(load: Expr) -> Expr:
                return made[load.tensor][
                    (*i[:rank], *load.indices[1:]) if load.tensor.shape[0] == batch else load.indices
                ]

            names = {**tensors.axes("i", (0, *i[rank:])), **tensors.axes("r", r)}
            return _in_dtype(substitute(stage.body, sizes | names), first.dtype, loaded)

        for stage in (node for node in stored.nodes if node.op in TENSORS[1:]):
            shape = (*first.shape[:rank], *substitute(stage.shape[1:], sizes))
            if stage.op == "reduce":
                over = substitute(stage.over, sizes)
                made[stage] = tensors.reduce(stage.kind, shape, over, functools.partial(element, stage))
            else:
                made[stage] = tensors.compute(shape, lambda *i, stage=stage: element(stage, i))
        return made[stored.results[0]]

    def activate(self, name: str, x: Expr) -> Expr:
        """An activation of one value."""
        return _in_dtype(_stored(name).results[0].body, x.dtype, lambda _: x)

    def attention(self, *arguments: Any, narrow: bool) -> Expr:
        """It stays one node, since its kernel follows another algorithm than its stages: an online softmax."""
        return tensors.attention(*arguments, narrow=narrow)

    def compute(self, shape: Sequence[Any], element: Callable[..., Any]) -> Expr:
        return tensors.compute(shape, element)

    def convert(self, value: Any, dtype: str) -> Expr:
        return cast(value, dtype)


IR = IrLibrary()


@functools.cache
def _stored(name: str) -> Program:
    return Program.from_data(json.loads(STORED.read_bytes())[name])


def _in_dtype(body: Expr, dtype: str, loaded: Callable[[Expr], Expr]) -> Expr:
    def rule(node: Expr) -> Expr:
        if node.op == "const" and node.dtype == ANY_DTYPE:
            return const(float(node.number), dtype)
        return Expr(node.op, dtype, *node.args) if node.dtype == ANY_DTYPE else node

    result: Expr = rewrite(body, rule, {node: loaded(node) for node in nodes(body) if node.op == "load"})
    return result
