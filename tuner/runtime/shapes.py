"""An operator's results as empty tensors, for inputs whose sizes may be torch's symbols."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.runtime import dlpack
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.expressions import Expr, Size, terms_of
from tilewright.search_space.ir.program import Operand
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.programs import ProgramOperator

_ATOMS: dict[str, Callable[..., Any]] = {
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "least": torch.sym_min,
    "most": torch.sym_max,
    "clamp": lambda size, low, high: torch.sym_max(torch.sym_min(size, high), low),
}


def empty_results(op: Operator, inputs: Sequence[torch.Tensor], device: torch.device | str) -> list[torch.Tensor]:
    """With the strides that the kernel's have. It checks only some of the inputs' extents, and a call checks all."""
    for tensor, spec in zip(inputs, op.variables, strict=True):
        if dtype_of(tensor.dtype) != spec.dtype:
            raise InputError(f"{spec.name} must be {spec.dtype}, not {dtype_of(tensor.dtype)}")
    if not isinstance(op, ProgramOperator):
        batch = dlpack.batch_of(inputs[0], op.variables[0], op) if None in op.output.shape else ()
        return [torch.empty(op.output.shape_at(*batch), dtype=getattr(torch, op.output.dtype), device=device)]

    given = {spec.name: tensor for spec, tensor in zip(op.variables, inputs, strict=True)}
    for spec in op.variables:
        if given[spec.name].ndim != len(spec.shape):
            raise InputError(f"{spec.name} has {given[spec.name].ndim} axes, but {op} takes {len(spec.shape)}")
    sizes = {
        name: (given[operand.name].shape[axis] - constant) // factor
        for name, (operand, axis, factor, constant) in op.program.sources.items()
    }

    def empty(output: Operand) -> torch.Tensor:
        shape, strides = ([_value(item, sizes) for item in items] for items in (output.shape, output.strides))
        strides = natural_strides(shape, strides, [stride == 0 for stride in output.strides])
        return torch.empty_strided(shape, strides, dtype=getattr(torch, output.dtype), device=device)

    return list(map(empty, op.program.outputs))


def natural_strides(shape: Sequence[Any], strides: Sequence[Any], lacking: Sequence[bool]) -> list[Any]:
    """torch would give an axis of extent 1, which is `lacking` a stride, the span of the axes after it."""
    spans = [stride * extent for stride, extent in zip(strides, shape, strict=True)]
    return [
        functools.reduce(torch.sym_max, spans[axis + 1 :], 1) if lacking[axis] else stride
        for axis, stride in enumerate(strides)
    ]


def _value(size: Size, sizes: Mapping[str, Any]) -> Any:
    def atom_value(atom: Expr) -> Any:
        return sizes[atom.name] if atom.op == "sym" else _ATOMS[atom.op](*(_value(arg, sizes) for arg in atom.args))

    return sum(math.prod(map(atom_value, atoms), start=factor) for atoms, factor in terms_of(size).items())
