"""This module draws random activation codes. Those for checking a kernel spill often, and those for timing do not."""

from __future__ import annotations

import torch

from tilewright.ops import codes
from tilewright.search_space.ir.codes import ESCAPE
from tilewright.search_space.ir.expressions import CODES, Expr
from tilewright.search_space.ir.program import Program

_SPILLED_SHARE, _LARGEST = 0.02, 1000


def draw(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Fill a tensor of codes. Only those in its middle third may spill, so that a check also meets unmarked ones."""
    count = tensor.numel()
    usual = torch.randint(ESCAPE, (count,), generator=generator)
    unusual = torch.randint(-_LARGEST, _LARGEST, (count,), generator=generator)
    spills = torch.rand(count, generator=generator) < _SPILLED_SHARE
    spills[: count // 3] = spills[count - count // 3 :] = False
    codes.encode(torch.where(spills, unusual, usual).as_strided(tensor.shape, tensor.stride()), tensor)


def within_range(program: Program, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Change random inputs in place so that, as on a model's ordinary inputs, hardly any code spills."""
    for tensor in inputs.values():
        if tensor.dtype == codes.STORAGE_DTYPE:
            codes.encode(codes.decode(tensor).clamp(0, ESCAPE - 1), tensor)
    for result in program.results:
        if result.dtype == CODES and (offset := _added_last(result)):
            inputs[offset].fill_(ESCAPE / 2)
    return inputs


def _added_last(node: Expr) -> str | None:
    """Return the name of the float input that is added to a value before that is rounded, if there is one."""
    if node.op in ("compute", "load", "cast", "floor"):
        return _added_last(node.body if node.op == "compute" else node.args[0])
    if node.op == "add":
        return next(filter(None, map(_input_of, node.args)), None)
    return None


def _input_of(node: Expr) -> str | None:
    while node.op in ("compute", "load"):
        node = node.body if node.op == "compute" else node.tensor
    return node.name if (node.op, node.dtype) == ("input", "float32") else None
