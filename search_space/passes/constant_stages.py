"""This pass finds the right sides of contractions that `bind` can compute, and which of those are low-bit codes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from tilewright.search_space.contraction import Contraction, Decoded, Packed
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import (
    HALVES,
    REALS,
    Expr,
    Size,
    cast,
    fixed,
    nodes,
    rewrite,
    substitute,
    variable,
)
from tilewright.search_space.ir.nests import Axes, Table
from tilewright.search_space.ir.ranges import Interval, interval, narrowed, within, wraps
from tilewright.search_space.passes.matching import is_in_memory, reads_constants
from tilewright.search_space.weight_formats import CODE_TYPES, WeightFormat

_CODE_TYPES = ("uint1", "uint2", "int2", "uint3", "uint4", "int4", "uint8", "int8")  # the narrowest first
# A smaller group, or one that divides only into smaller blocks, would be padded to more than a dense weight takes.
_LEAST_GROUP = 8


class _HasExpressions(Protocol):
    """The protocol that every step of a plan meets."""

    @property
    def expressions(self) -> tuple[Expr, ...]: ...


_Step = TypeVar("_Step", bound=_HasExpressions)


def with_constant_stages(steps: Sequence[_Step], constants: Collection[str]) -> tuple[_Step | Contraction, ...]:
    """Give a `source` to each contraction whose right side can be computed ahead.

    That needs a constant which nothing else reads, since the packed result takes its place.
    """

    def staged(step: _Step) -> _Step | Contraction:
        """Return the step with its right side packed or decoded from constants, if it is a contraction that can be.

        The right side must have a fixed size, and read some constant that nothing else reads, since the packed form
        takes that constant's place.
        """
        if not (isinstance(step, Contraction) and reads_constants(step.rhs, constants)):
            return step
        extents = (*step.rhs_batch.values(), step.axes["n"], *step.depth.values())
        others = [step.lhs, *step.epilogue, *(e for other in steps if other is not step for e in other.expressions)]
        unshared = sorted({a.buffer for a in accesses([step.rhs])} - {a.buffer for a in accesses(others)})
        fixed_size = all(isinstance(n, int) for n in extents) and not any(n.op == "sym" for n in nodes(step.rhs))
        if not unshared or not fixed_size:
            return step
        packed = Packed(unshared[0], tuple(unshared[1:]))
        return dataclasses.replace(step, source=_decoded(step, packed) or packed)

    return tuple(map(staged, steps))


def stage_of(value: Expr, axes: Axes) -> Expr:
    """Return a value of a loop nest as a tensor with these axes, over the flat constants."""
    return tensors.compute(list(axes.values()), lambda *i: _over_constants(value, dict(zip(axes, i, strict=True))))


def stage_of_table(table: Table) -> Expr:
    """Return a table as a tensor over the flat constants."""

    def term(indices: Sequence[Size], inner: Sequence[Size]) -> Expr:
        return _over_constants(table.value, dict(zip((*table.axes, *table.summed), (*indices, *inner), strict=True)))

    return tensors.reduce("sum", list(table.axes.values()), list(table.summed.values()), term)


def _over_constants(value: Expr, indices: Mapping[str, Size]) -> Expr:
    def loaded(node: Expr) -> Expr:
        return tensors.flat_input(node.buffer, node.dtype)[node.offset] if node.op == "read" else node

    return rewrite(substitute(value, indices), loaded)


@dataclass(frozen=True)
class _Affine:
    """A weight in the form (code − zero) · scale + shift.

    Only the code changes within a group. The other three are float32, or None where they are absent.
    """

    code: Expr
    zero: Expr | None = None
    scale: Expr | None = None
    shift: Expr | None = None


def _decoded(contraction: Contraction, packed: Packed) -> Decoded | None:
    """Return the right side as low-bit codes in a `WeightFormat`, or None if it has no such form."""
    lhs, k = contraction.lhs, fixed(contraction.depth["k0"])
    in_rows = is_in_memory(contraction) and len(contraction.depth) == 1 and stride(lhs.offset, "k0") == 1
    if contraction.batch or not in_rows or lhs.dtype not in (*HALVES, "float32", "int8"):
        return None
    form = _affine(contraction.rhs)
    if not form or not (ends := interval(form.code)) or not (name := _code_type(ends)):
        return None
    code, zero = cast(form.code, "int32"), form.zero
    zero_ends = None if zero is None else interval(zero)
    # A zero that is one number everywhere is folded into the codes, unless they would then need more bits.
    if zero_ends and zero_ends[0] == zero_ends[1]:
        centred = _code_type((ends[0] - zero_ends[0], ends[1] - zero_ends[0]))
        if centred and CODE_TYPES[centred].bits <= CODE_TYPES[name].bits:
            name, code, zero = centred, code - zero_ends[0], None
    zeros = "none" if zero is None else "original"
    if zero is not None and zero_ends and within(zero_ends, (0, 255)) and CODE_TYPES[name].unsigned:
        zeros = "quantized"
    if form.shift is not None:
        if zero is not None:  # folded into one term, a zero and a shift would cancel
            return None
        zeros, zero = "rescale", -form.shift
    exact = contraction.accumulator == "int32"
    if exact and (form.scale is not None or zeros not in ("none", "quantized") or k * 128 * 255 >= 2**31):
        return None

    parts = {field: part for field, part in (("scales", form.scale), ("zeros", zero)) if part is not None}
    floats = {narrowed(part).dtype for field, part in parts.items() if field == "scales" or zeros != "quantized"}
    group = math.gcd(*(node.right for node in _groupings(tuple(parts.values())))) or None
    weight = WeightFormat(
        name,
        group,
        scales=None if "scales" in parts else "none",
        zeros=zeros,
        scale_dtype=floats.pop() if len(floats) == 1 and floats.issubset(HALVES) else "float32",
    ).for_inputs(k)
    if group and weight.block(k) < _LEAST_GROUP:
        return None
    dtypes = {"scales": weight.scale_dtype, "zeros": weight.zero_dtype}
    parts = {field: cast(part, dtypes[field]) for field, part in parts.items()}
    parts["codes"] = cast(code + CODE_TYPES[name].offset, "uint8")
    activations = "int8" if lhs.dtype == "int8" else "float32"
    return Decoded(packed.buffer, packed.omitted, weight=weight, activations=activations, parts=tuple(parts.items()))


def _code_type(ends: Interval) -> str | None:
    """Return the narrowest type of code that holds these bounds."""
    return next((name for name in _CODE_TYPES if within(ends, CODE_TYPES[name].span)), None)


def _groupings(item: object) -> list[Expr]:
    """Return the divisions of k by the length of a group."""
    divisions = (node for node in nodes(item) if node.op == "quotient" and node.left == variable("k0"))
    return [node for node in divisions if isinstance(node.right, int) and node.right >= _LEAST_GROUP]


def _is_uniform(value: Expr) -> bool:
    """Return whether a value is the same throughout a group."""
    return "k0" not in rewrite(value, lambda node: node, dict.fromkeys(_groupings(value), variable("group"))).variables


def _affine(value: Expr) -> _Affine | None:
    """Return a value in affine form, or None if it has none.

    The match looks through exact operations and through float32's arithmetic. What is left must be the code.
    """
    if value.op == "cast":
        rounds = value.dtype in HALVES and interval(value) is None
        lossy = value.value.dtype not in REALS and interval(value.value) != interval(value)
        if not (rounds or lossy or (value.dtype not in REALS and wraps(value))):
            return _affine(value.value)
    elif value.op in ("add", "sub", "mul", "div") and (value.dtype in REALS or not wraps(value)):
        varying, other = (value.right, value.left) if _is_uniform(value.left) else (value.left, value.right)
        if _is_uniform(other) and not _is_uniform(varying) and (varying is value.left or value.op in ("add", "mul")):
            inner = _affine(varying)
            if inner and (value.op != "mul" or value.dtype in REALS) and (ends := interval(inner.code)):
                return _extended(inner, value.op, cast(other, "float32")) if _code_type(ends) else _Affine(value)
    return _Affine(value) if interval(value) else None


def _extended(form: _Affine, op: str, other: Expr) -> _Affine:
    """Return the affine form of `form` added to, less, times or over `other`."""
    if op in ("mul", "div"):
        factor = other if op == "mul" else 1 / other
        scale = factor if form.scale is None else form.scale * factor
        return _Affine(form.code, form.zero, scale, None if form.shift is None else form.shift * factor)
    if form.scale is None:
        taken = other if op == "sub" else 0 - other
        return _Affine(form.code, taken if form.zero is None else form.zero + taken)
    added = other if op == "add" else -other
    return dataclasses.replace(form, shift=added if form.shift is None else form.shift + added)
