"""This module lists the fused programs that the benchmarks time, each with its example inputs."""

import torch
import torch.nn.functional as F
from torch import randn


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * sin


def interleaved_rotary(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


def spelled_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def mean_pool(x, mask):
    return F.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1e-9))


LISTED = {
    "softmax": (lambda x: x.softmax(-1), [randn(12, 384, 384)]),
    "masked_softmax": (lambda x, mask: (x * 0.125 + mask).softmax(-1), [randn(12, 128, 128), randn(128)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (768,), w, b), [randn(512, 768), randn(768), randn(768)]),
    "add_layer_norm": (
        lambda x, y, w, b: F.layer_norm(x + y, (384,), w, b),
        [randn(128, 384), randn(128, 384), randn(384), randn(384)],
    ),
    "rms_norm": (rms_norm, [randn(256, 4096), randn(4096)]),
    "bias_gelu": (lambda x, b: F.gelu(x + b), [randn(384, 3072), randn(3072)]),
    "swiglu": (lambda gate, up: F.silu(gate) * up, [randn(256, 1536), randn(256, 1536)]),
    "rotary": (rotary, [randn(9, 512, 64), randn(512, 64), randn(512, 64)]),
    "transpose_add": (lambda x, y: x + y.t(), [randn(1024, 1024), randn(1024, 1024)]),
    "row_sum": (lambda x: x.sum(1), [randn(2048, 2048)]),
    "column_sum": (lambda x: x.sum(0), [randn(2048, 2048)]),
    "sum_of_squares": (lambda x: (x * x).sum(), [randn(1024, 1024)]),
}
MORE = {
    "log_softmax": (lambda x: x.log_softmax(-1), [randn(8, 50257)]),
    "softmax_of_columns": (lambda x: x.softmax(0), [randn(256, 1000)]),
    "spelled_gelu": (spelled_gelu, [randn(128, 3072)]),
    "interleaved_rotary": (interleaved_rotary, [randn(8, 256, 128), randn(256, 64), randn(256, 64)]),
    "group_norm_silu": (
        lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)),
        [randn(2, 128, 32, 32), randn(128), randn(128)],
    ),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), [randn(1, 64, 112, 112)]),
    "mean_pool": (mean_pool, [randn(16, 128, 384), torch.rand(16, 128).round()]),
    "embedding_norm": (
        lambda table, ids, positions: F.layer_norm(F.embedding(ids, table) + positions, (384,)),
        [randn(30522, 384), torch.randint(30522, (4, 128)), randn(128, 384)],
    ),
    "column_variance": (lambda x: x.var(0), [randn(4096, 256)]),
    "rms_norm_bfloat16": (
        lambda x, w: rms_norm(x.float(), 1).bfloat16() * w,
        [randn(512, 576).bfloat16(), randn(576).bfloat16()],
    ),
    "heads_first": (lambda x: x.view(384, 12, 64).transpose(0, 1).contiguous() * 0.125, [randn(384, 768)]),
    "scores": (lambda q, k: (q @ k.mT * 0.125).relu(), [randn(12, 128, 64), randn(12, 128, 64)]),
}
