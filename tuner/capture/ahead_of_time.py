"""Captures a whole call of a model as one partitioned graph, ahead of time."""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.nn.modules import module as modules

from tilewright import torch_compat
from tilewright.capture import tracing_lock
from tilewright.capture.examples import Axis, Example
from tilewright.capture.guards import ModelGuards, sizes_as_integers
from tilewright.capture.model_call import ModelCall
from tilewright.capture.repeated_calls import RepeatedCalls
from tilewright.capture.sparse_weights import SparseWeights
from tilewright.errors import Error, InputError
from tilewright.graph.facts import facts, set_module, set_value, value
from tilewright.graph.fake_tensors import Unsupported, dense_like, expression, is_cast, root
from tilewright.graph.low_bit.operators import as_nodes
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.pipeline import run_passes
from tilewright.ops.sparse.reading import is_sparse
from tilewright.runtime.saved import structures
from tilewright.torch_compat import DimDynamic, StatelessSymbolicContext


@dataclass(frozen=True)
class Captured:
    """Attributes:
    aten: The graph as it was traced, and `module` its partitioned form. It takes the call's tensors and then the
        `constants`. It returns the result's, and then the new values of
        the `updated` inputs.
    symbols: That of each axis that was left free, and `extents` what tracing made of it: a number if the model fixes
        it.
    guards: What must hold of the symbols.
    kept: What the graph names by handles.
    """

    aten: GraphModule
    module: ModelGraph
    constants: list[torch.Tensor]
    result: structures.Structure
    updated: list[int]
    symbols: dict[Axis, sympy.Symbol]
    extents: dict[Axis, Any]
    guards: list[Any]
    kept: Any


def capture(example: Example, tensors: Sequence[torch.Tensor], free: Collection[Axis]) -> Captured:
    """At the sizes of `tensors`, with the `free` axes left to run time."""
    try:
        with tracing_lock.lock, torch.inference_mode(False), torch.no_grad():
            return _captured(example, tensors, free)
    except Unsupported as reason:
        raise InputError(f"the model cannot be saved: {reason}") from None


def _captured(example: Example, tensors: Sequence[torch.Tensor], free: Collection[Axis]) -> Captured:
    model = example.model if isinstance(example.model, torch.nn.Module) else None
    call, count = ModelCall(model, (), {}), len(tensors)
    if stray := next((tensor.device for tensor in call.tensors if not tensor.is_cpu), None):
        raise Unsupported(f"it has a tensor on {stray}, and saved models run on the CPU")
    constants = [tensor for tensor in call.tensors if not is_sparse(tensor)]
    environment = torch_compat.ShapeEnv(duck_shape=False)
    mode = torch_compat.FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    fakes = [_fake(mode, x, [(place, axis) in free for axis in range(x.ndim)]) for place, x in enumerate(tensors)]
    guards = ModelGuards(environment, [size for fake in fakes for size in fake.shape])
    fakes += [mode.from_tensor(tensor.detach(), static_shapes=True) for tensor in constants]
    symbols = {(place, axis): expression(fakes[place].shape[axis]) for place, axis in free}
    found: list[structures.Structure] = []
    sparse = SparseWeights()

    def flat(*inputs: torch.Tensor) -> list[Any]:
        dense, leaves = iter(inputs[count:]), list[tuple[str, Any]]()
        own = [tensor if is_sparse(tensor) else next(dense) for tensor in call.tensors]
        with RepeatedCalls() as calls, guards, sparse, sizes_as_integers():
            result = call.run(lambda: example.call(inputs[:count]), own, _is_state)
        found.append(structures.described(result, "the result", _is_computed, leaves))
        return [calls.traced(leaf) for _, leaf in leaves]

    with _tracing(), _noting_modules(model), as_nodes():
        module, updated = torch_compat.trace_functionally(flat, fakes)
    if updated and updated[-1] >= count:
        name = next(name for own, name in call.slots if own[name] is constants[updated[-1] - count])
        raise Unsupported(
            f"it changes its own tensor {name}; pass such state as an input, which it may update in place"
        )
    _detach_sizes(module.graph)
    _store_copies_densely(module.graph)
    _fold(module, constants, count, mode)
    traced = len(environment.guards)
    binding = guards.rules()
    rewritten = run_passes(ModelGraph.with_weights(module, range(count, count + len(constants))))
    # The passes ask of strides, which changes no result, and fix the sizes that a kernel is made for.
    binding += [guard.expr for guard in environment.guards[traced:] if isinstance(guard.expr, sympy.Eq)]
    extents = {(place, axis): expression(fakes[place].shape[axis]) for place, axis in free}
    return Captured(module, rewritten, constants, found[0], updated, symbols, extents, binding, sparse)


