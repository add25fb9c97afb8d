"""Lowers a graph and the kernels of its steps to a plan. Compiling, saving and profiling all do so through `lower`."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.fx.node import Argument

from tilewright.graph.facts import InputKind, facts, position_of, tensor_of, value
from tilewright.graph.fake_tensors import Unsupported, gpu_of, is_plain, is_size, is_view, operands_of, root
from tilewright.graph.layers import layer_of
from tilewright.graph.lowering import python_steps
from tilewright.graph.lowering.arena_slots import has_aligned_offset, lay_out_arena
from tilewright.graph.lowering.choices import KernelCall
from tilewright.graph.lowering.sizes import SizeTable
from tilewright.graph.model_graph import ModelGraph, results_of
from tilewright.graph.sparse.steps import SparseStep
from tilewright.ops.aten import caches
from tilewright.runtime.code import Code
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.plan.devices import Device
from tilewright.runtime.plan.driver import Driver
from tilewright.runtime.plan.encoding import KernelCode
from tilewright.runtime.plan.plan import UNTIMED, KernelStep, NewObject, OperandStorage, OperatorStep, Plan, StepOperand
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.programs import ProgramOperator

_TOKEN_AXIS = 2  # of a cache, whose shape is (batch, heads, tokens, depth)


@dataclass(frozen=True)
class LoweredGraph:
    """A plan, together with all that it refers to by index.

    Attributes:
        graph: The graph that was lowered.
        calls: The kernel of each step that has one.
        plan: The plan.
        steps: The node that each of the plan's timers times.
        kernels: The code of each of the plan's kernels.
        kernel_gpus: The GPU that each of those kernels runs on, or None for the CPU.
        operators: The node of each of the plan's operators.
        layers: The layers that have kernels. Their packed tensors are the plan's first constants, in this order.
        embedded: The positions of the weights that are the plan's remaining constants, in order.
    """

    graph: ModelGraph
    calls: Mapping[Node, KernelCall]
    plan: Plan
    steps: Sequence[Node]
    kernels: Sequence[Code]
    kernel_gpus: Sequence[torch.device | None]
    operators: Sequence[Node]
    layers: Sequence[Node]
    embedded: Sequence[int]

    def driver(self, waits: bool) -> Driver:
        """Return what runs the plan. Unless it `waits`, a step on a GPU counts only the time of its launch."""
        devices: dict[torch.device | None, Device] = {}
        kernels = []
        for code, gpu in zip(self.kernels, self.kernel_gpus, strict=True):
            if gpu not in devices:
                devices[gpu] = code.launcher.cpu() if gpu is None else CudaDevice(gpu, waits)
            kernels.append(KernelCode([(variant.size, variant.address) for variant in code.variants], devices[gpu]))
        return Driver(self.plan, kernels, [self._function(node, waits) for node in self.operators])

    def _function(self, node: Node, waits: bool) -> python_steps.StepFunction:
        if call := self.calls.get(node):
            return python_steps.sparse_launch(node, call.kernel)
        function = python_steps.in_torch(node, self.graph.module)
        return python_steps.waiting_for_gpu(function) if waits and gpu_of(node) else function


def lower(graph: ModelGraph, calls: Mapping[Node, KernelCall], embed_weights: bool = False) -> LoweredGraph:
    """Write the plan of a graph that the passes have rewritten.

    Args:
        graph: The graph.
        calls: The kernel of each step that has one. torch runs the other steps.
        embed_weights: Make the weights constants of the plan, as a saved model needs, and not inputs of each call.
            They must then be the graph's last inputs.

    Raises:
        Unsupported: A size cannot be computed from the sizes of the inputs.
    """
    return _PlanWriter(graph, calls, embed_weights).write()


class _PlanWriter:
    """Walks a graph once, and writes a step of the plan for each step of the graph."""

    def __init__(self, graph: ModelGraph, calls: Mapping[Node, KernelCall], embed_weights: bool) -> None:
        self._graph = graph
        self._embed_weights = embed_weights
        self._table = SizeTable(graph)
        self._timers = {node: timer for timer, node in enumerate(graph.steps)}
        self._all_calls = {node: calls[node] for node in self._timers if node in calls}
        # The driver launches these. A sparse step's kernel is launched from Python, as an operator step.
        self._calls = {node: call for node, call in self._all_calls.items() if not isinstance(node.target, SparseStep)}
        self._cpu_calls = {node: call for node, call in self._calls.items() if call.kernel.target == "cpu"}
        self._kernel_results = {result for node in self._calls for result in results_of(node)}
        self._arena = lay_out_arena(self._calls, self._table)

        self._packed: dict[Node, list[StepOperand]] = {}
        self._packed_count = 0
        for node, call in self._calls.items():
            if layer := layer_of(node):
                indices = range(self._packed_count, self._packed_count + layer.constant_count(call.kernel))
                self._packed[node] = [StepOperand(OperandStorage.PACKED, index) for index in indices]
                self._packed_count = indices.stop
        self._embedded: dict[int, int] = {}  # from a weight's position to its index among the constants

        passed = [node for node in graph.placeholders if not self._is_embedded(node)]
        if embed_weights and graph.positions(InputKind.WEIGHT) != list(range(len(passed), len(graph.inputs))):
            raise ValueError("weights can be embedded in a plan only if they are the graph's last inputs")
        self._objects = {node: index for index, node in enumerate(passed)}
        self._object_count = len(passed)

        # A CPU kernel that computes a cache's new tokens stores them straight into the cache's window.
        self._window_of: dict[Node, Node] = {}
        for write in graph.calls_of(caches.write):
            window, tokens = operands_of(write)
            if tokens.target is operator.getitem and tokens.args[0] in self._cpu_calls:
                self._window_of[tokens] = window

        self._kernels: dict[tuple[Code, torch.device | None], int] = {}
        self._operators: list[Node] = []
        self._steps: list[KernelStep | OperatorStep] = []
        # Kernel steps are held back until an operator needs one of their results, so that they form long native runs.
        self._held_steps: list[KernelStep] = []
        self._held_results: set[Node] = set()

    def write(self) -> LoweredGraph:
        """Write every step in the order of the graph, and return the finished plan."""
        for node in self._graph.nodes:
            if node in self._calls:
                self._add_kernel_step(node)
            elif node in self._timers or (node.target is caches.write and node.args[1] not in self._window_of):
                self._add_operator_step(node)
        self._require_sizes_that_kernels_take()
        self._release_held_steps()
        outputs = list(map(self._output, self._graph.outputs))
        plan = Plan(self._table.sizes(), self._steps, outputs, self._arena.size, self._object_count, len(self._timers))
        return LoweredGraph(
            graph=self._graph,
            calls=self._all_calls,
            plan=plan,
            steps=list(self._timers),
            kernels=[code for code, _ in self._kernels],
            kernel_gpus=[gpu for _, gpu in self._kernels],
            operators=self._operators,
            layers=list(self._packed),
            embedded=list(self._embedded),
        )

    def _require_sizes_that_kernels_take(self) -> None:
        for call in self._calls.values():
            for size in call.sizes:
                self._table.require(self._table.apply("lt", 0, size))
            op = call.kernel.op
            if isinstance(op, ProgramOperator) and op.program.symbols:
                self._table.require_program(op.program, call.sizes)

    def _add_kernel_step(self, node: Node) -> None:
        """Append the step that calls a node's kernel. It allocates each result that has no memory assigned yet."""
        call, results = self._calls[node], results_of(node)
        allocated = [result for result in results if result not in self._arena.starts and result not in self._window_of]
        new = list(map(self._new_object, allocated))
        gpu = None if node in self._cpu_calls else tensor_of(results[0]).device
        inputs = [self._view(source) if gpu is None else self._gpu_operand(source, gpu) for source in operands_of(node)]
        operands = [*self._packed.get(node, ()), *inputs, *map(self._view, results)]
        kernel = self._kernels.setdefault((call.kernel.code, gpu), len(self._kernels))
        size = self._table.index_of(self._table.product(call.sizes))
        flag = self._arena.flags.get(node)
        self._held_steps.append(KernelStep(kernel, size, operands, new, flag, self._timers[node]))
        self._held_results.update(root(self._window_of.get(result, result)) for result in results)

    def _add_operator_step(self, node: Node) -> None:
        """Add a step that calls Python. Its operands are those that the functions of `python_steps` take."""
        if node.is_impure() or self._held_results.intersection(map(root, node.all_input_nodes)):
            self._release_held_steps()
        layer = layer_of(node)
        operands = list(map(self._whole, operands_of(node) if layer else node.all_input_nodes))
        if layer:
            weights = [StepOperand(OperandStorage.WHOLE, source.position) for source in layer.sources]
            shape = [
                StepOperand(OperandStorage.NUMBER, self._table.index_of(extent)) for extent in tensor_of(node).shape
            ]
            operands = [*weights, *shape, *operands]
        result = self._new_object(node)
        self._steps.append(OperatorStep(len(self._operators), operands, result, self._timers.get(node, UNTIMED)))
        self._operators.append(node)

    def _gpu_operand(self, node: Node, gpu: torch.device) -> StepOperand:
        """Describe an operand of a GPU's kernel. Unless it is known to be aligned, a step first makes sure of that."""
        if is_size(node):
            return self._view(node)
        tensor = tensor_of(node)
        if tensor.device != gpu:
            raise Unsupported(f"a kernel on {gpu} would read a tensor on {tensor.device}")
        if root(node) in self._kernel_results and has_aligned_offset(node):
            return self._view(node)
        if root(node) in self._held_results:
            self._release_held_steps()
        operands, aligned = [self._whole(node)], NewObject(self._next_object())
        self._steps.append(OperatorStep(len(self._operators), operands, aligned, UNTIMED))
        self._operators.append(Node(self._graph.fx, "aligned", "call_function", python_steps.aligned, (), {}))
        return StepOperand(OperandStorage.OBJECT, aligned.object, self._table.layout(tensor, tensor), tensor.ndim)

    def _release_held_steps(self) -> None:
        self._steps += self._held_steps
        self._held_steps = []
        self._held_results = set()

    def _next_object(self) -> int:
        self._object_count += 1
        return self._object_count - 1

    def _new_object(self, node: Node) -> NewObject:
        """Give the node's result an index among the objects, and describe it."""
        index = self._objects[node] = self._next_object()
        if not is_plain(value(node)):
            return NewObject(index)
        tensor = tensor_of(node)
        layout = self._table.layout(tensor, tensor)
        return NewObject(index, dtype_of(tensor.dtype), layout, tensor.ndim, str(tensor.device))

    def _object(self, node: Node) -> int:
        """Return the index of the node's object. What is no step, such as an item of a tuple, is made on first use."""
        if node not in self._objects:
            self._add_operator_step(node)
        return self._objects[node]

    def _is_embedded(self, node: Node) -> bool:
        return self._embed_weights and facts(node).is_weight

    def _view(self, node: Node) -> StepOperand:
        """Describe the node as a kernel takes it: as a view of the memory that holds it."""
        if is_size(node):
            # A kernel takes a size as the length of a vector of bytes. It never reads them, so any address will do.
            return StepOperand(OperandStorage.ARENA, 0, self._table.index_of(0, value(node), 1), 1)
        tensor = tensor_of(node)
        if window := self._window_of.get(node):
            owner, whole = root(window), tensor_of(window)
            earlier_tokens = whole.shape[_TOKEN_AXIS] - tensor.shape[_TOKEN_AXIS]
            start = whole.storage_offset() + earlier_tokens * whole.stride(_TOKEN_AXIS)
            index = self._object(owner)
            layout = self._table.layout(tensor, tensor_of(owner), start)
            return StepOperand(OperandStorage.OBJECT, index, layout, tensor.ndim)
        owner = root(node)
        layout = self._table.layout(tensor, tensor_of(owner))
        if owner in self._arena.starts:
            return StepOperand(OperandStorage.ARENA, self._arena.starts[owner], layout, tensor.ndim)
        if self._is_embedded(owner):
            index = self._embedded.setdefault(position_of(owner), self._packed_count + len(self._embedded))
            return StepOperand(OperandStorage.CONSTANT, index, layout, tensor.ndim)
        return StepOperand(OperandStorage.OBJECT, self._object(owner), layout, tensor.ndim)

    def _whole(self, node: Node) -> StepOperand:
        """Describe the node as a Python function or the caller takes it: as a number, a view, or an object."""
        if is_size(node):
            return StepOperand(OperandStorage.NUMBER, self._table.index_of(value(node)))
        if isinstance(value(node), torch.Tensor) and (is_view(node) or self._is_embedded(node)):
            return self._view(node)
        return StepOperand(OperandStorage.WHOLE, self._object(node))

    def _output(self, returned: Argument) -> StepOperand:
        if not isinstance(returned, Node):
            # A plain value, such as None, comes from an operator of its own. Its node stays out of the graph.
            return self._whole(Node(self._graph.fx, "literal", "call_function", lambda: returned, (), {}))
        if self._embed_weights and is_plain(value(returned)):
            return self._view(returned)  # A saved model's constants are flat, so its outputs are all views.
        return self._whole(returned)
