import json
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from torch import randn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright import lowering
from tilewright.ops import registry
from tilewright.schedules.te.programs import define
from tilewright.search_space.contraction import Contraction
from tilewright.search_space.ir.nests import AttentionNest, Nest

CLOSE = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}


def in_place_inside(x):
    y = x * 2
    y[:, 3:9:2] += 1
    y[0] = 5
    return y.relu_()


CASES = {
    "rms_norm": (lambda x, w: F.rms_norm(x, (70,), w), randn(3, 9, 70), randn(70)),
    "norm_statistics": (lambda x: torch.native_layer_norm(x, (70,), None, None, 1e-5), randn(9, 70)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 4, w, b), randn(2, 8, 6, 7), randn(8), randn(8)),
    "batch_norm": (lambda x, m, v: F.batch_norm(x, m, v.abs(), m, v), randn(2, 8, 6, 7), randn(8), randn(8)),
    "log_softmax": (lambda x: x.log_softmax(1), randn(3, 40, 21)),
    "softmax_with_infinities": (lambda x: (x * 1e30).masked_fill(x < 0, -math.inf).softmax(-1), randn(40, 3)),
    "rows_and_columns": (lambda x: x / x.abs().sum(0) - x.amin(1, keepdim=True) + x.std(), randn(40, 50)),
    "long_sums": (lambda x: (x.mean(), x.amax(0), x.var(0, correction=0)), randn(9001, 37)),
    "product": (lambda x: x.prod(1), randn(4, 19)),
    "places": (lambda x: (*x.round().max(1), x.argmin(), x.argmax(0)), randn(9, 40)),
    "nan_in_amax": (lambda x: x.sqrt().amax(1), randn(30, 3)),
    "addmm": (
        lambda c, a, b: torch.addmm(c, a.t(), b.t(), beta=0.5, alpha=2).tanh(),
        randn(50),
        randn(70, 33),
        randn(50, 70),
    ),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c / 0, a, b, beta=0), randn(1), randn(3, 20, 9), randn(3, 9, 40)),
    "two_layers": (
        lambda x, a, b: F.linear(F.gelu(F.linear(x, a / 8)), b),
        randn(2, 9, 40),
        randn(70, 40),
        randn(20, 70),
    ),
    "vector": (lambda a, v: a @ v + v @ v, randn(30, 70), randn(70)),
    "einsum": (lambda a, b: torch.einsum("bik,jbk->ijb", a, b), randn(3, 20, 9), randn(17, 3, 9)),
    "chunks": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], randn(9, 70)),
    "pads": (
        lambda x: F.pad(x, (2, 3), "reflect") + F.pad(x, (4, 1), "replicate") + F.pad(x, (-1, 6)),
        randn(2, 3, 40),
    ),
    "windows": (lambda x: (x.unfold(1, 5, 2).mean(-1), x.diagonal(2, 1, 0) * 2), randn(9, 40)),
    "roll_and_repeat": (lambda x: x.roll(3, 1).repeat(2, 2), randn(4, 21)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), randn(2, 3, 20, 40)),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False) + F.avg_pool2d(x, 3, 2, 1, True), randn(2, 3, 20, 40)),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, (2, 4)), randn(2, 3, 20, 40)),
    "gather": (lambda x, i: x.gather(1, i) + x[i[:, 0] - 3, :7], randn(9, 9), torch.randint(9, (9, 7))),
    "gather_with_no_axes": (
        lambda x, i: (x.gather(0, i), x.gather(-1, i[0]), x.index_select(0, i[:1]), x[None].gather(0, i[0])),
        torch.tensor(2.5),
        torch.zeros(3, dtype=torch.int64),
    ),
    "instance_norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), randn(2, 8, 6, 7), randn(8), randn(8)),
    "batch_statistics": (lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0, 1e-5), randn(5, 8, 7)),
    "scales_that_eager_ignores": (
        lambda x: [F.interpolate(x, scale_factor=(1.2, 1.5), mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
        randn(1, 1, 4, 2),
    ),
    "scales_that_eager_heeds": (lambda x: F.interpolate(x, scale_factor=(1.2, 1.5)), randn(1, 2, 4, 200)),
    "interpolated_infinities": (
        lambda x: F.interpolate(x.masked_fill(x < -1, -math.inf), size=(7, 9), mode="bilinear"),
        randn(1, 2, 5, 6),
    ),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding=2, groups=2), randn(2, 8, 30), randn(6, 4, 5)),
    "literals": (lambda x: x * torch.tensor([1.0, -2.0, 0.5]) + torch.arange(2, 8, 2), randn(4, 3)),
    "whole_steps": (lambda x: x + torch.linspace(2, 8, steps=3, dtype=torch.int64), randn(4, 3)),
    "in_place_inside": (in_place_inside, randn(4, 12)),
    "empty": (lambda x: (x.sum(0), x.mean(0), x + 1, x.t() @ x), randn(0, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_eager_does(kernel_of, name):
    function, *inputs = CASES[name]
    op = tw.ops.from_function(function, inputs)
    for rng in (None, random.Random(name)):
        assert_close(kernel_of(op, rng)(*inputs), function(*inputs), **CLOSE)


@pytest.mark.parametrize("name", ["group_norm", "places", "max_pool", "gather", "addmm", "attention"])
def test_the_te_definition_means_what_eager_does(name):
    attention = (
        (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)),
        randn(1, 4, 5, 8),
        randn(1, 2, 5, 8),
    )
    function, *inputs = CASES.get(name, attention)
    expected = tree_leaves(function(*inputs))
    outputs = [torch.empty(y.shape, dtype=y.dtype) for y in expected]
    tvm.tirx.build(tvm.te.create_prim_func(define(tw.ops.from_function(function, inputs))), "llvm")(*inputs, *outputs)
    assert_close(outputs, expected, **CLOSE)


def test_a_product_that_is_returned_keeps_its_negative_values(fused):
    def both(x, weight):
        y = F.linear(x, weight)
        return y, y.relu()

    inputs = randn(33, 70), randn(50, 70)
    y, activated = fused(both, *inputs)(*inputs)
    assert y.min() < 0 == activated.min()
    assert_close((y, activated), both(*inputs), **CLOSE)


def test_a_product_that_is_viewed_and_permuted_before_a_pointwise_operator(fused):
    def heads(x, weight, bias):
        return (x @ weight).view(2, 17, 3, 16).permute(0, 2, 1, 3).contiguous() * 0.25 + bias

    inputs = randn(34, 20), randn(20, 48), randn(3, 1, 16)
    assert_close(fused(heads, *inputs)(*inputs), heads(*inputs), **CLOSE)


@pytest.mark.parametrize(
    ("function", "shapes", "steps"),
    [
        (lambda x, w: F.layer_norm(x.softmax(-1), (64,), w), [(8, 64), (64,)], [Nest]),
        (lambda c, a, b: F.gelu(torch.addmm(c, a.t(), b.t())), [(64,), (32, 48), (64, 32)], [Contraction]),
        (lambda x, w: F.conv2d(x, w, padding=1).relu(), [(1, 8, 9, 9), (32, 8, 3, 3)], [Nest, Contraction]),
        (lambda q: F.scaled_dot_product_attention(q * 2, q, q).tanh(), [(1, 2, 40, 32)], [AttentionNest]),
    ],
)
def test_work_is_fused_and_reaches_its_own_schedule(space_of, build, function, shapes, steps):
    inputs = [randn(shape) for shape in shapes]
    space = space_of(tw.ops.from_function(function, inputs))
    assert [type(step) for step in space.plans["direct"].steps] == steps
    assert_close(build(space, space.analytic_best)(*inputs), function(*inputs), **CLOSE)


def test_run_time_sizes_down_to_zero(fused):
    def function(x, y):
        return (x + y[:, None]).softmax(1).flatten() / x.shape[1] ** 0.5, x.sum(0)

    rows, columns = tw.Dynamic(4, 40), tw.Dynamic(50)
    kernel = fused(function, randn(2, 3), randn(2), dynamic={0: {0: rows, 1: columns}, 1: {0: rows}})
    for m, n in ((1, 1), (3, 100), (200, 17), (0, 5), (5, 0)):
        inputs = randn(m, n), randn(m)
        assert_close(kernel(*inputs), function(*inputs), **CLOSE)
    with pytest.raises(tw.InputError, match=r"x1 has shape \(4,\).* takes \(3,\)"):
        kernel(randn(3, 5), randn(4))


def test_a_branch_on_a_run_time_size_is_never_taken_for_granted(fused, db):
    kernel = fused(lambda x: x + 1 if x.shape[0] > 10 else x - 1, randn(3), dynamic={0: {0: tw.Dynamic(20)}})
    assert kernel(torch.zeros(11)).tolist() == [1] * 11
    for size in (10, 1):
        with pytest.raises(tw.InputError, match="a path that it does not take"):
            kernel(torch.zeros(size))
    dynamic = {0: {0: tw.Dynamic(20)}}
    with pytest.raises(tw.InputError, match="fixes the run-time size"):
        tw.ops.from_function(lambda x: x / len(x), [randn(3)], dynamic=dynamic)
    with pytest.raises(tw.TuningError, match=r"at the sizes \{'s0': 1\}"):
        tw.tune(
            tw.ops.from_function(lambda x: x + (x.shape[0] == 1 or 5), [randn(3)], dynamic=dynamic), db, progress=False
        )


def test_scalars_in_and_out_and_any_structure(fused):
    def function(x, scale, shift):
        return {"mean": (x * scale).mean().item() + 1, "rest": [x + shift, None], "rows": x.shape[0]}

    kernel, x = fused(function, randn(4, 9), 1.0, 0), randn(4, 9)
    for scale, shift in ((2.5, 3), (-1, 7)):
        assert_close(kernel(x, scale, shift), function(x, scale, shift), **CLOSE)
    with pytest.raises(tw.InputError, match=r"1\.5 is given where the example was int64"):
        kernel(x, 1.0, 1.5)


def test_a_scalar_promotes_and_computes_as_a_python_number(fused):
    def function(x, a, count):
        return x.half().mean() * a, x / (1 - a), x.double() * a, x.int() * a**0.5, x.char() + count, x.clamp(max=a)

    x = randn(40)
    assert_close(fused(function, x, 0.5, 1)(x, 0.999999, 3), function(x, 0.999999, 3))
    with pytest.raises(tw.InputError, match="an int or a float, not a bool"):
        fused(torch.mul, x, True)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x, w: F.conv2d(x, w, padding=1), (1, 4, 40)),
        (lambda x, w: x[1:] - x[:-1], (2, 9)),
        (lambda x, w: x + w[: x.shape[0], :, :1, :1], (1, 8)),
    ],
)
def test_what_torch_asks_of_a_size_for_its_own_ends_is_no_condition(fused, function, sizes):
    weight = randn(8, 4, 3, 3)
    kernel = fused(function, randn(2, 4, 8, 8), weight, dynamic={0: {0: tw.Dynamic(4)}})
    for x in (randn(size, 4, 8, 8) for size in sizes):
        assert_close(kernel(x, weight), function(x, weight), **CLOSE)


