"""This module defines the operators that survey_spaces.py measures. None of them is in a benchmark's list."""

import math
import random

import torch
import torch.nn.functional as F
from matrices import power_law, pruned, stencil
from programs import interleaved_rotary, rms_norm, spelled_gelu
from torch import randn

from tilewright import Dynamic
from tilewright.ops import attention, batch_matmul, conv2d, from_function, linear, quantized_linear, sddmm, spmm, spmv
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear


def layer_norm(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b)


# These are measured in large samples, to be replayed.
LARGE = {
    "linear, medium": lambda: linear(96, 1280, 320),
    "linear, one row": lambda: linear(1, 2048, 640),
    "linear, few rows": lambda: linear(10, 2560, 1024),
    "linear, ragged": lambda: linear(300, 200, 1100, bias=True, epilogue="gelu"),
    "linear, bfloat16": lambda: linear(80, 1024, 896, dtype="bfloat16"),
    "4-bit, one row": lambda: quantized_linear(1, 3072, 2048, "uint4", group_size=128, activations="int8"),
    "4-bit, prefill": lambda: quantized_linear(48, 1024, 1536, "uint4", group_size=64, activations="int8"),
    "8-bit, few rows": lambda: quantized_linear(6, 2048, 1280, "int8", activations="int8"),
    "convolution, nhwc": lambda: conv2d(1, 96, 20, 20, 160, 3, padding=1, layout="nhwc"),
    "convolution, nchw": lambda: conv2d(1, 192, 30, 30, 320, 1),
    "batch_matmul": lambda: batch_matmul(6, 200, 160, 96, transpose_b=True),
    "attention": lambda: attention(1, 6, 320, 320, 48, causal=True),
    "softmax of columns": lambda: from_function(lambda x: x.softmax(0), [randn(300, 1400)]),
    "transposed product": lambda: from_function(lambda x, y: x * y.t(), [randn(700, 900), randn(900, 700)]),
    "spmm, pruned": lambda: spmm(pruned(1024, 896, 0.85), 96),
    "spmm, graph": lambda: spmm(power_law(12_000, 12), 48),
    "sddmm": lambda: sddmm(pruned(1280, 1280, 0.92), 64),
}


def extent(rng, low, high, multiple=1):
    """Draw an extent log-uniformly between the bounds, and round it to a multiple."""
    value = math.exp(rng.uniform(math.log(low), math.log(high)))
    return max(round(value / multiple), 1) * multiple


def product(rng, most_flops, multiple):
    """Draw the extents m, n and k of a product. Many have only one row or a few, as in decoding."""
    while True:
        m = rng.choice([1, extent(rng, 2, 32), *(extent(rng, 24, 3000) for _ in range(3))])
        n, k = (extent(rng, 64, 8000, rng.choice([multiple, 64, 128])) for _ in range(2))
        if most_flops / 40 < 2 * max(m, 24) * n * k < most_flops:
            return m, n, k


def dense(rng):
    m, n, k = product(rng, 1.6e9, 8)
    dtype = rng.choice(["float32"] * 6 + ["bfloat16", "float16"])
    return linear(m, n, k, dtype=dtype, bias=rng.random() < 0.5, epilogue=rng.choice([None, None, "gelu", "residual"]))


def skewed(rng):
    """Draw a layer that is tall, narrow or has a short reduction, so that its input or its output is the large part."""
    while True:
        m, n, k = extent(rng, 24, 12_000), extent(rng, 16, 6000), extent(rng, 24, 6000)
        if 2e7 < 2 * m * n * k < 1.5e9 and m * max(n, k) < 7e6 and max(m, n, k) > 20 * min(m, n, k):
            return linear(m, n, k)


def low_bit(rng):
    activations = rng.choice(["int8", "int8", "float32"])
    m, n, k = product(rng, 1.5e9 if activations == "int8" else 5e8, 64)
    weight = rng.choice(["uint4", "uint4", "int4", "int8", "uint2"])
    return quantized_linear(m, n, k, weight, group_size=rng.choice([32, 64, 128]), activations=activations)


