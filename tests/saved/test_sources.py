"""What `build` takes of a model: all of it, or nothing."""

import json
import shutil

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from language_models import byte_tokenizer, tiny, write_gguf
from tiny_sources import VOCABULARY, WIDTH, bert, edit_weights, load, update_json

import tilewright as tw
from tilewright.cli import samples
from tilewright.cli.sources import Source
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.runtime.text.tokenizer import Tokenizer

Classifier = transformers.BertForSequenceClassification


def without(prefix):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


def adding(name, *shape):
    return lambda tensors: tensors | {name: torch.zeros(shape)}


@pytest.mark.parametrize(
    ("change", "message", "is_in_head"),
    [
        (without("classifier."), "lacks classifier.bias, classifier.weight; --no-head", True),
        (adding("second_head.weight", 2), "no place for second_head.weight; --no-head", True),
        (adding("classifier.bias", 5), r"classifier.bias \(5,\) for \(2,\)", True),
        (without("bert.pooler.dense.bias"), "lacks (bert.)?pooler.dense.bias$", False),
        (without("bert.embeddings.LayerNorm.bias"), "lacks (bert.)?embeddings.LayerNorm.bias$", False),
        (adding("bert.encoder.layer.1.output.dense.bias", WIDTH), "no place for .*layer.1.output.dense.bias$", False),
        (adding("bert.encoder.layer.0.output.dense.weight_scale", 1), "no place for .*weight_scale$", False),
    ],
)
def test_a_missing_stray_or_misshapen_tensor_is_refused_by_name(tmp_path, change, message, is_in_head):
    edit_weights(bert(tmp_path, Classifier), change)
    with pytest.raises(tw.InputError, match=message):
        load(tmp_path)
    if is_in_head:
        assert type(load(tmp_path, head=False).module) is transformers.BertModel
    else:
        with pytest.raises(tw.InputError, match=message):
            load(tmp_path, head=False)


def test_a_refused_model_leaves_no_folder(cli, tmp_path, db):
    edit_weights(bert(tmp_path / "source", Classifier), without("classifier."))
    status, _, err = cli("build", tmp_path / "source", "-o", tmp_path / "saved", "--db", db)
    assert status == 2 and "classifier.weight" in err and not (tmp_path / "saved").exists()


def test_the_leftovers_of_pretraining_do_not_matter(tmp_path):
    update_json(bert(tmp_path, transformers.BertForPreTraining) / "config.json", architectures=["BertForMaskedLM"])
    edit_weights(tmp_path, adding("bert.embeddings.LayerNorm.num_batches_tracked"))
    assert type(load(tmp_path).module) is transformers.BertForMaskedLM


def test_a_classifier_needs_the_pooler_that_it_reads(tmp_path):
    edit_weights(bert(tmp_path, Classifier), without("bert.pooler."))
    with pytest.raises(tw.InputError, match=r"lacks bert\.pooler\.dense\.bias, bert\.pooler\.dense\.weight"):
        load(tmp_path)


def test_a_pooler_that_was_never_trained_gives_no_output(tmp_path):
    loaded = load(bert(tmp_path, transformers.BertForMaskedLM), head=False)
    assert list(loaded.module(**loaded.kwargs)) == ["last_hidden_state"]


@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["BertForRanking"]}, "architectures names BertForRanking"),
        ({"auto_map": {"AutoModel": "modeling_own.BertModel"}}, "auto_map .*modeling_own.BertModel"),
    ],
)
def test_no_stock_class_stands_in_for_another(tmp_path, settings, message, head):
    update_json(bert(tmp_path) / "config.json", **settings)
    with pytest.raises(tw.InputError, match=message):
        load(tmp_path, head=head)


