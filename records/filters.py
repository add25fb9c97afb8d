"""The filter that selects records in queries, reports and exports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.records.record import STAGES, STATUSES, Record, Run, hardware_key


@dataclass(frozen=True, kw_only=True)
class Filter:
    """A set of conditions on records. A record matches if it meets every condition that is not None.

    Attributes:
        operator: An operator family, such as "linear".
        shape: Extents by name, such as {"m": 1, "k": 768}. A dynamic extent is compared with the record's size.
        hardware: A part of the CPU's model name or instruction set, in any letter case.
        status: A status, or "failed" for every status but "ok".
        run: The start of a run's id.
        name: A part of the record's name, in any letter case.
    """

    operator: str | None = None
    shape: Mapping[str, int] | None = None
    dtype: str | None = None
    hardware: str | None = None
    threads: int | None = None
    status: str | None = None
    stage: str | None = None
    run: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kind = {"shape": Mapping, "threads": int}.get(name, str)
            if value is not None and not isinstance(value, kind):
                raise InputError(f"the filter {name} must be a {kind.__name__}, not {value!r}")
        for name, choices in (("status", (*STATUSES, "failed")), ("stage", STAGES)):
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")

    @property
    def statuses(self) -> tuple[str, ...]:
        """The statuses that a matching record may have."""
        if self.status == "failed":
            return tuple(status for status in STATUSES if status != "ok")
        return STATUSES if self.status is None else (self.status,)

    @property
    def stages(self) -> tuple[str, ...]:
        """The stages that a matching record may have."""
        return STAGES if self.stage is None else (self.stage,)

    def matches(self, record: Record) -> bool:
        return record.status in self.statuses and record.stage in self.stages and self.admits(record)

    def admits(self, run: Run) -> bool:
        """Return whether a run meets every condition other than status and stage."""

        def extent(name: str) -> object:
            value = run.operator.get(name)
            return run.size if isinstance(value, list) else value

        return (
            self.operator in (None, run.operator["family"])
            and self.dtype in (None, run.operator.get("dtype"))
            and all(extent(name) == value for name, value in (self.shape or {}).items())
            and self.admits_machine(hardware_key(run.hardware), run.threads)
            and (self.name or "").casefold() in (run.name or "").casefold()
            and run.run.startswith(self.run or "")
        )

    def admits_machine(self, hardware: str, threads: int) -> bool:
        """Return whether a hardware key and a thread count meet the conditions on them."""
        return self.threads in (None, threads) and (self.hardware or "").casefold() in hardware.casefold()


EVERYTHING = Filter()
