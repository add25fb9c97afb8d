"""A quantised weight in its portable layout."""

from __future__ import annotations

import math
from typing import Any, Self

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
    """An (n, k) weight as codes, scales and zeros. It shares the tensors that it is given.

    Attributes:
        format: How to read them.
        shape: (n, k).
        codes: uint8 (n, ceil(k · bits / 8)): each row a stream of bits, lowest first. A signed integer
            is stored plus 2^(bits − 1), and a ternary one plus 1.
        scales: (n, groups), or (1, 1) for the whole tensor, or None.
        zeros: Shaped as the scales are, uint8 if they are quantized, or None.
        order: With act-order, int32 (k,): the input that each column of codes belongs to.
        factors: With subgroups, (n, subgroups). Without zeros, each is an int8 that multiplies the scale. With them, it
            is two unsigned halves, of a uint8 for subgroups of 16 and else of an int16. The upper is the zero's.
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
        if not isinstance(format, WeightFormat):
            raise InputError(f"format must be a tilewright.WeightFormat, not a {type(format).__name__}")
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise InputError(f"shape must be (n, k), not {shape!r}")
        self.shape = whole_number("n", shape[0], lowest=1), whole_number("k", shape[1], lowest=1)
        self.format = format = format.for_inputs(self.shape[1])
        given = {"codes": codes, "scales": scales, "zeros": zeros, "order": order, "factors": factors}
        wanted = format.tensors(*self.shape)
        if extra := [name for name, tensor in given.items() if tensor is not None and name not in wanted]:
            raise InputError(f"{format} has no {extra[0]}")
        tensors = {name: expect(name, given[name], [dtype], shape) for name, (shape, dtype) in wanted.items()}
        self.codes = tensors["codes"]
        self.scales, self.zeros, self.order, self.factors = map(tensors.get, ("scales", "zeros", "order", "factors"))
        self._check_values()

    @classmethod
    def from_float(
        cls, weight: torch.Tensor, dtype: str | WeightFormat, group_size: int | None = None, **options: Any
    ) -> Self:
        """Round an (n, k) weight to the nearest codes. The other arguments are a `WeightFormat`'s, or one."""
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
        """Read a GPTQ layer's tensors. Zero points that may have two meanings are refused.

        Args:
            version: 2 for the checkpoint format `gptq_v2`.
            group_size: The groups come from `g_idx`, else from this, else from the shapes if they leave no doubt.
            writer: "gptqmodel" or "autogptq". It is needed for words of `qzeros` that are sound if the first wrote
                them, and damaged if the second did.
            asymmetric: `version` is right even if `qzeros` are those of a symmetric weight of the other version.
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
        """A 4-bit AWQ layer's tensors. `version` is "gemm" or "gemv", which needs `group_size`."""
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
        """Read BitBLAS's tensors. `dtype` is its `W_dtype`, and the other options are its config's.

        The tensors do not show whether they were interleaved for fast decoding. That follows from `a_dtype`
        as in BitBLAS, unless `fast_decoding` is given. With neither, codes that may be interleaved are refused.
        Nor do they show `propagate_b`, which BitBLAS sets by itself for a fixed M above 1. It must be given if n and k
        are multiples of 16, and propagated weights are refused.
        """
        options = dtype, zeros_mode, group_size, a_dtype, fast_decoding, propagate_b
        return cls(**foreign.read_bitblas(codes, scales, zeros, *options))

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.shape}, {self.format}>"

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Those that the format has, by their names in the constructor."""
        return {name: getattr(self, name) for name in self.format.tensors(*self.shape)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def dequantize(self, dtype: str | torch.dtype = torch.float32) -> torch.Tensor:
        """The (n, k) weight, computed in float32 or, if that is asked for, in float64."""
        name = one_of("dtype", dtype_of(dtype), ("float32", "float16", "bfloat16", "float64"))
        weight = torch.empty(self.shape, dtype=getattr(torch, name), device="cpu")
        for rows in self._row_blocks():
            values = self._values(rows, torch.float64 if name == "float64" else torch.float32)
            weight[rows] = values if self.order is None else values[:, self.order.argsort()]
        return weight

    def _rows(self, chosen: torch.Tensor) -> QuantizedWeight:
        shared = ("order", *("scales", "zeros") * (self.format.scales == "tensor"))
        tensors = {name: tensor if name in shared else tensor[chosen] for name, tensor in self.tensors.items()}
        return QuantizedWeight(self.format, (len(chosen), self.shape[1]), **tensors)

    def _row_blocks(self) -> list[slice]:
        step = max(_ROW_BLOCK // self.shape[1], 1)
        return [slice(start, start + step) for start in range(0, self.shape[0], step)]

    def _values(self, rows: slice, dtype: torch.dtype, magnitudes: bool = False) -> torch.Tensor:
        """Some rows, in the order of the codes. `magnitudes` adds the terms' sizes, so nothing cancels."""
        form, k = self.format, self.shape[1]
        codes = unpack_bits(self.codes[rows], form.codes.bits, k)
        levels = torch.tensor(form.codes.levels, dtype=dtype, device="cpu")
        value = codes.to(dtype).sub_(form.codes.offset) if form.codes.integer else levels[codes.int()]

        def spread(per_group: torch.Tensor | None, absent: float) -> torch.Tensor:
            if per_group is None:
                return value.new_tensor(absent)
            chosen = (per_group if form.scales == "tensor" else per_group[rows]).to(dtype)
            return chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(form.group_size or k, dim=1)[:, :k]

        scale, zero = spread(self.scales, 1), spread(self.zeros, 0)
        if self.factors is not None:
            factors, mask = (
                self.factors[rows].repeat_interleave(form.subgroup_size or 1, dim=1),
                2**form.factor_bits - 1,
            )
            scale = scale * (factors if self.zeros is None else factors & mask)
            zero = zero if self.zeros is None else zero * (factors >> form.factor_bits & mask)
        if magnitudes:
            value, scale, zero = value.abs_(), scale.abs(), -zero.abs()
        return value.mul_(scale).sub_(zero) if form.zeros == "rescale" else value.sub_(zero).mul_(scale)

    def _check_values(self) -> None:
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
            if found := [code for code in invalid if counts[code]]:
                raise InputError(f"codes hold {found[0]:#x}, which is no finite {form.dtype} value")


def checked_weight(value: object, form: WeightFormat, shape: tuple[int, ...]) -> QuantizedWeight:
    """A caller's weight, checked again since its tensors may have been changed."""
    if not isinstance(value, QuantizedWeight):
        raise InputError(f"weight must be a tilewright.QuantizedWeight, not a {type(value).__name__}")
    if value.shape != shape:
        raise InputError(f"weight must have shape {shape}, not {value.shape}")
    if value.format != form:
        raise InputError(f"weight must have the format {form}, not {value.format}")
    return QuantizedWeight(form, value.shape, **value.tensors)