def test_a_quantised_subclass_is_not_rebuilt_as_its_namesake(tmp_path):
    class BertModel(transformers.BertModel):
        pass

    model = BertModel.from_pretrained(bert(tmp_path / "source"))
    tw.quantize(model, "int8")
    tw.save_quantized(model, tmp_path / "quantised")
    with pytest.raises(tw.InputError, match=r"architectures names .*\.BertModel"):
        tw.load_quantized(tmp_path / "quantised")


def compress(folder, key):
    """Store one layer as compressed-tensors does, with the settings under `key`. Return its weight."""
    layer = "encoder.layer.0.attention.self.query"
    codes = torch.randint(-127, 128, (WIDTH, WIDTH), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
    scales = torch.full((WIDTH, 1), 2.0**-8)
    edit_weights(folder, lambda tensors: tensors | {f"{layer}.weight": codes, f"{layer}.weight_scale": scales})
    groups = {"group_0": {"targets": [layer], "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    update_json(folder / "config.json", **{key: settings})
    return codes * scales


def test_a_compression_config_is_read(tmp_path):
    weight = compress(bert(tmp_path), "compression_config")
    layer = load(tmp_path).module.encoder.layer[0].attention.self.query
    assert isinstance(layer, QuantizedLinear)
    torch.testing.assert_close(layer(torch.eye(WIDTH)), weight.T)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "hf_quant_config.json"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "bitsandbytes"}}}, "bitsandbytes"),
        ("adapter_config.json", {"task_type": "SEQ_CLS"}, "PEFT adapter.*ForSequenceClassification.*merge_and_unload"),
    ],
)
def test_weights_that_mean_something_else_are_refused(tmp_path, file, settings, message):
    update_json(bert(tmp_path) / file, **settings)
    with pytest.raises(tw.InputError, match=message):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore:.*default schedule")
@pytest.mark.parametrize("is_ours", [False, True])
def test_a_quantised_model_is_read_by_its_name_on_the_hub(tmp_path, monkeypatch, is_ours):
    remote, cached = bert(tmp_path / "remote"), tmp_path / "cached"
    if is_ours:
        tw.quantize(model := transformers.AutoModel.from_pretrained(remote), "int8")
        shutil.rmtree(remote)
        tw.save_quantized(model, remote)
    else:
        compress(remote, "quantization_config")
    for path in remote.glob("tokenizer*"):
        path.unlink()
    cached.mkdir()

    def download(name, revision, **patterns):
        for file in huggingface_hub.utils.filter_repo_objects([path.name for path in remote.iterdir()], **patterns):
            shutil.copy(remote / file, cached)
        return str(cached)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    loaded = load(f"someone/{tmp_path.name}")
    assert isinstance(loaded.module.encoder.layer[0].attention.self.query, QuantizedLinear)


def test_the_advice_of_transformers_is_not_cut_off(tmp_path, monkeypatch):
    def needs_package(*_, **__):
        raise ImportError("\nIt requires the timm library. You can install it with pip:\n`pip install timm`.\n")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", needs_package)
    with pytest.raises(tw.InputError, match="with pip: `pip install timm`"):
        load(bert(tmp_path))


def test_images_have_the_size_that_the_processor_gives(tmp_path):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4, "image_size": 40}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path)
    settings = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 12}}
    update_json(tmp_path / "preprocessor_config.json", image_processor_type="BitImageProcessor", **settings)
    loaded = load(tmp_path)
    assert loaded.kwargs["pixel_values"].shape == (1, 3, 16, 12) and list(loaded.files) == ["preprocessor_config.json"]
    assert load(tmp_path, image_size=8).kwargs["pixel_values"].shape == (1, 3, 8, 8)


