"""Remembers default schedules in the kernel cache. Guessing one takes far longer than opening its built kernel."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Sequence
from pathlib import Path

from tilewright import digests, temporary
from tilewright.cost_model import prior
from tilewright.cost_model.candidates import guess
from tilewright.cost_model.neighbourhood import Winner
from tilewright.measure import binaries
from tilewright.runtime import cache
from tilewright.search_space.space import Knobs, Space


def remembered_guess(space: Space, cold: bool, winners: Sequence[Winner]) -> Knobs:
    """Return the cost model's `guess`, from the cache if it was made before from the very same facts."""
    workload = space.workload
    facts = [workload.op.to_dict(), workload.size, workload.hardware.to_dict(), workload.threads, cold]
    facts += [[winner.knobs, winner.distance] for winner in winners]
    key = digests.of_bytes(_guesser(bool(workload.hardware.gpu)), json.dumps(facts, sort_keys=True))
    path = cache.directory() / f"guess-{key}.json"
    with contextlib.suppress(OSError, TypeError, ValueError):  # a missing or damaged file is a miss
        remembered = json.loads(path.read_bytes())
        if isinstance(remembered, dict) and remembered in space:
            return space.nearest(remembered)
    knobs = guess(space, cold, winners)
    with contextlib.suppress(OSError):  # building the kernel reports a cache that cannot be written
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_atomically(path, json.dumps(dict(knobs)).encode())
    return knobs


@functools.cache
def _guesser(gpu: bool) -> str:
    """Return a digest of the spaces, the cost model and its prior, so that no guess outlives a change to them."""
    files = [*sorted(Path(prior.__file__).parent.glob("*.py")), prior.GPU_PATH if gpu else prior.PATH]
    return digests.of_bytes(binaries.generator(), *(file.read_bytes() for file in files))
