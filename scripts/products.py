"""This module writes products as users would, in TE and in torch, and pairs each with the equal built-in operator."""

import dataclasses
import itertools

import torch
import torch.nn.functional as F
from tvm import te, tirx

import tilewright as tw

DTYPES = ("float32", "bfloat16", "int8")
GROUP = 64


@dataclasses.dataclass
class Pair:
    """A pair holds a product that a user wrote and the built-in operator, each with inputs on which they agree."""

    written: object
    inputs: list
    built_in: object
    built_in_inputs: list


def bound(kernel, inputs):
    """Pack the kernel's constant inputs, and return a function that calls it on the other inputs."""
    operands = list(zip(kernel.op.inputs, inputs, strict=True))
    layer = kernel.bind(*(x for spec, x in operands if spec.constant))
    variables = [x for spec, x in operands if not spec.constant]
    return lambda: layer(*variables)


def random(dtype, *shape):
    if dtype == "int8":
        return torch.randint(-128, 128, shape, dtype=torch.int8)
    return torch.randn(shape).to(getattr(torch, dtype))


def widened(x):
    """Convert a tensor or a TE element to the dtype that its products are summed in."""
    if isinstance(x, torch.Tensor):
        return x.int() if x.dtype == torch.int8 else x
    return x.astype("int32" if "int" in str(x.dtype if isinstance(x, te.TensorSlice) else x.ty.dtype) else "float32")


def from_te(inputs, shape, extents, term, constants=()):
    """Return the operator that sums `term(*placeholders, *indices, *axes)` over axes of these extents."""
    placeholders = [te.placeholder(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in inputs]
    axes = [te.reduce_axis((0, extent), f"r{number}") for number, extent in enumerate(extents)]
    sums = te.compute(shape, lambda *i: te.sum(term(*placeholders, *i, *axes), axes), "sums")
    if inputs[0].dtype == torch.bfloat16:
        return tw.ops.from_te(
            [*placeholders, te.compute(shape, lambda *i: sums[i].astype("bfloat16"))], constants=constants
        )
    return tw.ops.from_te([*placeholders, sums], constants=constants)


def linear(language, dtype, m, n, k, transposed=False):
    """Return the pair for a linear layer. If `transposed`, the user's weight has the shape (k, n)."""
    x, weight = random(dtype, m, k), random(dtype, n, k)
    inputs = [x, weight.T.contiguous() if transposed else weight]

    def term(x, w, i, j, r):
        return widened(x[i, r]) * widened(w[r, j] if transposed else w[j, r])

    if language == "te":
        written = from_te(inputs, (m, n), [k], term, [1])
    else:
        written = tw.ops.from_function(
            lambda x, w: widened(x) @ widened(w if transposed else w.T), inputs, constants=[1]
        )
    if dtype != "int8":
        return Pair(written, inputs, tw.ops.linear(m, n, k, dtype=dtype), [x, weight])
    codes = tw.QuantizedWeight.from_float(weight.float(), "int8", scales="none")
    return Pair(written, inputs, tw.ops.quantized_linear(m, n, k, codes.format, dtype="int8"), [x, codes])


def batched(language, dtype, batch, m, n, k):
    inputs = [random(dtype, batch, m, k), random(dtype, batch, n, k)]
    if language == "te":
        written = from_te(
            inputs, (batch, m, n), [k], lambda a, b, h, i, j, r: widened(a[h, i, r]) * widened(b[h, j, r])
        )
    else:
        written = tw.ops.from_function(lambda a, b: torch.einsum("hik,hjk->hij", widened(a), widened(b)), inputs)
    return Pair(written, inputs, tw.ops.batch_matmul(batch, m, n, k, dtype=dtype, transpose_b=True), inputs)


def convolution(language, dtype, channels, side, filters):
    """Return the pair for a 3×3 convolution with a padding of 1."""
    inputs = [random(dtype, 1, channels, side, side), random(dtype, filters, channels, 3, 3)]

    def term(x, w, n, f, row, column, c, down, across):
        row, column = row + down - 1, column + across - 1
        inside = tirx.all(row >= 0, row < side, column >= 0, column < side)
        return widened(tirx.if_then_else(inside, x[n, c, row, column], tirx.const(0, dtype))) * widened(
            w[f, c, down, across]
        )

    if language == "te":
        written = from_te(inputs, (1, filters, side, side), [channels, 3, 3], term, [1])
    else:
        written = tw.ops.from_function(lambda x, w: F.conv2d(widened(x), widened(w), padding=1), inputs, constants=[1])
    return Pair(written, inputs, tw.ops.conv2d(1, channels, side, side, filters, 3, padding=1, dtype=dtype), inputs)


def four_bit(language, dtype, m, n, k):
    """Return the pair for a 4-bit layer.

    Its weight has two codes to a byte, the low one first, and a scale and a zero for each group.
    """
    weight, x = tw.QuantizedWeight.from_float(torch.randn(n, k), "uint4", GROUP), random(dtype, m, k)
    inputs = [x, *(weight.tensors[name] for name in ("codes", "scales", "zeros"))]

    def term(x, codes, scales, zeros, i, j, r):
        code = (codes[j, r // 2].astype("int32") >> (r % 2 * 4).astype("int32")) & 15
        level = code.astype("float32") - zeros[j, r // GROUP].astype("float32")
        return x[i, r].astype("float32") * (level * scales[j, r // GROUP].astype("float32"))

    def function(x, codes, scales, zeros):
        levels = torch.stack([codes & 15, codes >> 4], -1).view(n, -1, GROUP).float() - zeros[..., None]
        decoded, x = (levels * scales[..., None]).view(n, k), x if x.is_floating_point() else x.float()
        return F.linear(x, decoded.to(x.dtype))

    if language == "te":
        written = from_te(inputs, (m, n), [k], term, [1, 2, 3])
    else:
        written = tw.ops.from_function(function, inputs, constants=[1, 2, 3])
    return Pair(written, inputs, tw.ops.quantized_linear(m, n, k, weight.format, dtype=dtype), [x, weight])


def cases(product, batch, image):
    """Return a function that makes a `Pair` for each case, by the case's name.

    The arguments are shapes: (m, n, k), (batch, m, n, k), and (channels, side, filters).
    """
    kinds = {
        "plain": (linear, *product),
        "transposed": (linear, *product, True),
        "batched": (batched, *batch),
        "convolution": (convolution, *image),
        "4-bit": (four_bit, *product),
        "4-bit, one row": (four_bit, 1, *product[1:]),
    }
    return {
        f"{kind}, {language}, {dtype}": lambda make=make, arguments=(language, dtype, *shape): make(*arguments)
        for (kind, (make, *shape)), language, dtype in itertools.product(kinds.items(), ("te", "torch"), DTYPES)
    }
