"""Operators with a sparse operand. They hold a summary of its structure, and run on any matrix of its shape."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of, flag, one_of, whole_number
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.epilogue import WithEpilogue, canonical_epilogue
from tilewright.search_space.specs import DTYPE_BYTES, FLOATS, Dynamic, TensorSpec

INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
DTYPES = (*FLOATS, "float64", *INTEGERS, "complex64", "complex128")
MOST_ELEMENTS = 2**62
# Up to this many columns, their indices are stored in 16 bits.
SHORT_COLUMNS = 1 << 16
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Structure:
    """A summary of what decides a sparse matrix's fastest kernel, rounded so that similar matrices agree.

    Attributes:
        nnz: The stored elements, to a quarter of a doubling.
        skew: 0 if the rows are about equally long, and 1 more for each factor of 4 in their spread.
        block: How many neighbouring rows have nearly the same columns.
        band: The power of 4 within which most elements lie of the diagonal, or 0 if they lie everywhere.
    """

    nnz: int
    skew: int = 0
    block: int = 1
    band: int = 0

    def __str__(self) -> str:
        return f"nnz:{self.nnz}/skew:{self.skew}/block:{self.block}/band:{self.band}"

    @classmethod
    def parse(cls, text: object) -> Structure:
        match = re.fullmatch(r"nnz:(\d{1,10})/skew:(\d\d?)/block:([1-9]\d?)/band:(\d{1,10})", str(text), re.ASCII)
        if not match:
            raise InputError(f"{text!r} is not the summary of a sparse matrix")
        return cls(*map(int, match.groups()))

    def distance(self, other: Structure) -> float:
        """Return how unlike two structures are. Up to 1, a kernel that was tuned for one serves the other well."""
        nnz = abs(math.log2((self.nnz + 64) / (other.nnz + 64)))
        if self.band and other.band:
            bands = abs(math.log2(self.band / other.band)) / 8
        else:
            bands = 0 if self.band == other.band else 2
        blocks = 0 if self.block == other.block else 2
        return nnz + abs(self.skew - other.skew) / 2 + blocks + bands


@dataclass(frozen=True)
class SparseSpec(TensorSpec):
    """A sparse operand with `nnz` stored elements, each of which also moves a 32-bit index."""

    nnz: int = 0

    def bytes_at(self, size: int) -> int:
        return self.nnz * (DTYPE_BYTES[self.dtype] + 4)


@dataclass(frozen=True)
class SparseOperator(Operator):
    """The base class of operators with a sparse operand.

    Attributes:
        shape: The sparse operand's shape, with its batch and dense axes.
        samples: The patterns that the operator was made from, on which kernels are timed. Records do not keep them.
    """

    shares_layout: ClassVar[bool] = False

    shape: Shape
    dtype: str
    structure: Structure
    samples: Any = dataclasses.field(default=None, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        self._set(shape=_checked_shape(self.shape), dtype=one_of("dtype", dtype_of(self.dtype), DTYPES))

    @property
    def size(self) -> int | Dynamic:
        return 1

    @property
    def memory_bound_intensity(self) -> float:
        return 0  # a solver or a graph uses one matrix again and again

    @property
    def element_flops(self) -> int:
        """The arithmetic operations of one multiply-add."""
        return 8 if self.dtype.startswith("complex") else 2

    def flops(self, size: int) -> int:
        return self.structure.nnz

    def nearest(self, known: Callable[[], Iterable[Mapping[str, object]]], limit: float = 1) -> Self:
        """Return this operator with the structure of the most similar among `known`, if one is within `limit`."""
        own_fields = self.to_dict()
        names = [name for name in own_fields if name.endswith("structure")]
        options: list[tuple[float, dict[str, Any]]] = [(math.inf, {})]
        for fields in known():
            if (
                fields.keys() == own_fields.keys()
                and {**fields, **{name: own_fields[name] for name in names}} == own_fields
            ):
                theirs = {name: Structure.parse(fields.get(name)) for name in names}
                options.append((max(getattr(self, name).distance(theirs[name]) for name in names), theirs))
        distance, structures = min(options, key=lambda option: option[0])
        return dataclasses.replace(self, **structures) if 0 < distance <= limit else self

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = {"family": self.family}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.compare and value != field.default:
                text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
                plain = text if isinstance(value, tuple | Structure) else value
                data[field.name] = list(value.sizes) if isinstance(value, Dynamic) else plain
        return data

    def for_workers(self) -> dict[str, Any]:
        file = self.samples if isinstance(self.samples, str | None) else self.samples.file()
        return {**self.to_dict(), "samples": file}

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        def parsed(name: str, value: object) -> Any:
            if name.endswith("structure"):
                return Structure.parse(value)
            if name in ("shape", "other", "axes"):
                if not re.fullmatch(r"(\d{1,10}(x\d{1,10})*)?", str(value), re.ASCII):
                    raise InputError(f"{name} must be like 3x4, not {value!r}")
                return tuple(map(int, filter(None, str(value).split("x"))))
            return Dynamic(*value) if isinstance(value, list) else value

        return cls(**{name: parsed(name, value) for name, value in fields.items()})

    def _sparse(self, name: str) -> SparseSpec:
        return SparseSpec(name, self.shape, self.dtype, True, self.structure.nnz)

    def _result(self, shape: Shape, nnz: int) -> SparseSpec:
        return SparseSpec("out", shape, self.dtype, False, min(nnz, math.prod(shape)))

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class SparseProduct(SparseOperator):
    """A product whose kernel walks a sparse matrix of `rows` and `columns`, with a batch along its diagonal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.shape) < 2:
            raise InputError(f"{self.family} needs a sparse matrix or a batch of them, not shape {self.shape}")
        whole_number("the batch times the longer side", math.prod(self.batch) * max(self.shape[-2:]))

    @property
    def flipped(self) -> bool:
        """True if the kernel's rows are the operand's columns."""
        return False

    @property
    def batch(self) -> Shape:
        return self.shape[:-2]

    @property
    def sides(self) -> Shape:
        """The rows and the columns of one matrix, as the kernel sees it."""
        return self.shape[:-3:-1] if self.flipped else self.shape[-2:]

    @property
    def rows(self) -> int:
        return math.prod(self.batch) * self.sides[0]

    @property
    def columns(self) -> int:
        return math.prod(self.batch) * self.sides[1]


