"""`save_model` writes a model as a folder that serves with no tracing, no compiler and no torch."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.capture.tracing_lock import rare_collections
from tilewright.eager.calls import evaluating
from tilewright.errors import InputError
from tilewright.measure.pool import thread_count
from tilewright.models.saving import draft as drafts
from tilewright.models.saving.captured_model import CapturedModel, short_reason
from tilewright.models.saving.description import describe
from tilewright.models.saving.forward import Forward
from tilewright.models.saving.kernels import kernels_for_each_cpu
from tilewright.models.saving.stateful import StatefulGroup
from tilewright.models.saving.target_variant import TargetVariant
from tilewright.models.saving.writer import CheckFailed, ModelWriter
from tilewright.models.sources import hugging_face
from tilewright.records import text
from tilewright.records.store.connection import path_of
from tilewright.runtime.saved.description import graphs_of
from tilewright.runtime.text.sentences import Task

_NAMES_SHOWN = 5


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    db: str | os.PathLike[str] = "tuning.db",
    *,
    dynamic: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    cache_dtype: str | torch.dtype | None = None,
) -> Path:
    """Write `model(*args, **kwargs)`, on the kernels that `tune_model` tuned, into the folder `path` for `load_model`.
    It never tunes. The result is checked against eager at several sizes, and replaces an older one atomically.
    A `SentenceTransformer` or a `CrossEncoder` needs no example, and its folder has `encode` or `predict`.

    Args:
        db: The folder gets kernels for each CPU that has records of the model there, if they can be checked here.
        dynamic: The free axes of each input, by its name. Default: axes 0 and 1 as far as the model allows, and of
            images the batch and the size.
        threads: The thread count that kernels are chosen for, as in `tilewright.load`.
        cache_dtype: The dtype of the keys and values in a language model's `generate`. Default: the model's own, but
            float16 in place of float32 if it has low-bit layers.
    """
    folder, db, threads = path_of("path", path), path_of("db", db), thread_count(threads)
    files = task = None
    if hugging_face.is_sentence_model(model) and kwargs is None and isinstance(args, tuple) and not args:
        from tilewright.models.sources.sentence_models import from_library  # it loads transformers

        texts = from_library(model)
        model, kwargs, files, task = texts.module, texts.example_inputs(), texts.preprocessor.files, texts.task
    with rare_collections():
        captured = CapturedModel(model, args, kwargs, dynamic, cache_dtype)
        save(captured, folder, db, threads, files=files, task=task)
    return folder


def save(
    model: CapturedModel,
    folder: Path,
    db: Path,
    threads: int,
    *,
    source: Mapping[str, object] | None = None,
    files: Mapping[str, bytes] | None = None,
    task: Task | None = None,
    stateful: StatefulGroup | None = None,
) -> None:
    """Write the model's entry points into a draft, check them against eager, and commit the draft as `folder`.

    Args:
        source: Where the model came from, for `bench-model`.
        files: Further files for the folder, such as a tokenizer's, by their names.
        task: The settings of `encode` or `predict`.
        stateful: Entry points over state that the model has beside `forward`.
    """
    if model.generates and stateful:
        raise InputError("a causal language model has the state of generate, and cannot be given another")
    files = files or {}
    for dictionary in model.reference.unordered_dictionaries():
        model.example.allow_any_order(dictionary)
    with rare_collections(), drafts.draft(folder) as draft:
        drafts.check(folder, files)
        cpus = kernels_for_each_cpu(model.first.graph.steps, db, threads, model.generates)
        variants = [TargetVariant(kernels, draft) for kernels in cpus]
        model.reference.refuse_state(model.tolerance)
        writer = ModelWriter(draft, describe(model.example, source or {}, task, draft, variants), variants)
        writer.add(Forward(model), meanwhile=lambda: model.generation)
        if stateful:
            _add_stateful(writer, model, stateful)
        _add_generation(writer, model)
        draft.commit(writer.description, files)
    if model.generates and "generate" in writer.description["omitted"]:
        warnings.warn(f"the saved model has no generate: {writer.description['omitted']['generate']}", stacklevel=3)
    _warn(variants, db)


def _add_generation(writer: ModelWriter, model: CapturedModel) -> None:
    """Add the entry points of `generate`, or else note why the model has none."""
    if model.generation is None:
        writer.description["omitted"] = {"generate": model.why_no_generation}
        return
    try:
        _add_stateful(writer, model, model.generation)
    except (CheckFailed, InputError) as error:
        cause = error.cause if isinstance(error, CheckFailed) else str(error)
        writer.description["omitted"] = {"generate": short_reason(cause)}
    else:
        writer.description["generation"] = model.generation.settings


def _add_stateful(writer: ModelWriter, model: CapturedModel, group: StatefulGroup) -> None:
    group.tolerance = max(group.tolerance, model.tolerance)
    with evaluating(model.example.model):
        writer.add(group)


def _warn(variants: Sequence[TargetVariant], db: Path) -> None:
    """Warn of the steps that need torch, and of the layers that have default schedules."""
    graphs = graphs_of(variants[0].data)
    in_torch = {step["operator"]: step for graph in graphs for step in graph["steps"] if step["reason"]}
    if in_torch:
        lines = []
        for name, step in in_torch.items():
            where = f" in {step['module']}" if step["module"] else ""
            lines.append(f"{name}{where} ({step['reason']})")
        when = "" if graphs[0]["operators"] else " at some small sizes"
        warnings.warn(f"the saved model needs torch{when}, for {'; '.join(lines)}", stacklevel=4)
    for variant in variants:
        if names := list(variant.untuned):
            shown = ", ".join(names if len(names) <= _NAMES_SHOWN else [*names[:_NAMES_SHOWN], "…"])
            lacks = f"{db} has no record for {variant.data['hardware']} of {text.count(len(names), 'layer')}"
            warnings.warn(
                f"{lacks}, so the saved model has default schedules for {shown}; tune it first, or for longer",
                stacklevel=4,
            )
