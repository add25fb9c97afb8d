"""Runs BitBLAS, which bundles a TVM of its own and so needs a process of its own: oracle.py CASES RESULTS.

Each case is packed by its packer and multiplied by its dequantising matmul, built for the CPU.
"""

import ast
import importlib
import inspect
import pickle
import re
import sys
from pathlib import Path

import numpy as np

from tilewright.measure.bitblas_process import import_without_a_gpu, stand_in


def nf4_table(bitblas):
    """It is made only on a GPU, so it is read from the constructor's source."""
    source = inspect.getsource(bitblas.Matmul)
    return np.array(ast.literal_eval(re.search(r"self\.lut = torch\.tensor\(\s*(\[.*?\])", source, re.DOTALL)[1]))


def run(bitblas, config, x, codes, scales, zeros, bias):
    tvm = bitblas.tvm
    compress = importlib.import_module("bitblas.quantization.utils").general_compress
    config = bitblas.MatmulConfig(**config)
    kind, bits = bitblas.Matmul.BITBLAS_TRICK_DTYPE_MAP[config.W_dtype]

    def call(module, *arrays):
        tensors = [tvm.nd.array(array) for array in arrays]
        (function,) = module.functions.values()
        tvm.build(function, target="llvm")(*tensors)
        return tensors[-1].numpy()

    def packed(values):
        return compress(values.astype(np.int8), bits, np.int8) if bits < 8 else values.astype(np.int8)

    codes = packed(codes)
    if zeros is not None and config.zeros_mode == "quantized":
        zeros = packed(zeros.T.copy())
    names = ("M", "N", "K", "out_dtype", "accum_dtype", "with_scaling", "with_zeros", "group_size", "with_bias")
    fields = {name: getattr(config, name) for name in (*names, "zeros_mode")}
    matmul = importlib.import_module("bitblas.ops.general_matmul.tirscript.matmul_dequantize_impl")
    module = matmul.select_implementation(**fields, in_dtype=config.A_dtype, bit=bits, source_format=kind)
    table = nf4_table(bitblas).astype(config.A_dtype) if kind == "nf" else None
    operands = [array for array in (x, codes, table, scales, zeros, bias) if array is not None]
    y = call(module, *operands, np.zeros((config.M, config.N), config.out_dtype))

    interleave = importlib.import_module("bitblas.ops.lop3_permutate.lop3_permutate_impl")
    interleaved = {}
    for target in ("float16", "int8", "int4") if kind in ("int", "uint") and bits < 8 else ():
        module = interleave.select_implementation(config.N, config.K, target, "uint32", bits)
        words = codes.view(np.uint32)
        interleaved[target] = call(module, words, np.zeros_like(words)).view(np.int8)
    return {
        "config": {name: v for name, v in vars(config).items() if type(v) in (int, bool, str)},
        "codes": codes,
        "zeros": zeros,
        "y": y,
        "interleaved": interleaved,
    }


if __name__ == "__main__":
    bitblas = import_without_a_gpu(stand_in())
    cases = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps([run(bitblas, **case) for case in cases]))
