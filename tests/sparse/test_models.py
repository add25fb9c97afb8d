"""Models that are written with ordinary torch operators, on sparse tensors."""

import copy
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import tilewright as tw
from tilewright.graph.lowering.catalog import Catalog


@pytest.fixture(params=["kernels", "torch"])
def compile_(request, monkeypatch, kernel, db):
    """`tw.compile` with a default kernel for each sparse operator, or with none."""
    if request.param == "kernels":
        monkeypatch.setattr(Catalog, "_sparse_operators", lambda _, op: [op])
        monkeypatch.setattr(Catalog, "_load", lambda _, op: kernel(op))
    torch._dynamo.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no tuned kernel ran")
        yield lambda model: tw.compile(model, db)


def dense(item):
    return tree_map_only(torch.Tensor, torch.Tensor.to_dense, item)


def families(fast):
    explanation = tw.explain(fast)
    assert not any("whole graph" in entry.operator for entry in explanation.fallback), explanation
    return {entry.operator.partition("(")[0] for entry in (*explanation.tuned, *explanation.fallback)}


class Gcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.last = nn.Parameter(randn(6, 8)), nn.Parameter(randn(8)), nn.Linear(8, 3)

    def forward(self, adjacency, x):
        hidden = F.relu(torch.spmm(adjacency, x @ self.weight) + self.bias)
        return torch.sparse.mm(adjacency, self.last(F.dropout(hidden, 0.5, self.training))).log_softmax(1)


def attention(adjacency, x):
    return torch.sparse.mm(torch.sparse.softmax(adjacency * (x @ x.T / 2), 1), x)


def masked_attention(adjacency, x):
    scores = F.leaky_relu(x[:, :1] + x[:, 1:2].T)
    return torch.where(adjacency > 0, scores, -9e15).softmax(-1) @ x


def normalised(a, _):
    diagonal = torch.diag(torch.reciprocal(a.abs().sum(1).to_dense() + 1)).to_sparse()
    return diagonal @ a @ diagonal


def spiking(a, _):
    potential, spikes = 0, []
    for t in range(3):
        potential = potential * 0.25 + a[..., t].to_dense()
        spikes.append((spike := (potential > 0.1).float()).to_sparse())
        potential = potential * (1 - spike)
    return torch.stack(spikes, -1)


@pytest.mark.parametrize(
    ("make", "used"),
    [
        (lambda: Gcn().eval(), {"spmm"}),
        (lambda: attention, {"sddmm", "spmm"}),
        (lambda: lambda a, _: (a * a).sum(), {"sparse_sum"}),
        (lambda: normalised, {"sparse_sum", "spgemm"}),
        (lambda: spiking, set()),
    ],
    ids=["gcn", "attention", "squares", "normalised", "spiking"],
)
def test_models_match_eager(compile_, thinned, make, used, request):
    fast = compile_(model := make())
    for _ in range(2):
        inputs = thinned(12, 12).to_sparse(), randn(12, 6)
        result, expected = fast(*inputs), model(*inputs)
        assert result.layout == expected.layout
        assert_close(dense(result), dense(expected), atol=1e-4, rtol=1e-4)
    assert used <= families(fast)
    if request.node.callspec.params["compile_"] == "kernels":
        assert used <= {entry.operator.partition("(")[0] for entry in tw.explain(fast).tuned}


@pytest.mark.parametrize(
    ("function", "sparse"),
    [
        (lambda a, x: (-a.abs().sin() * 2).relu() + a.t() / 3, True),
        (lambda a, x: torch.stack([a[1], a[-1]], 1) * x[:, :1], True),
        (lambda a, x: a.exp(), False),
        (lambda a, x: a + 1, False),
        (lambda a, x: x[:, 0] - a, False),
        (lambda a, x: a @ x[:, 0], False),
        (lambda a, x: x.expand(2, 12, 6).mT @ a, False),
        (lambda a, x: a @ x.expand(2, 12, 6), False),
        (masked_attention, False),
    ],
)
def test_what_eager_refuses_means_what_it_does_on_dense_tensors(compile_, thinned, function, sparse):
    a, x, fast = thinned(12, 12), randn(12, 6), compile_(function)
    result = fast(a.to_sparse_bsc((2, 3)), x)
    assert (result.layout != torch.strided) == sparse
    assert_close(dense(result), function(a, x))
    assert families(fast)


