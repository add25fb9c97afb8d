"""The planner turns a program into the steps that compute it, in order, and the scratch buffers between them."""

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
from tilewright.search_space.ir.simplify import estimator, flatten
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

ProgramStep = Nest | Contraction | AttentionNest | sliding.SlidingSum
_Fused = Nest | AttentionNest | sliding.SlidingSum | winograd.Transformed


@dataclass(frozen=True)
class ProgramPlan:
    """The steps that compute a program, in order, and the scratch buffers between them."""

    steps: tuple[ProgramStep, ...]
    scratch: dict[str, tuple[str, Size]]  # each buffer's dtype and elements


def plans(program: Program, threads: int) -> dict[str, ProgramPlan]:
    """Return a plan for each algorithm that can compute the program on a CPU."""
    constants = {operand.name for operand in program.inputs if operand.constant}
    tiles = POINTS if any(winograd.window_of(node, constants) for node in program.nodes) else ()
    by_algorithm = {DIRECT: plan(program, threads)}
    for tile in tiles:
        with contextlib.suppress(InputError):  # some convolution is read in a way that its transform cannot store
            by_algorithm[f"winograd{tile}"] = plan(program, threads, tile=tile)
    return by_algorithm


@functools.lru_cache(maxsize=64)
def plan(program: Program, threads: int, contractions: bool = True, tile: int = 0) -> ProgramPlan:
    """Plan a program. All its tuned sizes share one plan, since they share their packed constants; the largest decides.

    Args:
        contractions: If False, a matrix product is a nest like any other.
        tile: The side of a tile of Winograd's algorithm, or 0 for direct sums.
    """
    planner = _Planner(with_simple_extents(program), threads, contractions, tile)
    while True:
        try:
            return planner.attempt()
        except MustStore as needed:
            planner.store(needed.tensor)
        except RecursionError:
            raise InputError("the program's chain of stages is too long to fuse; split it in two") from None


