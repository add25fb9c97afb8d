"""This module writes the kit that gpu_visit.py takes to a GPU's host: a pack, wheels, scripts, and `run`."""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import tilewright as tw
from tilewright import digests, temporary
from tilewright.measure import binaries
from tilewright.packs import writing
from tilewright.records import Database
from tilewright.search.options import Options

SCRIPTS = Path(__file__).resolve().parent
MOST_BYTES = 56 << 20  # with the clone, that is under 64 MiB
# The host has torch and NumPy, and through torch filelock. These dependencies have to be brought along.
NEEDED = ("apache-tvm-ffi", "platformdirs", "rich")


def write(folder, tasks, target, db, python):
    """Write the kit. `tasks` pairs each tuning task with its number of trials.

    `run` is written last, so a folder that has it is complete.
    """
    (folder / "run").unlink(missing_ok=True)
    write_pack(folder, tasks, target, db)
    write_wheels(folder / "wheels", python)
    (folder / "scripts").mkdir(exist_ok=True)
    for name in ("gpu_visit.py", "gpu_checks.py", "programs.py"):
        shutil.copyfile(SCRIPTS / name, folder / "scripts" / name)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size > MOST_BYTES:
        raise tw.Error(f"{folder} has {size / 2**20:.1f} MiB, and a visit carries at most {MOST_BYTES >> 20}")
    temporary.write_atomically(folder / "run", (SCRIPTS / "gpu_host").read_bytes())
    print(f"{folder}: {size / 2**20:.1f} MiB; on the GPU's host, run bash {folder / 'run'}")


def write_pack(folder, tasks, target, db):
    """Write the pack, saving it after each task. A pack begun from the same tasks, code and records is continued."""
    note, origin = folder / "origin.txt", origin_of(tasks, target, db)
    with writing.pack_builder(
        db, Options(None, None, None, 0, "normal", "auto", None, False, target=target)
    ) as builder:
        if note.exists() and note.read_text() == origin:
            builder.take_over(folder)
        else:
            note.unlink(missing_ok=True)
        for task, trials in tasks[len(builder) :]:
            builder.add(task, trials, one_of_each_engine if task.name is None else lambda _: [])
            builder.write(folder)
            temporary.write_atomically(note, origin.encode())
            print(f"packed {len(builder)} of {len(tasks)}: {task.name or task.op.family}", file=sys.stderr)


def one_of_each_engine(space):
    """Return one candidate for each matrix engine, for an operator that is only checked and not timed.

    The ranking would seldom give a small operator the engines that large ones use.
    """
    engines = [engine for knob in space.knobs if knob.name == "engine" for engine in knob.choices({})]
    return [space.nearest({**space.analytic_best, "engine": engine}) for engine in engines]


def origin_of(tasks, target, db):
    """Return a digest of all that decides a pack's candidates: the code generator, the tasks and the records."""
    parts = [binaries.generator(), target, json.dumps([(task.op.key, task.size, task.name, n) for task, n in tasks])]
    if db.exists():
        with Database(db) as database:
            parts += sorted(record.id for record in database.records())
    return digests.of_bytes(*parts)


def write_wheels(folder, python):
    """Download and build the wheels for an x86-64 host with that version of Python, whatever this machine is."""
    listed = tomllib.loads((SCRIPTS.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    host = [f"--python-version={python}", "--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]
    with tempfile.TemporaryDirectory() as fresh:
        pip("download", "--only-binary=:all:", *host, "--dest", fresh, *(r for r in listed if r.startswith(NEEDED)))
        # The wheel's native code is XGBoost, which that host never loads, and the driver, which `run` builds anew.
        anywhere = "--config-settings=--build-option=--plat-name=any"
        pip("wheel", "--no-deps", anywhere, "--wheel-dir", fresh, SCRIPTS.parent)
        shutil.rmtree(folder, ignore_errors=True)  # two releases of a package would stop the install
        folder.mkdir()
        for wheel in Path(fresh).iterdir():
            shutil.copyfile(wheel, folder / wheel.name)


def pip(command, *arguments):
    if status := subprocess.run([sys.executable, "-m", "pip", command, "--quiet", *arguments], check=False).returncode:
        raise tw.Error(f"pip {command} exited with status {status}; the pack is kept, and the same command resumes")
