"""What `tune_model` tunes serves both `save_model` and `tilewright.compile`."""

import gc
import re
import warnings

import pytest
import torch
import transformers

import tilewright as tw
from tilewright.graph.layers import layer_of
from tilewright.graph.lowering.catalog import Catalog, Settings
from tilewright.graph.lowering.choices import NO_KERNEL
from tilewright.graph.printing import description
from tilewright.models.saving.kernels import Kernels, usable_options
from tilewright.models.tuning.requests import usage_of
from tilewright.models.tuning.sites import find_sites

TEXT = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
IDS = torch.arange(3, 13).reshape(2, 5)
TOKENS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
GENERATE = ("llama", "gpt2")
CASES = {
    "bert": (lambda: transformers.BertModel(transformers.BertConfig(intermediate_size=24, **TEXT)), TOKENS),
    "resnet": (
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
        ),
        {"pixel_values": torch.ones(1, 3, 16, 16)},
    ),
    "llama": (
        lambda: transformers.LlamaForCausalLM(
            transformers.LlamaConfig(intermediate_size=24, num_key_value_heads=1, pad_token_id=0, **TEXT)
        ),
        TOKENS,
    ),
    "gpt2": (
        lambda: transformers.GPT2LMHeadModel(
            transformers.GPT2Config(bos_token_id=1, eos_token_id=2, pad_token_id=0, **TEXT)
        ),
        TOKENS,
    ),
}


@pytest.fixture(autouse=True)
def no_garbage_collection():
    """A collection goes through all that torch and transformers have made, and these traces would set off many."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", CASES)
def test_every_step_that_is_saved_or_compiled_is_tuned(name, db, tmp_path, monkeypatch):
    """A catalog lists the operators that `tune_model` finds, which spares tuning them. Most groups run in torch."""
    make, inputs = CASES[name]
    model, saved, compiled = make().eval(), [], []
    tuned = [site.operator().to_dict() for site in find_sites(model, usage_of(model, (), inputs), 1) if site.at]
    with monkeypatch.context() as patch:
        patch.setattr(Settings, "operators", lambda *_: tuned)
        catalog = Catalog(Settings.checked(db))

    def for_step(kernels, node, real=Kernels.for_step):
        saved.append(node)
        needs_kernel = layer_of(node) or re.search("cached_attention|clone", description(node))  # torch lacks these
        return real(kernels, node) if needs_kernel else NO_KERNEL

    monkeypatch.setattr("tilewright.models.saving.kernels._GENERATION_ROWS", [(2,)])
    monkeypatch.setattr(Kernels, "for_step", for_step)
    monkeypatch.setattr(Catalog, "call_for", lambda _, node: compiled.append(node) or NO_KERNEL)
    with warnings.catch_warnings(action="ignore"):
        served = tw.load_model(tw.save_model(model, tmp_path / "model", (), inputs, db))
        fast = tw.compile(model, db)
        fast(**inputs)
        if name in GENERATE:
            assert served.generate(IDS, max_new_tokens=3).tolist() == fast.generate(**inputs, max_new_tokens=3).tolist()
            assert any("cached_attention" in description(node) for node in saved)
    assert saved and compiled
    assert [description(node) for node in saved + compiled if not usable_options(catalog, node)] == []
