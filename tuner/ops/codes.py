"""This module converts between float tensors and activation codes, whose format is in search_space/ir/codes.py."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.search_space.ir.codes import CODES_PER_MARK, ESCAPE, STORAGE

STORAGE_DTYPE: torch.dtype = getattr(torch, STORAGE)


def empty_codes(like: Tensor, order: Sequence[int]) -> Tensor:
    """Return room for codes of the shape of `like`, whose axes lie in `order` from the outermost."""
    return torch.empty_permuted(like.shape, list(order), dtype=STORAGE_DTYPE, device=like.device)


def encode(values: Tensor, out: Tensor) -> Tensor:
    """Round `values` down, store them in the codes `out`, and return `out`."""
    low_bytes, marks, floats = _planes(out)
    floats.as_strided(out.shape, out.stride()).copy_(values.floor())
    fits = (floats >= 0) & (floats < ESCAPE)
    low_bytes.copy_(torch.where(fits, floats, ESCAPE))
    marks.copy_(F.pad(~fits, (0, -len(fits) % CODES_PER_MARK)).view(-1, CODES_PER_MARK).any(1))
    marks[0] = marks.any()
    return out


def decode(codes: Tensor) -> Tensor:
    """Return the numbers that `codes` holds, in float32 and with the same strides."""
    low_bytes, marks, floats = _planes(codes)
    # A kernel may skip whatever is not marked, so this reader must not be more forgiving.
    marked = (marks.bool() & marks[0].bool()).repeat_interleave(CODES_PER_MARK)[: len(floats)]
    return torch.where((low_bytes == ESCAPE) & marked, floats, low_bytes).as_strided(codes.shape, codes.stride())


def plain(tensor: Tensor) -> Tensor:
    """Return an operand of a kernel as ordinary numbers: decoded if it is codes, and otherwise as it is."""
    return decode(tensor) if tensor.dtype == STORAGE_DTYPE else tensor


def _planes(codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return flat views of the bytes, the marks and the floats."""
    count = codes.numel()
    memory = codes.as_strided([count], [1]).view(torch.uint8)
    marks = memory[count : count + -(-count // CODES_PER_MARK)]
    return memory[:count], marks, memory[4 * count :].view(torch.float32)