def contraction(rng):
    """Draw a convolution or, less often, a batched product."""
    while True:
        side, size, stride = extent(rng, 7, 80), rng.choice([1, 3, 3]), rng.choice([1, 1, 2])
        channels, filters, layout = extent(rng, 32, 800, 16), extent(rng, 32, 800, 16), rng.choice(["nhwc", "nchw"])
        op = conv2d(1, channels, side, side, filters, size, stride=stride, padding=size // 2, layout=layout)
        if rng.random() < 0.25:
            extents = (extent(rng, 40, 500, 4) for _ in range(3))
            op = batch_matmul(extent(rng, 2, 24), *extents, transpose_b=rng.random() < 0.5)
        if 3e7 < op.flops(op.sizes[0]) < 6e8:
            return op


def heads(rng):
    """Draw an attention, for decoding or for a whole sequence."""
    keys, decoding = extent(rng, 64, 600), rng.random() < 0.3
    causal, depth = not decoding and rng.random() < 0.5, rng.choice([32, 64, 128])
    return attention(1, 8, 1 if decoding else keys, keys, depth, kv_heads=rng.choice([2, 8]), causal=causal)


def function(rng, elements=(30_000, 3_000_000), dtype=torch.float32):
    """Draw a fused function, such as a norm or a softmax, on a tensor whose size is within `elements`."""
    width = extent(rng, 128, 4000, 16)
    x = randn(extent(rng, *elements) // width, width).to(dtype)
    row, half = x[0], x[:, ::2].contiguous()
    choices = [
        (lambda x: x.softmax(-1), [x]),
        (lambda x: x.log_softmax(0), [x]),
        (layer_norm, [x, row, row]),
        (rms_norm, [x, row]),
        (spelled_gelu, [x]),
        (interleaved_rotary, [x, half, half]),
        (lambda x, y: x - y.t(), [x, x.t().contiguous()]),
        (lambda x: x.amax(0), [x]),
        (lambda x: x.mean(1), [x]),
    ]
    call, inputs = rng.choice(choices)
    return from_function(call, [tensor.clone() for tensor in inputs])


def sparse(rng):
    """Draw a sparse operator on a pruned weight, a graph or a stencil."""
    makers = [
        *[lambda: pruned(extent(rng, 400, 2000, 32), extent(rng, 400, 2000, 32), rng.uniform(0.7, 0.97))] * 2,
        lambda: pruned(extent(rng, 400, 2000, 32), extent(rng, 400, 2000, 32), 0.88, rng.choice([4, 16])),
        lambda: power_law(extent(rng, 4000, 40_000), 10),
        lambda: stencil(extent(rng, 80, 200), 2, corners=True),
    ]
    a, n = rng.choice(makers)(), extent(rng, 16, 160, 16)
    layer = {"side": "right", "transpose": True} if a.shape[0] < 4000 else {}
    makers = [lambda: spmm(a, n), lambda: spmm(a, n), lambda: spmm(a, n, **layer), lambda: sddmm(a, n), lambda: spmv(a)]
    return rng.choice(makers)()


def over_images(rng, channels, filters, side, size, stride, groups, dtypes):
    """Return a convolution as a model has it, with the batch and the image's size left to run time."""
    shape, dtype = (Dynamic(1), channels, Dynamic(side), Dynamic(side), filters, size), rng.choice(dtypes)
    options = {"stride": stride, "padding": size // 2, "groups": groups, "layout": "nhwc", "dtype": dtype}
    if dtype != "codes":
        return conv2d(*shape, bias=True, epilogue="relu", **options)
    residual = size == 1 and filters > channels and rng.random() < 0.5
    epilogue_options = {"epilogue": "residual+relu", "residual_dtype": dtype} if residual else {"epilogue": "relu"}
    return Int8Conv2d(*shape, **options, **epilogue_options, x_dtype="codes")


def narrow_filters(rng):
    """Draw a convolution in int8 or bfloat16."""
    while True:
        shape = extent(rng, 24, 900, 8), extent(rng, 24, 900, 8), extent(rng, 7, 100), rng.choice([1, 1, 3])
        op = over_images(rng, *shape, rng.choice([1, 1, 1, 2]), 1, ["codes", "codes", "bfloat16"])
        if 2e7 < op.flops(op.sizes[0]) < 3e8:
            return op


def narrow_layer(rng):
    """Draw a linear layer in int8."""
    m, n, k = extent(rng, 48, 600), extent(rng, 200, 2500, 64), extent(rng, 200, 2500, 64)
    result_options = rng.choice([("codes", "gelu"), ("float32", "residual", "float32"), ("bfloat16",)])
    return Int8Linear(Dynamic(m), n, k, *result_options, x_dtype="codes")


def depthwise(rng):
    side, size, stride = extent(rng, 10, 90), rng.choice([3, 3, 5, 7]), rng.choice([1, 1, 2])
    channels = extent(rng, 3000 / side, 12_000 / side, 16)
    return over_images(rng, channels, channels, side, size, stride, channels, ["codes", "bfloat16", "float32"])


def narrow_heads(rng):
    keys = Dynamic(extent(rng, 64, 400))
    return attention(1, 8, keys, keys, rng.choice([32, 64]), dtype=rng.choice(["bfloat16", "float32"]))


def drawn(number):
    """Return the random operator with this number, and its thread count.

    The families take turns. From number 180 the shapes are skewed, and from 220 they are the layers of models in int8
    and bfloat16.
    """
    kinds = [dense, low_bit, contraction, dense, function, sparse, dense, heads, low_bit, contraction, function, dense]
    rng = random.Random(number)
    torch.manual_seed(number)
    if number >= 220:
        kinds = [narrow_filters, depthwise, narrow_filters, narrow_layer, narrow_filters, depthwise, narrow_heads]
        return kinds[number % len(kinds)](rng), 2
    op = (kinds[number % len(kinds)] if number < 180 else skewed)(rng)
    small = op.flops(op.sizes[0]) < 2e8
    return op, 1 if small and rng.random() < 0.2 else 2
