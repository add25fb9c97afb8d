"""This pass brings a user's sums of products into the form that is matched as a contraction.

It runs before a program becomes the reference of its kernels, so both see the same arithmetic.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import (
    HALVES,
    INTEGERS,
    TENSORS,
    Expr,
    cast,
    compute_dtype,
    nodes,
    rewrite,
    substitute,
    variable,
    variables_of,
)
from tilewright.search_space.ir.program import Program
from tilewright.search_space.ir.simplify import bounds, ranges_of, simplify


def canonicalized(program: Program) -> Program:
    """Rewrite each sum of products as left side × right side, with the factors that are constant on one side."""
    if not any(_is_sum(node) and any(n.op == "mul" for n in nodes(node.body)) for node in program.nodes):
        return program
    constants = {operand.name for operand in program.inputs if operand.constant}
    in_halves = all(output.dtype in HALVES for output in program.outputs)

    def canonical(tensor: Expr) -> Expr:
        """Return a sum of products as a sum over two factors. Any other tensor is returned as it is.

        If there are more than two factors and only some are constant, the constant ones are multiplied together to form
        the right side.
        """
        if not _is_sum(tensor):
            return tensor
        term = tensor.body
        if in_halves and term.op == "cast" and term.value.op == "cast" and term.value.value.op == "mul":
            term = _unrounded_product(term)
        if term.op != "mul":
            return tensor
        factors = _factors(term)
        fixed = [part for part in factors if tensors.is_computed_from(part, constants)]
        if len(factors) > 2 and 0 < len(fixed) < len(factors):
            groups = [factor for factor in factors if factor not in fixed], fixed
            factors = [functools.reduce(operator.mul, group) for group in groups]
        else:
            factors = list(term.args)
        if in_halves:
            factors = [
                _unrounded(factor) if tensors.is_computed_from(factor, constants) and _has_codes(factor) else factor
                for factor in factors
            ]
        left, right = (_with_window_hoisted(factor, tensor) for factor in factors)
        return Expr("reduce", tensor.dtype, tensor.shape, left * right, "sum", tensor.over)

    return dataclasses.replace(program, results=_mapped(program.results, canonical))


def with_simple_extents(program: Program) -> Program:
    """Write each run-time quotient in the simplifier's form, so that an axis's extent is recognised in the offsets."""
    if not any(node.op == "quotient" for node in nodes(tuple(program.extents))):
        return program

    def simple(tensor: Expr) -> Expr:
        if tensor.op == "input":
            return tensor
        return Expr(tensor.op, tensor.dtype, simplify(tensor.shape, {}), *tensor.args[1:])

    outputs = tuple(dataclasses.replace(out, shape=simplify(out.shape, {})) for out in program.outputs)
    return dataclasses.replace(program, outputs=outputs, results=_mapped(program.results, simple))


def rounded_once(program: Program) -> Program:
    """Return the program with bfloat16 only where a tensor is stored. Everything in between is float32."""
    if not any(node.op == "cast" and node.dtype == "bfloat16" for node in program.nodes):
        return program

    def rule(node: Expr) -> Expr:
        if node.op == "load" and node.dtype == "bfloat16":
            return cast(node, "float32")
        if node.op != "cast":
            return node
        # A literal keeps the value that it has in eager.
        stays = node.dtype == "bfloat16" and node.value.op == "const"
        return cast(node if stays else node.value, "float32" if node.dtype == "bfloat16" else node.dtype)

    def unrounded(tensor: Expr) -> Expr:
        if tensor.op not in ("compute", "reduce"):
            return tensor
        body = rewrite(tensor.body, rule)
        return Expr(tensor.op, body.dtype, tensor.shape, body, *tensor.args[2:])

    results = zip(_mapped(program.results, unrounded), program.results, strict=True)
    return dataclasses.replace(program, results=tuple(tensors.converted(new, old.dtype) for new, old in results))


def _is_sum(tensor: Expr) -> bool:
    return tensor.op == "reduce" and tensor.kind == "sum" and tensor.dtype in ("float32", "int32")


def _mapped(results: tuple[Expr, ...], rule: Callable[[Expr], Expr]) -> tuple[Expr, ...]:
    """Apply `rule` to every tensor under the results, each after the tensors that it reads were replaced."""
    new: dict[Expr, Expr] = {}
    for tensor in (node for node in nodes(results, into_tensors=True) if node.op in TENSORS):
        args = rewrite(tensor.args, lambda node: new[node.tensor][node.indices] if node.op == "load" else node)
        new[tensor] = rule(Expr(tensor.op, tensor.dtype, *(new.get(a, a) if isinstance(a, Expr) else a for a in args)))
    return tuple(new[result] for result in results)


def _factors(term: Expr) -> list[Expr]:
    return [factor for side in term.args for factor in _factors(side)] if term.op == "mul" else [term]


def _unrounded_product(term: Expr) -> Expr:
    """Drop the rounding of a product of halves, so that they are multiplied in float32 as in a matrix product."""
    product: Expr = term.value.value
    return product if term.value.dtype in HALVES and product.dtype == "float32" else term


def _has_codes(value: Expr) -> bool:
    """Return whether a value is computed from integers, pointwise and with no look-up table."""
    all_nodes = list(nodes(value, into_tensors=True))
    integers = any(node.op == "input" and node.dtype in INTEGERS for node in all_nodes)
    return integers and not any(node.op in ("checked", "reduce", "attention") for node in all_nodes)


@functools.lru_cache(maxsize=1024)
def _unrounded(value: Expr) -> Expr:
    """Drop the roundings from a weight's decoding, so that it is done in float32 as in `quantized_linear`."""

    def rule(node: Expr) -> Expr:
        if node.op == "load" and node.tensor.op == "compute":
            body = _unrounded(node.tensor.body)
            return Expr("compute", body.dtype, node.tensor.shape, body)[node.indices]
        if node.op == "cast":
            return cast(node.value, compute_dtype(node.dtype))
        return cast(node, compute_dtype(node.dtype)) if node.op == "load" else node

    return rewrite(value, rule)


def _with_window_hoisted(factor: Expr, tensor: Expr) -> Expr:
    """Move padding that is written within a convolution's term into a tensor of its own, which can be stored."""
    loads = [node for node in nodes(factor) if node.op == "load"]
    if len(loads) != 1 or not any(node.op == "negative" for node in nodes(factor)):
        return factor
    ranges = ranges_of(tensors.axes("i", tensor.shape) | tensors.axes("r", tensor.over))
    body, shape, indices = factor, [], []
    for axis, index in enumerate(loads[0].indices):
        name = next((name for name in sorted(variables_of(index), reverse=True) if stride(index, name) == 1), None)
        if not (ends := bounds(index, ranges)):
            return factor
        if name:
            body = substitute(body, {name: variable(f"p{axis}") + ends[0] - index + variable(name)})
        shape.append(ends[1] - ends[0] + 1)
        indices.append(index - ends[0])
    padded_axes = tensors.axes("p", shape)
    if not body.variables.issubset(padded_axes) or all(len(variables_of(index)) < 2 for index in indices):
        return factor
    return tensors.compute(shape, lambda *i: substitute(body, dict(zip(padded_axes, i, strict=True))))[indices]
