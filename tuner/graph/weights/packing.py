"""Packs the weights of a plan's layers, and packs them again when the model's own change.

Weights reach a graph as inputs, and every instance of a class shares the graph. So each call looks its weights
up by identity, and asks their `Stamp` whether they have changed.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.graph import fake_tensors
from tilewright.graph.layers import Arguments, Layer, layer_of
from tilewright.graph.low_bit.layers import QuantizedLayer
from tilewright.graph.lowering.assembly import LoweredGraph
from tilewright.graph.weights import eviction
from tilewright.graph.weights.changes import FixedStamp, Stamp
from tilewright.graph.weights.slabs import Slabs
from tilewright.ops.packing import memory
from tilewright.ops.sparse.matrix import Matrix
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.plan.driver import BoundPlan, ConstantExtent, ConstantTable


@dataclass(eq=False)
class Constants:
    """The packed weights and the biases of one plan, for one instance of the model.

    Attributes:
        stamp: Tells whether the weights that they were made from have changed.
        kept: Objects that must live as long as the constants do.
        bound_plan: The plan with these constants, once its owner has bound it.
    """

    tensors: list[torch.Tensor]
    table: ConstantTable
    stamp: Stamp
    kept: list[object]
    bound_plan: BoundPlan | None = None


@dataclass(eq=False)
class _PackedWeight:
    """A layer's weight in a kernel's layout. Tied layers, and the graphs of one model, share it."""

    tensors: Sequence[torch.Tensor]


class _KernelLayer(NamedTuple):
    """A layer with its kernel, and the GPU that it runs on, if any."""

    layer: Layer
    kernel: Kernel
    gpu: torch.device | None


_packed_weights: weakref.WeakValueDictionary[Hashable, _PackedWeight] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Packer:
    """Keeps a plan's constants for each instance of the model, for as long as that instance's weights live.

    Args:
        release: Move each weight out of memory once it is packed.
    """

    def __init__(self, lowered: LoweredGraph, release: bool) -> None:
        self._layers = [
            _KernelLayer(layer, lowered.calls[node].kernel, fake_tensors.gpu_of(node))
            for node in lowered.layers
            if (layer := layer_of(node))
        ]
        self._release = release
        self._positions = sorted({source.position for layer, _, _ in self._layers for source in layer.sources})
        self._by_identity: dict[tuple[int, ...], Constants] = {}

    def weights(self, arguments: Arguments) -> list[torch.Tensor]:
        """List the tensors that the constants are made from. A sparse `Matrix` never changes, and needs no stamp."""
        return [weight for weight in map(arguments.__getitem__, self._positions) if type(weight) is not Matrix]

    def constants(self, arguments: Arguments) -> Constants:
        """Return the constants for a call with these inputs. Pack the weights if they are new or have changed."""
        weights, identity = self.weights(arguments), tuple(map(id, map(arguments.__getitem__, self._positions)))
        constants = self._by_identity.get(identity)
        if constants is None or not constants.stamp.is_current(weights):
            with _lock, torch.no_grad(), torch.device("cpu"):
                self._by_identity[identity] = constants = self._new_constants(arguments, identity)
        return constants

    def _new_constants(self, arguments: Arguments, identity: tuple[int, ...]) -> Constants:
        """Pack the layers' weights for these arguments, and return them with a stamp that detects later changes."""
        by_identity, weights = self._by_identity, self.weights(arguments)
        kept: list[object] = [
            weakref.ref(arguments[position], lambda _: by_identity.pop(identity, None)) for position in self._positions
        ]
        slabs = Slabs()
        if self._release:
            # A weight is in memory twice while it is packed. The largest go first, while the rest are still on disk.
            largest_first = sorted(self._layers, key=lambda layer: -layer.kernel.op.constants[0].bytes_at(0))
            kept += [self._packed_weight(layer, arguments, slabs) for layer in largest_first]
        stamp = FixedStamp(weights)
        tensors: list[torch.Tensor] = []
        for kernel_layer in self._layers:
            kept.append(packed := self._packed_weight(kernel_layer, arguments, slabs))
            tensors += packed.tensors
            if kernel_layer.layer.has_bias:
                tensors.append(memory.moved(kernel_layer.layer.bias(arguments), kernel_layer.gpu))
        kept += [weight.untyped_storage() for weight in weights]  # no other tensor can then get their addresses
        extents = [ConstantExtent(tensor.data_ptr(), tensor.nbytes, tensor.numel()) for tensor in tensors]
        eviction.unmap(weights)
        stamp.is_current(weights)  # packing took pointers, and the next call should not pay for that
        return Constants(tensors, ConstantTable(extents, tensors.__getitem__), stamp, kept)

    def _packed_weight(self, kernel_layer: _KernelLayer, arguments: Arguments, slabs: Slabs) -> _PackedWeight:
        """Return a layer's packed weight, from the cache that all plans share, or else by packing it."""
        layer, kernel, gpu = kernel_layer
        key = _packing_key(kernel_layer, arguments)
        if (packed := _packed_weights.get(key)) is None:
            tensors = layer.pack(kernel, arguments, gpu)
            if not isinstance(layer, QuantizedLayer):  # a low-bit weight keeps its packed tensors itself
                tensors = list(map(slabs.moved, tensors))
            packed = _packed_weights[key] = _PackedWeight(tensors)
            if self._release:
                eviction.release(tensor for tensor in layer.originals(arguments) if tensor.is_cpu)
                _packed_weights[_packing_key(kernel_layer, arguments)] = _packed_weights.pop(key)  # they have moved
        return packed


def _packing_key(kernel_layer: _KernelLayer, arguments: Arguments) -> Hashable:
    """Return a value that is equal for two layers only if their weights pack to the same bytes."""
    layer, kernel, gpu = kernel_layer
    weights = [arguments[source.position] for source in layer.weight_sources]
    packing = tuple(kernel.code.layouts.items()), layer.variant
    if isinstance(weights[0], Matrix):
        return packing, weakref.ref(weights[0])
    views = tuple(
        (source.view or (weight.shape, weight.stride()), id(weight), weight.storage_offset())
        for source, weight in zip(layer.weight_sources, weights, strict=True)
    )
    return packing, gpu and (gpu, layer.op.arithmetic), views, *Stamp(weights).revisions
