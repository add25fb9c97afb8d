"""Runs a float model on calibration inputs, to learn what each layer reads and which layers read the same tensor."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.quantization.calibration.batches import Batch
from tilewright.quantization.int8.modules import CONVOLUTIONS

Module = torch.nn.Module


@dataclass
class Channels:
    """Statistics of each channel. Zero lies within every range, since padding must have a code."""

    low: Any = 0
    high: Any = 0
    total: Any = 0
    squares: Any = 0
    count: int = 0
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)

    def add(self, x: torch.Tensor, axis: int) -> None:
        rows = x.movedim(axis, -1).reshape(-1, x.shape[axis]).float()
        self.low, self.high = rows.amin(0).clamp(max=self.low), rows.amax(0).clamp(min=self.high)
        self.total, self.squares = self.total + rows.sum(0).double(), self.squares + rows.square().sum(0).double()
        self.count += len(rows)
        self.shapes[tuple(x.shape)] += 1

    @property
    def mean(self) -> Any:
        return self.total / self.count

    @property
    def variance(self) -> Any:
        return (self.squares / self.count - self.mean**2).clamp(min=0)


@dataclass(frozen=True)
class Readers:
    """Layers that always read the same tensor.

    Attributes:
        host: The outermost module that takes that tensor as its input.
        follows_a_layer: Whether it has the shape of the result of the layer that ran just before. That layer's epilogue
            then most likely computes it.
    """

    layers: Sequence[Module]
    channels: Channels
    host: Module | None
    follows_a_layer: bool


def observe(model: Module, layers: Mapping[Module, str], batches: Sequence[Batch]) -> list[Readers]:
    """Layers that were never called are left out."""
    observer = _Observer(model, layers)
    with contextlib.ExitStack() as hooks:
        for module in {*layers, *(each for each in model.modules() if next(each.parameters(), None) is not None)}:
            hooks.enter_context(module.register_forward_pre_hook(observer.enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(observer.leave))
        for observer.batch in batches:
            observer.batch.run(model)
    alike = defaultdict(list)
    for layer in (layer for layer in layers if layer in observer.channels):
        alike[tuple(observer.inputs[layer]), _channel_axis(layer)].append(layer)
    return [
        Readers(each, observer.channels[each[0]], observer.host_of(each), not observer.followers.isdisjoint(each))
        for each in alike.values()
    ]


def _channel_axis(layer: Any) -> int:
    return -1 - len(layer.kernel_size) if isinstance(layer, CONVOLUTIONS) else -1


class _Observer:
    """`inputs` has, for each call of a module, a number that stands for its first argument."""

    batch: Batch

    def __init__(self, model: Module, layers: Mapping[Module, str]) -> None:
        self._model, self._layers, self._open = model, layers, list[Module]()
        self._numbers: Any = WeakIdKeyDictionary()
        self._fresh, self._hosts = itertools.count(), defaultdict[Module, set[Module]](set)
        self.inputs: dict[Module, list[Any]] = defaultdict(list)
        self._writers: set[Module] = set()  # those that change their input in place
        self.channels: dict[Module, Channels] = {}
        self.followers: set[Module] = set()
        self._last_result: tuple[int, ...] | None = None  # the shape of the latest layer's

    def enter(self, module: Module, args: Any, kwargs: Any) -> None:
        self._open.append(module)
        if module is self._model:
            self._last_result = None
        self.inputs[module].append(number := self._number(args[0] if args else None))
        if module in self._layers and (x := (*args, *kwargs.values())[0]).numel():
            if not x.isfinite().all():
                raise InputError(f"on {self.batch.name}, the input of {self._layers[module]} is not finite")
            self.channels.setdefault(module, Channels()).add(x, _channel_axis(module))
            if x.shape == self._last_result:
                self.followers.add(module)
            callers = (each for each in self._open if each is not self._model)
            self._hosts[module].add(next(each for each in callers if self.inputs[each][-1] == number))

    def leave(self, module: Module, args: Any, result: Any) -> None:
        self._open.pop()
        if module in self._layers:
            self._last_result = result.shape
        if args and self._number(args[0]) != self.inputs[module][-1]:
            self._writers.add(module)

    def host_of(self, layers: Sequence[Any]) -> Module | None:
        """Only convolutions that mix channels have one. Elsewhere a float residual costs little, and is more exact.
        A host gets a rounded copy, so it must not write to it, or hand it to a layer that stays wide."""
        host, *others = set().union(*(self._hosts[layer] for layer in layers))
        mixing, read = all(isinstance(x, CONVOLUTIONS) and x.groups == 1 for x in layers), self.inputs[layers[0]]
        if not mixing or others or host in layers or host in self._writers or self.inputs[host] != read:
            return None
        weighted = (each for each in host.modules() if next(each.parameters(recurse=False), None) is not None)
        return None if any(each not in layers and {*self.inputs[each]} & {*read} for each in weighted) else host

    def _number(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.is_inference():
            return next(self._fresh)
        return self._numbers.setdefault(x, next(self._fresh)), torch_compat.version(x)
