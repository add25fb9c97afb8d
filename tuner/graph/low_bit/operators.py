"""The torch operators that a low-bit layer is traced as.

A low-bit weight is no tensor, and once it is packed it has no portable tensors either. torch's tracers take only
tensors as inputs. So the graph's input is a *carrier*: a tensor of one byte, whose storage holds the weight as an
attribute. A weight lives as long as its carrier, and another weight has another carrier.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
from collections.abc import Iterable, Iterator

import torch

from tilewright import torch_compat
from tilewright.errors import Error
from tilewright.ops import registry
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.serving.low_bit_weight import LowBitWeight

_CARRIED = "low_bit_weight"
_AS_NODES = contextvars.ContextVar("as_nodes", default=False)


def carrier_of(weight: LowBitWeight) -> torch.Tensor:
    """Return a new tensor that takes the weight into a graph."""
    with torch.inference_mode(False):
        carrier = torch.zeros((), dtype=torch.uint8, device="cpu")
    setattr(carrier.untyped_storage(), _CARRIED, weight)
    return carrier


def carried_by(carrier: torch.Tensor) -> LowBitWeight:
    """Return the weight that a graph's input carries."""
    weight: LowBitWeight | None = getattr(carrier.untyped_storage(), _CARRIED, None)
    if weight is None:
        raise Error("this graph was copied without the weight of its QuantizedLinear; torch.export keeps the weight")
    return weight


def weights_among(inputs: Iterable[object]) -> Iterator[LowBitWeight]:
    """Yield the weights that some of a graph's inputs carry."""
    for item in inputs:
        if type(item) is torch.Tensor and item.dtype == torch.uint8 and hasattr(item.untyped_storage(), _CARRIED):
            yield getattr(item.untyped_storage(), _CARRIED)


def type_of(op: QuantizedLinear) -> str:
    """Return the operator as records spell it, since a torch operator's arguments cannot be objects.

    Dynamo guards on this text, so layers share a graph only if their operators are equal.
    """
    return json.dumps(op.to_dict())


@functools.lru_cache(maxsize=256)
def operator_of(weight_type: str) -> QuantizedLinear:
    """Return the operator that `type_of` spelled."""
    op = registry.operator_from(json.loads(weight_type))
    assert isinstance(op, QuantizedLinear)
    return op


def traces_nodes() -> bool:
    """Tell whether the caller is being traced, by torch.compile or under `as_nodes`, into these operators."""
    return torch_compat.is_compiling_not_exporting() if torch.compiler.is_dynamo_compiling() else _AS_NODES.get()


@contextlib.contextmanager
def as_nodes() -> Iterator[None]:
    """Have low-bit layers call these operators, as they do for torch.compile, and load no kernel."""
    token = _AS_NODES.set(True)
    try:
        yield
    finally:
        _AS_NODES.reset(token)


@torch.library.custom_op("tilewright::quantized_linear", mutates_args=())
def _linear(
    x: torch.Tensor, weight: torch.Tensor, weight_type: str, bias: torch.Tensor | None, residual: torch.Tensor | None
) -> torch.Tensor:
    return carried_by(weight).linear(x, bias, residual)


@_linear.register_fake
def _fake_linear(
    x: torch.Tensor, weight: torch.Tensor, weight_type: str, bias: torch.Tensor | None, residual: torch.Tensor | None
) -> torch.Tensor:
    output = operator_of(weight_type).output
    return x.new_empty(output.shape_at(*x.shape[:-1]), dtype=getattr(torch, output.dtype))


@torch.library.custom_op("tilewright::quantized_rows", mutates_args=())
def _rows(ids: torch.Tensor, weight: torch.Tensor, weight_type: str) -> torch.Tensor:
    return carried_by(weight).rows(ids)


@_rows.register_fake
def _fake_rows(ids: torch.Tensor, weight: torch.Tensor, weight_type: str) -> torch.Tensor:
    op = operator_of(weight_type)
    return ids.new_empty((*ids.shape, op.k), dtype=getattr(torch, op.dtype))


LINEAR = torch.ops.tilewright.quantized_linear.default
ROWS = torch.ops.tilewright.quantized_rows.default
