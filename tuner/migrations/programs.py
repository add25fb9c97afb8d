"""Replaces inexact formulas in a program that has its key already.

Records hold programs as earlier releases lowered them, and a TE program's key is a hash of how it is read. Both may
spell a logarithm as a multiple of the natural one, and records a variance as float32 sums around a rounded mean.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypeVar

from tilewright.search_space.ir.expressions import TENSORS, Expr, apply, cast, const, rewrite
from tilewright.search_space.ir.moments import Moments
from tilewright.search_space.ir.program import Program
from tilewright.search_space.ir.tensors import compute
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.programs import Described, Traced

AnyOperator = TypeVar("AnyOperator", bound=Operator)

_LOGARITHMS = {const(1 / math.log(n), dtype): f"log{n}" for n in (2, 10) for dtype in ("float32", "float64")}
# Patterns: an operation and its operands, in which a text binds a name. "name[]" is an element of a tensor.
_DEVIATION = ("sub", "x[]", "centre[]")
_SQUARE = ("mul", _DEVIATION, _DEVIATION)
_VARIANCE = ("div", "squares[]", ("max", "degrees", "zero"))
_ROOT = ("sqrt", "variance[]")
_SCALE = ("div", "one", ("sqrt", ("add", "variance[]", "eps")))
_NORMALISED = ("mul", _DEVIATION, "scale[]")


def upgraded(op: AnyOperator) -> AnyOperator:
    """Return the operator with exact formulas in its definition, and with the same key."""
    if not isinstance(op, Traced):
        return op
    return dataclasses.replace(op, definition=_upgraded(op.definition, traced=not isinstance(op, Described)))


def _upgraded(program: Program, traced: bool) -> Program:
    """Only in a `traced` program is it sure that such sums are a variance: there a user's own arithmetic has one
    operation in each tensor."""
    if not any(node in _LOGARITHMS or (traced and _matched(_VARIANCE, node)) for node in program.nodes):
        return program
    upgrade = _Upgrade(traced)
    for tensor in (node for node in program.nodes if node.op in TENSORS):
        upgrade.add(tensor)
    return dataclasses.replace(program, results=tuple(upgrade.tensors[result] for result in program.results))


class _Upgrade:
    def __init__(self, traced: bool) -> None:
        self._traced = traced
        self.tensors: dict[Expr, Expr] = {}
        self._variances: dict[Expr, tuple[Moments, float]] = {}  # with the correction
        self._scales: dict[Expr, tuple[Moments, Expr]] = {}  # with eps

    def add(self, tensor: Expr) -> None:
        """After the tensors that it reads."""
        element = self._statistic(tensor) if self._traced and tensor.op == "compute" else None
        if element:
            self.tensors[tensor] = compute(tensor.shape, lambda *i: cast(element(i), tensor.dtype))
        else:
            self.tensors[tensor] = Expr(tensor.op, tensor.dtype, *self._renewed(rewrite(tensor.args, self._value)))

    def _renewed(self, args: tuple[Any, ...]) -> list[Any]:
        return [self.tensors.get(arg, arg) if isinstance(arg, Expr) else arg for arg in args]

    def _value(self, node: Expr) -> Expr:
        if node.op == "mul" and node.left.op == "log" and node.right in _LOGARITHMS:
            return apply(_LOGARITHMS[node.right], node.left.value)
        return Expr("load", node.dtype, *self._renewed(node.args)) if node.op == "load" else node

    def _statistic(self, tensor: Expr) -> Any:
        """The element of a variance or of what follows from one, as a function of its indices."""
        body = tensor.body
        if (found := _matched(_VARIANCE, body)) and (moments := self._moments(found["squares"], found["degrees"])):
            correction = float(found["degrees"].right.number)
            self._variances[tensor] = moments, correction
            return lambda i: moments.variance(i, correction)
        if (found := _matched(_ROOT, body)) and found["variance"] in self._variances:
            moments, correction = self._variances[found["variance"]]
            return lambda i: apply("sqrt", moments.variance(i, correction))
        if (found := _matched(_SCALE, body)) and found["variance"] in self._variances:
            moments, eps = self._variances[found["variance"]][0], cast(found["eps"], "float64")
            self._scales[tensor] = moments, eps
            return lambda i: moments.scale(i, eps)
        if (found := _matched(_NORMALISED, body)) and found["scale"] in self._scales:
            moments, eps = self._scales[found["scale"]]
            return lambda i: moments.normalised(i, eps)
        return None

    def _moments(self, squares: Expr, degrees: Expr) -> Moments | None:
        found = _matched(_SQUARE, squares.body) if squares.op == "reduce" else None
        if not found or degrees.op != "sub" or degrees.right.op != "const":
            return None
        x = found["x"]
        return Moments(self.tensors[x], [axis for axis, n in enumerate(x.shape) if n != squares.shape[axis]])


def _matched(pattern: Any, node: Expr) -> dict[str, Expr] | None:
    if isinstance(pattern, str):
        if not pattern.endswith("[]"):
            return {pattern: node}
        return {pattern.removesuffix("[]"): node.tensor} if node.op == "load" else None
    if node.op != pattern[0]:
        return None
    parts = list(map(_matched, pattern[1:], node.args))
    return {name: value for part in parts if part for name, value in part.items()} if all(parts) else None
