"""Lets compiled models run in many threads at once, and be traced in one while none runs.

A trace changes the whole process: it replaces `torch.nn.Module.__call__`, and sets flags that other calls read. So this
is a readers-writer lock, with calls as the readers. Only Dynamo knows whether a call needs a trace, so the call becomes
the writer when Dynamo takes its own lock.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tilewright import torch_compat

# A call may itself be waiting for the thread that waits for it, as when a model runs its parts in a pool.
_PATIENCE_SECONDS = 10.0
# Most of what a trace allocates lives until its end, so frequent collections find little.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class TracingLock:
    """`with lock:` traces alone, and may be nested. `lock.call(...)` runs beside other calls.

    A call that has traced keeps new ones waiting until it ends. They would otherwise reach its later graphs together
    with it, and Dynamo would trace those once for each.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._running: set[int] = set()  # threads in a call, but for those that trace or wait to
        self._cold: list[int] = []  # threads whose calls have asked to trace, in that order
        self._tracer: int | None = None
        self._depth = 0
        self._in_call = False  # whether the tracer is
        self._settings = contextlib.ExitStack()

    def after_fork(self) -> None:
        """The other threads do not exist in the child."""
        if self._tracer != threading.get_ident():
            self._reset()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        thread = threading.get_ident()
        if thread in self._running or thread == self._tracer:
            return function(*args)
        try:
            with self._changed:
                if self._cold:
                    self._wait(lambda: not self._cold)
                self._running.add(thread)
            return function(*args)
        finally:
            with self._changed:
                self._running.discard(thread)
                if self._cold:
                    self._leave(thread)

    def __enter__(self) -> None:
        if (thread := threading.get_ident()) != self._tracer:
            with self._changed:
                in_call = thread in self._running
                self._running.discard(thread)
                if thread not in self._cold:
                    self._cold.append(thread)
                self._changed.notify_all()
                try:
                    self._wait(lambda: self._cold[0] == thread and not self._running)
                except BaseException:  # an interrupt
                    self._leave(thread)
                    raise
                self._tracer, self._in_call = thread, in_call
            if in_call:  # the traces of other back ends keep their options
                self._settings.enter_context(_own_settings())
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._settings.close()
        with self._changed:
            self._tracer, thread = None, threading.get_ident()
            if self._in_call:
                self._running.add(thread)
                self._changed.notify_all()
            else:
                self._leave(thread)

    def _wait(self, is_turn: Callable[[], bool]) -> None:
        """A trace is waited for however long it takes, and a mere call is not."""
        while not self._changed.wait_for(lambda: self._tracer is None and is_turn(), _PATIENCE_SECONDS):
            if self._tracer is None:
                return

    def _leave(self, thread: int) -> None:
        if thread in self._cold:
            self._cold.remove(thread)
        self._changed.notify_all()


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    options, (young, *older) = torch_compat.swap_tracing_options(), gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
        torch_compat.swap_tracing_options(options)


def install() -> None:
    """Have Dynamo take the lock, for the rest of the process."""
    torch_compat.around_compilation(lock)
    # A thread that looks through a frame's graphs while another reorders them misses some, and traces those again.
    torch_compat.reorder_graphs_on_use(False)


lock = TracingLock()
os.register_at_fork(after_in_child=lock.after_fork)
