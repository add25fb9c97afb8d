"""Tuning traces a deep model without most of its repeated blocks, and must find what the whole model has."""

import dataclasses

import pytest
import torch
import transformers
from torch import nn

from tilewright.models.tuning import sites
from tilewright.models.tuning.repeated_blocks import ShortModel, shortened
from tilewright.models.tuning.requests import usage_of

IDS = torch.ones(1, 5, dtype=torch.int64)
SIZES = {"vocab_size": 60, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


class Stack(nn.Module):
    def __init__(self, function, block=lambda _: nn.Linear(4, 4), depth=9):
        super().__init__()
        self.function, self.blocks = function, nn.ModuleList(map(block, range(depth)))

    def forward(self, x):
        return self.function(self.blocks, x)


def chained(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def test_a_deep_model_is_traced_with_three_blocks_and_counted_with_all(monkeypatch):
    config = transformers.LlamaConfig(num_hidden_layers=8, num_key_value_heads=1, **SIZES)
    model = transformers.LlamaForCausalLM(config).eval()
    # Dynamo takes long over the whole model's `generate`, so only the saved one is covered.
    usage = dataclasses.replace(usage_of(model, IDS, generate=False), generates=True)
    assert len(shortened(model, usage.requests).model.model.layers) == 3 and len(model.model.layers) == 8

    def operators():
        found = [site for site in sites.find_sites(model, usage, 1) if site.at]
        return {(site.operator(), frozenset(site.modules), frozenset(site.calls.items())) for site in found}

    from_short = operators()
    monkeypatch.setattr(sites, "shortened", lambda model, _: ShortModel(model))
    assert from_short == operators()
    assert any("cached_attention" in str(op) for op, _, _ in from_short)


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        (Stack(chained), 3),
        (Stack(chained, depth=7), 7),
        (Stack(chained, lambda n: nn.Linear(4, 4, bias=n < 8)), 4),
        (Stack(chained, lambda n: nn.Linear(4, 4, bias=n % 2 == 0), depth=13), 5),
        (Stack(chained, lambda n: nn.LeakyReLU(n / 10)), 9),
        (Stack(lambda blocks, x: sum(block(x) for block in blocks)), 9),
        (Stack(lambda blocks, x: torch.stack([x := block(x) for block in blocks])), 9),
        (Stack(lambda blocks, x: blocks[8](chained(blocks, x))), 9),
    ],
)
def test_blocks_stay_if_they_differ_or_their_number_matters(model, kept):
    short = shortened(model, usage_of(model, torch.ones(2, 4)).requests)
    assert len(short.model.blocks) == kept
    paths = [path for index in range(kept) for path in short.real_paths(f"blocks.{index}")]
    assert sorted(paths) == sorted(f"blocks.{index}" for index in range(len(model.blocks)))


def test_blocks_that_differ_only_on_long_texts_stay_at_positions_of_their_kind():
    kinds = ["sliding_attention", "full_attention"] * 5
    config = transformers.Gemma2Config(
        num_hidden_layers=10, layer_types=kinds, num_key_value_heads=1, head_dim=8, sliding_window=64, **SIZES
    )
    model = transformers.Gemma2ForCausalLM(config).eval()
    blocks = shortened(model, usage_of(model, IDS).requests).model.model.layers
    assert [kinds[block.self_attn.layer_idx] for block in blocks] == kinds[:4]
