"""Takes weights out of memory once they are packed.

They move to a nameless file that is mapped in their place. So the model stays whole: whatever still reads a
weight, such as a tied embedding or `state_dict`, gets the pages that it touches.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterable

import torch

from tilewright import torch_compat
from tilewright.errors import Error
from tilewright.graph.weights import changes
from tilewright.runtime import dlpack

_MADV_PAGEOUT = 21  # Python's mmap module lacks it
_libc = ctypes.CDLL(None)


def release(tensors: Iterable[torch.Tensor]) -> None:
    """Take weights out of memory. A weight whose memory others share stays, since their writes must still reach it."""
    for tensor in tensors:
        if tensor.numel() and not changes.is_on_disk(tensor) and changes.can_move(tensor):
            tensor.data = _in_a_file(tensor)
            changes.note_private(tensor)
        evict(tensor)
    with contextlib.suppress(AttributeError):  # only glibc has it, and needs it
        _libc.malloc_trim(0)


def unmap(tensors: Iterable[torch.Tensor]) -> None:
    """Take packed weights that lie unchanged in a checkpoint out of the page table. The system's cache keeps them.

    Looking for writes to a mapping is several times as fast where its pages are absent.
    """
    for tensor in tensors:
        first, length = torch_compat.read_only_address(tensor), dlpack.reach(tensor) * tensor.itemsize
        start, end = first + -first % mmap.PAGESIZE, first + length - (first + length) % mmap.PAGESIZE
        if tensor.is_cpu and start < end and changes.is_on_disk(tensor):
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _in_a_file(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of the tensor that lies in a private mapping of a nameless file."""
    elements = dlpack.reach(tensor)
    # Unlike /tmp, /var/tmp is seldom in memory.
    folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
    try:
        with tempfile.TemporaryFile(dir=folder) as file, torch.inference_mode(tensor.is_inference()):
            file.write(tensor.detach().as_strided([elements], [1]).view(torch.uint8).numpy().data)
            file.flush()
            flat = torch.from_file(f"/proc/self/fd/{file.fileno()}", False, elements, dtype=tensor.dtype)
            return flat.as_strided(tensor.shape, tensor.stride()).detach()
    except OSError as error:
        raise Error(
            f"release_weights cannot move a weight to {folder or 'a temporary file'} (set TMPDIR): {error}"
        ) from None


def evict(tensor: torch.Tensor) -> None:
    """Drop the tensor's pages if a file has them. This loses nothing, and other memory stays as it is."""
    first = torch_compat.read_only_address(tensor)
    start = first - first % mmap.PAGESIZE
    length = first + dlpack.reach(tensor) * tensor.itemsize - start
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)
