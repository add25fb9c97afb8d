"""From a program to the nests that compute it, in order, and the scratch buffers between them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.search_space.contraction import Contraction
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.access import accesses, common_split, contiguous_bytes, stride
from tilewright.search_space.ir.expressions import (
    TENSORS,
    Expr,
    Size,
    below,
    cast,
    index_atom,
    nodes,
    select,
    substitute,
    variable,
    variables_of,
)
from tilewright.search_space.ir.nests import AttentionNest, Nest, Pass, fold, read, slot, write
from tilewright.search_space.ir.program import Program
from tilewright.search_space.ir.ranges import narrowed
from tilewright.search_space.ir.simplify import evaluate, flatten
from tilewright.search_space.passes import sliding, winograd
from tilewright.search_space.passes.borders import with_borders_apart
from tilewright.search_space.passes.canonicalize import with_simple_extents
from tilewright.search_space.passes.constant_stages import with_constant_stages
from tilewright.search_space.passes.fusion import LONG, Root, fuse, is_product
from tilewright.search_space.passes.inlining import Inliner, MustStore, Placement
from tilewright.search_space.passes.matching import (
    attention_of,
    contraction_of,
    is_in_memory,
    on_bytes,
    reads_constants,
)
from tilewright.search_space.passes.placement import scratch_placement
from tilewright.search_space.passes.winograd_transforms import POINTS

DIRECT = "direct"
# How much further than a direct sum each other algorithm may lie from the exact result. F(4 × 4) rounds about three
# times as coarsely, and does so by the size of a whole tile, while an output at the border has a tighter bound.
ERROR_GROWTH = {"winograd2": 1, "winograd4": 4}
_PARTS_PER_THREAD = 4
_COLUMN_TERMS, _COLUMN_ELEMENTS = 512, 1 << 18

Step = Nest | Contraction | AttentionNest | sliding.SlidingSum
_Fused = Nest | AttentionNest | sliding.SlidingSum | winograd.Transformed


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    scratch: dict[str, tuple[str, Size]]  # each buffer's dtype and elements


def plans(program: Program, threads: int) -> dict[str, Plan]:
    """One for each algorithm that can compute the program on a CPU."""
    constants = {operand.name for operand in program.inputs if operand.constant}
    tiles = POINTS if any(winograd.window_of(node, constants) for node in program.nodes) else ()
    found = {DIRECT: plan(program, threads)}
    for tile in tiles:
        with contextlib.suppress(InputError):  # some convolution is read in a way that its transform cannot store
            found[f"winograd{tile}"] = plan(program, threads, tile=tile)
    return found


@functools.lru_cache(maxsize=64)
def plan(program: Program, threads: int, contractions: bool = True, tile: int = 0) -> Plan:
    """One plan serves all tuned sizes, since they share their packed constants. The largest decides. Without
    `contractions`, a matrix product is a nest like any other. `tile` is Winograd's."""
    planner = _Planner(with_simple_extents(program), threads, contractions, tile)
    while True:
        try:
            return planner.attempt()
        except MustStore as needed:
            planner.store(needed.tensor)
        except RecursionError:
            raise InputError("the program's chain of stages is too long to fuse; split it in two") from None


