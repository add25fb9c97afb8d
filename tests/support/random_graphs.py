"""Random graphs of the registry's operators, with random knobs, against eager."""

import math
import random

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.measure.check import check
from tilewright.ops import registry
from tilewright.ops.reference.error_bounds import gap
from tilewright.ops.reference.interpreter import interpret
from tilewright.ops.tensors.programs import sizes_of

DTYPES = [torch.float32] * 6 + [torch.float16, torch.bfloat16, torch.float64, torch.complex64]
DTYPES += [torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool]
UNARY = [torch.neg, torch.abs, torch.relu, torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.erf, torch.floor]
UNARY += [torch.round, torch.sign, torch.isfinite, torch.logical_not, F.gelu, F.silu, torch.square, torch.tril]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.lt, torch.eq, torch.logical_or]
REDUCTIONS = [torch.sum, torch.mean, torch.amax, torch.amin, torch.any, torch.var]


def random_step(rng, x):
    """A function of two tensors, which may not suit them."""
    axis, other_axis = (rng.randrange(max(x.ndim, 1)) for _ in range(2))
    unary, binary, reduction = rng.choice(UNARY), rng.choice(BINARY), rng.choice(REDUCTIONS)
    keep, dtype, small = rng.random() < 0.6, rng.choice(DTYPES[:-6] + DTYPES[-5:]), rng.randint(1, 3)
    divisor = rng.choice([d for d in range(1, 13) if x.ndim == 0 or x.shape[-1] % d == 0])
    return rng.choice(
        [
            *[lambda a, b: unary(a)] * 3,
            *[lambda a, b: binary(a, b)] * 5,
            *[lambda a, b: reduction(a, axis, keepdim=keep)] * 3,
            lambda a, b: binary(a, reduction(a, axis, keepdim=True)),
            lambda a, b: reduction(a, tuple({axis, other_axis}), keepdim=keep),
            lambda a, b: a * 0.5 + small,
            lambda a, b: a / (b.abs() + 1),
            lambda a, b: (a.abs() + 1).log() + a.abs().sqrt() + (-a.abs()).exp(),
            lambda a, b: torch.where(a > b, a, b * 2).clamp(-2, 5),
            lambda a, b: (a.clamp(0, 100) if a.is_floating_point() else a).to(dtype),
            lambda a, b: a.softmax(axis),
            lambda a, b: F.layer_norm(a, a.shape[-1:]),
            lambda a, b: a.transpose(axis, other_axis),
            lambda a, b: a.transpose(axis, other_axis).contiguous() + 1,
            lambda a, b: a.unflatten(-1, (divisor, -1)),
            lambda a, b: a.flatten(max(axis - 1, 0), axis),
            lambda a, b: a.movedim(axis, 0)[small - 1 :: small].movedim(0, axis),
            lambda a, b: a.select(axis, -1),
            lambda a, b: a.flip(axis),
            lambda a, b: a.unsqueeze(axis).expand(*a.shape[:axis], small, *a.shape[axis:]),
            lambda a, b: torch.cat([a, unary(a), b], axis),
            lambda a, b: torch.stack([a, b], -1),
            lambda a, b: F.pad(a, (small, 1, 0, small), value=1),
            lambda a, b: a @ b.mT,
            lambda a, b: a.mT @ b,
            lambda a, b: F.max_pool2d(a, 3, small, 1),
            lambda a, b: a.index_select(axis, torch.arange(5) * 3 % a.shape[axis]),
        ]
    )


def random_input(rng, shape):
    dtype = rng.choice(DTYPES)
    shape = [1 if rng.random() < 0.1 else extent for extent in shape][rng.choice([0, 0, 0, 1]) :]
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    step = rng.choice([1] * 6 + [2])
    stored = [shape[axis] * step for axis in order]
    values = (
        torch.randn(stored, dtype=dtype)
        if dtype.is_floating_point or dtype.is_complex
        else torch.randint(-5, 9, stored).to(dtype)
    )
    return values[(slice(None, None, step),) * len(shape)].permute(
        [list(order).index(axis) for axis in range(len(shape))]
    )


def random_function(rng):
    shape = [rng.choice([1, 2, 3, 6, 17, 32, 48, 70]) for _ in range(rng.randint(1, 3))]
    inputs = [random_input(rng, shape) for _ in range(rng.randint(1, 3))]
    values, steps, length = list(inputs), [], rng.randint(1, 7)
    while len(steps) < length:
        a, b = rng.choice([-1, -1, rng.randrange(len(values))]), rng.randrange(len(values))
        step = random_step(rng, values[a])
        try:
            value = step(values[a], values[b])
        except (IndexError, NotImplementedError, RuntimeError, TypeError, ValueError):
            continue
        if value.numel() < 400_000:
            values.append(value)
            steps.append((step, a, b))
    kept = rng.sample(range(len(inputs), len(values) - 1), min(rng.choice([0, 0, 1, 2]), length - 1))

    def function(*tensors):
        tensors = list(tensors)
        for step, a, b in steps:
            tensors.append(step(tensors[a], tensors[b]))
        return [tensors[place] for place in (-1, *kept)]

    return function, inputs, shape, any(value.is_complex() for value in values)


def compare(seed, kernel_of):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    function, inputs, shape, has_complex = random_function(rng)
    extent, dynamic = rng.choice(shape), None
    if extent > 3 and rng.random() < 0.3:
        size = tw.Dynamic(extent)
        dynamic = {i: {axis: size for axis, n in enumerate(x.shape) if n == extent} for i, x in enumerate(inputs)}
    try:
        op = tw.ops.from_function(function, inputs, dynamic=dynamic)
    except tw.InputError as error:
        # Complex numbers have arithmetic, sums and products alone, and a view may fix a run-time size.
        assert (has_complex and "complex" in str(error)) or (dynamic and "fixes the run-time size" in str(error))
        return
    kernel, program = kernel_of(op, rng), op.program
    named = {operand.name: x for operand, x in zip(program.inputs, inputs, strict=True)}
    bounds = interpret(program, named, sizes_of(program, named), bounded=True)
    halves = any(node.dtype in ("float16", "bfloat16") for node in program.nodes)
    for ours, eager, bound in zip(kernel(*inputs), function(*inputs), bounds, strict=True):
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        ours, eager = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (ours, eager))
        sizes = eager.double().abs().nan_to_num(0, 0)
        # Eager rounds halves within its composite operators too, and a later step may jump on that.
        wrong = (
            gap(ours, eager)
            > 8 * bound.slack + (2**-5 if halves else 1e-5) * (sizes + sizes.mean()) * eager.is_floating_point()
        )
        assert wrong.sum() <= math.floor(0.02 * halves * wrong.numel())
    check(kernel, registry.tensor_side(op).cases(op.sizes[-1], torch.Generator().manual_seed(0))[1], None)
