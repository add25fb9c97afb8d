"""Migrates knobs that were recorded under an earlier `Space.version`.

Each step takes the knobs of one version to the next, and says whether they still name the same kernel. If they do, a
record keeps its standing. If not, the record is stale: it loads as the nearest candidate, but its times do not count.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tilewright.records.record import Record
from tilewright.search_space.operators.programs import ProgramOperator
from tilewright.search_space.space import Knobs, Space, Value
from tilewright.search_space.stepped import ALGORITHM, AnyStep, SteppedSpace


@dataclass(frozen=True)
class Migrated:
    """Knobs under their current names, and whether the kernel that they name is the one that was timed."""

    knobs: Knobs
    same_kernel: bool = True


# Version 1 had two schedules for a product within a program. The earlier one had these knobs, and padded its panels.
_PADDED_PRODUCT = {"threads", "vectors", "rows", "block_m", "block_n", "block_k", "outer", "unroll", "prefetch"}
_LIKE_A_PADDED_PRODUCT: Knobs = {"dot": "", "slices": 1, "inner": "m", "pack_x": 0, "prefetch": "out"}


def _cpu_program_from_1(stored: Knobs) -> Migrated:
    """Version 1 may have `pairs` in place of `dot`, and may lack `slices` for attention and for low-bit layers."""
    knobs = {name.replace("heads", "slices"): 1 for name in stored if name.endswith("heads")} | dict(stored)
    if "pairs" in knobs:
        knobs["dot"] = {0: "fma", 1: "dpbf16"}.get(knobs.pop("pairs"), "")
    if "decode" in knobs:
        knobs.setdefault("slices", 1)
    steps = _by_step(knobs)
    if not any(set(step) == _PADDED_PRODUCT for step in steps):
        return Migrated(knobs)
    steps = [{**step, **_LIKE_A_PADDED_PRODUCT} if set(step) == _PADDED_PRODUCT else step for step in steps]
    renamed = {f"{number}.{name}": value for number, step in enumerate(steps) for name, value in step.items()}
    return Migrated(renamed, same_kernel=False)


# By the name of a space's class, and the version that the step starts from. Without a step, records turn stale.
_STEPS: dict[tuple[str, int], Callable[[Knobs], Migrated]] = {
    ("ProgramSpace", 1): _cpu_program_from_1,
    ("CudaProgramSpace", 1): Migrated,
    ("GemmSpace", 1): lambda knobs: Migrated({"engine": "warps", **knobs}),
    ("CudaLowBitSpace", 1): lambda knobs: Migrated({**knobs, "early": knobs.get("early", 0)}),
}


def migrated(kind: type[Space], knobs: Knobs, version: int) -> Migrated:
    """Take knobs from `version` to the current version of a kind of space."""
    same_kernel = version <= kind.version
    for start in range(version, kind.version):
        step = _STEPS.get((kind.__name__, start))
        result = step(knobs) if step else Migrated(knobs, same_kernel=False)
        knobs, same_kernel = result.knobs, same_kernel and result.same_kernel
    return Migrated(knobs, same_kernel)


def exact_candidate(space: Space, knobs: Knobs, version: int) -> Knobs | None:
    """Return the candidate whose kernel the stored knobs name, or None if the space no longer has that kernel."""
    result = migrated(type(space), knobs, version)
    return space.candidate(result.knobs) if result.same_kernel else None


def candidate(space: Space, knobs: Knobs, version: int) -> Knobs | None:
    """Return the candidate to build for stored knobs. Those of an earlier version always get one, the nearest."""
    exact = exact_candidate(space, knobs, version)
    if exact is not None or version >= space.version:
        return exact
    wanted = migrated(type(space), knobs, version).knobs
    return _nearest_by_step(space, wanted) if isinstance(space, SteppedSpace) else space.nearest(wanted)


def current_records(space: Space, records: Iterable[Record]) -> list[Record]:
    """Return the records that time a kernel of this space, as the current version would have written them."""
    current = []
    for record in records:
        if record.knobs_version == space.version:
            current.append(record)
        elif (knobs := exact_candidate(space, record.knobs, record.knobs_version)) is not None:
            current.append(dataclasses.replace(record, knobs=knobs, knobs_version=space.version))
    return current


def _nearest_by_step(space: SteppedSpace[AnyStep], knobs: Knobs) -> Knobs:
    """A program keeps its key when its plan changes, so the recorded steps may not be the present ones.

    Each step takes the knobs of the next recorded step of its kind, or else of the last such step. The algorithm stays
    even if searches are not offered it, since another would round differently.
    """
    algorithm = space.algorithm(knobs) if space.algorithm(knobs) in space.algorithms else space.algorithm({})
    found: dict[str, Value] = {ALGORITHM: algorithm} if len(space.algorithms) > 1 else {}
    recorded = _by_step(knobs)
    for prefix, part in space.parts(algorithm):
        alike = [step for step in recorded if set(step) == {knob.name for knob in part.knobs}]
        if alike:
            wanted = alike[0]
        elif isinstance(space.workload.op, ProgramOperator):
            wanted = part.analytic_best
        else:
            wanted = knobs
        found |= {prefix + name: value for name, value in part.nearest(wanted).items()}
        if len(alike) > 1:
            recorded.remove(alike[0])
    return found


def _by_step(knobs: Knobs) -> list[Knobs]:
    """Split knobs by the step number that their names start with."""
    steps: dict[str, dict[str, Value]] = {}
    for name, value in knobs.items():
        number, _, plain = name.rpartition(".")
        if name != ALGORITHM:
            steps.setdefault(number, {})[plain] = value
    return [steps[number] for number in sorted(steps, key=lambda number: (len(number), number))]
