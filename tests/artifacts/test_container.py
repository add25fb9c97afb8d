"""Bundles, packs and saved models replace their predecessors whole, and touch nothing else.

Each kind is written and read by its own functions. Its files hold made-up bytes, so nothing is compiled.
"""

import errno
import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright import digests, temporary
from tilewright.artifacts import files, kinds, manifest
from tilewright.models.saving import draft
from tilewright.packs import storage
from tilewright.runtime import bundle
from tilewright.runtime.saved import folder as folders
from tilewright.runtime.saved import weights

LAUNCHER = b"the launcher that every edition shares"


def library_name(content):
    return f"library-{digests.of_bytes(content)}.so"


class Bundles:
    kind = kinds.BUNDLE

    def write(self, folder, edition, operator="linear"):
        with temporary.folder() as source:
            for content in (LAUNCHER, edition):
                (source / library_name(content)).write_bytes(content)
            binaries = [bundle.Binary(1, {}, library_name(edition))]
            entry = bundle.BundleEntry({"family": operator}, "cpu", 1, [], {}, library_name(LAUNCHER), binaries, None)
            bundle.add(folder, [entry], source)

    def read(self, folder):
        def edition(stored):
            (entry,) = bundle.entries_of(stored)
            return [files.read(self.kind, folder, files.File(name)) for name in entry.files][-1]

        return manifest.open_consistently(self.kind, folder, edition)


class Packs:
    kind = kinds.PACK

    def write(self, folder, edition):
        contents = {storage.file_name(content, ".o"): content for content in (LAUNCHER, edition)}
        candidates = [storage.Candidate({}, name) for name in contents]
        entry = storage.PackEntry({}, 1, 1, None, {}, None, 1, {}, candidates)
        storage.write(folder, storage.Pack("sse2", {}, [entry]), contents)

    def read(self, folder):
        pack, contents = storage.read_with_files(folder)
        return contents[pack.entries[0].candidates[-1].file]


class Models:
    kind = kinds.SAVED_MODEL

    def fixed_files(self, edition):
        return {"tokenizer.json": edition, "same.json": b"{}", f"{edition.decode()}/template.jinja": edition}

    def write(self, folder, edition):
        with draft.draft(folder) as model, temporary.folder() as source:
            libraries = []
            for content in (LAUNCHER, edition):
                (source / "library").write_bytes(content)
                libraries.append(model.library(source / "library", "library"))
            model.constants([torch.tensor(list(edition))])
            model.commit({"libraries": libraries}, self.fixed_files(edition))

    def read(self, folder):
        def edition(stored):
            model = stored.content
            weights.verify(folder / model["weights"], model["checksums"], 1)
            content = [folders.library(folder, name).read_bytes() for name in model["libraries"]][-1]
            assert folders.files(folder, model["files"]) == self.fixed_files(content)
            return content

        return manifest.open_consistently(self.kind, folder, edition)


@pytest.fixture(params=[Bundles(), Packs(), Models()], ids=["bundle", "pack", "model"])
def artifacts(request):
    return request.param


@pytest.fixture
def folder(artifacts, tmp_path):
    artifacts.write(tmp_path / "artifact", b"old")
    return tmp_path / "artifact"


@pytest.fixture
def fresh(artifacts, tmp_path_factory):
    """Return the contents of a folder that only ever held this edition."""

    def written(edition):
        artifacts.write(path := tmp_path_factory.mktemp("fresh"), edition)
        return contents(path)

    return written


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def before_each_change(monkeypatch, folder, action):
    """Call `action` before each rename or removal of a file in the folder."""

    def preceded(function):
        def change(*paths, **options):
            if Path(paths[-1]).is_relative_to(folder) and ".tilewright-temporary" not in str(paths[-1]):
                action()
            return function(*paths, **options)

        return change

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, preceded(getattr(Path, name)))


