"""This module allocates an operator's results without computing them, as torch's tracing needs.

The sizes of the inputs may be symbolic (`torch.SymInt`).
"""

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

# The torch equivalent of each operation, other than sums and products, that a size of the IR may contain.
_SIZE_OPERATIONS: dict[str, Callable[..., int]] = {
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "least": torch.sym_min,
    "most": torch.sym_max,
    "clamp": lambda size, low, high: torch.sym_max(torch.sym_min(size, high), low),
}


def empty_results(op: Operator, inputs: Sequence[torch.Tensor], device: torch.device | str) -> list[torch.Tensor]:
    """Return uninitialised results, with the shapes and strides that the kernel would give them.

    Unlike a call of the kernel, this checks only some of the inputs' extents.
    """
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
    # Each run-time size is solved from an input's axis whose extent is factor · size + constant.
    sizes = {
        name: (by_name[operand.name].shape[axis] - constant) // factor
        for name, (operand, axis, factor, constant) in op.program.sources.items()
    }

    def empty(output: Operand) -> torch.Tensor:
        shape, strides = ([_evaluate_size(item, sizes) for item in items] for items in (output.shape, output.strides))
        strides = natural_strides(shape, strides, [stride == 0 for stride in output.strides])
        return torch.empty_strided(shape, strides, dtype=getattr(torch, output.dtype), device=device)

    return list(map(empty, op.program.outputs))


def natural_strides(shape: Sequence[int], strides: Sequence[int], needs_stride: Sequence[bool]) -> list[int]:
    """Return `strides`, with the stride that torch would choose for each axis that `needs_stride` marks.

    The IR gives an axis of extent 1 a stride of 0. In torch, its stride spans the axes after it.
    """
    spans = [stride * extent for stride, extent in zip(strides, shape, strict=True)]
    return [
        functools.reduce(torch.sym_max, spans[axis + 1 :], 1) if needs_stride[axis] else stride
        for axis, stride in enumerate(strides)
    ]


def _evaluate_size(size: Size, sizes: Mapping[str, int]) -> int:
    """Compute a size of the IR. As in torch's own annotations, an `int` may be a `SymInt`."""

    def atom_value(atom: Expr) -> int:
        return (
            sizes[atom.name]
            if atom.op == "sym"
            else _SIZE_OPERATIONS[atom.op](*(_evaluate_size(arg, sizes) for arg in atom.args))
        )

    return sum(math.prod(map(atom_value, atoms), start=factor) for atoms, factor in terms_of(size).items())
