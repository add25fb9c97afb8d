"""GGUF files, with the gguf package as their writer and their oracle."""

import copy

import gguf
import numpy as np
import pytest
import torch
from language_models import random_blocks, tiny, write_gguf
from torch.testing import assert_close

import tilewright as tw
from tilewright.quantization.checkpoints.gguf.blocks import TYPES
from tilewright.search_space.cpu.gemm.low_bit import shared_panels
from tilewright.search_space.hardware import detect

pytestmark = pytest.mark.usefixtures("quick_kernels")

IDS = torch.arange(24).view(2, 12) * 7
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}


def assert_same(loaded, meant):
    assert_close(loaded(IDS).logits, meant(IDS).logits, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("name", TYPES)
def test_every_weight_keeps_its_value_in_little_more_than_its_bytes(name):
    blocks, kind = random_blocks(name, 64, 512)
    weight = TYPES[name].weight(torch.from_numpy(blocks))
    assert torch.equal(weight.dequantize(), torch.from_numpy(gguf.dequantize(blocks, kind)))
    assert weight.nbytes <= shared_panels(64, 512, weight.format, detect()).bytes < 1.04 * blocks.nbytes


@pytest.mark.parametrize(
    ("architecture", "name", "settings"),
    [
        ("llama", "LlamaForCausalLM", {"attention_bias": True}),
        ("qwen2", "Qwen2ForCausalLM", {"tie_word_embeddings": True}),
        ("qwen3", "Qwen3ForCausalLM", {"head_dim": 32}),
        ("phi3", "Phi3ForCausalLM", {"sliding_window": 5}),
        ("gemma3", "Gemma3ForCausalLM", {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}),
        ("gpt2", "GPT2LMHeadModel", {"n_inner": 96}),
    ],
)
def test_a_file_of_mixed_types_gives_the_model_that_it_means(tmp_path, architecture, name, settings):
    meant, kinds = tiny(name, **settings), {"attn_output": "F16", "ffn_down": "Q5_1"}
    path = write_gguf(tmp_path / "m.GGUF", meant, architecture, lambda name: kinds.get(name.split(".")[-2], "Q4_0"))
    assert_same(loaded := tw.load_quantized(path), meant)
    assert not any(300 in each.shape for each in loaded.parameters()) and loaded.generation_config.eos_token_id == [257]
    tw.save_quantized(loaded, tmp_path / "ours")
    for other in (
        tw.load_quantized(tmp_path / "ours"),
        copy.deepcopy(loaded),
        tw.load_quantized(path, tiny(name, **settings)),
    ):
        assert torch.equal(other(IDS).logits, loaded(IDS).logits)


def test_a_tied_embedding_shares_the_packed_head_in_a_compiled_model(tmp_path, untuned):
    meant = tiny(hidden_size=256, intermediate_size=256, num_hidden_layers=1, tie_word_embeddings=True)
    path = write_gguf(tmp_path / "m.gguf", meant, "llama", lambda name: "Q6_K" if "embd" in name else "Q4_K")
    assert_same(fast := untuned(tw.load_quantized(path)), meant)
    assert any("quantized_embedding" in entry.operator for entry in tw.explain(fast).tuned)
    with pytest.raises(IndexError, match="no 300"):
        fast(IDS.clamp(min=300))


def test_the_scaling_of_llama_3_is_found_in_its_tensor(tmp_path):
    meant, plain = tiny(rope_parameters=LLAMA_3), tiny(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    factors = (plain.model.rotary_emb.inv_freq / meant.model.rotary_emb.inv_freq).numpy()
    path = write_gguf(
        tmp_path / "m.gguf", meant, "llama", lambda _: "F32", extra={"rope_freqs.weight": (factors, None)}
    )
    assert_close(tw.load_quantized(path).model.rotary_emb.inv_freq, meant.model.rotary_emb.inv_freq, atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "changes", "extra", "message"),
    [
        ("llama", {}, {"blk.9.ffn_up.weight": random_blocks("IQ4_XS", 2, 256)}, "ffn_up.weight is of the type IQ4_XS"),
        ("llama", {}, {"blk.0.ffn_gate_inp.weight": (np.ones(4, "f"), None)}, "ffn_gate_inp.weight, which is not"),
        ("llama", {}, {"rope_freqs.weight": (np.arange(1, 9, dtype="f"), None)}, "not Llama 3's scaling"),
        ("llama", {"rope.scaling.type": "longrope"}, {}, "longrope"),
        ("llama", {"expert_count": 8}, {}, "mixture of experts"),
        ("llama", {"embedding_length": "wide"}, {}, "llama.embedding_length must be a positive number"),
        ("llama", {"embedding_length": 10**12}, {}, "llama.embedding_length is 1000000000000, but token_embd"),
        ("llama", {"embedding_length": 64.0}, {}, "llama.embedding_length must be"),
        ("llama", {"block_count": 3}, {}, "block_count is 3, but it has 2 blocks"),
        ("llama", {"block_count": 1}, {}, "block_count is 1, but it has 2 blocks"),
        ("llama", {"block_count": 10**9}, {}, "block_count"),
        ("llama", {"feed_forward_length": 128}, {}, r"feed_forward_length is 128, but .* shape \(64, 96\)"),
        ("llama", {"feed_forward_length": [96, 128]}, {}, "feed_forward_length must be .* the same in every block"),
        ("llama", {"attention.head_count": 10**12}, {}, "head_count is 1000000000000"),
        ("llama", {"attention.head_count_kv": 4}, {}, "head_count_kv is 4"),
        ("llama", {"attention.value_length": 8}, {}, "value_length is 8"),
        ("llama", {"vocab_size": 10**12}, {}, "vocab_size is 1000000000000"),
        ("llama", {"rope.dimension_count": 8}, {}, "dimension_count is 8"),
        ("llama", {"pooling_type": 3}, {}, "llama.pooling_type is 3"),
        ("llama", {"rope.scaling.attn_factor": 1.25}, {}, "llama.rope.scaling.attn_factor is 1.25"),
        ("llama", {"final_logit_softcapping": 30.0}, {}, "llama.final_logit_softcapping is 30"),
        ("llama", {"attention.sliding_window": 5}, {}, "llama.attention.sliding_window is not supported"),
        ("llama", {"logit_scale": 0.5}, {}, "the key llama.logit_scale, which is not supported"),
        ("llama", {"rope.freq_base": 0.0}, {}, "rope.freq_base must be a positive number"),
        ("llama", {"rope.scaling.factor": -2.0}, {}, "rope.scaling.factor must be a positive number"),
        ("llama", {"attention.key_length": 1}, {}, "attention.key_length is 1"),
        (
            "llama",
            {"attention.key_length": 1, "attention.head_count": 64, "attention.head_count_kv": 32},
            {},
            "even number",
        ),
        ("llama", {"attention.causal": False}, {}, "not causal"),
        ("granite", {}, {}, "its architecture is 'granite'"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, architecture, changes, extra, message):
    path = write_gguf(tmp_path / "m.gguf", tiny(), architecture, lambda _: "Q8_0", changes, extra)
    with pytest.raises(tw.InputError, match=f"m.gguf: .*{message}"):
        tw.load_quantized(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 1),
        ("general.type", "adapter"),
        ("general.sampling.mirostat", 2),
        ("general.sampling.xtc_probability", 0.5),
        ("general.sampling.sequence", "top_k;temperature"),
        ("general.sampling.penalty_last_n", 64),
        ("general.sampling.top_p", 1.5),
        ("general.sampling.temp", "hot"),
    ],
)
def test_a_key_that_would_change_a_result_is_named(tmp_path, key, value):
    keys = {"general.sampling.penalty_repeat": 1.1, key: value}
    path = write_gguf(tmp_path / "m.gguf", tiny(), "llama", lambda _: "F32", keys=keys)
    with pytest.raises(tw.InputError, match=f"m.gguf: .*{key}"):
        tw.load_quantized(path)


def test_keys_that_change_nothing_are_accepted(tmp_path):
    changes = {"pooling_type": 0, "rope.scaling.attn_factor": 1.0, "rope.scaling.finetuned": True, "expert_count": 0}
    changes |= {"vocab_size": 300, "attention.value_length": 16, "attention.head_count": [4, 4]}
    keys = {"general.tags": ["tiny"], "quantize.imatrix.file": "a.dat", "general.sampling.mirostat_tau": 5.0}
    path = write_gguf(tmp_path / "m.gguf", meant := tiny(), "llama", lambda _: "Q8_0", changes, keys=keys)
    assert_same(loaded := tw.load_quantized(path), meant)
    assert not loaded.generation_config.do_sample


@pytest.mark.parametrize("temperature", [0.6, 0.0])
def test_the_settings_for_sampling_become_the_defaults_of_generate(tmp_path, temperature):
    sampling = {"temp": temperature, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    keys = {f"general.sampling.{name}": value for name, value in sampling.items()}
    keys["tokenizer.ggml.suppress_tokens"] = [5, 9999]
    path = write_gguf(tmp_path / "m.gguf", tiny(), "llama", lambda _: "Q8_0", keys=keys)
    config = tw.load_quantized(path).generation_config
    assert (bool(config.do_sample), config.repetition_penalty, config.suppress_tokens) == (temperature > 0, 1.1, [5])
    if temperature:
        assert (config.temperature, config.top_k, config.top_p, config.min_p) == (0.6, 20, 0.95, 0.05)


@pytest.mark.parametrize(("pattern", "first"), [([False, True], "full"), (2, "sliding")])
def test_the_blocks_that_slide_are_listed_or_have_a_period(tmp_path, pattern, first):
    kinds = [f"{kind}_attention" for kind in (first, "sliding" if first == "full" else "full")]
    meant = tiny("Gemma3ForCausalLM", head_dim=16, query_pre_attn_scalar=16, sliding_window=5, layer_types=kinds)
    changes = {"attention.sliding_window_pattern": pattern}
    assert_same(tw.load_quantized(write_gguf(tmp_path / "m.gguf", meant, "gemma3", lambda _: "Q8_0", changes)), meant)


def test_a_turn_ends_at_a_token_that_only_its_spelling_names(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.GGUFWriter, "add_eos_token_id", lambda writer, _: writer.add_eot_token_id(3))
    model = tw.load_quantized(write_gguf(tmp_path / "m.gguf", tiny(), "llama", lambda _: "Q8_0"))
    assert model.generation_config.eos_token_id == [3, 257]


def test_a_truncated_or_foreign_file_is_named(tmp_path):
    content = write_gguf(path := tmp_path / "m.gguf", tiny(), "llama", lambda _: "Q4_0").read_bytes()
    cases = {content[:length]: "truncated" for length in (6, 300, 2000, 6000, len(content) - 100)}
    for part, message in {**cases, b"": "not a GGUF", b"version https://git-lfs": "not a GGUF"}.items():
        path.write_bytes(part)
        with pytest.raises(tw.InputError, match=f"m.gguf: it is {message}"):
            tw.load_quantized(path)
    with pytest.raises(tw.InputError, match="cannot be read"):
        tw.load_quantized(tmp_path / "none.gguf")


@pytest.mark.parametrize("tied", [False, True])
def test_quantize_gives_embeddings_a_format_of_their_own(tmp_path, tied):
    model = tiny(tie_word_embeddings=tied)
    before, report = model(IDS).logits, tw.quantize(model, "int6", 32, embeddings="int8")
    assert model.lm_head.op.weight.dtype == ("int8" if tied else "int6") and "model.embed_tokens" in report.layers
    assert not any(300 in each.shape for each in model.parameters())
    assert report.quantized_bytes == sum(
        x.nbytes for n, x in model.state_dict().items() if n.endswith(("codes", "scales"))
    )
    assert (model(IDS).logits - before).norm() < 0.3 * before.norm()
    tw.save_quantized(model, tmp_path)
    assert torch.equal(tw.load_quantized(tmp_path)(IDS).logits, model(IDS).logits)
