"""Runs the searches of one tuning run. The session keeps every machine busy, and is the only writer of the database."""

from __future__ import annotations

import secrets
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.cost_model.neighbourhood import Neighbourhood
from tilewright.errors import InputError, TuningError
from tilewright.measure.fleet import Fleet, Node, NodeLost
from tilewright.measure.process import OutOfTime
from tilewright.measure.worker import Batch, Job, Outcome
from tilewright.ops import history, registry
from tilewright.records import Record
from tilewright.records.record import hardware_key
from tilewright.records.store.store import Store
from tilewright.search.options import DEFAULT_TRIALS, Options, Result
from tilewright.search_space.hardware import detect
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Space, Workload

if TYPE_CHECKING:
    from tilewright.search.display import Progress
    from tilewright.search.loop import Search


@dataclass(frozen=True)
class TuningTask:
    """An operator to tune at one size. `inputs_file` holds the caller's tensors to time on, if there are any."""

    op: Operator
    size: int
    name: str | None
    weights: str
    inputs_file: str | None = None


class _NodeGroup:
    """The searches on all machines of one kind.

    Each kind has a run id of its own, so that its times are never compared with another kind's.

    Attributes:
        example: Any one node of this kind.
        waiting: The tasks that have not begun, with the next one last.
        open: The searches that have begun and not ended, each with its task.
    """

    def __init__(self, example: Node) -> None:
        self.example, self.run = example, secrets.token_hex(6)
        self.hardware = hardware_key(example.hardware.to_dict())
        self.waiting: list[TuningTask] = []
        self.open: dict[Search, TuningTask] = {}
        self.best: dict[Operator, dict[int, Record]] = defaultdict(dict)

    def space_of(self, task: TuningTask) -> Space:
        return registry.space_of(Workload(task.op, task.size, self.example.hardware, self.example.threads))


