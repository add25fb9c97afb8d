"""The operands that a group's kernel is made for: which extents are left to run time, and how each lies in memory."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, value
from tilewright.graph.fake_tensors import Extent, expression, same
from tilewright.graph.passes.fuse import Group
from tilewright.ops.aten.functions import from_function
from tilewright.ops.aten.tracing import memory_order
from tilewright.search_space.ir.program import ProgramOperand
from tilewright.search_space.operators.base import Dynamic, dtype_of
from tilewright.search_space.operators.programs import Grouped
from tilewright.search_space.passes.canonicalize import rounded_once

Point = tuple[int, ...]  # a value for each of a template's run-time sizes

# After an order of axes: any strides but for the innermost, which is 1; any strides at all.
_STRIDED, _SCATTERED = "+", "*"


@dataclass(frozen=True)
class Input:
    dtype: str
    shape: tuple[int | str, ...]  # a text names a run-time size
    order: tuple[int, ...]
    gaps: str

    @property
    def innermost(self) -> int | None:
        return next((axis for axis in reversed(self.order) if self.shape[axis] != 1), None)

    def lies_so(self, tensor: torch.Tensor) -> bool:
        if not self.gaps:
            return fake_tensors.is_dense(tensor, self.order)
        axis = self.innermost
        return self.gaps == _SCATTERED or axis is None or same(tensor.shape[axis], 1) or same(tensor.stride(axis), 1)

    def example(self) -> torch.Tensor:
        shape = [extent if isinstance(extent, int) else 2 for extent in self.shape]
        strides, step = [0] * len(shape), 1 + (self.gaps == _SCATTERED)
        for axis in reversed(self.order):
            strides[axis] = step
            step *= shape[axis] * (2 if self.gaps and shape[axis] > 1 else 1)
        return torch.empty_strided(shape, strides, dtype=getattr(torch, self.dtype), device="meta")


@dataclass(frozen=True)
class Template:
    inputs: tuple[Input, ...]
    output_orders: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, node: Node, any_batch: bool, any_length: bool) -> Self:
        """The node's own. A graph may have fixed the batch or the length, which can still be left to run time."""
        sources: Any = node.args
        rank = max(value(source).ndim for source in sources)
        batched = [s for s in sources if value(s).ndim == rank > 1 and not facts(fake_tensors.root(s)).is_weight]
        firsts = [expression(value(source).shape[0]) for source in batched]
        batch = max(firsts) if any_batch and firsts and fake_tensors.static(firsts) else None
        length = _fixed_length(node.graph) if any_length else None
        names: dict[Any, str] = {}
        inputs = []
        for source in sources:
            tensor, shape = value(source), list(map(expression, value(source).shape))
            if source in batched and shape[0] == batch:
                shape[0] = "batch"
            if not facts(fake_tensors.root(source)).is_weight:
                shape = ["length" if n == length else n for n in shape]
            shape = [n if isinstance(n, int) else names.setdefault(n, f"s{len(names)}") for n in shape]
            found = Input(dtype_of(tensor.dtype), tuple(shape), _memory_order(source), "")
            # A part of a larger tensor may have no gaps only because some size is 1.
            whole = same(math.prod(tensor.shape), math.prod(value(fake_tensors.root(source)).shape))
            options = (dataclasses.replace(found, gaps=gaps) for gaps in ("", _STRIDED, _SCATTERED)[not whole :])
            inputs.append(next(option for option in options if option.lies_so(tensor)))
        return cls(tuple(inputs), tuple(tuple(memory_order(result)) for result in value(node)))

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self | None:
        """That of a recorded operator."""
        try:
            ins, outs = (side.split() for side in fields["layouts"].split(">"))
            inputs = []
            for (dtype, extents), text in zip(re.findall(r"(\w+)\[(.*?)\]", fields["inputs"]), ins, strict=True):
                shape = tuple(int(n) if n.isdigit() else n for n in extents.split(",") if n)
                inputs.append(Input(dtype, shape, _order(text), text[-1].strip(")")))
            sound = all(sorted(each.order) == list(range(len(each.shape))) for each in inputs)
            return cls(tuple(inputs), tuple(map(_order, outs))) if sound else None
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(n for each in self.inputs for n in each.shape if isinstance(n, str)))

    def sizes_at(self, node: Node) -> list[Extent] | None:
        """Its run-time sizes, if it fits the node in every call."""
        tensors, results = [value(source) for source in node.args], value(node)  # type: ignore[arg-type]
        sizes: dict[str, Extent] = {}
        if (len(tensors), [r.ndim for r in results]) != (len(self.inputs), list(map(len, self.output_orders))):
            return None
        for wanted, tensor in zip(self.inputs, tensors, strict=True):
            if (dtype_of(tensor.dtype), tensor.ndim) != (wanted.dtype, len(wanted.shape)) or not wanted.lies_so(tensor):
                return None
            for own, extent in zip(wanted.shape, tensor.shape, strict=True):
                if not same(own if isinstance(own, int) else sizes.setdefault(own, extent), extent):
                    return None
        return list(sizes.values()) if all(map(fake_tensors.is_dense, results, self.output_orders)) else None

    def operator(self, group: Group, points: Sequence[Point]) -> Grouped:
        return _operator(self, group, tuple(points))


def _memory_order(source: Node) -> tuple[int, ...]:
    tensor, known = value(source), facts(fake_tensors.root(source)).memory_order or ()
    return tuple(known if len(known) == tensor.ndim and fake_tensors.is_dense(tensor, known) else memory_order(tensor))


def _fixed_length(graph: torch.fx.Graph) -> int | None:
    """Axis 1 of the first input that is token ids or a batch of sequences."""
    for tensor in (value(node) for node in graph.find_nodes(op="placeholder") if not facts(node).is_weight):
        if isinstance(tensor, torch.Tensor) and tensor.ndim == 2 + tensor.is_floating_point():
            return length if isinstance(length := expression(tensor.shape[1]), int) and length > 1 else None
    return None


def _order(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d", text)))


def _in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return tensor.permute(order).contiguous().movedim(tuple(range(len(order))), order)


def _text(order: Sequence[int]) -> str:
    return f"({''.join(map(str, order))})"


@functools.lru_cache(maxsize=256)
def _operator(template: Template, group: Group, points: tuple[Point, ...]) -> Grouped:
    names = template.names
    values = dict(zip(names, zip(*points, strict=True), strict=True))
    sizes = {name: Dynamic(max(values[name])) for name in names}
    dynamic = {
        place: {axis: sizes[n] for axis, n in enumerate(each.shape) if isinstance(n, str)}
        for place, each in enumerate(template.inputs)
    }
    examples = [each.example() for each in template.inputs]
    traced = from_function(group.function, examples, dynamic, ())
    pairs = zip(traced.program.outputs, template.output_orders, strict=True)
    outputs = tuple(ProgramOperand.dense(output.name, output.shape, output.dtype, order) for output, order in pairs)
    if outputs != traced.program.outputs:  # then torch has to copy them too
        traced = from_function(
            lambda *x: tuple(map(_in_order, group(*x), template.output_orders)), examples, dynamic, ()
        )

    program = dataclasses.replace(rounded_once(traced.program), outputs=outputs, symbols=tuple(values.items()))
    sides = (_text(each.order) + each.gaps for each in template.inputs), map(_text, template.output_orders)
    described = " > ".join(map(" ".join, sides))
    return Grouped(group.digest, group.text, program, traced.graph, traced.origin, described)
