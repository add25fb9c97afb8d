"""Reaches the GPU through torch. All that needs a real one goes through this module, which the tests replace."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from tilewright import torch_compat
from tilewright.errors import Error
from tilewright.runtime.plan.arena import MemoryBlock
from tilewright.runtime.plan.devices import DLPACK_CUDA, DeviceSettings
from tilewright.search_space.hardware import LARGE_SHARED, SHARED_BYTES, WGMMA, Hardware

_FLAG_BYTES = 4
_LAUNCHES = 5
# No GPU's clock is faster, so a pause of so many cycles a second lasts at least as long as asked.
_CYCLES = 3e9
_LONGEST_PAUSE = 0.02


def device() -> torch.device:
    """Return torch's current GPU, or raise an error if there is none."""
    if not torch.cuda.is_available():
        cause = "torch finds none" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        raise Error(f"this needs an NVIDIA GPU, and {cause}; to tune for a GPU elsewhere, write a pack")
    return torch.device("cuda", torch.cuda.current_device())


def holds(tensor: object) -> bool:
    """Tell whether this is a tensor on a GPU."""
    return bool(getattr(tensor, "is_cuda", False))


def detect() -> Hardware:
    """Describe the current GPU. A later card runs the code of the last architecture before it."""
    card = torch.cuda.get_device_properties(device())
    if card.major < 8:
        raise Error(f"the {card.name} is sm_{card.major}{card.minor}, and the kernels need sm_80 or later")
    isa, cache = "sm_80" if card.major == 8 else "sm_90", card.L2_cache_size
    extensions: tuple[str, ...] = ()
    if card.shared_memory_per_block_optin >= SHARED_BYTES[isa]:  # type: ignore[attr-defined]  # torch's stub lacks it
        extensions += (LARGE_SHARED,)
    if card.major == 9:
        extensions += (WGMMA,)
    return Hardware(
        card.name, isa, extensions, card.shared_memory_per_multiprocessor, cache, cache, card.multi_processor_count
    )


def finish() -> None:
    """Wait for all that was launched. If any of it faulted, this raises, and the process is of no more use."""
    torch.cuda.synchronize()


def current_stream(gpu: torch.device) -> int:
    """Return the handle of the stream on which torch would launch the calling thread's work."""
    return int(torch.cuda.current_stream(gpu).cuda_stream)


class CudaDevice:
    """The driver's device for one GPU. With `waits`, each kernel finishes before the next one is launched.

    Its memory and its stream are torch's. torch's allocator hands freed memory only to later work on the same stream,
    and keeps it for a CUDA graph that is being captured. So a block may be dropped while its kernels are still queued.
    """

    def __init__(self, gpu: torch.device, waits: bool = False) -> None:
        self._gpu, self.settings = gpu, DeviceSettings(DLPACK_CUDA, gpu.index or 0, waits)
        self.idle_slots: list[MemoryBlock | None] = []  # no block is kept: the next call may be on another stream

    def take_memory(self, size: int) -> MemoryBlock:
        tensor = torch.empty(size, dtype=torch.uint8, device=self._gpu)
        return MemoryBlock(tensor.data_ptr(), size, tensor)

    def give_back(self, block: MemoryBlock) -> None:
        """Do nothing: the memory returns to torch with the block's last reference."""

    def stream(self) -> int:
        """Return the stream for a call's launches."""
        return current_stream(self._gpu)

    def wait(self) -> None:
        """Wait for all that was launched."""
        finish()

    def read_flag(self, block: MemoryBlock, offset: int) -> int:
        """Wait for the kernels, and return the failure flag at this offset in their arena."""
        assert isinstance(block.owner, torch.Tensor)
        return int(block.owner[offset : offset + _FLAG_BYTES].view(torch.int32))


class Clock:
    """Times calls by events on the current stream. If `cold`, each call finds L2 full of other data."""

    def __init__(self, cold: bool) -> None:
        # This tensor is read and not written, or the next kernel would pay for writing it back.
        self._evictor = torch.zeros(detect().l2 // 2 if cold else 1, device=device())
        self._events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_LAUNCHES)]

    def __call__(self, call: Callable[[], object]) -> float:
        """Return the median seconds of a few calls.

        The GPU pauses while each call is being queued, so that Python's time is not counted.
        """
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