def accumulating(a, x):
    x += a @ x
    return x


def masking_a_dense_tensor(a, _):
    y = torch.ones(12, 12)
    y *= a
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: (a @ x)[x[:, 0] > 0].sum(0),
        lambda a, x: a @ (x * x.max().item()),
        lambda a, x: torch.sparse_coo_tensor((x > 0).nonzero().T, x[x > 0], x.shape).t() @ x,
        lambda a, x: a.t() @ x if a.t().is_sparse and not a.sum().is_sparse else x,
        lambda a, x: torch.addmm(x, a, x, beta=2, alpha=3),
        lambda a, x: torch.sparse.sum(a, 1).to_dense() + torch.sparse.sum(a),
        lambda a, x: torch.sparse.sampled_addmm(a.to_sparse_csr(), x, x.T, beta=0.5),
        lambda a, x: torch.sparse.mm(a.to_sparse_csr(), x, "amax"),
        lambda a, x: (x @ x.T).sparse_mask(a),
        lambda a, x: torch.stack([a, a]) * (x.expand(2, 12, 6) @ x.T),
        lambda a, x: a.clone().mul_(2),
        lambda a, x: a.unbind(0)[2],
        lambda a, x: (a, x, 3, None),
        accumulating,
        masking_a_dense_tensor,
    ],
)
@pytest.mark.filterwarnings("ignore:no tuned kernel ran")
def test_other_spellings_get_a_graph_and_match_eager(db, thinned, function):
    fast = tw.compile(function, db)
    for _ in range(2):
        a, x = thinned(12, 12).to_sparse(), randn(12, 6)
        assert_close((fast(a, own := x.clone()), own), (function(a, x), x))
    families(fast)


def test_a_changing_matrix_keeps_its_kernel_until_its_pattern_changes_in_every_call(compile_, thinned, request):
    fast, a, x = compile_(model := Gcn().eval()), thinned(12, 12).to_sparse(), randn(12, 6)
    for scale in range(1, 7):
        assert_close(fast(a * scale, x), model(a * scale, x), atol=1e-3, rtol=1e-4)
    assert not any("pattern changes" in step.reason for step in tw.explain(fast).fallback)
    for _ in range(5):
        a = thinned(12, 12).to_sparse()
        assert_close(fast(a, x), model(a, x), atol=1e-4, rtol=1e-4)
    if request.node.callspec.params["compile_"] == "kernels":
        assert any("pattern changes" in step.reason for step in tw.explain(fast).fallback)


@pytest.mark.filterwarnings("ignore:no tuned kernel ran", "ignore:(?s).*default schedule")
def test_a_sparse_model_updates_its_statistics_and_runs_its_low_bit_layers(db, thinned):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            weight = tw.QuantizedWeight.from_float(randn(8, 32), "uint4", 32)
            self.norm, self.last = nn.BatchNorm1d(32), tw.QuantizedLinear(weight, randn(8), m=12, db=db, fallback=True)

        def forward(self, a, x):
            return self.last(self.norm(a @ x))

    model, a = Mixed(), thinned(12, 12).to_sparse()
    fast = tw.compile(copy.deepcopy(model), db)
    for x in randn(3, 12, 32):
        assert_close((fast(a, x), fast.state_dict()), (model(a, x), model.state_dict()), atol=1e-4, rtol=1e-4)
    assert {"spmm", "quantized_linear"} <= families(fast)


def test_a_call_that_torch_decomposes_wrongly_is_left_to_eager(db):
    def function(a, x):
        return F.interpolate((a @ x)[None, None], scale_factor=(1.2, 1.5))

    a, x = torch.eye(4).to_sparse(), randn(4, 6)
    with pytest.warns(UserWarning, match="decomposition of interpolate"):
        assert_close(tw.compile(function, db)(a, x), function(a, x))


