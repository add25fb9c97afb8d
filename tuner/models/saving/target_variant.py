"""Turns captured graphs into one kind of CPU's part of a saved model: plans, kernels and packed constants."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch.fx import Graph, Node

from tilewright.capture.ahead_of_time import Captured
from tilewright.errors import InputError
from tilewright.graph.facts import facts, module_of, value
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.groups import Group
from tilewright.graph.layers import layer_of
from tilewright.graph.lowering.assembly import lower
from tilewright.graph.lowering.sizes import SizeTable
from tilewright.graph.model_graph import is_step
from tilewright.graph.printing import description
from tilewright.graph.weights.packing import packer_of
from tilewright.models.saving.draft import Draft
from tilewright.models.saving.kernels import Kernels, SavedKernel
from tilewright.ops.aten import graphs
from tilewright.runtime import cache
from tilewright.runtime.plan.sizes import SizeProgramData, SizeRead
from tilewright.runtime.saved.description import GraphData, StepReport, TargetData
from tilewright.search_space.arguments import dtype_of

_Item = TypeVar("_Item")


class TargetVariant:
    """The graphs of all entry points for one kind of CPU. They share one table of kernels and one of constants.

    Attributes:
        data: The variant's part of the model's description.
        untuned: Its keys describe the layers that have default schedules.
    """

    def __init__(self, kernels: Kernels, draft: Draft) -> None:
        self._kernels, self._draft = kernels, draft
        self.data = TargetData(
            hardware=kernels.key,
            threads=kernels.threads,
            flags=sorted(kernels.hardware.vector.flags),
            kernels=[],
            constants=[],
            graphs={},
        )
        self._packed: list[Any] = []  # while these live, the next graph finds its weights packed
        self.untuned: dict[str, None] = {}

    def add(self, entry_point: str, captured: Captured, tensor_names: Sequence[str]) -> GraphData:
        """Add a graph that takes these tensors. It serves no call until its `unit_axes` are filled in."""
        try:
            with torch.inference_mode(False), torch.no_grad():
                graph = self._graph(captured, tensor_names)
        except Unsupported as reason:
            raise InputError(f"the model cannot be saved: {reason}") from None
        self.data["graphs"].setdefault(entry_point, []).append(graph)
        return graph

    def _graph(self, captured: Captured, tensor_names: Sequence[str]) -> GraphData:
        graph, count = captured.module.fx, len(tensor_names)
        chosen = {node: self._kernels.for_step(node) for node in filter(is_step, graph.nodes)}
        kernels = {node: each for node, each in chosen.items() if isinstance(each, SavedKernel)}
        arguments = [*[None] * count, *(_counted(tensor) for tensor in captured.constants)]
        calls = {node: each.call for node, each in kernels.items()}
        lowered = lower(captured.module, calls, embed_weights=True)
        operators = [_operator(node, chosen.get(node)) for node in lowered.operators]
        self._packed = [packer_of(lowered, release=False).constants(arguments)]
        packed = self._packed[0].tensors
        constants = self._draft.constants((*packed, *(arguments[place] for place in lowered.embedded)))  # type: ignore[arg-type]
        by_code = {each.call.kernel.code: each for each in kernels.values()}
        self.data["flags"] = sorted(set(self.data["flags"]).union(*(each.flags for each in kernels.values())))
        self.untuned |= {description(node): None for node, each in kernels.items() if each.default and layer_of(node)}
        sources = _sources(graph, count)
        steps: list[StepReport] = [
            {
                "operator": description(node) if isinstance(each, str) else str(each.call.kernel.op),
                "module": module_of(node),
                "reason": each if isinstance(each, str) else None,
                "default": not isinstance(each, str) and each.default,
                "inputs": [tensor_names[n] for n in sorted(sources[node])]
                if node in calls and calls[node].kernel.op.can_fail
                else [],
            }
            for node, each in chosen.items()
        ]
        outputs: Any = graph.output_node().args[0]
        limits, rules = _limits(captured, tensor_names)
        return {
            "plan": lowered.plan.to_data(),
            "kernels": [_index_in(self.data["kernels"], self._variants(by_code[code])) for code in lowered.kernels],
            "constants": [_index_in(self.data["constants"], constant) for constant in constants],
            "packed": len(packed),
            "operators": operators,
            "steps": steps,
            "inputs": count,
            "result": captured.result,
            "dtypes": [dtype_of(getattr(value(node), "dtype", "")) for node in outputs],
            "limits": limits,
            "rules": rules,
            "unit_axes": [],
        }

    def _variants(self, kernel: SavedKernel) -> list[tuple[int, str]]:
        return [(size, self._draft.library(cache.directory() / name)) for size, name in kernel.libraries]


def _index_in(table: list[_Item], item: _Item) -> int:
    """Return the index of an item in a table, which gains the item if it is new."""
    if item not in table:
        table.append(item)
    return table.index(item)


def _counted(tensor: torch.Tensor) -> torch.Tensor:
    """Packing takes no tensor from `inference_mode`."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor) if tensor.is_inference() else tensor


