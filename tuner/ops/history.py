"""This module reads a workload's records from a database, and migrates those of earlier versions on the way."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.migrations import knobs as migrations
from tilewright.ops import registry
from tilewright.records.record import Key, Record
from tilewright.records.store.store import Store
from tilewright.search_space.space import Knobs, Space


def current(database: Store, space: Space) -> list[Record]:
    """Return the records that time a kernel of this space, oldest first. Stale ones are left out."""
    return migrations.current_records(space, database.history(registry.key_of(space.workload)))


def standings(database: Store, key: Key) -> list[Record]:
    """Return the records with a claim to be the best, strongest first.

    The database ranks each version of the knobs below the next. Here only stale records lose their rank, so the winner
    of an earlier version's final round stands above trials that no final round has followed.
    """
    claims = database.standings(key)
    return sorted(claims, key=lambda record: (record.disturbed, is_stale(record), record.stage != "final"))


def claims(database: Store, space: Space) -> Iterator[tuple[Record, Knobs]]:
    """Yield each record of the standings that can be built, with the candidate to build for it."""
    for record in standings(database, registry.key_of(space.workload)):
        if (knobs := migrations.candidate(space, record.knobs, record.knobs_version)) is not None:
            yield record, knobs


def is_newer(record: Record) -> bool:
    """Return whether a later release wrote the record, so that its knobs mean nothing to this one."""
    space_type = registry.space_type(record)
    return space_type is None or record.knobs_version > space_type.version


def is_stale(record: Record) -> bool:
    """Return whether the record times a kernel of an earlier version whose schedule has since changed."""
    space_type = registry.space_type(record)
    if space_type is None or record.knobs_version >= space_type.version:
        return False
    return not migrations.migrated(space_type, record.knobs, record.knobs_version).same_kernel
