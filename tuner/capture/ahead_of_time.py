"""Captures a whole call of a model as one graph, without Dynamo. Saving and tuning share this capture."""

from __future__ import annotations

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import sympy
import torch
from torch.fx import Graph, GraphModule, map_arg
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from tilewright import torch_compat
from tilewright.capture import tracing_lock
from tilewright.capture.examples import Axis
from tilewright.capture.folding import fold_constants
from tilewright.capture.guards import ModelGuards, sizes_as_integers
from tilewright.capture.model_call import ModelCall
from tilewright.capture.repeated_calls import RepeatedCalls
from tilewright.capture.sparse_tracing import SparseTracer
from tilewright.errors import Error, InputError
from tilewright.graph.facts import GraphInput, InputKind, facts, set_module, set_value, value
from tilewright.graph.fake_tensors import Unsupported, dense_like, depends_on_data, expression
from tilewright.graph.low_bit.operators import as_nodes
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.pipeline import run_passes
from tilewright.graph.sparse.inference import is_sparse_node
from tilewright.graph.sparse.steps import SparseStep
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.reader import is_sparse, read
from tilewright.runtime.saved import structures
from tilewright.torch_compat import DimDynamic, StatelessSymbolicContext

_LONGEST_REASON = 300
_DATA_DEPENDENT = "a branch or a shape depends on a tensor's values"


class Traceable(Protocol):
    """A call of a model, as a function of a flat list of tensors."""

    @property
    def model(self) -> object:
        """The module whose parameters and buffers the call reads, or else any callable."""

    @property
    def names(self) -> Sequence[str]:
        """The name of each tensor."""

    def call(self, tensors: Sequence[torch.Tensor]) -> object:
        """Make the call on these tensors."""


