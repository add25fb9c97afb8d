"""What commit 46f6c2a stored. Every later release must open it whole: never write 46f6c2a/ again."""

import json
import pickle
import platform

import pytest
import released_cases as cases
import released_models as models
import torch

import tilewright as tw
from tilewright.quantization.recipe import FIXED_STEPS, Recipe
from tilewright.records import Database, import_records
from tilewright.runtime.saved import folder as folders

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="its kernels are for x86-64")


@pytest.fixture(scope="module")
def answers(stored):
    return {name: torch.tensor(values) for name, values in json.loads((stored / "answers.json").read_text()).items()}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no compiler")


@pytest.mark.parametrize("name", ["encoder", "int8_encoder"])
def test_a_saved_encoder_gives_the_same_answer(stored, answers, no_compiler, name):
    served, inputs = tw.load_model(stored / name), models.tokens(3, 7)
    arrays = {key: tensor.numpy() for key, tensor in inputs.items()}
    for given in (inputs, arrays, arrays):  # the last call is native from end to end
        found = torch.as_tensor(served(**given)["last_hidden_state"])
        torch.testing.assert_close(found, answers[name], atol=1e-5, rtol=0)


def test_a_saved_int8_classifier_gives_the_same_answer(stored, answers, no_compiler):
    found = tw.load_model(stored / "int8_classifier")(models.images(3))
    torch.testing.assert_close(found, answers["int8_classifier"], atol=1e-5, rtol=0)


def test_a_saved_language_model_generates_the_same_tokens(stored, answers, no_compiler):
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    result = tw.load_model(stored / "language_model").generate(cases.TOKENS, torch.ones_like(cases.TOKENS), **options)
    assert torch.equal(result.sequences, answers["generated"])
    torch.testing.assert_close(result.logits[-1], answers["generated_logits"], atol=1e-5, rtol=0)


def test_a_quantised_folder_with_low_bit_embeddings_gives_the_same_output(stored, answers):
    model = tw.load_quantized(stored / "low_bit_weights")
    torch.testing.assert_close(model(cases.TOKENS).logits[:, -1], answers["low_bit_weights"], atol=1e-4, rtol=0)


def test_a_calibrated_quantised_folder_gives_the_same_output(stored, answers):
    model = tw.load_quantized(stored / "calibrated_weights", model=models.classifier())
    torch.testing.assert_close(model(models.images(3)), answers["calibrated_weights"], atol=1e-5, rtol=0)
    assert not torch.equal(models.classifier()(models.images(3)), answers["calibrated_weights"])


def test_pickled_kernels_of_every_family_run(stored, operators, assert_serves):
    kernels = pickle.loads((stored / "kernels.pickle").read_bytes())
    _, inputs, function = operators["quantized"]
    torch.testing.assert_close(kernels.pop("bound")(inputs[0]), function(*inputs), atol=1e-4, rtol=1e-4)
    # A module holds its portable weight, and would look for its kernel in the database of the CPU that pickled it.
    state, (_, weight, bias) = kernels.pop("module").state_dict(), inputs
    assert torch.equal(state["codes"], weight.codes) and torch.equal(state["bias"], bias)
    assert kernels.keys() == operators.keys() - {"scheduled"}
    for name, kernel in kernels.items():
        assert_serves(kernel, name)


def test_an_exported_program_runs(stored, operators, no_compiler):
    from tilewright import load  # noqa: F401 (it registers the operator)

    _, inputs, function = operators["quantized"]
    found = torch.export.load(stored / "program.pt2").module()(inputs[0])
    torch.testing.assert_close(found, function(*inputs) + 1, atol=1e-4, rtol=1e-4)


def test_a_bundle_serves_every_family_and_a_model(stored, operators, assert_serves, no_compiler):
    for name, (op, _, _) in operators.items():
        if op.family != "scheduled":
            assert_serves(tw.load(op, bundle=stored / "bundle"), name)
    model = cases.Model()
    fast = tw.compile(model, bundle=stored / "bundle")
    torch.testing.assert_close(fast(cases.IMAGE), model(cases.IMAGE), atol=1e-4, rtol=0)
    assert len(tw.explain(fast).tuned) == 10


def test_an_export_with_profiles_opens_whole(stored, db):
    import_records(stored / "records.jsonl", db)
    exported = [json.loads(line) for line in (stored / "records.jsonl").read_text().splitlines()]
    names = {line["model"]["name"] for line in exported if "model" in line}
    assert len(names) >= 3
    for path in (db, stored / "tuning.db"):
        with Database(path) as database:
            assert {record.id for record in database.records()} == {line["id"] for line in exported}
            assert all(model.parts for name in names for model in database.models(name))
            assert all(database.models(name) for name in names)
        assert not tw.check_records(path)  # their kernels are unchanged, so none is stale


def test_a_saved_models_quantisation_is_read_as_a_recipe(stored):
    assert Recipe.from_dict(folders.read(stored / "int8_encoder")["source"]["recipe"]) == FIXED_STEPS
    assert "recipe" not in folders.read(stored / "encoder")["source"]
