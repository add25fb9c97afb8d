"""A long-lived process that answers requests, and the handle by which the tuner drives it.

Requests and replies are lines of JSON. A process is started as a module, not through multiprocessing,
so it neither imports the user's script nor inherits a running OpenMP pool.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import IO, Any

from tilewright.errors import Error, TuningError
from tilewright.search_space import cpus

_START_SECONDS = 300
_LOG_CHARACTERS = 4000
_LONGEST_WAIT = 20 * 86400  # what poll can count in milliseconds


class Failure(Exception):
    """A request that did not succeed. `kind` is "error", "crash", "timeout", or "killed" from outside."""

    def __init__(self, kind: str, log: str) -> None:
        super().__init__(log)
        self.kind, self.log = kind, log[-_LOG_CHARACTERS:]


class OutOfTime(Exception):
    """The run's time limit ended a request, which says nothing about the candidate."""


class Process:
    """`service` names a class whose methods are the requests. A dead process restarts when next used.
    The modules in `without` cannot be imported there."""

    def __init__(self, service: str, environment: Mapping[str, str] | None = None, without: Sequence[str] = ()) -> None:
        self.service, self._environment, self._without = service, environment or {}, without
        self.generation = 0  # changes whenever the process's state is lost
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = False

    def start(self) -> None:
        """Launch the process without waiting for its imports."""
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        path = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *self._without, self.service],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env={**os.environ, **self._environment, "PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C is for the tuner to handle
        )
        os.sched_setaffinity(self._process.pid, cpus.allowed())  # OpenMP may have pinned this thread

    def stop(self) -> None:
        process, self._process, self._ready = self._process, None, False
        if process is not None:
            self.generation += 1
            with process, self._log:
                process.kill()

    def interrupt(self) -> None:
        """End the request that another thread is waiting for."""
        if process := self._process:
            process.kill()

    def call(self, method: str, *, timeout: float, deadline: float = float("inf"), **arguments: Any) -> Any:
        """`timeout` is what the request may take, and `deadline` the monotonic time when the run ends."""
        self.start()
        if not self._ready:
            try:
                self._exchange(None, _START_SECONDS, deadline)
            except Failure as failure:
                raise TuningError(f"a helper process could not start: {failure.log}") from None
            self._ready = True
        return self._exchange({"method": method, "arguments": arguments}, timeout, deadline)

    def _exchange(self, request: Any, timeout: float, deadline: float) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        replies = select.poll()
        replies.register(process.stdout, select.POLLIN)
        end, line = time.monotonic() + timeout, b""
        logged = os.fstat(self._log.fileno()).st_size if request else 0
        try:
            if request:
                with contextlib.suppress(BrokenPipeError):  # the read below reports it
                    process.stdin.write(json.dumps(request).encode() + b"\n")
            while not line.endswith(b"\n"):
                if not replies.poll(1000 * min(max(min(end, deadline) - time.monotonic(), 0), _LONGEST_WAIT)):
                    raise (OutOfTime if deadline < end else Failure("timeout", f"no answer within {timeout:.3g} s"))
                if not (chunk := process.stdout.read(1 << 16)):
                    output = os.pread(self._log.fileno(), 1 << 20, logged).decode(errors="replace")
                    status = process.wait()
                    kind = "killed" if -status in (signal.SIGKILL, signal.SIGTERM) else "crash"
                    raise Failure(kind, f"{output}\n{_cause_of_death(status)}".strip())
                line += chunk
        except BaseException:
            if self._process is process:
                self.stop()
            raise
        reply = json.loads(line)
        if "error" in reply:
            raise Failure("error", reply["error"])
        return reply["result"]


def _cause_of_death(status: int) -> str:
    if status < 0:
        return f"the process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the process exited with status {status}"


def _leave_with(parent: int) -> None:
    """A kernel that never returns must not outlive a tuner that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _serve(service: str, without: Sequence[str]) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints goes to the log
    threading.Thread(target=_leave_with, args=(os.getppid(),), daemon=True).start()
    sys.modules.update(dict.fromkeys(without))  # type: ignore[arg-type]
    gc.disable()  # imports make many objects and little garbage
    instance = pkgutil.resolve_name(service)()
    gc.freeze()  # keeps collections, which can start inside a timing, short
    gc.enable()
    print(json.dumps({"result": None}), file=replies)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = {"result": getattr(instance, request["method"])(**request["arguments"])}
        except Error as error:
            reply = {"error": str(error)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies)
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[-1], sys.argv[1:-1])
