"""A dense product as the GPU sees it, and how one block's tiles lie in shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.search_space.cpu.blocking import round_up
from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.ir.expressions import Expr, Size, terms_of
from tilewright.search_space.operators.base import DTYPE_BYTES, Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import BatchMatmul


def divisor(size: Size, most: int) -> int:
    """The largest divisor of `most` that divides `size`, whatever its symbols are."""

    def of_atom(atom: Expr) -> int:
        return math.gcd(*(divisor(arg, most) for arg in atom.args)) if atom.op in ("least", "most") else 1

    return math.gcd(most, *(factor * math.prod(map(of_atom, atoms)) for atoms, factor in terms_of(size).items()))


@dataclass(frozen=True)
class Side:
    """A matrix of `extent` × k, or with `along_k` false its transpose, whose rows have `pitch` elements."""

    name: str
    extent: Size
    along_k: bool
    pitch: Size


@dataclass(frozen=True)
class GemmOutput:
    """What becomes of the sums: `batch` × m × n elements, each written by the `epilogue`."""

    batch: Size
    m: Size
    n: Size
    epilogue: Expr
    transposed: bool = False

    @property
    def dtype(self) -> str:
        return self.epilogue.dtype

    @property
    def sums(self) -> str:
        return "int32" if self.dtype == "int32" else "float32"


@dataclass(frozen=True)
class Gemm:
    dtype: str
    k: Size
    a: Side
    b: Side
    result: GemmOutput

    @property
    def tensor_cores(self) -> bool:
        return self.dtype != "float32"

    @property
    def itemsize(self) -> int:
        return DTYPE_BYTES[self.dtype]


def gemm_of(op: Operator) -> Gemm:
    if isinstance(op, Linear):
        # Tensor cores read along k, and CUDA cores along n. Each row of the weight starts on a vector.
        along_k = op.dtype != "float32"
        weight = Side(
            "weight", op.n, along_k, round_up(op.k if along_k else op.n, VECTOR_BYTES // DTYPE_BYTES[op.dtype])
        )
        result = GemmOutput(1, op.rows, op.n, op.epilogue_effect(op.dtype), op.transpose_output)
        return Gemm(op.dtype, op.k, Side("x", op.rows, True, op.k), weight, result)
    assert isinstance(op, BatchMatmul)
    (left, right, *_), (out,) = op.program.inputs, op.program.outputs
    (batch, m, n), k = out.shape, left.shape[1 if op.transpose_a else 2]
    a, b = Side("a", m, not op.transpose_a, left.shape[2]), Side("b", n, op.transpose_b, right.shape[2])
    return Gemm(op.dtype, k, a, b, GemmOutput(batch, m, n, op.epilogue_effect(out.dtype)))


@dataclass(frozen=True)
class Tile:
    """`rows` of `width` bytes in shared memory. Eight rows of one column must lie in different banks, so rows are
    either padded, or `swizzled`: their vectors change places by the row's number."""

    rows: int
    width: int
    padding: int = 0
    swizzled: bool = False

    @property
    def pitch(self) -> int:
        return self.width + self.padding

    @property
    def bytes(self) -> int:
        return self.rows * self.pitch


def tile_of(gemm: Gemm, side: Side, extent: int, depth: int, swizzled: bool) -> Tile:
    rows, columns = (extent, depth) if side.along_k else (depth, extent)
    width = columns * gemm.itemsize
    padded = not swizzled and width > VECTOR_BYTES and (side.along_k or gemm.tensor_cores)
    return Tile(rows, width, VECTOR_BYTES * padded, swizzled)
