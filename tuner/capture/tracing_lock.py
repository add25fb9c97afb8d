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
from typing import TypeVar

from tilewright import torch_compat

# A call may itself be waiting for the thread that waits for it, as when a model runs its parts in a pool.
_PATIENCE_SECONDS = 10.0
_OBJECTS_BETWEEN_COLLECTIONS = 100_000

Result = TypeVar("Result")


class TracingLock:
    """A readers-writer lock. `with lock:` traces alone, and may be nested. `lock.call(...)` runs beside other calls.

    A call that has traced keeps new ones waiting until it ends. They would otherwise reach its later graphs together
    with it, and Dynamo would trace those once for each.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._running: set[int] = set()  # threads in a call, but for those that trace or wait to
        self._waiting: list[int] = []  # threads whose calls have asked to trace, in that order
        self._tracer: int | None = None
        self._depth = 0
        self._in_call = False  # whether the tracing thread is within `call`
        self._settings = contextlib.ExitStack()

    def after_fork(self) -> None:
        """Forget the other threads, which do not exist in the child."""
        if self._tracer != threading.get_ident():
            self._reset()

    def call(self, function: Callable[..., Result], *args: object) -> Result:
        """Call the function beside other calls, once no thread is tracing or waiting to."""
        thread = threading.get_ident()
        if thread in self._running or thread == self._tracer:
            return function(*args)
        try:
            with self._changed:
                if self._waiting:
                    self._wait(lambda: not self._waiting)
                self._running.add(thread)
            return function(*args)
        finally:
            with self._changed:
                self._running.discard(thread)
                if self._waiting:
                    self._leave(thread)

    def __enter__(self) -> None:
        """Take the lock for tracing: wait for this thread's turn, and until no other runs a model. It is reentrant."""
        if (thread := threading.get_ident()) != self._tracer:
            with self._changed:
                in_call = thread in self._running
                self._running.discard(thread)
                if thread not in self._waiting:
                    self._waiting.append(thread)
                self._changed.notify_all()
                try:
                    self._wait(lambda: self._waiting[0] == thread and not self._running)
                except BaseException:  # an interrupt
                    self._leave(thread)
                    raise
                self._tracer, self._in_call = thread, in_call
            if in_call:  # the traces of other back ends keep their options
                self._settings.enter_context(_dynamo_settings())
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
        """Wait for this thread's turn: for as long as a trace takes, but only for a while for a mere call."""
        while not self._changed.wait_for(lambda: self._tracer is None and is_turn(), _PATIENCE_SECONDS):
            if self._tracer is None:
                return

    def _leave(self, thread: int) -> None:
        if thread in self._waiting:
            self._waiting.remove(thread)
        self._changed.notify_all()


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Have Python collect garbage rarely. It would find little, as most objects of a trace live until its end."""
    young, *older = gc.get_threshold()
    if young:  # at 0, the program has turned collection off
        gc.set_threshold(max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@contextlib.contextmanager
def _dynamo_settings() -> Iterator[None]:
    options = torch_compat.swap_tracing_options()
    try:
        with rare_collections():
            yield
    finally:
        torch_compat.swap_tracing_options(options)


def install() -> None:
    """Have Dynamo take the lock, for the rest of the process."""
    torch_compat.around_compilation(lock)
    # A thread that looks through a frame's graphs while another reorders them misses some, and traces those again.
    torch_compat.reorder_graphs_on_use(False)


lock = TracingLock()
os.register_at_fork(after_in_child=lock.after_fork)
