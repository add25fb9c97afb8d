"""Turns what a bench measured into records."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.measure import binaries
from tilewright.measure.bench import Bench, Rejected
from tilewright.records import Record
from tilewright.records.record import DISTURBED, Run, now
from tilewright.search_space.space import Knobs


@dataclass
class Recorder:
    """Makes the records of one search, which share the fields of a `Run`."""

    bench: Bench
    run: str
    name: str | None

    def timed(
        self,
        stage: str,
        knobs: Knobs,
        seconds: float,
        samples: Sequence[float],
        baseline: float,
        error: float,
        disturbance: str | None,
    ) -> Record:
        """Return the record of a candidate that was timed. `baseline` is torch's time in seconds."""
        return Record(
            **vars(self._run),
            created=now(),
            stage=stage,
            status="ok",
            knobs=knobs,
            seconds=rounded(seconds),
            samples=tuple(map(rounded, samples)),
            baseline_seconds=rounded(baseline),
            error=rounded(error),
            log=DISTURBED + disturbance if disturbance else self.bench.report(knobs),
        )

    def failed(self, stage: str, knobs: Knobs, rejected: Rejected) -> Record:
        """Return the record of a candidate that was rejected."""
        return Record(
            **vars(self._run), created=now(), stage=stage, status=rejected.status, knobs=knobs, log=rejected.log
        )

    @functools.cached_property
    def _run(self) -> Run:
        """Return the description of the run, which all of its records share."""
        space = self.bench.space
        limits = self.bench.limits()
        peak, bandwidth = map(rounded, limits) if limits else (None, None)
        workload = space.workload
        return Run(
            run=self.run,
            name=self.name,
            operator=workload.op.to_dict(),
            size=workload.size,
            hardware=workload.hardware.to_dict(),
            threads=workload.threads,
            knobs_version=space.version,
            versions=binaries.versions(),
            cold=self.bench.conditions.cold,
            inputs=self.bench.conditions.inputs,
            flops=workload.op.flops(workload.size),
            bytes=workload.op.bytes(workload.size),
            peak_flops=peak,
            bandwidth=bandwidth,
        )


def rounded(value: float) -> float:
    """Round to five significant digits, which is more than any timing here has."""
    return float(f"{value:.5g}")