def test_strided_inputs_are_read_in_place_and_other_strides_still_work(fused):
    kernel = fused(lambda x: x.sum(1), randn(20, 90)[:, :30])
    for x in (randn(20, 70)[:, 5:35], randn(1, 30).expand(20, 30)):
        before = len(kernel._shortcuts)
        assert_close(kernel(x), x.sum(1), **CLOSE)
        assert len(kernel._shortcuts) == before + 1  # only a call with no copy leaves one
    x = randn(30, 20).t()
    assert_close(kernel(x), x.sum(1), **CLOSE)
    np.testing.assert_allclose(kernel(x.numpy()), x.sum(1), atol=1e-4)


def test_outputs_keep_eagers_layout_and_out_may_overlap_an_input(fused):
    image = randn(2, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    assert fused(torch.relu, image)(image).stride() == image.stride()
    x = randn(40, 40)
    expected = x + x.t()
    assert fused(lambda x: x + x.t(), x)(x, out=x) is x
    assert_close(x, expected)


def test_indices_are_checked_on_every_call(fused):
    table, good = randn(10, 20), torch.tensor([0, 9, 3])
    kernel = fused(F.embedding, good, table)
    for bad in (10, -1, 2**40):
        assert_close(kernel(good, table), table[good])
        with pytest.raises(tw.InputError, match="index is out of range"):
            kernel(torch.tensor([0, bad, 3]), table)


def test_a_sum_of_many_ones_loses_none(fused):
    ones = torch.ones(1, 2).expand(2**25, 2)
    assert fused(lambda x: x.sum(0), ones)(ones).tolist() == [2**25] * 2


def test_the_same_graph_is_the_same_operator():
    def first(x, y):
        return x.softmax(-1) * y

    def second(scores, weights):
        unused = scores + 1  # noqa: F841
        return F.softmax(scores, dim=-1).mul(weights)

    inputs = randn(4, 9), randn(9)
    op = tw.ops.from_function(first, inputs)
    assert op == tw.ops.from_function(second, [x + 1 for x in inputs])
    assert op.key != tw.ops.from_function(lambda x, y: x.softmax(0) * y, inputs).key
    assert op.key != tw.ops.from_function(first, (randn(9, 4).t(), randn(9))).key


def test_operators_that_are_tuned_at_other_sizes_differ():
    short, long = (tw.ops.from_function(torch.neg, [randn(3)], dynamic={0: {0: tw.Dynamic(n)}}) for n in (8, 64))
    assert len({short, long}) == 2


def test_a_records_copy_of_a_program_cannot_reach_outside_its_tensors():
    data = json.loads(json.dumps(tw.ops.from_function(torch.neg, [randn(3)]).to_dict()).replace('"load"', '"read"'))
    with pytest.raises(tw.InputError, match="unknown node 'read'"):
        registry.operator_from(data)


WEIGHT = randn(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.median(), "aten.median.default has no lowering"),
        (lambda x: x if x.sum() > 0 else -x, "depends on an input's value"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x.mul_(2), "changes one of its inputs"),
        (lambda x: x * WEIGHT, "pass it as an input"),
        (lambda x: x + torch.rand(3), "has no lowering"),
        (lambda x: None, "returns no tensor"),
        (lambda x: x + torch.linspace(4.3, -3, 3, dtype=torch.int16), "linspace would round integers"),
        (lambda x: x + torch.arange(-0.9, 4.1, 2.0, dtype=torch.int16), "arange would round integers"),
        (lambda x: F.interpolate(x.byte().view(1, 1, 1, 3), (2, 5), mode="bilinear"), "interpolate would round"),
    ],
)
def test_what_cannot_be_fused_is_refused_with_the_reason(function, message):
    with pytest.raises(tw.InputError, match=message):
        tw.ops.from_function(function, [randn(3)])