def test_a_write_removes_the_last_ones_files_and_keeps_the_users(artifacts, folder, fresh):
    users = {"notes.txt": b"mine", library_name(b"mine"): b"mine"}
    for name, content in users.items():
        (folder / name).write_bytes(content)
    for edition in (b"new", b"new", b"old"):
        artifacts.write(folder, edition)
        assert artifacts.read(folder) == edition and contents(folder) == fresh(edition) | users
        listed = {file.name for file in manifest.read(artifacts.kind, folder).files}
        assert listed | {artifacts.kind.manifest} == {name for name, content in fresh(edition).items() if content}


def test_a_kill_at_any_step_leaves_one_edition_and_the_next_write_tidies_up(artifacts, folder, fresh, monkeypatch):
    copies = []

    def copy_as_a_kill_would_leave_it():
        copy = folder.with_name(f"killed-{len(copies)}")
        copies.append(shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".*")))

    with monkeypatch.context() as patch:
        before_each_change(patch, folder, copy_as_a_kill_would_leave_it)
        artifacts.write(folder, b"new")
    editions, tidy = [artifacts.read(copy) for copy in copies], fresh(b"next")
    assert [edition for edition, _ in itertools.groupby(editions)] == [b"old", b"new"]
    for copy, edition in zip(copies, editions, strict=True):
        # Other libraries read the files with fixed names, and no manifest.
        assert all(content == edition for name, content in contents(copy).items() if name.endswith(("r.json", "jinja")))
        artifacts.write(copy, b"next")
        assert contents(copy) == tidy


def test_a_full_disk_at_any_step_leaves_the_old_folder_or_says_that_it_is_new(artifacts, folder, monkeypatch):
    before, outcomes = contents(folder), []
    for failing_step in itertools.count():
        copy, steps = shutil.copytree(folder, folder.with_name(f"full-{failing_step}")), itertools.count()

        def fail_once(steps=steps, failing_step=failing_step):
            if next(steps) == failing_step:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            before_each_change(patch, copy, fail_once)
            try:
                artifacts.write(copy, b"new")
                break
            except tw.Error as error:
                message = str(error)
        outcomes.append(artifacts.read(copy))
        assert "No space left" in message and ("holds the new" in message) == (outcomes[-1] == b"new")
        assert outcomes[-1] == b"new" or contents(copy) == before
    assert set(outcomes) == {b"old", b"new"}


def test_a_write_that_the_disk_cut_short_is_not_committed(artifacts, folder, monkeypatch):
    before, flush = contents(folder), temporary.flush
    for victim in range(len(manifest.read(artifacts.kind, folder).files) + 1):
        flushes = itertools.count()

        def lossy_flush(path, flushes=flushes, victim=victim):
            if path.is_file() and next(flushes) == victim:
                os.truncate(path, path.stat().st_size - 1)
            flush(path)

        monkeypatch.setattr(temporary, "flush", lossy_flush)
        with pytest.raises(tw.InputError, match="the disk did not keep"):
            artifacts.write(folder, b"new")
        assert contents(folder) == before


def test_all_is_on_the_disk_before_the_manifest_is_replaced(artifacts, tmp_path, monkeypatch):
    flushed, before_manifest, replace = [], [], Path.replace

    def noting(path, target):
        if target.name == artifacts.kind.manifest:
            before_manifest.extend(flushed)
            flushed.clear()
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", noting)
    artifacts.write(folder := tmp_path / "artifact", b"new")
    assert {path.stat().st_ino for path in (tmp_path, folder, *folder.rglob("*"))} <= set(before_manifest)
    assert folder.stat().st_ino in flushed


def test_a_reader_that_a_write_overtakes_gets_the_new_edition(artifacts, folder, monkeypatch):
    read_if_present, pending = files.read_if_present, [b"new"]

    def overtaken(path):
        if pending:
            artifacts.write(folder, pending.pop())
        return read_if_present(path)

    monkeypatch.setattr(files, "read_if_present", overtaken)
    assert artifacts.read(folder) == b"new"


