"""Users' products are matched by their structure, and take the path of the built-in ones."""

import dataclasses
import random
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tvm import te

import tilewright as tw
from tilewright.measure.check import check
from tilewright.ops import registry
from tilewright.search_space.contraction import Contraction, Decoded
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload

PRODUCTS = runpy.run_path(Path(__file__).parents[2] / "scripts" / "products.py")
CASES = PRODUCTS["cases"](product=(21, 70, 192), batch=(3, 19, 40, 24), image=(16, 9, 40))


def last_contraction(space):
    steps = space.algorithms["direct"]
    return [step for step in steps if isinstance(getattr(step, "contraction", None), Contraction)][-1]


def assert_correct(kernel):
    constants, cases = registry.tensor_side(kernel.op).cases(kernel.op.sizes[-1], torch.Generator().manual_seed(1))
    check(kernel.bind(**constants), cases, getattr(torch, kernel.op.output.dtype))


@pytest.mark.parametrize("name", CASES)
def test_a_users_product_gets_the_space_and_the_result_of_the_built_in_one(space_of, kernel_of, name):
    torch.manual_seed(0)
    pair = CASES[name]()
    own, built_in = (last_contraction(space_of(op)) for op in (pair.written, pair.built_in))
    assert (type(own), own.m, own.n, own.k, own.batch) == (
        type(built_in),
        built_in.m,
        built_in.n,
        built_in.k,
        built_in.batch,
    )
    assert own.knobs()[1].choices({}) == built_in.knobs()[1].choices({})
    assert type(own.contraction.source) is type(built_in.contraction.source)
    actual = PRODUCTS["bound"](kernel_of(pair.written), pair.inputs)()
    expected = PRODUCTS["bound"](kernel_of(pair.built_in), pair.built_in_inputs)()
    scale = {torch.int32: 0, torch.float32: 1e-5, torch.bfloat16: 1e-2}[expected.dtype] * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=scale)


@pytest.mark.parametrize("seed", range(24))
def test_random_candidates_of_users_products_pass_their_check(build, seed):
    rng = random.Random(seed)
    sizes = {
        "product": (rng.randint(1, 70), rng.randint(2, 130), 64 * rng.randint(1, 9)),
        "batch": [rng.randint(2, most) for most in (4, 50, 70, 200)],
        "image": [rng.randint(2, most) for most in (40, 12, 70)],
    }
    op = rng.choice(list(PRODUCTS["cases"](**sizes).values()))().written
    hardware = dataclasses.replace(detect(), l1=4 << 10, l2=32 << 10)
    space = registry.space_of(Workload(op, op.sizes[0], hardware, rng.choice([1, 3])))
    assert_correct(build(space, space.sample(rng)))


def product_in_te(**options):
    a, b, k = te.placeholder((6, 40), name="a"), te.placeholder((40, 24), name="b"), te.reduce_axis((0, 40), "k")
    return tw.ops.from_te([a, b, te.compute((6, 24), lambda i, j: te.sum(a[i, k] * b[k, j], k))], **options)


def test_a_constant_is_bound_by_its_place_or_by_either_name(kernel_of):
    kernel, a, b = kernel_of(product_in_te(constants=[1])), torch.randn(6, 40), torch.randn(40, 24)
    for result in (kernel.bind(b)(a), kernel.bind(b=b)(a=a), kernel.bind(x1=b)(x0=a), kernel(a, b=b)):
        torch.testing.assert_close(result, a @ b)
    with pytest.raises(tw.Error, match="expected"):
        kernel.bind(b=b, x1=b)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"constants": [2]}, "among the 2 inputs"),
        ({"constants": 1}, "must list places"),
        ({"constants": ["b"]}, "must list places"),
        ({"constants": [1], "schedule": lambda sch: None}, "takes no constants"),
    ],
)
def test_bad_constants_name_the_cause(options, cause):
    with pytest.raises(tw.Error, match=cause):
        product_in_te(**options)


def test_a_weight_that_is_not_affine_in_its_codes_is_packed_as_numbers(space_of, kernel_of):
    def function(x, codes):
        return F.linear(x, (codes & 15).float().sqrt())

    inputs = torch.randn(5, 64), torch.randint(256, (32, 64), dtype=torch.uint8)
    op = tw.ops.from_function(function, inputs, constants=[1])
    source = last_contraction(space_of(op)).contraction.source
    assert source and not isinstance(source, Decoded)
    torch.testing.assert_close(kernel_of(op)(*inputs), function(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activations", ["float32", "int8"])
def test_a_low_bit_layer_with_few_columns_is_sliced_along_k(build, activations):
    op = tw.ops.quantized_linear(2, 20, 16500, "uint4", group_size=64, activations=activations, bias=True)
    space = registry.space_of(Workload(op, 2, detect(), 4))
    knobs = space.nearest({"threads": 4, "slices": 4})
    assert knobs["slices"] > 1
    assert_correct(build(space, knobs))


@pytest.mark.parametrize("constants", [[1, 2], []])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_bytes_with_a_zero_point_are_multiplied_exactly(space_of, kernel_of, dtype, constants):
    def function(x, weight, zeros):
        return x.int() @ (weight.int() - zeros.int()).T

    x, weight, zeros = (torch.randint(256, shape, dtype=torch.uint8) for shape in ((9, 131), (37, 131), (37, 1)))
    op = tw.ops.from_function(function, inputs := (x.view(dtype), weight, zeros), constants=constants)
    assert last_contraction(space_of(op))
    assert torch.equal(kernel_of(op)(*inputs), function(*inputs))


def test_a_scale_that_varies_within_some_groups_is_not_taken_for_a_groups(kernel_of):
    def function(x, weight, first, others):
        return F.linear(
            x, (weight.float().view(33, 3, 32) * torch.cat([first.expand(33, 1, 32), others], 1)).flatten(1)
        )

    inputs = torch.randn(7, 96), torch.randint(-9, 9, (33, 96)).char(), torch.randn(33, 1, 1), torch.randn(33, 2, 32)
    kernel = kernel_of(tw.ops.from_function(function, inputs, constants=[1, 2, 3]))
    torch.testing.assert_close(kernel(*inputs), function(*inputs), atol=1e-3, rtol=1e-4)


def test_a_schedule_of_ones_own_keeps_the_rounding_that_it_wrote(db):
    a, b, k = te.placeholder((32, 64), "float16"), te.placeholder((32, 64), "float16"), te.reduce_axis((0, 64))
    sums = te.compute((32, 32), lambda i, j: te.sum((a[i, k] * b[j, k]).astype("float32"), k))
    op = tw.ops.from_te(
        [a, b, te.compute((32, 32), lambda i, j: sums[i, j].astype("float16"))], schedule=lambda _: None
    )
    tw.tune(op, db, trials=1, progress=False)
    assert tw.load(op, db)(*torch.ones(2, 32, 64).half()).eq(64).all()
