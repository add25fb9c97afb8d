"""The linear layer with a low-bit weight."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of, flag, one_of, whole_number
from tilewright.search_space.contraction import Contraction, Decoded
from tilewright.search_space.ir.expressions import Size
from tilewright.search_space.ir.library import Library, Tensor
from tilewright.search_space.ir.nests import read
from tilewright.search_space.operators.epilogue import canonical_epilogue
from tilewright.search_space.operators.planned import LinearOperator
from tilewright.search_space.specs import DTYPE_BYTES, FLOATS, Dynamic, TensorSpec
from tilewright.search_space.weight_formats import WeightFormat

INTEGER_INPUTS = ("int8", "int4")
INPUT_DTYPES = (*FLOATS, "float8_e4m3fn", "float8_e5m2", *INTEGER_INPUTS)
OUTPUT_DTYPES = (*FLOATS, "int32")
ACTIVATIONS = ("float32", "int8")
FORMAT_FIELDS = ("group_size", "scales", "zeros", "scale_dtype", "act_order", "subgroup_size")

# A block whose largest magnitude is under TINY_BLOCK has a subnormal step. The step is rounded up, so that 127 steps
# still cover the block, and both are multiplied by TINY_BOOST, so that the step has a finite reciprocal.
TINY_BLOCK, TINY_BOOST, LEAST_STEP = 2.0**-119, 2.0**64, 2.0**-149


@dataclass(frozen=True, kw_only=True)
class WeightSpec(TensorSpec):
    """An operand that is a `QuantizedWeight`."""

    format: WeightFormat

    def bytes_at(self, size: int) -> int:
        tensors = self.format.tensors(*self.shape_at(size))
        return sum(math.prod(shape) * DTYPE_BYTES[dtype] for shape, dtype in tensors.values())


@dataclass(frozen=True)
class QuantizedLinear(LinearOperator):
    """The operator y = epilogue(x·Wᵀ + bias) for a low-bit W. `tilewright.ops.quantized_linear` makes it."""

    family: ClassVar[str] = "quantized_linear"

    m: int | Dynamic
    n: int
    k: int
    weight: WeightFormat
    activations: str = ""  # this and `out_dtype` follow from `dtype` where they are left empty
    dtype: str = "float32"
    out_dtype: str = ""
    bias: bool = False
    epilogue: str | None = None

    def __post_init__(self) -> None:
        """Check each field, fill in the default activations and output dtype, and refuse what cannot run."""
        dtype = one_of("dtype", dtype_of(self.dtype), INPUT_DTYPES)
        on_a_grid = self.weight.codes.grid is not None
        activations = self.activations or ("int8" if dtype in INTEGER_INPUTS and on_a_grid else "float32")
        canonical = {
            "m": self.m if isinstance(self.m, Dynamic) else whole_number("m", self.m),
            "n": whole_number("n", self.n, lowest=1),
            "k": whole_number("k", self.k, lowest=1),
            "weight": self.weight.for_inputs(whole_number("k", self.k)),
            "dtype": dtype,
            "activations": one_of("activations", activations, ACTIVATIONS),
            "bias": flag("bias", self.bias),
            "epilogue": canonical_epilogue(self.epilogue),
        }
        for name, value in canonical.items():
            object.__setattr__(self, name, value)
        natural = dtype if dtype in FLOATS else "float32"
        if self._all_integers:
            natural = "int32"
        object.__setattr__(self, "out_dtype", one_of("out_dtype", dtype_of(self.out_dtype or natural), OUTPUT_DTYPES))

        if self.activations == "int8" and not on_a_grid:
            raise InputError(f'{self.weight.dtype} weights are not integers, so they need activations="float32"')
        if dtype == "int4" and self.k % 2:
            raise InputError(f"int4 inputs come two to a byte, so k must be even, not {self.k}")
        if self.exact:
            self._check_exact()

    @property
    def _all_integers(self) -> bool:
        weight = self.weight
        plain = weight.codes.integer and weight.scales == "none" and weight.zeros in ("none", "quantized")
        return plain and self.dtype in INTEGER_INPUTS and self.activations == "int8"

    def _check_exact(self) -> None:
        if not self._all_integers:
            raise InputError(
                'an int32 result needs int8 or int4 inputs, activations="int8", and an integer weight '
                'with scales="none" and no float zeros'
            )
        canonical_epilogue(self.epilogue, integers=True)
        largest_term = (128 if self.dtype == "int8" else 8) * int(max(map(abs, self.weight.codes.span)))
        if self.k * largest_term >= 2**31:
            raise InputError(f"k={self.k} could overflow an int32 result; the limit is {(2**31 - 1) // largest_term}")

    @property
    def exact(self) -> bool:
        """True if the result is the exact integer sums."""
        return self.out_dtype == "int32"

    @property
    def quantizes_x(self) -> bool:
        """True if the kernel rounds a float x to int8, block by block."""
        return self.activations == "int8" and self.dtype not in INTEGER_INPUTS

    @property
    def block(self) -> int:
        return self.weight.block(self.k)

    def define(
        self,
        lib: Library[Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Return the result for an x and a weight that are already decoded, as schedules/te/low_bit.py defines it."""
        return self.finish(lib, lib.matmul(x, lib.transposed(weight)), self.out_dtype, bias, residual)

    def operands(self, m: Size, n: Size, k: Size) -> dict[str, tuple[tuple[Size, ...], str]]:
        others = {"bias": (n,), "residual": (m, n)}
        added = {spec.name: (others[spec.name], spec.dtype) for spec in self.inputs if spec.name in others}
        decoded = "int8" if self.exact else "float32"
        return {"x": ((m, k), decoded), "weight": ((n, k), decoded), **added}

    def contraction(self) -> Contraction:
        dense, source = super().contraction(), Decoded("weight", weight=self.weight, activations=self.activations)
        return dataclasses.replace(dense, lhs=read("x", dense.lhs.offset, self.dtype), source=source)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        specs = [
            TensorSpec("x", (None, self.k // 2), "int8")
            if self.dtype == "int4"
            else TensorSpec("x", (None, self.k), self.dtype),
            WeightSpec("weight", (self.n, self.k), "uint8", True, format=self.weight),
        ]
        if self.bias:
            specs.append(TensorSpec("bias", (self.n,), self.out_dtype, True))
        if "residual" in self.steps:
            specs.append(dataclasses.replace(self.output, name="residual"))
        return tuple(specs)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec("out", (None, self.n), self.out_dtype)

    @property
    def arithmetic(self) -> str:
        return self.activations

    @property
    def memory_bound_intensity(self) -> float:
        return super().memory_bound_intensity * 32 / self.weight.codes.bits  # the same m as in float32

    def to_dict(self) -> dict[str, Any]:
        """Return the operator as JSON data, without unset options and without an `out_dtype` that equals `dtype`."""
        data: dict[str, Any] = {
            "family": self.family,
            "m": list(self.m.sizes) if isinstance(self.m, Dynamic) else self.m,
            "n": self.n,
            "k": self.k,
            "weight": self.weight.dtype,
            "activations": self.activations,
            "dtype": self.dtype,
        }
        optional = {
            **format_fields(self.weight),
            "out_dtype": self.out_dtype != self.dtype and self.out_dtype,
            "bias": self.bias,
            "epilogue": self.epilogue,
        }
        return data | {name: value for name, value in optional.items() if value}

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        return cls(**with_format(fields))


def format_fields(weight: WeightFormat) -> dict[str, object]:
    """Return the fields of a format that an operator's key holds, which are those not at their defaults."""
    fields = {
        "group_size": weight.group_size,
        "scales": weight.scales in ("tensor", "none") and weight.scales,
        "zeros": (weight.zeros != "none" or weight.codes.unsigned) and weight.zeros,
        "scale_dtype": weight.scale_dtype != "float32" and weight.scale_dtype,
        "act_order": weight.act_order,
        "subgroup_size": weight.subgroup_size,
    }
    return {name: value for name, value in fields.items() if value}


def with_format(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a recorded operator's fields into its constructor's arguments, with the format's gathered into `weight`."""
    rest, m = dict(fields), fields.get("m")
    options = {name: rest.pop(name) for name in FORMAT_FIELDS if name in rest}
    weight = WeightFormat(rest.get("weight", "uint4"), **options)
    return {**rest, "m": Dynamic(*m) if isinstance(m, list) else m, "weight": weight}
