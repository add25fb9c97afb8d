"""The progress bar of a tuning run, and its closing tables."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import rich.progress
from rich.console import Console

from tilewright.records import Record, text
from tilewright.records.record import DISTURBED, Key
from tilewright.records.reports import columns, naming
from tilewright.search.options import Result

_RESULTS = columns.TableLayout(
    wrapped=("operator", "hardware"),
    clipped=("name",),
    optional=("GFLOP/s", "weights", "new trials", "torch", "failed", "name"),
)
_SKIPPED = columns.TableLayout(wrapped=("left to torch", "why"))


class Progress:
    """Shows the progress of a run: a bar for the latest search on a terminal, and a line per search in a log."""

    def __init__(self, enabled: bool) -> None:
        self._console = Console(stderr=True, quiet=not enabled, markup=False, emoji=False, highlight=False)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            auto_refresh=False,  # a drawing thread would disturb the timings
            transient=True,
            disable=not enabled or not (self._console.is_terminal or self._console.is_jupyter),
        )
        self._task = self._bar.add_task("starting", total=None, note="")
        self._gain = 0.0
        self._key: Key | None = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def begin(self, key: Key, label: str, done: int, trials: int, left: int) -> None:
        """Show a new search that has `done` of its `trials` already.

        `left` is the number of searches still to begin.
        """
        label = text.printable(label) + (f" ({left} more to come)" if left else "")
        self._key, self._gain = key, 0.0
        self._bar.reset(self._task, description=label, completed=done, total=max(trials, done), note="")
        if self._bar.disable:
            self._console.print(f"tuning {label}: {done} of {trials} trials are in the database", soft_wrap=True)

    def advance(self, record: Record) -> None:
        """Count a new record, if it is a trial of the search that is shown."""
        if record.stage == "trial" and record.key == self._key:
            self._gain = max(self._gain, record.trusted_gain or 0)
            status = "disturbed" if record.disturbed else record.status
            note = f"{self._gain:.2f}× torch" if self._gain else status
            self._bar.update(self._task, advance=1, note=note, refresh=True)


def warn_if_disturbed(records: Iterable[Record]) -> None:
    """Warn if any of these records was timed on a busy machine, and say how to repeat the timings."""
    timed = [record for record in records if record.status == "ok"]
    if disturbed := [record for record in timed if record.disturbed]:
        cause = disturbed[-1].log.removeprefix(DISTURBED).partition("\n")[0]
        remedy = "on a quiet machine, with no more threads than free CPUs"
        if os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive":
            remedy += " and without OMP_WAIT_POLICY=passive"
        warnings.warn(
            f"{len(disturbed)} of {len(timed)} timings were disturbed (of the last, {cause}), and may be far off. "
            f"They are marked, and never displace an undisturbed record. To repeat them, tune again {remedy}.",
            stacklevel=2,
        )


def print_summary(results: Sequence[Result], *, stderr: bool, skipped: Mapping[str, str] | None = None) -> None:
    """Print a table of the best kernels. `skipped` maps each step of a model that is left to torch to the reason."""
    rows = []
    for result in results:
        for size, best in (pair for by_size in (result.by_size, *result.others) for pair in by_size.items()):
            new = [record for record in result.records if record.stage == "trial" and record.key == best.key]
            rows.append(
                {
                    "name": best.name,
                    "operator": naming.in_words(best.operator, size),
                    "hardware": text.machine(best.key.hardware, best.threads) if result.others else None,
                    "new trials": len(new),
                    "failed": sum(record.status != "ok" for record in new) or None,
                    "weights": "cold" if best.cold else "warm",
                    "time": text.duration(best.seconds),
                    "GFLOP/s": f"{best.flops / (best.seconds or 1) / 1e9:.1f}",
                    "torch": text.duration(best.baseline_seconds),
                    "gain": text.times(best.trusted_gain),
                    "timing": "disturbed" if best.disturbed else None,
                }
            )
    columns.print_table(rows, _RESULTS, stderr=stderr)
    rows = [
        {"left to torch": naming.step_in_words(step), "why": reason.partition("\n")[0]}
        for step, reason in (skipped or {}).items()
    ]
    columns.print_table(rows, _SKIPPED, stderr=stderr)
