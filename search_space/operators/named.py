"""Batched products, convolution and attention. Each is a program, named by its arguments."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilewright.errors import InputError
from tilewright.search_space.ir import layers, tensors
from tilewright.search_space.ir.expressions import Expr
from tilewright.search_space.ir.program import Operand, Program, Symbols
from tilewright.search_space.operators.base import FLOATS, Dynamic, dtype_of, flag, one_of, whole_number
from tilewright.search_space.operators.linear import canonical_epilogue, float32_factor
from tilewright.search_space.operators.programs import ProgramOperator

LAYOUTS = {"nchw": (0, 1, 2, 3), "nhwc": (0, 2, 3, 1)}
MASKS = ("bool", "float", "padding")


class _Named(ProgramOperator):
    """Subclasses list their fields by kind, to be checked and put into one spelling."""

    extents: ClassVar[tuple[str, ...]] = ()  # whole numbers or Dynamic
    counts: ClassVar[tuple[str, ...]] = ()
    flags: ClassVar[tuple[str, ...]] = ()
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    dtype: str

    def __post_init__(self) -> None:
        for name in (*self.extents, *self.counts):
            if not (isinstance(value := getattr(self, name), Dynamic) and name in self.extents):
                self._set(name, whole_number(name, value, lowest=1))
        for name in self.flags:
            flag(name, getattr(self, name))
        self._set("dtype", one_of("dtype", dtype_of(self.dtype), self.dtypes))
        self._check()
        assert self.program

    def _check(self) -> None:
        """The rest of the checks."""

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = {"family": self.family}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value != field.default or field.name == "dtype":
                pair = "x".join(map(str, value)) if isinstance(value, tuple) else value
                data[field.name] = list(value.sizes) if isinstance(value, Dynamic) else pair
        return data

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{name: Dynamic(*value) if isinstance(value, list) else value for name, value in fields.items()})


def _finished(inputs: list[Operand], out: Operand, result: Expr, epilogue: str | None, symbols: Symbols) -> Program:
    steps = epilogue.split("+") if epilogue else []
    residual = dataclasses.replace(out, name="residual") if "residual" in steps else None
    result = layers.with_epilogue(result, steps, residual.tensor if residual else None, out.dtype)
    return Program((*inputs, *filter(None, [residual])), (out,), (result,), tuple(symbols.values))


@dataclass(frozen=True)
class BatchMatmul(_Named):
    """Made by `tilewright.ops.batch_matmul`."""

    family: ClassVar[str] = "batch_matmul"
    extents = ("batch", "m", "n", "k")
    flags = ("transpose_a", "transpose_b")
    dtypes = (*FLOATS, "int8")

    batch: int | Dynamic
    m: int | Dynamic
    n: int | Dynamic
    k: int | Dynamic
    dtype: str = "float32"
    transpose_a: bool = False
    transpose_b: bool = False
    epilogue: str | None = None

    def _check(self) -> None:
        self._set("epilogue", canonical_epilogue(self.epilogue))
        if self.dtype == "int8" and set((self.epilogue or "relu").split("+")) - {"relu", "residual"}:
            raise InputError(f"an int32 result allows the epilogues relu and residual, not {self.epilogue}")

    @functools.cached_property
    def program(self) -> Program:
        symbols = Symbols()
        batch, m, n, k = (symbols.extent(getattr(self, name)) for name in self.extents)
        a = Operand.dense("a", (batch, k, m) if self.transpose_a else (batch, m, k), self.dtype)
        b = Operand.dense("b", (batch, n, k) if self.transpose_b else (batch, k, n), self.dtype)
        turned = ((a, self.transpose_a), (b, self.transpose_b))
        sides = [tensors.permuted(side.tensor, (0, 2, 1) if turn else (0, 1, 2)) for side, turn in turned]
        out = Operand.dense("out", (batch, m, n), "int32" if self.dtype == "int8" else self.dtype)
        product = layers.matmul(*(tensors.converted(side, out.dtype) for side in sides))
        return _finished([a, b], out, product, self.epilogue, symbols)


@dataclass(frozen=True)
class Conv2d(_Named):
    """Made by `tilewright.ops.conv2d`."""

    family: ClassVar[str] = "conv2d"
    extents = ("batch",)
    counts = ("channels", "height", "width", "filters", "groups")
    flags = ("bias",)

    batch: int | Dynamic
    channels: int
    height: int
    width: int
    filters: int
    kernel: Any
    stride: Any = (1, 1)
    padding: Any = (0, 0)
    dilation: Any = (1, 1)
    groups: int = 1
    layout: str = "nchw"
    dtype: str = "float32"
    bias: bool = False
    epilogue: str | None = None

    def _check(self) -> None:
        for name in ("kernel", "stride", "padding", "dilation"):
            self._set(name, _pair(name, getattr(self, name), lowest=int(name != "padding")))
        self._set("layout", one_of("layout", "nhwc" if self.layout == "channels_last" else self.layout, LAYOUTS))
        self._set("epilogue", canonical_epilogue(self.epilogue))
        if self.channels % self.groups or self.filters % self.groups:
            raise InputError(f"groups={self.groups} must divide channels={self.channels} and filters={self.filters}")
        if (
            min(map(layers.windows, (self.height, self.width), self.kernel, self.stride, self.padding, self.dilation))
            < 1
        ):
            raise InputError(f"the kernel {self.kernel} does not fit the padded image of {self.height}×{self.width}")

    @functools.cached_property
    def program(self) -> Program:
        symbols, order = Symbols(), LAYOUTS[self.layout]
        x = Operand.dense("x", (symbols.extent(self.batch), self.channels, self.height, self.width), self.dtype, order)
        shape = (self.filters, self.channels // self.groups, *self.kernel)
        weight = Operand.dense("weight", shape, self.dtype, (2, 3, 1, 0), constant=True)
        bias = [Operand.dense("bias", (self.filters,), self.dtype, constant=True)] * self.bias
        result = layers.conv2d(
            x.tensor,
            weight.tensor,
            bias[0].tensor if bias else None,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.layout == "nhwc",
        )
        return _finished(
            [x, weight, *bias], Operand.dense("out", result.shape, self.dtype, order), result, self.epilogue, symbols
        )


@dataclass(frozen=True)
class Attention(_Named):
    """Made by `tilewright.ops.attention`."""

    family: ClassVar[str] = "attention"
    extents = ("batch", "queries", "keys")
    counts = ("heads", "kv_heads", "depth")
    flags = ("causal",)

    batch: int | Dynamic
    heads: int
    kv_heads: int
    queries: int | Dynamic
    keys: int | Dynamic
    depth: int
    dtype: str = "float32"
    causal: bool = False
    mask: str | None = None
    scale: float | None = None

    def _check(self) -> None:
        if self.mask is not None:
            one_of("mask", self.mask, MASKS)
        if self.scale is not None:
            self._set("scale", float32_factor("scale", self.scale))
        if self.heads % self.kv_heads:
            raise InputError(f"kv_heads={self.kv_heads} must divide heads={self.heads}")

    @functools.cached_property
    def program(self) -> Program:
        symbols = Symbols()
        batch, queries, keys = (symbols.extent(getattr(self, name)) for name in self.extents)
        shapes = {
            "q": (batch, self.heads, queries, self.depth),
            **dict.fromkeys("kv", (batch, self.kv_heads, keys, self.depth)),
        }
        inputs = [_at_any_strides(Operand.dense(name, shape, self.dtype)) for name, shape in shapes.items()]
        if self.mask:
            shape = (batch, 1, 1 if self.mask == "padding" else queries, keys)
            inputs.append(_at_any_strides(Operand.dense("mask", shape, self.dtype if self.mask == "float" else "bool")))
        q, k, v, *mask = (operand.tensor for operand in inputs)
        result = layers.attention(q, k, v, mask[0] if mask else None, self.causal, self.scale)
        # As in torch, the heads of one query lie side by side, ready for the next projection.
        return _finished(inputs, Operand.dense("out", shapes["q"], self.dtype, (0, 2, 1, 3)), result, None, symbols)


def _at_any_strides(operand: Operand) -> Operand:
    """Views of a projection and slices of a cache are then read in place."""
    strides = (0 if extent == 1 else operand.stride_symbol(axis) for axis, extent in enumerate(operand.shape[:-1]))
    return dataclasses.replace(operand, strides=(*strides, operand.strides[-1]))


def _pair(name: str, value: Any, lowest: int) -> tuple[int, ...]:
    if isinstance(value, str) and all(part.isdecimal() and len(part) < 10 for part in value.split("x")):
        value = list(map(int, value.split("x")))
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 2):
        raise InputError(f"{name} must be one number or two, not {value!r}")
    return tuple(whole_number(name, each, lowest) for each in (values[0], values[-1]))
