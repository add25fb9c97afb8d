"""A whole program: its operands, and the tensors that its outputs hold."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError
from tilewright.search_space.ir import codes, serial, tensors
from tilewright.search_space.ir.expressions import (
    OPERATIONS,
    TRANSCENDENTAL,
    Expr,
    Size,
    can_divide_by_zero,
    const,
    nodes,
    substitute,
    symbol,
    terms_of,
)
from tilewright.search_space.ir.simplify import dense_strides, evaluate
from tilewright.search_space.specs import DTYPE_BYTES, Dynamic, TensorSpec

COMPLEX = {"complex64": "float32", "complex128": "float64"}
MAX_OPERANDS = 29
Point = tuple[tuple[str, int], ...]  # a value for each run-time size


@dataclass(frozen=True)
class Operand:
    """An input or an output of a program.

    A stride that is a symbol of its own (a free stride) is read from the tensor at each call. The program sees a
    complex operand as a real one with a last axis of two.
    """

    name: str
    shape: tuple[Size, ...]
    dtype: str
    strides: tuple[Size, ...]
    constant: bool = False  # whether `bind` fixes this input, as it does a weight

    @classmethod
    def dense(
        cls, name: str, shape: Sequence[Size], dtype: str, order: Sequence[int] | None = None, constant: bool = False
    ) -> Operand:
        """Return an operand with no gaps. `order` lists its axes from the outermost in memory."""
        order = list(range(len(shape)) if order is None else order)
        steps = dense_strides([shape[axis] for axis in order])
        strides = tuple(0 if shape[axis] == 1 else steps[order.index(axis)] for axis in range(len(shape)))
        return cls(name, tuple(shape), codes.stored_as(dtype), strides, constant)

    @property
    def fields(self) -> tuple[str, tuple[Size, ...], str, tuple[Size, ...], bool]:
        return self.name, self.shape, self.dtype, self.strides, self.constant

    def stride_symbol(self, axis: int) -> Size:
        return symbol(f"{self.name}.stride{axis}")

    @functools.cached_property
    def free_axes(self) -> list[int]:
        """The axes whose strides are read from the tensor at each call."""
        return [axis for axis, stride in enumerate(self.strides) if stride == self.stride_symbol(axis)]

    @property
    def tensor(self) -> Expr:
        if self.dtype in COMPLEX:
            strides = (*(2 * stride for stride in self.strides), 1)
            return tensors.placeholder(self.name, (*self.shape, 2), COMPLEX[self.dtype], strides)
        return tensors.placeholder(self.name, self.shape, codes.held_in(self.dtype), self.strides)

    def layout_at(self, sizes: Mapping[str, int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return a shape and strides that the kernel accepts at these sizes.

        Free strides are chosen to leave no gaps.
        """
        shape, free = evaluate(self.shape, sizes), self.free_axes
        strides = [0 if axis in free else evaluate(stride, sizes) for axis, stride in enumerate(self.strides)]
        span = 1 + sum(stride * max(extent - 1, 0) for stride, extent in zip(strides, shape, strict=True))
        for axis in reversed(free):
            strides[axis], span = span, span * max(shape[axis], 1)
        return shape, tuple(strides)


