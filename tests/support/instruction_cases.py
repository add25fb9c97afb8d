"""Products with ragged edges, for each instruction that multiplies narrow operands."""

import tilewright as tw
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear


def narrow_products(dtype):
    if dtype == "uint8":
        return [
            Int8Linear(51, 70, 333, "codes", "residual+relu", "codes", x_dtype="codes"),
            Int8Linear(40, 33, 64, "uint8", epilogue="gelu"),
            Int8Conv2d(1, 24, 7, 9, 37, 3, padding=1, dtype="codes", x_dtype="codes"),
            Int8Conv2d(1, 3, 19, 9, 37, 5, stride=2, x_dtype="codes"),
        ]
    shared = [
        tw.ops.batch_matmul(2, 35, 41, 150, dtype=dtype, transpose_b=True, epilogue="residual+relu"),
        tw.ops.conv2d(1, 24, 7, 9, 37, 3, padding=1, dtype=dtype, bias=True),
    ]
    if dtype == "bfloat16":
        layers = [
            tw.ops.linear(51, 70, 333, dtype=dtype, bias=True),
            tw.ops.linear(tw.Dynamic(40), 33, 64, dtype=dtype),
        ]
    else:
        layers = [
            tw.ops.quantized_linear(51, 70, 384, "uint4", group_size=128, activations="int8", bias=True),
            tw.ops.quantized_linear(tw.Dynamic(40), 33, 256, tw.WeightFormat("int8", scales="none"), dtype="int8"),
        ]
    return layers + shared


def with_instruction(space, name, rng):
    return next(knobs for knobs in (space.sample(rng) for _ in range(200)) if name in knobs.values())
