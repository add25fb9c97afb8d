"""The services that run in BitBLAS's process. Nothing here may import this project's TVM."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsInt

from tilewright.measure.messages import RollerHint
from tilewright.runtime import cache
from tilewright.search_space.hardware import Hardware


def _import() -> types.ModuleType:
    """Import BitBLAS. That empties out.log in the working folder, so first move out of the user's folder."""
    (folder := cache.directory() / "bitblas").mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    return importlib.import_module("bitblas")


def import_without_a_gpu(device: types.SimpleNamespace) -> types.ModuleType:
    """Import BitBLAS without a GPU. It asks its TVM for a CUDA device's limits, and `device` answers instead."""
    spec = importlib.util.find_spec("bitblas")
    assert spec and spec.origin
    sys.path.insert(0, str(Path(spec.origin).parent / "3rdparty/tvm/python"))
    tvm: Any = importlib.import_module("tvm")
    tvm.cuda = tvm.runtime.cuda = lambda *_: device
    return _import()


def stand_in() -> types.SimpleNamespace:
    """Return an object that looks like TVM's device for an A100."""
    limits = {"max_shared_memory_per_block": 49152, "multi_processor_count": 108, "warp_size": 32}
    return types.SimpleNamespace(exist=True, compute_version="8.0", **limits)


class Roller:
    """BitBLAS's tile recommender, which measures nothing.

    It knows tensor cores up to sm_80, whose mma instructions Tilewright's kernels use too.
    """

    def __init__(self) -> None:
        self._device = stand_in()
        self._bitblas = import_without_a_gpu(self._device)

    def hints(self, config: Mapping[str, Any], hardware: Mapping[str, Any], count: int) -> list[RollerHint]:
        """Return up to `count` recommended tilings of the matrix product that `config` describes, the best first."""
        self._device.multi_processor_count = Hardware.from_dict(hardware).cores
        arch = importlib.import_module("bitblas.base.arch").CUDA(self._bitblas.tvm.target.Target("cuda -arch=sm_80"))
        policies = importlib.import_module("bitblas.base.roller.policy")
        analysis = importlib.import_module("bitblas.gpu.matmul_analysis")
        (function,) = self._definition(config).functions.values()
        tensorized, tags = analysis.get_tensorized_func_and_tags(function, arch.target)
        policy = policies.TensorCorePolicy(tensorized, arch, tags) if tags else policies.DefaultPolicy(function, arch)

        def sides(values: Sequence[SupportsInt]) -> list[int]:
            """Return a tile's rows and columns. Roller leaves out an axis whose extent is 1."""
            extents = list(map(int, values[-2:]))
            if len(extents) == 2:
                return extents
            padded = [*extents, 1] if config["M"] > 1 else [1, *extents, 1]
            return padded[:2]

        return [
            {
                "tensor_cores": bool(tags),
                "block": sides(hint.block),
                "shares": sides(hint.warp if tags else hint.thread),
                "depth": int(hint.rstep[-1]) if hint.rstep else 1,
                "sharing_k": int(hint.reduce_thread[-1]) if hint.reduce_thread else 1,
                "stages": int(hint.pipeline_stage),
            }
            for hint in policy.emit_config(count)
        ]

    def _definition(self, config: Mapping[str, object]) -> Any:
        """Return the product's definition, as a module of BitBLAS's own TVM."""
        fields, scripts = dict(config), "bitblas.ops.general_matmul.tirscript"
        inputs, weight = fields.pop("A_dtype"), fields.pop("W_dtype")
        if inputs == weight:
            fields.pop("group_size", None)
            return importlib.import_module(f"{scripts}.matmul_impl").select_implementation(**fields, in_dtype=inputs)
        kind, bits = self._bitblas.Matmul.BITBLAS_TRICK_DTYPE_MAP[weight]
        module = importlib.import_module(f"{scripts}.matmul_dequantize_impl")
        return module.select_implementation(**fields, in_dtype=inputs, bit=bits, source_format=kind)


class Peer:
    """A BitBLAS kernel to compare with, tuned by BitBLAS's own search on this machine's GPU."""

    def prepare(self, config: Mapping[str, object], file: str, cold: bool) -> None:
        """Tune the kernel, and run it once.

        The operands are read from `file`, which is then overwritten by the result.
        """
        import torch

        from tilewright.runtime import gpu

        bitblas = _import()
        operands = torch.load(file, map_location=gpu.device(), weights_only=True)
        matmul = bitblas.Matmul(bitblas.MatmulConfig(**config), enable_tuning=True)
        x, weight = operands.pop("x"), matmul.transform_weight(operands.pop("weight"))
        self._call, self._clock = functools.partial(matmul, x, weight, **operands), gpu.Clock(cold)
        torch.save(self._call().cpu(), file)

    def time(self) -> float:
        return self._clock(self._call)