@dataclass(frozen=True, kw_only=True)
class ProgramSpec(TensorSpec):
    """A program's operand as a `TensorSpec`, for code that knows only an operator's size.

    Its `shape` has a symbol for each run-time extent, where a plain spec's has None. `shape_at` gives the numbers.
    """

    operand: Operand
    points: tuple[tuple[int, Point], ...]

    def shape_at(self, *batch: int) -> tuple[int, ...]:
        return self._layout_at(batch[0] if batch else 0)[0]

    def strides_at(self, size: int) -> tuple[int, ...]:
        return self._layout_at(size)[1]

    def _layout_at(self, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shape and strides at a tuned size. Any other size stands for the last tuned one."""
        point = dict(self.points).get(size, self.points[-1][1])
        return self.operand.layout_at(dict(point))

    def bytes_at(self, size: int) -> int:
        stored = zip(self.shape_at(size), self.operand.strides, strict=True)
        return math.prod(extent for extent, stride in stored if stride != 0) * DTYPE_BYTES[codes.held_in(self.dtype)]


@dataclass(frozen=True)
class Program:
    """A tensor program: its operands, and the tensor that each output holds.

    Attributes:
        results: The tensor that each of `outputs` holds.
        symbols: Each run-time size, with its values at the points that are tuned.
        conditions: What the run-time sizes must meet, such as the branch that a traced function took.
    """

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    results: tuple[Expr, ...]
    symbols: tuple[tuple[str, tuple[int, ...]], ...] = ()
    conditions: tuple[Expr, ...] = ()

    def __post_init__(self) -> None:
        """Refuse a program whose operands do not match its results, or whose run-time sizes cannot be tuned."""
        if not self.outputs or len(self.inputs) + len(self.outputs) > MAX_OPERANDS:
            raise InputError(f"a program needs an output, and has at most {MAX_OPERANDS} operands")
        for output, result in zip(self.outputs, self.results, strict=True):
            if (output.tensor.shape, output.tensor.dtype) != (result.shape, result.dtype):
                raise InputError(f"{output.name} should be {output.tensor!r}, but is computed as {result!r}")
        input_tensors = {operand.tensor for operand in self.inputs}
        if any(node.op == "input" and node not in input_tensors for node in self.nodes):
            raise InputError("the program reads a tensor that is not among its inputs")
        if lengths := {len(values) for _, values in self.symbols} - {1, len(self.points)}:
            raise InputError(
                f"Dynamic sizes are tuned side by side, so each lists 1 or {len(self.points)}, not {lengths.pop()}"
            )
        if unknown := {name for name, _ in self.symbols} - set(self.sources):
            raise InputError(
                f"the run-time size {unknown.pop()} is no input's extent, nor a multiple of one plus a constant"
            )
        if unmet := [point for point in self.points.values() if not self.runs_at(point)]:
            raise InputError(
                f"the program is empty, or takes another path, at the sizes {unmet[0]} than at its largest"
            )

    def allows(self, sizes: Mapping[str, int]) -> bool:
        """Return whether the sizes meet the conditions. torch traces as if 0 and 1 were like 2."""
        sizes = {name: max(size, 2) for name, size in sizes.items()}
        return all(condition == const(True, "bool") for condition in substitute(self.conditions, sizes))

    def runs_at(self, sizes: Mapping[str, int]) -> bool:
        """Return whether a kernel may run at these sizes: they meet the conditions, and no extent is 0."""
        return self.allows(sizes) and all(extent > 0 for extent in evaluate(tuple(self.extents), sizes))

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return list(nodes(self.results, into_tensors=True))

    @functools.cached_property
    def key(self) -> str:
        return Expr("program", "bool", *self._parts).key

    @functools.cached_property
    def points(self) -> dict[int, dict[str, int]]:
        """The run-time sizes at each tuned size, which is their product."""
        count = max((len(values) for _, values in self.symbols), default=1)
        points = [{name: values[min(i, len(values) - 1)] for name, values in self.symbols} for i in range(count)]
        return {math.prod(point.values()): point for point in points}

    @property
    def size(self) -> int | Dynamic:
        return Dynamic(*self.points) if self.symbols else 1

    @functools.cached_property
    def sources(self) -> dict[str, tuple[Operand, int, int, int]]:
        """The input and axis that give each run-time size, and the factor and constant of that axis's extent."""
        sources: dict[str, tuple[Operand, int, int, int]] = {}
        for operand in (operand for operand in self.inputs if not operand.constant):
            for axis, extent in enumerate(operand.shape):
                terms = dict(terms_of(extent))
                constant = terms.pop((), 0)
                if len(terms) != 1:
                    continue
                ((atoms, factor),) = terms.items()
                if len(atoms) == 1 and atoms[0].op == "sym" and factor > 0:
                    sources.setdefault(atoms[0].name, (operand, axis, factor, constant))
        return sources

    def hints(self, size: int) -> dict[str, int]:
        """Return every symbol's value at a tuned size, the free strides included."""
        values = dict(self.points[size])
        for operand in self.inputs:
            strides = operand.layout_at(self.points[size])[1]
            values |= {f"{operand.name}.stride{axis}": strides[axis] for axis in operand.free_axes}
        return values

    @functools.cached_property
    def can_fail(self) -> bool:
        """True if the program checks indices or divides integers. Its kernel then takes a failure flag."""
        return any(node.op == "checked" or can_divide_by_zero(node) for node in self.nodes)

    @functools.cached_property
    def extents(self) -> list[Size]:
        """The extents that depend on run-time sizes. A kernel runs only if all are at least 1."""
        shapes = [operand.shape for operand in self.inputs]
        shapes += [n.shape + (n.over if n.op == "reduce" else ()) for n in self.nodes if n.op in ("compute", "reduce")]
        return list({extent: None for shape in shapes for extent in shape if not isinstance(extent, int)})

    def flops(self, size: int) -> int:
        """Count the arithmetic operations of one call at a tuned size."""
        total: Size = 0
        for node in self.nodes:
            if node.op == "attention":
                q, k = node.q, node.k
                per_pair = 1 if node.causal == 1 else 2  # a causal query sees about half of the keys
                total += per_pair * math.prod(q.shape[:3]) * k.shape[2] * (q.shape[3] + node.shape[3])
            elif node.op in ("compute", "reduce"):
                per_term = sum(inner.op in OPERATIONS for inner in nodes(node.body))
                if node.op == "reduce":
                    total += (per_term + 1) * math.prod(node.shape) * math.prod(node.over)
                else:
                    total += per_term * math.prod(node.shape)
        return max(evaluate(total, self.points[size]), 0)

    def specs(self, operands: Sequence[Operand]) -> tuple[TensorSpec, ...]:
        points = tuple((size, tuple(point.items())) for size, point in self.points.items())
        specs = []
        for operand in operands:
            name, shape, dtype, _, constant = operand.fields
            specs.append(ProgramSpec(name, shape, dtype, constant, operand=operand, points=points))  # type: ignore[arg-type]
        return tuple(specs)

    @property
    def _parts(self) -> tuple[object, ...]:
        inputs, outputs = (tuple(operand.fields for operand in group) for group in (self.inputs, self.outputs))
        return inputs, outputs, self.results, self.symbols, self.conditions

    def to_data(self) -> list[Any]:
        return serial.to_data(self._parts)

    @classmethod
    def from_data(cls, data: Any) -> Program:
        try:
            inputs, outputs, *rest = serial.from_data(data)
            return cls(
                tuple(Operand(*operand) for operand in inputs),
                tuple(Operand(*operand) for operand in outputs),
                *rest,
            )
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"not a program: {error!r}") from None


class Symbols:
    """A source of names for run-time sizes: s0, s1, … in the order of meeting, so that equal programs agree."""

    def __init__(self) -> None:
        self.values: list[tuple[str, tuple[int, ...]]] = []

    def extent(self, size: int | Dynamic) -> Size:
        """Return a fixed size as it is, and a new symbol for a Dynamic one."""
        if isinstance(size, int):
            return size
        self.values.append((f"s{len(self.values)}", size.sizes))
        return symbol(self.values[-1][0])


def cost(value: Expr | tuple[Expr, ...]) -> int:
    """Estimate the instructions that one element takes. What several values share counts once."""
    weights = {**dict.fromkeys((*OPERATIONS, "cast", "select"), 1), **dict.fromkeys(TRANSCENDENTAL, 16)}
    weights |= {"div": 4, "sqrt": 6}
    return sum(weights.get(node.op, 0) for node in nodes(value))
