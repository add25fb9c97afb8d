"""This module stores rows of small codes as streams of bits, lowest first. Eight codes of b bits fill b bytes."""

from __future__ import annotations

import torch
import torch.nn.functional as F


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack uint8 codes of shape (rows, count) into bytes of shape (rows, ceil(count · bits / 8))."""
    rows, count = codes.shape
    octets = F.pad(codes, (0, -count % 8)).reshape(rows, -1, 8)
    stream = codes.new_zeros(rows, octets.shape[1], bits)
    for field in range(8):
        byte, shift = divmod(field * bits, 8)
        stream[..., byte] |= octets[..., field] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= octets[..., field] >> (8 - shift)
    return stream.flatten(1)[:, : -(-count * bits // 8)].contiguous()


def unpack_bits(stream: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Return the first `count` codes of each row, as uint8."""
    if bits == 8:
        return stream[:, :count]
    cells = F.pad(stream, (0, -stream.shape[1] % bits)).reshape(len(stream), -1, bits)
    codes = stream.new_empty(*cells.shape[:2], 8)
    for field in range(8):
        byte, shift = divmod(field * bits, 8)
        code = cells[..., byte] >> shift
        if shift + bits > 8:
            code |= cells[..., byte + 1] << (8 - shift)
        codes[..., field] = code & (2**bits - 1)
    return codes.flatten(1)[:, :count]


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor as uint8, with its last axis expanded into its bytes."""
    return tensor.contiguous().flatten().view(torch.uint8).view(*tensor.shape[:-1], -1)
