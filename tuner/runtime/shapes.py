"""Makes an operator's results as empty tensors, for inputs whose sizes may be torch's symbols."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import torch

from tilewright.errors import InputError
from tilewright.runtime import dlpack
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.expressions import Expr, Size, terms_of
from tilewright.search_space.ir.program import Operand
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.programs import ProgramOperator

_ATOMS: dict[str, Callable[..., int]] = {
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "least": torch.sym_min,
    "most": torch.sym_max,
    "clamp": lambda size, low, high: torch.sym_max(torch.sym_min(size, high), low),
}


def empty_results(op: Operator, inputs: Sequence[torch.Tensor], device: torch.device | str) -> list[torch.Tensor]:
    """Return empty results with the kernel's strides. Unlike a call, this checks only some of the inputs' extents."""
    for tensor, spec in zip(inputs, op.variables, strict=True):
        if dtype_of(tensor.dtype) != spec.dtype:
            raise InputError(f"{spec.name} must be {spec.dtype}, not {dtype_of(tensor.dtype)}")
    if not isinstance(op, ProgramOperator):
        batch = dlpack.batch_of(inputs[0], op.variables[0], op) if None in op.output.shape else ()
        return [torch.empty(op.output.shape_at(*batch), dtype=getattr(torch, op.output.dtype), device=device)]

    by_name = {spec.name: tensor for spec, tensor in zip(op.variables, inputs, strict=True)}
    for spec in op.variables:
        if by_name[spec.name].ndim != len(spec.shape):
            raise InputError(f"{spec.name} has {by_name[spec.name].ndim} axes, but {op} takes {len(spec.shape)}")
    sizes = {
        name: (by_name[operand.name].shape[axis] - constant) // factor
        for name, (operand, axis, factor, constant) in op.program.sources.items()
    }

    def empty(output: Operand) -> torch.Tensor:
        shape, strides = ([_value(item, sizes) for item in items] for items in (output.shape, output.strides))
        strides = natural_strides(shape, strides, [stride == 0 for stride in output.strides])
        return torch.empty_strided(shape, strides, dtype=getattr(torch, output.dtype), device=device)

    return list(map(empty, op.program.outputs))


def natural_strides(shape: Sequence[int], strides: Sequence[int], lacking: Sequence[bool]) -> list[int]:
    """Return the strides as torch would: an axis of extent 1, which is `lacking` one, spans the axes after it."""
    spans = [stride * extent for stride, extent in zip(strides, shape, strict=True)]
    return [
        functools.reduce(torch.sym_max, spans[axis + 1 :], 1) if lacking[axis] else stride
        for axis, stride in enumerate(strides)
    ]


def _value(size: Size, sizes: Mapping[str, int]) -> int:
    """Compute a size of the IR. As in torch's own annotations, an `int` may be a `SymInt`."""

    def atom_value(atom: Expr) -> int:
        return sizes[atom.name] if atom.op == "sym" else _ATOMS[atom.op](*(_value(arg, sizes) for arg in atom.args))

    return sum(math.prod(map(atom_value, atoms), start=factor) for atoms, factor in terms_of(size).items())
