"""One time budget over a model's operators. It goes where the most time can be saved."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.records import Record
from tilewright.search.session import Job, Session

# What a search may still gain, as a share of the kernel's time: that of its distance from the machine's limit.
_LEAST_GAIN, _MOST_GAIN = 0.05, 0.4
# A search that could save less than this share of the model's time is not made.
_WORTHWHILE = 0.0005
_SHORTEST_SEARCH = 3.0


def spend(session: Session, calls: Mapping[Job, int]) -> None:
    """`calls` says how often a request runs each job, the dearest in torch first. Every job first gets
    one working kernel, so that a short budget still covers the model."""
    session.search(dict.fromkeys(calls, 0))
    best = {job: record for job in calls if (record := session.best[job.op].get(job.size))}
    total = sum(calls[job] * _served(record) for job, record in best.items())
    stakes = {job: calls[job] * _saving(record) for job, record in best.items()}
    todo = sorted((job for job in stakes if stakes[job] >= _WORTHWHILE * total), key=stakes.__getitem__, reverse=True)
    # The gain of a search grows ever more slowly with its time, hence the root.
    session.search({job: stakes[job] ** 0.5 for job in todo}, _SHORTEST_SEARCH)


def _served(record: Record) -> float:
    return min(record.seconds or 0, record.baseline_seconds or 0)


def _saving(record: Record) -> float:
    """A kernel that is far behind torch has to catch up before it saves anything."""
    gain = min(max(1 - (record.roofline or 0), _LEAST_GAIN), _MOST_GAIN)
    return max(_served(record) - (record.seconds or 0) * (1 - gain), 0) + 1e-12