@dataclass(frozen=True)
class Spmm(WithEpilogue, SparseProduct):
    """The operator epilogue(a @ x + bias), or x @ a on the right side. `tilewright.ops.spmm` makes it."""

    family: ClassVar[str] = "spmm"

    n: int | Dynamic = 1
    side: str = "left"
    transpose: bool = False
    bias: bool = False
    epilogue: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            n=self.n if isinstance(self.n, Dynamic) else whole_number("n", self.n),
            side=one_of("side", self.side, ("left", "right")),
            transpose=flag("transpose", self.transpose),
            bias=flag("bias", self.bias),
            epilogue=canonical_epilogue(self.epilogue),
        )
        if (self.bias or self.epilogue) and self.dtype not in FLOATS:
            raise InputError(f"a bias or an epilogue needs one of {', '.join(FLOATS)}, not {self.dtype}")
        if self.bias and self.dynamic and not self.right:
            raise InputError("on the left side the bias has n elements, so n cannot be Dynamic")
        if self.batch and self.right:
            raise InputError("a batch of sparse matrices must be on the left side; use transpose=True and x.mT")

    @property
    def right(self) -> bool:
        return self.side == "right"

    @property
    def flipped(self) -> bool:
        return self.right != self.transpose

    @property
    def size(self) -> int | Dynamic:
        return self.n

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        specs = [self._sparse("a"), self._dense("x", self.sides[1])]
        if self.bias:
            specs.append(TensorSpec("bias", (self.rows if self.right else self.sizes[0],), self.dtype, True))
        if "residual" in self.steps:
            specs.append(dataclasses.replace(self.output, name="residual"))
        return tuple(specs)

    @property
    def output(self) -> TensorSpec:
        return self._dense("out", self.sides[0])

    def flops(self, size: int) -> int:
        return self.element_flops * self.structure.nnz * size

    def _dense(self, name: str, extent: int) -> TensorSpec:
        return TensorSpec(name, (None, extent) if self.right else (*self.batch, extent, None), self.dtype)


@dataclass(frozen=True)
class Spmv(Spmm):
    """The operator a @ x for a vector x. `tilewright.ops.spmv` makes it."""

    family: ClassVar[str] = "spmv"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n != 1 or self.right or self.bias:
            raise InputError("spmv has no n, side or bias; use spmm")


