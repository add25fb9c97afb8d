"""What tracing or lowering would make of a model is checked against eager."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.capture import decompositions
from tilewright.ops.aten import registry

aten = torch.ops.aten


def stretched(x):
    return F.interpolate(x, scale_factor=(1.2, 1.5)) + 1


def operators(fast):
    explanation = tw.explain(fast)
    return " ".join(entry.operator for entry in (*explanation.tuned, *explanation.fallback))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", ["kernels", "back end", "sparse"])
def test_interpolate_picks_eagers_pixels(untuned, mode, way):
    fast = {
        "kernels": untuned(stretched),
        "back end": torch.compile(stretched, backend="tilewright"),
        "sparse": lambda x: untuned(lambda x: stretched(x.to_dense()))(x.to_sparse()),
    }[way]
    with mode():
        rows = torch.arange(4.0).view(1, 1, 4, 1).repeat(1, 1, 1, 2)
        fast(torch.zeros_like(rows))  # a warm-up that would hide the fault
        assert fast(rows)[0, 0, :, 0].tolist() == [1, 2, 3, 4]


def test_only_that_call_leaves_the_kernels(untuned):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.Upsample(scale_factor=(1.1, 1.5)), nn.Softmax(1)).eval()
    fast = untuned(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for batch in (2, 3):
            assert_close(fast(x := randn(batch, 3, 8, 8)), model(x))
    assert len(tw.explain(fast).tuned) >= 2
    assert [entry.modules for entry in tw.explain(fast).fallback] == [("1",)]


@pytest.mark.parametrize("first", [4, 10])
@pytest.mark.filterwarnings("ignore:a graph of the model runs in torch")
def test_each_later_size_is_right(in_torch, first):
    def function(x):
        return F.interpolate(x.unsqueeze(-1), scale_factor=(1.2, 1.5)) + 1

    fast = in_torch(function)
    for length in (first, 3, 4, 5, 23):
        assert_close(fast(x := randn(2, 3, length)), function(x))
    assert len(fast.backend.graphs) == 1


def test_a_later_size_that_differs_is_named(in_torch):
    fast = in_torch(lambda x: stretched(x[None, None]))
    fast(randn(10, 6))
    with pytest.warns(match=r"decomposition of interpolate differs from eager on the shape \(1, 1, 4, 6\)"):
        assert_close(fast(x := randn(4, 6)), stretched(x[None, None]))
    assert any("interpolate" in entry.reason for entry in tw.explain(fast).fallback)


def test_a_size_that_comes_from_another_tensor(in_torch):
    def function(x, like):
        return F.interpolate(x, size=like.shape[-1], mode="linear") * like

    fast = in_torch(function)
    for length in (7, 12):
        assert_close(fast(*(inputs := (randn(2, 3, 5), randn(2, 3, length)))), function(*inputs))


@pytest.mark.filterwarnings("ignore:a graph of the model runs in torch")
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: F.interpolate(x, scale_factor=1.3, mode="bilinear"), torch.tensor([[[[9, 250], [120, 0]]]]).byte()),
        (
            lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            (torch.arange(48) * 37).view(1, 3, 4, 4).byte(),
        ),
        (lambda x: torch.vmap(stretched)(x), torch.arange(16.0).view(2, 1, 1, 4, 2)),
    ],
)
def test_bytes_and_batched_calls_are_interpolated_as_in_eager(in_torch, function, x):
    assert torch.equal(in_torch(function)(x), function(x))


@pytest.fixture
def wrong_decomposition():
    """Registers one for an operator, as torch does its own."""
    key, changed = torch._C.DispatchKey.Autograd, []

    def register(operator, function):
        changed.append(operator)
        operator.py_impl(key)(function)

    yield register
    for operator in changed:
        del operator.py_kernels[key]
        operator._dispatch_cache.clear()


def test_any_wrong_decomposition_is_kept_out(in_torch, wrong_decomposition):
    wrong_decomposition(aten.roll.default, lambda x, *_: x.flip(0))
    wrong_decomposition(aten.cummax.default, lambda x, dim: x.cummin(dim))

    def function(x):
        found = x.roll(x.shape[1] // 2, 1).cummax(0)
        return found.values + found.indices

    fast = in_torch(function)
    for length in (6, 9):
        assert_close(fast(x := randn(5, length)), function(x))


def test_one_that_works_in_place_sends_the_graph_to_eager(in_torch, wrong_decomposition):
    wrong_decomposition(aten.tril_.default, lambda x, *_: x.triu_())
    with pytest.warns(match="decomposition of tril_ differs from eager"):
        assert_close(in_torch(lambda x: (x + 1).tril_())(x := randn(3, 3)), (x + 1).tril())


def test_a_wrong_lowering_is_never_served(monkeypatch):
    tanh = registry.lowering_of(aten.tanh.default)
    monkeypatch.setitem(registry.LOWERINGS, aten.atan.default, tanh)
    with pytest.raises(tw.TuningError, match="does not mean what it was made from"):
        tw.jit(lambda x: x.atan() * 1.0625, randn(4, 32))


def test_sound_decompositions_stay_and_layers_cost_no_run(in_torch, monkeypatch):
    """Groups are keyed on what decompositions leave, and running a layer would read a whole random weight."""
    run, agrees = [], decompositions._agrees
    monkeypatch.setattr(decompositions, "_agrees", lambda call, inputs: run.append(call.name) or agrees(call, inputs))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).eval()
    (fast := in_torch(model))(torch.randint(99, (2, 7)), use_cache=False)
    assert "as_in_eager" not in operators(fast) and not {"linear", "embedding"} & set(run)
    vision = nn.Sequential(nn.BatchNorm2d(3), nn.Upsample(scale_factor=2, mode="nearest"), nn.Dropout()).eval()
    for dtype in (torch.float32, torch.bfloat16):
        (fast := in_torch(vision.to(dtype)))(randn(2, 3, 8, 8, dtype=dtype))
        assert "as_in_eager" not in operators(fast)
    assert "interpolate" in run
