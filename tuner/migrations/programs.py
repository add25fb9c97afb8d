"""This module replaces inexact formulas in a stored program, without changing the program's key.

Records hold programs as earlier releases lowered them, and a TE program's key is a hash of how it is read. Both may
spell a logarithm as a multiple of the natural one. Records may also spell a variance as float32 sums around a rounded
mean.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from tilewright.search_space.ir.expressions import TENSORS, Expr, apply, cast, const, rewrite
from tilewright.search_space.ir.moments import Indices, Moments
from tilewright.search_space.ir.program import Program
from tilewright.search_space.ir.tensors import compute
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.programs import Described, Traced

AnyOperator = TypeVar("AnyOperator", bound=Operator)

_LOGARITHMS = {const(1 / math.log(n), dtype): f"log{n}" for n in (2, 10) for dtype in ("float32", "float64")}
# A pattern is a tuple of an operation and the patterns of its operands, or a name. A name matches any expression. With
# "[]" after it, it matches an element of a tensor, and is bound to that tensor.
_Pattern: TypeAlias = "str | tuple[_Pattern, ...]"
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
    """Return the program with exact logarithms and, if it was `traced` from torch, with exact variances.

    Only in a traced program is it certain that such sums are a variance, because there the user's own arithmetic has
    one operation in each tensor.
    """
    if not any(node in _LOGARITHMS or (traced and _match(_VARIANCE, node)) for node in program.nodes):
        return program
    upgrader = _Upgrader(traced)
    for tensor in (node for node in program.nodes if node.op in TENSORS):
        upgrader.add(tensor)
    return dataclasses.replace(program, results=tuple(upgrader.tensors[result] for result in program.results))


class _Upgrader:
    """An upgrader rebuilds a program's tensors one by one, with exact formulas.

    Attributes:
        tensors: The new tensor for each old one that has been added.
    """

    def __init__(self, traced: bool) -> None:
        self._traced = traced
        self.tensors: dict[Expr, Expr] = {}
        self._variances: dict[Expr, tuple[Moments, float]] = {}  # Each variance has its moments and its correction.
        self._scales: dict[Expr, tuple[Moments, Expr]] = {}  # Each 1 / √(variance + eps) has its moments and its eps.

    def add(self, tensor: Expr) -> None:
        """Rebuild a tensor. The tensors that it reads must have been added before."""
        element = self._exact_statistic(tensor) if self._traced and tensor.op == "compute" else None
        if element:
            self.tensors[tensor] = compute(tensor.shape, lambda *i: cast(element(i), tensor.dtype))
        else:
            args = self._with_new_tensors(rewrite(tensor.args, self._upgraded_node))
            self.tensors[tensor] = Expr(tensor.op, tensor.dtype, *args)

    def _with_new_tensors(self, args: tuple[object, ...]) -> list[object]:
        return [self.tensors.get(arg, arg) if isinstance(arg, Expr) else arg for arg in args]

    def _upgraded_node(self, node: Expr) -> Expr:
        """Turn a scaled natural logarithm into log2 or log10, and make a load read the new tensor."""
        if node.op == "mul" and node.left.op == "log" and node.right in _LOGARITHMS:
            return apply(_LOGARITHMS[node.right], node.left.value)
        return Expr("load", node.dtype, *self._with_new_tensors(node.args)) if node.op == "load" else node

    def _exact_statistic(self, tensor: Expr) -> Callable[[Indices], Expr] | None:
        """Return the exact formula of a tensor's element, if the tensor is a variance or follows from one."""
        body = tensor.body
        match = _match(_VARIANCE, body)
        if match and (recognised := self._moments(match["squares"], match["degrees"])):
            moments, correction = recognised, float(match["degrees"].right.number)
            self._variances[tensor] = moments, correction
            return lambda i: moments.variance(i, correction)
        match = _match(_ROOT, body)
        if match and match["variance"] in self._variances:
            moments, correction = self._variances[match["variance"]]
            return lambda i: apply("sqrt", moments.variance(i, correction))
        match = _match(_SCALE, body)
        if match and match["variance"] in self._variances:
            moments, eps = self._variances[match["variance"]][0], cast(match["eps"], "float64")
            self._scales[tensor] = moments, eps
            return lambda i: moments.scale(i, eps)
        match = _match(_NORMALISED, body)
        if match and match["scale"] in self._scales:
            moments, eps = self._scales[match["scale"]]
            return lambda i: moments.normalised(i, eps)
        return None

    def _moments(self, squares: Expr, degrees: Expr) -> Moments | None:
        """Return the moments of x, if `squares` sums its squared deviations and `degrees` is a count minus a
        constant."""
        match = _match(_SQUARE, squares.body) if squares.op == "reduce" else None
        if not match or degrees.op != "sub" or degrees.right.op != "const":
            return None
        x = match["x"]
        return Moments(self.tensors[x], [axis for axis, extent in enumerate(x.shape) if extent != squares.shape[axis]])


def _match(pattern: _Pattern, node: Expr) -> dict[str, Expr] | None:
    """Return the expression that each name in the pattern is bound to, or None if the node does not match."""
    if isinstance(pattern, str):
        if not pattern.endswith("[]"):
            return {pattern: node}
        return {pattern.removesuffix("[]"): node.tensor} if node.op == "load" else None
    if node.op != pattern[0]:
        return None
    bindings: dict[str, Expr] = {}
    for operand_match in map(_match, pattern[1:], node.args):
        if not operand_match:
            return None
        bindings |= operand_match
    return bindings
