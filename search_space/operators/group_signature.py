"""The operands that the kernel of a fused group is made for."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass


class Spacing(enum.Enum):
    """Says which strides a kernel accepts for an operand. The value is the spacing's mark in a record's key."""

    DENSE = ""  # the operand has no gaps
    STRIDED = "+"  # the innermost stride is 1, and the others are free
    SCATTERED = "*"  # every stride is free


@dataclass(frozen=True)
class OperandSignature:
    """Describes one input of a group's kernel.

    Attributes:
        dtype: The name of the operand's dtype.
        shape: A number for each fixed extent, and a name such as "s0" for each extent that is left to run time.
        order: The operand's axes in memory, from the outermost.
        spacing: The strides that the kernel accepts.
    """

    dtype: str
    shape: tuple[int | str, ...]
    order: tuple[int, ...]
    spacing: Spacing = Spacing.DENSE

    @property
    def innermost_axis(self) -> int | None:
        """Return the last axis in memory that may have more than one element, or None if there is no such axis."""
        return next((axis for axis in reversed(self.order) if self.shape[axis] != 1), None)


@dataclass(frozen=True)
class GroupSignature:
    """The inputs of a group's kernel, and the order in memory of each output's axes. Outputs have no gaps."""

    inputs: tuple[OperandSignature, ...]
    output_orders: tuple[tuple[int, ...], ...]

    @property
    def size_names(self) -> list[str]:
        """List the names of the run-time sizes, in the order in which they first appear."""
        extents = (extent for operand in self.inputs for extent in operand.shape)
        return list(dict.fromkeys(extent for extent in extents if isinstance(extent, str)))

    @property
    def layouts(self) -> str:
        """Spell the operands' layouts as a record's key has them, such as "(01)+ (0) > (01)"."""
        inputs = " ".join(_order_text(operand.order) + operand.spacing.value for operand in self.inputs)
        outputs = " ".join(map(_order_text, self.output_orders))
        return f"{inputs} > {outputs}"


def _order_text(order: Sequence[int]) -> str:
    return f"({''.join(map(str, order))})"