class _Planner:
    """The planner starts with everything inlined, and stores each tensor for which an attempt raises `MustStore`."""

    def __init__(self, program: Program, threads: int, contractions: bool, tile: int) -> None:
        """Place the outputs, and find the nodes that match a Winograd window or a depthwise convolution."""
        self.program, self.threads, self.contractions, self.tile = program, threads, contractions, tile
        self.estimate = estimator(program.hints(max(program.points)))
        self.constants = {operand.name for operand in program.inputs if operand.constant}
        self.outputs = [
            (result, Placement(output.name, output.tensor.strides, result.dtype))
            for result, output in zip(program.results, program.outputs, strict=True)
        ]
        self.free = self._free_tensors() if contractions and self.constants else set()
        windows = ((node, winograd.window_of(node, self.constants)) for node in program.nodes if tile)
        self.windows = {node: window for node, window in windows if window}
        sums = ((node, sliding.depthwise_of(node)) for node in program.nodes if contractions)
        self.depthwise = {node: match for node, match in sums if match}
        self.placements: dict[Expr, Placement] = {}
        self.scratch: dict[str, tuple[str, Size]] = {}
        self._left_sides: set[Expr] = set()

    def _free_tensors(self) -> set[Expr]:
        """Return the tensors from which a side of a product is computed pointwise, out of constants alone."""
        products = (n for n in self.program.nodes if n.op == "reduce" and (n.kind, n.body.op) == ("sum", "mul"))
        sides = (side for n in products for side in n.body.args if tensors.is_computed_from(side, self.constants))
        sources = ({node for node in nodes(side, into_tensors=True) if node.op in TENSORS} for side in sides)
        return set().union(
            *(side_tensors for side_tensors in sources if all(node.op in ("input", "compute") for node in side_tensors))
        )

    def store(self, tensor: Expr) -> None:
        """Give a tensor a buffer, in the order of axes that suits the step that writes or reads it."""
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
        elif channels := [match.channel for match in self.depthwise.values() if match.step.image.tensor == tensor]:
            dtype = narrowed(self.inliner.body(tensor)).dtype
            self.placements[tensor] = Placement.dense(name, tensor, channels[0], dtype=dtype)
        else:
            left, body = tensor in self._left_sides, self.inliner.body(tensor)
            self.placements[tensor] = scratch_placement(name, tensor, body, self.program, left, self.estimate)

    def attempt(self) -> ProgramPlan:
        """Return the plan for the present placements, or raise `MustStore` for a tensor that still needs a buffer."""
        self.inliner = inliner = Inliner(self.placements, self.estimate, self.free, {*self.windows, *self.depthwise})
        for node in self.program.nodes:  # in order, so that no call goes deep
            if node.op in ("compute", "reduce") and math.prod(node.shape) != 0 and node not in inliner.opaque:
                inliner.body(node)
        stored = [Root(node, self.placements[node], True) for node in self.program.nodes if node in self.placements]
        outputs = [
            Root(result, buffer, False) for result, buffer in self.outputs if self.placements.get(result) != buffer
        ]
        outputs.sort(key=lambda root: -self.estimate(math.prod(root.tensor.shape)))
        names = {operand.name for operand in self.program.outputs}
        self.scratch = {
            placement.buffer: (placement.dtype, math.prod(tensor.shape))
            for tensor, placement, _ in stored
            if placement.buffer not in names
        }

        groups: list[tuple[list[Root], _Fused]] = []
        for root in (root for root in (*stored, *outputs) if math.prod(root.tensor.shape) != 0):
            self._add_root(root, groups)
        steps = [step for roots, nest in groups for step in self._steps(nest, roots)]
        return ProgramPlan(self._with_tables_filled(with_constant_stages(steps, self.constants)), self.scratch)

    def _with_tables_filled(self, steps: Sequence[ProgramStep]) -> tuple[ProgramStep, ...]:
        """Give each table that `bind` cannot pack a scratch buffer, and a nest before its first reader."""
        unpacked = (step for step in steps if isinstance(step, Contraction) and step.source is None)
        waiting = {table.buffer: table for step in unpacked for table in step.tables}
        self.scratch |= {name: ("float32", table.elements) for name, table in waiting.items()}
        ordered: list[ProgramStep] = []
        for step in steps:
            if waiting and isinstance(step, Nest):
                ordered += (waiting.pop(name).as_nest() for name in sorted(_buffers(step, write=False) & set(waiting)))
            ordered.append(step)
        return tuple(ordered)

    def _add_root(self, root: Root, groups: list[tuple[list[Root], _Fused]]) -> None:
        """Add a root to a nest that reads the same data and comes after all that the root needs, or to a new one."""
        inliner = self.inliner
        alone: _Fused | None = (
            attention_of(root, inliner)
            or sliding.sliding_sum(root, self.depthwise, inliner)
            or winograd.transformed(root, self.windows, self.tile, inliner)
        )
        alone = alone or fuse([root], inliner, self.estimate)
        assert alone
        needs = _buffers(alone, write=False) if isinstance(alone, Nest) else set()
        ready = max((i + 1 for i, (_, nest) in enumerate(groups) if needs & _buffers(nest, write=True)), default=0)
        for i, (roots, nest) in list(enumerate(groups))[ready:]:
            if (
                isinstance(nest, Nest)
                and needs & _buffers(nest, write=False)
                and self._may_share(roots[0].tensor, root.tensor)
            ):
                try:
                    both = fuse([*roots, root], inliner, self.estimate)
                except MustStore:
                    continue
                if both and _divisions(both) <= _divisions(nest) + _divisions(alone):
                    groups[i] = [*roots, root], both
                    return
        groups.append(([root], alone))

    def _may_share(self, first: Expr, other: Expr) -> bool:
        shapes = [list(map(self.estimate, tensor.shape)) for tensor in (first, other)]
        return math.prod(shapes[0]) > math.prod(shapes[1]) or common_split(*shapes) is not None

    def _steps(self, nest: _Fused, roots: list[Root]) -> Sequence[ProgramStep]:
        """Return the steps that compute a fused nest: as a contraction if it is one, and else as loops."""
        if isinstance(nest, winograd.Transformed):
            self.scratch |= nest.scratch
            return nest.steps
        if isinstance(nest, AttentionNest | sliding.SlidingSum):
            return [nest]
        product = contraction_of(nest, self.constants, self.estimate) if self.contractions else None
        if product is None:
            if self.contractions and len(roots) == 1 and roots[0].placement.buffer in self.scratch:
                nest = with_borders_apart(nest)
            return self._in_parts(nest)
        if not is_in_memory(product):
            self._store_left_side(product, roots)
        return [self._in_words(on_bytes(product))]

    def _in_words(self, product: Contraction) -> Contraction:
        """Lengthen the short rows of a window of codes to whole 32-bit words, so that they need no staging.

        What lies past a row's end meets weights of 0.
        """
        *outer, last = product.depth
        run, lhs = product.depth[last], product.lhs
        in_scratch = (
            lhs.op == "read" and lhs.dtype == "uint8" and lhs.buffer in self.scratch and stride(lhs.offset, last) == 1
        )
        if not (
            outer and in_scratch and isinstance(run, int) and run % 4 and reads_constants(product.rhs, self.constants)
        ):
            return product
        dtype, elements = self.scratch[lhs.buffer]
        self.scratch[lhs.buffer] = dtype, elements + 3
        rhs = substitute(product.rhs, {last: index_atom("least", variable(last), run - 1)})
        rhs = select(below(variable(last), run), rhs, cast(0, rhs.dtype))
        return dataclasses.replace(product, depth={**product.depth, last: run + -run % 4}, rhs=rhs)

    def _store_left_side(self, contraction: Contraction, roots: list[Root]) -> None:
        """Raise `MustStore` if the left side is a tensor of its own, so that it is computed once for all tasks."""
        wanted, inliner = {access.buffer for access in accesses([contraction.lhs])}, self.inliner
        for tensor, _, is_computed in roots:
            element = inliner.element(tensor, [0] * len(tensor.shape), computed=is_computed)
            for product in (n.tensor for n in nodes(element) if n.op == "load" and is_product(n.tensor, self.free)):
                for side in (node.tensor for node in nodes(product.body) if node.op == "load"):
                    computed = side.op == "compute" and side not in self.placements
                    if computed and {access.buffer for access in accesses([inliner.body(side)])} == wanted:
                        self._left_sides.add(side)
                        raise MustStore(side)

    def _in_parts(self, nest: Nest) -> list[Nest]:
        """Split a long reduction into two nests: one reduces parts of the terms, and the other combines the parts.

        This applies to a nest that only reduces, and has few results, very many terms, or its results side by side in
        memory.
        """
        first, rest = nest.passes[0], nest.passes[1:]
        if not first.axes or any(later.axes for later in rest) or any(e.op != "fold" for e in first.effects):
            return [nest]
        results, terms = (self.estimate(math.prod(axes.values())) for axes in (nest.axes, first.axes))
        scores = contiguous_bytes(
            accesses(first.effects), {n: self.estimate(e) for n, e in {**nest.axes, **first.axes}.items()}
        )
        columns = max(scores, key=scores.__getitem__) in nest.axes
        few = results < _PARTS_PER_THREAD * self.threads and results * terms >= LONG
        if not (
            few or terms >= 16 * LONG or (columns and terms >= _COLUMN_TERMS and results * terms >= _COLUMN_ELEMENTS)
        ):
            return [nest]

        parts = max(self.threads * (1 if columns else _PARTS_PER_THREAD), terms // LONG)
        axis = next((n for n, e in first.axes.items() if self.estimate(e) >= 4 * parts), None)
        axis = axis or max(first.axes, key=lambda name: self.estimate(first.axes[name]))
        extent, length = first.axes[axis], -(-self.estimate(first.axes[axis]) // parts)
        length += -length % 64 if length > 256 else 0
        count, part = index_atom("quotient", extent + (length - 1), length), variable("part")
        inner = {
            **first.axes,
            axis: length if extent == count * length else index_atom("least", extent - part * length, length),
        }
        folds = substitute(first.effects, {axis: part * length + variable(axis)})

        writes, combining = [], []
        offset = flatten([part, *map(variable, nest.axes)], [count, *nest.axes.values()])
        for number, kind, term in (effect.args for effect in folds):
            buffer = f"parts{len(self.scratch)}"
            self.scratch[buffer] = term.dtype, count * math.prod(nest.axes.values())
            writes.append(write(buffer, offset, slot(number, term.dtype)))
            combining.append(fold(number, kind, read(buffer, substitute(offset, {"part": variable("r0")}), term.dtype)))
        return [
            Nest({"part": count, **nest.axes}, (Pass(inner, folds), Pass({}, tuple(writes)))),
            Nest(nest.axes, (Pass({"r0": count}, tuple(combining)), *rest)),
        ]


def _buffers(nest: _Fused, write: bool) -> set[str]:
    return {access.buffer for access in accesses(nest.expressions) if access.write == write}


def _divisions(nest: _Fused) -> int:
    """Count the divisions of loop variables in a nest's indices."""
    return sum(node.op in ("quotient", "remainder") and bool(variables_of(node)) for node in nodes(nest.expressions))
