"""Runs a model that has sparse tensors, on a graph for each signature of its calls."""

from __future__ import annotations

import re
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.capture import tracing_lock
from tilewright.capture.model_call import ModelCall
from tilewright.capture.sparse_calls import SparseCall, capture_sparse_call
from tilewright.capture.sparse_tracing import MAKERS
from tilewright.dynamo.backend import GRADIENTS, Backend
from tilewright.dynamo.sparse.densifying import CallState, Densifying
from tilewright.dynamo.sparse.surroundings import Surroundings
from tilewright.errors import InputError
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.weights.changes import Stamp
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.reader import Reader, is_sparse, parts
from tilewright.ops.sparse.results import to_torch

_MOST_TRACES = 64
# In TorchScript, these operators would get a sparse tensor's dense stand-in.
_LAYOUT_OPERATORS = re.compile(r"::\w*(dense|sparse|layout)")
# A layer packs its matrix again whenever that changes. An input that changes more often than this is no longer packed.
_MOST_CHANGES = 2
_LACKING_OPERATOR = re.compile(r"sparse|strides|layout|\b([bc]s[rc]|coo)\b", re.IGNORECASE)

Keywords = Mapping[str, Any]


def has_sparse(values: Iterable[object]) -> bool:
    """Tell whether there is a sparse tensor among the values, or in a list, a tuple or a dict among them."""
    for item in values:
        if type(item) is dict:
            is_or_holds_sparse = has_sparse(item.values())
        elif type(item) is list or type(item) is tuple:
            is_or_holds_sparse = has_sparse(item)
        else:
            is_or_holds_sparse = is_sparse(item)
        if is_or_holds_sparse:
            return True
    return False


def holds_or_makes_sparse(model: torch.nn.Module | None, function: object) -> bool:
    """Tell whether a tensor of the model is sparse, or a `forward` in the model names a way to make one."""

    def names_maker(code: types.CodeType) -> bool:
        inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        return not MAKERS.isdisjoint(code.co_names) or any(map(names_maker, inner))

    modules = () if model is None else model.modules()
    functions = {function, *(type(module).forward for module in modules)}
    codes = filter(None, (getattr(candidate, "__code__", None) for candidate in functions))
    return has_sparse(ModelCall(model, (), {}).tensors) or any(map(names_maker, codes))


class SparseModel:
    """Captures each kind of call once, and has the back end serve its graph.

    Args:
        through_dynamo: Takes the args and the kwargs of a call that has no graph. It leaves the sparse work to eager.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        function: Callable[..., Any],
        backend: Backend,
        through_dynamo: Callable[[Sequence[Any], Keywords], Any],
    ) -> None:
        self._model, self._function, self._backend, self._through_dynamo = model, function, backend, through_dynamo
        self._eager_lacks_operator = False
        self._traces: dict[Hashable, _Trace] = {}  # by the signature of their calls
        self._trace_count = 0
        # The graphs share these, and so the packed matrices. The key is a tensor's index, and whether it is a weight.
        self._readers: dict[tuple[int, bool], Reader | _WeightReader] = {}

    def __call__(self, args: Sequence[Any], kwargs: Keywords) -> Any:
        try:
            call = ModelCall(self._model, args, kwargs)
            _check_tensors(call.tensors)
            graph = self._graph_for(call)
            tensors = [*call.tensors, *graph.captured.outside]
            graph.check(tensors)
        except Unsupported as reason:
            self._backend.refuse(str(reason))
        else:
            return graph.run(tensors, lambda index, tensor: self._read(call, index, tensor), call.weights)
        return self._in_torch(args, kwargs)

    def _graph_for(self, call: ModelCall) -> _Graph:
        """Return the call's graph, or raise the reason why it has none."""
        trace = self._traces.get(call.signature)
        if trace is None or trace.is_outdated():
            with tracing_lock.lock:  # A trace puts other tensors into the model.
                trace = self._traces.get(call.signature)
                if trace is None or trace.is_outdated():
                    changing = trace.graph.changing if trace and trace.graph else set()
                    trace = self._traces[call.signature] = self._trace(call, changing)
        if trace.graph is None:
            raise Unsupported(trace.refusal)
        return trace.graph

    def _trace(self, call: ModelCall, changing: set[int]) -> _Trace:
        """Capture the call. What it does to variables outside the model is undone, and refused."""
        if self._trace_count >= _MOST_TRACES:
            raise Unsupported(
                f"it was already traced for {_MOST_TRACES} other sets of shapes or values of its variables"
            )
        self._trace_count += 1
        surroundings = Surroundings(self._model, self._function)
        try:
            if any(map(_LAYOUT_OPERATORS.search, surroundings.scripts)):
                raise Unsupported(
                    "its TorchScript code converts tensors or asks their layout, which a trace cannot see"
                )
            captured = capture_sparse_call(
                self._model, self._function, call, lambda index, tensor: self._read(call, index, tensor), changing
            )
            if changed := surroundings.changed():
                raise Unsupported(f"it sets {changed}, which a graph would not do again")
        except Unsupported as reason:
            return _Trace(None, None, str(reason))
        finally:
            surroundings.restore()
        return _Trace(_Graph(captured, self._backend.serve(captured.module, captured.weights), changing), surroundings)

    def _read(self, call: ModelCall, index: int, tensor: torch.Tensor) -> Matrix:
        key = index, index < call.weights
        if key not in self._readers:
            self._readers[key] = _WeightReader() if index < call.weights else Reader("a sparse input")
        return self._readers[key](tensor)

    def _in_torch(self, args: Sequence[Any], kwargs: Keywords) -> Any:
        """Leave the sparse work to eager. If it lacks an operator, start over with dense copies for such operators."""
        if not self._eager_lacks_operator:
            before = CallState(self._model, self._function, args, kwargs)
            try:
                return self._through_dynamo(args, kwargs)
            except (RuntimeError, TypeError) as error:
                if not _LACKING_OPERATOR.search(str(error)):
                    raise
                self._eager_lacks_operator = True
                if not before.restore():
                    raise InputError(
                        "torch lacks an operator for a sparse tensor of the model, which had by then changed a tensor "
                        "or an argument in place; later calls will use a dense copy, or call to_dense() in the model"
                    ) from error
        with Densifying():
            return self._function(*args, **kwargs)


