"""Low-bit weight formats, as data: what a code means, and how scales and zeros apply to it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of, flag, one_of, whole_number
from tilewright.search_space.specs import FLOATS

SCALES = ("group", "channel", "tensor", "none")
ZEROS = ("quantized", "original", "rescale", "none")
# The most inputs that share one activation scale. Their int8 sum then fits an int16.
_LONGEST_BLOCK = 128
_SUBGROUPS_BLOCK = 32


@dataclass(frozen=True)
class CodeType:
    """The meaning of a weight's codes. `levels` has the value of each code, and NaN for one that no weight may hold."""

    bits: int
    levels: tuple[float, ...]
    # Where the levels are evenly spaced or lie on such a grid: level = (grid[code] − offset) · spacing.
    grid: tuple[int, ...] | None = None
    offset: int = 0
    spacing: float = 1.0
    exponent_bits: int = 0  # of a float that widens to float16 by a shift

    @property
    def integer(self) -> bool:
        """True if level = code − offset."""
        return self.grid is not None and self.grid == tuple(range(len(self.grid)))

    @property
    def unsigned(self) -> bool:
        return self.integer and self.offset == 0

    @property
    def span(self) -> tuple[float, float]:
        finite = [level for level in self.levels if not math.isnan(level)]
        return min(finite), max(finite)


def _integers(bits: int, offset: int = 0, count: int | None = None) -> CodeType:
    grid = tuple(range(count or 2**bits))
    return CodeType(bits, tuple(code - offset if code in grid else math.nan for code in range(2**bits)), grid, offset)


def _floats(exponent_bits: int, mantissa_bits: int, reserved: int) -> tuple[float, ...]:
    """Return the levels of a float with a sign bit. The `reserved` largest magnitudes are infinities and NaNs."""
    bias, one, count = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits, 2 ** (exponent_bits + mantissa_bits)
    magnitudes = []
    for code in range(count - reserved):
        exponent, mantissa = divmod(code, one)
        leading_bit = 1 if exponent else 0  # subnormals have none
        magnitudes.append((mantissa / one + leading_bit) * 2.0 ** (max(exponent, 1) - bias))
    return tuple(sign * magnitude for sign in (1, -1) for magnitude in (*magnitudes, *[math.nan] * reserved))


# NormalFloat, from Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs" (2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_E2M1 = _floats(2, 1, reserved=0)
# The levels of GGUF's type IQ4_NL.
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# The types that both CPUs and GPUs decode.
CODE_TYPES = {
    "int8": _integers(8, offset=128),
    "uint8": _integers(8),
    "int4": _integers(4, offset=8),
    "uint4": _integers(4),
    "uint3": _integers(3),
    "int2": _integers(2, offset=2),
    "uint2": _integers(2),
    "uint1": _integers(1),
    "ternary": _integers(2, offset=1, count=3),
    "nf4": CodeType(4, _NF4),
    "fp4_e2m1": CodeType(4, _E2M1, tuple(int(2 * level) + 12 for level in _E2M1), offset=12, spacing=0.5),
    "fp8_e4m3": CodeType(8, _floats(4, 3, reserved=1), exponent_bits=4),
    "fp8_e5m2": CodeType(8, _floats(5, 2, reserved=4), exponent_bits=5),
}
CPU_CODE_TYPES = {
    **CODE_TYPES,
    "int6": _integers(6, offset=32),
    "int5": _integers(5, offset=16),
    "uint5": _integers(5),
    "int3": _integers(3, offset=4),
    "iq4_nl": CodeType(4, _IQ4_NL, tuple(level + 128 for level in _IQ4_NL), offset=128),
}
_OTHER_NAMES = {
    **dict.fromkeys(("fp4", "e2m1"), "fp4_e2m1"),
    **dict.fromkeys(("e4m3", "float8_e4m3fn", "e4m3_float8"), "fp8_e4m3"),
    **dict.fromkeys(("e5m2", "float8_e5m2", "e5m2_float8"), "fp8_e5m2"),
}


