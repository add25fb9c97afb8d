"""One kind of CPU's part of a manifest: each captured graph as a plan, with its kernels and its packed constants."""

from __future__ import annotations

import re
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from tilewright.capture.ahead_of_time import Captured
from tilewright.capture.examples import Example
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
from tilewright.runtime.plan.sizes import SizeRead
from tilewright.search_space.operators.base import dtype_of


class Machine:
    """`data` is what the manifest has for it. `untuned` lists the layers that have default schedules."""

    def __init__(self, kernels: Kernels, draft: Draft, example: Example) -> None:
        self._kernels, self._draft, self._example = kernels, draft, example
        self.data: dict[str, Any] = {"hardware": kernels.key, "threads": kernels.threads}
        self.data |= {"flags": sorted(kernels.hardware.vector.flags), "kernels": [], "constants": []}
        self.data |= {"graphs": [], "steps": []}
        self._packed: list[Any] = []  # while these live, the next graph finds its weights packed
        self.untuned: dict[str, None] = {}

    def add(self, captured: Captured, ones: list[Any]) -> None:
        """`ones` lists the sets of free axes at which the graph may have extent 1."""
        self.data["graphs"].append(self.graph(captured, self._example) | {"ones": ones})

    def graph(self, captured: Captured, example: Example) -> dict[str, Any]:
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._graph(captured, example)
        except Unsupported as reason:
            raise InputError(f"the model cannot be saved: {reason}") from None

    def _graph(self, captured: Captured, example: Example) -> dict[str, Any]:
        graph, count = captured.module.fx, len(example.tensors)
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
        steps = [
            {
                "operator": description(node) if isinstance(each, str) else str(each.call.kernel.op),
                "module": module_of(node),
                "reason": each if isinstance(each, str) else None,
                "default": not isinstance(each, str) and each.default,
                "inputs": [example.names[n] for n in sorted(sources[node])]
                if node in calls and calls[node].kernel.op.can_fail
                else [],
            }
            for node, each in chosen.items()
        ]
        outputs: Any = graph.output_node().args[0]
        return {
            "plan": lowered.plan.to_data(),
            "kernels": [self._entry("kernels", self._variants(by_code[code])) for code in lowered.kernels],
            "constants": [self._entry("constants", constant) for constant in constants],
            "packed": len(packed),
            "operators": operators,
            "steps": steps,
            "inputs": count,
            "result": captured.result,
            "dtypes": [dtype_of(getattr(value(node), "dtype", "")) for node in outputs],
            **_limits(captured, example),
        }

    def _variants(self, kernel: SavedKernel) -> list[tuple[int, str]]:
        return [(size, self._draft.library(cache.directory() / name)) for size, name in kernel.libraries]

    def _entry(self, table: str, item: Any) -> int:
        if item not in self.data[table]:
            self.data[table].append(item)
        return int(self.data[table].index(item))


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


def _limits(captured: Captured, example: Example) -> dict[str, Any]:
    """The sizes that the graph is valid for: arithmetic, and the text of each rule with the place of its truth."""
    table, rules = SizeTable(), dict[str, int]()
    exact = {
        symbol: table.read(SizeRead(axis[0], "shape", axis[1]))
        for axis, symbol in captured.symbols.items()
        if not isinstance(symbol, int)
    }
    names = {str(symbol): example.axis_name(axis) for axis, symbol in captured.symbols.items()}
    for axis, extent in captured.extents.items():
        if isinstance(captured.symbols[axis], int):
            rules[f"{example.axis_name(axis)} = {extent}"] = table.place(
                table.apply("eq", table.read(SizeRead(axis[0], "shape", axis[1])), extent)
            )
    settled = [sympy.Eq(captured.symbols[axis], extent) for axis, extent in captured.extents.items()]
    for guard in (*settled, *captured.guards):
        if guard.free_symbols:
            text = re.sub(r"\bs\d+\b", lambda found: names[found[0]], _text(guard))
            rules[text] = table.place(table.symbolic(guard, exact))
    return {"limits": table.sizes().to_data(), "rules": list(rules.items())}


def _text(guard: Any) -> str:
    relation = getattr(guard, "rel_op", None)
    return f"{guard.lhs} {relation.replace('==', '=')} {guard.rhs}" if relation else str(guard)