class _Planner:
    def __init__(self, program: Program, threads: int, contractions: bool, tile: int) -> None:
        self.program, self.threads, self.contractions, self.tile = program, threads, contractions, tile
        self.value = functools.cache(functools.partial(evaluate, values=program.hints(max(program.points))))
        self.constants = {operand.name for operand in program.inputs if operand.constant}
        self.outputs = [
            (result, Placement(output.name, output.tensor.strides, result.dtype))
            for result, output in zip(program.results, program.outputs, strict=True)
        ]
        self.free = self._free_tensors() if contractions and self.constants else set()
        found = ((node, winograd.window_of(node, self.constants)) for node in program.nodes if tile)
        self.windows = {node: window for node, window in found if window}
        sums = ((node, sliding.depthwise_of(node)) for node in program.nodes if contractions)
        self.depthwise = {node: each for node, each in sums if each}
        self.placements: dict[Expr, Placement] = {}
        self.scratch: dict[str, tuple[str, Size]] = {}
        self._left_sides: set[Expr] = set()

    def _free_tensors(self) -> set[Expr]:
        """Those from which a side of a product is computed pointwise, out of constants alone."""
        products = (n for n in self.program.nodes if n.op == "reduce" and (n.kind, n.body.op) == ("sum", "mul"))
        sides = (side for n in products for side in n.body.args if tensors.is_computed_from(side, self.constants))
        sources = ({node for node in nodes(side, into_tensors=True) if node.op in TENSORS} for side in sides)
        return set().union(*(own for own in sources if all(node.op in ("input", "compute") for node in own)))

    def store(self, tensor: Expr) -> None:
        if tensor in self.placements:
            raise InputError(f"cannot schedule {tensor!r}: no loop nest computes it")
        output = next((placement for result, placement in self.outputs if result == tensor), None)
        window, name = self.windows.get(tensor), f"t{len(self.placements)}"
        if window:
            self.placements[tensor] = Placement.dense(name, tensor, int(window.filter[1:]))
        elif tensor in self.depthwise and not output:
            self.placements[tensor] = Placement.dense(name, tensor, *self.depthwise[tensor].filters)
        elif output or not self.contractions or tensor.op != "compute":
            self.placements[tensor] = output or Placement.dense(name, tensor)
        elif channels := [each.channel for each in self.depthwise.values() if each.step.image.tensor == tensor]:
            dtype = narrowed(self.inliner.body(tensor)).dtype
            self.placements[tensor] = Placement.dense(name, tensor, channels[0], dtype=dtype)
        else:
            left, body = tensor in self._left_sides, self.inliner.body(tensor)
            self.placements[tensor] = scratch_placement(name, tensor, body, self.program, left, self.value)

    def attempt(self) -> Plan:
        self.inliner = inliner = Inliner(self.placements, self.value, self.free, {*self.windows, *self.depthwise})
        for node in self.program.nodes:  # in order, so that no call goes deep
            if node.op in ("compute", "reduce") and math.prod(node.shape) != 0 and node not in inliner.opaque:
                inliner.body(node)
        stored = [(node, self.placements[node], True) for node in self.program.nodes if node in self.placements]
        outputs = [(result, own, False) for result, own in self.outputs if self.placements.get(result) != own]
        outputs.sort(key=lambda root: -self.value(math.prod(root[0].shape)))
        names = {operand.name for operand in self.program.outputs}
        self.scratch = {p.buffer: (p.dtype, math.prod(t.shape)) for t, p, _ in stored if p.buffer not in names}

        groups: list[tuple[list[Root], _Fused]] = []
        for root in (root for root in (*stored, *outputs) if math.prod(root[0].shape) != 0):
            self._place(root, groups)
        steps = [step for roots, nest in groups for step in self._steps(nest, roots)]
        return Plan(self._with_tables_filled(with_constant_stages(steps, self.constants)), self.scratch)

    def _with_tables_filled(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """Give each table that `bind` cannot pack a scratch buffer, and a nest before its first reader."""
        unpacked = (step for step in steps if isinstance(step, Contraction) and step.source is None)
        waiting = {table.buffer: table for step in unpacked for table in step.tables}
        self.scratch |= {name: ("float32", table.elements) for name, table in waiting.items()}
        ordered: list[Step] = []
        for step in steps:
            if waiting and isinstance(step, Nest):
                ordered += (waiting.pop(name).as_nest() for name in sorted(_buffers(step, write=False) & set(waiting)))
            ordered.append(step)
        return tuple(ordered)

    def _place(self, root: Root, groups: list[tuple[list[Root], _Fused]]) -> None:
        """Into a nest that reads the same data, if one comes after all that it needs. Else into its own."""
        inliner = self.inliner
        alone: _Fused | None = (
            attention_of(root, inliner)
            or sliding.sliding_sum(root, self.depthwise, inliner)
            or winograd.transformed(root, self.windows, self.tile, inliner)
        )
        alone = alone or fuse([root], inliner, self.value)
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

    def _steps(self, nest: _Fused, roots: list[Root]) -> Sequence[Step]:
        if isinstance(nest, winograd.Transformed):
            self.scratch |= nest.scratch
            return nest.steps
        if isinstance(nest, AttentionNest | sliding.SlidingSum):
            return [nest]
        if not (found := self.contractions and contraction_of(nest, self.constants, self.value)):
            inner = self.contractions and [placement.buffer in self.scratch for _, placement, _ in roots] == [True]
            return self._in_parts(with_borders_apart(nest) if inner else nest)
        if not is_in_memory(found):
            self._store_left_side(found, roots)
        return [self._in_words(on_bytes(found))]

    def _in_words(self, found: Contraction) -> Contraction:
        """Short rows of a window of codes are lengthened to whole words, and so need no staging. What lies past their
        end meets weights of 0."""
        *outer, last = found.depth
        run, lhs = found.depth[last], found.lhs
        own = lhs.op == "read" and lhs.dtype == "uint8" and lhs.buffer in self.scratch and stride(lhs.offset, last) == 1
        if not (outer and own and isinstance(run, int) and run % 4 and reads_constants(found.rhs, self.constants)):
            return found
        dtype, elements = self.scratch[lhs.buffer]
        self.scratch[lhs.buffer] = dtype, elements + 3
        rhs = substitute(found.rhs, {last: index_atom("least", variable(last), run - 1)})
        rhs = select(below(variable(last), run), rhs, cast(0, rhs.dtype))
        return dataclasses.replace(found, depth={**found.depth, last: run + -run % 4}, rhs=rhs)

    def _store_left_side(self, found: Contraction, roots: list[Root]) -> None:
        """A left side that is a tensor of its own is computed once. Each task would compute any other for itself."""
        wanted, inliner = {access.buffer for access in accesses([found.lhs])}, self.inliner
        for tensor, _, own in roots:
            element = inliner.element(tensor, [0] * len(tensor.shape), computed=own)
            for product in (n.tensor for n in nodes(element) if n.op == "load" and is_product(n.tensor, self.free)):
                for side in (node.tensor for node in nodes(product.body) if node.op == "load"):
                    computed = side.op == "compute" and side not in self.placements
                    if computed and {access.buffer for access in accesses([inliner.body(side)])} == wanted:
                        self._left_sides.add(side)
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


def _buffers(nest: _Fused, write: bool) -> set[str]:
    return {access.buffer for access in accesses(nest.expressions) if access.write == write}


def _divisions(nest: _Fused) -> int:
    return sum(node.op in ("quotient", "remainder") and bool(variables_of(node)) for node in nodes(nest.expressions))
