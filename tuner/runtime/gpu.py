"""The GPU, as torch sees it. All that needs a real one goes through here."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import Error
from tilewright.search_space.hardware import LARGE_SHARED, SHARED_BYTES, WGMMA, Hardware

_LAUNCHES = 5
# No GPU's clock is faster, so a pause of so many cycles a second lasts at least as long as asked.
_CYCLES = 3e9
_LONGEST_PAUSE = 0.02


def device() -> torch.device:
    """torch's current one."""
    if not torch.cuda.is_available():
        cause = "torch finds none" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        raise Error(f"this needs an NVIDIA GPU, and {cause}; to tune for a GPU elsewhere, write a pack")
    return torch.device("cuda", torch.cuda.current_device())


def holds(tensor: object) -> bool:
    return bool(getattr(tensor, "is_cuda", False))


def detect() -> Hardware:
    """A later card runs the code of the last architecture before it."""
    card: Any = torch.cuda.get_device_properties(device())
    if card.major < 8:
        raise Error(f"the {card.name} is sm_{card.major}{card.minor}, and the kernels need sm_80 or later")
    isa, cache = "sm_80" if card.major == 8 else "sm_90", card.L2_cache_size
    extensions = (LARGE_SHARED,) * (card.shared_memory_per_block_optin >= SHARED_BYTES[isa])
    extensions += (WGMMA,) * (card.major == 9)
    return Hardware(
        card.name, isa, extensions, card.shared_memory_per_multiprocessor, cache, cache, card.multi_processor_count
    )


def finish() -> None:
    """Wait for all that was launched. It raises if any of it faulted, and the process is then of no more use."""
    torch.cuda.synchronize()


class Clock:
    """Times calls by events on the current stream. If `cold`, each finds L2 full of other data."""

    def __init__(self, cold: bool) -> None:
        # It is read and not written, or the next kernel would pay for writing it back.
        self._evictor = torch.zeros(detect().l2 // 2 if cold else 1, device=device())
        self._events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_LAUNCHES)]

    def __call__(self, call: Callable[[], object]) -> float:
        """The median seconds of a few. The GPU pauses before each while it is queued, so Python's time is not in it."""
        begun = time.perf_counter()
        call()
        pause = min(2 * (time.perf_counter() - begun) + 1e-4, _LONGEST_PAUSE)
        for start, end in self._events:
            self._evictor.sum()
            torch_compat.cuda_sleep(int(pause * _CYCLES))
            start.record()
            call()
            end.record()
        finish()
        return float(statistics.median(start.elapsed_time(end) for start, end in self._events) / 1000)
