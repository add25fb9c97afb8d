"""The dense linear layer."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of, flag, one_of, whole_number
from tilewright.search_space.contraction import Contraction, Packed
from tilewright.search_space.ir.expressions import Size
from tilewright.search_space.ir.library import Library, Tensor
from tilewright.search_space.operators.epilogue import canonical_epilogue
from tilewright.search_space.operators.planned import SIZE, LinearOperator
from tilewright.search_space.specs import FLOATS, Dynamic, TensorSpec

WEIGHT_LAYOUTS = ("nk", "kn")


@dataclass(frozen=True)
class Linear(LinearOperator):
    """The operator y = epilogue(alpha · x·Wᵀ + beta · bias). `tilewright.ops.linear` makes it."""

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
        """Check each field, and replace it by its canonical form."""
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
    def plain(self) -> bool:
        """True if this is a layer as `torch.nn.Linear` has it, perhaps with an epilogue."""
        return self.alpha == self.beta == 1 and self.weight_layout == "nk" and not self.transpose_output

    def define(
        self,
        lib: Library[Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        sums = lib.matmul(x, lib.transposed(weight) if self.weight_layout == "nk" else weight)
        if self.transpose_output:
            return self.finish(lib, lib.transposed(sums), self.dtype, bias, residual, bias_axis=0)
        return self.finish(lib, sums, self.dtype, bias, residual)

    def operands(self, m: Size, n: Size, k: Size) -> dict[str, tuple[tuple[Size, ...], str]]:
        shapes: dict[str, tuple[Size, ...]] = {
            "x": (m, k),
            "weight": (n, k) if self.weight_layout == "nk" else (k, n),
            "bias": (n,),
        }
        shapes["residual"] = (n, m) if self.transpose_output else (m, n)
        absent = {"bias": not self.bias, "residual": "residual" not in self.steps}
        return {name: (shape, self.dtype) for name, shape in shapes.items() if not absent.get(name)}

    def contraction(self) -> Contraction:
        return dataclasses.replace(super().contraction(), source=Packed("weight"))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        specs = []
        for name, (shape, dtype) in self.operands(SIZE, self.n, self.k).items():
            extents = tuple(extent if isinstance(extent, int) else None for extent in shape)
            specs.append(TensorSpec(name, extents, dtype, name in ("weight", "bias")))
        return tuple(specs)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec("out", (self.n, None) if self.transpose_output else (None, self.n), self.dtype)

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
    """Check a factor and return it as a float.

    Nearer to float32's limits, the factor or its product with a sum would not be representable.
    """
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not (value == 0 or 1e-30 <= abs(value) <= 1e30):
        raise InputError(f"{name} must be a finite number, 0 or from 1e-30 to 1e30 in size, not {value!r}")
    return float(value)
