"""Saved models in bfloat16 and int8, at sizes that they were not saved at."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from small_networks import NETWORKS, change

import tilewright as tw
from tilewright.cli import samples
from tilewright.models.saving.reference import EagerReference

pytestmark = pytest.mark.usefixtures("every_layer_saves_time")


def operators(served):
    return [entry.operator for entry in tw.explain(served).tuned]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_calibrated_model_is_as_close_as_in_torch(save, name):
    model, inputs = NETWORKS[name]()
    original = copy.deepcopy(model)
    tw.quantize(model, "int8", activations="int8", calibration=[inputs() for _ in range(24)])
    served = save(model, **inputs(2))
    for given in (inputs(1), inputs(3, 41, 36)):
        expected = original(**given)[0]
        assert change(served(**given)[0], expected) < 1.3 * change(model(**given)[0], expected) < 0.08
    if name == "resnet":  # it is pooled to one pixel
        given = inputs(1, 4, 3)
        assert change(served(**given)[0], model(**given)[0]) < 0.02
    assert not any(each.startswith(("linear", "conv2d")) for each in operators(served))


def test_a_saved_encoder_is_right_past_its_ranges(save):
    model, _ = NETWORKS["bert"]()
    original, x = copy.deepcopy(model), torch.randn(3, 20, 32)
    narrow = torch.arange(32) < 4  # the other features are silent in calibration
    batches = [{"inputs_embeds": torch.randn(2, 20, 32) * narrow} for _ in range(24)]
    tw.quantize(model, "int8", activations="int8", calibration=batches)
    served = save(model, inputs_embeds=x, dynamic={})
    clean = served(inputs_embeds=x.numpy())[0]
    assert change(clean, original(inputs_embeds=x)[0]) < 0.05
    x[1, 7, 3] = torch.nan
    found = served(inputs_embeds=x.numpy())[0]
    assert np.isnan(found[1]).all() and np.array_equal(found[::2], clean[::2])


@pytest.mark.parametrize(("name", "way"), [*((name, "autocast") for name in NETWORKS), ("bert", "cast")])
def test_bfloat16_is_about_as_close_as_in_torch(save, name, way):
    model, inputs = NETWORKS[name]()
    narrow, given = copy.deepcopy(model).bfloat16() if way == "cast" else model, inputs(3, 41, 36)
    with torch.autocast("cpu", enabled=way == "autocast"):
        served, eager = save(narrow, **inputs(2)), narrow(**given)[0]
    expected, found = model(**given)[0], served(**given)[0]
    assert found.dtype == eager.dtype and 0 < change(found, expected) < 1.25 * change(eager, expected)
    layers = [each for each in operators(served) if each.startswith(("linear", "conv2d"))]
    assert layers and all("bfloat16" in each for each in layers)


def test_torchs_own_encoder_under_autocast(save):
    model, x = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 32)
    with torch.autocast("cpu"):
        served = save(model, x, dynamic={})
    assert 0 < change(served(x), model(x)) < 0.01 and torch.backends.mha.get_fastpath_enabled()


@pytest.fixture
def pictures(tmp_path):
    folder, rng = tmp_path / "pictures", np.random.default_rng(0)
    (folder / "more").mkdir(parents=True)
    for name, mode in (("a.JPG", "RGB"), ("b.png", "RGBA"), ("more/c.png", "L"), ("d.gif", "P")):
        Image.fromarray(rng.integers(0, 255, (40, 50, 3), np.uint8)).convert(mode).save(folder / name)
    for stray in ("._a.JPG", "Thumbs.db", "labels.txt"):
        (folder / stray).write_bytes(b"\0\5")
    return folder


def test_build_calibrates_on_a_folder_of_images(cli, db, tmp_path, pictures):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(source := tmp_path / "source")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(source)
    options = "--quantize", "int8", "--calibration", pictures, "--image-size", 32, "--trials", 1, "--db", db
    status, out, err = cli("build", source, "--output", tmp_path / "saved", *options)
    assert status == 0 and "quantised 4 layers" in out, err
    status, out, err = cli("bench-model", tmp_path / "saved", "--peers", "eager", "--seconds", 0, "--format", "json")
    assert status == 0 and (row := json.loads(out)[0])["precision"] == "int8" and 0 < row["error"] < 0.1, err


def test_text_reads_the_same_however_it_was_saved(tmp_path):
    (path := tmp_path / "lines.txt").write_bytes("\ufeffcafé one\r\n\r\n  two \rthree".encode())
    assert samples.read(path) == ["café one", "two", "three"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n", "has no text"), ("text".encode("utf-16"), "not text in UTF-8"), (b"caf\xe9", "not text in UTF-8")],
)
def test_a_bad_calibration_file_is_named_before_the_model_loads(cli, tmp_path, content, message):
    (path := tmp_path / "lines.txt").write_bytes(content)
    status, _, err = cli("build", "no/such", "-o", tmp_path / "saved", "--quantize", "int8", "--calibration", path)
    assert status == 2 and message in " ".join(err.split()) and not (tmp_path / "saved").exists()


@pytest.mark.parametrize("unsteady_draws", [1, 100])
def test_where_eager_is_mere_noise_the_check_takes_other_values(save, monkeypatch, unsteady_draws):
    """That happens where a classifier's logits are all near 0. If no values agree, nothing is saved."""
    at = EagerReference.at

    def noisy_for_one_row(self, extents, start=0):
        if isinstance(outcome := at(self, extents, start), Exception):
            return outcome
        (name, result), *inputs = outcome
        noisy = len(result) == 1 and start < unsteady_draws
        return [(name, 1e-3 * torch.randn_like(result) if noisy else result), *inputs]

    model, x = torch.nn.Sequential(torch.nn.Linear(32, 32)), torch.randn(4, 32)
    tw.quantize(model, "int8", activations="int8", calibration=[torch.randn(64, 32)])
    monkeypatch.setattr(EagerReference, "at", noisy_for_one_row)
    if unsteady_draws == 1:
        torch.testing.assert_close(save(model, x)(x[:1]), model(x[:1]), atol=1e-3, rtol=0)
    else:
        with pytest.raises(tw.Error, match="fails its check"):
            save(model, x)
