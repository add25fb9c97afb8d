"""This tree beside another installation of Tilewright, in one run. `--against` names the other's Python.

Each installation serves in a process of its own, and the two take turns. The other one tunes each case first, and its
records are merged into this tree's, so both run the same schedules wherever their operators are the same.
"""

import atexit
import functools
import json
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import tilewright as tw
from benchmarks.release_worker import CASES
from benchmarks.runner import Benchmark
from tilewright.measure import timing
from tilewright.records import text

ROUNDS = 7


class Installation:
    """A worker process on one installation, with a folder for its records and its saved models.

    It is paused between orders. Its idle threads would otherwise spin, and the other would share the CPUs with them.
    """

    def __init__(self, python, folder):
        folder.mkdir(exist_ok=True)
        self.db = folder / "tuning.db"
        command = [python, "-m", "benchmarks.release_worker", folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes)
        atexit.register(self._end)

    def order(self, *words):
        """Send an order, and return the seconds of one call of the case that is prepared."""
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(words), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit(f"{self._process.args[0]} failed at {words}")
        self._process.send_signal(signal.SIGSTOP)
        return float(answer)

    def _end(self):
        self._process.send_signal(signal.SIGCONT)
        self._process.communicate()


@functools.cache
def installations(against, folder):
    if not against:
        sys.exit("the suite releases needs --against, with the Python of the installation to compare with")
    if not (folder / "random").exists():
        from benchmarks import samples  # it needs scikit-image

        samples.write_all(folder)
    return Installation(against, folder / "other"), Installation(sys.executable, folder / "this")


def beside_other(case, settings):
    other, ours = installations(settings.against, settings.folder)
    other.order("prepare", *case, settings.trials)
    tw.records.merge([other.db], ours.db)
    ours.order("prepare", *case, settings.trials)
    turns = timing.clocked_rounds([functools.partial(side.order, "time") for side in (other, ours)])
    rounds = [next(turns) for _ in range(ROUNDS)]
    low, middle, high = statistics.quantiles(theirs / mine for theirs, mine in rounds)
    seconds = statistics.median(mine for _, mine in rounds)
    yield {"time": text.duration(seconds), "speed over the other's": middle, "quartiles": f"{low:.2f}-{high:.2f}"}


BENCHMARKS = {
    benchmark: Benchmark({case: (benchmark, case) for case in cases}, beside_other, trials=1)
    for benchmark, cases in CASES.items()
}
