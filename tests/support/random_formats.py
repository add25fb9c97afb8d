"""Random low-bit operators."""

import tilewright as tw
from tilewright.search_space.operators.quantized_linear import INPUT_DTYPES, OUTPUT_DTYPES
from tilewright.search_space.specs import FLOATS
from tilewright.search_space.weight_formats import CODE_TYPES


def random_operator(rng):
    while True:
        scales, m = rng.choice(["group"] * 4 + ["channel", "tensor", "none"]), rng.choice([1, 3, rng.randint(2, 70)])
        grouped = scales == "group" or (scales == "none" and rng.random() < 0.3)
        try:
            form = tw.WeightFormat(
                rng.choice(list(CODE_TYPES)),
                rng.choice([16, 20, 32, 32, 64, 128, 200, 256]) if grouped else None,
                scales=scales,
                zeros=rng.choice([None, None, "none", "quantized", "original", "rescale"]),
                scale_dtype=rng.choice(FLOATS),
                act_order=rng.random() < 0.15,
            )
            return tw.ops.quantized_linear(
                tw.Dynamic(m) if rng.random() < 0.15 else m,
                rng.choice([rng.randint(1, 20), rng.randint(21, 300)]),
                rng.choice([rng.randint(1, 70), rng.randint(71, 900), 128 * rng.randint(1, 6)]),
                form,
                activations=rng.choice(["int8", "int8", "float32"]),
                dtype=rng.choice(["float32"] * 3 + [*INPUT_DTYPES] + ["int8"] * 4 * (scales == "none")),
                out_dtype=rng.choice([None, None, None, *OUTPUT_DTYPES]),
                bias=rng.random() < 0.5,
                epilogue=rng.choice([None, None, "relu", "gelu", "residual+relu"]),
            )
        except tw.InputError:  # a combination that means nothing
            continue
