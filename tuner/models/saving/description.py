"""Describes a model for its manifest, before it has any entry point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from tilewright.capture.examples import Example
from tilewright.models.saving.draft import UNFINISHED, Draft
from tilewright.models.saving.target_variant import TargetVariant
from tilewright.quantization.int8.modules import Int8Layer
from tilewright.quantization.recipe import FIXED_STEPS
from tilewright.runtime import openmp, toolchain
from tilewright.runtime.saved.description import ModelDescription
from tilewright.runtime.text.sentences import Task
from tilewright.search_space.arguments import dtype_of


def describe(
    example: Example, source: Mapping[str, object], task: Task | None, draft: Draft, variants: Sequence[TargetVariant]
) -> ModelDescription:
    """Return the description that entry points are then added to.

    Args:
        source: What the caller knows of the model's origin. It overrides what the model itself shows.
    """
    source = {**_source_of(example.model), **source}
    return {
        "name": str(source["model"] or source["class"]),
        "source": source,
        "signature": {
            "parameters": example.parameters,
            "arguments": list(example.arguments.items()),
            "optional": example.optional,
        },
        "entry_points": {},
        "state": {},
        "generation": None,
        "omitted": {},
        "labels": _labels(example.model),
        "task": task,
        "targets": [variant.data for variant in variants],
        "launcher": draft.library(toolchain.launcher()),
        "openmp": draft.library(Path(openmp.path()), "openmp"),
        **UNFINISHED,
    }


def _source_of(model: object) -> dict[str, object]:
    """Return where the model came from and its precision, from which `bench-model` finds the original."""
    name = str(getattr(model, "name_or_path", ""))
    source: dict[str, object] = {"model": name, "head": getattr(model, "base_model", None) is not model}
    if isinstance(model, torch.nn.Module) and any(isinstance(module, Int8Layer) for module in model.modules()):
        source["recipe"] = FIXED_STEPS.to_dict()
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else getattr(model, "dtype", "float32")
    source["class"] = getattr(model, "__name__", type(model).__name__)
    source["dtype"] = dtype_of(dtype) if name else None
    return source


def _labels(model: object) -> list[tuple[int, str]] | None:
    """Return the names of a transformers model's classes, by their indices."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    # Every configuration has these two by default, even that of a model with no classes.
    are_placeholders = names == {0: "LABEL_0", 1: "LABEL_1"} and "Classification" not in type(model).__name__
    if not isinstance(names, Mapping) or are_placeholders:
        return None
    return sorted((int(index), str(name)) for index, name in names.items())
