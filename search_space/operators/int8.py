"""The layers of a calibrated model: unsigned 8-bit activations times signed 8-bit weights."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.errors import InputError
from tilewright.search_space.ir.library import Library
from tilewright.search_space.ir.program import Operand, Symbols
from tilewright.search_space.operators.base import FLOATS, Dynamic, one_of
from tilewright.search_space.operators.epilogue import WithEpilogue, canonical_epilogue
from tilewright.search_space.operators.named import Conv2d, NamedOperator

CODES = "uint8"
# No sum of this many products leaves an int32.
MOST_TERMS = (2**31 - 1) // (255 * 128)
_ENDS = {"relu": ("lowest",), "relu6": ("lowest", "highest")}


class Int8Operator(WithEpilogue, NamedOperator):
    """Each channel of the result is epilogue(sums · scale + shift). The shift includes what the input's zero points add
    to the sums. A residual of uint8 is codes, and stands for codes · residual_scale + residual_shift.

    If `dtype` is uint8, the result is the codes that the next layer reads: the whole part of value · multiplier +
    offset, saturated. Where it `folds`, those two and the residual's shift are part of the other vectors, and a ReLU or
    ReLU6 is the vectors `lowest` and `highest`.
    """

    dtypes = (*FLOATS, CODES)
    residual_dtype: str | None

    @property
    def arithmetic(self) -> str:
        return "int8"

    def _check_ends(self, terms: int) -> None:
        self._set("epilogue", canonical_epilogue(self.epilogue))
        if "residual" in self.steps:
            one_of("residual_dtype", self.residual_dtype, self.dtypes)
        elif self.residual_dtype:
            raise InputError("residual_dtype needs the epilogue residual")
        if terms > MOST_TERMS:
            raise InputError(f"a sum of {terms} products could overflow an int32; the most is {MOST_TERMS}")

    @property
    def folds(self) -> bool:
        return self.dtype == CODES and self.steps["residual" in self.steps[:1] :] in ((), *((n,) for n in _ENDS))

    def _finished(self, lib: Library, sums: Any, residual: Any = None, **vectors: Any) -> Any:
        value = lib.affine(sums, vectors["scale"], vectors["shift"], 1)
        if "residual_scale" in vectors:
            residual = lib.affine(residual, vectors["residual_scale"], vectors.get("residual_shift"), 1)
        steps = [step for step in self.steps if step not in _ENDS or not self.folds]
        steps = ["gelu_coarse" if (step, self.dtype) == ("gelu", CODES) else step for step in steps]
        value = lib.finished(value, steps, residual, "float32")
        if "multiplier" in vectors:
            value = lib.affine(value, vectors["multiplier"], vectors["offset"], 1)
        if self.dtype == CODES:

            def end(name: str, default: int) -> Any:
                if name in vectors:
                    return lib.along(value, vectors[name], 1)
                return lib.compute(value.shape, lambda *_: lib.convert(default, "float32"))

            value = lib.call("saturate", value, end("lowest", 0), end("highest", 255))
        return lib.cast(value, self.dtype)

    def _after_sums(self, out: Operand) -> list[Operand]:
        if self.folds:
            names = ["residual_scale"] * bool(self.residual_dtype) + [
                end for step in self.steps for end in _ENDS.get(step, ())
            ]
        else:
            names = ["residual_scale", "residual_shift"] * (self.residual_dtype == CODES)
            names += ["multiplier", "offset"] * (self.dtype == CODES)
        vectors = [Operand.dense(name, out.shape[1:2], "float32", constant=True) for name in ("scale", "shift", *names)]
        if self.residual_dtype:
            return [*vectors, dataclasses.replace(out, name="residual", dtype=self.residual_dtype)]
        return vectors


@dataclass(frozen=True)
class Int8Linear(Int8Operator):
    family: ClassVar[str] = "int8_linear"
    extents = ("m",)
    counts = ("n", "k")

    m: int | Dynamic
    n: int
    k: int
    dtype: str = "float32"
    epilogue: str | None = None
    residual_dtype: str | None = None

    def _check(self) -> None:
        self._check_ends(self.k)

    def define(self, lib: Library, x: Any, weight: Any, **others: Any) -> Any:
        return self._finished(lib, lib.matmul(x, lib.transposed(weight)), **others)

    def _operands(self, symbols: Symbols) -> tuple[list[Operand], Operand]:
        m = symbols.extent(self.m)
        x, out = Operand.dense("x", (m, self.k), CODES), Operand.dense("out", (m, self.n), self.dtype)
        return [x, Operand.dense("weight", (self.n, self.k), "int8", constant=True), *self._after_sums(out)], out


@dataclass(frozen=True)
class Int8Conv2d(Int8Operator, Conv2d):
    """An image is padded with each channel's `zero` point."""

    family: ClassVar[str] = "int8_conv2d"

    residual_dtype: str | None = None

    def _check(self) -> None:
        super()._check()
        if self.bias:
            raise InputError("its bias is part of its shift")
        self._check_ends(self.channels // self.groups * self.kernel[0] * self.kernel[1])

    def define(self, lib: Library, x: Any, weight: Any, zero: Any = None, **others: Any) -> Any:  # type: ignore[override]
        if any(self.padding):
            x = lib.call("framed", lib.widened(x), lib.widened(zero), *self.padding)
        return self._finished(lib, lib.conv2d(x, weight, self.groups, self.stride, (0, 0), self.dilation), **others)

    def _operands(self, symbols: Symbols) -> tuple[list[Operand], Operand]:
        (x, weight, *_), out = super()._operands(symbols)
        zero = [Operand.dense("zero", (self.channels,), CODES, constant=True)] * any(self.padding)
        factors = dataclasses.replace(x, dtype=CODES), dataclasses.replace(weight, dtype="int8")
        return [*factors, *zero, *self._after_sums(out)], out
