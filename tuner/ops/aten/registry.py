"""This module has the registry of lowerings, and the functions that they are written with.

A lowering describes a tensor by its elements, as TE does. These functions extend those of the IR to complex numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeGuard, TypeVar, overload

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir import expressions, tensors
from tilewright.search_space.ir.expressions import TENSORS, Expr, Index, Size
from tilewright.search_space.ir.program import COMPLEX
from tilewright.search_space.ir.simplify import evaluate

Function = TypeVar("Function", bound=Callable[..., Any])
# The lowering of each overload of an operator, or of each packet of overloads.
LOWERINGS: dict[object, Callable[..., Any]] = {}


@dataclass(frozen=True)
class OutputSpec:
    """The description of an operator's result that its lowering receives. With several results, it is the first.

    Attributes:
        shape: The result's shape.
        dtype: The result's dtype.
        examples: The operator's arguments, as fake tensors.
        tuned: The largest value at which each run-time size is tuned.
    """

    shape: tuple[Size, ...]
    dtype: str
    examples: Sequence[Any] = ()
    tuned: Mapping[str, int] = field(default_factory=dict)

    def expected(self, size: Size) -> int:
        """Return a size's likely value, by which to choose among lowerings that are all correct."""
        return evaluate(size, self.tuned)


def lowering(*operators: object) -> Callable[[Function], Function]:
    """Register the decorated `function(out, *args, **kwargs)` as the lowering of some torch operators.

    An operator is an object such as `torch.ops.aten.relu`, or the name of an ATen operator. The function receives the
    result's `OutputSpec`, and then the operator's arguments, in which tensors are the IR's. It returns such a tensor,
    or a tuple of them.
    """

    def register(function: Function) -> Function:
        for operator in operators:
            target = getattr(torch.ops.aten, operator, None) if isinstance(operator, str) else operator
            target = torch_compat.overload_of(target)
            if not isinstance(target, torch_compat.OpOverload | torch_compat.OpOverloadPacket):
                raise InputError(f"{operator!r} is not a torch operator, such as torch.ops.aten.relu")
            LOWERINGS[target] = function
        return function

    return register


def lowering_of(operator: object) -> Callable[..., Any] | None:
    """Return the lowering of an overload, or else that of its packet, or None if neither has one."""
    return LOWERINGS.get(operator) or LOWERINGS.get(getattr(operator, "overloadpacket", None))


