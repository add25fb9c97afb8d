"""Tilewright beside the real BitBLAS. Needs the `bitblas` extra, and no GPU."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.measure import bitblas
from tilewright.ops import registry
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload
from tilewright.search_space.weight_formats import CODE_TYPES, code_type_name

pytestmark = pytest.mark.skipif(not bitblas.installed(), reason="the bitblas extra is not installed")

M, N, K = 3, 32, 256
INTEGERS = ("uint4", "uint2", "uint1", "int4", "int2", "int8")
FLOATS = {"A_dtype": "float32", "out_dtype": "float32", "accum_dtype": "float32"}
SCALED = {**FLOATS, "with_scaling": True, "group_size": 64}
CONFIGS = [
    *({**FLOATS, "W_dtype": dtype} for dtype in (*INTEGERS, "nf4")),
    *({**SCALED, "W_dtype": dtype, "group_size": -1, "with_bias": True} for dtype in (*INTEGERS, "nf4")),
    *(
        {**SCALED, "W_dtype": dtype, "with_zeros": True, "zeros_mode": mode}
        for mode in ("original", "rescale", "quantized")
        for dtype in (INTEGERS[:-1] if mode == "quantized" else (*INTEGERS, "nf4"))
    ),
    *({"A_dtype": "int8", "out_dtype": "int32", "accum_dtype": "int32", "W_dtype": dtype} for dtype in INTEGERS),
    *({**SCALED, "A_dtype": "float16", "W_dtype": dtype} for dtype in ("uint4", "e4m3_float8")),
]


def case_of(config):
    rng, dtype = np.random.default_rng(0), config["A_dtype"]
    codes_type = CODE_TYPES[code_type_name(config["W_dtype"])]
    groups = max(K // config.get("group_size", K), 1)
    codes = rng.integers(2**codes_type.bits, size=(N, K))
    if codes_type.exponent_bits:  # it decodes zero and the subnormals wrongly
        codes = (codes & 0x87) | rng.integers(1, 15, size=(N, K)) << 3
    zeros = rng.uniform(0, 2**codes_type.bits, (N, groups))
    # Powers of two keep BitBLAS's float16 products exact.
    scales = 2.0 ** rng.integers(-6, -2, (N, groups)) if dtype == "float16" else rng.normal(size=(N, groups))
    return {
        "config": {"M": M, "N": N, "K": K, **config},
        "x": (rng.integers(-128, 128, (M, K)) if dtype == "int8" else rng.normal(size=(M, K))).astype(dtype),
        "codes": codes,
        "scales": scales.astype(dtype) if config.get("with_scaling") else None,
        "zeros": zeros.astype(dtype) if config.get("with_zeros") else None,
        "bias": rng.normal(size=N).astype(dtype) if config.get("with_bias") else None,
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory, private_cache):
    folder, cases = tmp_path_factory.mktemp("oracle"), [case_of(config) for config in CONFIGS]
    (folder / "cases").write_bytes(pickle.dumps(cases))
    command = [sys.executable, Path(__file__).with_name("oracle.py"), folder / "cases", folder / "results"]
    environment = {**os.environ, **bitblas.environment(), "HOME": str(folder)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return [case | result for case, result in zip(cases, pickle.loads((folder / "results").read_bytes()), strict=True)]


@pytest.mark.parametrize("number", range(len(CONFIGS)), ids=lambda i: "-".join(map(str, CONFIGS[i].values())))
def test_a_kernel_gives_what_bitblas_does(results, build, number):
    case = results[number]
    config, options = case["config"], {"dtype": case["config"]["W_dtype"], "zeros_mode": case["config"]["zeros_mode"]}
    options["propagate_b"] = False
    weight = tw.QuantizedWeight.from_bitblas(
        case["codes"], case["scales"], case["zeros"], fast_decoding=False, **options
    )
    space = registry.space_of(Workload(tw.ops.from_bitblas(config), M, detect(), 2))
    y = build(space, space.analytic_best)(case["x"], weight, case["bias"])
    assert y.dtype == case["y"].dtype
    np.testing.assert_allclose(y, case["y"], rtol=0, atol=2e-6 * np.abs(case["y"]).max() * (y.dtype == np.float32))

    for target, codes in case["interleaved"].items():
        if (weight.format.codes.bits, target) not in ((1, "float16"), (1, "int4"), (4, "int4")):
            again = tw.QuantizedWeight.from_bitblas(
                codes, case["scales"], case["zeros"], a_dtype=target, fast_decoding=True, **options
            )
            assert torch.equal(again.codes, weight.codes)
