"""This module reads the keys of fused groups in records and bundles.

Every release has stored a group's operands as two texts, such as "float32[s0,64] float32[64]" and "(01)+ (0) > (01)".
They are part of the key, so their spelling cannot change. This is the one place that turns them back into data.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.search_space.operators.group_signature import GroupSignature, OperandSignature, Spacing

_OPERAND = re.compile(r"(?P<dtype>\w+)\[(?P<extents>[^\]]*)\]")
_LAYOUT = re.compile(r"\((?P<order>[0-9]*)\)(?P<spacing>[+*]?)")


@dataclass(frozen=True)
class StoredGroup:
    """A stored group is a fused group as its records describe it.

    Attributes:
        digest: The hash of the group's ATen graph.
        signature: The operands that the group was tuned for.
        points: The values of the signature's run-time sizes at each size that was tuned.
    """

    digest: str
    signature: GroupSignature
    points: tuple[tuple[int, ...], ...]


def stored_group(fields: Mapping[str, object]) -> StoredGroup | None:
    """Read an operator's identifying fields. Return None if they are not a group's, or if they have been damaged."""
    digest, operands, layouts = fields.get("digest"), fields.get("inputs"), fields.get("layouts")
    if not (isinstance(digest, str) and isinstance(operands, str) and isinstance(layouts, str)):
        return None
    try:
        signature = _signature(operands, layouts)
        columns = [_sizes(fields.get(name)) for name in signature.size_names]
        return StoredGroup(digest, signature, tuple(zip(*columns, strict=True)))
    except ValueError:
        return None


def _signature(operands: str, layouts: str) -> GroupSignature:
    """Parse the two texts of a key. In `layouts`, the inputs' layouts come before the ">", and the outputs' after."""
    input_layouts, output_layouts = layouts.split(">")
    inputs = []
    for operand, layout in zip(_OPERAND.finditer(operands), input_layouts.split(), strict=True):
        shape = tuple(int(extent) if extent.isdigit() else extent for extent in operand["extents"].split(",") if extent)
        order, spacing = _layout(layout)
        if len(order) != len(shape):
            raise ValueError(f"{layout} does not order the axes of {operand[0]}")
        inputs.append(OperandSignature(operand["dtype"], shape, order, spacing))
    return GroupSignature(tuple(inputs), tuple(_layout(layout)[0] for layout in output_layouts.split()))


def _layout(text: str) -> tuple[tuple[int, ...], Spacing]:
    """Parse a layout such as "(01)+" into its order of axes and its spacing."""
    parts = _LAYOUT.fullmatch(text)
    if parts is None:
        raise ValueError(f"{text} is not a layout")
    order = tuple(map(int, parts["order"]))
    if sorted(order) != list(range(len(order))):
        raise ValueError(f"{text} is not an order of axes")
    return order, Spacing(parts["spacing"])


def _sizes(stored: object) -> list[int]:
    if not (isinstance(stored, list) and stored and all(isinstance(size, int) for size in stored)):
        raise ValueError(f"{stored!r} is not a list of sizes")
    return stored
