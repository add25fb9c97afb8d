"""What tests/released/data was written from. The data is frozen, so a case may be added but never changed."""

import hashlib
import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tilewright.migrations.layouts import stored_layouts
from tilewright.ops import registry
from tilewright.ops.packing.constants import pack
from tilewright.ops.sparse import reader
from tilewright.ops.weights.bits import pack_bits
from tilewright.search_space.operators.sparse import SparseOperator
from tilewright.search_space.weight_formats import CODE_TYPES


def counts(*shape, below, salt=0):
    """Scattered integers that depend on no library's generator."""
    places = torch.arange(math.prod(shape)) + 7919 * (salt + 1)
    return (places * places % 1000003 * 48271 % 2147483647 % below).view(shape)


def numbers(*shape, salt=0, dtype=torch.float32):
    """From -1 to 1, and exact in every float dtype."""
    return ((counts(*shape, below=129, salt=salt) - 64) / 64).to(dtype)


def sparse(*shape, salt=0):
    return (numbers(*shape, salt=salt) * (counts(*shape, below=4, salt=salt + 50) == 0)).to_sparse_csr()


def quantized(form, n, k):
    tensors = {}
    for name, (shape, dtype) in form.tensors(n, k).items():
        if name == "codes":
            valid = torch.tensor([code for code, level in enumerate(form.codes.levels) if not math.isnan(level)])
            tensors[name] = pack_bits(valid[counts(n, k, below=len(valid))].to(torch.uint8), form.codes.bits)
        elif name == "order":
            tensors[name] = counts(k, below=1000).argsort(stable=True).int()
        else:
            values = counts(*shape, below=2**form.codes.bits, salt=len(name))
            tensors[name] = (values if dtype == "uint8" else (values % 16 + 1) / 128).to(getattr(torch, dtype))
    return tw.QuantizedWeight(form, (n, k), **tensors)


def operators():
    """By name: an operator, its inputs, and what computes its result in torch."""
    from tvm import te

    ops, a, b = tw.ops, sparse(40, 48), sparse(40, 48, salt=1)
    x, w, bias, other = numbers(7, 48), numbers(40, 48, salt=1), numbers(40, salt=2), numbers(7, 40, salt=3)
    low = quantized(tw.WeightFormat("uint4", 32), 40, 48)
    steps = (counts(7, 48, below=255) - 127.0).index_fill(1, torch.tensor([0, 32]), 127)  # exact in int8
    image, filters = numbers(2, 8, 9, 9), numbers(12, 8, 3, 3, salt=1)
    heads = [numbers(1, 2, 9, 16, salt=salt) for salt in range(3)]
    source = te.placeholder((7, 48), name="x")
    k = te.reduce_axis((0, 48), "k")
    squares = te.compute((7,), lambda i: te.sum(source[i, k] * source[i, k], axis=k), "squares")
    doubled = te.compute((7, 48), lambda i, j: source[i, j] * 2, "doubled")

    def schedule(sch, lanes):
        sch.vectorize(sch.split(sch.get_loops(sch.get_sblock("doubled"))[1], [None, lanes])[1])

    def traced(function, *inputs, **options):
        return ops.from_function(function, inputs, **options), inputs, function

    return {
        "linear": (
            ops.linear(tw.Dynamic(1, 16), 40, 48, bias=True, epilogue="gelu+residual"),
            (x, w, bias, other),
            lambda x, w, bias, other: F.gelu(F.linear(x, w, bias)) + other,
        ),
        "half": (
            ops.linear(7, 40, 48, dtype="bfloat16", alpha=0.5, weight_layout="kn", transpose_output=True),
            (x.bfloat16(), w.T.bfloat16()),
            lambda x, w: (x @ w).T / 2,
        ),
        "quantized": (
            ops.quantized_linear(7, 40, 48, low.format, bias=True),
            (x, low, bias),
            lambda x, w, bias: F.linear(x, w.dequantize(), bias),
        ),
        "quantized activations": (
            ops.quantized_linear(tw.Dynamic(8), 40, 48, low.format, activations="int8"),
            (steps, low),
            lambda x, w: F.linear(x, w.dequantize()),
        ),
        "batch_matmul": (
            ops.batch_matmul(2, 9, 9, 16, transpose_b=True),
            (heads[0][0], heads[1][0]),
            lambda a, b: a @ b.mT,
        ),
        "conv2d": (
            ops.conv2d(2, 8, 9, 9, 12, 3, stride=2, padding=1, epilogue="relu"),
            (image, filters),
            lambda x, w: F.conv2d(x, w, stride=2, padding=1).relu(),
        ),
        "attention": (
            ops.attention(1, 2, 9, 9, 16, causal=True),
            heads,
            lambda *heads: F.scaled_dot_product_attention(*heads, is_causal=True),
        ),
        "norm": traced(lambda x, w: F.layer_norm(x, (48,), w), x, w[0], dynamic={0: {0: tw.Dynamic(8)}}),
        "group norm": traced(lambda x: F.group_norm(x, 2), image),
        "statistics": traced(lambda x: x.var(1) + x.std(1) + (x.abs() + 1).log2().logsumexp(1), x),
        "product": traced(lambda x, w: (x @ w.T).softmax(1), x, w, constants=[1]),
        "te": (ops.from_te([source, squares]), (x,), lambda x: (x * x).sum(1)),
        "scheduled": (
            ops.from_te([source, doubled], knobs={"lanes": [4, 8]}, schedule=schedule),
            (x,),
            lambda x: x * 2,
        ),
        "spmm": (ops.spmm(a, 7), (a, x.T), lambda a, x: a @ x),
        "pruned": (
            ops.spmm(a, 7, side="right", transpose=True, bias=True),
            (a, x, bias),
            lambda a, x, bias: x @ a.T + bias,
        ),
        "spmv": (ops.spmv(a), (a, x[0]), lambda a, x: a @ x),
        "sddmm": (ops.sddmm(a, 7), (a, other.T, x), lambda s, a, b: s * (a @ b)),
        "spgemm": (ops.spgemm(a, sparse(48, 20)), (a, sparse(48, 20)), lambda a, b: a @ b),
        "sparse_add": (ops.sparse_add(a, b), (a, b), lambda a, b: a + b),
        "sparse_add dense": (ops.sparse_add(a, w[0]), (a, w[0]), lambda a, b: a + b),
        "sparse_multiply": (ops.sparse_multiply(a, w), (a, w), lambda a, b: a * b),
        "sparse_sum": (ops.sparse_sum(a, 1), (a,), lambda a: a.sum(1)),
    }


