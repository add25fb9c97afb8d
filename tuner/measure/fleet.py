"""The machines that a tuning run measures on: this one alone, or the nodes of a cluster."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.measure import pool
from tilewright.measure.station import Order, Outcome, Station, Task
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
    """The task's machine went away, which says nothing about its candidates."""


class Fleet(Protocol):
    """A node has one task at a time. One that is lost for good leaves `nodes`."""

    @property
    def nodes(self) -> Sequence[Node]: ...

    def submit(self, node: Node, order: Order, task: Task, deadline: float) -> None: ...

    def collect(self) -> tuple[Node, Iterator[list[Outcome]]]:
        """Wait for any task. Its outcomes raise what the task raised, or `NodeLost`."""


class Local:
    """A task runs while its outcomes are read, so each is committed as soon as it is measured."""

    def __init__(self, station: Station, node: Node) -> None:
        self._station = station
        self.nodes: Sequence[Node] = [node]

    def submit(self, node: Node, order: Order, task: Task, deadline: float) -> None:
        def outcomes() -> Iterator[list[Outcome]]:
            yield from self._station.perform(order, task, deadline)

        self._outcomes = outcomes()

    def collect(self) -> tuple[Node, Iterator[list[Outcome]]]:
        return self.nodes[0], self._outcomes


@contextlib.contextmanager
def local(threads: int | None, target: str) -> Iterator[Fleet]:
    with pool.workers() as workers, contextlib.closing(Station(workers)) as station:
        workers.start(len(workers.builders))
        hardware = workers.hardware(target)
        toolchain.require(hardware.gpu)
        yield Local(station, Node("this machine", hardware, pool.thread_count(threads, target), len(workers.builders)))
