"""Selects the candidates that serve an operator on this machine."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import InputError, NotTuned
from tilewright.measure.conditions import is_cold
from tilewright.migrations import knobs as migrations
from tilewright.ops import history, registry
from tilewright.records import Record
from tilewright.records.record import hardware_key
from tilewright.records.store.store import Store
from tilewright.runtime import targets
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Knobs, Space, Workload

_WINNERS = 3  # a default schedule is guessed from the winners of this many similar shapes
_FEWEST_SAMPLES = 3  # fewer have no spread to speak of


@dataclass(frozen=True)
class Choice:
    """A choice is one candidate of a space. `timing` has its record's seconds and torch's, if those can be trusted."""

    space: Space
    knobs: Knobs
    timing: tuple[float, ...] = ()


@dataclass(frozen=True)
class Selection:
    """A selection has a candidate for each size of an operator. They have one weight layout if the operator shares one.

    Attributes:
        hardware, threads: What the candidates were tuned for.
        fallback: Why these are not this machine's tuned candidates, or None if they are.
    """

    choices: Mapping[int, Choice]
    hardware: str
    threads: int
    fallback: str | None = None


def host_key(target: str = "cpu") -> str:
    """Return the name that records give this machine."""
    return hardware_key(targets.here(target).to_dict())


def thread_distance(tuned: int, wanted: int) -> tuple[float, int]:
    """Return a key that sorts thread counts by nearness. A tie goes to the larger, which can use every thread."""
    return round(abs(math.log(tuned / wanted)), 9), -tuned


def select(
    op: Operator, db: Path, threads: int, fallback: bool, target: str = "cpu", machine: Hardware | None = None
) -> Selection:
    """Return the best candidates that `db` has for this machine, or for `machine` if that is given.

    Raises:
        NotTuned: A size has no record for the machine, and `fallback` is false.
    """
    here = machine or targets.here(target)
    host = hardware_key(here.to_dict())
    op = op.nearest(functools.partial(_operators, db, host), math.inf if fallback else 1)
    selections, unusable = _recorded_selections(op, db, here) if db.exists() else ([], 0)

    def rank(selection: Selection) -> tuple[int, bool, tuple[float, int]]:
        return -len(selection.choices), selection.hardware != host, thread_distance(selection.threads, threads)

    best = min(selections, key=rank, default=Selection({}, host, threads))
    missing = [size for size in op.sizes if size not in best.choices]
    if not missing and best.hardware == host:
        return best

    if not db.exists():
        reason = f"there is no database at {db}"
    elif not selections:
        reason = f"{db} has no working record of {op} for {host}"
        if unusable:
            reason += f" ({unusable} were passed over: for other instructions, or with knobs outside the space)"
    elif best.hardware != host:
        reason = f"{db} has {op} tuned for {best.hardware}, not for {host}"
    else:
        reason = f"{db} has no record of {op} at size {', '.join(map(str, missing))}"
    if not fallback:
        raise NotTuned(f"{reason}; tune it, or pass fallback=True")

    choices = dict(best.choices)
    hardware = next((choice.space.workload.hardware for choice in choices.values()), here)
    choices |= {size: default(op, size, hardware, best.threads, db) for size in missing}
    using = "the default schedule" if missing else "those records"
    return Selection(choices, best.hardware, best.threads, f"{reason}; using {using}")


def default(op: Operator, size: int, hardware: Hardware, threads: int, db: Path | None = None) -> Choice:
    """Guess a candidate with no measurement, from the analytic model and the winners of similar shapes in `db`."""
    from tilewright.cost_model.neighbourhood import Neighbourhood
    from tilewright.serving.guesses import remembered_guess

    space, winners = registry.space_of(Workload(op, size, hardware, threads)), []
    if db and db.exists():
        with Store(db) as database:
            winners = list(itertools.islice(Neighbourhood(database).winners(space), _WINNERS))
    return Choice(space, remembered_guess(space, is_cold(op, size, "auto", hardware.gpu), winners))


def tuned_here(db: Path, target: str = "cpu") -> list[tuple[str | None, Operator]]:
    """Return each operator that has a working record for this machine, with its name."""
    host = host_key(target)
    with Store(db) as database:
        best = [record for record in database.best() if record.key.hardware == host]
    names = {choice.space.workload.op: record.name for record in best if (choice := choice_of(record))}
    return [(name, op) for op, name in names.items()]


def _operators(db: Path, hardware: str) -> list[dict[str, object]]:
    if not db.exists():
        return []
    with Store(db) as database:
        return database.operators(hardware)


def _recorded_selections(op: Operator, db: Path, here: Hardware) -> tuple[list[Selection], int]:
    """Return the best records that can run here for each machine, thread count and layout, and how many cannot."""
    groups: dict[tuple[str, int, Hashable], dict[int, Choice]] = defaultdict(dict)
    unusable, spaces = 0, functools.cache(registry.space_of)
    with Store(db) as database:
        for key in database.keys_of(op.key):
            for record in history.standings(database, key):
                choice = choice_of(record, op, spaces)
                if choice is None or record.key != key or not choice.space.flags(choice.knobs) <= here.flags:
                    unusable += 1
                    continue
                layout = op.shares_layout and tuple(choice.space.layouts(choice.knobs).items())
                groups[key.hardware, key.threads, layout].setdefault(key.size, choice)
    return [Selection(choices, hardware, threads) for (hardware, threads, _), choices in groups.items()], unusable


def choice_of(record: Record, op: Operator | None = None, spaces: registry.Spaces = registry.space_of) -> Choice | None:
    """Return the candidate that a record's knobs stand for in this release, or None if there is none."""
    try:
        space = registry.space_of_record(record, op, spaces)
    except InputError:
        return None
    knobs = migrations.candidate(space, record.knobs, record.knobs_version)
    return None if knobs is None else Choice(space, knobs, _timing(record))


def _timing(record: Record) -> tuple[float, ...]:
    """Return the record's seconds and torch's, or nothing if noise could explain a loss.

    A model uses them to leave a step to torch where torch is faster.
    """
    ours, baseline = record.seconds, record.baseline_seconds
    if record.disturbed or not (ours and baseline):
        return ()
    surely_slower = len(record.samples) >= _FEWEST_SAMPLES and ours * (1 - (record.spread or 0)) > baseline
    return (ours, baseline) if ours <= baseline or surely_slower else ()
