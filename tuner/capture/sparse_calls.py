"""Captures a call with sparse tensors for `tilewright.compile`, since Dynamo takes no sparse tensor.

The trace is the one that saved models use. But the sizes are fixed, and nothing is computed from the weights ahead of
time, because a compiled model's weights may change.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from tilewright import torch_compat
from tilewright.capture.ahead_of_time import trace
from tilewright.capture.data_dependent import hide_data_dependent_values
from tilewright.capture.decompositions import require_eager_meaning
from tilewright.capture.model_call import PLAIN, ModelCall
from tilewright.capture.sparse_tracing import SparseTracer
from tilewright.graph.facts import set_value
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.model_graph import append_placeholder
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.reader import is_sparse
from tilewright.torch_compat import pytree

# Checking a call may run it on dense tensors, and a sparse tensor's stand-in can be larger than any memory.
_MOST_CHECKED_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class SparseCall:
    """The graph of a call. It returns the result's tensors, and then the new values of the updated inputs.

    Attributes:
        module: The graph, which takes a `Matrix` for each sparse input.
        outside: The tensors that the call reads from outside the model and its arguments, such as a closure's.
        sources: For each input of the graph, its index in the list of the call's tensors and then those from outside.
        weights: The positions of the inputs that are weights.
        updated: The positions of the inputs that the call writes to.
        result: Makes what the call returns from the graph's first outputs.
    """

    module: GraphModule
    outside: Sequence[torch.Tensor]
    sources: Sequence[int]
    weights: Collection[int]
    updated: Sequence[int]
    result: Callable[[Sequence[object]], Any]


def capture_sparse_call(
    model: torch.nn.Module | None,
    function: Callable[..., Any],
    call: ModelCall,
    read: Callable[[int, torch.Tensor], Matrix],
    changing: Collection[int],
) -> SparseCall:
    """Trace a call, or raise Unsupported. Hold the tracing lock.

    Args:
        model: The model whose tensors `function` reads, if there is one.
        function: The function to call.
        call: The model's tensors and the call's arguments.
        read: Reads a sparse tensor. It is also given the tensor's index, which counts as `SparseCall.sources` do.
        changing: The indices of the sparse tensors that change too often to be packed as weights.
    """
    sources = [index for index, tensor in enumerate(call.tensors) if not is_sparse(tensor)]
    dense = [call.tensors[index] for index in sources]
    for tensor in dense:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.layout != torch.strided:
            raise Unsupported(f"a graph cannot take a {type(tensor).__name__} with the layout {tensor.layout}")
    log, sparse, result = _CallLog(), SparseTracer(frozen=False), _Result()

    def flat_call(*inputs: torch.Tensor) -> list[torch.Tensor]:
        log.calls.clear()  # `trace` may start over
        traced = iter(inputs)
        tensors = [tensor if is_sparse(tensor) else next(traced) for tensor in call.tensors]
        with log, sparse.tracing():
            returned = call.run(function, tensors)
        return [sparse.traced(tensor) for tensor in result.take_apart(returned)]

    with torch.inference_mode(False), torch.no_grad():
        with torch_compat.FakeTensorMode(shape_env=torch_compat.ShapeEnv(), allow_non_fake_inputs=True) as mode:
            fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu") for x in dense]
        module, updated = trace(flat_call, fakes, model)
        if any(torch_compat.mutates(node.target) for node in module.graph.nodes):
            raise Unsupported("it changes a tensor outside the model in place")
        require_eager_meaning(log.calls)
        dense += _take_literals_as_inputs(module, mode)
        indices = {id(tensor): index for index, tensor in enumerate(call.tensors)}
        inputs = [*dense, *sparse.inputs]
        outside = [tensor for tensor in inputs if id(tensor) not in indices]
        indices |= {id(tensor): index for index, tensor in enumerate(outside, len(call.tensors))}
        matrices = [read(indices[id(tensor)], tensor) for tensor in sparse.inputs]
        steady = [indices[id(tensor)] not in changing for tensor in sparse.inputs]
        sparse.finish(module, dense, matrices, steady)
    hide_data_dependent_values(module.graph)
    module.recompile()
    sources = [indices[id(tensor)] for tensor in inputs]
    weights = {
        position
        for position, index in enumerate(sources)
        if not call.weights <= index < len(call.tensors) or isinstance(inputs[position], torch.nn.Parameter)
    }
    return SparseCall(module, outside, sources, weights, updated, result.put_together)


class _CallLog(torch.overrides.TorchFunctionMode):
    """The mode that lists the calls of torch which compute a tensor from tensors, to be checked against eager."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], Sequence[object], Mapping[str, object]]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Unsupported("it assigns to the data of a tensor, which tracing does not follow")
        result = function(*args, **kwargs or {})
        computes = isinstance(result, torch.Tensor | tuple) and not isinstance(result, torch.Size)
        if computes and args and isinstance(args[0], torch.Tensor) and not any(map(_is_huge, (*args, result))):
            self.calls.append((function, args, kwargs or {}))
        return result


def _is_huge(item: object) -> bool:
    elements = item.numel() if isinstance(item, torch.Tensor) else 0
    return isinstance(elements, int) and elements > _MOST_CHECKED_ELEMENTS


class _Result:
    """The structure and the plain values of a call's result, which are the same in every call of a graph."""

    def take_apart(self, returned: object) -> list[torch.Tensor]:
        """Remember the structure and the plain values of a result, and return its tensors."""
        leaves, self._tree = pytree.tree_flatten(returned)
        for leaf in leaves:
            if not (isinstance(leaf, torch.Tensor) or type(leaf) in PLAIN):
                raise Unsupported(f"a graph cannot return a {type(leaf).__name__}")
        self._leaves = [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def put_together(self, tensors: Sequence[object]) -> Any:
        """Return such a result with other tensors."""
        remaining = iter(tensors)
        return pytree.tree_unflatten([next(remaining) if leaf is ... else leaf for leaf in self._leaves], self._tree)


def _take_literals_as_inputs(module: GraphModule, mode: Any) -> list[torch.Tensor]:
    """Make an input of each tensor that the trace has as an attribute, so that a layer can pack it. Return them."""
    placeholders: dict[int, torch.fx.Node] = {}
    literals = []
    for node in module.graph.find_nodes(op="get_attr"):
        literal = operator.attrgetter(str(node.target))(module)
        if not isinstance(literal, torch.Tensor):
            raise Unsupported("it has a branch or a loop of torch's, such as torch.cond")
        if id(literal) not in placeholders:
            placeholders[id(literal)] = append_placeholder(module.graph, "outside")
            set_value(placeholders[id(literal)], mode.from_tensor(literal.detach(), static_shapes=True))
            literals.append(literal)
        node.replace_all_uses_with(placeholders[id(literal)])
        module.graph.erase_node(node)
    return literals
