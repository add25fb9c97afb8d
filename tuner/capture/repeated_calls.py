"""Traces each distinct call of torch once, so that a model's repeated blocks cost only their Python.

Tracing one call on symbolic sizes takes milliseconds, and a deep model makes the same few calls in every block. The
model's own code still runs in full, so layer indices, masks, caches and hooks all take effect. But when it calls a
function of torch with the same constants, settings and tensor layouts as before, the earlier call's ATen nodes are
copied, and nothing is traced.

The result of such a repeat is a *stand-in*: a bare fake tensor that torch's functionalisation does not know. Stand-ins
only ever reach other repeats. Before any call is traced, they are exchanged for traced tensors: those among its
arguments, and all that are views. So torch sees every alias whenever it traces a write.

That holds only while every call passes through here. TorchScript, a few constructors and `vmap` take tensors without
telling a `TorchFunctionMode`. The mode then raises `MissedCall`, and the function must be traced again without it.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import Argument, Target

from tilewright import torch_compat
from tilewright.graph.facts import set_value, value
from tilewright.torch_compat import pytree

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONSTANTS = frozenset({int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format})
# These read only a tensor's layout, which a stand-in has too.
_QUERIES = frozenset(
    {"shape", "size", "__len__", "dim", "ndim", "numel", "stride", "is_contiguous", "dtype", "is_floating_point"}
    | {"is_complex", "device", "is_cpu", "is_cuda", "is_meta", "layout", "is_nested", "is_sparse", "requires_grad"}
)
_STAND_IN = "tilewright_stand_in"  # the attribute of a fake tensor that holds its `_StandIn`


class _Call(NamedTuple):
    """A function with its arguments."""

    function: Callable[..., Any]
    args: Sequence[object]
    kwargs: Mapping[str, object]


class _Layout(NamedTuple):
    """All that a trace can learn from a tensor.

    Attributes:
        form: Its dtype, device, `requires_grad`, shape and strides.
        offset: Where it starts in its memory.
    """

    form: Hashable
    offset: Hashable


class _Operand(NamedTuple):
    """A tensor in a call, with its layout and its node. The node is None while no graph is being written."""

    tensor: torch.Tensor
    layout: _Layout
    node: Node | None


class _RecordedNode(NamedTuple):
    """A node as it was when its call was traced."""

    node: Node
    target: Target
    args: tuple[Argument, ...]
    kwargs: Mapping[str, Argument]
    result: object


@dataclass(frozen=True)
class _Recording:
    """The nodes and the results of one call that was traced.

    Attributes:
        inputs: The node of each distinct tensor among the arguments.
        nodes: The nodes that the call added, but for those that compute sizes, which all repeats share.
        results: Each result, as a fake tensor, or as the index of the argument that the call gave back.
        container: The type of the sequence that holds the results, or None for a single tensor.
        returns_views: Some result shares the memory of an argument.
    """

    inputs: Sequence[Node | None]
    nodes: Sequence[_RecordedNode]
    results: Sequence[_Operand | int]
    container: type | None
    returns_views: bool


@dataclass
class _StandIn:
    """The layout, the node and the origin of a repeat's result.

    Attributes:
        in_inference_mode: The repeat was made in inference mode, so the traced tensor must be too.
        view_of: The call that gave it and its index among the results, if that call returns views.
        traced: The traced tensor that it has been exchanged for.
    """

    layout: _Layout
    node: Node | None
    in_inference_mode: bool
    view_of: tuple[_Call, int] | None
    traced: torch.Tensor | None = None


class _Unrepeatable(Exception):
    """A call depends on more than its key can say, or does more than compute its results."""


class MissedCall(Exception):
    """Something used a tensor without passing through the mode, and may have taken a stand-in for a traced tensor."""


class RepeatedCalls(torch.overrides.TorchFunctionMode):
    """Makes the calls of one functional trace, and copies those that repeat.

    Either enter it, so that it sees every call of torch, or pass each call to `call`. Whatever the traced function
    returns must go through `traced`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._graph: Graph | None = torch_compat.traced_graph()  # AOTAutograd's first run writes none
        self._recordings: dict[Hashable, _Recording] = {}
        self._views: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._last_seen = self._last_node()  # the node that ended the graph after the mode's last call
        self._missed_a_call = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._require_no_missed_call()
        try:
            return self.call(function, args, kwargs or {})
        finally:
            self._last_seen = self._last_node()

    def __exit__(self, error_type: object, *error: object) -> None:
        super().__exit__(error_type, *error)  # type: ignore[no-untyped-call]
        if error_type is None:
            self._require_no_missed_call()

    def call(self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Return `function(*args, **kwargs)`, and add its nodes to the graph."""
        call, name = _Call(function, args, kwargs), torch_compat.torch_function_name(function)
        if name in _QUERIES:
            return function(*map(_exchanged, args), **kwargs)
        if name is None or (name.endswith("_") and not name.endswith("__")):  # the latter work in place
            return self._trace(call)
        operands: list[_Operand] = []
        try:
            arguments = self._key((args, *kwargs.items()), operands)
        except _Unrepeatable:
            return self._trace(call)
        # Each of our own operators is one node with new results, wherever its operands start. Each layer's keys and
        # values start somewhere else in the cache.
        is_ours = getattr(function, "namespace", None) == "tilewright"
        offsets = None if is_ours else tuple(operand.layout.offset for operand in operands)
        key = function, torch_compat.tracing_settings(), arguments, offsets
        recording = self._recordings.get(key)
        if recording is not None:
            return self._repeat(recording, call, operands)
        return self._trace(call, key, operands)

    def traced(self, tree: object) -> Any:
        """Return a nest of values with a traced tensor in place of each stand-in."""
        return pytree.tree_map_only(torch.Tensor, self._traced_tensor, tree)

    def _require_no_missed_call(self) -> None:
        """Raise MissedCall if a tensor was ever computed between the mode's calls, or wrapped by a transform."""
        added = itertools.takewhile(lambda node: node is not self._last_seen, self._newest_nodes())
        if torch_compat.is_transforming() or not all(isinstance(value(node), _SYMBOLIC) for node in added):
            self._missed_a_call = True  # the model may catch the exception
        if self._missed_a_call:
            raise MissedCall

    def _key(self, item: object, operands: list[_Operand]) -> Hashable:
        """Describe an argument, but for its tensors' offsets, and append its new tensors to `operands`."""
        kind = type(item)
        if kind in _CONSTANTS:
            return kind, item  # 1 is not True
        if isinstance(item, torch.Tensor):
            for index, operand in enumerate(operands):
                if operand.tensor is item:
                    return index
            operands.append(self._operand(item))
            return operands[-1].layout.form
        if kind is float:
            return repr(item)  # 0.0 is not -0.0
        if isinstance(item, _SYMBOLIC):
            return kind.__name__, _expression(item)
        if isinstance(item, slice):
            return slice, self._key((item.start, item.stop, item.step), operands)
        if kind in (tuple, list, torch.Size) and isinstance(item, Sequence):
            return kind, *[self._key(part, operands) for part in item]
        raise _Unrepeatable

    def _operand(self, tensor: torch.Tensor) -> _Operand:
        current = _exchanged(tensor)
        stand_in = _stand_in(current)
        if stand_in is not None:
            return _Operand(tensor, stand_in.layout, stand_in.node)
        fake = torch_compat.fake_behind(current)
        layout = None if fake is None else torch_compat.fake_layout(fake, current)
        if layout is None:
            raise _Unrepeatable
        dtype, device, requires_grad, numbers = layout
        node = None if self._graph is None else torch_compat.node_of(fake)
        if (requires_grad and torch.is_grad_enabled()) or (node is None and self._graph is not None):
            raise _Unrepeatable
        *shape_and_strides, offset = map(_expression, numbers)
        return _Operand(tensor, _Layout((dtype, device, requires_grad, *shape_and_strides), offset), node)

    def _trace(self, call: _Call, key: Hashable = None, operands: Sequence[_Operand] = ()) -> Any:
        """Let torch trace the call. With a `key`, record it for its repeats if that is sound."""
        tensors = [leaf for leaf in pytree.tree_leaves((call.args, call.kwargs)) if isinstance(leaf, torch.Tensor)]
        if tensors:  # the call may write to one of them
            for view in list(self._views.values()):
                self._traced_tensor(view)
        args, kwargs = call.args, call.kwargs
        if any(map(_stand_in, tensors)):
            args, kwargs = self.traced((args, kwargs))
        fakes = [torch_compat.fake_behind(_exchanged(operand.tensor)) for operand in operands]
        last = self._last_node()
        with torch_compat.lazy_size_nodes():  # most sizes that torch computes within a call are never used
            result = call.function(*args, **kwargs)
        if key is not None:
            with contextlib.suppress(_Unrepeatable):
                self._recordings[key] = self._recording(result, operands, fakes, last)
        # A call that gives its argument back must give the very object that the model passed.
        return next((tensor for tensor in tensors if _exchanged(tensor) is result), result)

    def _recording(
        self, result: object, operands: Sequence[_Operand], fakes: Sequence[torch.Tensor | None], last: Node | None
    ) -> _Recording:
        """Describe the call that was just traced. `fakes` lay behind its operands, and `last` ended the graph."""
        items = result if isinstance(result, list | tuple) else [result]
        tensors = [item for item in items if isinstance(item, torch.Tensor)]
        if not tensors or len(tensors) < len(items):
            raise _Unrepeatable
        arguments = [_exchanged(operand.tensor) for operand in operands]
        # Functionalisation puts another fake tensor behind one that was written to.
        if any(torch_compat.fake_behind(tensor) is not fake for tensor, fake in zip(arguments, fakes, strict=True)):
            raise _Unrepeatable
        indices = {id(tensor): index for index, tensor in enumerate(arguments)}
        argument_memory = {torch_compat.fake_memory(fake) for fake in fakes}
        results: list[_Operand | int] = []
        memories = []
        for tensor in tensors:
            if id(tensor) in indices:
                results.append(indices[id(tensor)])
                continue
            operand, fake = self._operand(tensor), torch_compat.fake_behind(tensor)
            if fake is None or tensor.requires_grad:
                raise _Unrepeatable
            results.append(_Operand(fake, operand.layout, operand.node))
            memories.append(torch_compat.fake_memory(fake))
        returns_views = not argument_memory.isdisjoint(memories)
        if not returns_views and len(set(memories)) < len(memories):  # its results are views of each other
            raise _Unrepeatable
        inputs = [operand.node for operand in operands]
        nodes = self._nodes_after(last, inputs, [output.node for output in results if isinstance(output, _Operand)])
        return _Recording(inputs, nodes, results, type(result) if items is result else None, returns_views)

    def _newest_nodes(self) -> Iterator[Node]:
        return iter(() if self._graph is None else reversed(self._graph.nodes))

    def _last_node(self) -> Node | None:
        return next(self._newest_nodes(), None)

    def _nodes_after(
        self, last: Node | None, inputs: Sequence[Node | None], outputs: Sequence[Node | None]
    ) -> list[_RecordedNode]:
        """Return the nodes that follow `last`, provided that they compute `outputs` from `inputs` and sizes alone."""
        if self._graph is None:
            return []
        known, recorded = set(inputs), []
        if last is None or len(known) < len(inputs):
            raise _Unrepeatable
        node = last.next
        while node.op != "root":
            if isinstance(value(node), _SYMBOLIC):
                _expression(value(node))
            else:
                sources = [source for source in node.all_input_nodes if not isinstance(value(source), _SYMBOLIC)]
                if node.op != "call_function" or torch_compat.mutates(node.target) or not known.issuperset(sources):
                    raise _Unrepeatable
                known.add(node)
                recorded.append(_RecordedNode(node, node.target, node.args, node.kwargs, value(node)))
            node = node.next
        if not known.issuperset(outputs):
            raise _Unrepeatable
        return recorded

    def _repeat(self, recording: _Recording, call: _Call, operands: Sequence[_Operand]) -> Any:
        """Copy a recording's nodes, and return stand-ins for its results. The copies share their fake tensors."""
        copies = dict(zip(recording.inputs, (operand.node for operand in operands), strict=True))
        if self._graph is not None:
            for recorded in recording.nodes:
                args: Any = map_arg(recorded.args, lambda node: copies.get(node, node))
                kwargs: Any = map_arg(recorded.kwargs, lambda node: copies.get(node, node))
                copies[recorded.node] = copy = torch_compat.append_node(self._graph, recorded.target, args, kwargs)
                set_value(copy, recorded.result)
        if recording.returns_views:  # The call may be made again later, when the model has changed its lists.
            call = _Call(call.function, _copied(call.args), {name: _copied(item) for name, item in call.kwargs.items()})
        results = []
        for index, result in enumerate(recording.results):
            if isinstance(result, int):
                results.append(operands[result].tensor)
                continue
            fake, node = torch_compat.fake_like(result.tensor), copies.get(result.node)
            view_of = (call, index) if recording.returns_views else None
            setattr(fake, _STAND_IN, _StandIn(result.layout, node, torch.is_inference_mode_enabled(), view_of))
            if node is not None:
                torch_compat.set_node(fake, node)
            if recording.returns_views:
                self._views[id(fake)] = fake
            results.append(fake)
        return results[0] if recording.container is None else recording.container(results)

    def _traced_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the traced tensor for a stand-in, which is made once. Any other tensor stays as it is."""
        stand_in = _stand_in(tensor)
        if stand_in is None:
            return tensor
        if stand_in.traced is None and stand_in.in_inference_mode != torch.is_inference_mode_enabled():
            with torch.inference_mode(stand_in.in_inference_mode), torch.no_grad():
                return self._traced_tensor(tensor)
        if stand_in.traced is None:
            if stand_in.view_of is None:
                stand_in.traced = torch_compat.as_functional(torch_compat.fake_like(tensor))
            else:
                # Only the call itself can tell torch what this is a view of. Its new nodes stay unused.
                (function, args, kwargs), index = stand_in.view_of
                result = function(*self.traced(args), **self.traced(kwargs))
                stand_in.traced = result if isinstance(result, torch.Tensor) else result[index]
                stand_in.view_of = None
                del self._views[id(tensor)]
            if stand_in.node is not None:
                torch_compat.set_node(torch_compat.fake_behind(stand_in.traced), stand_in.node)
        return stand_in.traced


def _stand_in(item: object) -> _StandIn | None:
    return getattr(item, _STAND_IN, None) if isinstance(item, torch.Tensor) else None


def _copied(item: Any) -> Any:
    """Return an argument with a copy of each list in it."""
    return type(item)(map(_copied, item)) if type(item) in (list, tuple) else item


def _exchanged(item: Any) -> Any:
    """Return the traced tensor that a stand-in has been exchanged for. Anything else stays as it is."""
    stand_in = _stand_in(item)
    return item if stand_in is None or stand_in.traced is None else stand_in.traced


def _expression(number: int | torch.SymInt | torch.SymFloat | torch.SymBool) -> Hashable:
    """Return a size as an int or a sympy expression, which can be compared without adding a guard."""
    if isinstance(number, int):
        return number
    if number.node.hint is None:  # it depends on the data
        raise _Unrepeatable
    expression = number.node.expr
    return int(expression) if expression.is_Integer else expression