class _Graph:
    """A captured call, as the back end serves it.

    Attributes:
        changing: The indices of the sparse inputs that have changed too often to be packed as weights.
    """

    def __init__(self, captured: SparseCall, served: Callable[[list[Any]], Sequence[Any]], changing: set[int]) -> None:
        self.captured, self._served = captured, served
        self.changing, self._changing_when_traced = set(changing), len(changing)
        self._outside_layouts = _layouts(captured.outside)
        self._last_matrices: dict[int, Matrix] = {}
        self._changes: Counter[int] = Counter()

    def is_outdated(self) -> bool:
        """Tell whether the call must be traced again, though its signature and the variables around it are the same."""
        return (
            len(self.changing) > self._changing_when_traced or _layouts(self.captured.outside) != self._outside_layouts
        )

    def check(self, tensors: Sequence[torch.Tensor]) -> None:
        """Raise Unsupported unless the graph is right for the call's tensors and those from outside."""
        _check_tensors(self.captured.outside)
        for position in self.captured.updated:
            storage = tensors[self.captured.sources[position]].untyped_storage()
            if sum(not is_sparse(tensor) and tensor.untyped_storage() is storage for tensor in tensors) > 1:
                raise Unsupported("it changes a tensor in place that shares its memory with another")

    def run(self, tensors: Sequence[torch.Tensor], read: Callable[[int, torch.Tensor], Matrix], weights: int) -> Any:
        """Run the graph on the call's tensors and those from outside. The first `weights` are the model's weights."""
        inputs: list[torch.Tensor | Matrix] = []
        for index in self.captured.sources:
            tensor = tensors[index]
            if is_sparse(tensor):
                inputs.append(matrix := read(index, tensor))
                if index >= weights:
                    self._count_change(index, matrix)
            else:
                inputs.append(tensor if index < weights else tensor.resolve_neg())
        outputs = self._served(inputs)
        result_count = len(outputs) - len(self.captured.updated)
        for position, new_value in zip(self.captured.updated, outputs[result_count:], strict=True):
            tensors[self.captured.sources[position]].copy_(new_value)
        return self.captured.result(list(map(to_torch, outputs[:result_count])))

    def _count_change(self, index: int, matrix: Matrix) -> None:
        if self._last_matrices.get(index, matrix) is not matrix:
            self._changes[index] += 1
            if self._changes[index] > _MOST_CHANGES:
                self.changing.add(index)
        self._last_matrices[index] = matrix


class _Trace(NamedTuple):
    """The outcome of tracing a call: a graph with the variables that it relies on, or else a refusal."""

    graph: _Graph | None
    surroundings: Surroundings | None
    refusal: str = ""

    def is_outdated(self) -> bool:
        return bool(self.graph and self.surroundings and (self.graph.is_outdated() or self.surroundings.changed()))


class _ReadWeight(NamedTuple):
    """A sparse weight as it was last read. Holding its storages keeps other tensors from getting their addresses."""

    tensor: torch.Tensor
    stamp: Stamp
    storages: list[torch.UntypedStorage]
    matrix: Matrix


class _WeightReader:
    """Reads a sparse parameter or buffer, and reads it again only after something has written to it."""

    def __init__(self) -> None:
        self._last: _ReadWeight | None = None
        self._reader = Reader("a sparse weight")

    def __call__(self, tensor: torch.Tensor) -> Matrix:
        stored, last = parts(tensor.detach()), self._last
        if last and last.tensor is tensor and last.matrix.shape == tensor.shape and last.stamp.is_current(stored):
            return last.matrix
        storages = [part.untyped_storage() for part in stored]
        stamp = Stamp(stored, holders=2)  # The sparse tensor holds each storage too.
        self._last = last = _ReadWeight(tensor, stamp, storages, self._reader(tensor))
        return last.matrix


def _check_tensors(tensors: Sequence[torch.Tensor]) -> None:
    """Raise Unsupported unless sparse kernels can serve a call with these tensors."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise Unsupported(GRADIENTS)
    if torch.is_autocast_enabled("cpu") or not all(tensor.is_cpu for tensor in tensors):
        raise Unsupported("sparse kernels run on the CPU, and not under autocast")


def _layouts(tensors: Sequence[torch.Tensor]) -> list[Hashable]:
    return [(tensor.shape, tensor.dtype, None if is_sparse(tensor) else tensor.stride()) for tensor in tensors]
