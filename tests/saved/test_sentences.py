"""`encode` and `predict` against sentence-transformers itself."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_sources import WIDTH, bert, edit_weights, load, update_json

import tilewright as tw
from tilewright.cli import samples
from tilewright.quantization.recipe import Recipe
from tilewright.runtime.text.sentences import Sentences, batches_by_length

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
TEXTS = ["the cat", "The Cat sat on the mat", "", "dog " * 40, "a b c é", "the dog sat"]
PAIRS = [("the cat", "The Cat sat on the mat"), ("dog " * 30, "a b " * 9), ("", "mat"), ("a", "b " * 40)]
LIMIT = 12


def assert_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def sentence_model(folder, modes=("mean",), include_prompt=True, layers=(), **options):
    transformer = modules.Transformer(str(bert(folder / "bert")), max_seq_length=LIMIT)
    pooling = modules.Pooling(WIDTH, modes, include_prompt)
    SentenceTransformer(modules=[transformer, pooling, *layers], **options).save(str(folder / "source"), None, False)
    return folder / "source"


def in_eager(folder):
    """Serve the module that `build` would save, without compiling it."""
    loaded = load(folder)

    @torch.no_grad()
    def run(**arrays):
        return loaded.module(**{name: torch.from_numpy(array) for name, array in arrays.items()})

    return Sentences(run, dict.fromkeys(loaded.kwargs, (None, None)), loaded.files, loaded.task)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A model with every pooling mode, every kind of layer, prompts and lower-casing."""
    torch.manual_seed(0)
    layers = [
        modules.Dense(len(MODES) * WIDTH, 12, use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(12),
        modules.Dense(12, 10, bias=False, activation_function=torch.nn.GELU()),
        modules.Normalize(),
    ]
    options = {"prompts": {"query": "query: ", "cat": "Cat "}, "default_prompt_name": "cat", "truncate_dim": 8}
    folder = sentence_model(tmp_path_factory.mktemp("sentences"), MODES, False, layers, **options)
    update_json(folder / "sentence_bert_config.json", do_lower_case=True)
    return folder


@pytest.fixture(scope="module")
def library(source):
    return SentenceTransformer(str(source))


@pytest.fixture(scope="module")
def served(source, library):
    tw.save_model(library, source.parent / "saved", db=source.parent / "tuning.db")
    return tw.load_model(source.parent / "saved")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt_name": "query", "batch_size": 2},
        {"prompt_name": "document"},
        {"prompt": "the dog ", "normalize_embeddings": True},
        {"prompt": "", "truncate_dim": 10, "show_progress_bar": False, "convert_to_numpy": True},
    ],
)
def test_encode_gives_the_vectors_of_the_library(served, library, options):
    assert_close(served.encode(TEXTS, **options), library.encode(TEXTS, **options))


def test_encode_takes_one_text_no_text_and_any_sequence(served, library):
    assert_close(served.encode("the cat"), library.encode("the cat"))
    assert_close(served.encode(np.array(TEXTS)), library.encode(TEXTS))
    assert served.encode([]).shape == library.encode([]).shape


def test_a_plain_call_gives_the_transformers_outputs_and_then_the_vector(served, library):
    features = library.preprocess(TEXTS)
    output = served(**{wanted.name: features[wanted.name].numpy() for wanted in served.inputs})
    with torch.no_grad():
        expected = library(features)
    assert list(output) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    assert_close(output[0], expected["token_embeddings"].numpy())
    assert_close(output.sentence_embedding, expected["sentence_embedding"].numpy())


def test_threads_share_one_model(served):
    calls = [(TEXTS[start:], prompt) for start in range(5) for prompt in ("", "the ", "query: ")] * 4
    expected = [served.encode(texts, prompt=prompt) for texts, prompt in calls]
    fresh = tw.load_model(served.path)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda call: fresh.encode(call[0], prompt=call[1]), calls)
    assert all(map(np.array_equal, found, expected))


