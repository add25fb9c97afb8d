"""Checks on the tensors that make up a quantised weight."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of


def expect(name: str, value: object, dtypes: Sequence[str], shape: Sequence[int | str]) -> torch.Tensor:
    """`value` on the CPU. A word in `shape` stands for any extent but 0."""
    wanted = f"{name} must be {' or '.join(dtypes)} of shape {_shown(shape)}"
    if not isinstance(value, torch.Tensor):
        if not hasattr(value, "__dlpack__"):
            raise InputError(f"{wanted}, not {'None' if value is None else f'a {type(value).__name__}'}")
        try:
            value = torch.as_tensor(value.copy()) if hasattr(value, "copy") else torch.utils.dlpack.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{wanted}, and cannot be read: {error}") from None
    if value.is_meta or value.is_nested or value.layout != torch.strided:
        raise InputError(f"{wanted}, dense and with data of its own")
    fits = value.ndim == len(shape) and all(
        extent > 0 if isinstance(want, str) else extent == want for extent, want in zip(value.shape, shape, strict=True)
    )
    if not fits or dtype_of(value.dtype) not in dtypes:
        raise InputError(f"{wanted}, not {dtype_of(value.dtype)} of shape {_shown(value.shape)}")
    return value.detach().cpu().resolve_neg()


def _shown(shape: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
