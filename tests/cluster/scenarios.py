"""Tuning on a real Ray cluster on loopback. test_ray.py runs this where loopback is the only network.

Each node is pinned to one core, so that the nodes do not disturb each other. It writes what it saw to seen.json.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import torch

import tilewright as tw
from tilewright.records import Database

FOLDER = Path(sys.argv[1])
ADDRESS = "127.0.0.1:6379"
CORES = sorted(os.sched_getaffinity(0))


@contextlib.contextmanager
def node(number, **environment):
    """A process group of its own, so that all of it can be killed at once."""
    core, script = CORES[number % len(CORES)], Path(__file__).with_name("node.py")
    command = ["taskset", "-c", str(core), sys.executable, script, str(number)]
    log = FOLDER / f"node{number}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env={**os.environ, **environment}, stdout=output, stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or "the node is up" in log.read_text())
            assert process.poll() is None, log.read_text()
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def stored(db):
    if not db.exists():
        return []
    with Database(db) as database:
        return list(database.records())


def summary(db):
    return [{**record.to_dict(), "family": record.operator["family"], "operator": None} for record in stored(db)]


def losing_a_node():
    import ray

    db, seen = FOLDER / "lost.db", {}

    def kill():
        wait_for(lambda: len(stored(db)) >= 9)
        seen["free CPUs"], seen["records before"] = ray.available_resources().get("CPU", 0), len(stored(db))
        os.killpg(worker.pid, signal.SIGKILL)

    with node(1) as worker, warnings.catch_warnings(record=True) as caught:
        ray.init(ADDRESS, log_to_driver=False)
        (killer := threading.Thread(target=kill)).start()
        tw.tune(op := tw.ops.linear(24, 96, 128), db, trials=32, ray="auto", progress=False)
        killer.join()
        seen["still connected"] = ray.is_initialized()
        ray.shutdown()
    works = bool(tw.load(op, db)(torch.ones(24, 128), torch.ones(96, 128)).eq(128).all())
    return {**seen, "works": works, "records": summary(db), "warnings": [str(each.message) for each in caught]}


def unlike_nodes():
    """Besides, each operator here needs something that only the driver has."""
    from tvm import te

    a = te.placeholder((64,), name="a")

    def split(sch, factor):
        assert factor != 3, "no thirds"
        sch.split(sch.get_loops(sch.get_sblock("b"))[0], [None, factor])

    doubled = te.compute((64,), lambda i: a[i] * 2, name="b")
    ops = [
        tw.ops.spmm((torch.rand(64, 64) < 0.1).float().to_sparse(), 16),
        tw.ops.from_te([a, doubled], knobs={"factor": [2, 3, 4]}, schedule=split),
    ]
    db = FOLDER / "unlike.db"
    with node(2, TILEWRIGHT_ISA="sse2"):
        results = tw.tune(ops, db, trials=3, ray=ADDRESS, progress=False)
    kinds = [[by_size[size].hardware["isa"] for by_size in (r.by_size, *r.others) for size in by_size] for r in results]
    return {"kinds": kinds, "records": summary(db)}


def a_model():
    model, x, db = torch.nn.Linear(32, 48).eval(), torch.randn(8, 32), FOLDER / "model.db"
    os.environ["CC"] = "no-compiler-on-the-driver"
    result = tw.tune_model(model, (x,), db=db, trials=1, ray=ADDRESS, progress=False)
    del os.environ["CC"]
    return [each.best.status for each in result.results]


def through_a_client():
    status, message, _ = command("--ray", "ray://127.0.0.1:10001", "--trials", "2", db="client.db")
    return status, message, [record.status for record in stored(FOLDER / "client.db") if record.stage == "trial"]


def command(*arguments, db="refused.db"):
    words = f"-m tilewright tune linear --m 1 --n 8 --k 8 --db {FOLDER / db}".split()
    done = subprocess.run([sys.executable, *words, *arguments], capture_output=True, text=True, check=False)
    return done.returncode, done.stderr, (FOLDER / db).exists()


def main():
    seen = {"no cluster": command("--ray", ADDRESS)}
    with node(0):
        seen["losing a node"] = losing_a_node()
        if os.uname().machine == "x86_64":
            seen["unlike nodes"] = unlike_nodes()
        seen["a model"] = a_model()
        seen["a client"] = through_a_client()
        seen["too many threads"] = command("--ray", ADDRESS, "--threads", "4")
    (FOLDER / "seen.json").write_text(json.dumps(seen))


main()
