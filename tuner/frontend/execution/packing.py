"""Packed weights that follow the model's own.

Weights reach a graph as inputs, and every instance of a class shares the graph. So each call looks its weights
up by identity, version and address, and asks whether an optimiser has stepped them.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.frontend.execution import releasing
from tilewright.frontend.execution.changes import counter
from tilewright.frontend.passes.fake_tensors import Unsupported
from tilewright.frontend.passes.layers import Arguments, Layer, Source
from tilewright.ops.packing import memory
from tilewright.plan.executor import ConstantTable
from tilewright.runtime.kernel import Kernel


@dataclass(eq=False)
class _Weight:
    packed: Sequence[torch.Tensor]
    storages: list[Any]  # while they live, no other tensor can get their addresses


@dataclass(eq=False)
class Constants:
    """Those of one graph for one instance of the model."""

    tensors: list[torch.Tensor]
    table: ConstantTable
    stamp: Any
    steps: list[int]  # the optimisers' changes to each weight
    steps_read_at: int  # the counter's total
    uncounted: Sequence[Source]
    statistics: torch.Tensor | None  # the bytes of those sources
    kept: list[Any]


_weights: weakref.WeakValueDictionary[Any, _Weight] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Packer:
    def __init__(self, layers: Sequence[tuple[Layer, Kernel, torch.device | None]], release: bool) -> None:
        self._layers, self._release = layers, release
        self._places = sorted({source.place for layer, *_ in layers for source in layer.sources})
        self._known: dict[tuple[int, ...], Constants] = {}

    def constants(self, arguments: Arguments) -> Constants:
        tensors = list(map(arguments.__getitem__, self._places))
        found = self._known.get(identity := tuple(map(id, tensors)))
        if found is not None and found.stamp == _stamp(tensors) and _unchanged(found, tensors, arguments):
            return found
        if any(tensor.is_inference() for tensor in tensors):
            raise Unsupported(
                "its weights were made under inference_mode, where torch does not count changes; "
                "tilewright.compile converts those that a model has then"
            )
        with _lock, torch.no_grad(), torch.device("cpu"):
            self._known[identity] = found = self._packed(arguments, tensors, identity)
        return found

    def _packed(self, arguments: Arguments, tensors: list[torch.Tensor], identity: tuple[int, ...]) -> Constants:
        known, packed, total = self._known, list[torch.Tensor](), counter.total
        kept: list[Any] = [weakref.ref(tensor, lambda _: known.pop(identity, None)) for tensor in tensors]
        if self._release:
            # A weight is in memory twice while it is packed. The largest go first, while the rest are still on disk.
            by_size = sorted(self._layers, key=lambda each: -each[1].op.constants[0].bytes_at(0))
            kept += [self._weight(*each, arguments) for each in by_size]
        for layer, kernel, device in self._layers:
            kept.append(weight := self._weight(layer, kernel, device, arguments))
            packed += weight.packed
            if layer.has_bias:
                packed.append(memory.moved(layer.bias(arguments), device))
        kept += [tensor.untyped_storage() for tensor in tensors]
        uncounted = [source for layer, *_ in self._layers for source in _uncounted(layer, arguments, layer.sources)]
        statistics = _bytes(uncounted, arguments) if uncounted else None
        table = ConstantTable([tensor.data_ptr() for tensor in packed], [tensor.numel() for tensor in packed])
        return Constants(packed, table, _stamp(tensors), counter.of(tensors), total, uncounted, statistics, kept)

    def _weight(self, layer: Layer, kernel: Kernel, device: torch.device | None, arguments: Arguments) -> _Weight:
        """Tied layers, and the graphs of one model, share it."""
        tensors = [arguments[source.place] for source in layer.weight_sources]

        def key() -> Any:
            views = tuple(
                source.view or (tensor.shape, tensor.stride())
                for source, tensor in zip(layer.weight_sources, tensors, strict=True)
            )
            uncounted = _uncounted(layer, arguments, layer.weight_sources)
            return (
                device and (device, layer.op.arithmetic),
                tuple(kernel.code.layouts.items()),
                getattr(layer.op, "flipped", None),
                views,
                layer.variant,
                *map(id, tensors),
                repr(_stamp(tensors)),
                *counter.of(tensors),
                _bytes(uncounted, arguments).numpy().tobytes() if uncounted else None,
            )

        if (found := _weights.get(key())) is None:
            packed = layer.pack(kernel, arguments, device)
            if self._release:
                releasing.release(tensor for tensor in layer.originals(arguments) if tensor.is_cpu)
            found = _weights[key()] = _Weight(packed, [tensor.untyped_storage() for tensor in tensors])
        return found


def _unchanged(found: Constants, tensors: Sequence[torch.Tensor], arguments: Arguments) -> bool:
    """By what torch does not count."""
    if found.steps_read_at != (total := counter.total):
        if found.steps != counter.of(tensors):
            return False
        found.steps_read_at = total
    return found.statistics is None or torch.equal(found.statistics, _bytes(found.uncounted, arguments))


def _uncounted(layer: Layer, arguments: Arguments, sources: Sequence[Source]) -> list[Source]:
    """Those that may be a norm's running statistics, whose updates torch does not count: any vector in a buffer."""
    return [
        source
        for source in sources
        if source in layer.statistics
        or (arguments[source.place].ndim == 1 and not isinstance(arguments[source.place], torch.nn.Parameter))
    ]


def _stamp(tensors: Sequence[torch.Tensor]) -> Any:
    try:
        return list(map(torch_compat.version, tensors)), list(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:  # an inference tensor has no version
        return None


def _bytes(sources: Sequence[Source], arguments: Arguments) -> torch.Tensor:
    return torch.cat([arguments[source.place] for source in sources]).view(torch.uint8)
