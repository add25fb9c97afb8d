"""Seeds a GPU's search with the tiles that BitBLAS's Roller recommends, if BitBLAS is installed."""

from __future__ import annotations

import atexit
import functools
import warnings

from tilewright.errors import TuningError
from tilewright.measure import bitblas
from tilewright.measure.messages import RollerHint
from tilewright.measure.process import Failure, Process
from tilewright.search_space.cuda.code_tiles import CHANNELS
from tilewright.search_space.cuda.device import WARP
from tilewright.search_space.cuda.linear import GemmSpace
from tilewright.search_space.space import Knobs, Space, identity

_HINTS, _SEEDS = 8, 3
_SECONDS = 60


def seeds(space: Space) -> list[Knobs]:
    """Return the candidates that are nearest to Roller's best hints. If Roller fails, warn and return none."""
    try:
        candidates = [candidate_of(space, hint) for hint in hints(space)]
    except (Failure, TuningError) as error:
        warnings.warn(
            f"BitBLAS has no hints for {space.workload.op}: {str(error).strip().splitlines()[-1]}", stacklevel=2
        )
        return []
    return list({identity(knobs): knobs for knobs in candidates}.values())[:_SEEDS]


def hints(space: Space) -> list[RollerHint]:
    """Return Roller's hints for a matrix product on a GPU, the best first. Other workloads have none."""
    workload = space.workload
    if not (workload.hardware.gpu and bitblas.installed()):
        return []
    config = bitblas.config_of(workload.op, workload.size)
    if config is None and isinstance(space, GemmSpace):  # For a batched product, ask about one of its matrices.
        sums = space.gemm.result.sums
        dtypes = {"A_dtype": space.gemm.dtype, "W_dtype": space.gemm.dtype, "out_dtype": space.gemm.result.dtype}
        config = {**dict(zip("MNK", space.extents[1:], strict=True)), **dtypes, "accum_dtype": sums}
    if config is None:
        return []
    return list(
        _process().call("hints", timeout=_SECONDS, config=config, hardware=workload.hardware.to_dict(), count=_HINTS)
    )


def candidate_of(space: Space, hint: RollerHint) -> Knobs:
    """Return the candidate nearest to a hint. Knobs that it does not cover are the analytic best's, with k unsplit."""
    (rows, columns), shares = hint["block"], hint["shares"]
    defaults = {**space.analytic_best, "split": 1}
    tile_m, tile_n = shares if hint["tensor_cores"] else (rows // shares[0], columns // shares[1])
    if isinstance(space, GemmSpace):
        tiles = {"block_m": rows, "block_n": columns, "tile_m": tile_m, "tile_n": tile_n, "block_k": hint["depth"]}
        return space.nearest({**defaults, "engine": "warps", **tiles, "stages": hint["stages"] + 1})
    if hint["tensor_cores"]:
        tiles = {"block_m": rows, "warp_m": tile_m, "tiles": tile_n // CHANNELS, "warps_n": columns // tile_n}
        return space.nearest({**defaults, "engine": "gemm", **tiles, "ahead": hint["stages"] + 1})
    warps = shares[0] * shares[1] * hint["sharing_k"] // WARP
    return space.nearest({**defaults, "engine": "gemv", "tiles": columns // CHANNELS, "warps_n": 1, "slices": warps})


@functools.cache
def _process() -> Process:
    process = bitblas.process("Roller")
    atexit.register(process.stop)
    return process
