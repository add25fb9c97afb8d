"""A dense product as the GPU sees it, how one block's tiles lie in shared memory, and what its engines share."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.search_space.cuda import device
from tilewright.search_space.cuda.device import VECTOR_BYTES, Work
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.ir.expressions import Expr, Size, terms_of
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import BatchMatmul
from tilewright.search_space.space import Knobs, Value
from tilewright.search_space.specs import DTYPE_BYTES

# The sums are staged in rows this much longer, which spreads a fragment over the banks.
SUM_PADDING = 8
TILING = ("block_m", "block_n", "tile_m", "tile_n")


def divisor(size: Size, most: int) -> int:
    """Return the largest divisor of `most` that divides `size`, whatever its symbols are."""

    def of_atom(atom: Expr) -> int:
        return math.gcd(*(divisor(arg, most) for arg in atom.args)) if atom.op in ("least", "most") else 1

    return math.gcd(most, *(factor * math.prod(map(of_atom, atoms)) for atoms, factor in terms_of(size).items()))


@dataclass(frozen=True)
class Side:
    """A side is one operand of a product, as it lies in memory."""

    name: str
    extent: Size  # m for the left operand, and n for the right one
    along_k: bool  # whether it is stored as `extent` × k, and not as k × `extent`
    pitch: Size  # the number of elements in a stored row


@dataclass(frozen=True)
class GemmOutput:
    """The result of a product: `batch` × m × n sums, each written by the `epilogue`."""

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
    """A dense product of `a` and `b` over `k`."""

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
    """Return a `Linear` or a `BatchMatmul` as a `Gemm`."""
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
    """A tile in shared memory: `rows` of `width` bytes.

    Eight rows of one column must lie in different banks. So rows are either padded or `swizzled`, which permutes a
    row's vectors by the row's number.
    """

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
    return Tile(rows, width, VECTOR_BYTES if padded else 0, swizzled)


class Engine(ABC):
    """An engine is one way to compute a product on the GPU: by single warps, or by Hopper's warpgroups.

    It has choices for each knob, and an analytic time. `extents` are the batch, m, n and k.
    """

    def __init__(self, gemm: Gemm, extents: Sequence[int], hardware: Hardware) -> None:
        self.gemm, self.hardware, self.room = gemm, hardware, device.shared_limit(hardware)
        self.batch, self.m, self.n, self.k = extents
        self._tilings_after = functools.cache(self._next_values)

    @functools.cached_property
    @abstractmethod
    def tilings(self) -> list[Knobs]:
        """The values of `TILING` that go together. With none, the engine cannot do this product."""

    @abstractmethod
    def threads(self, knobs: Knobs) -> int: ...

    @abstractmethod
    def shared_bytes(self, knobs: Knobs) -> int: ...

    @abstractmethod
    def work(self, knobs: Knobs) -> Work: ...

    def choices(self, name: str, chosen: Knobs) -> Sequence[Value]:
        """Return the choices of a knob, given the earlier ones. A knob that the engine lacks has none."""
        if name in TILING:
            return self._tilings_after(*(chosen[earlier] for earlier in TILING[: TILING.index(name)]))
        if name == "split":
            return device.splits(self.blocks(chosen), ceil_div(self.k, chosen["block_k"]))
        return self._groups(chosen) if name == "group" else []

    def blocks(self, knobs: Knobs) -> int:
        return int(self.batch * ceil_div(self.m, knobs["block_m"]) * ceil_div(self.n, knobs["block_n"]))

    def steps(self, knobs: Knobs) -> int:
        return ceil_div(ceil_div(self.k, knobs["block_k"]), knobs["split"])

    def _next_values(self, *earlier: int) -> list[int]:
        matching = (tiling for tiling in self.tilings if tuple(tiling.values())[: len(earlier)] == earlier)
        return list(dict.fromkeys(tiling[TILING[len(earlier)]] for tiling in matching))

    def _groups(self, knobs: Knobs) -> list[int]:
        """Return how many rows of tiles blocks may go down before they go across.

        Blocks that run together then share L2.
        """
        rows = ceil_div(self.m, knobs["block_m"])
        if rows >= 16:
            return [8, 1, 4, 16]
        return [rows, 1] if rows > 1 else [1]

    def _work(
        self, knobs: Knobs, *, registers: int, products: float, instructions: float, shared_reads: float, waits: float
    ) -> Work:
        """Return the kernel's `Work`, given the fields that depend on the engine."""
        rows, columns, split, steps = knobs["block_m"], knobs["block_n"], knobs["split"], self.steps(knobs)
        partials = 4 * split * self.batch * self.m * self.n
        return Work(
            kernel="product",
            shape=tuple(value for name, value in knobs.items() if name not in ("stages", "split", "group")),
            blocks=self.blocks(knobs) * split,
            threads=self.threads(knobs),
            shared=self.shared_bytes(knobs),
            loaded=(min(rows, self.m) + columns) * knobs["block_k"] * steps * self.gemm.itemsize + 4 * rows * columns,
            traffic=self._traffic(knobs),
            others=device.pass_cycles(self.hardware, partials) if split > 1 else 0,
            features={
                **{name: value for name, value in knobs.items() if name not in ("engine", "shared")},
                "swizzled": knobs.get("shared") != "padded",
                "warpgroups": knobs["engine"] == device.WARPGROUPS,
                "depth_steps": steps,
                "useful": self.m * self.n * self.batch / (self.blocks(knobs) * rows * columns),
            },
            registers=registers,
            products=products,
            instructions=instructions,
            shared_reads=shared_reads,
            waits=waits,
        )

    def _traffic(self, knobs: Knobs) -> float:
        """Estimate the bytes of device memory moved.

        An operand that leaves L2 is read again by each wave that needs it.
        """
        hardware, across = self.hardware, ceil_div(self.n, knobs["block_n"])
        a, b = (extent * self.k * self.gemm.itemsize for extent in (self.m, self.n))
        height = max(knobs["group"], hardware.cores / across)
        again = [across * height / hardware.cores, self.m / (height * knobs["block_m"])]
        reads = (
            size * (max(count, 1) if a + b > hardware.l2 / 2 else 1) for size, count in zip((a, b), again, strict=True)
        )
        return float(self.batch * (math.fsum(reads) + self.m * self.n * self.gemm.itemsize))
