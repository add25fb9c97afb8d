"""`tune_model` on what programs really call: functions, pipelines, a tokenizer's result, and modules with state."""

import collections
import time

import pytest
import torch
import transformers
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.graph.lowering import catalog
from tilewright.models.tuning import tune
from tilewright.models.tuning.requests import usage_of
from tilewright.models.tuning.sites import find_sites

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]


def profiled(model, args=(), kwargs=None, batch=None, length=None, run=None):
    return find_sites(model, usage_of(model, args, kwargs, batch, length, None, run), 2)


def rows(sites):
    """How often the dearest linear layer ran at each size."""
    site = max((site for site in sites if site.text.startswith("linear")), key=lambda site: site.seconds)
    return {size: count // len(site.modules) for (size,), count in site.calls.items()}


class Encoder(nn.Module):
    """It takes its features whole, and has a method that prepares them."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, features):
        return self.layer(features["values"])

    def encode(self, texts):
        return [self({"values": torch.ones(1, len(text), 16)}) for text in texts]


def test_a_function_is_tuned_at_the_sizes_that_it_used(db, monkeypatch):
    model, texts = Encoder(), ["abc", "a" * 40, "xyz"]
    (result,) = tw.tune_model(model, run=lambda m: m.encode(texts), db=db, trials=1, progress=False).results
    assert list(result.by_size) == [3, 40] and "forward" not in vars(model)
    monkeypatch.setattr(catalog, "_if_torch_wins", lambda *_: None)
    assert_close((fast := tw.compile(model, db)).encode(texts), model.encode(texts))
    assert [(entry.calls, entry.reason) for entry in tw.explain(fast).tuned] == [(3, None)]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_function_may_ignore_its_argument(compiled, db):
    model = tw.compile(Encoder(), db) if compiled else Encoder()
    before = model.forward
    assert rows(profiled(model, run=lambda _: model.encode(["ab", "cd", "efg"]))) == {2: 2, 3: 1}
    assert model.forward == before and "forward" not in vars(model)


@pytest.fixture
def pipeline():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 0}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: place for place, word in enumerate(WORDS)})
    return transformers.pipeline("feature-extraction", model=model, tokenizer=tokenizer)


@pytest.mark.parametrize("way", ["given", "made inside", "made before"])
def test_a_pipeline_is_followed(pipeline, way):
    def inside(model):
        transformers.pipeline("feature-extraction", model=model, tokenizer=pipeline.tokenizer)(texts)

    texts = ["a b", "c a b a"]
    run = {"given": lambda given: given(texts), "made inside": inside, "made before": lambda _: pipeline(texts)}[way]
    sites = profiled(pipeline if way == "given" else pipeline.model, run=run)
    assert {(1, 4): 1, (1, 6): 1} in [site.calls for site in sites if "layer_norm" in site.text]


def test_a_compiled_pipeline_is_a_copy_with_a_compiled_model(pipeline, in_torch):
    model, fast = pipeline.model, in_torch(pipeline)
    assert_close(fast("a b c"), pipeline("a b c"))
    assert pipeline.model is model and any("layer_norm" in each.operator for each in tw.explain(fast.model).fallback)


def test_generate_is_followed():
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_head=2, n_layer=1, eos_token_id=0, bos_token_id=0)
    model, prompt = transformers.GPT2LMHeadModel(config), torch.ones(1, 5, dtype=torch.long)
    sites = profiled(model, run=lambda _: model.generate(prompt, max_new_tokens=4, min_new_tokens=4))
    assert {(5,): 1, (1,): 3} in [site.calls for site in sites]


@pytest.mark.parametrize("way", ["args", "in args", "in kwargs", "as keywords"])
def test_a_batch_encoding_is_resized_and_left_alone(way):
    class Keywords(Encoder):
        def forward(self, values):
            return self.layer(values.add_(1))

    given = transformers.BatchEncoding({"values": torch.zeros(2, 3, 16)})
    model, args, kwargs = {
        "args": (Encoder(), given, None),
        "in args": (Encoder(), (given,), None),
        "in kwargs": (Encoder(), (), {"features": given}),
        "as keywords": (Keywords(), (), given),
    }[way]
    assert rows(profiled(model, args, kwargs, batch=4, length=tw.Dynamic(5, 20))) == {20: 1, 80: 1}
    assert_close(given["values"], torch.zeros(2, 3, 16))


class Memory:
    last = None


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.later, self.memory = nn.Linear(8, 8), nn.Linear(16, 8), Memory()
        self.calls, self.history = 0, collections.deque()
        self.total, self.scale = nn.Buffer(torch.zeros(8)), nn.Parameter(torch.ones(8))

    def forward(self, x):
        x = self.first(x) if self.memory.last is None else self.later(torch.cat([x, self.memory.last], -1))
        self.memory.last, self.calls, self.made = x, self.calls + 1, True
        self.history.append(x)
        self.total.add_(x.sum(0))
        self.scale.mul_(2)
        return x


@pytest.mark.parametrize("way", ["example", "run", "failing run"])
def test_a_module_with_state_is_tuned_on_both_paths_and_left_as_it_was(way):
    model, x = Stateful(), randn(4, 8)
    names, version = set(vars(model)), model.first.weight._version
    if way == "failing run":
        with pytest.raises(tw.InputError, match="ZeroDivisionError"):
            profiled(model, run=lambda m: (m(x), 1 / 0))
    else:
        sites = profiled(model, x) if way == "example" else profiled(model, run=lambda m: m(m(x)))
        assert {name for site in sites for name in site.modules} >= {"first", "later"}
    assert set(vars(model)) == names and model.memory.last is None and not (model.calls or model.history)
    assert not model.total.any() and model.scale.eq(1).all() and model.first.weight._version == version


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": "encode"}, "run must be a function of one argument"),
        ({"run": lambda: None}, "run must be a function of one argument"),
        ({"run": print, "args": randn(2)}, "run= or args=, not both"),
        ({"run": print, "batch": 2}, "run= or batch=, not both"),
        ({"run": lambda m: m.layer(randn(2, 16))}, "never called it.*submodule"),
        ({"run": lambda m, texts=iter(["ab"]): m.encode(texts)}, "three runs"),  # noqa: B008
        ({"args": (["a sentence"],)}, "have no tensor.*run="),
        ({"args": {"values": [[1]]}, "batch": 2}, "batch= needs an example that has tensors"),
    ],
)
def test_bad_input_is_named(db, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.tune_model(Encoder(), db=db, **options)


def test_tuning_gets_its_share_of_a_limit_that_tracing_took(db, monkeypatch):
    clock, lost = time.monotonic, []
    monkeypatch.setattr(tune, "time", type("Clock", (), {"monotonic": lambda: clock() + sum(lost)}))

    def spend(session, calls):
        left.append(session.deadline - tune.time.monotonic())
        session.search(dict.fromkeys(list(calls)[:1], 0))
        lost.append(1000)

    monkeypatch.setattr(tune.budget, "spend", spend)
    model, left = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 8)), []
    with pytest.warns() as caught:
        tw.tune_model(model, run=lambda m: (m(randn(4, 16)), lost.append(1000)), db=db, time_limit=600, progress=False)
    first, second = (str(each.message) for each in caught if "time_limit=600" in str(each.message))
    assert left == [pytest.approx(300, abs=5)] and "tracing the model took 3" in first
    assert "left 1 of 2 operators without a kernel; tracing took 3" in second
