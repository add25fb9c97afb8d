"""This process's workers. They start on first use, and stay for a while in case more work follows."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.measure.worker import Worker
from tilewright.records import limits
from tilewright.search_space.hardware import detect
from tilewright.search_space.operators.base import whole_number

_IDLE_SECONDS = 30
_MAX_BUILDERS = 8


class Pool:
    def __init__(self) -> None:
        builders = min(detect().cores, _MAX_BUILDERS)
        self.builders = [Worker("tilewright.measure.builder:Builder") for _ in range(builders)]
        self.runner = Worker("tilewright.measure.runner:Runner")
        self.lock = threading.RLock()
        self._pid, self._environment = os.getpid(), _environment()
        self._timer: threading.Timer | None = None
        self._depth = 0

    def start(self, builders: int) -> None:
        """Let the workers' imports run side by side."""
        for worker in (self.runner, *self.builders[:builders]):
            worker.start()

    def stop(self) -> None:
        if os.getpid() == self._pid:  # a forked child does not own them
            for worker in (self.runner, *self.builders):
                worker.stop()

    @contextmanager
    def lease(self) -> Iterator[Pool]:
        with self.lock:
            if self._timer:
                self._timer.cancel()
            if self._depth == 0 and self._environment != (environment := _environment()):
                self.stop()
                self._environment = environment
            self._depth += 1
            try:
                yield self
            finally:
                self._depth -= 1
                self._timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
                self._timer.daemon = True
                self._timer.start()

    def _stop_if_idle(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                self.stop()
            finally:
                self.lock.release()


_pools: dict[int, Pool] = {}


@contextmanager
def workers() -> Iterator[Pool]:
    """The pool, for this thread alone: two users at once would disturb each other's timings."""
    if os.getpid() not in _pools:
        atexit.register(_pools.setdefault(os.getpid(), Pool()).stop)
    with _pools[os.getpid()].lease() as pool:
        yield pool


def thread_count(threads: int | None) -> int:
    """`threads`, or else torch's current count. If torch is not loaded here, the runner has it."""
    if threads is not None:
        return whole_number("threads", threads, 1, limits.THREADS)
    if "torch" in sys.modules:
        return int(sys.modules["torch"].get_num_threads())
    with workers() as pool:
        return int(pool.runner.call("default_threads", timeout=60))


def _environment() -> dict[str, str]:
    """The variables that change what a worker does."""
    prefixes = ("TILEWRIGHT_", "OMP_", "GOMP_", "MKL_", "XDG_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes) or name in ("CC", "PATH")}
