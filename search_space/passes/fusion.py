"""One loop nest for some of a program's tensors, with the reductions that they read computed inside it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import Expr, Size, nodes, rewrite, substitute, variable
from tilewright.search_space.ir.nests import EVERY_POINT, Nest, Pass, fold, normalised, slot, split, write
from tilewright.search_space.ir.simplify import flatten, ranges_of, simplify, unflatten
from tilewright.search_space.ir.tensors import axes
from tilewright.search_space.passes.inlining import Inliner, MustStore, Placement

Root = tuple[Expr, Placement, bool]  # a tensor, where it goes, and whether that is its own placement

# A reduction of this many terms gets a nest of its own, in which it is cut into parts: for threads to
# share, and so that a float32 sum does not grow until its terms are lost.
LONG = 1 << 16
_FEW_RESULTS = 8


def is_product(tensor: Expr, free: Collection[Expr] = ()) -> bool:
    """Whether it sums the products of two tensors, each of which has an axis that the other lacks. A side that `bind`
    computes from `free` tensors may have all of them."""
    if (
        tensor.op != "reduce"
        or (tensor.kind, tensor.body.op) != ("sum", "mul")
        or tensor.dtype not in ("float32", "int32")
    ):
        return False
    a, b = tensor.body.args
    if not all(any(name[0] == "r" for name in side.variables) for side in (a, b)):
        return False
    own = [x for x, y in ((a, b), (b, a)) if any(name[0] == "i" for name in x.variables - y.variables)]
    return len(own) == 2 or any((loads := _loads(x)) and all(load.tensor in free for load in loads) for x in own)


def fuse(roots: Sequence[Root], inliner: Inliner, value: Callable[[Size], int]) -> Nest | None:
    """The first root is the largest. None if the others do not fit its axes."""
    shape = roots[0][0].shape
    loops = {name: extent for name, extent in axes("a", shape).items() if extent != 1}
    large = [root for root in roots if math.prod(root[0].shape) == math.prod(shape)]
    first = _written(large[0], [variable(name) if name in loops else 0 for name in axes("a", shape)], inliner)
    loops, effects = split(loops, (first, *(_flat(root, loops, inliner) for root in large[1:])), {})

    def points() -> dict[str, Size]:
        loads = _loads(effects)
        widest = max(loads, key=lambda load: value(math.prod(load.tensor.shape))).variables if loads else loops
        return {name: extent for name, extent in loops.items() if name in widest}

    small = [root for root in roots if root not in large]
    if any(math.prod(root[0].shape) != math.prod(points().values()) for root in small):
        return None
    loops, effects = split(loops, (*effects, *(_flat(root, points(), inliner) for root in small)), {})
    outer, only_result = points(), len(_loads(effects)) == 1 and len(points()) == len(loops)

    # Each reduction becomes a pass, after those that it reads.
    passes: list[tuple[dict[str, Size], Any]] = []
    slots: dict[Expr, Expr] = {}
    copies: Counter[Expr] = Counter()

    def resolved(item: Any, top: bool) -> Any:
        for load in _loads(item):
            if load not in slots:
                tensor = load.tensor
                copies[tensor] += 1
                fits = tensor not in inliner.opaque and _fits(load, outer, top and only_result, value, inliner.free)
                if copies[tensor] > 2 or not fits:
                    raise MustStore(tensor)
                own = axes(f"r{copies.total()}_", tensor.over)
                names = [*axes("i", tensor.shape), *axes("r", tensor.over)]
                term = substitute(
                    inliner.body(tensor), dict(zip(names, [*load.indices, *map(variable, own)], strict=True))
                )
                own, term = split(own, term, outer)
                term = resolved(term, top=False)
                slots[load] = slot(len(slots), load.dtype)
                passes.append(({n: e for n, e in own.items() if e != 1}, (fold(len(slots) - 1, tensor.kind, term),)))
        return rewrite(item, lambda node: node, slots)

    effects = resolved(effects, top=True)
    inner = {name: extent for name, extent in loops.items() if name not in outer}
    passes += [(inner, effects[: len(large)]), ({}, effects[len(large) :])]
    every_inner = {name: extent for own, _ in passes for name, extent in own.items()}
    outer, all_effects = split(outer, tuple(effects for _, effects in passes), every_inner)
    nest = Nest(outer, tuple(Pass(own, e) for (own, _), e in zip(passes, all_effects, strict=True) if e))
    return _hoisted(_joined(_in_pairs(normalised(nest, value))), len(slots))


def _written(root: Root, indices: Sequence[Size], inliner: Inliner) -> Expr:
    tensor, placement, own = root
    return write(
        placement.buffer, placement.offset(indices), placement.stored(inliner.element(tensor, indices, computed=own))
    )


def _flat(root: Root, loops: dict[str, Size], inliner: Inliner) -> Expr:
    return _written(root, unflatten(flatten(list(map(variable, loops)), list(loops.values())), root[0].shape), inliner)


def _loads(item: Any) -> list[Expr]:
    return [node for node in nodes(item) if node.op == "load"]


def _fits(
    load: Expr, outer: dict[str, Size], alone: bool, value: Callable[[Size], int], free: Collection[Expr]
) -> bool:
    """Whether a reduction can be computed at each of the nest's points, and none twice."""
    tensor = load.tensor
    results = value(math.prod(tensor.shape))
    if tensor.op != "reduce" or load.variables != set(outer) or value(math.prod(outer.values())) > results:
        return False
    if any(node.op in ("load", "checked") for node in nodes(load.indices)):
        return False
    terms = value(math.prod(tensor.over))
    if is_product(tensor, free):
        return alone and all(stride(index, name) is not None for index in load.indices for name in outer)
    return alone or terms * (results if results < _FEW_RESULTS else 1) < LONG * (1 if results < _FEW_RESULTS else 16)


