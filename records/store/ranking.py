"""The rule for which record is the best."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from tilewright.records.record import Record


class Finalist(NamedTuple):
    """As much of a record as a final round needs."""

    id: str
    run: str
    candidate: tuple[int, str]
    seconds: float


Timed = TypeVar("Timed", Record, Finalist)


def winners(finals: Iterable[Timed]) -> list[Timed]:
    """Those who still stand after the final rounds of one key, given oldest first.

    Times from different runs are not comparable, so only a run's final round names a winner, and the
    winner stands until a later round times it again. A model's run has two rounds, and the later time counts.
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


def strongest_first(claims: Iterable[Record]) -> list[Record]:
    """Winners that never met, as after a merge, are ranked by their gain over their own run's baseline."""
    return sorted(claims, key=lambda record: (-(record.gain or 0), record.id))
