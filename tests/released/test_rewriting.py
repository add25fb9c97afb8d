"""A folder of an older format is taken over by the next write: its files count as written by Tilewright."""

import dataclasses
import shutil

from tilewright.artifacts import manifest
from tilewright.artifacts.kinds import BUNDLE
from tilewright.packs import storage
from tilewright.runtime import bundle


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_an_export_adds_to_an_old_bundle(stored, tmp_path):
    folder = shutil.copytree(stored / "bundle", tmp_path / "bundle")
    before, files = bundle.read(folder), names(folder)
    added = dataclasses.replace(before[0], threads=64)
    bundle.add(folder, [added], stored / "bundle")
    assert bundle.read(folder) == [*before, added] and names(folder) == files
    assert manifest.read(BUNDLE, folder).version == BUNDLE.version


def test_a_pack_replaces_the_files_of_an_old_one(data, tmp_path):
    folder = shutil.copytree(data / "pack", tmp_path / "pack")
    old, name = storage.read(folder), storage.file_name(b"new code", ".o")
    entry = dataclasses.replace(old.entries[0], candidates=[storage.Candidate({}, name)])
    storage.write(folder, dataclasses.replace(old, entries=[entry]), {name: b"new code"})
    assert names(folder) == {"manifest.json", name}
