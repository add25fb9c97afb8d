"""From a partitioned graph to a plan. What only CPU kernels read lies in the arena.

A GPU's kernels are launched one by one on torch's own tensors, since only torch knows when their memory is free again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, position_of, value
from tilewright.graph.fake_tensors import Extent, is_extent, is_view, root
from tilewright.graph.layers import layer_of
from tilewright.graph.lowering.sizes import SizeTable, Term
from tilewright.graph.model_graph import is_step
from tilewright.ops.aten import caches
from tilewright.runtime import dlpack, gpu
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.plan.executor import Executor
from tilewright.runtime.plan.plan import UNTIMED, KernelStep, NewObject, OperandStorage, OperatorStep, Plan, StepOperand
from tilewright.search_space.operators.base import dtype_of

_FLAG_BYTES = 4


@dataclass(frozen=True)
class KernelCall:
    """A kernel for one node, and its run-time sizes there."""

    kernel: Kernel
    sizes: Sequence[Extent]


class Assembly:
    """A plan, and what it names.

    Args:
        fixed: For a saved model, the places of the graph's inputs that are constants of the plan. They must come after
            all others.

    Attributes:
        steps: The node of each timer.
        kernels: Those of the CPU.
        operators: The node of each.
        layers: The nodes whose packed constants come first among the plan's, in order.
        fixed: The places of the inputs that are the other constants, in order.
    """

    def __init__(
        self, module: GraphModule, calls: Mapping[Node, KernelCall], fixed: Collection[int] | None = None
    ) -> None:
        graph, self._module, self._fixed_places = module.graph, module, fixed or ()
        self._flat = fixed is not None
        self.calls, self._native = calls, {node for node, call in calls.items() if call.kernel.target == "cpu"}
        self.steps = list(filter(is_step, graph.nodes))
        self.layers = [node for node in calls if layer_of(node)]
        self.kernels: dict[Any, int] = {}
        self.operators: list[Node] = []
        self.fixed: dict[int, int] = {}
        self._table, self._timers = SizeTable(graph), {node: number for number, node in enumerate(self.steps)}
        self._packed: dict[Node, list[StepOperand]] = {}
        self._constants = 0
        for node in self.layers:
            first, count = self._constants, node.target.constant_count(calls[node].kernel)  # type: ignore[union-attr]
            self._packed[node], self._constants = (
                [StepOperand(OperandStorage.PACKED, first + i) for i in range(count)],
                first + count,
            )
        inputs = (node for node in graph.find_nodes(op="placeholder") if position_of(node) not in self._fixed_places)
        self._objects: dict[Node, int] = {node: position_of(node) for node in inputs}
        self._count = len(self._objects)
        self._done: list[KernelStep | OperatorStep] = []
        self._waiting: list[KernelStep] = []  # operators that do not need their results run ahead of them
        self._pending: set[Node] = set()
        self._starts, self._flags, arena = self._plan_arena()
        writes = graph.find_nodes(op="call_function", target=caches.write)
        # The results that their kernels write straight into a cache, each with its window there.
        self._cached = {new: window for window, new in (node.args for node in writes) if new.args[0] in self._native}
        for node in graph.nodes:
            if node in self._timers or (node in writes and node.args[1] not in self._cached):
                (self._record if node in self._native else self._in_python)(node)
        for call in calls.values():
            for size in call.sizes:
                self._table.require(self._table.apply("lt", 0, size))
            if (program := getattr(call.kernel.op, "program", None)) and program.symbols:
                self._table.require_program(program, call.sizes)
        self._flush()
        outputs = list(map(self._output, graph.output_node().args[0]))  # type: ignore[arg-type]
        self.plan = Plan(self._table.sizes(), self._done, outputs, arena, self._count, len(self.steps))

    def executor(self, waits: bool) -> Executor:
        """Unless it `waits`, a step on a GPU counts only the time that it takes to launch."""
        variants = [[(variant.size, variant.address) for variant in code.variants] for code in self.kernels]
        replay = next((code.launcher.replay for code in self.kernels), None)
        functions = [self._function(node) for node in self.operators]
        pairs = zip(functions, self.operators, strict=True)
        return Executor(
            self.plan, variants, [_waited(f) if waits and fake_tensors.gpu_of(n) else f for f, n in pairs], replay
        )

    def _plan_arena(self) -> tuple[dict[Node, int], dict[Node, int], int]:
        """A slot for each result that only kernels read, which is free again after the last of them, and one for each
        failure flag. Returns the places of their starts, and that of the arena's size."""
        native = [node for node in self.steps if node in self._native]
        last = {root(source): node for node in native for source in node.all_input_nodes}
        slots: dict[Node, int] = {}
        sizes: list[list[Term]] = []
        lengths: list[int] = []
        free: list[int] = []
        for node in native:
            for result in filter(self._stays_inside, _results(node)):
                tensor = value(result)
                length = math.prod(map(fake_tensors.hint, tensor.shape)) * tensor.itemsize
                if not free:
                    free.append(len(sizes))
                    sizes.append([])
                    lengths.append(length)
                # The closest fit, and of equals the last one freed, which is still in the cache.
                slot = slots[result] = min(reversed(free), key=lambda slot: abs(lengths[slot] - length))
                free.remove(slot)
                sizes[slot].append(self._table.apply("mul", 1, tensor.itemsize, *tensor.shape))
                lengths[slot] = max(lengths[slot], length)
            sources = dict.fromkeys(map(root, node.all_input_nodes))
            free += [slots[source] for source in sources if source in slots and last[source] is node]
        flagged = [node for node in native if self.calls[node].kernel.op.can_fail]
        starts = self._table.stack([*sizes, *[[self._table.term(_FLAG_BYTES)]] * len(flagged)])
        flags = dict(zip(flagged, starts[len(sizes) :], strict=False))
        return {result: starts[slot] for result, slot in slots.items()}, flags, starts[-1]

    def _stays_inside(self, node: Node) -> bool:
        return all(
            user in self._native
            or isinstance(value(user), torch.SymInt)
            or (is_view(user) and self._stays_inside(user))
            for user in node.users
        )

    def _record(self, node: Node) -> None:
        call, results = self.calls[node], _results(node)
        new = [self._result(result) for result in results if result not in self._starts and result not in self._cached]
        sources: Any = node.args
        operands = [*self._packed.get(node, ()), *map(self._view, (*sources, *results))]
        kernel, size = self.kernels.setdefault(call.kernel.code, len(self.kernels)), self._size(call)
        self._waiting.append(KernelStep(kernel, size, operands, new, self._flags.get(node), self._timers[node]))
        self._pending.update(root(self._cached.get(result, result)) for result in results)

    def _size(self, call: KernelCall) -> int:
        return self._table.place(self._table.apply("mul", 1, 1, *call.sizes))

    def _in_python(self, node: Node) -> None:
        if node.is_impure() or self._pending.intersection(map(root, node.all_input_nodes)):
            self._flush()
        sources: Any = node.args if node in self.calls or layer_of(node) else node.all_input_nodes
        operands, new = list(map(self._whole, sources)), []
        if node in self.calls:
            operands = [
                StepOperand(OperandStorage.NUMBER, self._size(self.calls[node])),
                *self._packed.get(node, ()),
                *operands,
            ]
            new, result = list(map(self._result, _results(node))), NewObject(self._new_object())
        else:
            if layer := layer_of(node):
                shape = (StepOperand(OperandStorage.NUMBER, self._table.place(extent)) for extent in value(node).shape)
                operands = [
                    *(StepOperand(OperandStorage.WHOLE, source.place) for source in layer.sources),
                    *shape,
                    *operands,
                ]
            elif is_extent(node):
                operands = [StepOperand(OperandStorage.NUMBER, self._table.place(value(node).shape[0]))]
            result = self._result(node)
        self._done.append(OperatorStep(len(self.operators), operands, new, result, self._timers.get(node, UNTIMED)))
        self.operators.append(node)

    def _flush(self) -> None:
        self._done += self._waiting
        self._waiting, self._pending = [], set()

    def _new_object(self) -> int:
        self._count += 1
        return self._count - 1

    def _result(self, node: Node) -> NewObject:
        self._objects[node], tensor = self._new_object(), value(node)
        if not fake_tensors.is_plain(tensor):
            return NewObject(self._objects[node])
        layout = self._table.layout(tensor, tensor)
        return NewObject(self._objects[node], dtype_of(tensor.dtype), layout, tensor.ndim, str(tensor.device))

    def _object(self, node: Node) -> int:
        """What is no step, such as an item of an operator's results, is made when it is first needed."""
        if node not in self._objects:
            self._in_python(node)
        return self._objects[node]

    def _view(self, node: Node) -> StepOperand:
        if window := self._cached.get(node):
            owner, whole, new = root(window), value(window), value(node)
            start = whole.storage_offset() + (whole.shape[2] - new.shape[2]) * whole.stride(2)
            return StepOperand(
                OperandStorage.OBJECT, self._object(owner), self._table.layout(new, value(owner), start), new.ndim
            )
        owner = root(node)
        layout = self._table.layout(value(node), value(owner)), value(node).ndim
        if owner in self._starts:
            return StepOperand(OperandStorage.ARENA, self._starts[owner], *layout)
        if is_extent(owner):  # only its shape is read
            return StepOperand(OperandStorage.ARENA, 0, *layout)
        if (place := facts(owner).position) is not None and place in self._fixed_places:
            return StepOperand(
                OperandStorage.CONSTANT, self.fixed.setdefault(place, self._constants + len(self.fixed)), *layout
            )
        return StepOperand(OperandStorage.OBJECT, self._object(owner), *layout)

    def _whole(self, item: Any) -> StepOperand:
        """A node or a literal, as an operator or the caller gets it."""
        if not isinstance(item, Node):
            item = _literal(self._module, item)
        if isinstance(value(item), torch.SymInt):
            return StepOperand(OperandStorage.NUMBER, self._table.place(value(item)))
        viewed = is_view(item) or facts(item).position in self._fixed_places
        return (
            self._view(item)
            if viewed and isinstance(value(item), torch.Tensor)
            else StepOperand(OperandStorage.WHOLE, self._object(item))
        )

    def _output(self, item: Any) -> StepOperand:
        """A saved model's objects may be flat arrays, so its outputs are all views."""
        return self._view(item) if self._flat and fake_tensors.is_plain(value(item)) else self._whole(item)

    def _function(self, node: Node) -> Callable[..., Any]:
        target: Any = node.target
        if node in self.calls:
            return _launcher(self.calls[node].kernel, len(self._packed.get(node, ())))
        if node.op == "get_attr":
            return lambda: operator.attrgetter(target)(self._module)
        if layer := layer_of(node):
            places, rank = [source.place for source in layer.sources], value(node).ndim
            count = len(places)
            return lambda *x: layer(dict(zip(places, x, strict=False)), *x[count + rank :]).reshape(
                x[count : count + rank]
            )
        sources = node.all_input_nodes
        if is_extent(node) or (list(node.args) == sources and not node.kwargs):
            return target  # type: ignore[no-any-return]

        def call(*operands: Any) -> Any:
            given = dict(zip(sources, operands, strict=True))
            arguments: Any = torch.fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
            return target(*arguments[0], **arguments[1])

        return call


def _results(node: Node) -> list[Node]:
    return [node] if layer_of(node) else sorted(node.users, key=lambda user: user.args[1])  # type: ignore[arg-type,return-value]


def _literal(module: GraphModule, item: Any) -> Node:
    """A node for an output that is a plain value. It stays out of the graph."""
    return Node(module.graph, "literal", "call_function", lambda: item, (), {})


def _launcher(kernel: Kernel, constants: int) -> Callable[..., None]:
    def launch(size: int, *tensors: torch.Tensor) -> None:
        kernel.code.call(size, (*tensors[:constants], *map(_aligned, tensors[constants:])))

    return launch


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, which the kernel may rely on."""
    if dlpack.aligned(tensor):
        return tensor
    return tensor.as_strided([dlpack.reach(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _waited(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        result = function(*operands)
        gpu.finish()
        return result

    return call