@dataclass(frozen=True)
class Captured:
    """The graph of one call of a model, with the sizes that it holds for.

    The graph takes the call's tensors and then the constants. It returns the result's tensors, and then the new values
    of the updated inputs.

    Attributes:
        traced: The graph before any pass.
        graph: The graph after all passes.
        constants: The model's weights, and all that was computed from them alone.
        result: The structure of the call's result.
        updated: The indices of the inputs that the call writes to.
        symbols: The symbol of each axis that was left free. An axis that was traced at extent 1 has that number.
        extents: What tracing made of each symbol: another expression, or a number if the model fixes the axis.
        guards: The relations that must hold between the symbols.
    """

    traced: ModelGraph
    graph: ModelGraph
    constants: list[torch.Tensor | Matrix]
    result: structures.Structure
    updated: list[int]
    symbols: Mapping[Axis, sympy.Symbol | int]
    extents: Mapping[Axis, sympy.Expr | int]
    guards: Sequence[sympy.Basic]

    def holds_at(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Tell whether the graph's limits allow inputs of these shapes. Only the free axes are looked at."""
        numbers = {axis: sympy.Integer(shapes[axis[0]][axis[1]]) for axis in self.symbols}
        values = {symbol: numbers[axis] for axis, symbol in self.symbols.items() if not isinstance(symbol, int)}
        rules = [*(sympy.Eq(numbers[axis], extent) for axis, extent in self.extents.items()), *self.guards]
        try:
            return all(rule.xreplace(values) is sympy.true for rule in rules)
        except ZeroDivisionError:
            return False


def capture(call: Traceable, tensors: Sequence[torch.Tensor], free: Collection[Axis]) -> Captured:
    """Capture the call at the sizes of `tensors`, with the `free` axes left to run time."""
    try:
        with tracing_lock.lock, tracing_lock.rare_collections(), torch.inference_mode(False), torch.no_grad():
            return _captured(call, tensors, free)
    except Unsupported as reason:
        advice = "; tilewright.compile can run such a model" if str(reason) == _DATA_DEPENDENT else ""
        raise InputError(f"the model cannot be saved: {reason}{advice}") from None


def trace(
    function: Callable[..., Sequence[object]], fakes: Sequence[torch.Tensor], model: torch.nn.Module | None
) -> tuple[GraphModule, list[int]]:
    """Trace a function from fake tensors to a flat list into a functional ATen graph. Hold the tracing lock.

    Return the graph, and the indices of the inputs that the function writes to, whose new values the graph also
    returns. Each node records the submodule of `model` that it came from.

    `function` is called a second time if the trace that copies repeated calls fails.
    """

    def with_repeats(*inputs: torch.Tensor) -> list[object]:
        with RepeatedCalls() as calls:
            results = function(*inputs)
        return [calls.traced(result) for result in results]

    def trace_once(traced: Callable[..., Sequence[object]]) -> tuple[GraphModule, list[int]]:
        with _noting_modules(model), as_nodes():
            return torch_compat.trace_functionally(traced, list(fakes))

    with _failing_as_unsupported():
        try:
            module, updated = trace_once(with_repeats)
        except (InputError, Unsupported):
            raise
        except Exception:  # A `MissedCall` may come wrapped, and such a call may also fail on a stand-in first.
            module, updated = trace_once(function)
    _detach_sizes(module.graph)
    _store_copies_densely(module.graph)
    return module, updated


def _captured(call: Traceable, tensors: Sequence[torch.Tensor], free: Collection[Axis]) -> Captured:
    model = call.model if isinstance(call.model, torch.nn.Module) else None
    weights, count = ModelCall(model, (), {}), len(tensors)
    for tensor in weights.tensors:
        if not tensor.is_cpu:
            raise Unsupported(f"it has a tensor on {tensor.device}, and saved models run on the CPU")
    dense_weights = [tensor for tensor in weights.tensors if not is_sparse(tensor)]
    environment = torch_compat.ShapeEnv(duck_shape=False)
    mode = torch_compat.FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # repeated calls never reach it, so its cache would cost more than it saves
    fakes = []
    for index, tensor in enumerate(tensors):
        kinds = [DimDynamic.DYNAMIC if (index, axis) in free else DimDynamic.STATIC for axis in range(tensor.ndim)]
        fakes.append(mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds)))
    guards = ModelGuards(environment, [size for fake in fakes for size in fake.shape])
    fakes += [mode.from_tensor(tensor.detach(), static_shapes=True) for tensor in dense_weights]
    symbols = {(index, axis): expression(fakes[index].shape[axis]) for index, axis in free}
    results: list[structures.Structure] = []
    sparse = SparseTracer(frozen=True)

    def flat_call(*inputs: torch.Tensor) -> list[object]:
        dense = iter(inputs[count:])
        traced_weights = [tensor if is_sparse(tensor) else next(dense) for tensor in weights.tensors]
        with guards, sparse.tracing(), sizes_as_integers():
            result = weights.run(lambda: call.call(inputs[:count]), traced_weights, _is_state)
        leaves: list[tuple[str, object]] = []
        results.append(structures.described(result, "the result", _is_computed, leaves))
        return [leaf for _, leaf in leaves]

    module, updated = trace(flat_call, fakes, model)
    if updated and updated[-1] >= count:
        name = weights.name_of(dense_weights[updated[-1] - count])
        raise Unsupported(
            f"it changes its own tensor {name}; pass such state as an input, which it may update in place"
        )
    matrices = [read(tensor, "a sparse weight") for tensor in sparse.inputs]
    sparse.finish(module, [*tensors, *dense_weights], matrices, steady=[True] * len(matrices))
    constants: list[torch.Tensor | Matrix] = [*dense_weights, *matrices]
    constants += (folded := fold_constants(module, constants))
    binding, before_passes = guards.rules(), len(environment.guards)
    traced = ModelGraph(module, _graph_inputs(call.names, model, [*dense_weights, *sparse.inputs, *folded]))
    graph = run_passes(traced)
    _refuse_sparse_steps(graph)
    # The passes ask about strides, which changes no result, and fix the sizes that a kernel is made for.
    binding += [guard.expr for guard in environment.guards[before_passes:] if isinstance(guard.expr, sympy.Eq)]
    extents = {(index, axis): expression(fakes[index].shape[axis]) for index, axis in free}
    return Captured(traced, graph, constants, results[-1], updated, symbols, extents, binding)


