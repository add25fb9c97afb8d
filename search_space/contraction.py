"""The one description of a matrix product: a linear layer, a low-bit one, a batch of products or a convolution."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.search_space.ir.expressions import Expr, Size
from tilewright.search_space.ir.nests import Axes, Table
from tilewright.search_space.weight_formats import WeightFormat


@dataclass(frozen=True)
class Packed:
    """A right side that reads only constants, so that `bind` computes and packs it.

    Attributes:
        buffer: The constant whose place the packed result takes. The kernel reads it in no other way.
        omitted: The other constants that went into the result, which the kernel does not read.
    """

    buffer: str
    omitted: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Decoded(Packed):
    """A right side that stays in low-bit codes, which the micro-kernel decodes.

    Attributes:
        activations: The left side's arithmetic: "float32", or "int8" if it is multiplied as integers.
        parts: The "codes", and the "scales" and "zeros" that the format has, as expressions of n and k0. There are none
            if the constant is a `QuantizedWeight`.
    """

    weight: WeightFormat
    activations: str
    parts: tuple[tuple[str, Expr], ...] = ()


@dataclass(frozen=True)
class Contraction:
    """A matrix product. At each point of `axes`, the sum over `depth` of lhs · rhs goes to slot 0 for the `epilogue`.

    Attributes:
        axes: The result's axes: "m", on which the right side does not depend; "n", on which the left side does not; and
            batch axes.
        depth: The summed axes k0, k1, …, outermost first. With several, the left side is a window, as in a convolution.
        lhs, rhs: The two factors, each in the narrowest dtype that holds it.
        accumulator: The dtype of the sums in registers: float32 or int32.
        epilogue: The effects that turn a sum into results and store them.
        source: How the right side reaches the micro-kernel. With None, each task computes the part that it needs.
        tables: What other steps need of the right side's constants. They are packed together with that side.
        coded_run: If the left side is the bytes of codes (see ir/codes.py), the unpadded length of the last summed
            axis, and else None. Such sums become float32 as they leave the registers, so that spilled codes can be
            added.
    """

    axes: Axes
    depth: Axes
    lhs: Expr
    rhs: Expr
    accumulator: str
    epilogue: tuple[Expr, ...]
    source: Packed | None = None
    tables: tuple[Table, ...] = ()
    coded_run: Size | None = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.lhs, self.rhs, *self.epilogue

    @property
    def sum_dtype(self) -> str:
        """The dtype of slot 0."""
        return self.accumulator if self.coded_run is None else "float32"

    @property
    def batch(self) -> dict[str, Size]:
        return {name: extent for name, extent in self.axes.items() if name not in ("m", "n")}

    @property
    def rhs_batch(self) -> dict[str, Size]:
        """The batch axes along which the right side varies."""
        return {name: extent for name, extent in self.batch.items() if name in self.rhs.variables}
