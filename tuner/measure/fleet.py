"""The machines that a tuning run measures on: this one alone, or the nodes of a cluster."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.measure import pool
from tilewright.measure.worker import Batch, Job, Outcome, Worker
from tilewright.runtime import toolchain
from tilewright.search_space.hardware import Hardware


@dataclass(frozen=True)
class Node:
    """A machine of the fleet, with the thread count of its kernels and the number of its builder processes."""

    name: str
    hardware: Hardware
    threads: int
    builders: int

    @property
    def kind(self) -> tuple[Hardware, int]:
        """A value that is equal for nodes with the same spaces and record keys. Such nodes can share a search."""
        return dataclasses.replace(self.hardware, l3=1, cores=1), self.threads


class NodeLost(Exception):
    """Raised when a batch's machine goes away, which says nothing about the batch's candidates."""


class Fleet(Protocol):
    """A set of machines that measure batches, each one batch at a time. A node that is lost for good leaves `nodes`."""

    @property
    def nodes(self) -> Sequence[Node]: ...

    def submit(self, node: Node, job: Job, batch: Batch, deadline: float) -> None: ...

    def collect(self) -> tuple[Node, Iterator[list[Outcome]]]:
        """Wait for any batch, and return its node and outcomes.

        Iterating raises what the batch raised, or `NodeLost`.
        """


class LocalFleet:
    """A fleet of this machine alone. A batch runs as its outcomes are read, so each is stored once it is measured."""

    def __init__(self, worker: Worker, node: Node) -> None:
        self._worker = worker
        self.nodes: Sequence[Node] = [node]

    def submit(self, node: Node, job: Job, batch: Batch, deadline: float) -> None:
        def outcomes() -> Iterator[list[Outcome]]:
            yield from self._worker.perform(job, batch, deadline)

        self._outcomes = outcomes()

    def collect(self) -> tuple[Node, Iterator[list[Outcome]]]:
        return self.nodes[0], self._outcomes


@contextlib.contextmanager
def local(threads: int | None, target: str) -> Iterator[Fleet]:
    """Start the helper processes, and provide a fleet of this machine alone."""
    with pool.processes() as processes, contextlib.closing(Worker(processes)) as worker:
        processes.start(len(processes.builders))
        hardware = processes.hardware(target)
        toolchain.require(hardware.gpu)
        yield LocalFleet(
            worker, Node("this machine", hardware, pool.thread_count(threads, target), len(processes.builders))
        )
