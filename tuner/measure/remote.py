"""The worker that runs on another machine, and the messages that are exchanged with it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import Error, InputError, TuningError
from tilewright.measure import binaries, pool
from tilewright.measure.conditions import Conditions
from tilewright.measure.fleet import Node
from tilewright.measure.process import OutOfTime
from tilewright.measure.worker import Batch, Job, Outcome, Worker
from tilewright.ops import registry
from tilewright.runtime import cache, targets, toolchain
from tilewright.search_space.space import Workload


@dataclass(frozen=True)
class PortableJob:
    """A job together with the content of its files, for a machine that does not share this one's disk."""

    operator: Mapping[str, Any]
    size: int
    conditions: Conditions
    run: str
    name: str | None
    timeout: float | None
    files: Mapping[str, bytes]

    @classmethod
    def of(cls, job: Job) -> PortableJob:
        workload = job.space.workload
        operator = workload.op.for_workers()
        paths = {"samples": operator.get("samples"), "inputs": job.conditions.file}
        files = {name: Path(path).read_bytes() for name, path in paths.items() if path}
        return cls(operator, workload.size, job.conditions, job.run, job.name, job.timeout, files)

    def unpack(self, node: Node, folder: Path) -> Job:
        """Write the files into `folder`, and return the job for the node's hardware and thread count."""
        paths = {name: str(folder / name) for name in self.files}
        for name, content in self.files.items():
            Path(paths[name]).write_bytes(content)
        operator = dict(self.operator)
        if "samples" in paths:
            operator["samples"] = paths["samples"]
        op = registry.operator_from(operator)
        space = registry.space_of(Workload(op, self.size, node.hardware, node.threads))
        conditions = dataclasses.replace(self.conditions, file=paths.get("inputs"))
        return Job(space, conditions, self.run, self.name, self.timeout)


@dataclass(frozen=True)
class Reply:
    """The outcomes of a batch, and the error that ended it early, if there was one."""

    outcomes: list[Outcome]
    error: Exception | None = None


class RemoteWorker:
    """The actor on a cluster's node.

    It drives that machine's own builder and runner processes, so a candidate that crashes does not kill the actor.
    """

    def join(self, name: str, cpus: int, threads: int | None, target: str, generator: str) -> Node:
        """Start the helper processes, and return a description of this machine."""
        if binaries.generator() != generator:
            raise TuningError("it has another release of Tilewright or TVM, whose knobs would mean other kernels")
        toolchain.require(targets.is_gpu(target))
        if threads is not None and pool.thread_count(threads, target) > cpus:
            raise InputError(f"it has {cpus} CPUs, fewer than threads={threads}")
        # The cluster sets this to the CPUs that were reserved, which may count each core twice.
        os.environ.pop("OMP_NUM_THREADS", None)
        self._open = contextlib.ExitStack()
        processes = self._open.enter_context(pool.processes())
        processes.start(len(processes.builders))
        self._folder = self._open.enter_context(cache.scratch())
        self._worker = self._open.enter_context(contextlib.closing(Worker(processes)))
        self._node = Node(
            name, processes.hardware(target), min(pool.thread_count(threads, target), cpus), len(processes.builders)
        )
        return self._node

    def perform(self, job: PortableJob | None, batch: Batch, seconds: float) -> Reply:
        """Measure a batch of `job`, or of the previous job if that is None. The whole run has `seconds` left."""
        outcomes: list[Outcome] = []
        try:
            if job:
                self._worker.close()
                self._job = job.unpack(self._node, self._folder)
            for new_outcomes in self._worker.perform(self._job, batch, time.monotonic() + seconds):
                outcomes += new_outcomes
        except (Error, OutOfTime) as error:
            return Reply(outcomes, error)
        return Reply(outcomes)

    def leave(self) -> None:
        self._open.close()