def _is_state(item: Any) -> bool:
    """A model may keep what it derives from its weights, as an LSTM does. `Saver` checks that no kept tensor bears on
    the next call, but a count may do so only much later."""
    return isinstance(item, int | float | torch.SymInt)


def _store_copies_densely(graph: Graph) -> None:
    """An assignment to a slice is traced as a copy with the slice's strides, which no kernel writes."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        if all("_scatter" in str(user.target) for user in node.users):
            set_value(node, dense_like(value(node)))


def _is_computed(item: Any) -> bool:
    return isinstance(item, torch.Tensor | torch.SymInt)


def _fake(mode: Any, tensor: torch.Tensor, free: Sequence[bool]) -> Any:
    kinds = [DimDynamic.DYNAMIC if each else DimDynamic.STATIC for each in free]
    return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds))


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    try:
        with torch_compat.quiet_tracing(), warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, Unsupported):
        raise
    except Exception as error:  # tracing fails in many ways
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        if "DataDependent" in type(error).__name__ or "data-dependent" in reason:
            reason = "a branch or a shape depends on a tensor's values; tilewright.compile can run such a model"
        raise Unsupported(reason if isinstance(error, Error) else f"tracing it failed: {reason}") from error


@contextlib.contextmanager
def _noting_modules(model: torch.nn.Module | None) -> Iterator[None]:
    """Give each new node the path of its innermost module."""
    names = {id(module): name for name, module in model.named_modules()} if model is not None else {}
    stack, thread = [""], threading.get_ident()

    def note(module: torch.nn.Module, _: Any, *result: Any) -> None:
        if id(module) in names and threading.get_ident() == thread:
            graph = torch_compat.traced_graph()
            assert graph
            for node in itertools.takewhile(lambda node: facts(node).module is None, reversed(graph.nodes)):
                set_module(node, stack[-1])
            stack[:] = stack[:-1] if result else [*stack, names[id(module)]]

    with modules.register_module_forward_pre_hook(note), modules.register_module_forward_hook(note):
        yield


def _detach_sizes(graph: Graph) -> None:
    """A plan computes every size from the inputs' shapes. A tensor that a size was read from would seem to have one
    more user, and could not be fused with the real one."""
    sizes = [node for node in graph.nodes if node.op == "call_function" and isinstance(value(node), torch.SymInt)]
    fixed = {node: number for node in sizes if isinstance(number := expression(value(node)), int)}
    for node in sizes:
        node.target, node.args, node.kwargs = int, (), {}
    for user in {user for node in fixed for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: fixed.get(node, node))


def _fold(module: GraphModule, constants: list[torch.Tensor], count: int, mode: Any) -> None:
    """Compute now all that no input bears on. Each such tensor that the rest reads becomes an input and a constant."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch_compat.aten_assert_tensor_metadata.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    inputs = list(graph.find_nodes(op="placeholder"))
    known: dict[Node, Any] = dict(zip(inputs[count:], constants, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            known[node] = operator.attrgetter(node.target)(module)
            if not isinstance(known[node], torch.Tensor):
                raise Unsupported("it has a branch or a loop of torch's, such as torch.cond")
            set_value(node, mode.from_tensor(known[node], static_shapes=True))
        elif node.op == "call_function" and all(map(known.__contains__, node.all_input_nodes)) and _is_pure(node):
            arguments: Any = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*arguments[0], **arguments[1])
    read = (root(node) for node in known if not all(map(known.__contains__, node.users)))
    for node in [node for node in dict.fromkeys(read) if node.op != "placeholder"]:
        example = value(node)
        if not isinstance(example, torch.Tensor):
            raise Unsupported(f"it reads a number out of a weight, by {node.target}")
        with graph.inserting_after(inputs[-1]):
            inputs.append(graph.placeholder(f"folded_{len(inputs)}"))
        set_value(inputs[-1], example)
        same = known[node].stride() == example.stride()
        constants.append(
            known[node] if same else known[node].new_empty_strided(example.shape, example.stride()).copy_(known[node])
        )
        node.replace_all_uses_with(inputs[-1])
    for node in reversed([node for node in known if node.op != "placeholder"]):
        if not node.users:
            graph.erase_node(node)


def _is_read_by_layers(node: Node) -> bool:
    """Whether it is autocast's cast of a weight, which a layer's packing makes after it has folded a norm in."""
    return is_cast(node) and node.all_input_nodes[0].op == "placeholder" and all(map(_is_window, node.users))


def _is_window(node: Node) -> bool:
    return node.target is torch.ops.aten.convolution.default and not node.args[6] and value(node).ndim <= 4


def _is_pure(node: Node) -> bool:
    if _is_read_by_layers(node):
        return False
    random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not (random or torch_compat.mutates(node.target) or isinstance(value(node), torch.SymInt))
