"""Uses the nodes of a running Ray cluster as a fleet. Only this module imports Ray, and it never starts a cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
import re
import socket
import time
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tilewright.errors import Error, InputError, TuningError
from tilewright.measure import binaries
from tilewright.measure.bench import confirm, scheduled_source
from tilewright.measure.fleet import Node, NodeLost
from tilewright.measure.remote import PortableJob, RemoteWorker
from tilewright.measure.worker import Batch, Job, Outcome
from tilewright.runtime import targets
from tilewright.search_space.operators.programs import Scheduled
from tilewright.search_space.space import identity

_ADDRESS = re.compile(r"(?:ray://)?(?P<host>\[[0-9a-fA-F:]+\]|[\w.-]+):(?P<port>\d{1,5})", re.ASCII)
_CONNECT_SECONDS = 10
_JOIN_ATTEMPTS = 3
# A node that is busy with other work is waited for this long, but only briefly once another is ready.
_JOIN_SECONDS, _GRACE_SECONDS = 300, 30
_LEAVE_SECONDS = 5
_RESTARTS = 2


def checked_address(address: object) -> str:
    """Return the `ray` argument, or raise if it is neither a cluster's address nor "auto"."""
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if address != "auto" and not (match and 0 < int(match["port"]) < 65536):
        raise InputError(f"ray must be a running cluster's HOST:PORT or ray://HOST:PORT, or auto; not {address!r}")
    return str(address)


