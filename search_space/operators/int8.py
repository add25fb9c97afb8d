"""The layers of a calibrated model: rounded activations times signed 8-bit weights."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from tilewright.errors import InputError
from tilewright.search_space.arguments import one_of
from tilewright.search_space.ir.codes import stored_as
from tilewright.search_space.ir.expressions import CODES
from tilewright.search_space.ir.library import Library, Tensor
from tilewright.search_space.ir.program import Operand, Symbols
from tilewright.search_space.operators.epilogue import WithEpilogue, canonical_epilogue
from tilewright.search_space.operators.named import Conv2d, NamedOperator
from tilewright.search_space.specs import FLOATS, Dynamic

# The dtypes of rounded activations. Codes are never clipped, and plain bytes saturate.
ROUNDED = (CODES, "uint8")
# No sum of this many products leaves an int32.
MOST_TERMS = (2**31 - 1) // (255 * 128)
# The activations that only clamp, each with the names of the vectors that hold its limits.
_ENDS = {"relu": ("lowest",), "relu6": ("lowest", "highest")}
_LIMITS: dict[str, int] = {"lowest": 0, "highest": 255}  # of a saturating byte


class Int8Operator(WithEpilogue, NamedOperator):
    """The base class of int8 layers. Each channel of the result is epilogue(sums · scale + shift).

    The shift includes what the input's zero points add to the sums.

    x has one of the `ROUNDED` dtypes, and so may the residual and the result. Such a residual stands for its value ·
    residual_scale + residual_shift. Such a result is what the next layer reads: value · multiplier + offset, rounded
    down. Where the operator `folds`, those two and the residual's shift are part of the other vectors, and a ReLU or
    ReLU6 is the vectors `lowest` and `highest`.
    """

    dtypes: ClassVar[tuple[str, ...]] = (*FLOATS, *ROUNDED)
    residual_dtype: str | None
    x_dtype: str

    @property
    def arithmetic(self) -> str:
        return "int8"

    def _check_ends(self, terms: int) -> None:
        self._set("epilogue", canonical_epilogue(self.epilogue))
        one_of("x_dtype", self.x_dtype, ROUNDED)
        if "residual" in self.steps:
            one_of("residual_dtype", self.residual_dtype, self.dtypes)
        elif self.residual_dtype:
            raise InputError("residual_dtype needs the epilogue residual")
        if terms > MOST_TERMS:
            raise InputError(f"a sum of {terms} products could overflow an int32; the most is {MOST_TERMS}")

    @property
    def folds(self) -> bool:
        """True if the result is rounded and the epilogue only adds and clamps, so rounding folds into the vectors."""
        activations = self.steps[1:] if self.steps[:1] == ("residual",) else self.steps
        return self.dtype in ROUNDED and activations in ((), *((name,) for name in _ENDS))

    def _factors(self, lib: Library[Tensor], *tensors: Tensor) -> list[Tensor]:
        """Return x, the weight or a zero point in the dtype that their products are summed in."""
        return [lib.cast(tensor, "float32" if self.x_dtype == CODES else "int32") for tensor in tensors]

    def _finished(
        self, lib: Library[Tensor], sums: Tensor, residual: Tensor | None = None, **vectors: Tensor
    ) -> Tensor:
        """Scale and shift the sums, apply the epilogue, and round or convert the result."""
        value = lib.affine(sums, vectors["scale"], vectors["shift"], 1)
        if "residual_scale" in vectors:
            assert residual is not None
            residual = lib.affine(residual, vectors["residual_scale"], vectors.get("residual_shift"), 1)
        steps = [step for step in self.steps if step not in _ENDS or not self.folds]
        steps = ["gelu_coarse" if step == "gelu" and self.dtype in ROUNDED else step for step in steps]
        value = lib.finished(value, steps, residual, "float32")
        if "multiplier" in vectors:
            value = lib.affine(value, vectors["multiplier"], vectors["offset"], 1)
        ends = {name: lib.along(value, vector, 1) for name, vector in vectors.items() if name in _LIMITS}
        if self.dtype == "uint8":
            for name, limit in _LIMITS.items():
                ends.setdefault(name, lib.compute(value.shape, lambda *_, n=limit: lib.convert(n, "float32")))
            return lib.cast(lib.call("saturate", value, ends["lowest"], ends["highest"]), "uint8")
        if "lowest" in ends:
            value = lib.call("at_least", value, ends["lowest"])
        if "highest" in ends:
            value = lib.call("at_most", value, ends["highest"])
        return lib.cast(value, self.dtype)

    def _after_sums(self, out: Operand) -> list[Operand]:
        """Return the operands that `_finished` takes: the per-channel vectors, and then any residual."""
        names = ["scale", "shift"]
        if self.folds:
            if self.residual_dtype:
                names.append("residual_scale")
            names += [end for step in self.steps for end in _ENDS.get(step, ())]
        else:
            if self.residual_dtype in ROUNDED:
                names += ["residual_scale", "residual_shift"]
            if self.dtype in ROUNDED:
                names += ["multiplier", "offset"]
        vectors = [Operand.dense(name, out.shape[1:2], "float32", constant=True) for name in names]
        if self.residual_dtype:
            return [*vectors, dataclasses.replace(out, name="residual", dtype=stored_as(self.residual_dtype))]
        return vectors


@dataclass(frozen=True)
class Int8Linear(Int8Operator):
    """A linear layer of a calibrated model."""

    family: ClassVar[str] = "int8_linear"
    extents = ("m",)
    counts = ("n", "k")

    m: int | Dynamic
    n: int
    k: int
    dtype: str = "float32"
    epilogue: str | None = None
    residual_dtype: str | None = None
    x_dtype: str = "uint8"

    def _check(self) -> None:
        self._check_ends(self.k)

    def define(self, lib: Library[Tensor], x: Tensor, weight: Tensor, **others: Tensor) -> Tensor:
        return self._finished(lib, lib.matmul(*self._factors(lib, x, lib.transposed(weight))), **others)

    def _operands(self, symbols: Symbols) -> tuple[list[Operand], Operand]:
        m = symbols.extent(self.m)
        x, out = (
            Operand.dense("x", (m, self.k), self.x_dtype),
            Operand.dense("out", (m, self.n), self.dtype),
        )
        return [x, Operand.dense("weight", (self.n, self.k), "int8", constant=True), *self._after_sums(out)], out


@dataclass(frozen=True)
class Int8Conv2d(Int8Operator, Conv2d):
    """A convolution of a calibrated model. The image is padded with each channel's `zero` point."""

    family: ClassVar[str] = "int8_conv2d"

    residual_dtype: str | None = None
    x_dtype: str = "uint8"

    def _check(self) -> None:
        super()._check()
        if self.bias:
            raise InputError("its bias is part of its shift")
        self._check_ends(self.channels // self.groups * self.kernel[0] * self.kernel[1])

    def define(  # type: ignore[override]
        self, lib: Library[Tensor], x: Tensor, weight: Tensor, zero: Tensor | None = None, **others: Tensor
    ) -> Tensor:
        x, weight = self._factors(lib, x, weight)
        if any(self.padding):
            assert zero is not None
            fill = lib.cast(zero, self.x_dtype)  # so that the padded image is stored as x is
            x = lib.call("framed", x, *self._factors(lib, fill), *self.padding)
        return self._finished(lib, lib.conv2d(x, weight, self.groups, self.stride, (0, 0), self.dilation), **others)

    def _operands(self, symbols: Symbols) -> tuple[list[Operand], Operand]:
        (x, weight, *_), out = super()._operands(symbols)
        zero = [Operand.dense("zero", (self.channels,), "uint8", constant=True)] if any(self.padding) else []
        factors = dataclasses.replace(x, dtype=stored_as(self.x_dtype)), dataclasses.replace(weight, dtype="int8")
        return [*factors, *zero, *self._after_sums(out)], out
