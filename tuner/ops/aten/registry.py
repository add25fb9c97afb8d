"""The registry of lowerings, and what they have in common. Tensors are described as in TE, by their elements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir import expressions, tensors
from tilewright.search_space.ir.expressions import TENSORS, Expr, Size
from tilewright.search_space.ir.program import COMPLEX
from tilewright.search_space.ir.simplify import evaluate

Function = TypeVar("Function", bound=Callable[..., Any])
LOWERINGS: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class OutputSpec:
    """What torch says of an operator's result, or of its first. `examples` are its arguments, as fake tensors."""

    shape: tuple[Size, ...]
    dtype: str
    examples: Sequence[Any] = ()
    tuned: Mapping[str, int] = field(default_factory=dict)  # each run-time size's largest tuned value

    def expected(self, size: Size) -> int:
        """A size's likely value, by which to choose among lowerings that are all correct."""
        return evaluate(size, self.tuned)


def lowering(*operators: Any) -> Callable[[Function], Function]:
    """Register `function(out, *args, **kwargs)` for torch operators, or for ATen's by name. It gets the
    operator's arguments, with tensors as described tensors, and returns one, or a tuple of them."""

    def register(function: Function) -> Function:
        for operator in operators:
            found = getattr(torch.ops.aten, operator, None) if isinstance(operator, str) else operator
            found = torch_compat.overload_of(found)
            if not isinstance(found, torch_compat.OpOverload | torch_compat.OpOverloadPacket):
                raise InputError(f"{operator!r} is not a torch operator, such as torch.ops.aten.relu")
            LOWERINGS[found] = function
        return function

    return register


def lowering_of(operator: Any) -> Callable[..., Any] | None:
    return LOWERINGS.get(operator) or LOWERINGS.get(getattr(operator, "overloadpacket", None))


@dataclass(frozen=True)
class Complex:
    """A complex tensor or value, as two real ones."""

    real: Expr
    imag: Expr

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.real.shape

    @property
    def dtype(self) -> str:
        return "complex64" if self.real.dtype == "float32" else "complex128"

    def __getitem__(self, indices: Any) -> Complex:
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
        """Smith's method, whose terms do not overflow before the result does."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        wide = expressions.apply("abs", c) >= expressions.apply("abs", d)
        a, b, c, d = (expressions.select(wide, x, y) for x, y in ((a, b), (b, -a), (c, d), (d, -c)))
        ratio = expressions.select(expressions.apply("eq", c, 0), 0, d / c)
        size = expressions.select(expressions.apply("eq", c, 0), 0, c + d * ratio)
        return Complex((a + b * ratio) / size, (b - a * ratio) / size)


def is_tensor(value: Any) -> bool:
    value = value.real if isinstance(value, Complex) else value
    return isinstance(value, Expr) and value.op in TENSORS


def cast(value: Any, dtype: str | torch.dtype) -> Any:
    """A value, a number or an index, in `dtype`."""
    dtype = dtype_of(dtype)
    parts = (value.real, value.imag) if isinstance(value, Complex | complex) else (value, 0)
    if dtype in COMPLEX:
        return Complex(*(expressions.cast(part, COMPLEX[dtype]) for part in parts))
    if dtype == "bool" and isinstance(value, Complex | complex):
        return expressions.cast(parts[0], dtype) | expressions.cast(parts[1], dtype)
    return expressions.cast(parts[0], dtype)


def compute(shape: Sequence[Size], element: Callable[..., Any]) -> Any:
    """The tensor whose element at some indices is `element(*indices)`."""
    element = functools.cache(element)
    if not isinstance(element(*tensors.indices("i", shape)), Complex):
        return tensors.compute(shape, element)
    return Complex(
        tensors.compute(shape, lambda *i: element(*i).real), tensors.compute(shape, lambda *i: element(*i).imag)
    )


def select(condition: Expr, if_true: Any, if_false: Any) -> Any:
    """Both sides are computed."""
    if isinstance(if_true, Complex):
        return Complex(
            *(expressions.select(condition, getattr(if_true, p), getattr(if_false, p)) for p in ("real", "imag"))
        )
    return expressions.select(condition, if_true, if_false)


def converted(tensor: Any, dtype: str) -> Any:
    return tensor if tensor.dtype == dtype else compute(tensor.shape, lambda *i: cast(tensor[i], dtype))


def each_part(function: Callable[[Expr], Expr], tensor: Any) -> Any:
    return Complex(function(tensor.real), function(tensor.imag)) if isinstance(tensor, Complex) else function(tensor)


def at(operand: Any, indices: Sequence[Size]) -> Any:
    """The element that broadcasting puts at `indices`. A number stays as it is."""
    return each_part(lambda part: tensors.broadcast_at(part, indices), operand) if is_tensor(operand) else operand


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])
