"""The devices on which the driver runs kernels. A device supplies memory, a stream and launches.

This is the Python half of the interface, which hands out memory. devices.c has the native half, which launches. The
CPU is here, and CUDA is in `runtime/gpu.py`, since it needs torch.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from tilewright.runtime.plan import arena
from tilewright.runtime.plan.arena import MemoryBlock

DLPACK_CPU, DLPACK_CUDA = 1, 2


class DeviceSettings(NamedTuple):
    """The settings that the native half of a device reads. An address is 0 if the device has no such function.

    Attributes:
        type: DLPack's number for the kind of device.
        id: The device's index among those of its kind.
        waits: If true, the driver waits for each kernel of a GPU, so that timers count more than the launches.
        threads: The most threads that a CPU's kernels use, or 0 for the calling thread's own count.
        thread_count: The address of the launcher's variable `tilewright_thread_count`.
        set_thread_count: The address of `omp_set_num_threads`.
        lead: The address of the launcher's `tilewright_lead`.
        expect: The address of the launcher's `tilewright_expect`.
    """

    type: int
    id: int = 0
    waits: bool = False
    threads: int = 0
    thread_count: int = 0
    set_thread_count: int = 0
    lead: int = 0
    expect: int = 0


class Device(Protocol):
    """A device, as the driver sees it. A GPU also has the methods `stream`, `wait` and `read_flag`.

    Attributes:
        idle_slots: Each slot holds None or a block, which the driver may take without asking and then puts back.
    """

    settings: DeviceSettings
    idle_slots: list[MemoryBlock | None]

    def take_memory(self, size: int) -> MemoryBlock:
        """Return a block of at least `size` bytes."""

    def give_back(self, block: MemoryBlock) -> None:
        """Take back a block once all the kernels that use it have been launched."""


class CpuDevice:
    """The CPU, with the threads of one launcher. `Launcher.cpu` makes it."""

    def __init__(self, settings: DeviceSettings) -> None:
        self.settings, self.idle_slots = settings, arena.idle_slots

    def take_memory(self, size: int) -> MemoryBlock:
        return arena.take(size)

    def give_back(self, block: MemoryBlock) -> None:
        arena.give_back(block)
