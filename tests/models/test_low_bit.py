"""Quantising whole models, and their checkpoints."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
import transformers
from forking import passes_in_a_child
from quantized_folders import IDS, edit_config, llama, write_checkpoint
from safetensors.torch import load_file, save_file
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw

pytestmark = pytest.mark.usefixtures("quick_kernels")


def test_quantize_swaps_conv1d_reports_the_change_and_frees_the_weights():
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=64, n_inner=64)
    model = transformers.GPT2LMHeadModel(config).eval()
    before, weight = model(IDS).logits, weakref.ref(model.transformer.h[0].mlp.c_fc.weight)
    report = tw.quantize(model, "uint4", group_size=32, args=(IDS,), skip=["lm_*"])
    gc.collect()
    assert weight() is None and type(model.lm_head) is nn.Linear and len(report.layers) == 4
    assert report.error == pytest.approx(float((model(IDS).logits - before).norm() / before.norm()), rel=1e-3)
    assert 0 < report.error < 0.2 and report.quantized_bytes < report.float_bytes / 5 and "4 layers" in str(report)


def test_a_failure_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight[0, 0] = torch.nan
    for options, message in [({}, "^1: "), ({"skip": ["2"]}, "matches no"), ({"skip": "*"}, "no float linear")]:
        with pytest.raises(tw.InputError, match=message):
            tw.quantize(model, "int8", **options)
    assert all(type(layer) is nn.Linear for layer in model)


def test_torchs_own_encoder_layer():
    model = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    assert 0 < tw.quantize(model, "uint4", 32, args=randn(2, 3, 64)).error < 0.1


@pytest.mark.parametrize("release", [False, True])
def test_a_compiled_low_bit_model_is_one_graph_and_follows_its_weights(untuned, release):
    model, other = llama(), llama()
    for each in (model, other):
        tw.quantize(each, "uint4", group_size=32)
    fast = untuned(model, release_weights=release)
    assert_close(fast(IDS).logits, model(IDS).logits)
    model.load_state_dict(other.state_dict())
    assert_close(fast(IDS).logits, other(IDS).logits)
    assert len(fast.forward.backend.graphs) == 1
    assert any(entry.operator.startswith("quantized_linear(m=[8], n=192") for entry in tw.explain(fast).tuned)


def test_a_forked_child_replays_a_compiled_models_tapes(untuned):
    model, x = nn.Sequential(nn.Linear(256, 512), nn.LayerNorm(512), nn.Linear(512, 256)), randn(128, 256)
    tw.quantize(model, "uint4", 32, skip="0")
    expected = (fast := untuned(model))(x)
    assert len(tw.explain(fast).tuned) == 3
    assert passes_in_a_child(lambda: assert_close(fast(x), expected))


def test_a_copy_of_a_low_bit_layer_is_its_own_in_a_graph(in_torch):
    model = nn.Sequential(nn.Linear(64, 64, bias=False))
    tw.quantize(model, "uint4", 32)
    twin, expected = copy.deepcopy(model), model(x := randn(3, 64))
    del model
    gc.collect()
    assert_close(in_torch(twin)(x), expected)


def biased_layer():
    return tw.QuantizedLinear(tw.QuantizedWeight.from_float(randn(64, 64), "uint4", 32), randn(64))


def test_a_copy_of_a_low_bit_layer_has_a_bias_of_its_own():
    layer = biased_layer()
    bias = layer.bias.clone()
    with torch.inference_mode():
        copies = copy.copy(layer), copy.deepcopy(layer)
    for other in copies:
        other.bias.add_(1)
        other.load_state_dict(biased_layer().state_dict())
    assert torch.equal(layer.bias, bias)


def test_a_bias_that_was_given_another_dtype_is_refused():
    layer, x = biased_layer(), randn(3, 64)
    layer(x)
    layer.bias.data = layer.bias.double()
    with pytest.raises(tw.InputError, match="bias must be float32"):
        layer(x)


@pytest.mark.filterwarnings("ignore:Sparse .* beta state")
def test_a_sparse_call_follows_the_layers_in_its_closure(in_torch):
    layer, activation = biased_layer(), nn.LeakyReLU(0.1)
    adjacency, x = torch.eye(3).to_sparse(), randn(3, 64)
    fast = in_torch(lambda adjacency, x: adjacency @ activation(layer(x)))
    fast(adjacency, x)
    layer.load_state_dict(biased_layer().state_dict())
    assert_close(fast(adjacency, x), activation(layer(x)))
    activation.negative_slope = 0.5
    assert_close(fast(adjacency, x), activation(layer(x)))


def test_a_quantised_model_saves_and_loads(tmp_path):
    model = llama(tie_word_embeddings=True)
    tw.quantize(model, "uint4", group_size=32, activations="int8", skip="lm_head")
    model.generation_config.max_new_tokens = 3
    tw.save_quantized(model, tmp_path)
    for loaded in (tw.load_quantized(tmp_path), tw.load_quantized(tmp_path, llama(tie_word_embeddings=True))):
        assert torch.equal(loaded(IDS).logits, model(IDS).logits)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert tw.load_quantized(tmp_path).generate(IDS[:1]).shape[1] <= 9


def test_transformers_does_not_save_what_it_would_load_with_weights_missing(tmp_path, every_layer_saves_time):
    whole, body, by_hand, plain = llama(), llama(), llama(), llama()
    tw.quantize(whole, "int8")
    tw.quantize(body.model, "int8")
    by_hand.lm_head = tw.QuantizedLinear(tw.QuantizedWeight.from_float(by_hand.lm_head.weight, "int8"))
    tw.quantize(calibrated := llama(), "int8", activations="int8", calibration=[IDS])
    for model in (whole, whole.model, copy.deepcopy(whole), body, by_hand, calibrated):
        for options in ({}, {"state_dict": model.state_dict()}):
            with pytest.raises(tw.InputError, match=r"low-bit layer.*save_quantized"):
                model.save_pretrained(tmp_path / "refused", **options)
    assert {path.name for path in (tmp_path / "refused").iterdir()} <= {"config.json", "generation_config.json"}
    assert transformers.PreTrainedModel.save_pretrained.__code__.co_filename.endswith("modeling_utils.py")
    plain.save_pretrained(tmp_path)
    assert torch.equal(type(plain).from_pretrained(tmp_path)(IDS).logits, plain(IDS).logits)


def test_a_refused_save_pretrained_leaves_the_models_own_folder_as_it_was(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    loaded, quantised = tw.load_quantized(tmp_path), llama()
    tw.quantize(quantised, "int8")
    for model in (loaded, loaded.model, copy.deepcopy(loaded), pickle.loads(pickle.dumps(quantised))):
        with pytest.raises(tw.InputError, match="save_quantized"):
            model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_whose_quantisation_failed_can_be_saved_by_transformers(tmp_path):
    model = llama()
    model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.nan  # the embeddings are swapped before this is met
    with pytest.raises(tw.InputError, match="up_proj"):
        tw.quantize(model, "int8", embeddings="int8")
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_checkpoint_folder_loads_directly(tmp_path, method):
    meant = write_checkpoint(tmp_path, method)
    loaded = tw.load_quantized(tmp_path)
    assert_close(loaded(IDS).logits, meant(IDS).logits, atol=1e-5, rtol=1e-4)
    assert isinstance(loaded.model.layers[0].mlp.up_proj, tw.QuantizedLinear)
    assert not any(tensor.is_meta for tensor in (*loaded.parameters(), *loaded.buffers()))


def add_tensor(folder, name):
    path = folder / "model-0.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()} | {name: torch.ones(3)}, path)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("gptq", {"damp_percent": 0.01, "desc_act": True, "static_groups": False, "is_marlin_format": False}),
        ("gptq", {"method": "gptq", "format": "gptq", "checkpoint_format": "gptq", "pack_dtype": "int32"}),
        ("gptq", {"meta": {"anything": 1}, "rotation": None, "dynamic": {"-:head": {}, "+:mlp": {"bits": 4}}}),
        ("gptq", {"provider": "auto-round", "iters": 1000, "act_bits": 16, "data_type": "int", "unknown": False}),
        ("gptq", transformers.GPTQConfig(4, dataset="c4", group_size=32).to_dict()),
        ("awq", transformers.AwqConfig(group_size=32, modules_to_not_convert=["gate"]).to_dict()),
        ("awq", {"version": "GEMM", "zero_point": True, "backend": "autoawq", "fuse_max_seq_len": 512}),
    ],
)
def test_settings_that_leave_the_weights_as_they_are_load(tmp_path, method, settings):
    meant = write_checkpoint(tmp_path, method)
    edit_config(tmp_path, **settings)
    assert_close(tw.load_quantized(tmp_path)(IDS).logits, meant(IDS).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("file", ["config.json", "quantize_config.json", "quant_config.json"])
@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("gptq", {"rotation": "hadamard"}, '"rotation": "hadamard", which means weights in a rotated basis'),
        ("gptq", {"Rotation": "random"}, "Rotation.*rotated basis"),
        ("gptq", {"activation": {"mode": "w4afp8"}}, "activation.*quantised activations"),
        ("gptq", {"act_bits": 8}, "act_bits"),
        ("gptq", {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"data_type": "mx_fp"}, "data_type"),
        ("gptq", {"method": "paroquant"}, "paroquant"),
        ("gptq", {"format": "gptq_p"}, "not 'gptq_p'"),
        ("gptq", {"format": "gptq_v2", "checkpoint_format": "gptq"}, "both 'gptq' and 'gptq_v2'"),
        ("gptq", {"dynamic": {"mlp": {"rotation": "hadamard"}}}, "dynamic.'mlp'. has .rotation"),
        ("gptq", {"dynamic": {"mlp": {"format": "gptq_v2"}}}, "their own format"),
        ("gptq", {"dynamic": ["mlp"]}, "dynamic must map"),
        ("gptq", {"input_permutation": 0}, "input_permutation.*unknown setting"),
        ("awq", {"backend": "llm-awq"}, "backend.*llm-awq"),
        ("awq", {"version": "gemv_fast"}, "not 'gemv_fast'"),
        ("awq", {"dynamic": {"mlp": {"group_size": 256}}}, "their own group_size"),
    ],
)
def test_settings_that_change_what_the_weights_mean_are_refused_by_name(tmp_path, file, method, settings, message):
    plain = {"quant_method": method, "bits": 4, "group_size": 32, "rotation": None}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": plain}))
    if file == "config.json":
        edit_config(tmp_path, **settings)
    else:
        (tmp_path / file).write_text(json.dumps(settings))
    with pytest.raises(tw.InputError, match=message):
        tw.load_quantized(tmp_path)


def test_shuffled_groups_are_never_read_as_runs(tmp_path):
    write_checkpoint(tmp_path, "gptq")
    edit_config(tmp_path, desc_act=True)
    for path in tmp_path.glob("*.safetensors"):
        save_file({key: tensor.clone() for key, tensor in load_file(path).items() if "g_idx" not in key}, path)
    with pytest.raises(tw.InputError, match=r"desc_act.*g_idx is missing"):
        tw.load_quantized(tmp_path)
    write_checkpoint(tmp_path, "awq")
    save_file({"model.layers.0.mlp.up_proj.g_idx": torch.arange(64) % 2}, tmp_path / "more.safetensors")
    with pytest.raises(tw.InputError, match="g_idx shuffles"):
        tw.load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model-1.safetensors").unlink(), "layers.0"),
        (lambda folder: (folder / "model-1.safetensors").write_text("text"), "cannot read .*model-1"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").write_text("{}"), "no quantization_config"),
        (lambda folder: edit_config(folder, quant_method="fp8"), "quantised by 'fp8'"),
        (lambda folder: edit_config(folder, checkpoint_format="marlin"), "not 'marlin'"),
        (lambda folder: edit_config(folder, bits=8), "qweight must"),
        (lambda folder: add_tensor(folder, "model.layers.0.mlp.act.scales"), "no place for .*act.scales"),
        (lambda folder: (folder / "tilewright.safetensors").hardlink_to(folder / "model-0.safetensors"), "not written"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(tmp_path, damage, message):
    write_checkpoint(tmp_path, "gptq")
    damage(tmp_path)
    model = llama(tie_word_embeddings=True)
    before = model(IDS).logits
    with pytest.raises(tw.InputError, match=message):
        tw.load_quantized(tmp_path, model)
    assert torch.equal(model(IDS).logits, before)
