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
    name: str
    hardware: Hardware
    threads: int
    builders: int

    @property
    def kind(self) -> tuple[Hardware, int]:
        """Nodes of one kind have the same spaces and the same record keys, and share a search."""
        return dataclasses.replace(self.hardware, l3=1, cores=1), self.threads


class NodeLost(Exception):
    """The batch's machine went away, which says nothing about its candidates."""


class Fleet(Protocol):
    """A node has one batch at a time. One that is lost for good leaves `nodes`."""

    @property
    def nodes(self) -> Sequence[Node]: ...

    def submit(self, node: Node, job: Job, batch: Batch, deadline: float) -> None: ...

    def collect(self) -> tuple[Node, Iterator[list[Outcome]]]:
        """Wait for any batch. Its outcomes raise what the batch raised, or `NodeLost`."""


class Local:
    """A batch runs while its outcomes are read, so each is committed as soon as it is measured."""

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
    with pool.processes() as processes, contextlib.closing(Worker(processes)) as worker:
        processes.start(len(processes.builders))
        hardware = processes.hardware(target)
        toolchain.require(hardware.gpu)
        yield Local(worker, Node("this machine", hardware, pool.thread_count(threads, target), len(processes.builders)))