def test_encode_imports_neither_torch_nor_transformers(served, python):
    script = """
import json, sys
import tilewright as tw
print(json.dumps(tw.load_model(sys.argv[1]).encode("the cat").tolist()))
assert not {"torch", "transformers", "sentence_transformers"} & sys.modules.keys()
"""
    assert_close(np.float32(json.loads(python(script, served.path))), served.encode("the cat"))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (TEXTS, {"precision": "int8"}, "precision='int8'"),
        (TEXTS, {"convert_to_tensor": True}, "convert_to_tensor"),
        (TEXTS, {"pool": None}, "no option pool"),
        (TEXTS, {"prompt_name": "passage"}, "no prompt named 'passage'; it has query, document, cat"),
        (TEXTS, {"batch_size": 0}, "batch_size must be a positive integer"),
        (["a", None], {}, r"inputs\[1\] must be a text"),
        (b"a", {}, "not a bytes"),
        ("\ud800", {}, "not valid text"),
    ],
)
def test_encode_refuses_by_name(served, inputs, options, message):
    with pytest.raises(tw.InputError, match=message):
        served.encode(inputs, **options)


def test_an_encoder_has_no_predict(served):
    with pytest.raises(tw.InputError, match="has no predict"):
        served.predict(PAIRS)


def test_the_folders_tokenizer_cuts_at_the_models_limit(tmp_path):
    folder = sentence_model(tmp_path)
    stale = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stale.enable_truncation(5)
    stale.enable_padding(length=5)
    stale.save(str(folder / "tokenizer.json"))
    saved = tokenizers.Tokenizer.from_buffer(load(folder).files["tokenizer.json"])
    assert (len(saved.encode("cat")), len(saved.encode("cat " * 40))) == (3, LIMIT)


def test_a_folder_of_an_early_release_is_read(tmp_path):
    """Its transformer is in a subfolder and declares a head that it lacks, and its settings have their old names."""
    update_json(bert(tmp_path / "0_Transformer") / "config.json", architectures=["BertForMaskedLM"])
    update_json(tmp_path / "0_Transformer/sentence_bert_config.json", max_seq_length=7, do_lower_case=False)
    (tmp_path / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    update_json(tmp_path / "1_Pooling/config.json", word_embedding_dimension=WIDTH, **flags)
    listed = [
        {"idx": index, "name": str(index), "path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(["Transformer", "Pooling", "Normalize"])
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    assert_close(in_eager(tmp_path).encode(TEXTS), SentenceTransformer(str(tmp_path)).encode(TEXTS))


def test_pooling_takes_padding_on_the_left(source, library):
    features = library.preprocess(TEXTS, processing_kwargs={"text": {"padding_side": "left"}})
    assert not features["attention_mask"][0, 0]
    with torch.no_grad():
        found = load(source).module(features["input_ids"], features["attention_mask"]).sentence_embedding
        assert_close(found.numpy(), library(features)["sentence_embedding"].numpy())


def rename_module(folder, old, new):
    path = folder / "modules.json"
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: rename_module(folder, '.Dense"', '.LSTM"'), "the module LSTM"),
        (lambda folder: rename_module(folder, "sentence_transformers.base.modules.dense", "own"), "'own.Dense'"),
        (lambda folder: update_json(folder / "1_Pooling/config.json", pooling_mode="median"), "mode 'median'"),
        (lambda folder: update_json(folder / "1_Pooling/config.json", skip_stop_words=True), "skip_stop_words"),
        (lambda folder: (folder / "1_Pooling/config.json").unlink(), "lacks 1_Pooling/config.json"),
        (lambda folder: update_json(folder / "2_Dense/config.json", activation_function="own.Tanh"), "own.Tanh"),
        (lambda folder: update_json(folder / "2_Dense/config.json", module_input_name="tokens"), "module_input_name"),
        (lambda folder: edit_weights(folder / "2_Dense", lambda old: {"w": old["linear.weight"]}), "linear.weight"),
        (lambda folder: update_json(folder / "sentence_bert_config.json", query_length=4), "query_length"),
        (
            lambda folder: update_json(folder / "config_sentence_transformers.json", model_type="SparseEncoder"),
            "Sparse",
        ),
    ],
)
def test_an_unknown_module_or_setting_is_refused_by_name(tmp_path, damage, message):
    damage(folder := sentence_model(tmp_path, layers=[modules.Dense(WIDTH, 4)]))
    with pytest.raises(tw.InputError, match=message):
        load(folder)
    assert type(load(folder, head=False).module) is transformers.BertModel


