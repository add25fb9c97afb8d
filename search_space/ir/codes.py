"""The memory format of codes: whole numbers of any size, which nearly always fit in a byte.

A calibrated model rounds its activations to codes. A value outside the calibrated range gives a code below 0 or above
254, and a NaN gives a NaN. Such a code spills: its byte is `ESCAPE`, and the number lies in a plane of floats.

A tensor of n codes has no gaps, and takes 8·n bytes. While nothing spills, the floats are never touched.

    Offset      Content
    0           the n bytes
    n           the marks: a byte for each `CODES_PER_MARK` codes, which is not 0 if one of them may have spilled.
                The first mark is set if any is.
    4·n         n float32 values, of which only those whose byte is `ESCAPE` mean anything

To torch, NumPy and a plan, such a tensor is of dtype `STORAGE`, so that they allocate enough. Only its strides are the
codes': it can be reshaped and permuted, but not sliced, nor copied into another layout.
"""

from tilewright.search_space.ir.expressions import CODES

STORAGE = "uint64"
ESCAPE = 255
CODES_PER_MARK = 256


def stored_as(dtype: str) -> str:
    """Return the dtype of the operand that holds a tensor of the IR."""
    return STORAGE if dtype == CODES else dtype


def held_in(dtype: str) -> str:
    """Return the IR's dtype for the elements of an operand."""
    return CODES if dtype == STORAGE else dtype