class Session:
    """A tuning run on a fleet of machines.

    Attributes:
        best: The best record of each operator and size. It is for this machine's hardware if the fleet has that, and
            otherwise for the fleet's most common kind of machine.
        written: The records that were added for each operator.
        failures: The error message of each operator whose tuning failed.
    """

    def __init__(self, fleet: Fleet, database: Store, options: Options, progress: Progress, deadline: float) -> None:
        """Group the fleet's nodes by kind. This machine's hardware comes first, and then the commonest kind."""
        self.fleet, self.database, self.options = fleet, database, options
        self.progress, self.deadline = progress, deadline
        self._neighbourhood = Neighbourhood(database)
        local_hardware, kinds = hardware_key(detect().to_dict()), [node.kind for node in fleet.nodes]
        groups = {node.kind: _NodeGroup(node) for node in fleet.nodes}
        ordered = sorted(groups, key=lambda kind: (groups[kind].hardware != local_hardware, -kinds.count(kind)))
        self._groups: dict[Hashable, _NodeGroup] = {kind: groups[kind] for kind in ordered}
        first = groups[ordered[0]]
        self.best, self.threads, self.hardware = first.best, first.example.threads, first.example.hardware
        self.written: dict[Operator, list[Record]] = defaultdict(list)
        self.failures: dict[Operator, str] = {}
        self._batches: dict[Node, tuple[Search, Batch]] = {}  # What each busy node is working on.
        self._last_search: dict[Node, Search] = {}

    def result(self, op: Operator) -> Result:
        groups = [group for group in self._groups.values() if group.best.get(op)]
        by_size = [dict(sorted(group.best[op].items())) for group in groups]
        return Result(op, by_size[0], tuple(self.written[op]), tuple(by_size[1:]))

    def search(self, shares: Mapping[TuningTask, float], shortest: float = 0) -> None:
        """Search each task on each kind of machine, in the order given.

        The tasks divide the remaining time in proportion to their shares. A task with a share of 0 gets just one
        working kernel. No search is given fewer than `shortest` seconds.
        """
        self._shares, self._shortest = shares, shortest
        for group in self._groups.values():
            group.waiting = list(shares)[::-1]
        while True:
            for node in self.fleet.nodes:
                if node not in self._batches:
                    self._assign(node, self._groups[node.kind])
            if not self._batches:
                break
            self._collect(*self.fleet.collect())
        for group in self._groups.values():  # Work is left only where every machine was lost.
            for task in (*group.open.values(), *group.waiting):
                cause = f"every node with {group.hardware} was lost; the same command resumes"
                self.failures.setdefault(task.op, f"{task.op} is not finished: {cause}")
            group.open.clear()

    def _assign(self, node: Node, group: _NodeGroup) -> None:
        """Give an idle node a batch if there is one, and conclude the searches that turn out to be over."""
        nodes = sum(other.kind == node.kind for other in self.fleet.nodes)
        for search in self._searches_for(node, group, nodes):
            machines = max(nodes // (len(group.open) + len(group.waiting)), 1)
            if time.monotonic() >= self.deadline:
                search.abandon()
            if batch := search.next_batch(node.builders, machines):
                try:
                    self.fleet.submit(node, search.job, batch, self.deadline)
                except TuningError as error:
                    search.finish(batch)
                    self._fail(search, error)
                else:
                    self._batches[node], self._last_search[node] = (search, batch), search
                    return
            if not search.busy:
                self.written[search.space.workload.op] += search.written
                self._conclude(group, group.open.pop(search), search.space, search.trials)

    def _searches_for(self, node: Node, group: _NodeGroup, nodes: int) -> Iterator[Search]:
        """Yield the searches that a node could work on, in order of preference.

        A node stays with its last search, whose inputs it has ready. Next come searches that no node is working on, and
        then new ones. It helps other nodes only once all searches have begun.
        """
        idle = [search for search in group.open if not search.busy or search is self._last_search.get(node)]
        yield from sorted(idle, key=lambda search: search is not self._last_search.get(node))
        while group.waiting:
            task = group.waiting.pop()
            if time.monotonic() + self._shortest < self.deadline:
                yield self._begin(group, task, nodes)
            else:
                self._conclude(group, task, group.space_of(task), [])
        yield from sorted(group.open, key=lambda search: len(search.trials))

    def _begin(self, group: _NodeGroup, task: TuningTask, nodes: int) -> Search:
        """Start a task's search on a group of machines, with its share of the time that is left."""
        from tilewright.search.loop import Budget, Search  # XGBoost loads while the processes start

        options, share, seconds = self.options, self._shares[task], 0.0
        if share:
            unfinished = (task, *group.waiting, *group.open.values())
            portion = nodes * share / sum(self._shares[other] for other in unfinished)
            seconds = max(min(portion, 1) * (self.deadline - time.monotonic()), self._shortest)
        trials = DEFAULT_TRIALS if options.trials is None else int(options.trials)
        conditions = options.conditions(task.op, task.size, task.weights, task.inputs_file)
        job = Job(group.space_of(task), conditions, group.run, task.name, options.timeout)
        budget = Budget(trials, options.trials is None, seconds)
        search = Search(job, budget, self.database, self._neighbourhood, self.progress.advance)
        group.open[search] = task
        label = (task.name or str(task.op)) + (f" at {task.size}" if task.op.dynamic else "")
        label += f" on {group.hardware}" if len(self._groups) > 1 else ""
        self.progress.begin(search.key, label, len(search.trials), trials, len(group.waiting))
        return search

    def _collect(self, node: Node, outcomes: Iterator[list[Outcome]]) -> None:
        """Pass the outcomes of a node's batch to its search."""
        search, batch = self._batches.pop(node)
        try:
            try:
                for committed_together in outcomes:
                    search.accept(committed_together)
            except NodeLost as lost:
                return search.lose(batch, str(lost))
        except OutOfTime:
            search.abandon()
        except (InputError, TuningError) as error:
            self._fail(search, error)
        search.finish(batch)

    def _fail(self, search: Search, error: Exception) -> None:
        search.abandon()
        self.failures.setdefault(search.space.workload.op, str(error))

    def _conclude(self, group: _NodeGroup, task: TuningTask, space: Space, tried: list[Record]) -> None:
        """Note the best record of a task whose search has ended or was skipped, or else why it has none."""
        if best := next((record for record, _ in history.claims(self.database, space)), None):
            group.best[task.op][task.size] = best
        else:
            where = f" on {group.hardware}" if len(self._groups) > 1 else ""
            what = f"no kernel for {task.op}" + (f" at size {task.size}" if task.op.dynamic else "") + where
            self.failures.setdefault(task.op, f"{what}: {self._why_no_kernel(tried)}")

    def _why_no_kernel(self, tried: list[Record]) -> str:
        if tried and time.monotonic() < self.deadline:
            return f"all {len(tried)} candidates failed, the last with {tried[-1].status}: {tried[-1].log}"
        if self.options.trials == 0:
            return f"trials=0 allows no measurement, and {self.database.path} has no record of it"
        return f"time_limit={self.options.time_limit} ended before a working one was measured"
