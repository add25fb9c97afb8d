"""A fused group writes and reads activation codes through these two operators. See search_space/ir/codes.py."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from tilewright.ops import codes
from tilewright.ops.aten.registry import OutputSpec, lowering
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import CODES, Expr


@torch.library.custom_op("tilewright::encode", mutates_args=())
def _encode(values: Tensor, order: Sequence[int]) -> Tensor:
    """Round down to codes, whose axes lie in `order` in memory."""
    return codes.encode(values, codes.empty_codes(values, order))


@_encode.register_fake
def _encoded(values: Tensor, order: Sequence[int]) -> Tensor:
    return codes.empty_codes(values, order)


@torch.library.custom_op("tilewright::decode", mutates_args=())
def _decode(stored: Tensor) -> Tensor:
    return codes.decode(stored)


@_decode.register_fake
def _decoded(stored: Tensor) -> Tensor:
    return torch.empty_like(stored, dtype=torch.float32)


ENCODE, DECODE = torch.ops.tilewright.encode.default, torch.ops.tilewright.decode.default


@lowering(ENCODE)
def _lower_encode(out: OutputSpec, values: Expr, order: Sequence[int]) -> Expr:
    return tensors.converted(values, CODES)


@lowering(DECODE)
def _lower_decode(out: OutputSpec, stored: Expr) -> Expr:
    return tensors.converted(stored, "float32")


def holds_codes(node: Node) -> bool:
    """Return whether a graph's input is codes, and not real integers that have the same dtype in torch."""
    return {user.target for user in node.users} == {DECODE}
