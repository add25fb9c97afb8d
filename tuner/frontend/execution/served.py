"""One of a model's graphs, from torch's ATen form to calls."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewright import torch_compat
from tilewright.frontend.execution.assembly import Assembly, KernelCall, is_step
from tilewright.frontend.execution.packing import Packer
from tilewright.frontend.passes import canonicalize, fake_tensors, fuse, match_layers, propagate_layouts
from tilewright.frontend.passes.fake_tensors import Unsupported, value
from tilewright.frontend.passes.layers import Layer
from tilewright.runtime import tape

Choose = Callable[[Node], KernelCall | str]

_ASSEMBLING = threading.RLock()  # tracing is not safe in several threads


def partitioned(module: GraphModule, weights: Collection[int]) -> GraphModule:
    """A copy made of layers, fused groups, views and what is left to torch. `weights` are places of inputs."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        node.meta["place"] = place
        if place in weights:
            node.meta["weight"] = True
    if any(
        torch_compat.free_unbacked_symbols(value(node))
        for node in graph.nodes
        if isinstance(value(node), torch.Tensor | torch.SymInt)
    ):
        raise Unsupported("one of its shapes depends on the data")
    copy = GraphModule(module, graph)
    for rewrite in (
        canonicalize.canonicalize,
        match_layers.match_layers,
        propagate_layouts.propagate_layouts,
        fuse.fuse,
    ):
        rewrite(graph)
    return copy


@dataclass(frozen=True)
class ServedStep:
    """`reason` is why it runs in torch, or None if `call` has its kernel."""

    node: Node
    call: KernelCall | None
    reason: str | None
    seconds: float


@torch_compat.boxed
class ServedGraph:
    """It is assembled in its first call, since tracing cannot be nested in torch's own.

    Attributes:
        calls: How often its steps have run.
        last_call: When it was last called, by `time.perf_counter`.
        refusal: Why the whole graph last ran in torch, if it did.
        owners: The ids of a weight of each instance that it has served.
    """

    def __init__(
        self,
        module: GraphModule,
        weights: Collection[int],
        chooser: Callable[[], Choose],
        release: bool,
        report: Callable[[ServedGraph], None],
        waits: bool,
    ) -> None:
        self._waits = waits
        self._eager, self._chooser, self._release, self._report = module.forward, chooser, release, report
        self._first_weight = min(weights, default=None)
        self._assembly: Assembly | None = None
        self._choices: Mapping[Node, KernelCall | str] = {}
        self.calls, self.last_call, self.refusal = 0, 0.0, None
        self.owners: set[int] = set()
        try:
            self.module: GraphModule | None = partitioned(module, weights)
        except Unsupported as reason:
            self.module, self.refusal = None, str(reason)

    def __call__(self, arguments: list[Any]) -> Any:
        self.last_call = time.perf_counter()
        if self._first_weight is not None:
            self.owners.add(id(arguments[self._first_weight]))
        if (assembly := self._assembly or self._assembled()) is None:
            return self._eager(*arguments)
        numbers = assembly.fill(arguments)
        try:
            if not assembly.serves(numbers):
                raise Unsupported("a tensor was empty, or of a size that its kernel was not traced for")
            constants = self._packer.constants(arguments)
        except Unsupported as reason:
            self.refusal = str(reason)
            self._report(self)
            return self._eager(*arguments)
        values = array("q", numbers)
        with tape.arena(numbers[assembly.arena_size]) as arena:
            addresses = values.buffer_info()[0], constants.addresses.buffer_info()[0], arena
            results = assembly.run(
                arguments, tape.Frame(numbers, constants.tensors, *addresses, assembly.seconds.buffer_info()[0])
            )
        self.calls += 1
        return results

    def steps(self) -> Iterator[ServedStep]:
        times = self._assembly.seconds if self._assembly else ()
        for (node, choice), seconds in zip(self._choices.items(), times, strict=False):
            yield (
                ServedStep(node, None, choice, seconds)
                if isinstance(choice, str)
                else ServedStep(node, choice, None, seconds)
            )

    @property
    def tuned(self) -> bool:
        return any(isinstance(choice, KernelCall) for choice in self._choices.values())

    def _assembled(self) -> Assembly | None:
        if self.module is not None:
            with _ASSEMBLING, torch.inference_mode(False), torch.no_grad():
                if self._assembly is None and self.module is not None:
                    self._assemble(self.module)
        self._report(self)
        return self._assembly

    def _assemble(self, module: GraphModule) -> None:
        choose = self._chooser()
        choices = {node: choose(node) for node in filter(is_step, module.graph.nodes)}
        calls = {node: choice for node, choice in choices.items() if isinstance(choice, KernelCall)}
        try:
            assembly = Assembly(module, calls, self._waits)
        except Unsupported as reason:
            self.module, self.refusal = None, str(reason)
            return
        layers: Any = [(node.target, calls[node].kernel, fake_tensors.gpu_of(node)) for node in assembly.layers]
        self._packer, self._choices = Packer(layers, self._release), choices
        self._assembly = assembly


def description(node: Node) -> str:
    """What a step computes, at the sizes that were traced."""
    target: Any = node.target
    if isinstance(target, Layer):
        return str(target.at(fake_tensors.hint(target.size(value(node.all_input_nodes[0])))))
    if isinstance(target, fuse.Group):
        return f"group({target.text})"
    return str(target) if isinstance(target, torch_compat.OperatorBase) else getattr(target, "__name__", str(target))
