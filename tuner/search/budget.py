"""Divides one time budget among a model's operators, in favour of those where the most time can be saved."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from tilewright.records import Record
from tilewright.search.session import Session, TuningTask

# A search is expected to close the kernel's gap to the roofline, but within these bounds on the share of its time.
_LEAST_GAIN, _MOST_GAIN = 0.05, 0.4
# A search is skipped if it could save less than this share of the model's time.
_WORTHWHILE = 0.0005
_SHORTEST_SEARCH = 3.0


def spend(session: Session, calls: Mapping[TuningTask, int]) -> None:
    """Tune a model's tasks until the session's deadline.

    `calls` says how often a request runs each task, and lists the slowest in torch first. Every task first gets one
    working kernel, so that even a short budget covers the whole model.
    """
    session.search(dict.fromkeys(calls, 0))
    best = {task: record for task in calls if (record := session.best[task.op].get(task.size))}
    total = sum(calls[task] * _served_seconds(record) for task, record in best.items())
    savings = {task: calls[task] * _expected_saving(record) for task, record in best.items()}
    worthwhile = [task for task in savings if savings[task] >= _WORTHWHILE * total]
    worthwhile.sort(key=savings.__getitem__, reverse=True)
    # A search has diminishing returns, so its share of the time grows with the square root of the saving.
    session.search({task: savings[task] ** 0.5 for task in worthwhile}, _SHORTEST_SEARCH)


def make_progress(session: Session, tasks: Iterable[TuningTask]) -> None:
    """Go past the deadline to get one working kernel, if the run has measured none.

    Otherwise a time limit that is shorter than the first measurement would leave every repeated run where it began.
    """
    deadline, session.deadline = session.deadline, math.inf
    for task in tasks:
        if any(record.status == "ok" for records in session.written.values() for record in records):
            break
        if task.size not in session.best[task.op]:
            session.failures.pop(task.op, None)
            session.search({task: 0})
    session.deadline = deadline


def _served_seconds(record: Record) -> float:
    """Return the time that the model spends on one call: the kernel's time, or torch's if that is less."""
    return min(record.seconds or 0, record.baseline_seconds or 0)


def _expected_saving(record: Record) -> float:
    """Return the seconds per call that a search may save. A kernel saves nothing until it catches up with torch."""
    gain = min(max(1 - (record.roofline or 0), _LEAST_GAIN), _MOST_GAIN)
    return max(_served_seconds(record) - (record.seconds or 0) * (1 - gain), 0) + 1e-12
