"""Decides when a search with the default number of trials may stop early."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.records import Record
from tilewright.search_space.space import Space

# A search has stalled when this many trials in a row have improved on the best by less than this factor.
_PATIENCE, _GAIN = 20, 1.015
# A kernel at this share of the roofline ends the search. The limits are measured and so a little uncertain, which is
# why a few candidates are always tried.
_ROOFLINE, _FEWEST = 0.95, 8


def reason(space: Space, trials: Sequence[Record]) -> str | None:
    """Return the reason to stop, or None to go on. Only the trials decide, so a second run agrees with the first."""
    if len(trials) >= _PATIENCE and all(record.disturbed for record in trials[-_PATIENCE:]):
        return "the machine is busy"
    trials = [record for record in trials if not record.disturbed]
    best = max(trials, key=_gain, default=None)
    if best is None or not best.gain or len(trials) < _FEWEST:
        return None
    if (best.roofline or 0) >= _ROOFLINE and space.obeys_roofline(best.knobs):
        return "near the roofline"
    earlier_gain = max(map(_gain, trials[:-_PATIENCE]), default=0)
    return "stalled" if best.gain < _GAIN * earlier_gain else None


def _gain(record: Record) -> float:
    return record.gain or 0
