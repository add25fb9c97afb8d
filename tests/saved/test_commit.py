"""What a save does with tokenizers' files. tests/artifacts/ has the guarantees that all artifacts share."""

import json
import os
import pickle
import platform
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import released_models
import torch
import transformers
from torch import nn

import tilewright as tw
from tilewright import digests
from tilewright.artifacts.kinds import SAVED_MODEL
from tilewright.models.saving import save as saving
from tilewright.models.saving.captured_model import CapturedModel
from tilewright.runtime.saved import folder as folders

pytestmark = pytest.mark.filterwarnings("ignore:.*(default schedules|was tuned for)")

X = np.arange(8, dtype=np.float32).reshape(2, 4)
CHAT = {"tokenizer.json": b"chat", "chat_template.jinja": b"{{ a }}", "more/b.jinja": b"{{ b }}", "same.json": b"{}"}
BASE = {"tokenizer.json": b"base", "same.json": b"{}"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models with their own files, and one with none. Each has a `folder` that holds just it."""
    torch.manual_seed(0)
    made = {}
    for name, files in (("chat", CHAT), ("base", BASE), ("bare", {})):
        captured = CapturedModel(nn.Linear(4, 3), torch.from_numpy(X), None, {})
        folder = tmp_path_factory.mktemp(name) / "model"

        def save(path, captured=captured, files=files):
            saving.save(captured, path, path.parent / "none.db", 1, files=files)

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


def format_1_folder(tmp_path, **source):
    """Return a model that format 1 stored, with a tokenizer beside it. `build` recorded its options in `source`."""
    archive = Path(__file__).parents[1] / "released" / "46f6c2a" / "stored.tar.xz"
    released_models.extract_stored(archive, tmp_path / "stored")
    folder = tmp_path / "stored" / "int8_classifier"
    manifest = json.loads((folder / SAVED_MODEL.manifest).read_text())
    manifest["model"]["source"] |= source
    (folder / SAVED_MODEL.manifest).write_text(json.dumps(manifest | {"checksum": digests.of_json(manifest["model"])}))
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).write_bytes(CHAT[name])
    return folder


@pytest.fixture
def old_folder(tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("the stored kernels are for x86-64")
    return format_1_folder(tmp_path, image_size=None)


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


def test_a_kill_leaves_no_model_with_the_last_ones_tokenizer(models, folder, monkeypatch):
    copies = interrupted_copies(models.bare.save, folder, monkeypatch)
    assert {(holds(copy, models.chat), holds(copy, models.bare)) for copy in copies} == {(True, False), (False, True)}


def test_a_kill_leaves_no_model_with_the_tokenizer_of_format_1(models, old_folder, monkeypatch):
    served = [tw.load_model(copy) for copy in interrupted_copies(models.bare.save, old_folder, monkeypatch)]
    outcomes = {(model.name, *sorted(model.files)) for model in served}
    assert outcomes == {("Sequential", "chat_template.jinja", "tokenizer.json"), ("Linear",)}


def test_a_damaged_manifest_is_replaced(models, tmp_path):
    (tmp_path / SAVED_MODEL.manifest).write_text("{")
    models.chat.save(tmp_path)
    assert holds(tmp_path, models.chat)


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


def test_a_build_of_format_1_is_replaced_with_its_tokenizer(models, old_folder):
    (added := old_folder / "vocab.txt").write_text("added a day later")
    os.utime(added, (added.stat().st_mtime + 86400,) * 2)
    (old_folder / "chat_template.jinja").write_text("edited at once")
    models.base.save(old_folder)
    [copies] = old_folder.glob("replaced-*")
    assert contents(copies) == {"tokenizer.json": b"chat", "chat_template.jinja": b"edited at once"}
    shutil.rmtree(copies)
    assert contents(old_folder) == contents(models.base.folder) | {"vocab.txt": b"added a day later"}


@pytest.mark.parametrize("source", [{}, {"image_size": None, "class": "GraphModule"}], ids=["save_model", "pt2"])
def test_a_tokenizer_that_build_cannot_have_put_beside_format_1_is_the_users(models, tmp_path, source):
    folder = format_1_folder(tmp_path, **source)
    with pytest.raises(tw.InputError, match="would overwrite"):
        models.base.save(folder)
    models.bare.save(folder)
    assert tw.load_model(folder).files["tokenizer.json"] == b"chat"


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
