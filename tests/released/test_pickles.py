"""What commit 46f6c2a let users pickle. Pickles name classes by their modules, and those have moved since."""

import json
import pickle
import platform
import tarfile
from pathlib import Path

import pytest
import released_cases as cases
import released_models as models
import torch

import tilewright as tw

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="its kernels are for x86-64")


@pytest.fixture(scope="module")
def pickles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pickles")
    with tarfile.open(Path(__file__).with_name("46f6c2a") / "pickles.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "pickles"


@pytest.fixture(scope="module")
def load(pickles):
    def unpickled(name):
        if (pickles / f"{name}.pt").exists():
            return torch.load(pickles / f"{name}.pt", weights_only=False)
        return pickle.loads((pickles / f"{name}.pickle").read_bytes())

    return unpickled


def answer(folder, name):
    return torch.tensor(json.loads((folder / "answers.json").read_text())[name])


def test_low_bit_layers_with_a_shared_embedding_give_the_same_output(pickles, load):
    model = load("low_bit")
    torch.testing.assert_close(model(cases.TOKENS), answer(pickles, "low_bit"), atol=1e-4, rtol=0)
    assert model[0].table is model[2] and model[1].weight.format.dtype == "int4"


def test_a_calibrated_model_gives_the_same_output_and_can_be_saved(pickles, load, tmp_path):
    tw.save_quantized(load("calibrated"), tmp_path)
    for model in (load("calibrated"), tw.load_quantized(tmp_path, models.classifier())):
        torch.testing.assert_close(model(models.images(3)), answer(pickles, "calibrated"), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:.*in torch")
def test_a_compiled_model_and_a_compiled_function_run(pickles, load):
    model, x = load("compiled"), models.features()
    torch.testing.assert_close(model(x), answer(pickles, "compiled"), atol=1e-5, rtol=0)
    assert tw.explain(model).fallback  # it is still compiled, though its database is gone
    torch.testing.assert_close(load("compiled_function")(x), torch.nn.functional.silu(x))


def test_a_saved_model_and_its_results_load(stored, load, monkeypatch):
    monkeypatch.chdir(stored)  # the model's path is relative to the current directory
    served, fields = load("saved_model"), load("fields")
    expected = answer(stored, "encoder")
    torch.testing.assert_close(served(**models.tokens(3, 7)).last_hidden_state, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(fields.last_hidden_state, expected, atol=1e-5, rtol=0)
    assert fields[0] is fields["last_hidden_state"] and fields.attentions is None
    assert load("inputs") == served.inputs
    named = load("named")
    assert torch.equal(named.indices, models.features().argmax(1)) and named.values is named[0]


def test_a_cache_continues_its_generation(stored, load):
    generated, expected = load("generated"), answer(stored, "generated")
    assert torch.equal(generated.sequences, expected[:, :-4]) and len(generated.logits) == 4
    served = tw.load_model(stored / "language_model")
    for cache in (load("cache"), generated.cache):
        assert cache.get_seq_length() == generated.sequences.shape[1] - 1
        mask = torch.ones_like(generated.sequences)
        assert torch.equal(
            served.generate(generated.sequences, mask, past_key_values=cache, max_new_tokens=4), expected
        )


def test_reports_and_results_keep_their_fields(load):
    report, calibrated = load("report"), load("calibrated_report")
    assert len(report.layers) == 9 and report.quantized_bytes < report.float_bytes and "9 layers" in str(report)
    assert 0 < calibrated.error < 0.1 and "the output changed by" in str(calibrated)
    tuned, explanation = load("model_result"), load("explanation")
    assert [result.best.status for result in tuned.results] == ["ok", "ok"] and tuned.coverage > 0
    assert {step.modules for step in explanation.tuned} == {("0",), ("2",)} and "2 tuned kernels" in repr(explanation)
    (result,) = load("results")
    assert result.op == tw.ops.linear(2, 8, 8) and result.best.seconds > 0
