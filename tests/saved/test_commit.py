"""A save replaces the last one whole, and touches nothing else."""

import errno
import json
import os
import pickle
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tilewright as tw
from tilewright.models.saving import draft
from tilewright.models.saving.save import Saver
from tilewright.runtime import bundle
from tilewright.runtime.saved import folder as folders
from tilewright.runtime.saved import weights

pytestmark = pytest.mark.filterwarnings("ignore:.*default schedules")

X = np.arange(8, dtype=np.float32).reshape(2, 4)
CHAT = {"tokenizer.json": b"chat", "chat_template.jinja": b"{{ a }}", "more/b.jinja": b"{{ b }}", "same.json": b"{}"}
BASE = {"tokenizer.json": b"base", "same.json": b"{}"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models with their own files, and one with none. Each has a `folder` that holds just it."""
    torch.manual_seed(0)
    made = {}
    for name, files in (("chat", CHAT), ("base", BASE), ("bare", {})):
        saver = Saver(nn.Linear(4, 3), torch.from_numpy(X), None, {}, files=files)
        folder = tmp_path_factory.mktemp(name) / "model"

        def save(path, saver=saver):
            saver.save(path, path.parent / "none.db", 1)

        save(folder)
        made[name] = types.SimpleNamespace(save=save, folder=folder, files=files, answer=tw.load_model(folder)(X))
    return types.SimpleNamespace(**made)


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models.chat.folder, tmp_path / "model")


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def holds(folder, model):
    served = tw.load_model(folder)
    return np.array_equal(served(X), model.answer) and served.files == model.files


def as_format_1(folder, built, kind="Linear"):
    """Rewrite the manifest as the first format had it, where `build` recorded its options."""
    model = folders.read(folder)
    content = np.fromfile(folder / model["weights"], np.uint8)
    for constant in model["machines"][0]["constants"]:
        start, size = constant[:2]
        constant.append(weights._crc32_of_sums(content[start : start + size + -size % weights.BLOCK]))
    for key in ("checksums", "files", "labels", "task", "generation"):
        del model[key]
    if built:
        model["source"] |= {"image_size": None, "class": kind}
    manifest = {"format": folders.FORMAT, "version": 1, "checksum": folders.digest(model), "model": model}
    (folder / folders.MANIFEST).write_text(json.dumps(manifest))


@pytest.fixture
def old_folder(folder):
    """A chat model that `build` saved in format 1."""
    shutil.rmtree(folder / "more")
    (folder / "same.json").unlink()
    as_format_1(folder, built=True)
    for path in folder.iterdir():
        path.touch()
    return folder


def interrupted_copies(save, folder, monkeypatch):
    """Return the folder as a kill would leave it before each rename or removal."""
    copies = []

    def copying_first(function):
        def step(*paths, **options):
            if isinstance(paths[-1], Path) and ".tilewright-temporary" not in str(paths[-1]):
                copy = folder.with_name(f"killed-{len(copies)}")
                copies.append(shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".*"), copy_function=os.link))
            return function(*paths, **options)

        return step

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        save(folder)
    return copies


def test_a_save_removes_the_last_models_files_and_keeps_the_users(models, folder):
    (folder / "notes.txt").write_text("mine")
    for model in (models.base, models.chat, models.chat, models.bare):
        model.save(folder)
        assert holds(folder, model) and contents(folder) == contents(model.folder) | {"notes.txt": b"mine"}


def test_a_kill_at_any_step_leaves_one_model_with_its_own_files(models, folder, monkeypatch):
    seen = []
    for copy in interrupted_copies(models.base.save, folder, monkeypatch):
        (model,) = [model for model in (models.chat, models.base) if holds(copy, model)]
        seen.append(model is models.base)
        # Other libraries read the files by their names.
        assert all(model.files.get(name) == content for name, content in contents(copy).items() if name in CHAT)
        models.bare.save(copy)
        assert contents(copy) == contents(models.bare.folder)
    assert seen == sorted(seen) and set(seen) == {False, True}


def test_a_kill_leaves_no_model_with_the_tokenizer_of_format_1(models, old_folder, monkeypatch):
    old = types.SimpleNamespace(answer=models.chat.answer, files=tw.load_model(old_folder).files)
    assert old.files.keys() == {"tokenizer.json", "chat_template.jinja"}
    copies = interrupted_copies(models.bare.save, old_folder, monkeypatch)
    assert {(holds(copy, old), holds(copy, models.bare)) for copy in copies} == {(True, False), (False, True)}


def test_a_failure_at_any_rename_leaves_the_old_folder(models, folder, monkeypatch):
    before, replace = contents(folder), Path.replace
    for failing in ("tilewright-saving.json", "weights-", "chat_template.jinja.", folders.MANIFEST):

        def full_disk(path, target, failing=failing):
            if Path(target).name.startswith(failing):
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(path, target)

        monkeypatch.setattr(Path, "replace", full_disk)
        with pytest.raises(tw.InputError, match="No space left"):
            models.base.save(folder)
        assert contents(folder) == before


def test_a_write_that_the_disk_cut_short_is_not_committed(models, folder, monkeypatch):
    before = contents(folder)
    monkeypatch.setattr(draft.shutil, "copyfileobj", lambda source, copy, _: copy.write(source.read()[:-1]))
    with pytest.raises(tw.InputError, match="the disk did not keep"):
        models.base.save(folder)
    assert contents(folder) == before


def test_all_is_on_the_disk_before_the_manifest_is_replaced(models, tmp_path, monkeypatch):
    flushed, before_manifest, replace = [], [], Path.replace

    def noting(path, target):
        if target.name == folders.MANIFEST:
            before_manifest.extend(flushed)
            flushed.clear()
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", noting)
    models.chat.save(folder := tmp_path / "model")
    assert {path.stat().st_ino for path in (tmp_path, folder, *folder.rglob("*"))} <= set(before_manifest)
    assert folder.stat().st_ino in flushed


def test_a_file_of_the_users_is_not_overwritten(models, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(tw.InputError, match=r"would overwrite tokenizer\.json"):
        models.chat.save(tmp_path)
    assert contents(tmp_path) == {"tokenizer.json": b"mine"}
    for _ in range(2):  # a model with no files of its own takes the user's
        models.bare.save(tmp_path)
        assert tw.load_model(tmp_path).files == {"tokenizer.json": b"mine"}


def test_a_file_that_the_user_changed_is_refused_and_kept(models, folder):
    (folder / "chat_template.jinja").write_text("mine")
    with pytest.raises(tw.InputError, match=r"chat_template\.jinja is damaged"):
        tw.load_model(folder)
    with pytest.raises(tw.InputError, match=r"would overwrite chat_template\.jinja"):
        models.chat.save(folder)
    models.base.save(folder)
    assert holds(folder, models.base) and (folder / "chat_template.jinja").read_text() == "mine"


@pytest.mark.parametrize("manifest", [{"format": "other"}, {"format": folders.FORMAT, "version": 99}])
def test_a_manifest_that_is_not_ours_is_kept(models, tmp_path, manifest):
    (tmp_path / folders.MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(tw.InputError, match=r"another program|newer Tilewright"):
        models.bare.save(tmp_path)
    assert contents(tmp_path) == {folders.MANIFEST: json.dumps(manifest).encode()}


def test_a_build_of_format_1_is_replaced_with_its_tokenizer(models, old_folder):
    with pytest.raises(tw.InputError, match="save it again"):
        tw.load_model(old_folder).generate([[1]])
    (added := old_folder / "vocab.txt").write_text("added a day later")
    os.utime(added, (added.stat().st_mtime + 86400,) * 2)
    (old_folder / "chat_template.jinja").write_text("edited at once")
    models.base.save(old_folder)
    [copies] = old_folder.glob("replaced-*")
    assert contents(copies) == {"tokenizer.json": b"chat", "chat_template.jinja": b"edited at once"}
    shutil.rmtree(copies)
    assert contents(old_folder) == contents(models.base.folder) | {"vocab.txt": b"added a day later"}


@pytest.mark.parametrize(("built", "kind"), [(False, "Linear"), (True, "GraphModule")], ids=["save_model", "pt2"])
def test_a_tokenizer_that_build_cannot_have_put_beside_format_1_is_the_users(models, folder, built, kind):
    as_format_1(folder, built, kind)
    with pytest.raises(tw.InputError, match="would overwrite"):
        models.base.save(folder)
    models.bare.save(folder)
    assert tw.load_model(folder).files["tokenizer.json"] == b"chat"


def test_a_bundle_in_the_same_folder_keeps_its_libraries(models, folder, db):
    op = tw.ops.linear(2, 3, 4)
    tw.tune(op, db=db, trials=1, progress=False)
    tw.export([op], folder, db=db)
    libraries = {name for entry in bundle.read(folder) for name in entry.files}
    # As if an earlier model had used the same kernel.
    (folder / folders.JOURNAL).write_text(json.dumps([[name, ""] for name in libraries]))
    models.base.save(folder)
    assert holds(folder, models.base) and libraries <= contents(folder).keys()


def test_a_load_that_a_save_overtakes_gives_the_new_model(models, old_folder, monkeypatch):
    files, saves = folders.files, [models.base.save]

    def overtaken(folder, digests):
        if saves:
            saves.pop()(old_folder)
        return files(folder, digests)

    monkeypatch.setattr(folders, "files", overtaken)
    assert holds(old_folder, models.base) and not saves


def test_a_pickle_gives_the_same_model_or_an_error(models, folder):
    pickled = pickle.dumps(tw.load_model(folder))
    models.chat.save(folder)
    assert np.array_equal(pickle.loads(pickled)(X), models.chat.answer)
    models.base.save(folder)
    with pytest.raises(tw.InputError, match="no longer holds the model that was pickled"):
        pickle.loads(pickled)


@pytest.fixture
def classifier(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=8, id2label={0: "no", 1: "é", 2: "yes"}, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(source := tmp_path / "source")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(source)
    return source


def test_build_refuses_a_users_tokenizer_before_it_tunes(cli, classifier, tmp_path, db):
    (folder := tmp_path / "model").mkdir()
    (folder / "tokenizer.json").write_text("mine")
    status, _, err = cli("build", classifier, "-o", folder, "--db", db, "--time-limit", 0)
    assert status == 2 and "tokenizer.json" in err and not db.exists()
    assert contents(folder) == {"tokenizer.json": b"mine"}


def test_build_with_no_time_saves_a_model_with_its_labels_and_tokenizer(cli, classifier, tmp_path, db, bert):
    assert cli("build", classifier, "-o", tmp_path / "model", "--db", db, "--time-limit", 0, "--length", 8)[0] == 0
    served = tw.load_model(tmp_path / "model")
    inputs = transformers.AutoTokenizer.from_pretrained(served.path)("a a", return_tensors="pt")
    expected = transformers.BertForSequenceClassification.from_pretrained(classifier)(**inputs).logits
    torch.testing.assert_close(served(**inputs).logits, expected)
    assert served.labels == {0: "no", 1: "é", 2: "yes"} and bert.served.labels is None
