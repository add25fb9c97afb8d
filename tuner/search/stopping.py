"""When a search on the default budget has found what there is to find."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.records import Record
from tilewright.search_space.space import Space

# It has stalled when so many trials in a row have gained less than this.
_PATIENCE, _GAIN = 20, 1.015
# The limits are measured, and so a little uncertain: even at the roofline, a few others get their turn.
_ROOFLINE, _FEWEST = 0.95, 8


def reason(space: Space, trials: Sequence[Record]) -> str | None:
    """Why to stop, or None to go on. It depends on the trials alone, so a second run agrees with the first."""
    if len(trials) >= _PATIENCE and all(record.disturbed for record in trials[-_PATIENCE:]):
        return "the machine is busy"
    trials = [record for record in trials if not record.disturbed]
    best = max(trials, key=_gain, default=None)
    if best is None or not best.gain or len(trials) < _FEWEST:
        return None
    if (best.roofline or 0) >= _ROOFLINE and space.obeys_roofline(best.knobs):
        return "near the roofline"
    return "stalled" if best.gain < _GAIN * max(map(_gain, trials[:-_PATIENCE]), default=0) else None


def _gain(record: Record) -> float:
    return record.gain or 0
