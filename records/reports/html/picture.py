"""The picture of where a model's time goes: a bar for torch and one for the tuned model, on one scale."""

from __future__ import annotations

import json
from dataclasses import dataclass

from tilewright.records.reports.breakdown import Breakdown, Part

_KINDS = {
    **dict.fromkeys(
        ("linear", "quantized_linear", "int8_linear", "batch_matmul", "mm", "bmm", "addmm"), "matrix products"
    ),
    **dict.fromkeys(("conv2d", "int8_conv2d", "convolution"), "convolutions"),
    **dict.fromkeys(("spmm", "spmv", "sddmm", "spgemm", "sparse_add", "sparse_multiply", "sparse_sum"), "sparse"),
}
_OTHER, _TORCH = "other kernels", "left to torch"
# All are dark enough for white labels.
_COLORS = {
    "matrix products": "#0072b2",
    "convolutions": "#00805d",
    "attention": "#b5548b",
    "sparse": "#5b4db3",
    _OTHER: "#b86e00",
    _TORCH: "#737373",
}


@dataclass(frozen=True)
class Block:
    """The stretch of a bar that stands for one part of the model. `start` and `width` are shares of the longest bar."""

    part: Part
    seconds: float
    start: float
    width: float


def color_of(part: Part) -> str:
    return _COLORS[_kind(part)]


def bars(model: Breakdown) -> dict[str, list[Block]]:
    """Return the blocks of the torch bar and of the tuned bar.

    Both bars have the parts in the same order: grouped by kind, and the slowest first within a kind.
    """
    order = [kind for kind, _, _ in legend(model)]
    parts = sorted(model.parts, key=lambda part: (order.index(_kind(part)), -part.seconds))
    longest = sum(part.torch_seconds for part in parts) or 1
    blocks_by_bar: dict[str, list[Block]] = {"torch": [], "tuned": []}
    for part in parts:
        for blocks, seconds in zip(blocks_by_bar.values(), (part.torch_seconds, part.seconds), strict=True):
            start = blocks[-1].start + blocks[-1].width if blocks else 0
            blocks.append(Block(part, seconds, start, seconds / longest))
    return blocks_by_bar


def legend(model: Breakdown) -> list[tuple[str, str, float]]:
    """Return each kind of operator with its colour and its share of the tuned model's time, the largest first."""
    shares: dict[str, float] = {}
    for part in model.parts:
        shares[_kind(part)] = shares.get(_kind(part), 0) + part.share
    return sorted(((kind, _COLORS[kind], share) for kind, share in shares.items()), key=lambda entry: -entry[2])


def _kind(part: Part) -> str:
    if part.reason or not part.key:
        return _TORCH
    operator = json.loads(part.key.operator)
    # A fused group takes the kind of its first step that has one, such as a matrix product.
    names = [operator["family"], *str(operator.get("text")).split(",")]
    kinds = ("attention" if "attention" in name else _KINDS.get(name) for name in names)
    return next(filter(None, kinds), _OTHER)
