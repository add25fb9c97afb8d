"""What kernels are tuned for or loaded onto: cpu or cuda, which may name its architecture."""

from __future__ import annotations

from tilewright.errors import InputError
from tilewright.search_space import hardware
from tilewright.search_space.arguments import one_of
from tilewright.search_space.hardware import ISAS, Hardware

TARGETS = ("cpu", "cuda", *(f"cuda:{name}" for name, isa in ISAS.items() if isa.gpu))


def checked(target: object) -> str:
    return one_of("target", target, TARGETS)


def is_gpu(target: str) -> bool:
    return target.startswith("cuda")


def of(machine: Hardware) -> str:
    return "cuda" if machine.gpu else "cpu"


def here(target: str) -> Hardware:
    """This machine's CPU, or its current GPU."""
    if is_gpu(checked(target)):
        from tilewright.runtime import gpu  # it loads torch

        found = gpu.detect()
    else:
        found = hardware.detect()
    if target.partition(":")[2] not in ("", found.isa):
        raise InputError(
            f"the target is {target}, but the {found.model} here is {found.isa}; only a pack is for elsewhere"
        )
    return found
