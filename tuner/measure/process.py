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
_LONGEST_WAIT = 20 * 86400  # Longer waits overflow poll's count of milliseconds.


class Failure(Exception):
    """Raised when a request does not succeed. `kind` is "error", "crash", "timeout", or "killed" from outside."""

    def __init__(self, kind: str, log: str) -> None:
        super().__init__(log)
        self.kind, self.log = kind, log[-_LOG_CHARACTERS:]


class OutOfTime(Exception):
    """Raised when the run's time limit ends a request, which says nothing about the candidate."""


class Process:
    """The handle of a helper process, which is restarted on its next use if it has died.

    `service` names a class as "module:Class", and that class's methods are the requests. The modules in `without`
    cannot be imported in the process.
    """

    def __init__(self, service: str, environment: Mapping[str, str] | None = None, without: Sequence[str] = ()) -> None:
        self.service, self._environment, self._without = service, environment or {}, without
        self.generation = 0  # This count changes whenever the process's state is lost.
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

    def call(self, method: str, *, timeout: float, deadline: float = float("inf"), **arguments: object) -> Any:
        """Call a method of the service, and return its result as JSON data.

        `timeout` is the seconds that the request may take, and `deadline` is the monotonic time at which the run ends.
        """
        self.start()
        if not self._ready:
            try:
                self._exchange(None, _START_SECONDS, deadline)
            except Failure as failure:
                raise TuningError(f"a helper process could not start: {failure.log}") from None
            self._ready = True
        return self._exchange({"method": method, "arguments": arguments}, timeout, deadline)

    def _exchange(self, request: Mapping[str, object] | None, timeout: float, deadline: float) -> object:
        """Send a request and wait for its reply. With no request, wait for the process to say that it is ready."""
        process = self._process
        assert process and process.stdin and process.stdout
        replies = select.poll()
        replies.register(process.stdout, select.POLLIN)
        end, line = time.monotonic() + timeout, b""
        logged = os.fstat(self._log.fileno()).st_size if request else 0
        try:
            if request:
                with contextlib.suppress(BrokenPipeError):  # The read below reports the dead process.
                    process.stdin.write(json.dumps(request).encode() + b"\n")
            while not line.endswith(b"\n"):
                seconds_left = max(min(end, deadline) - time.monotonic(), 0)
                if not replies.poll(1000 * min(seconds_left, _LONGEST_WAIT)):
                    if deadline < end:
                        raise OutOfTime
                    raise Failure("timeout", f"no answer within {timeout:.3g} s")
                chunk = process.stdout.read(1 << 16)
                if not chunk:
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


def _exit_with_parent(parent: int) -> None:
    """Exit when the parent process has gone, so that a kernel which never returns does not outlive the tuner."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _serve(service: str, without: Sequence[str]) -> None:
    """Answer requests from standard input until it is closed."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints goes to the log
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    sys.modules.update(dict.fromkeys(without))  # type: ignore[arg-type]
    gc.disable()  # imports make many objects and little garbage
    instance = pkgutil.resolve_name(service)()
    gc.freeze()  # This keeps collections short, which matters because one can start inside a timing.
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