def test_the_tokenizer_gives_the_ids_of_the_models_own_file(tmp_path):
    """The class in its settings would rebuild it without the rule that splits digits off first."""
    folder = bert(tmp_path / "source")
    own = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "Ġ": 1, "1": 2, "ĠĠ": 3, "<end>": 4}, [("Ġ", "Ġ")]))
    splitters = tokenizers.pre_tokenizers
    own.pre_tokenizer = splitters.Sequence([splitters.Digits(True), splitters.ByteLevel(add_prefix_space=False)])
    own.add_special_tokens(["<end>"])
    own.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GPT2Tokenizer", **dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<end>")}
    settings["added_tokens_decoder"] = {"4": {"content": "<end>", "special": True}, "5": {"content": "<late>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    loaded, text, ids = load(folder), "a  1<late>", [0, 3, 2, 5]
    for name, content in loaded.files.items():
        (tmp_path / name).write_bytes(content)
    assert Tokenizer(loaded.files).encode(text) == ids
    assert loaded.preprocessor(text)["input_ids"] == ids  # as calibration reads it
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"] == ids


def test_a_vocabulary_with_no_tokenizer_json_is_converted(tmp_path):
    (bert(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    expected = [VOCABULARY.index(token) for token in ("[CLS]", "The", "cat", "[SEP]")]
    assert Tokenizer(load(tmp_path).files).encode("The cat") == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "tokenizer.json").write_text('{"version": "1.0", "mo'), "tokenizer"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no vocabulary"),
        (lambda folder: (folder / "tokenizer_config.json").write_text("{"), "tokenizer_config.json is not valid"),
        (lambda folder: update_json(folder / "tokenizer_config.json", do_lower_case=True), "do_lower_case=True"),
        (lambda folder: update_json(folder / "tokenizer_config.json", model_max_length="9"), "model_max_length"),
        (lambda folder: update_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["a.B"]}), "auto_map"),
    ],
)
def test_a_damaged_tokenizer_is_an_error(tmp_path, damage, message):
    damage(bert(tmp_path))
    with pytest.raises(tw.InputError, match=message):
        load(tmp_path)


def test_a_model_may_come_without_a_tokenizer(tmp_path):
    for path in bert(tmp_path).glob("tokenizer*"):
        path.unlink()
    assert load(tmp_path).files == {}


def test_only_saving_needs_the_tokenizer_of_a_gguf_file(tmp_path):
    keys = {"tokenizer.ggml.pre": "unheard-of"}
    path = write_gguf(tmp_path / "m.gguf", tiny(num_hidden_layers=1), "llama", lambda _: "F32", keys=keys)
    with pytest.raises(tw.InputError, match="unheard-of"):
        load(path)
    assert Source(str(path)).load(None, 8, one_call=False).kwargs["input_ids"].shape == (1, 8)


@pytest.fixture
def language_model(tmp_path):
    tiny(num_hidden_layers=1).save_pretrained(folder := tmp_path / "source")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": "{{ a }}", "tool_use": "{{ b }}"}
    tokenizer.save_pretrained(folder)
    return folder


def test_every_chat_template_is_kept(language_model):
    assert load(language_model).files["additional_chat_templates/tool_use.jinja"] == b"{{ b }}"


def test_the_settings_for_generating_are_used_or_refused(language_model):
    (path := language_model / "generation_config.json").write_text('{"eos_token_id": [5, 6]}', encoding="utf-8-sig")
    assert load(language_model).module.generation_config.eos_token_id == [5, 6]
    path.write_text('{"eos_token_id": [5, 6],}')
    with pytest.raises(tw.InputError, match=r"generation_config\.json is not valid"):
        load(language_model)


def test_a_link_to_nothing_is_no_absent_file(tmp_path):
    (bert(tmp_path) / "modules.json").symlink_to("../../blobs/gone")
    with pytest.raises(tw.InputError, match=r"cannot read .*modules\.json"):
        load(tmp_path)


def test_a_language_model_is_calibrated_on_its_tabs(language_model, tmp_path):
    (path := tmp_path / "code.txt").write_text("if x:\treturn\n")
    loaded = load(language_model)
    [batch] = samples.batches(path, loaded.module, loaded.preprocessor, loaded.kwargs)
    assert loaded.preprocessor.decode(batch["input_ids"][0]) == "if x:\treturn"
