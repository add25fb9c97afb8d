"""Runs a model that has sparse tensors, on a graph for each signature of its calls."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from tilewright import torch_compat
from tilewright.capture import tracing_lock
from tilewright.capture.model_call import ModelCall
from tilewright.dynamo.backend import GRADIENTS, Backend
from tilewright.dynamo.sparse import planning, tracing
from tilewright.dynamo.sparse.densifying import Densifying, Snapshot
from tilewright.dynamo.sparse.steps import Rule, SparseStep
from tilewright.dynamo.sparse.surroundings import Surroundings
from tilewright.errors import InputError
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.weights.changes import Stamp
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.reading import Reader, is_sparse, parts
from tilewright.ops.sparse.results import to_torch

_MOST_GRAPHS = 64
_MOST_CHANGES = 2


class SparseModel:
    """`dense` takes the args and kwargs of a call that has no graph here. It leaves the sparse work to eager."""

    def __init__(
        self, model: torch.nn.Module | None, function: Callable[..., Any], backend: Backend, dense: Callable[..., Any]
    ) -> None:
        self._model, self._function, self._backend, self._dense = model, function, backend, dense
        self._eager_fails = False
        self._graphs: dict[Any, Callable[[ModelCall], Any] | str] = {}
        self._surroundings: dict[Any, Surroundings] = {}  # as each graph saw them
        self._traces = 0
        self._operands: dict[tuple[int, bool], Reader | _Parameter] = {}

    def __call__(self, args: Any, kwargs: Any) -> Any:
        try:
            call = ModelCall(self._model, args, kwargs)
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors):
                raise Unsupported(GRADIENTS)
            if torch.is_autocast_enabled("cpu") or not all(tensor.is_cpu for tensor in call.tensors):
                raise Unsupported("sparse kernels run on the CPU, and not under autocast")
            if not (graph := self._valid_graph(call)):
                with tracing_lock.lock:  # a trace puts other tensors into the model
                    graph = self._valid_graph(call) or self._traced(call)
        except Unsupported as reason:
            graph = str(reason)
        if isinstance(graph, str):
            self._backend.refuse(graph)
            return self._in_torch(args, kwargs)
        return graph(call)

    def _in_torch(self, args: Any, kwargs: Any) -> Any:
        """If eager lacks an operator, the call starts over, and it and all later ones make dense copies for those."""
        if not self._eager_fails:
            before = Snapshot(self._model, self._function, args, kwargs)
            try:
                return self._dense(args, kwargs)
            except (RuntimeError, TypeError) as error:
                if not re.search(r"sparse|strides|layout|\b([bc]s[rc]|coo)\b", str(error), re.IGNORECASE):
                    raise
                self._eager_fails = True
                if not before.restore():
                    raise InputError(
                        "torch lacks an operator for a sparse tensor of the model, which had by then changed a tensor "
                        "or an argument in place; later calls will use a dense copy, or call to_dense() in the model"
                    ) from error
        with Densifying():
            return self._function(*args, **kwargs)

    def _valid_graph(self, call: ModelCall) -> Callable[[ModelCall], Any] | str | None:
        """Return the call's graph or the reason that it has none, unless a variable has changed since the trace."""
        surroundings = self._surroundings.get(call.signature)
        return None if surroundings and surroundings.changed() else self._graphs.get(call.signature)

    def _exported(self, call: ModelCall) -> tracing.SparseTrace:
        """Trace the call. What it does to variables outside the model is undone, and refused."""
        surroundings = Surroundings(self._model, self._function)
        try:
            trace = tracing.traced(self._function, call)
            if changed := surroundings.changed():
                raise Unsupported(f"it sets {changed}, which a graph would not do again")
        finally:
            surroundings.restore()
        self._surroundings[call.signature] = surroundings
        return trace

    def _traced(self, call: ModelCall) -> Callable[[ModelCall], Any] | str:
        if self._traces >= _MOST_GRAPHS:
            return f"it was already traced for {_MOST_GRAPHS} other sets of shapes or values of its variables"
        self._traces += 1
        self._graphs.pop(call.signature, None)
        self._surroundings.pop(call.signature, None)
        sparse = [place for place, tensor in enumerate(call.tensors) if is_sparse(tensor)]
        kinds = ((place, place < call.weights) for place in sparse)
        readers = {
            k[0]: self._operands.setdefault(k, _Parameter() if k[1] else Reader("a sparse input")) for k in kinds
        }

        def planned(steady: dict[int, Matrix]) -> Callable[..., Any]:
            return planning.plan(trace.module, sparse, steady, self._step, self._region)

        try:
            trace = self._exported(call)
            last = {place: reader(call.tensors[place]) for place, reader in readers.items()}
            function = planned(last)
        except Unsupported as reason:
            return self._graphs.setdefault(call.signature, str(reason))
        # A layer packs its matrix again whenever that changes, so an input that keeps changing becomes a step's.
        changes = {place: 0 for place in sparse if place >= call.weights}

        def run(call: ModelCall) -> Any:
            nonlocal function
            inputs: list[Any] = list(call.tensors)
            for place, reader in readers.items():
                inputs[place] = reader(inputs[place])
            if any(inputs[place] is not last[place] for place in list(changes)):
                with tracing_lock.lock:
                    for place in [place for place in changes if inputs[place] is not last[place]]:
                        changes[place] += 1
                    last.update({place: inputs[place] for place in last})
                    if volatile := [place for place, count in changes.items() if count > _MOST_CHANGES]:
                        for place in volatile:
                            del changes[place]
                        function = planned({p: x for p, x in last.items() if p < call.weights or p in changes})
            return trace.result(list(map(to_torch, function(*inputs))))

        return self._graphs.setdefault(call.signature, run)

    def _step(self, target: Any, rule: Rule | None) -> SparseStep:
        self._backend.sparse_steps.append(step := SparseStep(self._backend, target, rule))
        return step

    def _region(self, region: GraphModule) -> Callable[..., Any]:
        """Its sizes are fixed, like the trace's. Free ones would include the heads, which attention needs to know."""
        return torch_compat.compile_apart(region.forward, backend=self._backend, dynamic=False)


class _Parameter:
    """Reads a sparse parameter or buffer, and reads it again only after something has written to it."""

    def __init__(self) -> None:
        self._last: tuple[torch.Tensor, Stamp, Matrix, list[torch.UntypedStorage]] | None = None
        self._reader = Reader("a sparse weight")

    def __call__(self, tensor: torch.Tensor) -> Matrix:
        stored, last = parts(tensor.detach()), self._last
        if last is None or last[0] is not tensor or last[2].shape != tensor.shape or not last[1].is_current(stored):
            storages = [part.untyped_storage() for part in stored]  # no other tensor can then get their addresses
            stamp = Stamp(stored, holders=2)  # the sparse tensor holds each storage too
            self._last = last = tensor, stamp, self._reader(tensor), storages
        return last[2]
