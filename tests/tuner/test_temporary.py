"""What a killed process leaves on disk, the next one removes."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import tilewright as tw
from tilewright import temporary
from tilewright.records.store.store import Store

HOLDER = """
import pathlib, sys
from tilewright import temporary
with temporary.folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "draft").write_text("half")
    print(folder, flush=True)
    input()
"""


def holder(parent):
    process = subprocess.Popen([sys.executable, "-c", HOLDER, parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def test_an_export_removes_a_dead_processs_folder_and_spares_a_live_one(db, tmp_path, record):
    with Store(db, write=True) as database:
        database.add([record()])
    with holder(tmp_path) as process:
        tw.records.export_records(db, tmp_path / "records.jsonl")
        assert len(list(tmp_path.rglob("draft"))) == 1
        process.kill()
    tw.records.export_records(db, tmp_path / "records.jsonl")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["records.jsonl", "tuning.db"]


def test_tuning_sweeps_the_systems_temporary_folder(db, tmp_path, monkeypatch):
    (system := tmp_path / "system").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(system))
    with holder(system) as process:
        process.kill()
    assert list(system.iterdir())
    tw.tune(tw.ops.linear(4, 8, 8), db, trials=1, threads=1, progress=False)
    assert not list(system.iterdir())


def test_nothing_else_is_touched(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (tmp_path / ".tilewright-temporary-link").symlink_to(kept)
    (tmp_path / ".tilewright-temporary-file").write_text("mine")
    temporary.sweep(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3 and not list(kept.iterdir())


def test_owners_that_sweep_side_by_side_keep_their_folders(tmp_path):
    def use(number):
        with temporary.folder(tmp_path) as folder:
            (folder / "number").write_text(str(number))
            temporary.sweep(tmp_path)
            return int((folder / "number").read_text())

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(use, range(400))) == list(range(400))
    temporary.sweep(tmp_path)
    assert not list(tmp_path.iterdir())
