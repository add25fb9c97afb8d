"""Descriptions of operands: their dtypes, their shapes, and extents that are known only at run time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.search_space.arguments import whole_number

FLOATS = ("float32", "float16", "bfloat16")
DTYPE_BYTES = {
    "complex128": 16,
    **dict.fromkeys(("float64", "int64", "complex64"), 8),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16"), 2),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "int8", "uint8", "bool"), 1),
    "codes": 1,  # what a kernel moves of one, unless it spills
}


@dataclass(frozen=True, init=False)
class Dynamic:
    """An extent known only at run time. The operator is tuned at `sizes` and runs at any."""

    sizes: tuple[int, ...]

    def __init__(self, *sizes: int) -> None:
        if not sizes:
            raise InputError("Dynamic needs the sizes to tune at, as in Dynamic(1, 16, 128)")
        checked = {whole_number("a Dynamic size", size, lowest=1) for size in sizes}
        object.__setattr__(self, "sizes", tuple(sorted(checked)))

    def __repr__(self) -> str:
        return f"Dynamic({', '.join(map(str, self.sizes))})"


@dataclass(frozen=True)
class TensorSpec:
    """The name, shape and dtype of an operand.

    `None` in the shape stands for the operator's size, which a caller may spread over any number of batch axes.
    """

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    constant: bool = False  # fixed by `bind`

    def shape_at(self, *batch: int) -> tuple[int, ...]:
        return tuple(n for extent in self.shape for n in (batch if extent is None else (extent,)))

    def strides_at(self, size: int) -> tuple[int, ...]:
        shape = self.shape_at(size)
        return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def bytes_at(self, size: int) -> int:
        return math.prod(self.shape_at(size)) * DTYPE_BYTES[self.dtype]
