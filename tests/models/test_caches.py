"""A compiled language model's cache, which is updated in place."""

import copy
import warnings

import pytest
import torch
from language_models import tiny
from torch.testing import assert_close

import tilewright as tw
from tilewright.graph.lowering.catalog import Catalog, Settings
from tilewright.graph.lowering.choices import NO_KERNEL
from tilewright.graph.lowering.signatures import sizes_at
from tilewright.graph.printing import description
from tilewright.migrations.group_keys import stored_group
from tilewright.models.tuning.repeated_blocks import ShortModel
from tilewright.models.tuning.requests import usage_of
from tilewright.models.tuning.sites import compiled_sites

IDS = torch.arange(12).view(2, 6) * 5 + 1
MASK = (torch.arange(6) >= torch.tensor([[0], [2]])).long()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_generate_gives_the_tokens_of_eager(either, options):
    model, results = tiny(), []
    for each in (model, either(model)):
        torch.manual_seed(0)
        results.append(each.generate(IDS, attention_mask=MASK, max_new_tokens=8, pad_token_id=0, **options))
    assert torch.equal(*results)


def test_a_step_copies_no_cache_and_leaves_the_copies_of_one_alone(untuned):
    fast, keyword = untuned(model := tiny()), "cache" if "cache" in tiny()(IDS) else "past_key_values"
    cache, places = model(IDS[:1, :3])[keyword], set()
    for token in IDS[0, 3:]:
        fast(input_ids=token.view(1, 1), **{keyword: cache})
        places.add(cache.layers[0].keys.data_ptr())
    assert len(places) == 1 and not any(step.operator == "group(cat)" for step in tw.explain(fast).fallback)
    (fork := copy.copy(cache)).layers = list(map(copy.copy, cache.layers))
    for step in (1, 2):
        for own, token in ((cache, 7), (fork, 9)):
            whole = torch.cat([IDS[:1], torch.full((1, step), token)], 1)
            logits = fast(input_ids=whole[:, -1:].clone(), **{keyword: own}).logits
            assert_close(logits[:, -1], model(whole).logits[:, -1], atol=1e-4, rtol=1e-4)
    with pytest.raises(IndexError):
        fast(input_ids=torch.tensor([[999]]), **{keyword: cache})
    assert cache.get_seq_length() == 8


def test_records_of_one_row_serve_the_steps_of_any_batch(db, monkeypatch):
    model = tiny(num_hidden_layers=1)
    sites = compiled_sites(ShortModel(model), usage_of(model, (), {"input_ids": IDS[:1]}, generate=True).requests)
    recorded = [site.operator().to_dict() for site in sites]
    monkeypatch.setattr(Settings, "operators", lambda *_: recorded)

    signatures = [stored_group(each).signature for each in recorded if "attention" in each.get("text", "")]
    with warnings.catch_warnings(action="ignore"):
        monkeypatch.setattr(Catalog, "call_for", lambda *_: NO_KERNEL)
        (fast := tw.compile(model, db)).generate(
            IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=3, pad_token_id=0, eos_token_id=None
        )
    steps = [step.node for graph in fast.forward.backend.graphs for step in graph.steps()]
    attention = [node for node in steps if "attention" in description(node)]
    assert len(attention) >= 2 and all(any(sizes_at(each, node) for each in signatures) for node in attention)
