"""Tilewright finds the fastest correct kernel for a tensor operator, and serves it to PyTorch."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from tilewright.errors import DatabaseError, Error, InputError, NotTuned, TuningError
from tilewright.migrations import pickles as _pickles
from tilewright.runtime import openmp as _openmp

if TYPE_CHECKING:
    from tilewright import lowering, ops, records
    from tilewright.dynamo.compiled import compile, refresh
    from tilewright.dynamo.jit import jit
    from tilewright.explanation import explain
    from tilewright.models.saving.save import save_model
    from tilewright.models.tuning.tune import tune_model
    from tilewright.ops.quantized_weight import QuantizedWeight
    from tilewright.packs.measuring import measure_pack
    from tilewright.packs.writing import write_pack
    from tilewright.quantization.checkpoints.folders import load_quantized, save_quantized
    from tilewright.quantization.flow import quantize
    from tilewright.quantization.quantized_linear import QuantizedLinear
    from tilewright.runtime.saved_model import load_model
    from tilewright.search.tuning import tune
    from tilewright.search_space.specs import Dynamic
    from tilewright.search_space.weight_formats import WeightFormat
    from tilewright.serving.exporting import export
    from tilewright.serving.inspection import check_records, kernel_source
    from tilewright.serving.loading import load

__all__ = [
    "DatabaseError",
    "Dynamic",
    "Error",
    "InputError",
    "NotTuned",
    "QuantizedLinear",
    "QuantizedWeight",
    "TuningError",
    "WeightFormat",
    "check_records",
    "compile",
    "explain",
    "export",
    "jit",
    "kernel_source",
    "load",
    "load_model",
    "load_quantized",
    "lowering",
    "measure_pack",
    "ops",
    "quantize",
    "records",
    "refresh",
    "save_model",
    "save_quantized",
    "tune",
    "tune_model",
    "write_pack",
]

# Register this at import, since a forked child may be the first process to load a kernel.
os.register_at_fork(before=_openmp.end_idle_threads)
_pickles.install()

# Each public name is imported from its module on first use, so that the command line starts at once.
_MODULES = {
    "Dynamic": "search_space.specs",
    "QuantizedLinear": "quantization.quantized_linear",
    "QuantizedWeight": "ops.quantized_weight",
    "WeightFormat": "search_space.weight_formats",
    "export": "serving.exporting",
    "check_records": "serving.inspection",
    "kernel_source": "serving.inspection",
    "load": "serving.loading",
    "tune": "search.tuning",
    "tune_model": "models.tuning.tune",
    "write_pack": "packs.writing",
    "measure_pack": "packs.measuring",
    "compile": "dynamo.compiled",
    "refresh": "dynamo.compiled",
    "explain": "explanation",
    "save_model": "models.saving.save",
    "load_model": "runtime.saved_model",
    "jit": "dynamo.jit",
    "quantize": "quantization.flow",
    "load_quantized": "quantization.checkpoints.folders",
    "save_quantized": "quantization.checkpoints.folders",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