@contextlib.contextmanager
def connect(address: str, threads: int | None, target: str, deadline: float) -> Iterator[RayFleet]:
    """Provide a fleet of the cluster's nodes. A program that has already joined a cluster keeps that connection."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise Error('tuning on a cluster needs Ray: run pip install ".[ray]" in the clone') from None
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            _check_reachable(address)
            _join(ray, address)
            stack.callback(ray.shutdown)
        fleet = stack.enter_context(contextlib.closing(RayFleet(ray, threads, target)))
        fleet.gather(deadline)
        yield fleet


def _join(ray: ModuleType, address: str) -> None:
    """Connect this process to the cluster.

    For a ray:// address, the head node forks a server for each client. gRPC's fork handlers crash a few in a hundred
    of those, and Ray then aborts the connection. A new attempt gets a new server.
    """
    for attempt in range(1, _JOIN_ATTEMPTS + 1):
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            return
        except (ConnectionError, RuntimeError, ValueError) as error:
            if not isinstance(error, ConnectionAbortedError) or attempt == _JOIN_ATTEMPTS:
                raise TuningError(f"cannot join the Ray cluster at {address}: {error}") from None
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Raise if nothing listens at the address. Ray itself would keep trying a closed port for many minutes."""
    if match := _ADDRESS.fullmatch(address):
        try:
            socket.create_connection((match["host"].strip("[]"), int(match["port"])), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise TuningError(f"no Ray cluster answers at {address}: {error}") from None


@dataclass
class _Member:
    """A node of the cluster, or one GPU of a node, with the Ray actor that measures there.

    Attributes:
        id: Ray's id of the node.
        node: The member as a node of the fleet, or None if it has not joined or was lost.
        job: The job that the actor has open, which need not be sent again.
    """

    id: str
    name: str
    cpus: float
    actor: Any = None
    node: Node | None = None
    job: Job | None = None
    restarts: int = 0


class RayFleet:
    """A fleet with one Ray actor on each node, which reserves all the node's CPUs so that Ray runs nothing else there.

    When the target is a GPU, there is an actor for each GPU, with its share of the node's CPUs.
    """

    def __init__(self, ray: ModuleType, threads: int | None, target: str) -> None:
        self._ray, self._threads, self._target, self._gpu = ray, threads, target, targets.is_gpu(target)
        self._members: list[_Member] = []
        self._running: dict[Hashable, _Member] = {}  # The keys are Ray's references to the pending replies.
        self._confirmed: set[int] = set()
        self._deadline = math.inf

    @property
    def nodes(self) -> list[Node]:
        return [member.node for member in self._members if member.node]

    def gather(self, deadline: float) -> None:
        """Start an actor on every node and wait for them to join. Warn of nodes that do not, and raise if none does."""
        self._deadline = deadline
        for ray_node in self._ray.nodes():
            if ray_node["Alive"] and (cpus := ray_node["Resources"].get("CPU", 0)) >= 1:
                name = f"{ray_node['NodeManagerAddress']} ({ray_node['NodeID'][:8]})"
                gpus = int(ray_node["Resources"].get("GPU", 0))
                names = [f"GPU {number + 1} of {name}" for number in range(gpus)] if self._gpu else [name]
                self._members += [_Member(ray_node["NodeID"], member_name, cpus // len(names)) for member_name in names]
        joining = {self._start(member): member for member in self._members}
        end, refusals = min(time.monotonic() + _JOIN_SECONDS, deadline), []
        while joining and (ready := self._ray.wait(list(joining), timeout=max(end - time.monotonic(), 0))[0]):
            member = joining.pop(ready[0])
            try:
                member.node = self._ray.get(ready[0])
                end = min(end, time.monotonic() + _GRACE_SECONDS)
            except self._ray.exceptions.RayError as error:
                refusals.append(f"{member.name}: {_cause(error)}")
        refusals += [f"{member.name}: its CPUs did not become free in time" for member in joining.values()]
        for member in self._members:
            if member.node is None:
                self._ray.kill(member.actor)
        if not self.nodes:
            cause = "; ".join(refusals) or f"none has a {'GPU' if self._gpu else 'CPU'}"
            raise TuningError(f"no node of the Ray cluster can measure: {cause}")
        for refusal in refusals:
            warnings.warn(f"tuning without the node {refusal}", stacklevel=2)

    def submit(self, node: Node, job: Job, batch: Batch, deadline: float) -> None:
        """Start a batch on a node's actor. The job itself is sent only if it is not the actor's last one."""
        member, op = next(member for member in self._members if member.node == node), job.space.workload.op
        workload_hash = hash((op, job.space.workload.size))
        if workload_hash not in self._confirmed:
            confirm(job.space.workload)
            self._confirmed.add(workload_hash)
        if isinstance(op, Scheduled):
            candidates = [*batch.candidates, *([batch.anchor.knobs] if batch.anchor else [])]
            sources = {identity(knobs): source for knobs in candidates if (source := scheduled_source(op, knobs))}
            batch = dataclasses.replace(batch, sources=sources)
        portable = None if member.job is job else PortableJob.of(job)
        member.job = job
        self._running[member.actor.perform.remote(portable, batch, deadline - time.monotonic())] = member

    def collect(self) -> tuple[Node, Iterator[list[Outcome]]]:
        (done,), _ = self._ray.wait(list(self._running))
        member = self._running.pop(done)
        assert member.node
        return member.node, self._outcomes(member, done)

    def close(self) -> None:
        idle = [member for member in self._members if member.node and member not in self._running.values()]
        if leaving := [member.actor.leave.remote() for member in idle]:
            self._ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVE_SECONDS)
        for member in self._members:
            if member.actor is not None:
                self._ray.kill(member.actor)

    def _start(self, member: _Member) -> Hashable:
        """Start a member's actor, and return Ray's reference to the `Node` that it will report."""
        on_this_node = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(member.id, soft=False)
        reserved = {"num_cpus": member.cpus, "num_gpus": int(self._gpu)}
        member.actor = self._ray.remote(RemoteWorker).options(**reserved, scheduling_strategy=on_this_node).remote()
        member.job = None
        joining: Hashable = member.actor.join.remote(
            member.name, max(int(member.cpus), 1), self._threads, self._target, binaries.generator()
        )
        return joining

    def _outcomes(self, member: _Member, done: Hashable) -> Iterator[list[Outcome]]:
        try:
            reply = self._ray.get(done)
        except self._ray.exceptions.RayError as error:
            self._recover(member)
            raise NodeLost(f"{member.name}: {_cause(error)}") from None
        yield reply.outcomes
        if reply.error:
            member.job = None
            raise reply.error

    def _recover(self, member: _Member) -> None:
        """Try to replace a member's actor, in case only the actor died. Otherwise warn that the node is lost."""
        self._ray.kill(member.actor)
        node, member.node = member.node, None
        if member.restarts < _RESTARTS:
            member.restarts += 1
            seconds = max(min(_GRACE_SECONDS, self._deadline - time.monotonic()), 0.1)
            try:
                member.node = node if self._ray.get(self._start(member), timeout=seconds) == node else None
            except self._ray.exceptions.RayError:
                self._ray.kill(member.actor)
        if member.node is None:
            warnings.warn(f"the node {member.name} was lost; others of its kind take over its trials", stacklevel=2)


def _cause(error: Exception) -> str:
    """Return the last line of the real error, which Ray wraps in a page of its own text."""
    cause = getattr(error, "cause", None)
    lines = [
        line.strip() for line in str(cause if isinstance(cause, Exception) else error).splitlines() if line.strip()
    ]
    return (lines or [type(error).__name__])[-1][:500]
