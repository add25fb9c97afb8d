import gc
import itertools
import os
import subprocess
import sys

import hypothesis
import pytest

from tilewright.ops import registry
from tilewright.records import Record
from tilewright.records.record import now
from tilewright.runtime import loader, sharing, toolchain
from tilewright.runtime.code import Code, Variant
from tilewright.runtime.kernel import kernel_for
from tilewright.schedules.cpu.codegen import compile_function

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# The tests' processes share the CPUs, and most kernels would otherwise run on one thread.
sharing.keep_thread_counts()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the two processes end together."""
    items.sort(key=lambda item: item.path.parent.name not in ("cluster", "models", "tuner"))


def pytest_collection_finish():
    """Collections would otherwise walk all of torch and transformers, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TILEWRIGHT_BUSY", "ignore")  # the tests' processes disturb each other
        patch.setattr("tilewright.measure.pool._IDLE_SECONDS", 3600)  # starting processes again takes seconds
        yield


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """Run a script file in a process of its own, and return what it printed."""

    def run(source, *arguments, **environment):
        script = tmp_path_factory.mktemp("script") / "script.py"
        script.write_text(source)
        command = [sys.executable, script, *map(str, arguments)]
        done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process. Returns the exit status, standard output and standard error."""
    from tilewright.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilewright", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def record():
    """Make a record; keywords replace its fields."""

    def make(**fields):
        seconds = fields.pop("seconds", 1e-3)
        seconds = seconds if fields.get("status", "ok") == "ok" else None
        defaults = {
            "run": "run-1",
            "name": None,
            "operator": {"family": "linear", "m": 8, "n": 64, "k": 32, "dtype": "float32"},
            "size": 8,
            "hardware": {"model": "Test CPU", "isa": "avx2"},
            "threads": 2,
            "knobs_version": 1,
            "versions": {"tilewright": "0.1.0"},
            "cold": False,
            "inputs": "normal",
            "flops": 32768,
            "bytes": 11264,
            "peak_flops": 1e11,
            "bandwidth": 2e10,
            "created": now(),
            "stage": "trial",
            "status": "ok",
            "knobs": {"rows": 4},
            "seconds": seconds,
            "samples": (seconds,) * 9 if seconds else (),
            "baseline_seconds": seconds and 2e-3,
            "error": seconds and 1e-6,
        }
        return Record(**{**defaults, **fields})

    return make


@pytest.fixture(scope="session")
def compiled():
    def compile_candidate(space, knobs):
        return compile_function(registry.schedule(space, knobs), space.workload.hardware.vector, space.flags(knobs))

    return compile_candidate


@pytest.fixture(scope="session")
def build(compiled, tmp_path_factory, private_cache):
    """A kernel for any candidate, built in this process and not yet checked."""
    folder, numbers = tmp_path_factory.mktemp("kernels"), itertools.count()

    def build_candidate(space, knobs):
        code, workload = folder / f"{next(numbers)}.o", space.workload
        compiled(space, knobs).write_to_file(str(code))
        toolchain.link(code, code.with_suffix(".so"))
        launcher = loader.open_launcher(toolchain.launcher())
        variant = Variant(workload.size, knobs, launcher.open_kernel(code.with_suffix(".so")), space.layouts(knobs))
        return kernel_for(Code(workload.op, launcher, [variant]), workload.threads)

    return build_candidate


@pytest.fixture
def every_layer_saves_time(monkeypatch):
    """Calibration then makes every layer int8, however small it is and whatever the CPU."""
    monkeypatch.setattr("tilewright.quantization.int8.method.savings", lambda units: [1 / len(units)] * len(units))
