"""This module migrates knobs that were recorded under an earlier `Space.version`.

A migration takes the knobs of one version to the next, and says whether they still name the same kernel. If so, a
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
    """The result of migrating a record's knobs."""

    knobs: Knobs  # under their current names
    same_kernel: bool = True  # whether they still describe the kernel that was timed


# Version 1 had two schedules for a product within a program. The earlier one had these knobs, and padded its panels.
_PADDED_PRODUCT_KNOBS = {"threads", "vectors", "rows", "block_m", "block_n", "block_k", "outer", "unroll", "prefetch"}
# With these values, the current schedule comes closest to that one.
_CLOSEST_TO_PADDED_PRODUCT: Knobs = {"dot": "", "slices": 1, "inner": "m", "pack_x": 0, "prefetch": "out"}


def _cpu_program_from_1(stored: Knobs) -> Migrated:
    """Migrate the knobs of a CPU program from version 1.

    That version may have `pairs` in place of `dot`, and may lack `slices` for attention and for low-bit layers.
    """
    default_slices = {name.replace("heads", "slices"): 1 for name in stored if name.endswith("heads")}
    knobs = default_slices | dict(stored)
    if "pairs" in knobs:
        knobs["dot"] = {0: "fma", 1: "dpbf16"}.get(knobs.pop("pairs"), "")
    if "decode" in knobs:
        knobs.setdefault("slices", 1)
    steps = _split_by_step(knobs)
    if not any(set(step) == _PADDED_PRODUCT_KNOBS for step in steps):
        return Migrated(knobs)
    steps = [{**step, **_CLOSEST_TO_PADDED_PRODUCT} if set(step) == _PADDED_PRODUCT_KNOBS else step for step in steps]
    renamed = {f"{number}.{name}": value for number, step in enumerate(steps) for name, value in step.items()}
    return Migrated(renamed, same_kernel=False)


# A migration is keyed by the name of a space's class and the version that it starts from. Where there is none, records
# turn stale.
_MIGRATIONS: dict[tuple[str, int], Callable[[Knobs], Migrated]] = {
    ("ProgramSpace", 1): _cpu_program_from_1,
    ("CudaProgramSpace", 1): Migrated,
    ("GemmSpace", 1): lambda knobs: Migrated({"engine": "warps", **knobs}),
    ("CudaLowBitSpace", 1): lambda knobs: Migrated({**knobs, "early": knobs.get("early", 0)}),
}


def migrated(space_type: type[Space], knobs: Knobs, version: int) -> Migrated:
    """Take knobs from `version` to the current version of a class of space."""
    same_kernel = version <= space_type.version
    for start in range(version, space_type.version):
        migration = _MIGRATIONS.get((space_type.__name__, start))
        result = migration(knobs) if migration else Migrated(knobs, same_kernel=False)
        knobs, same_kernel = result.knobs, same_kernel and result.same_kernel
    return Migrated(knobs, same_kernel)


def exact_candidate(space: Space, knobs: Knobs, version: int) -> Knobs | None:
    """Return the candidate whose kernel the stored knobs name, or None if the space no longer has that kernel."""
    result = migrated(type(space), knobs, version)
    return space.candidate(result.knobs) if result.same_kernel else None


def candidate(space: Space, knobs: Knobs, version: int) -> Knobs | None:
    """Return the candidate to build for stored knobs, or None.

    Knobs of an earlier version always get the nearest one.
    """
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
    """Return the candidate of a program that is nearest to the knobs, step by step.

    A program keeps its key when its plan changes, so the recorded steps may not be the present ones. Each step takes
    the knobs of the next recorded step of its kind, or else of the last such step. The algorithm is kept even if
    searches do not offer it, since another one would round differently.
    """
    algorithm = space.algorithm(knobs) if space.algorithm(knobs) in space.algorithms else space.algorithm({})
    nearest: dict[str, Value] = {ALGORITHM: algorithm} if len(space.algorithms) > 1 else {}
    recorded = _split_by_step(knobs)
    for prefix, part in space.parts(algorithm):
        same_kind = [step for step in recorded if set(step) == {knob.name for knob in part.knobs}]
        if same_kind:
            wanted = same_kind[0]
        elif isinstance(space.workload.op, ProgramOperator):
            wanted = part.analytic_best
        else:
            wanted = knobs
        nearest |= {prefix + name: value for name, value in part.nearest(wanted).items()}
        if len(same_kind) > 1:
            recorded.remove(same_kind[0])
    return nearest


def _split_by_step(knobs: Knobs) -> list[Knobs]:
    """Split knobs by the step number that their names start with."""
    steps: dict[str, dict[str, Value]] = {}
    for name, value in knobs.items():
        number, _, knob_name = name.rpartition(".")
        if name != ALGORITHM:
            steps.setdefault(number, {})[knob_name] = value
    return [steps[number] for number in sorted(steps, key=lambda number: (len(number), number))]
