"""The copy that `QuantizedLinear.weight` returns. It refuses writes, since they could not reach the layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.serving.low_bit_weight import LowBitWeight

WEIGHT_TENSORS = ("codes", "scales", "zeros", "order", "factors")
_READ_ONLY = (
    "the weight of a QuantizedLinear is a read-only copy; change its state_dict() and load that, "
    "or take copy.deepcopy(layer.weight)"
)


class WeightCopy(QuantizedWeight):
    """A copy that is made when one of its tensors is first read. Models such as T5 ask for the weight in every call.

    Attributes:
        dtype: The type of the floats that the layer takes, which is what such models look at.
    """

    def __init__(self, source: LowBitWeight) -> None:
        op = source.op
        self.format, self.shape, self.dtype = op.weight, (op.n, op.k), getattr(torch, op.dtype)
        self._source = source

    def __getattr__(self, name: str) -> torch.Tensor | None:
        if name not in WEIGHT_TENSORS:
            raise AttributeError(f"a QuantizedWeight has no attribute {name!r}")
        source = vars(self).get("_source")
        if source is not None:
            with torch.inference_mode(False):  # only an ordinary tensor counts the writes to it
                tensors = source.portable_copy().tensors
                read_only = {key: tensor.as_subclass(_ReadOnlyTensor) for key, tensor in tensors.items()}
            vars(self).update(dict.fromkeys(WEIGHT_TENSORS) | read_only)
            vars(self).pop("_source", None)
        tensor: torch.Tensor | None = vars(self)[name]
        return tensor

    def __setattr__(self, name: str, value: object) -> None:
        if name in WEIGHT_TENSORS:
            raise InputError(_READ_ONLY)
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return QuantizedWeight, (self.format, self.shape, *(getattr(self, name) for name in WEIGHT_TENSORS))


class _ReadOnlyTensor(torch.Tensor):
    """A tensor that raises when it or a view of it is written to. Its copies and other results are plain tensors."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        # The base class calls a function with this hook turned off.
        call: Callable[..., Any] = torch.Tensor.__torch_function__
        return call(_call_without_writing, (), (function, args, kwargs or {}))

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain: object = self.as_subclass(torch.Tensor)
        return plain.__reduce_ex__(protocol)


def _call_without_writing(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Call a torch function, and raise if it wrote to a read-only tensor. A view of one is read-only too."""
    if getattr(function, "__name__", "") == "__set__":  # as in `tensor.data = other`
        raise InputError(_READ_ONLY)
    guarded = [leaf for leaf in torch_compat.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, _ReadOnlyTensor)]
    versions = list(map(torch_compat.version, guarded))
    result = function(*args, **kwargs)
    if versions != list(map(torch_compat.version, guarded)):
        raise InputError(_READ_ONLY)
    if isinstance(result, np.ndarray) and result.base is not None:
        result.flags.writeable = False
    storages = {tensor.untyped_storage() for tensor in guarded}

    def read_only_if_view(item: object) -> object:
        if isinstance(item, torch.Tensor) and item.layout == torch.strided and item.untyped_storage() in storages:
            return item.as_subclass(_ReadOnlyTensor)
        return item

    return tuple(map(read_only_if_view, result)) if type(result) is tuple else read_only_if_view(result)
