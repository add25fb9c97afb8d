"""A dense product as the GPU sees it, and how one block's tiles lie in shared memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.search_space.cpu.blocking import round_up
from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.ir.expressions import Expr, Size, symbol, terms_of
from tilewright.search_space.operators.base import DTYPE_BYTES, Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import BatchMatmul

SIZE = symbol("size")  # an operator's one run-time extent


def divisor(size: Size, most: int) -> int:
    """The largest divisor of `most` that divides `size`, whatever its symbols are."""

    def of_atom(atom: Expr) -> int:
        return math.gcd(*(divisor(arg, most) for arg in atom.args)) if atom.op in ("least", "most") else 1

    return math.gcd(most, *(factor * math.prod(map(of_atom, atoms)) for atoms, factor in terms_of(size).items()))


def rows_of(op: Operator) -> Size:
    return SIZE if op.dynamic else op.size


@dataclass(frozen=True)
class Side:
    """A matrix of `extent` × k, or with `along_k` false its transpose, whose rows have `pitch` elements."""

    name: str
    extent: Size
    along_k: bool
    pitch: Size


@dataclass(frozen=True)
class GemmOutput:
    """What becomes of the sums: out = steps(alpha · sum + beta · bias), of `batch` × m × n elements."""

    batch: Size
    m: Size
    n: Size
    dtype: str
    steps: tuple[str, ...]
    alpha: float = 1
    beta: float = 0
    transposed: bool = False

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


def weight_layout(op: Linear) -> dict[str, int]:
    """Tensor cores read along k, and CUDA cores along n. Each row of the weight starts on a vector."""
    along_k = op.dtype != "float32"
    return {
        "along_k": int(along_k),
        "pitch": round_up(op.k if along_k else op.n, VECTOR_BYTES // DTYPE_BYTES[op.dtype]),
    }


def gemm_of(op: Operator) -> Gemm:
    if isinstance(op, Linear):
        m, layout = rows_of(op), weight_layout(op)
        result = GemmOutput(1, m, op.n, op.dtype, op.steps, op.alpha, op.beta * op.bias, op.transpose_output)
        weight = Side("weight", op.n, bool(layout["along_k"]), layout["pitch"])
        return Gemm(op.dtype, op.k, Side("x", m, True, op.k), weight, result)
    assert isinstance(op, BatchMatmul)
    (left, right, *_), (out,) = op.program.inputs, op.program.outputs
    (batch, m, n), k = out.shape, left.shape[1 if op.transpose_a else 2]
    a, b = Side("a", m, not op.transpose_a, left.shape[2]), Side("b", n, op.transpose_b, right.shape[2])
    return Gemm(
        op.dtype, k, a, b, GemmOutput(batch, m, n, out.dtype, tuple(op.epilogue.split("+") if op.epilogue else ()))
    )


def hints_of(op: Operator, size: int) -> Mapping[str, int]:
    return op.program.hints(size) if isinstance(op, BatchMatmul) else {"size": size}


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
