"""Pattern matching finds the loop nests that are contractions or attention, which have schedules of their own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection

from tilewright.search_space.contraction import Contraction
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import (
    CODES,
    Expr,
    Size,
    SizeEstimate,
    cast,
    nodes,
    rewrite,
    substitute,
    variable,
)
from tilewright.search_space.ir.nests import AttentionNest, Axes, Nest, merged, read, renamed, slot, write
from tilewright.search_space.ir.ranges import interval, narrowed, within
from tilewright.search_space.ir.simplify import ranges_of, simplify, unflatten, without_remainders
from tilewright.search_space.passes.fusion import Root
from tilewright.search_space.passes.inlining import Inliner, MustStore

_BYTES = ("int8", "uint8")
_SHORTS = (-32767, 32767)  # two products of these never saturate an int32


def contraction_of(nest: Nest, constants: Collection[str], estimate: SizeEstimate) -> Contraction | None:
    """Return the nest as a contraction, or None if it is not one."""
    first = nest.passes[0]
    if len(nest.passes) != 2 or nest.passes[1].axes or len(first.effects) != 1 or first.effects[0].op != "fold":
        return None
    term = first.effects[0].value
    if (first.effects[0].kind, term.op) != ("sum", "mul") or term.dtype not in ("float32", "int32") or not first.axes:
        return None
    sides = [narrowed(side) for side in term.args]
    if term.dtype == "int32":
        if not all((ends := interval(side)) and within(ends, _SHORTS) for side in sides):
            return None
        sides = [side if side.dtype in _BYTES else cast(side, "int16") for side in sides]
    options = [
        _oriented(Contraction(nest.axes, first.axes, a, b, term.dtype, nest.passes[1].effects), constants, estimate)
        for a, b in (sides, sides[::-1])
    ]

    def merit(option: Contraction) -> tuple[bool, ...]:
        """Rank a choice of sides. Vectors run along n, which should belong to a constant side, or else be regular."""
        writes = [access for access in accesses(option.epilogue) if access.write]
        return (
            reads_constants(option.rhs, constants),
            all(stride(access.offset, "n") is not None for access in accesses([option.rhs])),
            all(stride(access.offset, "n") == 1 for access in writes),
        )

    return max((option for option in options if option is not None), key=merit, default=None)


def reads_constants(value: Expr, constants: Collection[str]) -> bool:
    """Return whether a value reads memory, and only that of constants."""
    read = {access.buffer for access in accesses([value])}
    return bool(read) and read.issubset(constants)


def is_in_memory(contraction: Contraction) -> bool:
    """Return whether the left side is a plain read, with a fixed stride along each axis of the sum."""
    lhs = contraction.lhs
    indirect = any(node.op == "checked" for node in nodes(lhs))
    return lhs.op == "read" and not indirect and all(stride(lhs.offset, name) is not None for name in contraction.depth)


def on_bytes(product: Contraction) -> Contraction:
    """Return a product of codes and int8 weights as one of integers, and any other product as it is."""
    if (product.lhs.dtype, product.rhs.dtype) != (CODES, "int8") or not is_in_memory(product):
        return product
    lhs, (*_, run) = read(product.lhs.buffer, product.lhs.offset, "uint8"), product.depth.values()
    return dataclasses.replace(product, lhs=lhs, accumulator="int32", coded_run=run)


def _oriented(product: Contraction, constants: Collection[str], estimate: SizeEstimate) -> Contraction | None:
    """Name a product's axes m, n and k0, k1, …, or return None if a side has no axis of its own.

    The left side may lack one if the right is constant, since only a constant is worth packing for a single row.
    """
    item = (product.lhs, product.rhs, product.epilogue)
    result, depth, constant = dict(product.axes), product.depth, reads_constants(product.rhs, constants)
    for name, side, other in (("m", product.lhs, product.rhs), ("n", product.rhs, product.lhs)):
        alone = {axis: extent for axis, extent in product.axes.items() if axis in side.variables - other.variables}
        if not (alone or (name == "m" and constant and side.variables & set(depth))):
            return None
        # The most of these axes that the outputs walk as one become one. The others are batch axes.
        run = max(
            _runs(alone, product.epilogue), key=lambda run: estimate(math.prod(alone[a] for a in run)), default=[]
        )
        extents = [result.pop(axis) for axis in run]
        result[name] = math.prod(extents)
        item = substitute(item, dict(zip(run, unflatten(variable(name), extents), strict=True)))
    lhs, rhs, epilogue = without_remainders(simplify(item, ranges_of({**result, **depth})))
    # The right side is packed, so only the left limits which axes of the sum can be walked as one.
    for run in _runs(depth, (lhs,)):
        extents = [depth[axis] for axis in run]
        digits = dict(zip(run, unflatten(variable(run[-1]), extents), strict=True))
        depth = {
            axis: math.prod(extents) if axis == run[-1] else e for axis, e in depth.items() if axis not in run[:-1]
        }
        if len(run) > 1 and (constant or _regular(rhs, digits, run[-1])):
            lhs, rhs = without_remainders(substitute((lhs, rhs), digits))
        else:
            depth = {**depth, **dict(zip(run, extents, strict=True))}
    steps = {name: abs(estimate(stride(a.offset, name) or 0)) for a in accesses([lhs])[-1:] for name in depth}
    ordered = {
        name: depth[name] for name in sorted(depth, key=lambda name: (estimate(depth[name]) >= 16, -steps.get(name, 0)))
    }
    depth, (lhs, rhs) = renamed(ordered, (lhs, rhs), [f"k{i}" for i in range(len(depth))])
    return Contraction(result, depth, lhs, rhs, product.accumulator, epilogue)


def _regular(rhs: Expr, digits: dict[str, Size], axis: str) -> bool:
    """Return whether the right side has a fixed stride along `axis` once the axes of `digits` are merged into it."""
    joined = without_remainders(substitute(rhs, digits))
    return all(stride(access.offset, axis) is not None for access in accesses([joined]))


def _runs(axes: Axes, item: tuple[Expr, ...]) -> list[list[str]]:
    """Group the axes into runs that `item` walks as one, each listed from its outermost axis."""
    runs = [[name] for name in axes]
    while True:
        for outer, inner in ((a, b) for a in runs for b in runs if a is not b):
            pair = {name: axes[name] for name in (outer[-1], inner[0])}
            if list(merged(pair, item)[0]) == [inner[0]]:
                runs = [outer + inner if run is inner else run for run in runs if run is not outer]
                break
        else:
            return runs


def attention_of(root: Root, inliner: Inliner) -> AttentionNest | None:
    """Return the root as an attention step if it is pointwise work on an attention node's result, and else None."""
    tensor, placement, computed = root
    names = ("batch", "head", "query", "out")
    if len(tensor.shape) != len(names):
        return None
    axes = dict(zip(names, tensor.shape, strict=True))
    indices = [0 if extent == 1 else variable(name) for name, extent in axes.items()]
    result = simplify(inliner.element(tensor, indices, computed=computed), ranges_of(axes))
    loads = [node for node in nodes(result) if node.op == "load"]
    if len(loads) != 1 or loads[0].tensor.op != "attention" or loads[0] != loads[0].tensor[indices]:
        return None
    shape, q, k, v, bias, causal, scale, *narrow = loads[0].tensor.args
    if shape != tensor.shape:
        return None
    extents = {**axes, "kv_head": k.shape[1], "key": k.shape[2], "depth": k.shape[3]}

    def operand(source: Expr, *at: str) -> Expr:
        body = inliner.inlined(source[list(map(variable, at))], {name: extents[name] for name in at})
        if any(node.op == "load" for node in nodes(body)):
            raise MustStore(source)
        return without_remainders(body)

    finish = write(
        placement.buffer,
        placement.offset(indices),
        placement.stored(rewrite(result, lambda node: node, {loads[0]: slot(0, "float32")})),
    )
    return AttentionNest(
        *(axes, k.shape[2], k.shape[3], q.shape[1] // k.shape[1]),
        q=operand(q, "batch", "head", "query", "depth"),
        k=operand(k, "batch", "kv_head", "key", "depth"),
        v=operand(v, "batch", "kv_head", "key", "out"),
        bias=None if bias is None else operand(bias, "batch", "head", "query", "key"),
        causal=int(causal),
        scale=scale,
        narrow=bool(narrow),
        effects=(without_remainders(finish),),
    )