def _sources(graph: Graph, count: int) -> dict[Node, set[int]]:
    """The inputs whose values reach each node."""
    found: dict[Node, set[int]] = {}
    for node in graph.nodes:
        position = facts(node).position
        own = {position} if position is not None and position < count else set()
        found[node] = (
            set() if isinstance(value(node), torch.SymInt) else own.union(*map(found.__getitem__, node.all_input_nodes))
        )
    return found


def _operator(node: Node, reason: Any) -> list[Any]:
    """What torch runs for the node, as the data of an ATen graph."""
    graph = Graph()
    if isinstance(node.target, Group):
        graph = node.target.graph
    elif not layer_of(node):
        inputs = {source: graph.placeholder(f"x{place}") for place, source in enumerate(node.all_input_nodes)}
        graph.output(graph.node_copy(node, inputs.__getitem__))
    if graphs.replayed(data := graphs.to_data(graph, {}), torch.device("cpu")) is None:
        advice = reason if layer_of(node) else "it is not one of torch's own; register a lowering for it"
        raise Unsupported(f"{description(node)} has no kernel: {advice}")
    return data


def _limits(captured: Captured, tensor_names: Sequence[str]) -> tuple[SizeProgramData, list[tuple[str, int]]]:
    """The sizes that the graph is valid for: arithmetic, and the text of each rule with the place of its truth."""
    table, rules = SizeTable(), dict[str, int]()
    exact = {
        symbol: table.read(SizeRead(axis[0], "shape", axis[1]))
        for axis, symbol in captured.symbols.items()
        if not isinstance(symbol, int)
    }
    axis_names = {(index, axis): f"{tensor_names[index]}.shape[{axis}]" for index, axis in captured.symbols}
    names = {str(symbol): axis_names[axis] for axis, symbol in captured.symbols.items()}
    for axis, extent in captured.extents.items():
        if isinstance(captured.symbols[axis], int):
            rules[f"{axis_names[axis]} = {extent}"] = table.place(
                table.apply("eq", table.read(SizeRead(axis[0], "shape", axis[1])), extent)
            )
    settled = [sympy.Eq(captured.symbols[axis], extent) for axis, extent in captured.extents.items()]
    for guard in (*settled, *captured.guards):
        if guard.free_symbols:
            text = re.sub(r"\bs\d+\b", lambda found: names[found[0]], _text(guard))
            rules[text] = table.place(table.symbolic(guard, exact))
    return table.sizes().to_data(), list(rules.items())


def _text(guard: Any) -> str:
    relation = getattr(guard, "rel_op", None)
    return f"{guard.lhs} {relation.replace('==', '=')} {guard.rhs}" if relation else str(guard)
