"""Fusion builds one loop nest for some of a program's tensors, and computes the reductions that they read inside it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import Expr, Size, SizeEstimate, Tree, nodes, rewrite, substitute, variable
from tilewright.search_space.ir.nests import EVERY_POINT, Nest, Pass, fold, normalised, slot, split, write
from tilewright.search_space.ir.simplify import flatten, ranges_of, simplify, unflatten
from tilewright.search_space.ir.tensors import axes
from tilewright.search_space.passes.inlining import Inliner, MustStore, Placement

# A reduction of this many terms gets a nest of its own, in which it is cut into parts: for threads to
# share, and so that a float32 sum does not grow until its terms are lost.
LONG = 1 << 16
_FEW_RESULTS = 8


class Root(NamedTuple):
    """A tensor that a nest writes.

    Attributes:
        placement: Where the nest writes the tensor.
        computed: True if that is where all readers find the tensor, so this nest must compute it. If False, the nest
            fills an output, and copies the tensor if it is stored elsewhere.
    """

    tensor: Expr
    placement: Placement
    computed: bool


def is_product(tensor: Expr, free: Collection[Expr] = ()) -> bool:
    """Return whether a tensor is a matrix product: a sum over two factors, each with an axis that the other lacks.

    A side that `bind` computes from `free` tensors may have all of the axes.
    """
    if (
        tensor.op != "reduce"
        or (tensor.kind, tensor.body.op) != ("sum", "mul")
        or tensor.dtype not in ("float32", "int32")
    ):
        return False
    a, b = tensor.body.args
    if not all(any(name[0] == "r" for name in side.variables) for side in (a, b)):
        return False
    with_extra_axis = [x for x, y in ((a, b), (b, a)) if any(name[0] == "i" for name in x.variables - y.variables)]
    if len(with_extra_axis) != 1:
        return len(with_extra_axis) == 2
    loads = _loads(with_extra_axis[0])
    return bool(loads) and all(load.tensor in free for load in loads)


def fuse(roots: Sequence[Root], inliner: Inliner, estimate: SizeEstimate) -> Nest | None:
    """Build the nest that writes all `roots`, or return None if they do not fit the axes of the first, the largest.

    Raises `MustStore` for a reduction that the nest cannot compute where it is read.
    """
    shape = roots[0].tensor.shape
    loops = {name: extent for name, extent in axes("a", shape).items() if extent != 1}
    large = [root for root in roots if math.prod(root.tensor.shape) == math.prod(shape)]
    first = _written(large[0], [variable(name) if name in loops else 0 for name in axes("a", shape)], inliner)
    loops, effects = split(loops, (first, *(_flat(root, loops, inliner) for root in large[1:])), {})

    def points() -> dict[str, Size]:
        """Return the loops that the largest reduction's result depends on. They become the nest's pointwise axes."""
        loads = _loads(effects)
        widest = max(loads, key=lambda load: estimate(math.prod(load.tensor.shape))).variables if loads else loops
        return {name: extent for name, extent in loops.items() if name in widest}

    small = [root for root in roots if root not in large]
    if any(math.prod(root.tensor.shape) != math.prod(points().values()) for root in small):
        return None
    loops, effects = split(loops, (*effects, *(_flat(root, points(), inliner) for root in small)), {})
    outer, only_result = points(), len(_loads(effects)) == 1 and len(points()) == len(loops)

    # Each reduction becomes a pass, after those that it reads.
    passes: list[tuple[dict[str, Size], tuple[Expr, ...]]] = []
    slots: dict[Expr, Expr] = {}
    copies: Counter[Expr] = Counter()

    def resolved(item: Tree, top: bool) -> Tree:
        """Return `item` with each load of a reduction replaced by a slot, and add the passes that fill those slots."""
        for load in _loads(item):
            if load not in slots:
                tensor = load.tensor
                copies[tensor] += 1
                fits = tensor not in inliner.opaque and _fits(load, outer, top and only_result, estimate, inliner.free)
                if copies[tensor] > 2 or not fits:
                    raise MustStore(tensor)
                pass_axes = axes(f"r{copies.total()}_", tensor.over)
                names = [*axes("i", tensor.shape), *axes("r", tensor.over)]
                term = substitute(
                    inliner.body(tensor), dict(zip(names, [*load.indices, *map(variable, pass_axes)], strict=True))
                )
                pass_axes, term = split(pass_axes, term, outer)
                term = resolved(term, top=False)
                slots[load] = slot(len(slots), load.dtype)
                passes.append(
                    ({n: e for n, e in pass_axes.items() if e != 1}, (fold(len(slots) - 1, tensor.kind, term),))
                )
        return rewrite(item, lambda node: node, slots)

    effects = resolved(effects, top=True)
    inner = {name: extent for name, extent in loops.items() if name not in outer}
    passes += [(inner, effects[: len(large)]), ({}, effects[len(large) :])]
    every_inner = {name: extent for pass_axes, _ in passes for name, extent in pass_axes.items()}
    outer, all_effects = split(outer, tuple(effects for _, effects in passes), every_inner)
    nest = Nest(outer, tuple(Pass(pass_axes, e) for (pass_axes, _), e in zip(passes, all_effects, strict=True) if e))
    return _hoisted(_joined(_in_pairs(normalised(nest, estimate))), len(slots))


def _written(root: Root, indices: Sequence[Size], inliner: Inliner) -> Expr:
    element = inliner.element(root.tensor, indices, computed=root.computed)
    return write(root.placement.buffer, root.placement.offset(indices), root.placement.stored(element))


def _flat(root: Root, loops: dict[str, Size], inliner: Inliner) -> Expr:
    """Return the write of a root whose elements, in row-major order, correspond to the points of `loops`."""
    return _written(
        root, unflatten(flatten(list(map(variable, loops)), list(loops.values())), root.tensor.shape), inliner
    )


def _loads(item: object) -> list[Expr]:
    return [node for node in nodes(item) if node.op == "load"]


def _fits(load: Expr, outer: dict[str, Size], alone: bool, estimate: SizeEstimate, free: Collection[Expr]) -> bool:
    """Return whether a reduction can be computed at each of the nest's points, with no result computed twice.

    `alone` says that the nest does nothing but finish this reduction.
    """
    tensor = load.tensor
    results = estimate(math.prod(tensor.shape))
    if tensor.op != "reduce" or load.variables != set(outer) or estimate(math.prod(outer.values())) > results:
        return False
    if any(node.op in ("load", "checked") for node in nodes(load.indices)):
        return False
    terms = estimate(math.prod(tensor.over))
    if is_product(tensor, free):
        return alone and all(stride(index, name) is not None for index in load.indices for name in outer)
    if alone:
        return True
    return terms * results < LONG if results < _FEW_RESULTS else terms < 16 * LONG


def _in_pairs(nest: Nest) -> Nest:
    """Unroll a last axis of two, as complex numbers and interleaved halves have, into two writes side by side."""
    name, extent = next(reversed(list(nest.axes.items())), ("", 0))
    if extent != 2 or len(nest.axes) < 2 or len(nest.passes) != 1 or nest.passes[0].axes:
        return nest
    rest = {axis: size for axis, size in nest.axes.items() if axis != name}
    effects = tuple(substitute(effect, {name: half}) for effect in nest.effects for half in (0, 1))
    return Nest(rest, (Pass({}, simplify(effects, ranges_of(rest))),))


def _joined(nest: Nest) -> Nest:
    """Merge each pass into an earlier one over the same axes, if the slots that it reads are ready by then."""
    passes: list[Pass] = []
    for current in nest.passes:
        needed = {node.slot for node in nodes(current.effects) if node.op == "slot"}
        filled = [any(e.op == "fold" and e.slot in needed for e in other.effects) for other in passes]
        ready = max((i + 1 for i, fills in enumerate(filled) if fills), default=0)
        same = [i for i in range(ready, len(passes)) if list(passes[i].axes.items()) == list(current.axes.items())]
        if same:
            passes[same[0]] = Pass(current.axes, passes[same[0]].effects + current.effects)
        else:
            passes.append(current)
    return Nest(nest.axes, tuple(passes))


def _hoisted(nest: Nest, slots: int) -> Nest:
    """Move what a pass computes from slots alone in front of it, into new slots that are numbered from `slots`."""
    passes: list[Pass] = []
    known: dict[Expr, Expr] = {}
    for current in nest.passes:
        inner, fresh = set(current.axes), []
        if inner:
            parents = [
                node for node in nodes(current.effects) if node.variables & inner or node.op in ("fold", "write")
            ]
            for node in (arg for parent in parents for arg in parent.args if isinstance(arg, Expr)):
                invariant = EVERY_POINT in node.variables and not node.variables & inner
                if invariant and node.op != "slot" and node not in known:
                    known[node] = slot(slots + len(known), node.dtype)
                    fresh.append(fold(known[node].slot, "set", node))
        if fresh:
            passes.append(Pass({}, tuple(fresh)))
        passes.append(Pass(current.axes, rewrite(current.effects, lambda node: node, known)))
    return Nest(nest.axes, tuple(passes))
