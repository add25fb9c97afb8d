"""The types of the JSON messages that the tuner exchanges with its helper processes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from tilewright.search_space.space import Knobs


class Artifact(TypedDict):
    """A built candidate, as the runner needs it in order to load and call it.

    Attributes:
        library: The path of the kernel's shared library.
        launcher: The path of the launcher's shared library.
        layouts: The layouts of the packed constants, as `serial.to_data` writes them.
    """

    library: str
    launcher: str
    knobs: Knobs
    layouts: Mapping[str, object]


class CheckReply(TypedDict, total=False):
    """The runner's answer to a check. It has either `wrong`, or the other two fields.

    Attributes:
        wrong: A description of how the kernel disagrees with the reference.
        error: The largest absolute error of a kernel that passed.
        libraries: The number of GPU libraries that the runner has checked since it started.
    """

    wrong: str
    error: float
    libraries: int


class RollerHint(TypedDict):
    """A tiling of a matrix product that BitBLAS's Roller recommends.

    Attributes:
        block: The rows and columns that a thread block computes.
        shares: On tensor cores, the rows and columns that a warp computes. Otherwise, the number of threads along each.
        depth: The extent of k that a block takes in one step.
        sharing_k: The number of threads that share one sum over k.
        stages: The number of stages in the pipeline of loads.
    """

    tensor_cores: bool
    block: list[int]
    shares: list[int]
    depth: int
    sharing_k: int
    stages: int