class Model(nn.Module):
    """A convolution and a transformer block, with each kind of layer and several fused groups."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
        self.norm, self.last = nn.LayerNorm(32), nn.RMSNorm(32, 1e-6)
        self.q, self.k, self.v, self.out, self.gate, self.up = (nn.Linear(32, 32) for _ in range(6))
        with torch.no_grad():
            for salt, parameter in enumerate(self.parameters()):
                parameter.copy_(numbers(*parameter.shape, salt=salt) / 4)
        self.eval()

    def forward(self, image):
        x = self.stem(image).flatten(2).mT
        normed = self.norm(x)
        q, k, v = (layer(normed).unflatten(2, (2, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = self.last(x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return (F.silu(self.gate(x)) * self.up(x)).mean(1).log_softmax(1)


IMAGE = numbers(2, 3, 8, 8)
TOKENS = counts(2, 6, below=64)


def layouts(cases):
    """By name: an operator and its constants, and the layouts for which no space need be asked."""
    panels = [{"lanes": lanes, "vectors": vectors} for lanes in (4, 8, 16) for vectors in (1, 2, 3, 4)]
    for dtype, n in itertools.product(("float32", "float16", "bfloat16"), (65, 91)):
        listed = [{**each, "pairs": pairs} for each in panels for pairs in range(1 + (dtype == "bfloat16"))]
        listed += [{"along_k": 1, "pitch": 40}, {"along_k": 0, "pitch": 96}]
        weight = numbers(n, 37, dtype=getattr(torch, dtype))
        yield f"{dtype} {n}", tw.ops.linear(8, n, 37, dtype=dtype), {"weight": weight}, listed
    forms = [tw.WeightFormat(dtype, 32) for dtype in CODE_TYPES]
    forms += [tw.WeightFormat("uint4", 20, zeros=zeros, scale_dtype="float16") for zeros in ("original", "rescale")]
    forms += [tw.WeightFormat("int8", scales=scales) for scales in ("channel", "tensor", "none")]
    forms += [tw.WeightFormat("uint3", 32, act_order=True)]
    for number, form in enumerate(forms):
        listed = [{"lanes": lanes, "vectors": 4, "run": run} for lanes in (4, 8, 16) for run in (1, 2, 4)]
        listed += [{"lanes": 16, "vectors": vectors, "run": 4} for vectors in (1, 2, 3)] + [{"code_tiles": 1}]
        op = tw.ops.quantized_linear(8, 91, 200, form)
        yield f"{form.dtype} {number}", op, {"weight": quantized(form, 91, 200)}, listed
    for name, (op, inputs, _) in cases.items():
        given = zip(op.inputs, inputs, strict=True)
        if packed := {spec.name: value for spec, value in given if spec.constant or reader.is_sparse(value)}:
            yield name, op, packed, []


def packed_digest(op, constants, data):
    layouts = stored_layouts(data, op)
    if isinstance(op, SparseOperator):
        matrices = [reader.read(value, "a") for value in constants.values() if reader.is_sparse(value)]
        tensors = registry.tensor_side(op).pack(op, *layouts.values(), *matrices).tensors
    else:
        tensors = pack(op, constants, layouts)
    parts = (bytes(tensor.contiguous().flatten().view(torch.uint8).numpy()) for tensor in tensors if tensor.numel())
    return hashlib.sha256(b"|".join(parts)).hexdigest()[:16]
