"""The back end for `torch.compile`."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from tilewright import torch_compat
from tilewright.capture import decompositions, dynamo_graphs, tracing_lock
from tilewright.dynamo import shortcuts
from tilewright.dynamo.served import Choose, ServedGraph
from tilewright.errors import InputError
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.layers import layer_of
from tilewright.graph.low_bit.operators import weights_among
from tilewright.graph.lowering import mismatches
from tilewright.graph.lowering.catalog import Settings, chooser
from tilewright.torch_compat import frames

_OPTIONS = ("db", "bundle", "threads", "release_weights")
GRADIENTS = "its results need gradients; call it under torch.no_grad() or torch.inference_mode()"

# torch.compile imports this module before its first trace. Within a trace it would be too late: the tracing thread
# would hold Dynamo's lock and wait for ours, while a second thread held ours and waited for Dynamo's.
tracing_lock.install()


class Backend:
    """Attributes:
    graphs: All that it has compiled.
    refusals: Why graphs were left to torch before that, each with the ids of its inputs.
    """

    __name__ = "tilewright"
    waits = False  # for each step on a GPU, so that its time is known

    def __init__(self, settings: Settings, warns: bool) -> None:
        self.settings, self._warns = settings, warns
        self.graphs: list[ServedGraph] = []
        self.refusals: list[tuple[str, set[int]]] = []
        self._chose = False  # whether steps have been given kernels since the last look at mismatches
        self._warned: set[str] = set()

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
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
            compiled = dynamo_graphs.lowered(module, inputs, self._served)
        if refusal_at is None:
            return compiled

        def checked(*arguments: Any) -> Any:
            reason = refusal_at(arguments)
            return (self._in_eager(module, arguments, reason) if reason else compiled)(*arguments)

        return checked

    def chooser(self) -> Choose:
        return chooser(self.settings)

    def refuse(self, reason: str) -> None:
        if (reason, set()) not in self.refusals:
            self.refusals.append((reason, set()))

    def why_untuned(self) -> str | None:
        """Why no kernel has run so far, if none has."""
        if any(graph.tuned and graph.calls for graph in self.graphs):
            return None
        steps = [step for graph in self.graphs for step in graph.steps()]
        steps.sort(key=lambda step: -step.seconds)
        reasons = [*(why for why, _ in self.refusals), *(g.refusal for g in self.graphs), *(s.reason for s in steps)]
        return next(filter(None, reasons), "torch.compile captured no graph")

    def warn_of_mismatch(self, since: float) -> bool:
        """Warn if the steps that ran since then lost most of their kernels to another size or dtype."""
        if not self._chose:
            return False
        self._chose = False
        reasons = [step.in_torch for graph in self.graphs if graph.last_call >= since for step in graph.steps()]
        if message := mismatches.summary(reasons):
            self._warn_once(message)
        return message is not None

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=4)

    def _in_eager(self, module: GraphModule, inputs: Sequence[Any], reason: str) -> Callable[..., Any]:
        if (message := f"a graph of the model runs in torch: {reason}") not in self._warned:
            self.refusals.append((reason, set(map(id, inputs))))
        self._warn_once(message)
        return module.forward

    def _with_gradients(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.refusals.append((GRADIENTS, set(map(id, inputs))))
        if self._warns:
            warn_untuned(GRADIENTS)
        return module.forward

    def _served(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        graph = self.serve(module, torch_compat.weight_places())
        if isinstance(graph, ServedGraph) and (trace := frames.current_trace()):
            return shortcuts.reporting(graph, trace)
        return graph

    def serve(self, module: GraphModule, weights: Collection[int]) -> Callable[..., Any]:
        """An ATen graph, whose inputs at the places `weights` are parameters or buffers. The result takes a list."""
        self.graphs.append(ServedGraph(module, weights, self.chooser, self.settings, self._report, self.waits))
        return self.graphs[-1]

    def _report(self, graph: ServedGraph) -> None:
        """A model is often several graphs, and one with no layer is not worth a warning."""
        self._chose |= graph.refusal is None
        if not self._warns:
            return
        layers = [step for step in graph.steps() if layer_of(step.node)]
        if graph.refusal:
            warn_untuned(graph.refusal)
        elif layers and (message := mismatches.summary([step.in_torch for step in graph.steps()])):
            warnings.warn(message, stacklevel=2)
        elif layers and not graph.tuned:
            warn_untuned(str(layers[0].reason))


def warn_untuned(reason: str) -> None:
    warnings.warn(f"{mismatches.NONE_RAN}: {reason}", stacklevel=3)


shared: dict[Settings, Backend] = {}  # those of torch.compile
_lock = threading.Lock()


def backend(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="tilewright", options={"db": …})`. The options are `tilewright.compile`'s."""
    if unknown := [*(name for name in options or () if name not in _OPTIONS), *["mode"] * (mode is not None)]:
        raise InputError(f"the tilewright back end takes the options {', '.join(_OPTIONS)}, and no {unknown[0]}")
    settings = Settings.checked(**options or {})
    with _lock:
        chosen = shared.setdefault(settings, Backend(settings, warns=True))
    return chosen(module, inputs)
