"""A target is what kernels are tuned for or loaded onto: cpu, or cuda, which may name its architecture."""

from __future__ import annotations

from tilewright.errors import InputError
from tilewright.search_space import hardware
from tilewright.search_space.arguments import one_of
from tilewright.search_space.hardware import ISAS, Hardware

TARGETS = ("cpu", "cuda", *(f"cuda:{name}" for name, isa in ISAS.items() if isa.gpu))


def checked(target: object) -> str:
    """Return the target, or raise an error that lists the targets."""
    return one_of("target", target, TARGETS)


def is_gpu(target: str) -> bool:
    """Tell whether the target is a GPU."""
    return target.startswith("cuda")


def of(described: Hardware) -> str:
    """Return the target that the hardware belongs to."""
    return "cuda" if described.gpu else "cpu"


def here(target: str) -> Hardware:
    """Describe this machine's CPU, or its current GPU."""
    if is_gpu(checked(target)):
        from tilewright.runtime import gpu  # it loads torch

        detected = gpu.detect()
    else:
        detected = hardware.detect()
    if target.partition(":")[2] not in ("", detected.isa):
        raise InputError(
            f"the target is {target}, but the {detected.model} here is {detected.isa}; only a pack is for elsewhere"
        )
    return detected
