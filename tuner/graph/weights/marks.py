"""Puts torch's copy-on-write mark on a storage that has no other copy. A request for a writable pointer removes it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch

from tilewright import torch_compat


def mark(tensor: torch.Tensor) -> bool:
    """Mark the tensor's storage, and return whether torch allows that. It does not for memory that others allocated."""
    _guard_resizing()
    try:
        torch_compat.lazy_clone(tensor.detach())  # the clone is dropped at once, so a write leaves the memory in place
    except RuntimeError:
        return False
    return True


@functools.cache
def _guard_resizing() -> None:
    """Have torch remove a mark before it resizes a storage. Torch 2.13 does not, and then fails in every write."""
    if _resizing_removes_a_mark():
        return
    for owner, name in (torch.Tensor, "resize_"), (torch.Tensor, "resize_as_"), (torch.UntypedStorage, "resize_"):
        setattr(owner, name, torch.compiler.disable(_unmarking_first(getattr(owner, name))))


def _resizing_removes_a_mark() -> bool:
    probe = torch.empty(1, device="cpu")
    torch_compat.lazy_clone(probe)
    try:
        probe.resize_(2).zero_()
    except RuntimeError:
        return False
    return True


def _unmarking_first(resize: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(resize)
    def unmark_and_resize(resized: torch.Tensor | torch.UntypedStorage, *args: object, **kwargs: object) -> object:
        with contextlib.suppress(RuntimeError):  # fake and sparse tensors have no memory of their own, and so no mark
            if _may_be_marked(resized):
                resized.data_ptr()
        return resize(resized, *args, **kwargs)

    return unmark_and_resize


def _may_be_marked(memory: torch.Tensor | torch.UntypedStorage) -> bool:
    if isinstance(memory, torch.Tensor):
        return bool(torch_compat.is_copy_on_write(memory))
    return memory.device.type != "meta"
