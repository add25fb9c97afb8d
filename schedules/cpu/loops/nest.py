"""The kernel of a plain loop nest. Threads share items, which are tiles of the pointwise axes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping

from tvm import tirx

from tilewright.schedules.cpu.emit import Memory, TirExpr, digits, fold_lanes, let, loop, minimum, opaque, tasks, when
from tilewright.schedules.cpu.loops.arithmetic import computed, converted
from tilewright.schedules.cpu.loops.spill_branches import by_marks
from tilewright.schedules.cpu.loops.sweeps import Effects, Span, sweep, sweep_rows
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.search_space.cpu.blocking import share
from tilewright.search_space.cpu.loops import INNER, LoopSpace
from tilewright.search_space.cpu.repair import RepairSpace
from tilewright.search_space.ir.access import accesses
from tilewright.search_space.ir.expressions import (
    REALS,
    Expr,
    nodes,
    rewrite,
    symbol,
    variable,
)
from tilewright.search_space.ir.nests import Axes, Pass, read, write
from tilewright.search_space.ir.program import cost
from tilewright.search_space.ir.simplify import flatten
from tilewright.search_space.ir.tensors import REDUCTIONS, identity
from tilewright.search_space.space import Knobs

# A reduction of up to this many instructions is unrolled whole, as a pooling window is.
_WINDOW = 250


def emit_loops(scope: Scope, space: LoopSpace, knobs: Knobs) -> None:
    _Nest(space, knobs).emit(scope)


def emit_repair(scope: Scope, space: RepairSpace, _: Knobs) -> None:
    """Emit a repair. The calling thread scans the flags, so that no other thread is woken unless one is set."""
    repair, any_set = space.repair, Memory.stack("uint8", 1)
    any_set.store(0, tirx.const(0, "uint8"))
    with loop(0, scope.index(repair.flag_count)) as number:
        any_set.store(0, any_set.load(0) | scope.memories[repair.flags].load(number))
    with when(tirx.NE(any_set.load(0), tirx.const(0, "uint8"))):
        _Nest(space.loops, space.schedule, repair.condition).emit(scope)


@contextlib.contextmanager
def nested(scope: Scope, axes: Axes) -> Iterator[Scope]:
    """Open a loop for each axis, and yield the scope within them all."""
    with contextlib.ExitStack() as stack:
        for name, extent in axes.items():
            scope = scope.at(**{name: stack.enter_context(loop(0, scope.index(extent)))})
        yield scope


class _Nest:
    """An emitter of one nest. With a `condition`, only the rows at which it holds are computed."""

    def __init__(self, space: LoopSpace, knobs: Knobs, condition: Expr | None = None) -> None:
        self.space, self.knobs, self.axes, self.condition = space, knobs, space.nest.axes, condition
        self.vector: str = knobs["vector"]
        # Slots are buffers: of one element, or of one tile.
        self.slot_offset = 0 if self.vector == INNER else variable(self.vector) - symbol("tile.start")
        self.slots = {e.slot: e.dtype for e in space.nest.effects if e.op == "fold"}
        self.kept = space.shared if knobs["keep"] else []
        self.passes = [self._with_buffers(number, nest_pass) for number, nest_pass in enumerate(space.nest.passes)]

    def _with_buffers(self, number: int, nest_pass: Pass) -> Pass:
        """Return a pass in which slots and kept values are reads and writes of scratch buffers."""
        offset = flatten(list(map(variable, nest_pass.axes)), list(nest_pass.axes.values()))
        passes = self.space.nest.passes
        kept = [
            (f"kept{i}", node, first)
            for i, (node, first) in enumerate(self.kept)
            if passes[first].axes == nest_pass.axes
        ]
        effects = (*nest_pass.effects, *(write(name, offset, node) for name, node, first in kept if first == number))
        known = {node: read(name, offset, node.dtype) for name, node, first in kept if first < number}

        def rule(node: Expr) -> Expr:
            if node.op == "fold" and node.kind == "set":
                return write(f"slot{node.slot}", self.slot_offset, node.value)
            return read(f"slot{node.slot}", self.slot_offset, node.dtype) if node.op == "slot" else node

        return Pass(nest_pass.axes, rewrite(effects, rule, known))

    def emit(self, scope: Scope) -> None:
        """Emit the tasks, each of which takes a run of items."""
        items, threads = self.space.items(self.knobs), self.knobs["threads"]
        counts = [let(scope.index(count)) for _, count in items.values()]
        total = let(math.prod(counts))
        parts = let(minimum(total, threads * self.knobs["tasks"]))
        with tasks(parts, threads) as task:
            scope = scope.having(**self._scratch(scope))
            for branch in by_marks(scope, self.space.nest.effects):
                with loop(*map(opaque, share(total, parts, task))) as item:
                    spans = {}
                    for (name, (step, count)), number in zip(items.items(), digits(item, counts), strict=True):
                        start, extent = let(number * step), branch.index(self.axes[name])
                        spans[name] = (0, extent) if count == 1 else (start, let(minimum(start + step, extent)))
                    self._item(branch.at(**{name: span[0] for name, span in spans.items()}), spans)

    def _scratch(self, scope: Scope) -> dict[str, Memory]:
        memories = {f"slot{n}": Memory.stack(dtype, max(self.knobs["tile"], 1)) for n, dtype in self.slots.items()}
        for number, (node, first) in enumerate(self.kept):
            elements = scope.index(math.prod(self.passes[first].axes.values()))
            memories[f"kept{number}"] = Memory.workspace(node.dtype, elements)
        return memories

    def _item(self, scope: Scope, spans: Mapping[str, Span]) -> None:
        """Emit the nest's passes over one item, which covers `spans` of the pointwise axes."""
        block, tile, unroll = self.space.block_axis(self.vector), self.knobs["tile"], self.knobs["unroll"]
        if block is not None and self.space.transposes(self.vector) and len(self.passes) == 1:
            effects = self.passes[0].effects
            sweep_rows(scope, self.axes, block, spans[block], self.vector, spans[self.vector], tile, effects, unroll)
            return
        with loop(*spans[block]) if block else contextlib.nullcontext() as row:
            scope = scope.at(**{block: row}) if block else scope
            with when(self.condition is None or Values(scope)(self.condition)):
                self._passes(scope, spans)

    def _passes(self, scope: Scope, spans: Mapping[str, Span]) -> None:
        for nest_pass, original in zip(self.passes, self.space.nest.passes, strict=True):
            if self.vector != INNER:
                self._across(scope.at(**{"tile.start": spans[self.vector][0]}), nest_pass, spans[self.vector])
            elif nest_pass.axes:
                self._along(scope, nest_pass, self.space.inner_axis(original))
            else:
                values = Values(scope)
                for effect in nest_pass.effects:
                    values.write(effect)

    def _along(self, scope: Scope, nest_pass: Pass, axis: str) -> None:
        """Emit a pass with vectors along one of its own axes. A reduction then ends by folding their lanes."""
        lanes, unroll = scope.lanes, self.knobs["unroll"]
        folds = {effect.slot: (effect.kind, effect.dtype) for effect in nest_pass.effects if effect.op == "fold"}
        # A vector of a 64-bit type is two registers, and each such sum fills the pipeline while another waits.
        doubles = [number for number, (_, dtype) in folds.items() if dtype.endswith("64")]
        copies = {number: max(unroll // (2 * len(doubles)), 1) if number in doubles else unroll for number in folds}
        partial = {n: [_Register(dtype, lanes) for _ in range(copies[n])] for n, (_, dtype) in folds.items()}
        scope = _with_invariants(scope, nest_pass)
        for number, registers in partial.items():
            for register in registers:
                register.set(Values(scope, axis)(identity(*folds[number])))

        def visit(values: Values, effects: Effects, copy: int) -> None:
            for effect in effects:
                if effect.op == "write":
                    values.write(effect)
                    continue
                number, kind, term = effect.args
                register = partial[number][copy % copies[number]]
                value, before = values(term), register.get()
                after = computed(REDUCTIONS[kind], term.dtype, before, value)
                register.set(after if values.count is None else tirx.Select(values.mask, after, before))

        with nested(scope, {name: extent for name, extent in nest_pass.axes.items() if name != axis}) as inner:
            sweep(
                inner,
                {**self.axes, **nest_pass.axes},
                axis,
                (0, inner.index(nest_pass.axes[axis])),
                nest_pass.effects,
                unroll,
                visit,
            )
        for number, (kind, dtype) in folds.items():

            def combine(a: TirExpr, b: TirExpr, op: str = REDUCTIONS[kind], dtype: str = dtype) -> TirExpr:
                return opaque(computed(op, dtype, let(a), let(b)))

            total = functools.reduce(combine, (register.get() for register in partial[number]))
            Values(scope).store(f"slot{number}", 0, fold_lanes(total, lanes, combine))

    def _across(self, scope: Scope, nest_pass: Pass, span: Span) -> None:
        """Emit a pass with vectors along a pointwise axis. Each lane reduces its own terms, several at a visit."""
        axes, unroll = {**self.axes, **nest_pass.axes}, self.knobs["unroll"]
        if not nest_pass.axes:
            sweep(scope, axes, self.vector, span, nest_pass.effects, unroll)
            return

        def visit_at(points: list[dict[str, TirExpr]], fresh: bool, where: Scope) -> None:
            """Add the terms at these points to the slots. If they are `fresh`, the slots hold nothing yet."""

            def visit(values: Values, effects: Effects, _: int) -> None:
                """Emit the effects at all the points for one vector, with one store for each slot."""
                there = [Values(values.scope.at(**point), self.vector, values.count) for point in points]
                for effect in effects:
                    if effect.op == "write":
                        for at_point in there:
                            at_point.write(effect)
                        continue
                    number, kind, term = effect.args
                    terms = [
                        *([] if fresh else [values(read(f"slot{number}", self.slot_offset, term.dtype))]),
                        *(at(term) for at in there),
                    ]
                    total = functools.reduce(lambda a, b: opaque(computed(REDUCTIONS[kind], term.dtype, a, b)), terms)
                    values.store(f"slot{number}", self.slot_offset, total)

            sweep(where, axes, self.vector, span, nest_pass.effects, 1, visit)

        extents = [extent for extent in nest_pass.axes.values() if isinstance(extent, int)]
        per_term = sum(map(cost, nest_pass.effects)) + 2 * len(accesses(nest_pass.effects)) + 1
        if len(extents) == len(nest_pass.axes) and math.prod(extents) * per_term <= _WINDOW:
            visit_at(
                [dict(zip(nest_pass.axes, point, strict=True)) for point in itertools.product(*map(range, extents))],
                True,
                scope,
            )
            return
        if folds := [effect for effect in nest_pass.effects if effect.op == "fold"]:
            starts = [write(f"slot{e.slot}", self.slot_offset, identity(e.kind, e.dtype)) for e in folds]
            sweep(scope, axes, self.vector, span, starts, 1)
        *outer, last = nest_pass.axes
        with nested(scope, {name: nest_pass.axes[name] for name in outer}) as inner:
            extent = let(inner.index(nest_pass.axes[last]))
            if isinstance(extent, int) and extent * per_term <= _WINDOW // 4:
                unroll = extent  # a window's row
            rounds = let(extent // unroll)
            with loop(0, rounds) as number:
                visit_at([{last: number * unroll + copy} for copy in range(unroll)], False, inner)
            if unroll > 1 and not (isinstance(extent, int) and extent % unroll == 0):
                with loop(rounds * unroll, extent) as number:
                    visit_at([{last: number}], False, inner)


def _with_invariants(scope: Scope, nest_pass: Pass) -> Scope:
    """Compute the floats that are the same throughout a pass. LLVM would not, where the pass also writes."""
    values, inner = Values(scope), set(nest_pass.axes)
    operands = (arg for node in nodes(nest_pass.effects) if node.variables & inner for arg in node.args)
    fixed = (x for x in operands if isinstance(x, Expr) and x.dtype in REALS and not x.variables & inner)
    return dataclasses.replace(scope, known={node: values(node) for node in fixed if node.op != "const"})


class _Register:
    """A vector that a loop carries."""

    def __init__(self, dtype: str, lanes: int) -> None:
        self._memory, self._lanes = Memory.stack(dtype, lanes), lanes

    def get(self) -> TirExpr:
        value = self._memory.load(0, self._lanes)
        return let(converted(value, "uint8", "bool") if self._memory.dtype == "bool" else value)

    def set(self, value: TirExpr) -> None:
        self._memory.store(0, converted(value, "bool", "uint8") if self._memory.dtype == "bool" else value, self._lanes)
