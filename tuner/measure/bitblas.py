"""BitBLAS, which bundles a TVM of its own and so runs in a process of its own."""

from __future__ import annotations

import ctypes.util
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from tilewright import digests
from tilewright.measure.process import Process
from tilewright.runtime import cache, toolchain
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.quantized_linear import QuantizedLinear

# Its names, or for a format that it lacks the nearest.
_WEIGHTS = {"fp8_e4m3": "e4m3_float8", "fp8_e5m2": "e4m3_float8", "ternary": "int2", "uint3": "uint4"}


def installed() -> bool:
    return importlib.util.find_spec("bitblas") is not None


def process(service: str) -> Process:
    """For a class of bitblas_process.py."""
    return Process(f"tilewright.measure.bitblas_process:{service}", environment())


def environment() -> dict[str, str]:
    """It links to CUDA 12's libraries, and to the driver."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels and wheels.submodule_search_locations
    paths = [Path(root, name, "lib") for root in roots or () for name in ("cuda_nvrtc", "cuda_runtime")]
    paths += [] if ctypes.util.find_library("cuda") else [_absent_driver()]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, paths)]))}


def config_of(op: Operator, size: int) -> dict[str, Any] | None:
    """The fields of the nearest `MatmulConfig`, with no bias and no epilogue."""
    if not isinstance(op, Linear | QuantizedLinear) or 0 in (size, op.n, op.k):
        return None
    shape = {"M": size, "N": op.n, "K": op.k}
    if isinstance(op, Linear):
        return {**shape, **dict.fromkeys(("A_dtype", "W_dtype", "out_dtype"), op.dtype), "accum_dtype": "float32"}
    form = op.weight
    weight = {"W_dtype": _WEIGHTS.get(form.dtype, form.dtype), "group_size": form.group_size or -1}
    if op.exact:
        return {**shape, **weight, "A_dtype": "int8", "out_dtype": "int32", "accum_dtype": "int32"}
    notes = {"with_scaling": form.scales != "none", "with_zeros": form.zeros != "none"}
    halves = dict.fromkeys(("A_dtype", "out_dtype", "accum_dtype"), "float16")
    return {**shape, **weight, **halves, **notes, "zeros_mode": "rescale" if form.zeros == "rescale" else "original"}


def _absent_driver() -> Path:
    """A folder with a stand-in for the driver, which answers "no device" to every call that BitBLAS can make."""
    spec = importlib.util.find_spec("bitblas")
    assert spec and spec.origin
    libraries = sorted(Path(spec.origin).parent.rglob("lib*.so"))
    key = digests.of_bytes(*(f"{path} {path.stat().st_size}" for path in libraries))
    folder = cache.directory() / f"no-driver-{key}"
    if not (folder / "libcuda.so.1").exists():
        names = {name for path in libraries for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", path.read_bytes())}
        with cache.scratch() as scratch:
            source, library = Path(scratch, "driver.c"), Path(scratch, "driver.so")
            source.write_bytes(b"".join(b"int %s(void) { return 100; }\n" % name for name in sorted(names)))
            toolchain.run("-shared", "-fPIC", source, "-o", library)
            folder.mkdir(exist_ok=True)
            library.replace(folder / "libcuda.so.1")
    return folder
