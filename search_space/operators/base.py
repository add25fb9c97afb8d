"""The base class of operators, which describes one to the search, the measurement and the runtime."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from tilewright.search_space.specs import Dynamic, TensorSpec


def identifying(fields: Mapping[str, object]) -> dict[str, Any]:
    """Return an operator's fields without its `definition`, which a later release may spell otherwise."""
    return {name: value for name, value in fields.items() if name != "definition"}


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

    def nearest(self, known: Callable[[], Iterable[Mapping[str, object]]], limit: float = 1) -> Self:
        """Return a recorded operator whose kernels serve this one too, or else this one. `known` lists their fields."""
        return self

    @classmethod
    @abstractmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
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