@dataclass(frozen=True)
class Complex:
    """A complex tensor or element, held as two real ones."""

    real: Expr
    imag: Expr

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.real.shape

    @property
    def dtype(self) -> str:
        return "complex64" if self.real.dtype == "float32" else "complex128"

    def __getitem__(self, indices: Size | Sequence[Size]) -> Complex:
        return Complex(self.real[indices], self.imag[indices])

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __truediv__(self, other: Complex) -> Complex:
        """Divide by Smith's method, whose terms do not overflow before the result does."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        real_is_larger = expressions.apply("abs", c) >= expressions.apply("abs", d)
        a, b, c, d = (expressions.select(real_is_larger, x, y) for x, y in ((a, b), (b, -a), (c, d), (d, -c)))
        ratio = expressions.select(expressions.apply("eq", c, 0), 0, d / c)
        denominator = expressions.select(expressions.apply("eq", c, 0), 0, c + d * ratio)
        return Complex((a + b * ratio) / denominator, (b - a * ratio) / denominator)


# A real or complex tensor, or one element of it.
Value = Expr | Complex
# What a lowering receives for an argument that may be a tensor, a Python number or a run-time size.
Argument = Value | Index | float | complex
# The type of values that are either all real or all complex, as the operands of arithmetic must be.
RealOrComplex = TypeVar("RealOrComplex", Expr, Complex)


def is_tensor(value: object) -> TypeGuard[Value]:
    """Return whether a value is a whole tensor, and not an element or a number."""
    value = value.real if isinstance(value, Complex) else value
    return isinstance(value, Expr) and value.op in TENSORS


@overload
def cast(value: Argument, dtype: Literal["bool", "int32", "int64", "float64"]) -> Expr: ...
@overload
def cast(value: Argument, dtype: str | torch.dtype) -> Value: ...
def cast(value: Argument, dtype: str | torch.dtype) -> Value:
    """Convert an element, a number or an index to `dtype`.

    As in torch, a complex value loses its imaginary part in a real dtype, and is true if either part is not zero.
    """
    dtype = dtype_of(dtype)
    parts = (value.real, value.imag) if isinstance(value, Complex | complex) else (value, 0)
    if dtype in COMPLEX:
        return Complex(*(expressions.cast(part, COMPLEX[dtype]) for part in parts))
    if dtype == "bool" and isinstance(value, Complex | complex):
        return expressions.cast(parts[0], dtype) | expressions.cast(parts[1], dtype)
    return expressions.cast(parts[0], dtype)


def cast_like(value: Argument, other: RealOrComplex) -> RealOrComplex:
    """Convert a value to the dtype of `other`, so that the two can be operands of one operation."""
    result = cast(value, other.dtype)
    assert isinstance(result, type(other))
    return result


@overload
def compute(shape: Sequence[Size], element: Callable[..., Expr]) -> Expr: ...
@overload
def compute(shape: Sequence[Size], element: Callable[..., Value]) -> Value: ...
def compute(shape: Sequence[Size], element: Callable[..., Value]) -> Value:
    """Return the tensor whose element at some indices is `element(*indices)`."""
    body = element(*tensors.indices("i", shape))
    if isinstance(body, Complex):
        return Complex(tensors.compute(shape, lambda *_: body.real), tensors.compute(shape, lambda *_: body.imag))
    return tensors.compute(shape, lambda *_: body)


@overload
def select(condition: Expr, if_true: Expr | Index | float, if_false: Expr | Index | float) -> Expr: ...
@overload
def select(condition: Expr, if_true: Value, if_false: Value) -> Value: ...
def select(condition: Expr, if_true: Value | Index | float, if_false: Value | Index | float) -> Value:
    """Choose one of two values of the same dtype. Both are computed, whichever is chosen."""
    if isinstance(if_true, Complex):
        other = cast_like(if_false, if_true)
        real = expressions.select(condition, if_true.real, other.real)
        return Complex(real, expressions.select(condition, if_true.imag, other.imag))
    if isinstance(if_false, Complex):
        raise InputError("select cannot choose between a real value and a complex one")
    return expressions.select(condition, if_true, if_false)


def converted(tensor: Value, dtype: str) -> Value:
    """Return a tensor with each element cast to `dtype`."""
    return tensor if tensor.dtype == dtype else compute(tensor.shape, lambda *i: cast(tensor[i], dtype))


@overload
def each_part(function: Callable[[Expr], Expr], tensor: Expr) -> Expr: ...
@overload
def each_part(function: Callable[[Expr], Expr], tensor: Complex) -> Complex: ...
def each_part(function: Callable[[Expr], Expr], tensor: Value) -> Value:
    """Apply a function to a real tensor, or to both parts of a complex one."""
    return Complex(function(tensor.real), function(tensor.imag)) if isinstance(tensor, Complex) else function(tensor)


@overload
def at(operand: Expr, indices: Sequence[Size]) -> Expr: ...
@overload
def at(operand: Complex, indices: Sequence[Size]) -> Complex: ...
@overload
def at(operand: Argument, indices: Sequence[Size]) -> Argument: ...
def at(operand: Argument, indices: Sequence[Size]) -> Argument:
    """Return the element that broadcasting puts at `indices`. A number is returned as it is."""
    return each_part(lambda part: tensors.broadcast_at(part, indices), operand) if is_tensor(operand) else operand


def replaced(items: Sequence[Size], axis: int, *new: Size) -> tuple[Size, ...]:
    """Return indices or extents in which the one at `axis` is replaced by `new`, which may be several or none."""
    return (*items[:axis], *new, *items[axis + 1 :])
