"""Runs a float model on calibration inputs, to learn what each layer reads and which layers read the same tensor."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.quantization.batches import InputBatch
from tilewright.quantization.int8.modules import CONVOLUTIONS

# It identifies a tensor's values: a number for the tensor, and its version, which each write in place changes.
_ValueId = tuple[int, int]


@dataclass
class Channels:
    """The statistics of each channel of a tensor. Zero lies within every range, since padding must have a code.

    Attributes:
        count: The number of values that each channel had.
        shapes: How often the tensor had each shape.
    """

    low: Tensor
    high: Tensor
    total: Tensor
    squares: Tensor
    count: int = 0
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)

    @classmethod
    def empty(cls) -> Channels:
        zero = torch.zeros((), dtype=torch.float32, device="cpu")
        return cls(zero, zero, zero, zero)

    def add(self, x: Tensor, axis: int) -> None:
        """Take in a tensor whose channels lie along `axis`."""
        rows = x.movedim(axis, -1).reshape(-1, x.shape[axis]).float()
        self.low, self.high = rows.amin(0).clamp(max=self.low), rows.amax(0).clamp(min=self.high)
        self.total, self.squares = self.total + rows.sum(0).double(), self.squares + rows.square().sum(0).double()
        self.count += len(rows)
        self.shapes[tuple(x.shape)] += 1

    @property
    def mean(self) -> Tensor:
        return self.total / self.count

    @property
    def variance(self) -> Tensor:
        return (self.squares / self.count - self.mean**2).clamp(min=0)


@dataclass(frozen=True)
class Readers:
    """Readers are layers that always read the same tensor.

    Attributes:
        channels: The statistics of that tensor.
        host: The outermost module that takes that tensor as its input, if it may be given a rounded copy.
        follows_a_layer: The tensor has the shape of the result of the layer that ran just before. That layer's epilogue
            then most likely computes it.
    """

    layers: Sequence[Module]
    channels: Channels
    host: Module | None
    follows_a_layer: bool


def observe(model: Module, layers: Mapping[Module, str], batches: Sequence[InputBatch]) -> list[Readers]:
    """Run the model, and group the layers by the tensor that they read. Layers that were never called are left out."""
    observer = _Observer(model, layers)
    with_weights = (module for module in model.modules() if next(module.parameters(), None) is not None)
    with contextlib.ExitStack() as hooks:
        for module in {*layers, *with_weights}:
            hooks.enter_context(module.register_forward_pre_hook(observer.enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(observer.leave))
        for batch in batches:
            observer.batch_name = batch.name
            batch.run(model)
    groups = defaultdict(list)
    for layer in layers:
        if layer in observer.channels:
            groups[tuple(observer.inputs[layer]), _channel_axis(layer)].append(layer)
    return [
        Readers(group, observer.channels[group[0]], observer.host_of(group), not observer.followers.isdisjoint(group))
        for group in groups.values()
    ]


def _channel_axis(layer: Module) -> int:
    return -1 - len(layer.kernel_size) if isinstance(layer, CONVOLUTIONS) else -1


class _Observer:
    """The hooks that watch a model's modules.

    Attributes:
        inputs: For each module, the identity of its first argument in each of its calls.
        channels: The statistics of each layer's input.
        followers: The layers whose input had the shape of the previous layer's result.
    """

    def __init__(self, model: Module, layers: Mapping[Module, str]) -> None:
        self._model, self._layers = model, layers
        self.batch_name = ""
        self.inputs: dict[Module, list[_ValueId]] = defaultdict(list)
        self.channels: dict[Module, Channels] = {}
        self.followers: set[Module] = set()
        self._call_stack: list[Module] = []
        self._tensor_numbers = WeakIdKeyDictionary()
        self._fresh_numbers = itertools.count()
        self._hosts: dict[Module, set[Module]] = defaultdict(set)
        self._writers: set[Module] = set()  # the modules that change their input in place
        self._last_result_shape: tuple[int, ...] | None = None

    def enter(self, module: Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        """Note the module's input, and if the module is one of the layers, add that to its statistics."""
        self._call_stack.append(module)
        if module is self._model:
            self._last_result_shape = None
        value = self._identify(args[0] if args else None)
        self.inputs[module].append(value)
        if module not in self._layers:
            return
        x = (*args, *kwargs.values())[0]
        if not x.numel():
            return
        if not x.isfinite().all():
            raise InputError(f"on {self.batch_name}, the input of {self._layers[module]} is not finite")
        self.channels.setdefault(module, Channels.empty()).add(x, _channel_axis(module))
        if x.shape == self._last_result_shape:
            self.followers.add(module)
        callers = (caller for caller in self._call_stack if caller is not self._model)
        self._hosts[module].add(next(caller for caller in callers if self.inputs[caller][-1] == value))

    def leave(self, module: Module, args: tuple[Tensor, ...], result: Tensor) -> None:
        self._call_stack.pop()
        if module in self._layers:
            self._last_result_shape = result.shape
        if args and self._identify(args[0]) != self.inputs[module][-1]:
            self._writers.add(module)

    def host_of(self, layers: Sequence[Module]) -> Module | None:
        """Return the block whose own input can be rounded along with that of these layers, if there is one.

        Only convolutions that mix channels have one. Elsewhere a float residual costs little, and is more exact.
        A host gets a rounded copy, so it must not write to it, or hand it to a layer that stays in floats.
        """
        host, *other_hosts = set().union(*(self._hosts[layer] for layer in layers))
        mix_channels = all(isinstance(layer, CONVOLUTIONS) and layer.groups == 1 for layer in layers)
        values = self.inputs[layers[0]]
        if not mix_channels or other_hosts or host in layers or host in self._writers or self.inputs[host] != values:
            return None
        for module in host.modules():
            has_weights = next(module.parameters(recurse=False), None) is not None
            if has_weights and module not in layers and not set(values).isdisjoint(self.inputs[module]):
                return None
        return host

    def _identify(self, x: object) -> _ValueId:
        """Return an identity that is equal for the same unchanged tensor, and new for whatever has no version."""
        if not isinstance(x, Tensor) or x.is_inference():
            return next(self._fresh_numbers), 0
        number = self._tensor_numbers.setdefault(x, next(self._fresh_numbers))
        return number, torch_compat.version(x)
