"""Turns captured graphs into one kind of CPU's part of a saved model: plans, kernels and packed constants."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TypeVar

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
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.printing import description
from tilewright.graph.weights.packing import Constants, Packer
from tilewright.models.saving.draft import Draft
from tilewright.models.saving.kernels import Kernels, SavedKernel
from tilewright.ops.aten import graphs
from tilewright.ops.sparse.matrix import Matrix
from tilewright.runtime import cache
from tilewright.runtime.plan.sizes import SizeProgramData, SizeRead
from tilewright.runtime.saved.description import GraphData, StepReport, TargetData
from tilewright.search_space.arguments import dtype_of

_Item = TypeVar("_Item")


class TargetVariant:
    """The graphs of all entry points for one kind of CPU. They share one table of kernels and one of constants.

    Attributes:
        data: The variant's part of the model's description.
        untuned: The descriptions of the layers that have default schedules, as keys.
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
        self._packed: Constants | None = None  # while these live, the next graph finds its weights packed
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
        """Choose a captured graph's kernels, lower it to a plan, store its constants, and return its description."""
        graph = captured.graph
        choices = {node: self._kernels.for_step(node) for node in graph.steps}
        kernels = {node: choice for node, choice in choices.items() if isinstance(choice, SavedKernel)}
        reasons = {node: choice.reason for node, choice in choices.items() if not isinstance(choice, SavedKernel)}
        lowered = lower(graph, {node: kernel.call for node, kernel in kernels.items()}, embed_weights=True)
        operators = [_operator_data(node, reasons.get(node)) for node in lowered.operators]

        weights = [_outside_inference_mode(tensor) for tensor in captured.constants]
        self._packed = Packer(lowered, release=False).constants([*(None for _ in tensor_names), *weights])
        embedded = [weights[position - len(tensor_names)] for position in lowered.embedded]
        constants = self._draft.constants(
            (*self._packed.tensors, *(x for x in embedded if isinstance(x, torch.Tensor)))
        )

        for node, kernel in kernels.items():
            if kernel.default and layer_of(node):
                self.untuned[description(node)] = None
        self.data["flags"] = sorted(set(self.data["flags"]).union(*(kernel.flags for kernel in kernels.values())))
        by_code = {kernel.call.kernel.code: kernel for kernel in kernels.values()}
        sources = _source_inputs(graph, tensor_names)
        limits, rules = _limits(captured, tensor_names)
        return GraphData(
            plan=lowered.plan.to_data(),
            kernels=[_index_in(self.data["kernels"], self._variants(by_code[code])) for code in lowered.kernels],
            constants=[_index_in(self.data["constants"], constant) for constant in constants],
            packed=len(self._packed.tensors),
            operators=operators,
            steps=[_report(node, kernels.get(node), reasons.get(node), sources[node]) for node in choices],
            inputs=len(tensor_names),
            result=captured.result,
            dtypes=[_output_dtype(output) for output in graph.outputs],
            limits=limits,
            rules=rules,
            unit_axes=[],
        )

    def _variants(self, kernel: SavedKernel) -> list[tuple[int, str]]:
        """Add the kernel's libraries to the draft, and return the name of each with the size that it was tuned at."""
        return [(size, self._draft.library(cache.directory() / name)) for size, name in kernel.libraries]


def _index_in(table: list[_Item], item: _Item) -> int:
    """Return the index of an item in a table, which gains the item if it is new."""
    if item not in table:
        table.append(item)
    return table.index(item)


def _outside_inference_mode(tensor: torch.Tensor | Matrix) -> torch.Tensor | Matrix:
    """Return the tensor, or a copy if it was made under `inference_mode`. Packing needs a version counter."""
    if isinstance(tensor, Matrix) or not tensor.is_inference():
        return tensor
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _output_dtype(output: object) -> str:
    """Return the dtype of a graph's output, or "" if it is a number."""
    result = value(output) if isinstance(output, Node) else output
    return dtype_of(result.dtype) if isinstance(result, torch.Tensor) else ""


def _report(node: Node, kernel: SavedKernel | None, reason: str | None, sources: Sequence[str]) -> StepReport:
    """Describe a step that has a kernel, or else a reason why torch runs it."""
    if kernel is None:
        return StepReport(operator=description(node), module=module_of(node), reason=reason, default=False, inputs=[])
    op = kernel.call.kernel.op
    inputs = list(sources) if op.can_fail else []
    return StepReport(operator=str(op), module=module_of(node), reason=None, default=kernel.default, inputs=inputs)


def _source_inputs(graph: ModelGraph, tensor_names: Sequence[str]) -> dict[Node, list[str]]:
    """Return the names of the call's tensors whose values reach each node."""
    positions: dict[Node, set[int]] = {}
    for node in graph.nodes:
        position = facts(node).position
        if isinstance(value(node), torch.SymInt):
            positions[node] = set()
        elif position is not None and position < len(tensor_names):
            positions[node] = {position}
        else:
            positions[node] = set().union(*(positions[source] for source in node.all_input_nodes))
    return {node: [tensor_names[position] for position in sorted(positions[node])] for node in graph.steps}


def _operator_data(node: Node, reason: str | None) -> list[object]:
    """Return the ATen graph that torch runs for a step with no kernel, as data."""
    graph = Graph()
    if isinstance(node.target, Group):
        graph = node.target.graph
    elif not layer_of(node):
        inputs = {source: graph.placeholder(f"x{index}") for index, source in enumerate(node.all_input_nodes)}
        graph.output(graph.node_copy(node, inputs.__getitem__))
    data = graphs.to_data(graph, {})
    if graphs.replayed(data, torch.device("cpu")) is None:
        advice = reason if layer_of(node) else "it is not one of torch's own; register a lowering for it"
        raise Unsupported(f"{description(node)} has no kernel: {advice}")
    return data


def _limits(captured: Captured, tensor_names: Sequence[str]) -> tuple[SizeProgramData, list[tuple[str, int]]]:
    """Return the arithmetic that tells whether the graph holds at some sizes, and the rules that it evaluates.

    A rule is its text, and the index of its truth value among the results of the arithmetic.
    """
    table = SizeTable()
    rules: dict[str, int] = {}
    terms, names = {}, {}  # of each symbol
    for (index, axis), symbol in captured.symbols.items():
        name, term = f"{tensor_names[index]}.shape[{axis}]", table.read(SizeRead(index, "shape", axis))
        if isinstance(symbol, int):  # torch makes no symbol for an extent of 1
            rules[f"{name} = {symbol}"] = table.index_of(table.apply("eq", term, symbol))
        else:
            terms[symbol], names[str(symbol)] = term, name
    settled = [sympy.Eq(captured.symbols[axis], extent) for axis, extent in captured.extents.items()]
    for guard in (*settled, *captured.guards):
        if guard.free_symbols:
            text = re.sub(r"\bs\d+\b", lambda match: names[match[0]], _guard_text(guard))
            rules[text] = table.index_of(table.symbolic(guard, terms))
    return table.sizes().to_data(), list(rules.items())


def _guard_text(guard: sympy.Basic) -> str:
    relation = getattr(guard, "rel_op", None)
    return f"{guard.lhs} {relation.replace('==', '=')} {guard.rhs}" if relation else str(guard)
