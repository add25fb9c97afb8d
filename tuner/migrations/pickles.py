"""This module lets pickles from earlier releases load, although the classes and functions that they name have moved.

A pickle names each class by its module, and `pickle` and `torch.load` simply import that module. So the import of a
module that has gone is answered with a stand-in, which has the stored names and nothing else.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# This maps each name in a stored pickle to its current name. Both are relative to the package.
_MOVED = {
    "explaining.ExplainedStep": "explanation.ExplainedStep",
    "explaining.Explanation": "explanation.Explanation",
    "frontend.compiled._given": "dynamo.compiled._identity",
    "frontend.compiled._restored": "dynamo.compiled._restored",
    "frontend.execution.catalog.Settings": "graph.lowering.catalog.Settings",
    "frontend.int8.modules.Int8Layer": "quantization.int8.modules.Int8Layer",
    "frontend.int8.modules.Quantizer": "quantization.int8.modules.Quantizer",
    "frontend.quantized_embedding.QuantizedEmbedding": "quantization.quantized_embedding.QuantizedEmbedding",
    "frontend.quantized_linear.QuantizedLinear": "quantization.quantized_linear.QuantizedLinear",
    "frontend.quantizing.Report": "quantization.report.Report",
    "frontend.tuning.models.ModelResult": "models.tuning.tune.ModelResult",
    "frontend.twins._blank": "dynamo.twins._blank",
    "saved.decoding.Cache": "runtime.generation.cache.Cache",
    "saved.model.load_model": "runtime.saved_model.load_model",
    "search_space.operators.weight_formats.WeightFormat": "search_space.weight_formats.WeightFormat",
    "saved.inputs.Input": "runtime.saved.inputs.Input",
    "saved.structures.Named": "runtime.saved.structures.Named",
    "saved.structures._fields": "runtime.saved.structures._fields",
}
_PACKAGE = "tilewright."


class _MovedModules:
    """This import hook finds and loads stand-ins for the modules in `_MOVED`, and for the packages that held them."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if any(f"{_PACKAGE}{stored}".startswith(f"{name}.") for stored in _MOVED):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which asks for an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        for stored, current in _MOVED.items():
            stored_module, _, stored_name = f"{_PACKAGE}{stored}".rpartition(".")
            if stored_module == module.__name__:
                current_module, _, current_name = f"{_PACKAGE}{current}".rpartition(".")
                setattr(module, stored_name, getattr(importlib.import_module(current_module), current_name))


def install() -> None:
    """Add the finder after all others, so that it is asked only for modules that do not exist."""
    sys.meta_path.append(_MovedModules())
