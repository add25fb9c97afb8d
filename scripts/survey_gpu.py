"""Write a pack that samples the GPU's search spaces, for the GPU's prior. It needs no GPU.

    python scripts/survey_gpu.py PACK FIRST STOP    # random operators, by their numbers; 20 fit into a pack

Then `tilewright measure PACK` on the GPU, and `python scripts/measured.py PACK/tuning.db`.
No operator is a benchmark's.
"""

import argparse
import random
import tempfile
from pathlib import Path

import surveyed
import torch
from survey_spaces import promising
from surveyed import extent

from tilewright import Dynamic, WeightFormat
from tilewright.ops import batch_matmul, linear, quantized_linear
from tilewright.packs import writing
from tilewright.search.options import Options
from tilewright.search.session import TuningTask

RANKED, SAMPLED = 14, 16


def product(rng, most_flops, rows):
    """Draw the extents m, n and k of a product of limited size, with m among `rows`."""
    while True:
        m, (n, k) = rng.choice(rows), (extent(rng, 512, 12_000, rng.choice([8, 128, 256, 1024])) for _ in range(2))
        if 2 * m * n * k < most_flops and 2e6 < n * k < 5e7 and m * n < 6e6:
            return m, n, k


def dense(rng):
    rows = [extent(rng, 1, 48), extent(rng, 48, 256, 8), extent(rng, 256, 6000, 8), extent(rng, 512, 4096, 256)]
    dtype = rng.choice(["float16", "float16", "bfloat16", "bfloat16", "float32"])
    m, n, k = product(rng, 2e10 if dtype == "float32" else 8e10, rows)
    epilogue_options = {"bias": rng.random() < 0.5, "epilogue": rng.choice([None, None, "gelu", "residual"])}
    return linear(Dynamic(m) if rng.random() < 0.2 else m, n, k, dtype=dtype, **epilogue_options)


def batched(rng):
    dtype, extents = rng.choice(["float16", "bfloat16", "int8"]), [extent(rng, 64, 1000, 16) for _ in range(3)]
    transposes = {"transpose_a": dtype != "int8" and rng.random() < 0.3, "transpose_b": rng.random() < 0.6}
    return batch_matmul(extent(rng, 2, 12), *extents, dtype=dtype, **transposes)


def low_bit(rng, rows):
    m, n, k = product(rng, 2e10, rows)
    codes = rng.choice(["uint4"] * 4 + ["int4", "int8", "uint8", "uint3", "uint2", "nf4", "fp8_e4m3"])
    weight = WeightFormat(codes, rng.choice([32, 64, 128, 128, None]), scale_dtype="float16")
    rounded = {"activations": "int8"} if "int" in codes and rng.random() < 0.25 else {}
    return quantized_linear(m, n, k, weight, dtype=rng.choice(["float16", "float16", "bfloat16"]), **rounded)


def decoding(rng):
    return low_bit(rng, [1, 1, extent(rng, 2, 32)])


def prefill(rng):
    return low_bit(rng, [extent(rng, 32, 1500)])


def function(rng):
    return surveyed.function(rng, (300_000, 6_000_000), rng.choice([torch.float16, torch.bfloat16, torch.float32]))


def drawn(number):
    """Return the random operator with this number. The kinds of operator take turns."""
    kinds = [dense, decoding, function, dense, prefill, function, decoding, dense, batched, function]
    torch.manual_seed(number)
    return kinds[number % len(kinds)](random.Random(number))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pack", type=Path)
    parser.add_argument("numbers", nargs=2, type=int)
    arguments = parser.parse_args()
    options = Options(None, None, None, 0, "normal", "auto", None, False, target="cuda:sm_90")
    with tempfile.TemporaryDirectory() as empty, writing.pack_builder(Path(empty, "none.db"), options) as builder:
        for op in map(drawn, range(*arguments.numbers)):
            task = TuningTask(op, op.sizes[-1], None, "auto")
            builder.add(task, RANKED + SAMPLED, lambda space: promising(space, SAMPLED, random.Random(0)))
        builder.write(arguments.pack)


if __name__ == "__main__":
    main()