def test_a_sampled_product_is_never_dense(compile_):
    side = 300_000  # the dense product would take 360 GB
    s, x = torch.sparse_coo_tensor([[5, side - 1], [7, 0]], [2.0, 3.0], (side, side)), randn(side, 2)
    result = compile_(lambda s, x: (x @ x.T) * F.dropout(s, training=False))(s, x)
    assert_close(result.values(), torch.stack([2 * x[5] @ x[7], 3 * x[-1] @ x[0]]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down, self.norm = (
            nn.Linear(16, 48),
            nn.Linear(16, 32),
            nn.Linear(32, 16),
            nn.LayerNorm(16),
        )

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1))
        return {"hidden": x + self.down(F.gelu(self.up(x))), "cache": None}


def test_a_pruned_transformer_follows_its_weights(compile_, thinned, request):
    reference, x = Block(), randn(2, 5, 16)
    model = copy.deepcopy(reference)
    for name in ("qkv", "up", "down"):
        weight = getattr(reference, name).weight.copy_(thinned(*getattr(model, name).weight.shape))
        getattr(model, name).weight = nn.Parameter(weight.to_sparse_csr())
    fast = compile_(model)
    assert_close(fast(x), reference(x), atol=1e-4, rtol=1e-4)
    model.up.weight.values().mul_(2), reference.up.weight.mul_(2)
    model.down.weight = nn.Parameter(reference.down.weight.copy_(thinned(16, 32)).to_sparse_csr())
    assert_close(fast(x), reference(x), atol=1e-4, rtol=1e-4)
    assert any("epilogue=gelu" in entry.operator for entry in (*tw.explain(fast).tuned, *tw.explain(fast).fallback))
    if request.node.callspec.params["compile_"] == "kernels":
        assert [entry.operator[:4] for entry in tw.explain(fast).tuned] == ["spmm"] * 3


class Counting(nn.Module):
    calls = 0

    def forward(self, a):
        self.calls += 1
        return a * self.calls


def under_autocast(a):
    with torch.autocast("cpu"):
        return a @ torch.ones(3, 2)


def assigning_data(a):
    y = a @ torch.ones(3, 2)
    y.data = y * 2
    return y + 1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: lambda a: a.to_dense() / a._nnz(), "_nnz"),
        (lambda: lambda a: a.data.mul_(1), "in place"),
        (lambda: under_autocast, "autocast"),
        (lambda: assigning_data, "assigns to the data"),
        (lambda: lambda a: a.mul_(1), "in place"),
        (lambda: lambda a: a * (2 if a.to_sparse_csr().t().is_sparse_csr else 3), "asks for is_sparse_csr"),
        (Counting, "sets its attribute calls"),
    ],
)
def test_what_a_graph_would_get_wrong_runs_in_torch(db, make, reason):
    fast, model, a = tw.compile(make(), db), make(), torch.eye(3).to_sparse()
    with pytest.warns(UserWarning, match=reason):
        for _ in range(2):
            assert_close(dense(fast(a)), dense(model(a)))


def writing_to_a_dense_copy(a, x):
    doubled = a * 2
    doubled.to_dense().add_(1)
    return doubled @ x


