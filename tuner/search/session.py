"""One tuning run: it keeps every machine of a fleet busy with searches, and alone writes the database."""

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
    """An operator at one size. `given` is a file of the caller's tensors."""

    op: Operator
    size: int
    name: str | None
    weights: str
    given: str | None = None


class _Lane:
    """The searches of one kind of machine. It is a run of its own, so its times never meet another kind's."""

    def __init__(self, example: Node) -> None:
        self.example, self.run = example, secrets.token_hex(6)
        self.hardware = hardware_key(example.hardware.to_dict())
        self.waiting: list[TuningTask] = []
        self.open: dict[Search, TuningTask] = {}
        self.best: dict[Operator, dict[int, Record]] = defaultdict(dict)

    def space_of(self, task: TuningTask) -> Space:
        return registry.space_of(Workload(task.op, task.size, self.example.hardware, self.example.threads))


class Session:
    """`best` is of this machine's hardware if the fleet has it, or else of the kind that it has most of."""

    def __init__(self, fleet: Fleet, database: Store, options: Options, progress: Progress, deadline: float) -> None:
        self.fleet, self.database, self.options = fleet, database, options
        self.progress, self.deadline = progress, deadline
        self._neighbourhood = Neighbourhood(database)
        own, kinds = hardware_key(detect().to_dict()), [node.kind for node in fleet.nodes]
        lanes = {node.kind: _Lane(node) for node in fleet.nodes}
        ordered = sorted(lanes, key=lambda kind: (lanes[kind].hardware != own, -kinds.count(kind)))
        self._lanes: dict[Hashable, _Lane] = {kind: lanes[kind] for kind in ordered}
        first = lanes[ordered[0]]
        self.best, self.threads, self.hardware = first.best, first.example.threads, first.example.hardware
        self.written: dict[Operator, list[Record]] = defaultdict(list)
        self.failures: dict[Operator, str] = {}
        self._batches: dict[Node, tuple[Search, Batch]] = {}
        self._last: dict[Node, Search] = {}

    def result(self, op: Operator) -> Result:
        lanes = [lane for lane in self._lanes.values() if lane.best.get(op)]
        by_size = [dict(sorted(lane.best[op].items())) for lane in lanes]
        return Result(op, by_size[0], tuple(self.written[op]), tuple(by_size[1:]))

    def search(self, shares: Mapping[TuningTask, float], shortest: float = 0) -> None:
        """Search each task on each kind of machine, in this order. They divide the time that is left in proportion to
        their shares; with a share of 0 a task gets just one working kernel. No search is shorter than `shortest`."""
        self._shares, self._shortest = shares, shortest
        for lane in self._lanes.values():
            lane.waiting = list(shares)[::-1]
        while True:
            for node in self.fleet.nodes:
                if node not in self._batches:
                    self._employ(node, self._lanes[node.kind])
            if not self._batches:
                break
            self._collect(*self.fleet.collect())
        for lane in self._lanes.values():  # only one with no machine left has work left
            for task in (*lane.open.values(), *lane.waiting):
                cause = f"every node with {lane.hardware} was lost; the same command resumes"
                self.failures.setdefault(task.op, f"{task.op} is not finished: {cause}")
            lane.open.clear()

    def _employ(self, node: Node, lane: _Lane) -> None:
        """A node stays with its search, whose inputs it has ready. It helps with others once all have begun."""
        nodes = sum(each.kind == node.kind for each in self.fleet.nodes)
        for search in self._offers(node, lane, nodes):
            sharing = max(nodes // (len(lane.open) + len(lane.waiting)), 1)
            if time.monotonic() >= self.deadline:
                search.abandon()
            if batch := search.next_batch(node.builders, sharing):
                try:
                    self.fleet.submit(node, search.job, batch, self.deadline)
                except TuningError as error:
                    search.finish(batch)
                    self._fail(search, error)
                else:
                    self._batches[node], self._last[node] = (search, batch), search
                    return
            if not search.busy:
                self.written[search.space.workload.op] += search.written
                self._conclude(lane, lane.open.pop(search), search.space, search.trials)

    def _offers(self, node: Node, lane: _Lane, nodes: int) -> Iterator[Search]:
        idle = [search for search in lane.open if not search.busy or search is self._last.get(node)]
        yield from sorted(idle, key=lambda search: search is not self._last.get(node))
        while lane.waiting:
            task = lane.waiting.pop()
            if time.monotonic() + self._shortest < self.deadline:
                yield self._begin(lane, task, nodes)
            else:
                self._conclude(lane, task, lane.space_of(task), [])
        yield from sorted(lane.open, key=lambda search: len(search.trials))

    def _begin(self, lane: _Lane, task: TuningTask, nodes: int) -> Search:
        from tilewright.search.loop import Budget, Search  # XGBoost loads while the processes start

        options, share = self.options, self._shares[task]
        portion = share and nodes * share / sum(self._shares[j] for j in (task, *lane.waiting, *lane.open.values()))
        seconds = portion and max(min(portion, 1) * (self.deadline - time.monotonic()), self._shortest)
        trials = DEFAULT_TRIALS if options.trials is None else int(options.trials)
        conditions = options.conditions(task.op, task.size, task.weights, task.given)
        job = Job(lane.space_of(task), conditions, lane.run, task.name, options.timeout)
        budget = Budget(trials, options.trials is None, seconds)
        search = Search(job, budget, self.database, self._neighbourhood, self.progress.advance)
        lane.open[search] = task
        label = (task.name or str(task.op)) + (f" at {task.size}" if task.op.dynamic else "")
        label += f" on {lane.hardware}" if len(self._lanes) > 1 else ""
        self.progress.begin(search.key, label, len(search.trials), trials, len(lane.waiting))
        return search

    def _collect(self, node: Node, outcomes: Iterator[list[Outcome]]) -> None:
        search, batch = self._batches.pop(node)
        try:
            try:
                for each in outcomes:
                    search.accept(each)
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

    def _conclude(self, lane: _Lane, task: TuningTask, space: Space, tried: list[Record]) -> None:
        if best := next((record for record, _ in history.claims(self.database, space)), None):
            lane.best[task.op][task.size] = best
        else:
            where = f" on {lane.hardware}" if len(self._lanes) > 1 else ""
            what = f"no kernel for {task.op}" + (f" at size {task.size}" if task.op.dynamic else "") + where
            self.failures.setdefault(task.op, f"{what}: {self._why_none(tried)}")

    def _why_none(self, tried: list[Record]) -> str:
        if tried and time.monotonic() < self.deadline:
            return f"all {len(tried)} candidates failed, the last with {tried[-1].status}: {tried[-1].log}"
        if self.options.trials == 0:
            return f"trials=0 allows no measurement, and {self.database.path} has no record of it"
        return f"time_limit={self.options.time_limit} ended before a working one was measured"