def code_type_name(value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return one_of("a weight's dtype", _OTHER_NAMES.get(name, name), CPU_CODE_TYPES)


@dataclass(frozen=True, init=False, repr=False)
class WeightFormat:
    """A weight format says how a quantised weight is stored.

    With `level` the value of a code, and a scale and a zero for each group, a weight is (level − zero) · scale. With
    "rescale" zeros it is level · scale − zero.

    Args:
        dtype: The type of the codes: int8, uint8, int4, uint4, uint3, int2, uint2, uint1, ternary, nf4, fp4_e2m1,
            fp8_e4m3 or fp8_e5m2. CPUs also take int6, int5, uint5, int3 and iq4_nl.
        group_size: The number of inputs that share a scale and a zero. The last group may be short. None or −1 makes
            all inputs one group.
        scales: What has a scale of its own: each "group", each "channel", the "tensor", or "none". The default follows
            from `group_size`.
        zeros: The kind of zeros: "quantized" (codes), "original" or "rescale" (floats), or "none". The default is
            "quantized" for an unsigned dtype with scales, but "rescale" for uint1, and otherwise "none".
        scale_dtype: The dtype of the scales and of float zeros.
        act_order: True if the groups are runs of a permutation of the inputs.
        subgroup_size: The number of inputs, 16 or 32, that have small integer factors of their own for their group's
            scale and for its "rescale" zero, as in GGUF's K-quants.
    """

    dtype: str
    group_size: int | None
    scales: str
    zeros: str
    scale_dtype: str
    act_order: bool
    subgroup_size: int | None = None

    def __init__(
        self,
        dtype: str,
        group_size: int | None = None,
        *,
        scales: str | None = None,
        zeros: str | None = None,
        scale_dtype: object = "float32",
        act_order: bool = False,
        subgroup_size: int | None = None,
    ) -> None:
        """Check the options, and fill in their defaults so that equal formats have equal fields."""
        dtype = code_type_name(dtype)
        codes = CPU_CODE_TYPES[dtype]
        per_channel = group_size is None or (isinstance(group_size, int) and group_size == -1)
        group_size = None if per_channel else whole_number("group_size", group_size, lowest=1)
        scales = one_of("scales", ("group" if group_size else "channel") if scales is None else scales, SCALES)
        if zeros is None:
            zeros = "none"
            if scales != "none" and codes.unsigned:
                zeros = "quantized" if codes.bits > 1 else "rescale"
        if one_of("zeros", zeros, ZEROS) == "quantized" and not codes.unsigned:
            raise InputError(f"quantized zeros are for unsigned integer weights, not for {dtype}")
        if scales == "group" and not group_size:
            raise InputError('scales="group" needs a group_size')
        only_zeros = scales == "none" and zeros != "none"
        if group_size and scales != "group" and not only_zeros:
            raise InputError(f"group_size={group_size} contradicts scales={scales!r}")
        scale_dtype = one_of("scale_dtype", dtype_of(scale_dtype), FLOATS)
        if scales == "none" and zeros in ("quantized", "none"):
            scale_dtype = "float32"  # nothing has it, and equal formats must have equal keys
        if subgroup_size is not None:
            if whole_number("subgroup_size", subgroup_size) not in (16, 32):
                raise InputError(f"subgroup_size must be 16 or 32, not {subgroup_size}")
            whole = scales == "group" and not (group_size or 0) % _SUBGROUPS_BLOCK
            if not (whole and codes.integer and codes.bits > 1 and zeros in ("rescale", "none")) or act_order:
                raise InputError(
                    'subgroups need integers of 2 bits or more, a group_size that 32 divides, zeros="rescale" or '
                    '"none", and no act_order'
                )
        values = (dtype, group_size, scales, zeros, scale_dtype, flag("act_order", act_order), subgroup_size)
        for name, value in zip(self.__dataclass_fields__, values, strict=True):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"WeightFormat({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments.

        They are part of operators' keys, so `subgroup_size` is left out if unset.
        """
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "subgroup_size" or value}

    @staticmethod
    def of(dtype: str | WeightFormat, group_size: int | None = None, **options: Any) -> WeightFormat:
        """Make a format from the constructor's arguments, or return a format as it is."""
        if isinstance(dtype, WeightFormat):
            if group_size is not None or options:
                raise InputError(f"give a WeightFormat or {next(iter(options), 'group_size')}, not both")
            return dtype
        if unknown := set(options) - set(WeightFormat.__dataclass_fields__):
            raise InputError(f"a weight format has no option {unknown.pop()!r}")
        return WeightFormat(dtype, group_size, **options)

    @staticmethod
    def like_bitblas(
        dtype: str, group_size: int | None, with_scales: bool, with_zeros: bool, mode: str, scale_dtype: str
    ) -> WeightFormat:
        """Return the format that computes what BitBLAS does with these settings."""
        dtype, mode = code_type_name(dtype), one_of("zeros_mode", mode, ZEROS[:3])
        zeros = mode if with_zeros and (with_scales or mode == "quantized") else "none"
        if zeros == "quantized" and dtype in ("int4", "int2"):
            dtype = f"u{dtype}"  # BitBLAS subtracts such zeros from the stored codes
        if not with_scales:
            return WeightFormat(dtype, group_size if zeros != "none" else None, scales="none", zeros=zeros)
        return WeightFormat(dtype, group_size, zeros=zeros, scale_dtype=scale_dtype)

    @property
    def codes(self) -> CodeType:
        return CPU_CODE_TYPES[self.dtype]

    @property
    def zero_dtype(self) -> str:
        return "uint8" if self.zeros == "quantized" else self.scale_dtype

    @property
    def factor_dtype(self) -> str:
        """The dtype of a subgroup's factors.

        With zeros, the low half of its bits is the scale's, and the high the zero's.
        """
        if self.zeros == "none":
            return "int8"
        return "uint8" if self.subgroup_size == 16 else "int16"

    @property
    def factor_bits(self) -> int:
        """The number of bits in each of a subgroup's factors."""
        return 4 if self.factor_dtype == "uint8" else 8

    def for_inputs(self, k: int) -> WeightFormat:
        """Return the canonical format for a weight of k inputs: a single group of all inputs becomes a channel."""
        if self.subgroup_size and k % (self.group_size or 1):
            raise InputError(f"with subgroups, group_size={self.group_size} must divide the {k} inputs")
        if self.group_size is None or self.group_size < k or self.subgroup_size:
            return self
        fields: dict[str, Any] = {**vars(self), "group_size": None, "scales": self.scales.replace("group", "channel")}
        return WeightFormat(**fields)

    def groups(self, k: int) -> int:
        return -(-k // self.group_size) if self.group_size else 1

    def block(self, k: int) -> int:
        """Return how many consecutive inputs share an activation scale. Whole blocks make up a group."""
        if self.subgroup_size:
            return _SUBGROUPS_BLOCK
        if (group := self.group_size) is None:
            return min(k, _LONGEST_BLOCK)
        divisors = (length for length in range(1, _LONGEST_BLOCK + 1) if group % length == 0)
        return max(divisors, key=lambda length: (length == group, length % 32 == 0, length))

    def tensors(self, n: int, k: int) -> dict[str, tuple[tuple[int, ...], str]]:
        """Return the shape and dtype of each tensor of the portable layout."""
        grid = (1, 1) if self.scales == "tensor" else (n, self.groups(k))
        tensors: dict[str, tuple[tuple[int, ...], str]] = {"codes": ((n, -(-k * self.codes.bits // 8)), "uint8")}
        if self.scales != "none":
            tensors["scales"] = grid, self.scale_dtype
        if self.zeros != "none":
            tensors["zeros"] = grid, self.zero_dtype
        if self.act_order:
            tensors["order"] = (k,), "int32"
        if self.subgroup_size:
            tensors["factors"] = (n, k // self.subgroup_size), self.factor_dtype
        return tensors
