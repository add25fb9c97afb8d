import pytest
import torch
import torch.nn.functional as F
import tvm
from torch import randn
from torch.testing import assert_close
from tvm import te, tirx
from tvm.script import tirx as T

import tilewright as tw
from tilewright.search_space.contraction import Contraction

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def softmax(prefix=""):
    n, k, j = te.var(f"{prefix}n"), te.reduce_axis((0, 70), f"{prefix}k"), te.reduce_axis((0, 70))
    x = te.placeholder((n, 70), name=f"{prefix}x")
    largest = te.compute((n,), lambda i: te.max(x[i, k], axis=k), f"{prefix}largest")
    grown = te.compute((n, 70), lambda i, c: te.exp(x[i, c] - largest[i]))
    total = te.compute((n,), lambda i: te.sum(grown[i, j], axis=j))
    return tw.ops.from_te(
        [total, x, te.compute((n, 70), lambda i, c: grown[i, c] / total[i])], dynamic={n: tw.Dynamic(40)}
    )


def test_several_stages_and_outputs_with_a_dynamic_axis(kernel_of):
    kernel = kernel_of(softmax())
    for x in (randn(1, 70), randn(133, 70)):
        assert_close(kernel(x), ((x - x.amax(1, keepdim=True)).exp().sum(1), x.softmax(1)), **CLOSE)


def test_identity_is_structural():
    assert softmax().key == softmax("renamed_").key
    x = te.placeholder((8,))
    twice, thrice = te.compute((8,), lambda i: x[i] * 2), te.compute((8,), lambda i: x[i] * 3)
    assert tw.ops.from_te([x, twice]).key != tw.ops.from_te([x, thrice]).key


def test_transposes_broadcasts_and_reductions_over_any_axes(kernel_of):
    x, bias = te.placeholder((5, 40, 33)), te.placeholder((33,))
    a, c = te.reduce_axis((0, 5)), te.reduce_axis((0, 33))
    turned = te.compute((33, 5, 40), lambda k, i, j: x[i, j, k] + bias[k])
    least = te.compute((40,), lambda j: te.min(x[a, j, c], axis=[a, c]))
    inputs = randn(5, 40, 33), randn(33)
    expected = (inputs[0] + inputs[1]).permute(2, 0, 1), inputs[0].amin((0, 2))
    assert_close(kernel_of(tw.ops.from_te([x, bias, turned, least]))(*inputs), expected)


