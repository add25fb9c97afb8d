"""This module reads other programs' quantised weights. Each reader returns the arguments of a `QuantizedWeight`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.errors import InputError
from tilewright.ops.weights.bits import bytes_of, pack_bits, unpack_bits
from tilewright.ops.weights.fields import WeightFields
from tilewright.ops.weights.validation import expect
from tilewright.search_space.arguments import dtype_of, flag, one_of, whole_number
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.specs import FLOATS
from tilewright.search_space.weight_formats import CODE_TYPES, WeightFormat, code_type_name

_WORDS, _BYTES = ("int32", "uint32"), ("int8", "uint8")
_PROPAGATED_TILE = 16  # BitBLAS permutes only weights that are made of whole tiles of this side
# Fast decoding splits a 32-bit word into this many parts, by the dtype of the activations.
_FAST_PARTS = {"float16": 2, "int8": 4, "int4": 8}
# Where AWQ's GEMM layout keeps each of a word's eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def read_gptq(
    qweight: object,
    qzeros: object,
    scales: object,
    g_idx: object,
    bits: int,
    version: int,
    group_size: int | None,
    writer: str | None,
    asymmetric: bool,
) -> WeightFields:
    """Read a GPTQ layer. `QuantizedWeight.from_gptq` describes the arguments."""
    if whole_number("bits", bits) not in (2, 3, 4, 8):
        raise InputError(f"bits must be 2, 3, 4 or 8, not {bits}")
    whole_number("version", version, lowest=1, highest=2)
    scales = expect("scales", scales, FLOATS, ("groups", "n"))
    groups, n = scales.shape
    if g_idx is None:
        qweight = expect("qweight", qweight, _WORDS, ("k·bits/32", n))
        k, order = len(qweight) * 32 // bits, None
        size = _group_size(k, groups, group_size)
    else:
        g_idx = expect("g_idx", g_idx, ("int32", "int64"), ("k",))
        k = len(g_idx)
        qweight = expect("qweight", qweight, _WORDS, (ceil_div(k * bits, 32), n))
        size, order = _groups_of(g_idx, groups, group_size)
    qzeros = expect("qzeros", qzeros, _WORDS, (groups, ceil_div(n * bits, 32)))
    if not flag("asymmetric", asymmetric):
        _refuse_other_version(qzeros, bits, n, version)
    if writer is not None:
        one_of("writer", writer, ("gptqmodel", "autogptq"))
    if version == 1 and writer != "gptqmodel":
        _refuse_lost_zeros(qzeros, bits)
    zeros = _version_1_zeros(qzeros, bits, n) if version == 1 else unpack_bits(bytes_of(qzeros), bits, n)

    codes = bytes_of(qweight.T)[:, : ceil_div(k * bits, 8)]
    if order is not None:
        codes = pack_bits(unpack_bits(codes, bits, k)[:, order], bits)
    form = WeightFormat(f"uint{bits}", size, zeros="quantized", scale_dtype=scales.dtype, act_order=order is not None)
    return _arguments(form, (n, k), codes=codes, scales=scales.T, zeros=zeros.T, order=order)


def _version_1_zeros(qzeros: torch.Tensor, bits: int, n: int) -> torch.Tensor:
    """Unpack the zero points of a version 1 checkpoint, each of which is stored minus one.

    GPTQModel subtracts from a whole word at once, so a zero point of 0 borrows from the next field. At 3 bits, where
    fields straddle words, it subtracts from each field.
    """
    if bits == 3:
        return (unpack_bits(bytes_of(qzeros), bits, n) + 1) & 7
    one_in_every_field = 0xFFFFFFFF // (2**bits - 1)
    return unpack_bits(bytes_of((qzeros.long() + one_in_every_field).int()), bits, n)


def _refuse_other_version(qzeros: torch.Tensor, bits: int, n: int, version: int) -> None:
    """Raise if the zero points were written by the other version of the format.

    A symmetric weight has every zero point in the middle of the codes, which shows the version that wrote it.
    """
    other, other_format = (2, "gptq_v2") if version == 1 else (1, "gptq")
    middle = 2 ** (bits - 1)
    stored_by_other = middle if other == 2 else middle - 1
    if (unpack_bits(bytes_of(qzeros), bits, n) == stored_by_other).all():
        raise InputError(
            f"qzeros are those of a symmetric version {other} checkpoint, but it is said to be version {version}. "
            f'Pass version={other}, or in a folder\'s settings set checkpoint_format to "{other_format}". '
            "If the weight is not symmetric and the version is right, pass asymmetric=True"
        )


def _refuse_lost_zeros(qzeros: torch.Tensor, bits: int) -> None:
    """Raise if AutoGPTQ may have overwritten some zero points.

    AutoGPTQ writes a zero point of 0 as -1, whose ones run to the top of the word. Such a word has lost something if
    they cover a field and what there is of the next. GPTQModel can write the same word with nothing lost.
    """
    starts = 32 * torch.arange(qzeros.shape[1], device=qzeros.device)
    second_highest = ((starts + 31) // bits - 1) * bits - starts  # where that field begins in its word
    if count := int((qzeros.int().long() >> second_highest == -1).sum()):
        raise InputError(
            f"qzeros have {count} of {qzeros.numel()} words that end in all ones. If AutoGPTQ wrote them, a zero point "
            "of 0 has overwritten its neighbours, and the model must be quantised again. If GPTQModel did, pass "
            'writer="gptqmodel", or in a folder\'s settings add "meta": {"quantizer": ["gptqmodel"]}'
        )


def read_awq(qweight: object, qzeros: object, scales: object, group_size: int | None, version: str) -> WeightFields:
    """Read a 4-bit AWQ layer. `QuantizedWeight.from_awq` describes the arguments."""
    if one_of("version", str(version).lower(), ("gemm", "gemv")) == "gemm":
        qweight = expect("qweight", qweight, _WORDS, ("k", "n/8"))
        k, n = len(qweight), 8 * qweight.shape[1]
        scales = expect("scales", scales, FLOATS, ("groups", n)).T
        size = _group_size(k, scales.shape[1], group_size)
        qzeros = expect("qzeros", qzeros, _WORDS, (scales.shape[1], n // 8))
        codes, zeros = (
            unpack_bits(bytes_of(words), 4, n).reshape(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1).T
            for words in (qweight, qzeros)
        )
        codes = pack_bits(codes, 4)
    else:
        if group_size is None:
            raise InputError("the scales of AWQ's gemv layout are padded, so it needs group_size")
        qweight = expect("qweight", qweight, _WORDS, ("n", "k/8"))
        n, k = len(qweight), 8 * qweight.shape[1]
        length = k if group_size == -1 else whole_number("group_size", group_size, lowest=1)
        groups = ceil_div(k, length)
        size, words = length if groups > 1 else None, round_up(ceil_div(groups, 8), max(128 // length, 1))
        scales = expect("scales", scales, FLOATS, (n, 8 * words))[:, :groups]
        zeros = unpack_bits(bytes_of(expect("qzeros", qzeros, _WORDS, (n, words))), 4, groups)
        codes = bytes_of(qweight)
    form = WeightFormat("uint4", size, scale_dtype=scales.dtype)
    return _arguments(form, (n, k), codes=codes, scales=scales, zeros=zeros)


def read_compressed(
    weight: object,
    scales: object,
    zeros: object,
    g_idx: torch.Tensor | None,
    k: int,
    schemes: Sequence[tuple[int, int | None, int]],
) -> WeightFields:
    """Read a layer of a compressed-tensors checkpoint.

    Each of the `schemes` has the bits, the group size, and the number of rows that share a scale. Exactly one must fit
    the tensors. Signed codes and zero points are packed plus 2^(bits − 1), as in the portable layout.
    """
    weight = expect("weight", weight, ("int32", "int8", "float8_e4m3fn"), ("n", "columns"))
    if not isinstance(scales, torch.Tensor):
        raise InputError("its weight_scale is missing")
    n, packed = len(weight), weight.dtype == torch.int32
    scales = expect("weight_scale", scales.view(1, 1) if scales.numel() == 1 else scales, FLOATS, ("rows", "groups"))
    fitting = {
        (bits if packed else 8, size if size and size < k else None, rows if len(scales) > 1 else n)
        for bits, size, rows in schemes
        if weight.shape[1] == (ceil_div(k * bits, 32) if packed else k)
        and scales.shape in ((ceil_div(n, max(rows, 1)), ceil_div(k, size or k)), (1, 1))
    }
    if len(fitting) != 1:
        shapes = f"{tuple(weight.shape)} with scales {tuple(scales.shape)}"
        raise InputError(f"{'several' if fitting else 'none'} of the config_groups fit its weight of {shapes}")
    ((bits, size, rows),) = fitting
    if bits not in (2, 3, 4, 8):
        raise InputError(f"it has {bits} bits; 2, 3, 4 and 8 can be read")
    codes, order = bytes_of(weight)[:, : ceil_div(k * bits, 8)], None
    if weight.dtype == torch.int8:
        codes = codes ^ 0x80
    if g_idx is not None and int(g_idx.min()) >= 0:  # it is −1 until it is set
        size, order = _groups_of(expect("weight_g_idx", g_idx, ("int32", "int64"), (k,)), scales.shape[1], size)
        codes = codes if order is None else pack_bits(unpack_bits(codes, bits, k)[:, order], bits)
    if isinstance(zeros, torch.Tensor) and zeros.dtype == torch.int32:
        zeros = expect("weight_zero_point", zeros, _WORDS, (ceil_div(n * bits, 32), scales.shape[1]))
        zeros = unpack_bits(bytes_of(zeros.T), bits, n).T
    elif isinstance(zeros, torch.Tensor) and zeros.float().any():
        zeros = expect("weight_zero_point", zeros.view(-1, scales.shape[1]), ["int8"], scales.shape)
        zeros = (zeros.int() + 2 ** (bits - 1)).to(torch.uint8).repeat_interleave(rows, 0)[:n]
    else:
        zeros = torch.full((n, scales.shape[1]), 4, dtype=torch.uint8) if bits == 3 else None
    if weight.is_floating_point():
        dtype = "fp8_e4m3"
    elif zeros is None:
        dtype = f"int{bits}"
    else:
        dtype = f"uint{bits}"
    form = WeightFormat(dtype, size, scale_dtype=scales.dtype, act_order=order is not None)
    return _arguments(form, (n, k), codes=codes, scales=scales.repeat_interleave(rows, 0)[:n], zeros=zeros, order=order)


def read_bitblas(
    codes: object,
    scales: object,
    zeros: object,
    dtype: str,
    zeros_mode: str,
    group_size: int | None,
    a_dtype: str | None,
    fast_decoding: bool | None,
    propagate_b: int | None,
) -> WeightFields:
    """Read a BitBLAS layer. `QuantizedWeight.from_bitblas` describes the arguments."""
    if propagate_b:
        raise InputError("propagated weights cannot be read; transform the weight with propagate_b=False in BitBLAS")
    dtype = code_type_name(dtype)
    bits = CODE_TYPES[dtype].bits
    floats = {"fp8_e4m3": ["float8_e4m3fn"], "fp8_e5m2": ["float8_e5m2"]}.get(dtype, [])
    codes = bytes_of(expect("codes", codes, [*_BYTES, *floats], ("n", f"k·{bits}/8")))
    n, k = len(codes), codes.shape[1] * 8 // bits
    if propagate_b is None and n % _PROPAGATED_TILE == k % _PROPAGATED_TILE == 0:
        raise InputError(
            "BitBLAS may have permuted this weight for tensor cores, and the tensors do not show it. Pass its "
            "config's propagate_b, which is False if it did not"
        )
    if dtype == "fp4_e2m1":
        raise InputError(
            "BitBLAS decodes fp4_e2m1 as three exponent bits and no mantissa, so these codes have two meanings. "
            'If they are true E2M1, pass them as uint8 to tw.QuantizedWeight, with a tw.WeightFormat("fp4_e2m1", ...)'
        )
    a_dtype = None if a_dtype is None else dtype_of(a_dtype)
    if fast_decoding is None and "int" in dtype and bits in (1, 2, 4):
        if a_dtype is None:
            raise InputError(
                f"BitBLAS interleaves {dtype} codes for some inputs, and the tensors do not show it. Pass its "
                "config's A_dtype as a_dtype, or fast_decoding=False if the codes are plain"
            )
        fast_decoding = a_dtype not in (dtype, "bfloat16") and (bits, a_dtype) != (4, "int8")
    if fast_decoding is not None and flag("fast_decoding", fast_decoding):
        codes = _without_interleaving(codes, bits, a_dtype)

    size, scale_dtype = None, "float32"
    if scales is not None:
        scales = expect("scales", scales, FLOATS, (n, "groups"))
        size, scale_dtype = _group_size(k, scales.shape[1], group_size), dtype_of(scales.dtype)
    elif zeros is not None:
        if zeros_mode != "quantized":
            raise InputError(f"BitBLAS ignores {zeros_mode} zeros that have no scales; pass scales, or no zeros")
        size = _group_size(k, len(expect("zeros", zeros, _BYTES, ("groups", ceil_div(n * bits, 8)))), group_size)
    form = WeightFormat.like_bitblas(dtype, size, scales is not None, zeros is not None, zeros_mode, scale_dtype)

    if form.zeros == "quantized":
        packed = expect("zeros", zeros, _BYTES, (form.groups(k), ceil_div(n * bits, 8)))
        zeros = unpack_bits(bytes_of(packed), bits, n).T
    elif zeros is not None:
        zeros = expect("zeros", zeros, [scale_dtype], (n, form.groups(k)))
    if form.dtype == "int8" or form.dtype == a_dtype == "int4":
        codes = codes ^ (0x80 if bits == 8 else 0x88)  # these alone are in two's complement
    return _arguments(form, (n, k), codes=codes, scales=scales, zeros=zeros)


def _without_interleaving(codes: torch.Tensor, bits: int, target: str | None) -> torch.Tensor:
    """Undo the interleaving of BitBLAS's fast decoding. `target` is the dtype of the activations.

    Fast decoding deals each 32-bit word's codes in turn to its halves, or to its bytes or nibbles. Some widths then
    swap the word's nibbles about.
    """
    target = one_of("with fast decoding, a_dtype", target, _FAST_PARTS)
    parts = _FAST_PARTS[target]
    if (bits, target) == (1, "float16"):
        raise InputError("BitBLAS loses bits when it interleaves 1-bit codes for float16, so they cannot be read")
    if bits not in (1, 2, 4) or codes.shape[1] % 4:
        raise InputError("fast decoding applies to whole 32-bit words of 1, 2 or 4-bit codes")
    nibbles = {(2, "float16"): [0, 1, 4, 5, 2, 3, 6, 7], (1, "int8"): [0, 4, 2, 6, 1, 5, 3, 7]}.get((bits, target))
    dealt = [i % parts * (32 // parts) + i // parts * bits for i in range(32 // bits)]
    positions = [(nibbles[bit // 4] * 4 + bit % 4 if nibbles else bit) // bits for bit in dealt]
    words = unpack_bits(codes, bits, codes.shape[1] * 8 // bits).reshape(len(codes), -1, len(positions))
    return pack_bits(words[..., positions].flatten(1), bits)


def _group_size(k: int, groups: int, stated: int | None) -> int | None:
    """Return the size of a group, or None if there is only one group.

    If the caller stated no size, it is the one that fits among k / groups and the powers of two.
    """
    if stated is not None:
        wanted = 1 if stated == -1 else ceil_div(k, whole_number("group_size", stated, lowest=1))
        if wanted != groups:
            raise InputError(f"k={k} with group_size={stated} must have scales for {wanted} groups, not {groups}")
    if groups == 1 or stated is not None:
        return None if groups == 1 else stated
    sizes = {1 << power for power in range(k.bit_length()) if ceil_div(k, 1 << power) == groups}
    sizes |= set() if k % groups else {k // groups}
    if len(sizes) != 1:
        raise InputError(f"{groups} groups of k={k} do not tell the size of a group; pass group_size")
    return sizes.pop()


def _groups_of(g_idx: torch.Tensor, groups: int, stated: int | None) -> tuple[int | None, torch.Tensor | None]:
    """Return the group size, and the order that sorts the inputs into their groups, or None if they are sorted."""
    if int(g_idx.min()) < 0 or int(g_idx.max()) >= groups:
        raise InputError(f"g_idx must be from 0 to {groups - 1}, not from {int(g_idx.min())} to {int(g_idx.max())}")
    counts = g_idx.bincount(minlength=groups).tolist()
    if set(counts[:-1]) - {counts[0]} or not 0 < counts[-1] <= counts[0]:
        raise InputError(
            f"g_idx must give every group but the last one size, not {min(counts)} to {max(counts)} inputs"
        )
    if stated is not None and min(stated if stated != -1 else len(g_idx), len(g_idx)) != counts[0]:
        raise InputError(f"group_size={stated}, but g_idx has groups of {counts[0]}")
    order = None if (g_idx.diff() >= 0).all() else g_idx.argsort(stable=True).int()
    return counts[0] if groups > 1 else None, order


def _arguments(
    form: WeightFormat,
    shape: tuple[int, int],
    codes: torch.Tensor,
    scales: object,
    zeros: object,
    order: torch.Tensor | None = None,
) -> WeightFields:
    """Collect contiguous copies of validated tensors, so that the weight shares nothing with the checkpoint."""

    def copy(tensor: object) -> torch.Tensor | None:
        return tensor.clone(memory_format=torch.contiguous_format) if isinstance(tensor, torch.Tensor) else None

    codes = codes.clone(memory_format=torch.contiguous_format)
    return WeightFields(
        format=form, shape=shape, codes=codes, scales=copy(scales), zeros=copy(zeros), order=copy(order)
    )
