"""Checkpoints whose layers lie elsewhere than in the model, and those that compressed-tensors writes."""

import copy
import json
import re

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from quantized_folders import IDS, edit_config, llama, words, write_checkpoint
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import tilewright as tw

pytestmark = pytest.mark.usefixtures("quick_kernels")

SIZES = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
HEADS = {**SIZES, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
VISION |= {"image_size": 8, "patch_size": 4}
ROTARY = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
FAMILIES = {
    "GPTNeoXForCausalLM": SIZES,
    "FalconForCausalLM": {**SIZES, "ffn_hidden_size": 64},
    "MixtralForCausalLM": {**HEADS, "num_local_experts": 3},
    "Qwen3MoeForCausalLM": {**HEADS, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "LlavaForConditionalGeneration": {"text_config": HEADS, "vision_config": VISION},
    "Gemma3ForConditionalGeneration": {
        "text_config": {**HEADS, "head_dim": 32},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": {**HEADS, "rope_parameters": ROTARY},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    },
}
# Each with its activation, and the layer after that.
SCALED = {
    "Starcoder2ForCausalLM": (HEADS, "act", "c_proj"),
    "BloomForCausalLM": (
        {"hidden_size": 64, "n_head": 2, "n_layer": 1, "vocab_size": 64},
        "gelu_impl",
        "dense_4h_to_h",
    ),
    "GPTJForCausalLM": ({**SIZES, "n_inner": 64, "rotary_dim": 8}, "act", "fc_out"),
    "MptForCausalLM": ({"d_model": 64, "n_heads": 2, "n_layers": 1, "vocab_size": 64}, "act", "down_proj"),
}


def quantized_folder(folder, name, settings, method, scaled=None):
    """The files have the names that transformers writes. Returns the float model that they mean."""
    kind = getattr(transformers, name)
    kind(kind.config_class(**copy.deepcopy(settings))).save_pretrained(folder)
    floats, stored = load_file(folder / "model.safetensors"), {}
    for key, tensor in floats.items():
        layer = key.removesuffix(".weight")
        if tensor.ndim != 2 or not re.search(r"\.\d+\.", key) or tensor.shape[1] % 64 or len(tensor) % 8:
            stored[key] = tensor
            continue
        n, k = tensor.shape
        codes, zeros, scales = (
            torch.randint(16, (k, n)),
            torch.randint(1, 16, (k // 32, n)),
            torch.rand(k // 32, n) / 50,
        )
        order = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
        packed = (
            (words(codes.T).T, words(zeros - 1)) if method == "gptq" else (words(x[:, order]) for x in (codes, zeros))
        )
        stored |= dict(zip((f"{layer}.{x}" for x in ("qweight", "qzeros", "scales")), (*packed, scales), strict=True))
        floats[key] = ((codes - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)).T.contiguous()
        if scaled and layer.endswith(f".{scaled[1]}") and "attn" not in layer:
            stored[f"{layer.rpartition('.')[0]}.{scaled[0]}.scales"] = divisors = torch.rand(k) + 0.5
            floats[key] /= divisors
    save_file(floats, folder / "model.safetensors")
    meant = copy.deepcopy(kind.from_pretrained(folder).eval())
    (folder / "model.safetensors").unlink()
    save_file({key: x.contiguous() for key, x in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": 32}
    (folder / "config.json").write_text(json.dumps(config))
    return meant


def assert_loads(folder, meant):
    expected, loaded = meant(IDS).logits, tw.load_quantized(folder)
    assert any(isinstance(each, tw.QuantizedLinear) for each in loaded.modules())
    assert_close(loaded(IDS).logits, expected, atol=1e-4, rtol=1e-3)
    tw.save_quantized(loaded, folder / "ours")
    assert torch.equal(tw.load_quantized(folder / "ours")(IDS).logits, loaded(IDS).logits)


@pytest.mark.parametrize("name", FAMILIES)
def test_layers_are_found_under_their_names_in_files(tmp_path, name):
    assert_loads(tmp_path, quantized_folder(tmp_path, name, FAMILIES[name], "gptq"))


@pytest.mark.parametrize("name", SCALED)
def test_awq_scales_an_activation(tmp_path, name):
    settings, *scaled = SCALED[name]
    assert_loads(tmp_path, quantized_folder(tmp_path, name, settings, "awq", scaled))


def test_a_mixture_compiles_and_is_left_whole_by_a_damaged_folder(in_torch, tmp_path):
    meant = quantized_folder(tmp_path, "MixtralForCausalLM", FAMILIES["MixtralForCausalLM"], "awq")
    expected = meant(IDS).logits
    assert_close(in_torch(tw.load_quantized(tmp_path))(IDS).logits, expected, atol=1e-4, rtol=1e-3)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    save_file({key: x for key, x in tensors.items() if ".2.w3." not in key}, tmp_path / "model.safetensors")
    with pytest.raises(tw.InputError, match=r"experts.2.up_proj.weight is missing"):
        tw.load_quantized(tmp_path, meant)
    assert torch.equal(meant(IDS).logits, expected)


@pytest.mark.parametrize(("packing", "method"), [("auto_round:auto_gptq", "gptq"), ("auto_round:auto_awq", "awq")])
def test_auto_round_names_its_layout(tmp_path, packing, method):
    meant = write_checkpoint(tmp_path, method)
    edit_config(tmp_path, quant_method="auto-round", packing_format=packing, extra_config={"head": {"bits": 16}})
    assert_close(tw.load_quantized(tmp_path)(IDS).logits, meant(IDS).logits, atol=1e-5, rtol=1e-4)
    edit_config(tmp_path, packing_format="auto_round:fp8_static")
    with pytest.raises(tw.InputError, match="packing_format is 'auto_round:fp8_static'"):
        tw.load_quantized(tmp_path)


def compressed_folder(folder, preset, **changes):
    """With scales that span the weights loosely, and no calibration. Returns the model as that library reads it."""
    model, scheme = llama(), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for name, tensor in model.named_parameters():
        if name.endswith("_scale"):
            tensor.uniform_(0.1, 0.2).div_(2**scheme.weights.num_bits)
        elif name.endswith("weight_zero_point") and not scheme.weights.symmetric:
            tensor.random_(-2, 2)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    (meant := llama()).load_state_dict(model.state_dict(), strict=False)
    return meant


@pytest.mark.parametrize(
    ("preset", "changes", "dtype"),
    [
        ("W4A16", {"group_size": 32}, "int4"),
        ("W4A16_ASYM", {"group_size": 32}, "uint4"),
        ("W4A16", {"group_size": 32, "num_bits": 3}, "uint3"),
        ("W8A8", {}, "int8"),
        ("W8A8", {"symmetric": False}, "uint8"),
        ("FP8", {}, "fp8_e4m3"),
        ("FP8_DYNAMIC", {}, "fp8_e4m3"),
        ("FP8_BLOCK", {"block_structure": [16, 32]}, "fp8_e4m3"),
    ],
)
def test_compressed_tensors_folders_give_that_librarys_weights(tmp_path, preset, changes, dtype):
    meant, loaded = compressed_folder(tmp_path, preset, **changes), tw.load_quantized(tmp_path)
    layer = loaded.model.layers[0].mlp.up_proj
    assert layer.weight.format.dtype == dtype and (layer.op.activations == "int8") == (preset == "W8A8")
    assert_close(layer.weight.dequantize(), meant.model.layers[0].mlp.up_proj.weight)
    assert_close(loaded(IDS).logits, meant(IDS).logits, atol=2e-2 if preset == "W8A8" else 1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"config_groups": {"all": {"weights": {"num_bits": 8}}}}, "none of the config_groups fit"),
        ({"config_groups": ["W4A16"]}, "config_groups are not those"),
    ],
)
def test_other_compressed_folders_are_refused_by_name(tmp_path, settings, message):
    compressed_folder(tmp_path, "W4A16", group_size=32)
    edit_config(tmp_path, **settings)
    with pytest.raises(tw.InputError, match=message):
        tw.load_quantized(tmp_path)
