"""Packed weights that follow the model's own.

Weights reach a graph as inputs, and every instance of a class shares the graph. So each call looks its weights
up by identity, and asks their `Stamp` whether they have changed.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.graph import fake_tensors
from tilewright.graph.layers import Arguments, Layer
from tilewright.graph.lowering.assembly import LoweredGraph
from tilewright.graph.weights import eviction
from tilewright.graph.weights.changes import FixedStamp, Stamp
from tilewright.ops.packing import memory
from tilewright.ops.sparse.matrix import Matrix
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.plan.driver import ConstantExtent, ConstantTable


@dataclass(eq=False)
class _Weight:
    packed: Sequence[torch.Tensor]


@dataclass(eq=False)
class Constants:
    """Those of one graph for one instance of the model."""

    tensors: list[torch.Tensor]
    table: ConstantTable
    stamp: Stamp
    kept: list[Any]


_weights: weakref.WeakValueDictionary[Any, _Weight] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Packer:
    def __init__(self, layers: Sequence[tuple[Layer, Kernel, torch.device | None]], release: bool) -> None:
        self._layers, self._release = layers, release
        self._places = sorted({source.position for layer, *_ in layers for source in layer.sources})
        self._known: dict[tuple[int, ...], Constants] = {}

    def weights(self, arguments: Arguments) -> list[torch.Tensor]:
        """List the tensors that the constants are made from. A sparse `Matrix` never changes, and needs no stamp."""
        return [weight for weight in map(arguments.__getitem__, self._places) if isinstance(weight, torch.Tensor)]

    def constants(self, arguments: Arguments) -> Constants:
        tensors = self.weights(arguments)
        found = self._known.get(identity := tuple(map(id, map(arguments.__getitem__, self._places))))
        if found is not None and found.stamp.is_current(tensors):
            return found
        with _lock, torch.no_grad(), torch.device("cpu"):
            self._known[identity] = found = self._packed(arguments, tensors, identity)
        return found

    def _packed(self, arguments: Arguments, tensors: list[torch.Tensor], identity: tuple[int, ...]) -> Constants:
        known, packed = self._known, list[torch.Tensor]()
        kept: list[Any] = [weakref.ref(arguments[place], lambda _: known.pop(identity, None)) for place in self._places]
        if self._release:
            # A weight is in memory twice while it is packed. The largest go first, while the rest are still on disk.
            by_size = sorted(self._layers, key=lambda each: -each[1].op.constants[0].bytes_at(0))
            kept += [self._weight(*each, arguments) for each in by_size]
        stamp = FixedStamp(tensors)
        for layer, kernel, device in self._layers:
            kept.append(weight := self._weight(layer, kernel, device, arguments))
            packed += weight.packed
            if layer.has_bias:
                packed.append(memory.moved(layer.bias(arguments), device))
        kept += [tensor.untyped_storage() for tensor in tensors]  # no other tensor can then get their addresses
        extents = [ConstantExtent(tensor.data_ptr(), tensor.nbytes, tensor.numel()) for tensor in packed]
        table = ConstantTable(extents, packed.__getitem__)
        eviction.unmap(tensors)
        stamp.is_current(tensors)  # packing took pointers, and the next call should not pay for that
        return Constants(packed, table, stamp, kept)

    def _weight(self, layer: Layer, kernel: Kernel, device: torch.device | None, arguments: Arguments) -> _Weight:
        """Tied layers, and the graphs of one model, share it."""
        tensors = [arguments[source.position] for source in layer.weight_sources]

        def key() -> Any:
            if isinstance(tensors[0], Matrix):
                return tuple(kernel.code.layouts.items()), layer.variant, weakref.ref(tensors[0])
            views = tuple(
                source.view or (tensor.shape, tensor.stride())
                for source, tensor in zip(layer.weight_sources, tensors, strict=True)
            )
            return (
                device and (device, layer.op.arithmetic),
                tuple(kernel.code.layouts.items()),
                views,
                layer.variant,
                *map(id, tensors),
                *(tensor.storage_offset() for tensor in tensors),
                *Stamp(tensors).revisions,
            )

        if (found := _weights.get(before := key())) is None:
            found = _weights[before] = _Weight(layer.pack(kernel, arguments, device))
            if self._release:
                eviction.release(tensor for tensor in layer.originals(arguments) if tensor.is_cpu)
                _weights[key()] = _weights.pop(before)
        return found


def packer_of(lowered: LoweredGraph, release: bool) -> Packer:
    layers: Any = [(node.target, lowered.calls[node].kernel, fake_tensors.gpu_of(node)) for node in lowered.layers]
    return Packer(layers, release)