def test_batches_hold_each_text_once_and_little_padding():
    lengths = [3, 200, 4, 3, 199, 3, 4]
    assert list(batches_by_length(lengths, 4)) == [[1, 4], [2, 6, 0, 3], [5]]


def test_a_built_cross_encoder_gives_the_scores_of_the_library(cli, tmp_path, db):
    folder = bert(tmp_path / "source", transformers.BertForSequenceClassification, num_labels=1)
    assert cli("build", folder, "-o", tmp_path / "saved", "--db", db, "--time-limit", 0)[0] == 0
    served, library = tw.load_model(tmp_path / "saved"), CrossEncoder(str(folder))
    for options in ({}, {"activation_fn": torch.nn.Identity(), "batch_size": 1}, {"prompt": "query: "}):
        assert_close(served.predict(PAIRS, **options), library.predict(PAIRS, **options))
    assert_close(served.predict(PAIRS[0]), library.predict(PAIRS[0]))
    assert served.predict([]).shape == (0,)
    with pytest.raises(tw.InputError, match=r"inputs\[1\] must be a pair of texts, and has 3 items"):
        served.predict([("a", "b"), ("a", "b", "c")])


@pytest.mark.parametrize(
    "settings",
    [
        {"num_labels": 3},
        {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"num_labels": 1, "sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    ],
)
def test_a_cross_encoder_keeps_its_activation(tmp_path, settings):
    library = CrossEncoder(str(bert(tmp_path / "old", transformers.BertForSequenceClassification, **settings)))
    library.save(str(tmp_path / "new"), create_model_card=False)
    for folder in ("old", "new"):
        served = in_eager(tmp_path / folder)
        for options in ({}, {"apply_softmax": True}):
            assert_close(served.predict(PAIRS, **options), library.predict(PAIRS, **options))


def test_a_calibration_line_with_a_tab_is_a_pair(tmp_path, source):
    (path := tmp_path / "lines.txt").write_text("the cat\tsat on\n")
    scorer = load(bert(tmp_path / "scorer", transformers.BertForSequenceClassification))
    [batch] = samples.batches(path, scorer.module, scorer.preprocessor, scorer.kwargs)
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1]]
    [batch] = samples.batches(path, scorer.module, scorer.preprocessor, scorer.kwargs, exact=True)
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1, 1]]
    # An encoder reads one text at a time, after its default prompt and in lower case.
    encoder = load(source)
    batches = samples.batches(path, encoder.module, encoder.preprocessor, encoder.kwargs)
    texts = [encoder.preprocessor.decode(batch["input_ids"][0]) for batch in batches]
    assert texts == ["[CLS] cat the cat [SEP]", "[CLS] cat sat on [SEP]"]


def test_some_calibration_samples_are_padded(tmp_path):
    (path := tmp_path / "lines.txt").write_text("the cat\n" * 9)
    scorer = load(bert(tmp_path / "scorer", transformers.BertForSequenceClassification))
    batches = samples.batches(path, scorer.module, scorer.preprocessor, scorer.kwargs)
    masks = [batch["attention_mask"].tolist() for batch in batches]
    assert masks.pop(7) == [[1, 1, 1, 1, 0, 0, 0, 0]] and masks == [[[1, 1, 1, 1]]] * 8


def test_the_error_of_calibration_is_that_of_the_vectors(tmp_path):
    (path := tmp_path / "lines.txt").write_text("the cat sat on the mat\n")
    folder = sentence_model(tmp_path)
    narrow, wide = load(folder, recipe=Recipe.of("int4", calibrated=True), calibration=str(path)), load(folder)
    [batch] = samples.batches(path, wide.module, wide.preprocessor, wide.kwargs)
    with torch.no_grad():
        found, expected = (loaded.module(**batch).sentence_embedding for loaded in (narrow, wide))
    assert narrow.report.error == pytest.approx(float((found - expected).norm() / expected.norm()), rel=1e-3)