@torch.library.custom_op("tilewright_tests::soft_sign", mutates_args=())
def soft_sign(x: torch.Tensor, knee: float) -> torch.Tensor:
    return x / (knee + x.abs())


soft_sign.register_fake(lambda x, knee: torch.empty_like(x))


def test_a_users_lowering_is_tuned_and_a_wrong_one_is_caught(db):
    x = randn(8, 40)
    lowering.register(soft_sign)(lambda out, x, knee: lowering.compute(out.shape, lambda *i: x[i] / (knee + x[i])))
    with pytest.raises(tw.TuningError, match="does not mean what it was made from"):
        tw.tune(tw.ops.from_function(lambda x: soft_sign(x, 2.0), [x]), db, trials=1, progress=False)

    @lowering.register(soft_sign)
    def lower(out, x, knee):
        return lowering.compute(out.shape, lambda *i: x[i] / (knee + lowering.apply("abs", x[i])))

    op = tw.ops.from_function(lambda x: soft_sign(x, 2.0), [x])
    tw.tune(op, db, trials=1, progress=False)
    assert_close(tw.load(op, db)(x), soft_sign(x, 2.0))


def test_tune_inspect_export_and_serve_with_no_compiler(cli, python, db, tmp_path):
    source = """
import torch, tilewright as tw
function = lambda x, weight: (x @ weight.t()).softmax(-1)
examples = [torch.ones(2, 40), torch.ones(50, 40)]
op = tw.ops.from_function(function, examples, dynamic={0: {0: tw.Dynamic(2, 30)}}, constants=[1])
"""
    made = {}
    exec(source, made)
    tw.tune(made["op"], db, trials=2, threads=2, inputs={"x0": randn(5, 40), "x1": randn(50, 40)}, progress=False)
    best = json.loads(cli("records", "best", "--db", db, "--format", "json")[1])[0]
    shown = cli("records", "show", best["id"], "--definition", "--db", db)[1]
    assert "contiguous along" in shown and "T.exp" in shown
    assert cli("records", "check", "--db", db)[0] == cli("export", "--db", db, "--output", tmp_path / "kernels")[0] == 0
    serving = """
import sys
x, weight = torch.randn(77, 40), torch.randn(50, 40)
torch.testing.assert_close(tw.load(op, bundle=sys.argv[1]).bind(weight)(x), function(x, weight))
print(sorted({"tvm", "xgboost"} & set(sys.modules)))
"""
    assert python(source + serving, tmp_path / "kernels", CC="false").strip() == "[]"
