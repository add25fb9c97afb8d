"""The builder and runner processes. They start on first use, and stay for a while in case more work follows."""

from __future__ import annotations

import atexit
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from tilewright.errors import TuningError
from tilewright.measure.process import Failure, Process
from tilewright.records import limits
from tilewright.runtime import targets
from tilewright.search_space import cpus
from tilewright.search_space.arguments import whole_number
from tilewright.search_space.hardware import Hardware, detect

_IDLE_SECONDS = 30
_MAX_BUILDERS = 8
_Item = TypeVar("_Item")
_Made = TypeVar("_Made")


class ProcessPool:
    """Several builder processes and one runner process, which are shared by all tuning in this process."""

    def __init__(self) -> None:
        # tvm-ffi imports torch and ml_dtypes if it can, and each adds a second or more to a process's start.
        self.builders = [
            Process("tilewright.measure.builder:Builder", without=("torch", "ml_dtypes"))
            for _ in range(min(detect().cores, _MAX_BUILDERS))
        ]
        self.runner = Process("tilewright.measure.runner:Runner", without=("ml_dtypes",))
        self.lock = threading.RLock()
        self._pid, self._environment = os.getpid(), _environment()
        self._timer: threading.Timer | None = None
        self._depth = 0

    def start(self, builders: int) -> None:
        """Start the runner and this many builders without waiting, so that their imports run side by side."""
        for process in (self.runner, *self.builders[:builders]):
            process.start()

    def hardware(self, target: str) -> Hardware:
        """Return the hardware of a target. A GPU is detected by the runner, which is the process that will use it."""
        if not targets.is_gpu(target):
            return targets.here(target)
        try:
            return Hardware.from_dict(self.runner.call("hardware", timeout=120, target=target))
        except Failure as failure:
            raise TuningError(failure.log) from None

    def on_builders(self, work: Callable[[Process, _Item], _Made], items: Sequence[_Item]) -> list[_Made]:
        """Call `work` with a builder and each item, on all builders at once. Return only when every builder is idle."""
        idle: queue.SimpleQueue[Process] = queue.SimpleQueue()
        for builder in self.builders:
            idle.put(builder)

        def on_idle_builder(item: _Item) -> _Made:
            builder = idle.get()
            try:
                return work(builder, item)
            finally:
                idle.put(builder)

        executor = ThreadPoolExecutor(len(self.builders))
        try:
            return list(executor.map(on_idle_builder, items))
        except BaseException:
            executor.shutdown(wait=False, cancel_futures=True)
            for builder in self.builders:
                builder.interrupt()
            raise
        finally:
            executor.shutdown()

    def stop(self) -> None:
        if os.getpid() == self._pid:  # A forked child does not own the processes.
            for process in (self.runner, *self.builders):
                process.stop()

    @contextmanager
    def lease(self) -> Iterator[ProcessPool]:
        """Reserve the pool for this thread.

        The processes restart if the environment has changed, and stop when idle.
        """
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


_pools: dict[int, ProcessPool] = {}


@contextmanager
def processes() -> Iterator[ProcessPool]:
    """Provide the pool to this thread alone, since two users at once would disturb each other's timings."""
    if os.getpid() not in _pools:
        atexit.register(_pools.setdefault(os.getpid(), ProcessPool()).stop)
    with _pools[os.getpid()].lease() as pool:
        yield pool


def thread_count(threads: int | None, target: str = "cpu") -> int:
    """Return the checked `threads`, or else torch's current count, limited to the CPUs that this process may use.

    If torch is not loaded here, the runner is asked for its count. The count for a GPU is always 1.
    """
    if targets.is_gpu(target):
        return 1
    if threads is not None:
        return whole_number("threads", threads, 1, limits.THREADS)
    if "torch" in sys.modules:
        return min(int(sys.modules["torch"].get_num_threads()), cpus.usable())
    with processes() as pool:
        return min(int(pool.runner.call("default_threads", timeout=60)), cpus.usable())


def _environment() -> dict[str, str]:
    """Return the environment variables that change what a helper process does."""
    prefixes = ("TILEWRIGHT_", "OMP_", "GOMP_", "MKL_", "XDG_", "CUDA_")
    return {
        name: value for name, value in os.environ.items() if name.startswith(prefixes) or name in ("CC", "NVCC", "PATH")
    }
