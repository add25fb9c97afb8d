"""Finds the workloads in a database that resemble a given one, so that a search can learn from their records."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.cost_model.training_sets import TrainingSet, training_sets_of
from tilewright.errors import InputError
from tilewright.migrations.knobs import current_records, migrated
from tilewright.ops import registry
from tilewright.records import Record
from tilewright.records.record import Key
from tilewright.records.store.store import Store
from tilewright.search_space.space import Knobs, Space

# A distance of 1 is one doubling of one extent. These are the distances for a field that differs in more than its
# numbers, for another operator family, and for another machine.
_OTHER_WORD, _OTHER_FAMILY, _OTHER_MACHINE = 1.5, 6, 4
# At this distance a workload's trials count half.
_HALF_WEIGHT = 6
# These limits bound the time that a large database adds to a search.
_MOST_WORKLOADS, _MOST_TRIALS = 64, 3000
# The best of fewer trials is little more than the prior's own guess.
_FEWEST_TRIALS = 4
_NUMBER = re.compile(r"\d{1,18}", re.ASCII)


@dataclass(frozen=True)
class Winner:
    """Another workload's best knobs, as the nearest candidate in this workload's space, and that workload's
    distance."""

    knobs: Knobs
    distance: float


class Neighbourhood:
    """Reads the records of similar workloads. It caches them, so call `forget` when a workload gains records."""

    def __init__(self, database: Store) -> None:
        self._database = database
        self._training_sets: dict[Key, list[TrainingSet]] = {}

    def forget(self, key: Key) -> None:
        self._training_sets.pop(key, None)

    def training_sets(self, space: Space) -> list[TrainingSet]:
        """Return the trials of the most similar workloads, weighted by their similarity."""
        weighted, trials = [], 0
        for distance, key in self._nearest(space):
            if key not in self._training_sets:
                self._training_sets[key] = _training_sets_in(self._database.history(key))
            for training_set in self._training_sets[key]:
                weighted.append(dataclasses.replace(training_set, weight=1 / (1 + (distance / _HALF_WEIGHT) ** 2)))
                trials += len(training_set.times)
            if trials >= _MOST_TRIALS:
                break
        return weighted

    def winners(self, space: Space) -> Iterator[Winner]:
        """Yield the best candidates of similar workloads, the most similar first."""
        for distance, key in self._nearest(space):
            if self._database.count(key) >= _FEWEST_TRIALS:
                for best in self._database.standings(key)[:1]:
                    knobs = migrated(type(space), best.knobs, best.knobs_version).knobs
                    if (nearest := space.nearest(knobs)).keys() == knobs.keys():
                        yield Winner(nearest, distance)

    def _nearest(self, space: Space) -> list[tuple[float, Key]]:
        """Return the nearest workloads with the same kind of space and instruction set, each with its distance."""
        workload_key, isa = registry.key_of(space.workload), space.workload.hardware.isa
        keys = (key for key in self._database.keys_on(isa) if key != workload_key)
        distances = ((distance(workload_key, key), key) for key in keys if _related(workload_key, key))
        return sorted(distances, key=lambda pair: pair[0])[:_MOST_WORKLOADS]


def distance(one: Key, other: Key) -> float:
    """Return how much two workloads differ.

    Each number in the two operators adds the doublings between its two values. Any other difference adds a constant.
    """
    fields, others = _fields(one), _fields(other)
    total = _doublings(one.size, other.size) + 2 * _doublings(one.threads, other.threads)
    if one.hardware != other.hardware:
        total += _OTHER_MACHINE
    if fields["family"] != others["family"]:
        return total + _OTHER_FAMILY
    for name in sorted(fields.keys() | others.keys()):
        words, numbers = fields.get(name, ("", ()))
        other_words, other_numbers = others.get(name, ("", ()))
        total += sum(map(_doublings, numbers, other_numbers)) if words == other_words else _OTHER_WORD
    return total


@functools.lru_cache(maxsize=1 << 16)
def _fields(key: Key) -> Mapping[str, tuple[str, tuple[int, ...]]]:
    """Split each field of the key's operator into its text without the numbers, and the numbers.

    A dynamic extent is replaced by the key's size.
    """
    try:
        fields: dict[str, object] = dict(json.loads(key.operator))
    except (TypeError, ValueError, RecursionError):  # `records check` reports such damage
        return {"family": ("", ())}
    texts = {
        name: str(key.size if isinstance(value, list) else value) for name, value in fields.items() if name != "digest"
    }
    split = {name: (_NUMBER.sub("#", text), tuple(map(int, _NUMBER.findall(text)))) for name, text in texts.items()}
    return {**split, "family": (str(fields.get("family")), ())}


def _related(one: Key, other: Key) -> bool:
    """Return whether the operators of two keys have the same kind of search space."""
    families = [registry.FAMILIES.get(_fields(key)["family"][0]) for key in (one, other)]
    return len({family and family.cpu.space for family in families}) == 1


def _doublings(one: int, other: int) -> float:
    return abs(math.log2((one + 1) / (other + 1)))


def _training_sets_in(history: list[Record]) -> list[TrainingSet]:
    if len(history) < _FEWEST_TRIALS:
        return []
    try:
        space = registry.space_of_record(history[-1])
        return training_sets_of(space, current_records(space, history))
    except InputError:  # The operator is from a later release, or was altered.
        return []
