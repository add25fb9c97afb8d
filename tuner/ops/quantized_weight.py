"""`QuantizedWeight` holds a low-bit weight in the portable layout, which is the same on every machine."""

from __future__ import annotations

import math
from typing import Self

import torch

from tilewright.errors import InputError
from tilewright.ops.weights import foreign, rounding
from tilewright.ops.weights.bits import unpack_bits
from tilewright.ops.weights.validation import expect
from tilewright.search_space.arguments import dtype_of, one_of, whole_number
from tilewright.search_space.weight_formats import WeightFormat

# Rows are dequantised this many weights at a time.
_ROW_BLOCK = 1 << 22


class QuantizedWeight:
    """A quantised (n, k) weight, held as low-bit codes with their scales and zero points.

    Make one with `from_float`, or read another program's tensors with `from_gptq`, `from_awq` or `from_bitblas`. The
    constructor validates the tensors that it is given, and shares them without copying.

    Attributes:
        format: The `WeightFormat` that says how the tensors are read.
        shape: The number of output features and the number of input features, (n, k).
        codes: The codes, as uint8 of shape (n, ceil(k · bits / 8)). Each row is a stream of bits, lowest first. A
            signed integer is stored plus 2^(bits − 1), and a ternary one plus 1.
        scales: The scales, of shape (n, groups), or (1, 1) if one serves the whole tensor. None if there are none.
        zeros: The zero points, of the scales' shape. They are uint8 if they are quantized, and None if there are none.
        order: The input that each column of codes belongs to, as int32 of shape (k,). None without act-order.
        factors: The subgroups' multipliers, of shape (n, subgroups), or None without subgroups. In a format without
            zeros, each is an int8 that multiplies the scale. With zeros, each is two unsigned halves: the lower
            multiplies the scale and the upper the zero. The pair is a uint8 for subgroups of 16, and else an int16.
    """

    def __init__(
        self,
        format: WeightFormat,
        shape: tuple[int, int],
        codes: torch.Tensor,
        scales: torch.Tensor | None = None,
        zeros: torch.Tensor | None = None,
        order: torch.Tensor | None = None,
        factors: torch.Tensor | None = None,
    ) -> None:
        """Check that exactly the format's tensors are given, with the right shapes, dtypes and values."""
        if not isinstance(format, WeightFormat):
            raise InputError(f"format must be a tilewright.WeightFormat, not a {type(format).__name__}")
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise InputError(f"shape must be (n, k), not {shape!r}")
        self.shape = whole_number("n", shape[0], lowest=1), whole_number("k", shape[1], lowest=1)
        self.format = format = format.for_inputs(self.shape[1])
        supplied = {"codes": codes, "scales": scales, "zeros": zeros, "order": order, "factors": factors}
        required = format.tensors(*self.shape)
        if extra := [name for name, tensor in supplied.items() if tensor is not None and name not in required]:
            raise InputError(f"{format} has no {extra[0]}")
        tensors = {name: expect(name, supplied[name], [dtype], shape) for name, (shape, dtype) in required.items()}
        self.codes = tensors["codes"]
        self.scales, self.zeros, self.order, self.factors = map(tensors.get, ("scales", "zeros", "order", "factors"))
        self._check_values()

    @classmethod
    def from_float(
        cls, weight: torch.Tensor, dtype: str | WeightFormat, group_size: int | None = None, **options: object
    ) -> Self:
        """Quantise an (n, k) float weight by rounding each element to the nearest code.

        Args:
            dtype: The name of a low-bit dtype such as "uint4", or a complete `WeightFormat`.
            group_size: The number of consecutive inputs that share a scale. By default a whole row shares one.
            options: Further arguments of `WeightFormat`.
        """
        form = WeightFormat.of(dtype, group_size, **options)
        return cls(**rounding.quantize(weight, form))

    @classmethod
    def from_gptq(
        cls,
        qweight: torch.Tensor,
        qzeros: torch.Tensor,
        scales: torch.Tensor,
        g_idx: torch.Tensor | None = None,
        bits: int = 4,
        version: int = 1,
        *,
        group_size: int | None = None,
        writer: str | None = None,
        asymmetric: bool = False,
    ) -> Self:
        """Read the tensors of a GPTQ layer. Zero points that may have two meanings are refused.

        Args:
            g_idx: The group of each input, if the checkpoint has that tensor.
            bits: The width of a code: 2, 3, 4 or 8.
            version: The checkpoint's format: 1 for `gptq`, and 2 for `gptq_v2`.
            group_size: The size of a group. It is needed only if there is no `g_idx` and the shapes leave it in doubt.
            writer: The program that wrote the checkpoint: "gptqmodel" or "autogptq". It is needed for words of `qzeros`
                that are sound if the first wrote them, and damaged if the second did.
            asymmetric: If true, `version` is trusted even if `qzeros` look like those of a symmetric weight of the
                other version.
        """
        return cls(**foreign.read_gptq(qweight, qzeros, scales, g_idx, bits, version, group_size, writer, asymmetric))

    @classmethod
    def from_awq(
        cls,
        qweight: torch.Tensor,
        qzeros: torch.Tensor,
        scales: torch.Tensor,
        *,
        group_size: int | None = None,
        version: str = "gemm",
    ) -> Self:
        """Read the tensors of a 4-bit AWQ layer.

        Args:
            group_size: The size of a group. The "gemv" layout needs it, since its scales are padded.
            version: The checkpoint's layout: "gemm" or "gemv".
        """
        return cls(**foreign.read_awq(qweight, qzeros, scales, group_size, version))

    @classmethod
    def from_bitblas(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor | None = None,
        zeros: torch.Tensor | None = None,
        *,
        dtype: str,
        zeros_mode: str = "original",
        group_size: int | None = None,
        a_dtype: str | None = None,
        fast_decoding: bool | None = None,
        propagate_b: int | None = None,
    ) -> Self:
        """Read the tensors of a BitBLAS layer. `dtype` is its config's `W_dtype`, and `a_dtype` its `A_dtype`.

        The other options are the config's fields of the same names. The tensors do not show two things:

        - Whether the codes were interleaved for fast decoding. That follows from `a_dtype` as in BitBLAS, unless
        `fast_decoding` is given. With neither, codes that may be interleaved are refused.
        - Whether the weight was permuted by `propagate_b`, which BitBLAS sets by itself for a fixed M above 1. It must
        be given if n and k are multiples of 16, and propagated weights are refused.
        """
        options = dtype, zeros_mode, group_size, a_dtype, fast_decoding, propagate_b
        return cls(**foreign.read_bitblas(codes, scales, zeros, *options))

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.shape}, {self.format}>"

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors that the format has, by their names in the constructor."""
        return {name: getattr(self, name) for name in self.format.tensors(*self.shape)}

    @property
    def nbytes(self) -> int:
        """The total size of the tensors, in bytes."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def dequantize(self, dtype: str | torch.dtype = torch.float32) -> torch.Tensor:
        """Return the (n, k) weight as floats. It is computed in float64 for that `dtype`, and else in float32."""
        name = one_of("dtype", dtype_of(dtype), ("float32", "float16", "bfloat16", "float64"))
        weight = torch.empty(self.shape, dtype=getattr(torch, name), device="cpu")
        for rows in self._row_blocks():
            values = self._values(rows, torch.float64 if name == "float64" else torch.float32)
            weight[rows] = values if self.order is None else values[:, self.order.argsort()]
        return weight

    def _rows(self, chosen: torch.Tensor) -> QuantizedWeight:
        """Return the weight that consists of the chosen rows."""
        shared = ("order", "scales", "zeros") if self.format.scales == "tensor" else ("order",)
        tensors = {name: tensor if name in shared else tensor[chosen] for name, tensor in self.tensors.items()}
        return QuantizedWeight(self.format, (len(chosen), self.shape[1]), **tensors)

    def _row_blocks(self) -> list[slice]:
        """Split the rows into blocks that are small enough to dequantise at once."""
        step = max(_ROW_BLOCK // self.shape[1], 1)
        return [slice(start, start + step) for start in range(0, self.shape[0], step)]

    def _values(self, rows: slice, dtype: torch.dtype, magnitudes: bool = False) -> torch.Tensor:
        """Dequantise some rows, and leave their columns in the order of the codes.

        With `magnitudes`, add the absolute values of the terms, so that nothing cancels. Error bounds need that.
        """
        form, k = self.format, self.shape[1]
        codes = unpack_bits(self.codes[rows], form.codes.bits, k)
        levels = torch.tensor(form.codes.levels, dtype=dtype, device="cpu")
        value = codes.to(dtype).sub_(form.codes.offset) if form.codes.integer else levels[codes.int()]

        def per_element(per_group: torch.Tensor | None, default: float) -> torch.Tensor:
            if per_group is None:
                return value.new_tensor(default)
            chosen = (per_group if form.scales == "tensor" else per_group[rows]).to(dtype)
            return chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(form.group_size or k, dim=1)[:, :k]

        scale, zero = per_element(self.scales, 1), per_element(self.zeros, 0)
        if self.factors is not None:
            factors = self.factors[rows].repeat_interleave(form.subgroup_size or 1, dim=1)
            mask = 2**form.factor_bits - 1
            scale = scale * (factors if self.zeros is None else factors & mask)
            zero = zero if self.zeros is None else zero * (factors >> form.factor_bits & mask)
        if magnitudes:
            value, scale, zero = value.abs_(), scale.abs(), -zero.abs()
        return value.mul_(scale).sub_(zero) if form.zeros == "rescale" else value.sub_(zero).mul_(scale)

    def _check_values(self) -> None:
        """Refuse non-finite scales or zeros, zeros out of range, an order that is no permutation, and NaN codes."""
        form, k = self.format, self.shape[1]
        for name, tensor in (("scales", self.scales), ("zeros", self.zeros)):
            if tensor is not None and not tensor.isfinite().all():
                raise InputError(f"{name} must be finite, and {int((~tensor.isfinite()).sum())} are not")
        if self.zeros is not None and form.zeros == "quantized" and int(self.zeros.max()) >= 2**form.codes.bits:
            raise InputError(f"zeros of {form.dtype} must be below {2**form.codes.bits}, not {int(self.zeros.max())}")
        if self.order is not None and not (self.order.sort().values == torch.arange(k, device="cpu")).all():
            raise InputError(f"order must hold each of 0 to {k - 1} once")
        if invalid := [code for code, level in enumerate(form.codes.levels) if math.isnan(level)]:
            counts = unpack_bits(self.codes, form.codes.bits, k).flatten().bincount(minlength=256)
            if present := [code for code in invalid if counts[code]]:
                raise InputError(f"codes hold {present[0]:#x}, which is no finite {form.dtype} value")


def checked_weight(value: object, form: WeightFormat, shape: tuple[int, ...]) -> QuantizedWeight:
    """Validate a caller's weight against an operator's format and shape.

    The weight's own checks run again, since its tensors may have been changed after it was made.
    """
    if not isinstance(value, QuantizedWeight):
        raise InputError(f"weight must be a tilewright.QuantizedWeight, not a {type(value).__name__}")
    if value.shape != shape:
        raise InputError(f"weight must have shape {shape}, not {value.shape}")
    if value.format != form:
        raise InputError(f"weight must have the format {form}, not {value.format}")
    return QuantizedWeight(form, value.shape, **value.tensors)