@dataclass(frozen=True)
class Sddmm(SparseProduct):
    """The operator s * (a @ b), computed only at the elements of s. `tilewright.ops.sddmm` makes it."""

    family: ClassVar[str] = "sddmm"

    k: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(k=whole_number("k", self.k))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        a, b = (*self.batch, self.sides[0], self.k), (*self.batch, self.k, self.sides[1])
        return self._sparse("s"), TensorSpec("a", a, self.dtype), TensorSpec("b", b, self.dtype)

    @property
    def output(self) -> TensorSpec:
        return self._result(self.shape, self.structure.nnz)

    def flops(self, size: int) -> int:
        return self.element_flops * self.structure.nnz * self.k


@dataclass(frozen=True)
class Spgemm(SparseProduct):
    """The operator a @ b for two sparse matrices. `tilewright.ops.spgemm` makes it."""

    family: ClassVar[str] = "spgemm"

    other: Shape
    other_structure: Structure

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(other=_checked_shape(self.other))
        if self.other[:-1] != (*self.batch, self.shape[-1]):
            raise InputError(f"shapes {self.shape} and {self.other} cannot be multiplied")

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._sparse("a"), SparseSpec("b", self.other, self.dtype, False, self.other_structure.nnz)

    @property
    def output(self) -> TensorSpec:
        return self._result((*self.shape[:-1], self.other[-1]), self.flops(1) // self.element_flops)

    def flops(self, size: int) -> int:
        return self.element_flops * self.structure.nnz * self.other_structure.nnz // max(self.columns, 1)


@dataclass(frozen=True)
class Pointwise(SparseOperator):
    """An elementwise operator. Its second operand is sparse if it has a structure, and else is dense and broadcast."""

    other: Shape
    other_structure: Structure | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(other=_checked_shape(self.other))
        pairs = zip(reversed(self.other), reversed(self.shape), strict=False)
        if self.other_structure and self.other != self.shape:
            raise InputError(f"two sparse tensors must have one shape, not {self.shape} and {self.other}")
        if len(self.other) > len(self.shape) or any(extent not in (1, full) for extent, full in pairs):
            raise InputError(f"shape {self.other} cannot be broadcast to the sparse tensor's {self.shape}")

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        if self.other_structure:
            return self._sparse("a"), SparseSpec("b", self.other, self.dtype, False, self.other_structure.nnz)
        return self._sparse("a"), TensorSpec("b", self.other, self.dtype)


@dataclass(frozen=True)
class SparseAdd(Pointwise):
    """The sum of a sparse tensor and another tensor. `tilewright.ops.sparse_add` makes it."""

    family: ClassVar[str] = "sparse_add"

    @property
    def output(self) -> TensorSpec:
        if self.other_structure:
            return self._result(self.shape, self.structure.nnz + self.other_structure.nnz)
        return TensorSpec("out", self.shape, self.dtype)


@dataclass(frozen=True)
class SparseMultiply(Pointwise):
    """The elementwise product of a sparse tensor and another tensor. `tilewright.ops.sparse_multiply` makes it."""

    family: ClassVar[str] = "sparse_multiply"

    @property
    def output(self) -> TensorSpec:
        return self._result(self.shape, self.structure.nnz)


@dataclass(frozen=True)
class SparseSum(SparseOperator):
    """The sum of a sparse tensor along `axes`, which is dense if those are all.

    `tilewright.ops.sparse_sum` makes it.
    """

    family: ClassVar[str] = "sparse_sum"

    axes: Shape
    keepdim: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        rank = len(self.shape)
        axes = sorted(whole_number("dim", axis, -rank, rank - 1) % rank for axis in self.axes)
        if len(set(axes)) < len(axes):
            raise InputError(f"dim names an axis twice: {self.axes}")
        self._set(axes=tuple(axes), keepdim=flag("keepdim", self.keepdim))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (self._sparse("a"),)

    @property
    def output(self) -> TensorSpec:
        extents = ((axis in self.axes, extent) for axis, extent in enumerate(self.shape))
        shape = tuple(1 if summed else extent for summed, extent in extents if self.keepdim or not summed)
        dtype = "int64" if self.dtype in INTEGERS else self.dtype
        if len(self.axes) == len(self.shape) and not self.keepdim:
            return TensorSpec("out", shape, dtype)
        return dataclasses.replace(self._result(shape, self.structure.nnz), dtype=dtype)


def _checked_shape(shape: Iterable[int]) -> Shape:
    checked = tuple(whole_number("an extent", extent) for extent in shape)
    whole_number("the product of the shape", math.prod(checked), highest=MOST_ELEMENTS)
    return checked
