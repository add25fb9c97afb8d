"""The look-up of rows in a low-bit weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilewright.errors import InputError
from tilewright.search_space.arguments import one_of, whole_number
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.quantized_linear import WeightSpec, format_fields, with_format
from tilewright.search_space.specs import FLOATS, Dynamic, TensorSpec
from tilewright.search_space.weight_formats import WeightFormat


@dataclass(frozen=True)
class QuantizedEmbedding(Operator):
    """A look-up of m of a weight's n rows, as floats.

    The weight is packed as a linear layer's, so a tied head shares it.
    """

    family: ClassVar[str] = "quantized_embedding"

    m: int | Dynamic
    n: int
    k: int
    weight: WeightFormat
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for name in ("n", "k") if isinstance(self.m, Dynamic) else ("n", "k", "m"):
            whole_number(name, getattr(self, name), lowest=1)
        one_of("dtype", self.dtype, FLOATS)
        object.__setattr__(self, "weight", self.weight.for_inputs(self.k))
        if self.weight.act_order:
            raise InputError("an embedding's weight cannot have act_order")

    @property
    def size(self) -> int | Dynamic:
        return self.m

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        weight = WeightSpec("weight", (self.n, self.k), "uint8", True, format=self.weight)
        return TensorSpec("ids", (None,), "int64"), weight

    @property
    def output(self) -> TensorSpec:
        return TensorSpec("out", (None, self.k), self.out_dtype)

    @property
    def out_dtype(self) -> str:
        return self.dtype

    @property
    def can_fail(self) -> bool:
        return True

    @property
    def memory_bound_intensity(self) -> float:
        return 0  # it reads too little of its weight for copies of that to matter

    def flops(self, size: int) -> int:
        return size * self.k

    def bytes(self, size: int) -> int:
        return self.output.bytes_at(size) + self.constants[0].bytes_at(size) * min(size, self.n) // self.n

    def to_dict(self) -> dict[str, Any]:
        m = list(self.m.sizes) if isinstance(self.m, Dynamic) else self.m
        fields = {"m": m, "n": self.n, "k": self.k, "weight": self.weight.dtype, "dtype": self.dtype}
        return {"family": self.family, **fields, **format_fields(self.weight)}

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        return cls(**with_format(fields))
