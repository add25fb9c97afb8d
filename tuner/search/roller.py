"""Seeds for a GPU's search from the tiles that BitBLAS's Roller recommends, if that is installed."""

from __future__ import annotations

import atexit
import functools
import warnings
from collections.abc import Mapping
from typing import Any

from tilewright.errors import TuningError
from tilewright.measure import bitblas
from tilewright.measure.process import Failure, Process
from tilewright.search_space.cuda.code_tiles import CHANNELS
from tilewright.search_space.cuda.device import WARP
from tilewright.search_space.cuda.linear import GemmSpace
from tilewright.search_space.space import Knobs, Space, identity

_HINTS, _SEEDS = 8, 3
_SECONDS = 60

Hint = Mapping[str, Any]


def seeds(space: Space) -> list[Knobs]:
    try:
        found = [candidate_of(space, hint) for hint in hints(space)]
    except (Failure, TuningError) as error:
        warnings.warn(
            f"BitBLAS has no hints for {space.workload.op}: {str(error).strip().splitlines()[-1]}", stacklevel=2
        )
        return []
    return list({identity(knobs): knobs for knobs in found}.values())[:_SEEDS]


def hints(space: Space) -> list[Hint]:
    """The best first."""
    workload = space.workload
    if not (workload.hardware.gpu and bitblas.installed()):
        return []
    config = bitblas.config_of(workload.op, workload.size)
    if config is None and isinstance(space, GemmSpace):  # one of a batch
        sums = space.gemm.result.sums
        dtypes = {"A_dtype": space.gemm.dtype, "W_dtype": space.gemm.dtype, "out_dtype": space.gemm.result.dtype}
        config = {**dict(zip("MNK", space.extents[1:], strict=True)), **dtypes, "accum_dtype": sums}
    if config is None:
        return []
    return list(
        _process().call("hints", timeout=_SECONDS, config=config, hardware=workload.hardware.to_dict(), count=_HINTS)
    )


def candidate_of(space: Space, hint: Hint) -> Knobs:
    """The nearest. What Roller has no word on is as in the analytic best, but k is not split."""
    (rows, columns), shares, usual = hint["block"], hint["shares"], {**space.analytic_best, "split": 1}
    # It gives a warp's tile on tensor cores, and else the count of threads.
    high, wide = shares if hint["tensor_cores"] else (rows // shares[0], columns // shares[1])
    if isinstance(space, GemmSpace):
        tiles = {"block_m": rows, "block_n": columns, "tile_m": high, "tile_n": wide, "block_k": hint["depth"]}
        return space.nearest({**usual, "engine": "warps", **tiles, "stages": hint["stages"] + 1})
    if hint["tensor_cores"]:
        tiles = {"block_m": rows, "warp_m": high, "tiles": wide // CHANNELS, "warps_n": columns // wide}
        return space.nearest({**usual, "engine": "gemm", **tiles, "ahead": hint["stages"] + 1})
    warps = shares[0] * shares[1] * hint["sharing_k"] // WARP
    return space.nearest({**usual, "engine": "gemv", "tiles": columns // CHANNELS, "warps_n": 1, "slices": warps})


@functools.cache
def _process() -> Process:
    atexit.register((process := bitblas.process("Roller")).stop)
    return process
