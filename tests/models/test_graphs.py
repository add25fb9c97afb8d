"""What is done to a graph, and that it keeps its meaning."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import tilewright as tw


class Module(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def agree(fast, model, *inputs):
    ours, eager = fast(*inputs), model(*inputs)
    assert_close(ours, eager, atol=2e-5, rtol=1e-4)
    for a, b in zip(tree_leaves(ours), tree_leaves(eager), strict=True):
        assert all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def operators(fast):
    explanation = tw.explain(fast)
    return [entry.operator for entry in (*explanation.tuned, *explanation.fallback)]


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 1.5)
    return layer


def test_projections_of_one_input_are_merged(either):
    def attend(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
        return x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    sizes = {"q": nn.Linear(32, 32), "k": nn.Linear(32, 16, bias=False), "v": nn.Linear(32, 16)}
    model = Module(attend, o=nn.Linear(32, 32), **sizes)
    fast = either(model)
    for shape in ((2, 7), (3, 40), (1, 1)):
        agree(fast, model, randn(*shape, 32))
    assert all("n=64" in name or "residual" in name or "attention" in name for name in operators(fast))


@pytest.mark.parametrize(
    ("formula", "epilogue"),
    [
        (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3)))), "gelu_tanh"),
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda x: x * x.sigmoid(), "silu"),
        (lambda x: x * (1.702 * x).sigmoid(), None),
    ],
)
def test_spelled_out_activations_become_epilogues(untuned, formula, epilogue):
    model = Module(lambda self, x: formula(self.layer(x)), layer=nn.Linear(32, 32))
    agree(fast := untuned(model), model, randn(2, 5, 32) * 3)
    (layer,) = (name for name in operators(fast) if name.startswith("linear"))
    assert layer.endswith(f"epilogue={epilogue})" if epilogue else "bias=True)")


def test_batch_norm_is_folded_and_the_layout_kept_between_convolutions(either):
    def block(self, x):
        y = self.first(x).relu_()
        z = self.second(y)
        z += y
        return F.max_pool2d(z.relu(), 2).flatten(1), z

    first, second = (nn.Sequential(nn.Conv2d(c, 16, 3, padding=1, bias=c == 3), norm(16)) for c in (3, 16))
    model = Module(block, first=first, second=second)
    fast = either(model)
    for batch in (1, 3):
        agree(fast, model, randn(batch, 3, 8, 8))
    agree(fast, model, randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last))
    assert not any("batch_norm" in name for name in operators(fast))
    assert any("epilogue=residual)" in name for name in operators(fast))


CASES = {
    "a product and its activation are both returned": lambda self, x: (y := self.a(x), y.relu()),
    "a product is permuted before a pointwise operator": lambda self, x: self.a(x).view(-1, 4, 8).permute(2, 0, 1) * 2,
    "merged results are returned": lambda self, x: (self.a(x), self.b(x)[..., 3:]),
    "a merged result is flattened": lambda self, x: self.a(x).view(-1) * self.b(x).view(-1),
    "an unknown operator reads a merged result": lambda self, x: self.a(x).logcumsumexp(1) + self.b(x).cummax(1)[0],
    "a merged result is read by its strides": lambda self, x: (
        self.b(x).sum() + self.a(x).as_strided((3, 3), (40, 2), 1)
    ),
    "the input is not contiguous": lambda self, x: self.a(x.transpose(0, 1)) + x.transpose(0, 1),
    "the residual is broadcast": lambda self, x: self.a(x) + x[:1],
    "the residual is the input": lambda self, x: F.gelu(self.a(x) + x),
    "a weight is split": lambda self, x: (
        F.linear(x, self.a.weight[8:24], self.a.bias[8:24]) + F.linear(x, self.b.weight[::2])
    ),
    "a weight is computed": lambda self, x: F.linear(x, self.a.weight * 2),
    "a copy of a slice is viewed": lambda self, x: self.a(x)[1:].clone()[:, 1:] + 1,
    "a size is used as a number": lambda self, x: self.a(x) * x.shape[1] + torch.arange(x.shape[1])[:, None],
    "a part is empty": lambda self, x: torch.cat([self.a(x)[:, :0], self.b(x)], 1),
    "a branch depends on the data": lambda self, x: self.b(y) if (y := self.a(x)).sum() > 0 else y,
    "a group is read before its end": lambda self, x: (y := x.exp()) * self.a(y) + y,
}


@pytest.mark.parametrize("case", CASES)
def test_rewritten_graphs_match_eager(either, case):
    model = Module(CASES[case], a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    fast = either(model)
    for shape in ((2, 5), (3, 9)):
        agree(fast, model, randn(*shape, 32))


def test_results_that_are_one_in_eager_stay_one_and_others_stay_apart(untuned):
    model = Module(
        lambda self, x: (y := self.a(x), y[0], self.b(x), self.b(x)), a=nn.Linear(32, 32), b=nn.Linear(32, 32)
    )
    whole, row, first, second = untuned(model)(randn(4, 32))
    whole.zero_(), first.zero_()
    assert not row.any() and second.all()


def test_an_input_that_the_model_changes_is_changed(untuned):
    model = Module(lambda self, x, total: total.add_(self.a(x)) * 2, a=nn.Linear(32, 32))
    x, ours, eager = randn(4, 32), torch.ones(4, 32), torch.ones(4, 32)
    assert_close((untuned(model)(x, ours), ours), (model(x, eager), eager))


def test_buffers_are_reused_but_never_one_that_was_returned(untuned):
    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(32, 32), nn.LayerNorm(32)))).eval()
    fast, inputs = untuned(model), [randn(length, 32) for length in (5, 300, 2, 64) * 8]
    results = [fast(x) for x in inputs[:4]]
    with ThreadPoolExecutor(4) as pool:
        results += pool.map(torch.no_grad()(fast), inputs[4:])
    assert_close(results, [model(x) for x in inputs], atol=1e-4, rtol=1e-4)
    (graph, *_) = fast.forward.backend.graphs
    (planned,) = graph._plans.values()
    operands = (operand for step in planned.driver.plan.steps for operand in step.operands)
    assert len({operand.index for operand in operands if operand.storage == "arena"}) == 2


def test_an_empty_batch(untuned):
    model = Module(lambda self, x: self.a(x[2:]).relu(), a=nn.Linear(32, 32))
    fast = untuned(model)
    for rows in (7, 2, 0):
        assert_close(fast(x := randn(rows, 32)), model(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(untuned, dtype):
    model = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.LayerNorm(32)).to(dtype)
    assert_close(untuned(model)(x := randn(6, 32, dtype=dtype)), model(x), atol=8 * torch.finfo(dtype).eps, rtol=0.02)