@pytest.mark.parametrize(
    ("change", "message"), [({"format": "other"}, "belongs to something else"), ({"version": 99}, "newer Tilewright")]
)
def test_a_manifest_that_is_not_ours_is_kept(artifacts, folder, change, message):
    path = folder / artifacts.kind.manifest
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    before = contents(folder)
    for use in (artifacts.read, lambda folder: artifacts.write(folder, b"new")):
        with pytest.raises(tw.InputError, match=message):
            use(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("part", ["content", "files"])
def test_an_altered_manifest_is_refused(artifacts, folder, part):
    path = folder / artifacts.kind.manifest
    envelope = json.loads(path.read_text())
    path.write_text(json.dumps(envelope, indent=2))
    assert artifacts.read(folder) == b"old"  # reformatting alters nothing
    envelope[part]["notes.txt"] = ""
    path.write_text(json.dumps(envelope, separators=(",", ":")))
    with pytest.raises(tw.InputError, match="it was altered"):
        artifacts.read(folder)


@pytest.mark.parametrize("artifacts", [Bundles(), Packs()], ids=["bundle", "pack"])
def test_a_users_own_manifest_json_is_kept(artifacts, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(tw.InputError, match=r"manifest\.json is not a \w+'s manifest"):
        artifacts.write(tmp_path, b"new")
    assert contents(tmp_path) == {"manifest.json": b'{"name": "my web app"}'}


def test_a_file_is_not_taken_for_a_folder(artifacts, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(tw.InputError, match="is a file"):
        artifacts.write(tmp_path / "file", b"new")
    assert contents(tmp_path) == {"file": b"mine"}


def test_a_bundle_and_a_model_keep_the_libraries_that_they_share(tmp_path):
    for first, second in itertools.permutations([Bundles(), Models()]):
        folder = tmp_path / first.kind.format
        first.write(folder, b"old")
        second.write(folder, b"old")
        first.write(folder, b"new")
        assert (first.read(folder), second.read(folder)) == (b"new", b"old")
        second.write(folder, b"new")
        assert not (folder / library_name(b"old")).exists()


def test_exports_at_the_same_time_all_add_to_the_bundle(tmp_path):
    names = [f"operator{number}" for number in range(6)]
    threads = [threading.Thread(target=Bundles().write, args=(tmp_path / "b", name.encode(), name)) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    entries = bundle.read(tmp_path / "b")
    assert sorted(entry.operator["family"] for entry in entries) == names
    assert contents(tmp_path / "b").keys() == {"manifest.json", *(name for entry in entries for name in entry.files)}


def test_weights_are_whole_after_short_writes_and_a_failed_write_is_an_error(tmp_path, monkeypatch):
    tensors, writev = [torch.arange(count, dtype=torch.float32) for count in (5000, 3, 1024)], os.writev
    monkeypatch.setattr(os, "writev", lambda file, buffers: writev(file, [b"".join(buffers)[:7001]]))
    with draft.draft(tmp_path) as model:
        constants = model.constants(tensors)
        model.commit({}, {})
    stored, before = next(tmp_path.glob("weights-*")).read_bytes(), contents(tmp_path)
    for tensor, constant in zip(tensors, constants, strict=True):
        assert stored[constant.offset : constant.offset + constant.bytes] == tensor.numpy().tobytes()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "writev", full)
    with pytest.raises(tw.InputError, match="No space left"), draft.draft(tmp_path) as model:
        model.constants([torch.ones(9)])
        model.commit({}, {})
    assert contents(tmp_path) == before


def test_equal_weights_are_stored_once_and_nearly_equal_ones_twice(tmp_path):
    large = torch.arange(700_000, dtype=torch.float32)
    nearly = large.clone()
    nearly[654_321] += 1  # a sample of the bytes misses it
    tensors = [large, torch.ones(3), torch.ones(3), nearly, torch.ones(3).view(torch.int32), torch.ones(0)]
    with draft.draft(tmp_path) as model:
        constants = model.constants(tensors)
        assert model.constants([tensor.clone() for tensor in tensors]) == constants and len(set(constants)) == 5
        model.commit({}, {})
    stored = next(tmp_path.glob("weights-*")).read_bytes()
    for tensor, constant in zip(tensors, constants, strict=True):
        assert stored[constant.offset : constant.offset + constant.bytes] == tensor.numpy().tobytes()
