"""Starts and configures BitBLAS, which bundles its own TVM and so has to run in a separate process."""

from __future__ import annotations

import ctypes.util
import importlib.util
import os
import re
from pathlib import Path

from tilewright import digests
from tilewright.measure.process import Process
from tilewright.runtime import cache, toolchain
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.quantized_linear import QuantizedLinear

# BitBLAS's names for weight formats. A format that it lacks maps to the nearest one that it has.
_WEIGHTS = {"fp8_e4m3": "e4m3_float8", "fp8_e5m2": "e4m3_float8", "ternary": "int2", "uint3": "uint4"}


def installed() -> bool:
    return importlib.util.find_spec("bitblas") is not None


def process(service: str) -> Process:
    """Return a process that serves the named class of bitblas_process.py."""
    return Process(f"tilewright.measure.bitblas_process:{service}", environment())


def environment() -> dict[str, str]:
    """Return the environment in which BitBLAS finds the CUDA 12 libraries and the driver that it links to."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels and wheels.submodule_search_locations
    paths = [Path(root, name, "lib") for root in roots or () for name in ("cuda_nvrtc", "cuda_runtime")]
    if not ctypes.util.find_library("cuda"):
        paths.append(_stub_driver())
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, paths)]))}


def config_of(op: Operator, size: int) -> dict[str, object] | None:
    """Return the fields of the nearest `MatmulConfig`, without bias or epilogue, or None if there is no such config."""
    if not isinstance(op, Linear | QuantizedLinear) or 0 in (size, op.n, op.k):
        return None
    shape = {"M": size, "N": op.n, "K": op.k}
    if isinstance(op, Linear):
        return {**shape, **dict.fromkeys(("A_dtype", "W_dtype", "out_dtype"), op.dtype), "accum_dtype": "float32"}
    weight_format = op.weight
    weight = {
        "W_dtype": _WEIGHTS.get(weight_format.dtype, weight_format.dtype),
        "group_size": weight_format.group_size or -1,
    }
    if op.exact:
        return {**shape, **weight, "A_dtype": "int8", "out_dtype": "int32", "accum_dtype": "int32"}
    scaling = {"with_scaling": weight_format.scales != "none", "with_zeros": weight_format.zeros != "none"}
    float16_dtypes = dict.fromkeys(("A_dtype", "out_dtype", "accum_dtype"), "float16")
    return {
        **shape,
        **weight,
        **float16_dtypes,
        **scaling,
        "zeros_mode": "rescale" if weight_format.zeros == "rescale" else "original",
    }


def _stub_driver() -> Path:
    """Return a folder with a stub of the CUDA driver, which answers "no device" to every call that BitBLAS makes."""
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
