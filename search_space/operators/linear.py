"""The dense linear layer."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilewright.errors import InputError
from tilewright.search_space.operators.base import (
    FLOATS,
    Dynamic,
    Operator,
    TensorSpec,
    dtype_of,
    flag,
    one_of,
    whole_number,
)

EPILOGUES = ("relu", "gelu", "gelu_tanh", "silu", "residual")
WEIGHT_LAYOUTS = ("nk", "kn")


class WithEpilogue:
    epilogue: str | None

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(self.epilogue.split("+")) if self.epilogue else ()


@dataclass(frozen=True)
class Linear(WithEpilogue, Operator):
    """y = epilogue(alpha · x·Wᵀ + beta · bias). Made by `tilewright.ops.linear`."""

    family: ClassVar[str] = "linear"

    m: int | Dynamic
    n: int
    k: int
    dtype: str = "float32"
    bias: bool = False
    epilogue: str | None = None  # steps joined by "+", applied left to right
    alpha: float = 1.0
    beta: float = 1.0
    weight_layout: str = "nk"
    transpose_output: bool = False

    def __post_init__(self) -> None:
        # Equal problems must have equal keys, however they were spelled.
        canonical = {
            "m": self.m if isinstance(self.m, Dynamic) else whole_number("m", self.m),
            "n": whole_number("n", self.n),
            "k": whole_number("k", self.k),
            "dtype": one_of("dtype", dtype_of(self.dtype), FLOATS),
            "bias": flag("bias", self.bias),
            "epilogue": canonical_epilogue(self.epilogue),
            "alpha": float32_factor("alpha", self.alpha),
            "beta": float32_factor("beta", self.beta),
            "weight_layout": one_of("weight_layout", self.weight_layout, WEIGHT_LAYOUTS),
            "transpose_output": flag("transpose_output", self.transpose_output),
        }
        for name, value in canonical.items():
            object.__setattr__(self, name, value)
        if self.beta != 1 and not self.bias:
            raise InputError("beta scales the bias, so it needs bias=True")

    @property
    def size(self) -> int | Dynamic:
        return self.m

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        weight = (self.n, self.k) if self.weight_layout == "nk" else (self.k, self.n)
        specs = [TensorSpec("x", (None, self.k), self.dtype), TensorSpec("weight", weight, self.dtype, True)]
        if self.bias:
            specs.append(TensorSpec("bias", (self.n,), self.dtype, True))
        if "residual" in self.steps:
            specs.append(dataclasses.replace(self.output, name="residual"))
        return tuple(specs)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec("out", (self.n, None) if self.transpose_output else (None, self.n), self.dtype)

    def flops(self, size: int) -> int:
        return 2 * size * self.n * self.k

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = {"family": self.family}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value != field.default or field.name == "dtype":
                data[field.name] = list(value.sizes) if isinstance(value, Dynamic) else value
        return data

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        m = fields.get("m")
        return cls(**{**fields, "m": Dynamic(*m) if isinstance(m, list) else m})


def float32_factor(name: str, value: Any) -> float:
    """Nearer to float32's limits, the factor or its product with a sum would not be representable."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not (value == 0 or 1e-30 <= abs(value) <= 1e30):
        raise InputError(f"{name} must be a finite number, 0 or from 1e-30 to 1e30 in size, not {value!r}")
    return float(value)


def canonical_epilogue(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise InputError(f"epilogue must be a name such as 'relu' or 'residual+relu', not {value!r}")
    steps = [one_of("an epilogue step", step.strip(), EPILOGUES) for step in value.split("+")]
    if len(set(steps)) < len(steps):
        raise InputError(f"the epilogue {value!r} names a step twice")
    return "+".join(steps)