@torch.library.custom_op("a_user::spmm", mutates_args=())
def tripled_product(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return a @ x * 3


tripled_product.register_fake(lambda a, x: torch.empty_like(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: [(a * 2).to_dense() for _ in range(2)],
        lambda a, x: torch.sparse.sum(a, 1).to_dense()[:, None] * x,
        lambda a, x: a.t().to_dense().view(-1),
        lambda a, x: x + 1 if (a * 2).layout == torch.strided else x - 1,
        lambda a, x: (x @ x.T).multiply_(a),
        lambda a, x: torch.ops.a_user.spmm(a, x),
        writing_to_a_dense_copy,
    ],
)
def test_a_computed_tensor_is_sparse_or_dense_as_in_eager(compile_, thinned, function):
    fast, inputs = compile_(function), (thinned(12, 12).to_sparse(), randn(12, 6))
    assert_close(fast(*inputs), function(*inputs))
    families(fast)  # it checks that the call has a graph


def test_a_variable_around_the_function_is_followed(compile_):
    a, fast = torch.eye(12).to_sparse(), compile_(lambda a: a @ (other @ x))
    for scale in (1, 2):
        other, x = a * scale, randn(12, 6)
        assert_close(fast(a), scale * x)


def test_gradients_flow(db, thinned):
    model, inputs = Gcn().eval(), (thinned(12, 12).to_sparse(), randn(12, 6))
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients"):
        tw.compile(model, db)(*inputs).sum().backward()
    assert model.weight.grad.abs().sum() > 0


def test_tuning_serving_a_bundle_and_jit(db, tmp_path, thinned):
    class Propagate(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("adjacency", thinned(300, 300, density=0.05).to_sparse_csc())

        def forward(self, x):
            return (self.adjacency @ x).relu()

    model, x = Propagate(), randn(300, 16)
    result = tw.tune_model(model, x, db=db, trials=2, progress=False)
    assert [each.op.family for each in result.results] == ["spmm"]
    tw.export(tw.compile(model, db), tmp_path / "kernels")
    fast = tw.compile(model, bundle=tmp_path / "kernels")
    assert_close(fast(x), model(x))
    assert "epilogue=relu" in str(tw.explain(fast))
    assert all(entry.reason.startswith("torch was faster") for entry in tw.explain(fast).fallback)
    with pytest.warns(match="tuned for n 16, and is called with n 24"):
        fast(randn(300, 24))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "no tuned kernel ran")
        assert_close(tw.jit(model, x), model(x))


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((2, 3)),
    "bsc": lambda x: x.to_sparse_bsc((2, 3)),
}


def scaled_rows(f):
    r = 1 / f.sum(1)
    r[r == torch.inf] = 0
    return torch.diag(r) @ f


def scaled_columns(f):
    r = f.sum(0, keepdim=True).pow_(-0.5)
    r[0].masked_fill_(r[0].isinf(), 0)
    return f * r


def scaled_if_need_be(f):
    return scaled_rows(f) if f.sum(1).max() > 0 else f


def clipped(f):
    own = f.clone()
    own[own > 0.5] = 0.5
    return own


def with_an_empty_row_and_column(thinned):
    f = thinned(12, 12).abs()
    f[3], f[:, 5] = 0, 0
    return f


@pytest.mark.parametrize("layout", LAYOUTS)
def test_jit_scales_features(thinned, layout):
    f = with_an_empty_row_and_column(thinned)
    assert_close(dense(tw.jit(scaled_rows, LAYOUTS[layout](f))), scaled_rows(f))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.filterwarnings("ignore:no tuned kernel ran")
def test_changes_in_place_and_branches_mean_what_they_do_on_dense_tensors(db, thinned, layout):
    f = with_an_empty_row_and_column(thinned)
    for function in (scaled_rows, scaled_columns, scaled_if_need_be):
        fast = tw.compile(function, db)
        for _ in range(2):
            assert_close(dense(fast(LAYOUTS[layout](f))), function(f))
    (fast := tw.compile(scaled_rows, db))(LAYOUTS[layout](f))
    assert {"sparse_sum", "spmm"} <= families(fast)


