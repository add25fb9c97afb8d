"""Batched products, convolution and attention. Each is a program, named by its arguments."""

from __future__ import annotations

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of, flag, one_of, whole_number
from tilewright.search_space.ir.expressions import Size, fixed
from tilewright.search_space.ir.library import IR, Library, Tensor
from tilewright.search_space.ir.program import Operand, Program, Symbols
from tilewright.search_space.operators.epilogue import WithEpilogue, canonical_epilogue
from tilewright.search_space.operators.linear import float32_factor
from tilewright.search_space.operators.programs import ProgramOperator
from tilewright.search_space.specs import FLOATS, Dynamic

LAYOUTS = {"nchw": (0, 1, 2, 3), "nhwc": (0, 2, 3, 1)}
MASKS = ("bool", "float", "padding")


class NamedOperator(ProgramOperator):
    """A program that is identified by its constructor's arguments.

    Subclasses list their fields by kind, so that they are checked and put into one spelling here.
    """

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

    @abstractmethod
    def define(self, lib: Library[Tensor], *inputs: Any, **named: Any) -> Tensor:
        """Return the result, composed from the library's functions. Subclasses name their inputs."""

    @abstractmethod
    def _operands(self, symbols: Symbols) -> tuple[list[Operand], Operand]:
        """Return the inputs and the output."""

    @functools.cached_property
    def program(self) -> Program:
        symbols = Symbols()
        inputs, out = self._operands(symbols)
        result = self.define(IR, **{operand.name: operand.tensor for operand in inputs})
        return Program(tuple(inputs), (out,), (result,), tuple(symbols.values))

    def _check(self) -> None:
        """Check and canonicalise the fields that are not listed by kind."""

    def _set(self, name: str, value: object) -> None:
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
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        return cls(**{name: Dynamic(*value) if isinstance(value, list) else value for name, value in fields.items()})


def _summed_in(dtype: str) -> str:
    """Return the dtype of a product's result."""
    return "int32" if dtype == "int8" else dtype


def _residual(op: WithEpilogue, out: Operand) -> list[Operand]:
    return [dataclasses.replace(out, name="residual")] if "residual" in op.steps else []


@dataclass(frozen=True)
class BatchMatmul(WithEpilogue, NamedOperator):
    """The operator epilogue(a @ b) for a batch of matrices. `tilewright.ops.batch_matmul` makes it."""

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
        self._set("epilogue", canonical_epilogue(self.epilogue, integers=self.dtype == "int8"))

    def define(self, lib: Library[Tensor], a: Tensor, b: Tensor, residual: Tensor | None = None) -> Tensor:
        sums = lib.matmul(lib.transposed(a) if self.transpose_a else a, lib.transposed(b) if self.transpose_b else b)
        return self.finish(lib, sums, _summed_in(self.dtype), None, residual)

    def _operands(self, symbols: Symbols) -> tuple[list[Operand], Operand]:
        """Return the inputs and the output. A transposed side has its last two axes swapped."""
        batch, m, n, k = (symbols.extent(getattr(self, name)) for name in self.extents)
        a = Operand.dense("a", (batch, k, m) if self.transpose_a else (batch, m, k), self.dtype)
        b = Operand.dense("b", (batch, n, k) if self.transpose_b else (batch, k, n), self.dtype)
        out = Operand.dense("out", (batch, m, n), _summed_in(self.dtype))
        return [a, b, *_residual(self, out)], out


