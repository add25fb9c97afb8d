"""This module makes the tensors that kernels are timed on. Checks of correctness draw their own data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from tilewright.errors import InputError
from tilewright.measure.conditions import Conditions
from tilewright.ops import registry
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.tensors.base import Constants, Tensors
from tilewright.runtime import dlpack
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.programs import ProgramOperator
from tilewright.search_space.operators.quantized_linear import WeightSpec
from tilewright.search_space.operators.sparse import SparseOperator
from tilewright.search_space.space import Workload
from tilewright.search_space.specs import TensorSpec

_DEVICES = ("cpu", "cuda")
_FILLS: dict[str, Callable[[torch.Tensor, torch.Generator], torch.Tensor]] = {
    "normal": lambda tensor, generator: tensor.normal_(generator=generator),
    "uniform": lambda tensor, generator: tensor.uniform_(-1, 1, generator=generator),
    "integers": lambda tensor, generator: tensor.random_(-3, 4, generator=generator),
    "zeros": lambda tensor, _: tensor.zero_(),
    "ones": lambda tensor, _: tensor.fill_(1),
}


def save(op: Operator, user_tensors: Mapping[str, object], path: Path) -> None:
    """Check the user's input tensors, and write them to a file for the process that times kernels.

    The batch axes of a library operator's input are flattened into one.
    """
    if isinstance(op, SparseOperator):
        raise InputError("a sparse operator is timed on the matrix that it was made from, so inputs takes no tensors")
    names = [spec.name for spec in op.inputs]
    if set(user_tensors) != set(names):
        raise InputError(f"inputs must hold {', '.join(names)}, not {', '.join(map(str, user_tensors)) or 'nothing'}")
    tensors: dict[str, object] = {}
    for spec in op.constants:
        value = dlpack.constant(user_tensors[spec.name], spec, _DEVICES)
        tensors[spec.name] = value.tensors if isinstance(spec, WeightSpec) else value.cpu().clone()
    for spec in op.variables:
        tensor = dlpack.view(user_tensors[spec.name], spec, _DEVICES).cpu()
        if isinstance(op, ProgramOperator):
            fixed_extents_match = (
                n == size for n, size in zip(tensor.shape, spec.shape, strict=False) if isinstance(size, int)
            )
            if tensor.ndim != len(spec.shape) or not all(fixed_extents_match) or (op.dynamic and not tensor.numel()):
                raise InputError(f"{spec.name} must have shape {spec.shape}, not {tuple(tensor.shape)}")
            tensors[spec.name] = tensor.clone()
            continue
        size = math.prod(dlpack.batch_of(tensor, spec, op))
        if size == 0 and op.dynamic:
            raise InputError(f"{spec.name} is empty, so there is nothing to time on")
        tensors[spec.name] = tensor.reshape(spec.shape_at(size)).clone()
    torch.save(tensors, path)


def make(workload: Workload, conditions: Conditions) -> tuple[Constants, Tensors]:
    """Return the constants and the other inputs to time a workload on.

    The values come from the user's tensors if `save` wrote some to `conditions.file`, and are otherwise drawn from the
    distribution that `conditions.inputs` names.
    """
    op, generator = workload.op, torch.Generator().manual_seed(conditions.seed)
    user_tensors = torch.load(conditions.file, weights_only=True) if conditions.file else None
    tensors = registry.dense_side(op).sample(workload.size, generator)
    for spec in op.inputs:
        if isinstance(spec, WeightSpec):
            if user_tensors:
                tensors[spec.name] = QuantizedWeight(spec.format, tensors[spec.name].shape, **user_tensors[spec.name])
        elif spec.name in tensors:  # The operator's family supplied a sample, whose shape and strides are kept.
            _overwrite(tensors[spec.name], user_tensors and user_tensors[spec.name], conditions.inputs, generator)
        elif user_tensors is None:
            tensors[spec.name] = filled(spec, workload.size, conditions.inputs, generator)
        elif None in spec.shape:  # None marks the batch axis, along which the user's rows are repeated or cut.
            axis = spec.shape.index(None)
            rows = torch.arange(workload.size) % max(user_tensors[spec.name].shape[axis], 1)
            tensors[spec.name] = user_tensors[spec.name].index_select(axis, rows)
        else:
            tensors[spec.name] = user_tensors[spec.name]
    return {s.name: tensors[s.name] for s in op.constants}, {s.name: tensors[s.name] for s in op.variables}


def _overwrite(
    tensor: torch.Tensor, source: torch.Tensor | None, distribution: str, generator: torch.Generator
) -> None:
    """Overwrite a sample with the user's tensor, repeated or cut to fit, or else with another distribution."""
    if source is not None:
        for axis, extent in enumerate(tensor.shape):
            source = source.index_select(axis, torch.arange(extent) % max(source.shape[axis], 1))
        tensor.copy_(source)
    elif distribution != "normal" and tensor.is_floating_point():
        _FILLS[distribution](tensor, generator)


def filled(spec: TensorSpec, size: int, distribution: str, generator: torch.Generator) -> torch.Tensor:
    """Return a tensor for an operand at this size, with values from the named distribution."""
    values = _FILLS[distribution](torch.empty(spec.shape_at(size), dtype=torch.float32), generator)
    return values.to(getattr(torch, spec.dtype))