@pytest.mark.filterwarnings("ignore:no tuned kernel ran")
def test_a_call_that_starts_over_has_its_effects_once(db):
    class Summing(Counting):
        def forward(self, a, total=None):
            self.calls += 1
            return (0 if total is None else total.add_(1)) + a.exp() * self.calls

    a, total = torch.eye(3).to_sparse(), torch.zeros(())
    assert_close(tw.compile(model := Summing(), db)(a), torch.eye(3).exp())
    assert model.calls == 1
    with pytest.raises(tw.InputError, match="had by then changed a tensor"):
        tw.compile(model, db)(a, total)
    with torch.inference_mode(), pytest.raises(tw.InputError, match="had by then changed a tensor"):
        tw.compile(model, db)(a, torch.zeros(()))

    def stepping(a, batch):
        batch.y += 1
        return a.softmax(1) @ batch.y

    fast, batch = tw.compile(stepping, db), types.SimpleNamespace(y=torch.zeros(3, 2))
    with pytest.raises(tw.InputError, match="had by then changed a tensor"):
        fast(a.to_sparse_csr(), batch)
    assert_close(fast(a.to_sparse_csr(), batch), torch.full((3, 2), 2.0))
    with torch.inference_mode():
        y = torch.ones(1, 3).expand(3, 3)
        assert_close(tw.compile(lambda a, y: a.softmax(1) @ y if y.sum() > 0 else y, db)(a.to_sparse_csr(), y), y)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize(
    "change", [clipped, lambda a: a.diagonal().fill_(1), lambda a: a[:1].zero_(), lambda a: a[0].__setitem__(1, 9)]
)
@pytest.mark.filterwarnings("ignore:no tuned kernel ran")
def test_a_change_in_place_takes_effect_in_a_graph_and_is_refused_where_eager_would_lose_it(db, change, layout, mode):
    def function(a):
        change(own := a.clone())
        return own @ torch.eye(2)

    with mode():
        a = torch.tensor([[1.0, 2], [3, 4]])
        assert_close(tw.compile(function, db)(LAYOUTS[layout](a)), function(a))
        with pytest.raises(tw.InputError, match="in place"):  # counting the elements leaves the call to eager
            tw.compile(lambda a: a._nnz() * function(a), db)(LAYOUTS[layout](a))


@pytest.mark.filterwarnings("ignore:no tuned kernel ran")
def test_changes_to_a_list_or_a_dict_reach_the_caller(db):
    def function(a, seen, batch):
        seen.append(y := a @ batch["x"])
        batch["y"] = y
        return y

    fast, seen, batch = tw.compile(function, db), [], {"x": randn(3, 2)}
    fast(torch.eye(3).to_sparse(), seen, batch)
    assert_close((seen, batch["y"]), ([batch["x"]], batch["x"]))


def test_a_fused_optimiser_is_followed(compile_, thinned):
    model, a = Gcn().eval(), thinned(12, 12).to_sparse_csr()
    values = nn.Parameter(a.values())
    holder = Propagating(a)
    fast, fast_holder, x = compile_(model), compile_(holder), randn(12, 6)
    for _ in range(2):
        assert_close((fast(a, x), fast_holder(x)), (model(a, x), holder(x)), atol=1e-4, rtol=1e-4)
        for weight in (weights := [values, *model.parameters()]):
            weight.grad = randn(weight.shape)
        torch.optim.AdamW(weights, lr=0.1, fused=True).step()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_write_to_the_values_of_a_sparse_weight_is_followed(compile_, thinned, layout):
    model, x = Propagating(thinned(12, 12).to_sparse(layout=layout)), randn(12, 6)
    (weight,), fast = model.buffers(), compile_(model)
    array = weight.values().numpy()
    for write in (lambda: None, lambda: weight.values().data.mul_(3), lambda: array.fill(0.5)):
        write()
        assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)


class Propagating(nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        self.activation, self.hops, self.masks = F.relu, (1,), [torch.ones(6)]
        self.config = types.SimpleNamespace(scales={"out": 1.0})

    def forward(self, x):
        return self.activation(self.adjacency @ x) * sum(self.hops) * self.masks[0] * self.config.scales["out"]


def test_attributes_of_any_type_are_followed(compile_, thinned):
    fast, x = compile_(model := Propagating(thinned(12, 12).to_sparse_csr())), randn(12, 6)
    for change in (
        lambda: None,
        lambda: setattr(model, "activation", torch.tanh),
        lambda: setattr(fast, "hops", (1, 2)),
        lambda: model.masks.insert(0, randn(6)),
        lambda: model.masks[0].mul_(2),
        lambda: model.config.scales.update(out=0.5),
    ):
        change()
        assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert "spmm" in families(fast)


@pytest.mark.filterwarnings("ignore:no tuned kernel ran")
def test_an_index_out_of_range_is_reported_by_torch(thinned):
    a, table = thinned(12, 12).to_sparse(), nn.Embedding(5, 6)
    with pytest.raises(IndexError):
        tw.jit(lambda a, ids: a.abs() @ table(ids), a, torch.arange(12))
