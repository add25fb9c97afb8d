"""Gathers a model's small packed weights on huge pages, where a saved model has all of its weights."""

from __future__ import annotations

import torch

from tilewright import huge_pages

# A slab stays in memory while any weight on it does, so it is kept small.
_SLAB_BYTES = 4 * huge_pages.HUGE_PAGE
_ALIGNMENT = 64


class Slabs:
    """Moves one plan's newly packed weights into shared blocks of huge pages.

    The first 2 MiB stay where they are, so that neither a small model nor a single changed weight takes a whole page.
    """

    def __init__(self) -> None:
        self._free = memoryview(b"")
        self._bytes_seen = 0

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy on a slab. Return the tensor itself if it has huge pages of its own."""
        size = tensor.nbytes
        is_small = tensor.is_cpu and tensor.is_contiguous() and 0 < size < huge_pages.HUGE_PAGE
        if not is_small:
            return tensor
        self._bytes_seen += size
        if self._bytes_seen <= huge_pages.HUGE_PAGE:
            return tensor
        if size > len(self._free):
            self._free = huge_pages.allocate(_SLAB_BYTES)
        piece, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return torch.frombuffer(piece, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
