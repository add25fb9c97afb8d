"""The base class of operators, which describes one to the search, the measurement and the runtime."""

from __future__ import annotations

import json
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from tilewright.errors import InputError

FLOATS = ("float32", "float16", "bfloat16")
DTYPE_BYTES = {
    "complex128": 16,
    **dict.fromkeys(("float64", "int64", "complex64"), 8),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16"), 2),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "int8", "uint8", "bool"), 1),
    "codes": 1,  # what a kernel moves of one, unless it spills
}
MAX_EXTENT = 2**31 - 1


def whole_number(name: str, value: object, lowest: int = 0, highest: int = MAX_EXTENT) -> int:
    """Return `value` as an int within the limits, or raise an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not lowest <= number <= highest:
        shown = number if abs(number) < 10**40 else "a number of over 40 digits"  # Python may refuse to print it
        verdict = ", which is too large" if number > highest else ""
        raise InputError(f"{name} must be from {lowest} to {highest}, not {shown}{verdict}")
    return number


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not a {type(value).__name__}")
    return value


def identifying(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return an operator's fields without its `definition`, which a later release may spell otherwise."""
    return {name: value for name, value in fields.items() if name != "definition"}


def dtype_of(value: object) -> str:
    """Return the name of a torch dtype. A name stays as it is."""
    return str(value).removeprefix("torch.")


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


class SymbolSource(NamedTuple):
    """An entry of an operand's "shape" or "strides", which is factor · symbol + constant."""

    operand: str
    field: str
    axis: int
    factor: int = 1
    constant: int = 0


class Operator(ABC):
    """A problem to tune. Subclasses are frozen dataclasses."""

    family: ClassVar[str]
    shares_layout: ClassVar[bool] = True  # whether all its sizes read one packing of the constants

    @property
    @abstractmethod
    def size(self) -> int | Dynamic:
        """The one extent that may be left to run time."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The operands in call order."""

    @property
    @abstractmethod
    def output(self) -> TensorSpec: ...

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return (self.output,)

    @abstractmethod
    def flops(self, size: int) -> int: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the family and the fields as JSON data.

        Records are keyed on this, so fields at their default are left out: a later release can then add a field without
        orphaning any record.
        """

    def for_workers(self) -> dict[str, Any]:
        """Return `to_dict`, together with what a worker needs that records do not keep."""
        return self.to_dict()

    def nearest(self, known: Callable[[], Iterable[Mapping[str, Any]]], limit: float = 1) -> Self:
        """Return a recorded operator whose kernels serve this one too, or else this one. `known` lists their fields."""
        return self

    @classmethod
    @abstractmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Make the operator from what `to_dict` returned, without the family."""

    @property
    def dynamic(self) -> bool:
        return isinstance(self.size, Dynamic)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes that are tuned, ascending."""
        return self.size.sizes if isinstance(self.size, Dynamic) else (self.size,)

    @property
    def constants(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.inputs if spec.constant)

    @property
    def variables(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.inputs if not spec.constant)

    @property
    def symbols(self) -> Mapping[str, SymbolSource | None]:
        """The source of each run-time size and stride. None stands for the size that the kernel is called with."""
        return {"size": None}

    @property
    def can_fail(self) -> bool:
        """True if the kernel takes a last int32 tensor, which it sets to the kind of failure or to 0."""
        return False

    @property
    def arithmetic(self) -> str:
        """The arithmetic whose peak rate limits the operator: "float32" or "int8"."""
        return "float32"

    @property
    def memory_bound_intensity(self) -> float:
        """The operations for each byte of the constants up to which fetching the constants decides the time."""
        return 16

    @property
    def key(self) -> str:
        return json.dumps(identifying(self.to_dict()), sort_keys=True, separators=(",", ":"))

    def bytes(self, size: int) -> int:
        """Return the least memory traffic of one call, which moves every operand once."""
        return sum(spec.bytes_at(size) for spec in (*self.inputs, *self.outputs))

    def __str__(self) -> str:
        fields = self.to_dict()
        del fields["family"]
        return f"{self.family}({', '.join(f'{name}={value}' for name, value in fields.items())})"
