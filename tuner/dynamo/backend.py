"""The back end for `torch.compile`, which lowers each of Dynamo's graphs to ATen and serves it."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule

from tilewright import torch_compat
from tilewright.capture import decompositions, dynamo_graphs, tracing_lock
from tilewright.dynamo import shortcuts
from tilewright.dynamo.served import Chooser, PlanOptions, ServedGraph
from tilewright.errors import InputError
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.layers import layer_of
from tilewright.graph.low_bit.operators import weights_among
from tilewright.graph.lowering import catalog, mismatches
from tilewright.graph.lowering.catalog import Settings
from tilewright.torch_compat import frames

_OPTIONS = ("db", "bundle", "threads", "release_weights")
GRADIENTS = "its results need gradients; call it under torch.no_grad() or torch.inference_mode()"

GraphFunction = Callable[[list[object]], Sequence[object]]  # it takes a graph's inputs as one list

# torch.compile imports this module before its first trace. Within a trace it would be too late: the tracing thread
# would hold Dynamo's lock and wait for ours, while a second thread held ours and waited for Dynamo's.
tracing_lock.install()


class Refusal(NamedTuple):
    """The reason why a graph was never lowered. The ids of the graph's inputs tell which model it is from."""

    reason: str
    input_ids: frozenset[int] = frozenset()


class Backend:
    """Compiles the graphs of one model, or of all that `torch.compile` is given with the same options.

    Args:
        chooser: Finds the kernels. By default they are those of the settings' database or bundle.
        profiler: Wraps each graph, to time its steps. It then sees every call, and each step on a GPU is waited for.
        warns_per_graph: Warn of each graph that runs without its kernels. `tw.compile` warns once for a whole call.

    Attributes:
        graphs: The graphs that have been lowered.
        refusals: The graphs that have not.
    """

    __name__ = "tilewright"

    def __init__(
        self,
        settings: Settings,
        *,
        chooser: Chooser | None = None,
        profiler: Callable[[ServedGraph], GraphFunction] | None = None,
        warns_per_graph: bool = False,
    ) -> None:
        self.settings, self._profiler, self._warns_per_graph = settings, profiler, warns_per_graph
        chooser = chooser or functools.partial(catalog.chooser, settings)
        self._options = PlanOptions(chooser, settings.release_weights, waits=profiler is not None)
        self.graphs: list[ServedGraph] = []
        self.refusals: list[Refusal] = []
        self._has_new_plans = False  # since the last look for mismatches
        self._warned: set[str] = set()

    def __call__(self, module: GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
        """Compile one of Dynamo's graphs."""
        if self.settings.bundle:
            for weight in weights_among(inputs):
                weight.offer(self.settings.bundle)
        results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
        if any(getattr(result, "requires_grad", False) for result in results):
            return self._with_gradients(module, inputs)
        try:
            refusal_at = decompositions.keep_eager_meaning(module)
        except Unsupported as reason:
            return self._in_eager(module, inputs, str(reason))
        with tracing_lock.lock:
            compiled = dynamo_graphs.lowered(module, inputs, self._serve_frame)
        if refusal_at is None:
            return compiled

        def checked(*arguments: object) -> object:
            reason = refusal_at(arguments)
            return (self._in_eager(module, arguments, reason) if reason else compiled)(*arguments)

        return checked

    def serve(self, module: GraphModule, weights: Collection[int]) -> GraphFunction:
        """Return the function that runs an ATen graph. Its inputs at the positions `weights` are the model's own."""
        self.graphs.append(graph := ServedGraph(module, weights, self._options, self._report))
        return self._profiler(graph) if self._profiler else graph

    def refuse(self, reason: str) -> None:
        """Note that a call ran in torch before Dynamo saw it."""
        if Refusal(reason) not in self.refusals:
            self.refusals.append(Refusal(reason))

    def why_untuned(self) -> str | None:
        """Say why no kernel has run so far. Return None if one has, or if none is meant to."""
        if self._profiler or any(graph.has_kernels and graph.calls for graph in self.graphs):
            return None
        slowest_first = sorted((step for graph in self.graphs for step in graph.steps()), key=lambda s: -s.seconds)
        reasons = [
            *(refusal.reason for refusal in self.refusals),
            *(graph.refusal for graph in self.graphs),
            *(step.reason for step in slowest_first),
        ]
        return next(filter(None, reasons), "torch.compile captured no graph")

    def warn_of_mismatch(self, since: float) -> bool:
        """Warn, and return True, if the graphs that ran since then lost most kernels to another size or dtype."""
        if not self._has_new_plans:
            return False
        self._has_new_plans = False
        reasons = [step.in_torch for graph in self.graphs if graph.last_call >= since for step in graph.steps()]
        if message := mismatches.summary(reasons):
            self._warn_once(message)
        return message is not None

    def _serve_frame(self, module: GraphModule, _: Sequence[object]) -> GraphFunction:
        graph = self.serve(module, torch_compat.weight_positions())
        if isinstance(graph, ServedGraph) and (trace := frames.current_trace()):
            return shortcuts.reporting(graph, trace)
        return graph

    def _in_eager(self, module: GraphModule, inputs: Sequence[object], reason: str) -> Callable[..., object]:
        if (message := f"a graph of the model runs in torch: {reason}") not in self._warned:
            self.refusals.append(Refusal(reason, frozenset(map(id, inputs))))
        self._warn_once(message)
        return module.forward

    def _with_gradients(self, module: GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
        self.refusals.append(Refusal(GRADIENTS, frozenset(map(id, inputs))))
        if self._warns_per_graph:
            warn_untuned(GRADIENTS)
        return module.forward

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=4)

    def _report(self, graph: ServedGraph) -> None:
        """Take note of a graph's new plan or refusal. A model is often several graphs, and one that has no layer is not
        worth a warning."""
        self._has_new_plans |= graph.refusal is None
        if not self._warns_per_graph:
            return
        layers = [step for step in graph.steps() if layer_of(step.node)]
        if graph.refusal:
            warn_untuned(graph.refusal)
        elif layers and (message := mismatches.summary([step.in_torch for step in graph.steps()])):
            warnings.warn(message, stacklevel=2)
        elif layers and not graph.has_kernels:
            warn_untuned(str(layers[0].reason))


def warn_untuned(reason: str) -> None:
    """Warn that torch did all the work, for this reason."""
    warnings.warn(f"{mismatches.NONE_RAN}: {reason}", stacklevel=3)


shared: dict[Settings, Backend] = {}  # the back ends of `torch.compile`, one for each set of options
_lock = threading.Lock()


def backend(
    module: GraphModule, inputs: Sequence[object], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., object]:
    """Compile a graph for `torch.compile(model, backend="tilewright")`, with the options of `tilewright.compile`."""
    unknown = [name for name in options or () if name not in _OPTIONS]
    if mode is not None:
        unknown.append("mode")
    if unknown:
        raise InputError(f"the tilewright back end takes the options {', '.join(_OPTIONS)}, and no {unknown[0]}")
    settings = Settings.checked(**options or {})
    with _lock:
        chosen = shared.setdefault(settings, Backend(settings, warns_per_graph=True))
    return chosen(module, inputs)
