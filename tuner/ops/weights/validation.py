"""This module checks the tensors that make up a quantised weight."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of


def expect(name: str, value: object, dtypes: Sequence[str], shape: Sequence[int | str]) -> torch.Tensor:
    """Return `value` as a CPU tensor, or raise `InputError` if it lacks this shape or one of these dtypes.

    A string in `shape` names an extent that may be anything but 0.
    """
    requirement = f"{name} must be {' or '.join(dtypes)} of shape {_shown(shape)}"
    if not isinstance(value, torch.Tensor):
        if not hasattr(value, "__dlpack__"):
            raise InputError(f"{requirement}, not {'None' if value is None else f'a {type(value).__name__}'}")
        try:
            value = torch.as_tensor(value.copy()) if hasattr(value, "copy") else torch.utils.dlpack.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{requirement}, and cannot be read: {error}") from None
    if value.is_meta or value.is_nested or value.layout != torch.strided:
        raise InputError(f"{requirement}, dense and with data of its own")
    fits = value.ndim == len(shape) and all(
        extent > 0 if isinstance(required, str) else extent == required
        for extent, required in zip(value.shape, shape, strict=True)
    )
    if not fits or dtype_of(value.dtype) not in dtypes:
        raise InputError(f"{requirement}, not {dtype_of(value.dtype)} of shape {_shown(value.shape)}")
    return value.detach().cpu().resolve_neg()


def _shown(shape: Sequence[int | str]) -> str:
    extents = ", ".join(map(str, shape))
    return f"({extents},)" if len(shape) == 1 else f"({extents})"
