"""The operators that the benchmarks time. Each case is a function that makes one.

This uses only what the manual shows and the reader of workload files, so that older releases can run it too.
"""

import dataclasses
import functools
import random
from pathlib import Path

import programs
import torch
from matrices import power_law, pruned, stencil

import tilewright as tw
from tilewright.workloads import files


def from_file(name):
    """Return the cases in one of the workload files beside this one."""
    return {case: lambda op=op: op for case, op in files.read(Path(__file__).with_name(name))}


def random_layers(seed=0, count=60):
    """Return layers from tall to wide. Each extent is log-uniform, and a call has 10 MFLOP to 10 GFLOP."""
    rng, shapes = random.Random(seed), []
    while len(shapes) < count:
        m, n, k = (round(2 ** rng.uniform(*powers)) for powers in ((0, 14), (4, 13), (5, 13)))
        if 1e7 <= 2 * m * n * k <= 1e10:
            shapes.append((m, n, k))
    shapes.sort(key=lambda shape: shape[1] / shape[0])
    return {"x".join(map(str, shape)): functools.partial(tw.ops.linear, *shape) for shape in shapes}


def in_format(op, dtype, activations="int8", grouped=True):
    """Return a low-bit layer of the same shape, with weights of another type."""
    weight_format = tw.WeightFormat(dtype, op.weight.group_size if grouped else None)
    return dataclasses.replace(op, weight=weight_format, activations=activations)


def low_bit_layers(dtype, grouped=True):
    shapes = from_file("lowbit.csv")
    return {name: lambda make=make: in_format(make(), dtype, grouped=grouped) for name, make in shapes.items()}


def fused_functions(first_list):
    functions = programs.LISTED if first_list else programs.MORE
    return {name: functools.partial(tw.ops.from_function, *case) for name, case in functions.items()}


def resnet50(layout):
    """Return ResNet-50's distinct convolutions, with each block's stride in its 3×3."""
    # Each shape is (channels, side, filters, kernel, stride).
    shapes, channels, side = [(3, 224, 64, 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        small = side // stride
        shapes += [
            (channels, side, width, 1, 1),
            (width, side, width, 3, stride),
            (channels, side, 4 * width, 1, stride),
        ]
        shapes += [(width, small, 4 * width, 1, 1), (4 * width, small, width, 1, 1), (width, small, width, 3, 1)]
        channels, side = 4 * width, small
    conv = functools.partial(tw.ops.conv2d, layout=layout, bias=True, epilogue="relu")
    return {
        f"{c}x{s}x{s}_{k}x{k}s{step}_{f}": functools.partial(conv, 1, c, s, s, f, k, stride=step, padding=k // 2)
        for c, s, f, k, step in shapes
    }


def windows():
    """Return depthwise, grouped and 1-D layers of well-known networks, for any batch and size, as in a model."""

    def conv(channels, image, filters, kernel, stride=1, groups=1, padding=None):
        one_axis = isinstance(image, int)
        sizes = (1, tw.Dynamic(image)) if one_axis else map(tw.Dynamic, image)
        padding = kernel // 2 if padding is None else padding
        kernel, stride, padding = ((1, kernel), (1, stride), (0, padding)) if one_axis else (kernel, stride, padding)
        options = {"stride": stride, "padding": padding, "groups": groups, "layout": "nhwc"}
        return functools.partial(tw.ops.conv2d, tw.Dynamic(1), channels, *sizes, filters, kernel, bias=True, **options)

    return {
        "mobilenet_3x3": conv(144, (56, 56), 144, 3, groups=144),
        "mobilenet_3x3_s2": conv(96, (112, 112), 96, 3, 2, groups=96),
        "mobilenet_3x3_late": conv(576, (14, 14), 576, 3, groups=576),
        "efficientnet_5x5": conv(240, (28, 28), 240, 5, groups=240),
        "convnext_7x7": conv(96, (56, 56), 96, 7, groups=96),
        "convnext_7x7_late": conv(384, (14, 14), 384, 7, groups=384),
        "resnext_groups_of_4": conv(128, (56, 56), 128, 3, groups=32),
        "resnext_groups_of_8": conv(256, (28, 28), 256, 3, groups=32),
        "resnext_groups_of_16": conv(512, (14, 14), 512, 3, groups=32),
        "whisper_first": conv(80, 3000, 384, 3),
        "whisper_second": conv(384, 3000, 384, 3, 2),
        "wav2vec2_first": conv(1, 16000, 512, 10, 5, padding=0),
        "wav2vec2_second": conv(512, 3199, 512, 3, 2, padding=0),
        "wav2vec2_positions": conv(768, 49, 768, 128, groups=16),
        "conformer_depthwise": conv(256, 500, 256, 31, groups=256),
    }


def attention():
    op = functools.partial(functools.partial, tw.ops.attention)
    return {
        "minilm": op(1, 12, 128, 128, 32),
        "minilm_padded_batch": op(8, 12, 64, 64, 32, mask="padding"),
        "gpt2_prefill": op(1, 12, 128, 128, 64, causal=True),
        "gpt2_long_prefill": op(1, 12, 1024, 1024, 64, causal=True),
        "gpt2_decode": op(1, 12, 1, 512, 64),
        "smollm2_prefill": op(1, 9, 512, 512, 64, kv_heads=3, causal=True),
        "smollm2_decode": op(1, 9, 1, 2048, 64, kv_heads=3),
    }


# Each matrix comes with the n of its SpMM, which is also the k of its SDDMM.
MATRICES = {
    "pruned 70%": (lambda: pruned(768, 768, 0.7), 128),
    "pruned 80%": (lambda: pruned(3072, 768, 0.8), 128),
    "pruned 90%": (lambda: pruned(768, 3072, 0.9), 128),
    "pruned 95%": (lambda: pruned(2048, 2048, 0.95), 32),
    "4×4 blocks, 80%": (lambda: pruned(1024, 1024, 0.8, 4), 64),
    "32×32 blocks, 90%": (lambda: pruned(3072, 768, 0.9, 32), 128),
    "power law, small": (lambda: power_law(20_000, 10), 64),
    "power law, large": (lambda: power_law(170_000, 14), 32),
    "5-point stencil": (lambda: stencil(400, 2, corners=False), 16),
    "27-point stencil": (lambda: stencil(40, 3, corners=True), 32),
}


def sparse_products(make_operator, only_weights=False):
    """Return a case for each matrix, or for each pruned weight. `make_operator` takes a matrix and its n."""

    def make(make_matrix, n):
        torch.manual_seed(0)
        return make_operator(make_matrix(), n)

    return {name: functools.partial(make, *case) for name, case in MATRICES.items() if "%" in name or not only_weights}


def spmv(matrix, _):
    return tw.ops.spmv(matrix)


def sparse_layer(matrix, n):
    return tw.ops.spmm(matrix, n, side="right", transpose=True, bias=True)