def _in_pairs(nest: Nest) -> Nest:
    """A last axis of two, as complex numbers and interleaved halves have, becomes two writes side by side."""
    name, extent = next(reversed(list(nest.axes.items())), ("", 0))
    if extent != 2 or len(nest.axes) < 2 or len(nest.passes) != 1 or nest.passes[0].axes:
        return nest
    rest = {axis: size for axis, size in nest.axes.items() if axis != name}
    effects = tuple(substitute(effect, {name: half}) for effect in nest.effects for half in (0, 1))
    return Nest(rest, (Pass({}, simplify(effects, ranges_of(rest))),))


def _joined(nest: Nest) -> Nest:
    """A pass joins an earlier one over the same axes, if the slots that it reads are ready by then."""
    passes: list[Pass] = []
    for each in nest.passes:
        needed = {node.slot for node in nodes(each.effects) if node.op == "slot"}
        filled = [any(e.op == "fold" and e.slot in needed for e in other.effects) for other in passes]
        ready = max((i + 1 for i, fills in enumerate(filled) if fills), default=0)
        same = [i for i in range(ready, len(passes)) if list(passes[i].axes.items()) == list(each.axes.items())]
        if same:
            passes[same[0]] = Pass(each.axes, passes[same[0]].effects + each.effects)
        else:
            passes.append(each)
    return Nest(nest.axes, tuple(passes))


def _hoisted(nest: Nest, slots: int) -> Nest:
    """What a pass computes from slots alone is computed before it, into a slot."""
    passes: list[Pass] = []
    known: dict[Expr, Expr] = {}
    for each in nest.passes:
        inner, fresh = set(each.axes), []
        parents = [node for node in nodes(each.effects) if node.variables & inner or node.op in ("fold", "write")]
        for node in (arg for parent in parents for arg in parent.args if isinstance(arg, Expr)) if inner else ():
            if EVERY_POINT in node.variables and not node.variables & inner and node.op != "slot" and node not in known:
                known[node] = slot(slots + len(known), node.dtype)
                fresh.append(fold(known[node].slot, "set", node))
        passes += [Pass({}, tuple(fresh))] if fresh else []
        passes.append(Pass(each.axes, rewrite(each.effects, lambda node: node, known)))
    return Nest(nest.axes, tuple(passes))