@pytest.mark.parametrize("length", [640, 1000])
def test_a_division_that_steps_once_in_a_tile(kernel_of, length):
    scales, x = te.placeholder((16,)), te.placeholder((length,))
    op = tw.ops.from_te(
        [scales, x, te.compute((length,), lambda p: scales[32 * p // 2048] * x[p] + scales[p % 32 // 2])]
    )
    (a, b), p = (randn(16), randn(length)), torch.arange(length)
    assert_close(kernel_of(op)(a, b), a[p // 64] * b + a[p % 32 // 2])


def test_a_padded_convolution_is_recognised_as_a_contraction(space_of, build):
    x, weight = te.placeholder((8, 14, 14)), te.placeholder((32, 8, 3, 3))
    c, a, b = (te.reduce_axis((0, extent)) for extent in (8, 3, 3))
    padded = te.compute(
        (8, 16, 16),
        lambda c, i, j: tirx.if_then_else(tirx.all(i >= 1, i < 15, j >= 1, j < 15), x[c, i - 1, j - 1], 0.0),
    )
    y = te.compute((32, 14, 14), lambda f, i, j: te.sum(padded[c, i + a, j + b] * weight[f, c, a, b], axis=[c, a, b]))
    space, inputs = space_of(tw.ops.from_te([x, weight, y])), (randn(8, 14, 14), randn(32, 8, 3, 3))
    assert isinstance(space.plans["direct"].steps[-1], Contraction)
    assert_close(build(space, space.analytic_best)(*inputs), F.conv2d(*inputs, padding=1), **CLOSE)


@T.prim_func(s_tir=True)
def plain_loops(c: T.Buffer((20, 30), "float32"), a: T.Buffer((20, 40), "float32"), b: T.Buffer((40, 30), "float32")):
    for i, j in T.grid(20, 30):
        c[i, j] = 1.5
        for k in range(40):
            c[i, j] = c[i, j] + a[i, k] * b[k, j]


def test_tir_with_plain_loops_and_tir_that_is_tiled_already(kernel_of):
    a, b = randn(20, 40), randn(40, 30)
    assert_close(kernel_of(tw.ops.from_tir(plain_loops))(a, b), a @ b + 1.5, **CLOSE)
    x = te.placeholder((64,))
    function = te.create_prim_func([x, te.compute((64,), lambda i: x[i] + 1, "y")])
    key, sch = tw.ops.from_tir(function).key, tvm.s_tir.Schedule(function)
    sch.split(sch.get_loops(sch.get_sblock("y"))[0], [None, 7])
    assert tw.ops.from_tir(sch.mod).key == key


@T.prim_func(s_tir=True)
def scan(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in range(8):
        y[i] = x[i]
    for i in range(8):
        y[i] = y[i] + y[T.max(i - 1, 0)]


@T.prim_func(s_tir=True)
def scatter(places: T.Buffer((8,), "int32"), y: T.Buffer((8,), "float32")):
    for i in range(8):
        y[places[i]] = 1.0


@T.prim_func(s_tir=True)
def running_sum(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32"), total: T.Buffer((1,), "float32")):
    total[0] = 0.0
    for i in range(8):
        total[0] = total[0] + x[i]
        y[i] = total[0]


@T.prim_func(s_tir=True)
def masked(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in range(8):
        with T.sblock("y"):
            vi = T.axis.spatial(8, i)
            T.where(i < 7)
            y[vi] = x[vi]


def test_integers_shift_and_wrap_as_in_tvm(kernel_of):
    x = te.placeholder((40,), "int32")
    y = te.compute((40,), lambda i: (x[i] >> 31) + (x[i] >> i % 8 * 4 & 15) + (i * 1103515245 + 12345) % 1000)
    given, i = torch.randint(-(2**31), 2**31, (40,), dtype=torch.int32), torch.arange(40, dtype=torch.int32)
    expected = (given >> 31) + (given >> i % 8 * 4 & 15) + (i * 1103515245 + 12345) % 1000
    assert torch.equal(kernel_of(tw.ops.from_te([x, y]))(given), expected)


def test_what_cannot_be_scheduled_is_refused_with_the_reason():
    x, n = te.placeholder((8,), name="x"), te.var("n")
    free = te.placeholder((n,))
    for make, message in (
        (lambda: tw.ops.from_tir(scan), "a scan cannot be scheduled"),
        (lambda: tw.ops.from_tir(running_sum), "a scan cannot be scheduled"),
        (lambda: tw.ops.from_tir(masked), "has a `where`"),
        (lambda: tw.ops.from_tir(scatter), "scatters cannot be scheduled"),
        (lambda: tw.ops.from_te([x, te.compute((8,), lambda i: x[i + 1])]), "reads outside x"),
        (lambda: tw.ops.from_te([x, te.compute((8,), lambda i: te.atan(x[i]))]), "atan is not supported"),
        (lambda: tw.ops.from_te([free, te.compute((n,), lambda i: free[i])]), "give the sizes to tune n at"),
        (lambda: tw.ops.from_te([x]), "needs an output"),
        (lambda: tw.ops.from_tir("main"), "expected a TIR PrimFunc"),
    ):
        with pytest.raises(tw.InputError, match=message):
            make()


def test_a_users_own_knobs_and_schedule(db):
    x = te.placeholder((64, 96))
    y = te.compute((64, 96), lambda i, j: x[i, j] * 2, "y")

    def schedule(sch, lanes, order):
        assert lanes != 3, "three is no vector"
        i, j = sch.get_loops(sch.get_sblock("y"))
        sch.vectorize(sch.split(j, [None, lanes])[1])
        if order == "parallel":
            sch.parallel(i)

    op = tw.ops.from_te([x, y], knobs={"lanes": [8, 3], "order": ["parallel", "serial"]}, schedule=schedule)
    trials = [r for r in tw.tune(op, db, trials=4, threads=2, progress=False).records if r.stage == "trial"]
    assert sorted((r.knobs["lanes"], r.status) for r in trials) == [(3, "build_error")] * 2 + [(8, "ok")] * 2
    assert all("three is no vector" in r.log for r in trials if r.status != "ok")
    kernel, memory = tw.load(op, db), randn(64 * 96 + 1)
    for given in (memory[:-1].view(64, 96), memory[1:].view(64, 96)) * 2:
        assert torch.equal(kernel(given), given * 2)