@dataclass(frozen=True)
class Conv2d(WithEpilogue, NamedOperator):
    """A two-dimensional convolution. `tilewright.ops.conv2d` makes it."""

    family: ClassVar[str] = "conv2d"
    extents = ("batch", "height", "width")
    counts = ("channels", "filters", "groups")
    flags = ("bias",)
    dtypes: ClassVar[tuple[str, ...]] = (*FLOATS, "int8")

    batch: int | Dynamic
    channels: int
    height: int | Dynamic
    width: int | Dynamic
    filters: int
    # Each of these four is given as one number, two, or a text like "3x3". `_check` turns it into a pair.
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
        """Make the window, the layout and the epilogue canonical, and check the groups and the image's size."""
        for name in ("kernel", "stride", "padding", "dilation"):
            self._set(name, _pair(name, getattr(self, name), lowest=int(name != "padding")))
        self._set("layout", one_of("layout", "nhwc" if self.layout == "channels_last" else self.layout, LAYOUTS))
        self._set("epilogue", canonical_epilogue(self.epilogue, integers=self.dtype == "int8"))
        if self.channels % self.groups or self.filters % self.groups:
            raise InputError(f"groups={self.groups} must divide channels={self.channels} and filters={self.filters}")
        least = (n.sizes[0] if isinstance(n, Dynamic) else n for n in (self.height, self.width))
        if min(map(fixed, self._result_size(*least))) < 1:
            raise InputError(f"the kernel {self.kernel} does not fit the padded image of {self.height}×{self.width}")

    def define(
        self,
        lib: Library[Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        sums = lib.conv2d(x, weight, self.groups, self.stride, self.padding, self.dilation)
        return self.finish(lib, sums, _summed_in(self.dtype), bias, residual, bias_axis=1)

    def _operands(self, symbols: Symbols) -> tuple[list[Operand], Operand]:
        """Return the inputs and the output. Shapes are in torch's order, and `layout` decides only the strides."""
        batch, *image = (symbols.extent(getattr(self, name)) for name in self.extents)
        order, sums = LAYOUTS[self.layout], _summed_in(self.dtype)
        x = Operand.dense("x", (batch, self.channels, *image), self.dtype, order)
        shape = (self.filters, self.channels // self.groups, *self.kernel)
        weight = Operand.dense("weight", shape, self.dtype, (2, 3, 1, 0), constant=True)
        bias = [Operand.dense("bias", (self.filters,), sums, constant=True)] if self.bias else []
        out = Operand.dense("out", (batch, self.filters, *self._result_size(*image)), sums, order)
        return [x, weight, *bias, *_residual(self, out)], out

    def _result_size(self, *image: Size) -> list[Size]:
        axes = zip(image, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return [
            (n + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for n, kernel, stride, padding, dilation in axes
        ]


@dataclass(frozen=True)
class Attention(NamedOperator):
    """Scaled dot-product attention. `tilewright.ops.attention` makes it."""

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

    def define(self, lib: Library[Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return lib.cast(lib.scaled_dot_product(q, k, v, mask, self.causal, self.scale), self.dtype)

    def _operands(self, symbols: Symbols) -> tuple[list[Operand], Operand]:
        """Return the inputs, which may have any strides, and the output."""
        batch, queries, keys = (symbols.extent(getattr(self, name)) for name in self.extents)
        shapes = {
            "q": (batch, self.heads, queries, self.depth),
            **dict.fromkeys("kv", (batch, self.kv_heads, keys, self.depth)),
        }
        inputs = [_at_any_strides(Operand.dense(name, shape, self.dtype)) for name, shape in shapes.items()]
        if self.mask:
            shape = (batch, 1, 1 if self.mask == "padding" else queries, keys)
            inputs.append(_at_any_strides(Operand.dense("mask", shape, self.dtype if self.mask == "float" else "bool")))
        # As in torch, the heads of one query lie side by side, ready for the next projection.
        return inputs, Operand.dense("out", shapes["q"], self.dtype, (0, 2, 1, 3))


def _at_any_strides(operand: Operand) -> Operand:
    """Make all strides but the last free, so that views of a projection and slices of a cache are read in place."""
    strides = (0 if extent == 1 else operand.stride_symbol(axis) for axis, extent in enumerate(operand.shape[:-1]))
    return dataclasses.replace(operand, strides=(*strides, operand.strides[-1]))


def _pair(name: str, value: object, lowest: int) -> tuple[int, ...]:
    """Return a value for the height and one for the width, from one number, two, or a text such as "3x5"."""
    if isinstance(value, str) and all(part.isdecimal() and len(part) < 10 for part in value.split("x")):
        value = list(map(int, value.split("x")))
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 2):
        raise InputError(f"{name} must be one number or two, not {value!r}")
    return tuple(whole_number(name, number, lowest) for number in (values[0], values[-1]))
