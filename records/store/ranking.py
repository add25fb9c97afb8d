"""The rule for which record is the best."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from tilewright.records.record import Record


class Finalist(NamedTuple):
    """The few fields of a record that decide a final round."""

    id: str
    run: str
    candidate: tuple[int, str]
    seconds: float


Timed = TypeVar("Timed", Record, Finalist)


def winners(finals: Iterable[Timed]) -> list[Timed]:
    """Return the winners that are still unbeaten after the final rounds of one key. `finals` has the oldest first.

    Times from different runs are not comparable, so only a run's final round names a winner, and the winner stands
    until a later round times it again. A model's run has two rounds, and the later time counts.
    """
    rounds: dict[str, dict[tuple[int, str], Timed]] = {}
    for record in finals:
        rounds.setdefault(record.run, {})[record.candidate] = record
    standing: dict[tuple[int, str], Timed] = {}
    for contestants in rounds.values():
        for candidate in contestants:
            standing.pop(candidate, None)
        winner = min(contestants.values(), key=lambda record: (record.seconds, record.id))
        standing[winner.candidate] = winner
    return list(standing.values())


def strongest_first(records: Iterable[Record]) -> list[Record]:
    """Sort records by their gain over the baseline of their own run, highest first.

    This ranks winners that were never timed side by side, as happens after a merge.
    """
    return sorted(records, key=lambda record: (-(record.gain or 0), record.id))