def _refuse_sparse_steps(graph: ModelGraph) -> None:
    """Refuse all sparse work that is no layer, since a saved model has no sparse tensors at run time."""
    limit = "only products of sparse weights with dense tensors are saved"
    for node in graph.steps:
        if isinstance(node.target, SparseStep):
            raise Unsupported(f"it passes a sparse tensor to {node.target.name}, and {limit}")
    if any(map(is_sparse_node, graph.outputs)):
        raise Unsupported(f"it returns a sparse tensor, and {limit}")


def _graph_inputs(names: Sequence[str], model: torch.nn.Module | None, constants: Sequence[object]) -> list[GraphInput]:
    """Name the call's tensors and then the constants. A tensor that a module holds gets its path in the model."""
    named = () if model is None else itertools.chain(model.named_parameters(), model.named_buffers())
    paths = {id(tensor): path for path, tensor in named}
    for prefix, module in () if model is None else model.named_modules():
        for name, item in vars(module).items():
            if isinstance(item, torch.Tensor):
                paths.setdefault(id(item), f"{prefix}.{name}".lstrip("."))
    wanted = [(name, InputKind.CALL) for name in names]
    wanted += [(paths.get(id(tensor), "constant"), InputKind.WEIGHT) for tensor in constants]
    inputs: dict[str, GraphInput] = {}
    for position, (name, kind) in enumerate(wanted):
        unique = f"{name}#{position}" if name in inputs else name
        inputs[unique] = GraphInput(unique, kind)
    return list(inputs.values())


def _is_state(item: object) -> bool:
    """Tell whether a model that keeps this value in an attribute must be refused.

    A model may keep what it derives from its weights, as an LSTM does. Saving checks that no kept tensor bears on the
    next call, but a count may do so only much later.
    """
    return isinstance(item, int | float | torch.SymInt)


def _is_computed(item: object) -> bool:
    return isinstance(item, torch.Tensor | torch.SymInt)


@contextlib.contextmanager
def _failing_as_unsupported() -> Iterator[None]:
    """Silence torch's warnings and logs, and turn a failure of tracing into `Unsupported` with a short reason."""
    try:
        with torch_compat.quiet_tracing(), warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, Unsupported):
        raise
    except Exception as error:  # tracing fails in many ways
        reason = str(error).strip().partition("\n")[0][:_LONGEST_REASON] or type(error).__name__
        if "DataDependent" in type(error).__name__ or "data-dependent" in reason:
            reason = _DATA_DEPENDENT
        raise Unsupported(reason if isinstance(error, Error) else f"tracing it failed: {reason}") from error


@contextlib.contextmanager
def _noting_modules(model: torch.nn.Module | None) -> Iterator[None]:
    """Give each new node the path of its innermost module."""
    paths = {} if model is None else {id(module): path for path, module in model.named_modules()}
    stack, thread = [""], threading.get_ident()

    def note_new_nodes() -> None:
        graph = torch_compat.traced_graph()
        assert graph
        for node in itertools.takewhile(lambda node: facts(node).module is None, reversed(graph.nodes)):
            set_module(node, stack[-1])

    def enter(module: torch.nn.Module, *_: object) -> None:
        if id(module) in paths and threading.get_ident() == thread:
            note_new_nodes()
            stack.append(paths[id(module)])

    def leave(module: torch.nn.Module, *_: object) -> None:
        if id(module) in paths and threading.get_ident() == thread:
            note_new_nodes()
            stack.pop()

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
        yield


def _detach_sizes(graph: Graph) -> None:
    """Cut each node that computes a size off from its arguments, and put a fixed size into its users as a number.

    A plan computes every size from the inputs' shapes. A tensor that a size was read from would seem to have one more
    user, and could not be fused with the real one.
    """
    sizes = [node for node in graph.nodes if node.op == "call_function" and isinstance(value(node), torch.SymInt)]
    sizes = [node for node in sizes if not depends_on_data(value(node))]
    numbers = {node: expression(value(node)) for node in sizes}
    fixed = {node: number for node, number in numbers.items() if isinstance(number, int)}
    for node in sizes:
        node.target, node.args, node.kwargs = int, (), {}
    for user in {user for node in fixed for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: fixed.get(node, node))


def _store_copies_densely(graph: Graph) -> None:
    """Make dense what is assigned to a slice. It is traced with the slice's strides, which no kernel writes."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        if all("_scatter" in str(user.target) for user in node.users):
            set_value(node, dense_like(value(node)))
