"""A partitioned graph as one function. Runs of kernels go on tapes, and what only kernels read lies in an arena.

A GPU's kernels are launched one by one on torch's own tensors, since only torch knows when their memory is free again.
"""

from __future__ import annotations

import math
import operator
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.errors import Error
from tilewright.frontend.execution.sizes import SizeTable
from tilewright.frontend.passes import fake_tensors
from tilewright.frontend.passes.fake_tensors import Extent, is_view, root, value
from tilewright.frontend.passes.layers import layer_of
from tilewright.ops.packing import memory
from tilewright.runtime import dlpack, gpu
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.tape import Frame, Tape, TapeTensor


@dataclass(frozen=True)
class KernelCall:
    """A kernel for one node, and its run-time sizes there."""

    kernel: Kernel
    sizes: Sequence[Extent]


def is_step(node: Node) -> bool:
    """Whether it does work on tensors."""
    number = isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    return node.op == "call_function" and not (number or is_view(node) or node.target is operator.getitem)


class Assembly:
    """Attributes:
    run: Takes the graph's inputs as a list, and a frame.
    seconds: The time so far in each step of the graph.
    layers: The nodes whose packed constants the frame lists, in order.

    Unless it `waits`, a step on a GPU counts only the time that it takes to launch.
    """

    def __init__(self, module: GraphModule, calls: Mapping[Node, KernelCall], waits: bool) -> None:
        graph, self._waits = module.graph, waits
        self._calls = {node: call for node, call in calls.items() if call.kernel.target == "cpu"}
        self._numbers, self._new = SizeTable(graph), Graph()
        self._timers = {node: number for number, node in enumerate(filter(is_step, graph.nodes))}
        self.seconds = array("d", [0] * len(self._timers))
        self.layers = [node for node in calls if layer_of(node)]
        self._constants = 0
        self._arguments, self._frame = self._new.placeholder("arguments"), self._new.placeholder("frame")
        self._made: dict[Node, Node] = {}  # the nodes that exist as Python objects
        self._tape = Tape()
        self._bases: dict[Node, int] = {}
        self._pending: set[Node] = set()  # what the tape will write
        self._slots = self._plan_arena()
        for node in graph.nodes:
            if node in self._calls:
                self._record(node)
            elif node in calls:
                self._launch(node, calls[node])
            elif node.op == "output" or is_step(node):
                self._in_torch(node)
        self._extents = [self._numbers.place(size) for call in calls.values() for size in call.sizes]
        self._conditions = [
            (program, self._numbers.place(*call.sizes))
            for call in calls.values()
            if (program := getattr(call.kernel.op, "program", None)) and program.conditions
        ]
        self.fill = self._numbers.function()
        self.run = GraphModule(module, self._new).forward

    def serves(self, numbers: Sequence[int]) -> bool:
        """Whether the kernels can run at a call's sizes."""
        return min(map(numbers.__getitem__, self._extents), default=1) > 0 and all(
            program.runs_at({name: numbers[place + i] for i, (name, _) in enumerate(program.symbols)})
            for program, place in self._conditions
        )

    def _plan_arena(self) -> dict[Node, int]:
        """A slot for each result that only kernels read. It is free again after the last of them."""
        last: dict[Node, Node] = {}
        inside = {result for node in self._calls for result in _results(node) if self._stays_inside(result)}
        for node in self._calls:
            last.update(dict.fromkeys(map(root, node.all_input_nodes), node))
        slots: dict[Node, int] = {}
        sizes: list[list[str]] = []
        lengths: list[int] = []
        free: list[int] = []
        for node in self._calls:
            for result in (result for result in _results(node) if result in inside):
                size = math.prod(value(result).shape) * value(result).itemsize
                length = fake_tensors.hint(size)
                if not free:
                    free.append(len(sizes))
                    sizes.append([])
                    lengths.append(length)
                # The closest fit, and of equals the last one freed, which is still in the cache.
                slot = slots[result] = min(reversed(free), key=lambda slot: abs(lengths[slot] - length))
                free.remove(slot)
                sizes[slot].append(self._numbers.text(size))
                lengths[slot] = max(lengths[slot], length)
            sources = dict.fromkeys(map(root, node.all_input_nodes))
            free += [slots[source] for source in sources if source in slots and last[source] is node]
        self._numbers.stack(sizes)
        self.arena_size = self._numbers.place(f"slot{len(sizes)}")
        return slots

    def _stays_inside(self, node: Node) -> bool:
        return all(
            user in self._calls or isinstance(value(user), torch.SymInt) or (is_view(user) and self._stays_inside(user))
            for user in node.users
        )

    def _record(self, node: Node) -> None:
        call, zero = self._calls[node], self._numbers.place(0)
        first, self._constants = self._constants, self._constants + len(call.kernel.op.constants)
        operands = [TapeTensor(~number, zero, zero, 0) for number in range(first, self._constants)]
        for result in _results(node):
            self._pending.add(result)
            if result not in self._slots:
                self._allocate(result)
        sources: Any = node.args
        for source in (*sources, *_results(node)):
            owner, tensor = root(source), value(source)
            if owner in self._slots:
                base, start = 0, self._numbers.place(f"slot{self._slots[owner]}")
            else:
                base, start = self._bases.setdefault(self._object(owner), len(self._bases) + 1), zero
            operands.append(TapeTensor(base, start, self._numbers.layout(tensor, value(owner)), tensor.ndim))
        self._tape.add(call.kernel, self._timers[node], self._numbers.place(math.prod(call.sizes)), operands)

    def _launch(self, node: Node, call: KernelCall) -> None:
        kernel, size = call.kernel, self._numbers.place(math.prod(call.sizes))
        constants = slice(self._constants, self._constants + len(kernel.op.constants))
        self._constants = constants.stop

        def launch(frame: Frame, *tensors: torch.Tensor) -> None:
            kernel.code.call(frame.numbers[size], (*frame.packed[constants], *map(_aligned, tensors)))

        sources: Any = node.args
        self._add(
            self._timed(launch, node), self._frame, *map(self._object, sources), *map(self._allocate, _results(node))
        )

    def _allocate(self, result: Node) -> Node:
        tensor = value(result)
        self._made[result] = self._add(_empty, *self._layout(tensor, tensor), tensor.dtype, tensor.device)
        return self._made[result]

    def _timed(self, function: Any, node: Node) -> Callable[..., Any]:
        seconds, timer, waits = self.seconds, self._timers[node], self._waits and fake_tensors.gpu_of(node)

        def step(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            if waits:
                gpu.finish()
            seconds[timer] += time.perf_counter() - start
            return result

        return step

    def _in_torch(self, node: Node) -> None:
        """It runs ahead of the tape, unless it needs the tape's results or has an effect."""
        if self._pending and (node.is_impure() or self._pending.intersection(map(root, node.all_input_nodes))):
            self._add(self._tape.player(), self._frame, *self._bases)
            self._tape, self._bases, self._pending = Tape(), {}, set()
        arguments: Any = torch.fx.node.map_arg((node.args, node.kwargs), self._object)
        if node.op == "output":
            self._new.output(arguments[0][0])
            return
        own = [self._arguments] if layer_of(node) else []
        made = self._new.call_function(self._timed(node.target, node), (*own, *arguments[0]), arguments[1])
        if own:
            made = self._add(_reshaped, made, *self._layout(value(node), value(node)))
        self._made[node] = self._checked(node, made)

    def _object(self, node: Node) -> Node:
        if node not in self._made:
            self._made[node] = self._make(node)
        return self._made[node]

    def _make(self, node: Node) -> Node:
        if node.op == "placeholder":
            return self._add(operator.getitem, self._arguments, node.meta["place"])
        if isinstance(value(node), torch.SymInt):
            return self._add(_number, self._frame, self._numbers.place(value(node)))
        if is_view(node) and isinstance(value(node), torch.Tensor):
            return self._add(_view, self._object(root(node)), *self._layout(value(node), value(root(node))))
        return self._checked(node, self._new.node_copy(node, self._object))

    def _checked(self, node: Node, made: Node) -> Node:
        """Views and kernels rely on a result's strides, and torch's operators only mostly keep to the fake ones."""
        tensor = value(node)
        if not fake_tensors.is_plain(tensor):
            return made
        return self._add(_laid_out, made, *self._layout(tensor, tensor), tensor.dtype)

    def _layout(self, tensor: torch.Tensor, owner: torch.Tensor) -> tuple[Node, int, int]:
        return self._frame, self._numbers.layout(tensor, owner), tensor.ndim

    def _add(self, function: Callable[..., Any], *arguments: Any) -> Node:
        return self._new.call_function(function, arguments)


def _results(node: Node) -> list[Node]:
    return [node] if layer_of(node) else sorted(node.users, key=lambda user: user.args[1])  # type: ignore[arg-type,return-value]


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, which the kernel may rely on."""
    if dlpack.aligned(tensor):
        return tensor
    return tensor.as_strided([dlpack.reach(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _number(frame: Frame, place: int) -> int:
    return frame.numbers[place]


def _shape_and_strides(frame: Frame, place: int, rank: int) -> tuple[list[int], list[int]]:
    middle = place + 1 + rank
    return frame.numbers[place + 1 : middle], frame.numbers[middle : middle + rank]


def _empty(frame: Frame, place: int, rank: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return memory.for_result(torch.empty_strided(*_shape_and_strides(frame, place, rank), dtype=dtype, device=device))


def _reshaped(tensor: torch.Tensor, frame: Frame, place: int, rank: int) -> torch.Tensor:
    return tensor.reshape(_shape_and_strides(frame, place, rank)[0])


def _view(owner: torch.Tensor, frame: Frame, place: int, rank: int) -> torch.Tensor:
    offset = owner.storage_offset() + frame.numbers[place] // owner.itemsize
    return owner.as_strided(*_shape_and_strides(frame, place, rank), offset)


def _laid_out(tensor: torch.Tensor, frame: Frame, place: int, rank: int, dtype: torch.dtype) -> torch.Tensor:
    shape, strides = _shape_and_strides(frame, place, rank)
    if list(tensor.shape) != shape or tensor.dtype != dtype:
        raise Error(f"an operator gave {tensor.dtype} {list(tensor.shape)}, but was traced as {dtype} {shape}")
    own = list(tensor.stride())
    if own == strides or all(n == 1 or a == b for n, a, b in zip(shape, own, strides, strict=True)):
        return tensor
    return _empty(frame, place, rank, dtype, tensor.device).copy_(tensor)
