"""From a program to the nests that compute it, in order, and the scratch buffers between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.search_space.ir.access import accesses, common_split, contiguous_bytes
from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    index_atom,
    nodes,
    substitute,
    variable,
    variables_of,
)
from tilewright.search_space.ir.fusion import LONG, Root, fuse, is_product
from tilewright.search_space.ir.inlining import Inliner, MustStore, Placement
from tilewright.search_space.ir.nests import (
    AttentionNest,
    Nest,
    Pass,
    Product,
    fold,
    read,
    slot,
    write,
)
from tilewright.search_space.ir.products import attention_of, is_plain, product_of
from tilewright.search_space.ir.program import Program
from tilewright.search_space.ir.simplify import dense_strides, evaluate, flatten

_PARTS_PER_THREAD = 4
_COLUMN_TERMS, _COLUMN_ELEMENTS = 512, 1 << 18


Step = Nest | Product | AttentionNest


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    scratch: dict[str, tuple[str, Size]]  # each buffer's dtype and elements


@functools.lru_cache(maxsize=64)
def plan(program: Program, threads: int, products: bool = True) -> Plan:
    """One plan serves all tuned sizes, since they share their packed constants. The largest decides. Without
    `products`, a matrix product is a nest like any other."""
    planner = _Planner(program, threads, products)
    while True:
        try:
            return planner.attempt()
        except MustStore as needed:
            planner.store(needed.tensor)
        except RecursionError:
            raise InputError("the program's chain of stages is too long to fuse; split it in two") from None


class _Planner:
    def __init__(self, program: Program, threads: int, products: bool) -> None:
        self.program, self.threads, self.products = program, threads, products
        self.value = functools.cache(functools.partial(evaluate, values=program.hints(max(program.points))))
        self.constants = {operand.name for operand in program.inputs if operand.constant}
        self.outputs = [
            (r, Placement(o.name, o.tensor.strides)) for r, o in zip(program.results, program.outputs, strict=True)
        ]
        self.placements: dict[Expr, Placement] = {}
        self.scratch: dict[str, tuple[str, Size]] = {}

    def store(self, tensor: Expr) -> None:
        if tensor in self.placements:
            raise InputError(f"cannot schedule {tensor!r}: no loop nest computes it")
        output = next((placement for result, placement in self.outputs if result == tensor), None)
        self.placements[tensor] = output or Placement(f"t{len(self.placements)}", dense_strides(tensor.shape))

    def attempt(self) -> Plan:
        inliner = Inliner(self.placements, self.value)
        for node in self.program.nodes:  # in order, so that no call goes deep
            if node.op in ("compute", "reduce") and math.prod(node.shape) != 0:
                inliner.body(node)
        stored = [(node, self.placements[node], True) for node in self.program.nodes if node in self.placements]
        outputs = [
            (result, placement, False) for result, placement in self.outputs if self.placements.get(result) != placement
        ]
        outputs.sort(key=lambda root: -self.value(math.prod(root[0].shape)))
        names = {operand.name for operand in self.program.outputs}
        self.scratch = {h.buffer: (t.dtype, math.prod(t.shape)) for t, h, _ in stored if h.buffer not in names}

        groups: list[tuple[list[Root], Nest | AttentionNest]] = []
        for root in (root for root in (*stored, *outputs) if math.prod(root[0].shape) != 0):
            self._place(root, groups, inliner)
        return Plan(tuple(step for roots, nest in groups for step in self._steps(nest, roots, inliner)), self.scratch)

    def _place(self, root: Root, groups: list[tuple[list[Root], Nest | AttentionNest]], inliner: Inliner) -> None:
        """Into a nest that reads the same data, if one comes after all that it needs. Else into its own."""
        alone = attention_of(root, inliner) or fuse([root], inliner, self.value)
        assert alone
        needs = _buffers(alone, write=False) if isinstance(alone, Nest) else set()
        ready = max((i + 1 for i, (_, nest) in enumerate(groups) if needs & _buffers(nest, write=True)), default=0)
        for i, (roots, nest) in list(enumerate(groups))[ready:]:
            if isinstance(nest, Nest) and needs & _buffers(nest, write=False) and self._may_share(roots[0][0], root[0]):
                try:
                    both = fuse([*roots, root], inliner, self.value)
                except MustStore:
                    continue
                if both and _divisions(both) <= _divisions(nest) + _divisions(alone):
                    groups[i] = [*roots, root], both
                    return
        groups.append(([root], alone))

    def _may_share(self, first: Expr, other: Expr) -> bool:
        shapes = [list(map(self.value, tensor.shape)) for tensor in (first, other)]
        return math.prod(shapes[0]) > math.prod(shapes[1]) or common_split(*shapes) is not None

    def _steps(self, nest: Nest | AttentionNest, roots: list[Root], inliner: Inliner) -> Iterator[Step]:
        if isinstance(nest, AttentionNest):
            yield nest
            return
        product = product_of(nest, self.constants, self.value) if self.products else None
        if product and not is_plain(product):
            self._store_left_side(product, roots, inliner)
        if product and is_plain(product):
            yield product
        else:
            yield from self._in_parts(nest)

    def _store_left_side(self, product: Product, roots: list[Root], inliner: Inliner) -> None:
        """The micro-kernel reads its left side from memory, so what computes that side is stored first."""
        wanted = {access.buffer for access in accesses([product.lhs])}
        for tensor, _, own in roots:
            element = inliner.element(tensor, [0] * len(tensor.shape), computed=own)
            for reduction in (node.tensor for node in nodes(element) if node.op == "load" and is_product(node.tensor)):
                for side in (side.tensor for side in reduction.body.args if side.op == "load"):
                    computed = side.op == "compute" and side not in self.placements
                    if computed and {access.buffer for access in accesses([inliner.body(side)])} == wanted:
                        raise MustStore(side)

    def _in_parts(self, nest: Nest) -> list[Nest]:
        """A nest that only reduces, with few results or with its results side by side in memory, first
        reduces parts of its terms."""
        first, rest = nest.passes[0], nest.passes[1:]
        if not first.axes or any(each.axes for each in rest) or any(e.op != "fold" for e in first.effects):
            return [nest]
        results, terms = (self.value(math.prod(axes.values())) for axes in (nest.axes, first.axes))
        scores = contiguous_bytes(
            accesses(first.effects), {n: self.value(e) for n, e in {**nest.axes, **first.axes}.items()}
        )
        columns = max(scores, key=scores.__getitem__) in nest.axes
        few = results < _PARTS_PER_THREAD * self.threads and results * terms >= LONG
        if not (
            few or terms >= 16 * LONG or (columns and terms >= _COLUMN_TERMS and results * terms >= _COLUMN_ELEMENTS)
        ):
            return [nest]

        parts = max(self.threads * (1 if columns else _PARTS_PER_THREAD), terms // LONG)
        axis = next((n for n, e in first.axes.items() if self.value(e) >= 4 * parts), None)
        axis = axis or max(first.axes, key=lambda name: self.value(first.axes[name]))
        extent, length = first.axes[axis], -(-self.value(first.axes[axis]) // parts)
        length += -length % 64 if length > 256 else 0
        count, part = index_atom("quotient", extent + (length - 1), length), variable("part")
        inner = {
            **first.axes,
            axis: length if extent == count * length else index_atom("least", extent - part * length, length),
        }
        folds = substitute(first.effects, {axis: part * length + variable(axis)})

        writes, again = [], []
        offset = flatten([part, *map(variable, nest.axes)], [count, *nest.axes.values()])
        for number, kind, term in (effect.args for effect in folds):
            buffer = f"parts{len(self.scratch)}"
            self.scratch[buffer] = term.dtype, count * math.prod(nest.axes.values())
            writes.append(write(buffer, offset, slot(number, term.dtype)))
            again.append(fold(number, kind, read(buffer, substitute(offset, {"part": variable("r0")}), term.dtype)))
        return [
            Nest({"part": count, **nest.axes}, (Pass(inner, folds), Pass({}, tuple(writes)))),
            Nest(nest.axes, (Pass({"r0": count}, tuple(again)), *rest)),
        ]


def _buffers(nest: Nest | AttentionNest, write: bool) -> set[str]:
    return {access.buffer for access in accesses(nest.expressions) if access.write == write}


def _divisions(nest: Nest | AttentionNest) -> int:
    return sum(node.op in ("quotient", "remainder") and bool(variables_of(node)) for node in nodes(nest.effects))
