"""`save_model`: a model as a folder that serves with no tracing, no compiler and no torch."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tilewright import torch_compat
from tilewright.capture import requests
from tilewright.capture.ahead_of_time import Captured, capture
from tilewright.capture.examples import Axis, Example, Extents
from tilewright.dynamo import compiled, twins
from tilewright.errors import InputError
from tilewright.graph.facts import value
from tilewright.graph.int8_layers import Int8Step
from tilewright.graph.low_bit.layers import QuantizedLayer
from tilewright.measure.pool import thread_count
from tilewright.models.saving import checking
from tilewright.models.saving import draft as writing
from tilewright.models.saving.eager import Eager
from tilewright.models.saving.forward import Forward
from tilewright.models.saving.kernels import Kernels
from tilewright.models.saving.probes import MOST_FREE_SIZES
from tilewright.models.saving.stateful import StatefulGroup
from tilewright.models.saving.target_variant import TargetVariant
from tilewright.models.saving.writer import CheckFailed, ModelWriter
from tilewright.models.sources import hugging_face
from tilewright.models.tuning.profiling import Profiler, Site
from tilewright.models.tuning.tune import at_threads
from tilewright.quantization.int8.modules import Int8Layer
from tilewright.quantization.recipe import FIXED_STEPS
from tilewright.records import text
from tilewright.records.filters import EVERYTHING
from tilewright.records.record import hardware_key
from tilewright.records.store.connection import path_of
from tilewright.records.store.store import Store
from tilewright.runtime import openmp, toolchain
from tilewright.runtime.saved.description import ModelDescription, graphs_of
from tilewright.runtime.text.sentences import Task
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.hardware import Hardware, detect
from tilewright.search_space.specs import FLOATS

if TYPE_CHECKING:
    from tilewright.models.saving.generation import Generation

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
        threads: As for `tilewright.load`.
        cache_dtype: Of the keys and values in a language model's `generate`. Default: the model's own, but float16 in
            place of float32 if it has low-bit layers.
    """
    folder, db, threads = path_of("path", path), path_of("db", db), thread_count(threads)
    files = task = None
    if hugging_face.is_sentence_model(model) and kwargs is None and isinstance(args, tuple) and not args:
        from tilewright.models.sources.sentence_models import from_library  # it loads transformers

        texts = from_library(model)
        model, kwargs, files, task = texts.module, texts.example_inputs(), texts.preprocessor.files, texts.task
    Saver(model, args, kwargs, dynamic, cache_dtype=cache_dtype, files=files, task=task).save(folder, db, threads)
    return folder


class Saver:
    """Attributes:
    groups: The free axes. Those of a group have one extent in the example, and are resized together.
    """

    def __init__(
        self,
        model: Any,
        args: Any,
        kwargs: Any,
        dynamic: Any,
        source: Any = None,
        cache_dtype: Any = None,
        files: Mapping[str, bytes] | None = None,
        task: Task | None = None,
        stateful: StatefulGroup | None = None,
    ) -> None:
        self._files, self._task, self._stateful = files or {}, task, stateful
        self._omitted: dict[str, str] = {}
        model = twins.original_of(torch_compat.uncompiled(model))
        model = model.function if isinstance(model, compiled.Forward) else model
        if not callable(model) or isinstance(model, type):
            raise InputError(f"expected a torch module or a function, not a {type(model).__name__}")
        self._generates = hugging_face.generates(model)
        if self._generates and stateful:
            raise InputError("a causal language model has the state of generate, and cannot be given another")
        self._cache_dtype = cache_dtype and getattr(torch, one_of("cache_dtype", dtype_of(cache_dtype), FLOATS))
        if cache_dtype and not self._generates:
            raise InputError("cache_dtype is for a causal language model of transformers")
        kind = getattr(model, "__name__", type(model).__name__)
        own = {
            "model": str(getattr(model, "name_or_path", "")),
            "head": getattr(model, "base_model", None) is not model,
        }
        autocast = torch.is_autocast_enabled("cpu")
        dtype = dtype_of(torch.get_autocast_dtype("cpu") if autocast else getattr(model, "dtype", "float32"))
        if isinstance(model, torch.nn.Module) and any(isinstance(each, Int8Layer) for each in model.modules()):
            own |= {"recipe": FIXED_STEPS.to_dict()}
        self._source = {**own, "class": kind, "dtype": dtype if own["model"] else None, **(source or {})}
        self.example = example = Example(model, args, kwargs)
        self._explicit, self._eager = dynamic is not None, Eager(example)
        if isinstance(failure := self._eager.at({}), Exception):
            raise InputError(f"the model fails on its example inputs: {failure!r}"[:2000]) from failure
        self.groups: list[list[Axis]] = []
        self.free: list[Axis] = []
        # First those on one axis, such as the batch, and then others, such as positions and the keys that go there.
        for kind in (lambda axis: (example.extent(axis), axis[1]), example.extent):
            left = sorted((axis for axis in example.axes(dynamic) if axis not in self.free), key=kind)
            self.groups += [group for _, axes in itertools.groupby(left, kind) for group in self._resizable(list(axes))]
            self.free = [axis for group in self.groups for axis in group]
        if self._explicit and (fixed := set(example.axes(dynamic)) - set(self.free)):
            raise InputError(f"dynamic names {example.axis_name(min(fixed))}, but the model fails at other sizes of it")

    @functools.cached_property
    def first(self) -> Captured:
        """The graph for the example, or for 2 where that has an extent of 1."""
        return self._capture(self._base)

    @functools.cached_property
    def generation(self) -> Generation | None:
        """The entry points of `generate`, or None if the model cannot have them. The reason is noted."""
        if not self._generates:
            self._omitted["generate"] = "it is not a causal language model of transformers"
            return None
        from tilewright.models.saving.generation import Generation  # it loads transformers

        try:
            with requests.evaluating(self.example.model):
                return Generation(self.example.model, self._cache_dtype)
        except Exception as error:  # a model that keeps another kind of state fails in its own way
            self._omit_generate(error)
            return None

    def _omit_generate(self, error: Exception) -> None:
        cause = error.cause if isinstance(error, CheckFailed) else str(error)
        self._omitted["generate"] = cause.partition("\n")[0][:300].removeprefix("the model cannot be saved: ")

    @property
    def _base(self) -> Extents:
        return {axis: max(self.example.extent(axis), 2) for axis in self.free}

    def save(self, folder: Path, db: Path, threads: int) -> None:
        for dictionary in self._eager.unordered_dictionaries():
            self.example.allow_any_order(dictionary)
        with writing.draft(folder) as draft:
            writing.check(folder, self._files)
            variants = [TargetVariant(kernels, draft) for kernels in self._machines(db, threads)]
            self._eager.refuse_state(self._tolerance)
            writer = ModelWriter(draft, self._description(draft, variants), variants)
            writer.add(
                Forward(
                    self.example,
                    self._eager,
                    self.first,
                    self._base,
                    self.groups,
                    self._capture,
                    self._tolerance,
                    self._explicit,
                )
            )
            if self._stateful:
                self._add_stateful(writer, self._stateful)
            if self.generation:
                try:
                    self._add_stateful(writer, self.generation)
                    writer.description["generation"] = self.generation.settings
                except (CheckFailed, InputError) as error:
                    self._omit_generate(error)
            writer.description["omitted"] = self._omitted
            draft.commit(writer.description, self._files)
        if self._generates and "generate" in self._omitted:
            warnings.warn(f"the saved model has no generate: {self._omitted['generate']}", stacklevel=3)
        _warn(variants, db)

    def _add_stateful(self, writer: ModelWriter, group: StatefulGroup) -> None:
        group.tolerance = max(group.tolerance, self._tolerance)
        with requests.evaluating(self.example.model):
            writer.add(group)

    def sites(self, calls: Sequence[Sequence[torch.Tensor]], threads: int) -> list[Site]:
        """The operators of its first graph, as they run in torch on these inputs, and those of `generate`."""
        profiler, graphs = Profiler(), [(self.first, [(tensors, 1) for tensors in calls])]
        if self.generation:
            graphs += self.generation.typical_calls(sorted({len(tensors[0]) for tensors in calls}))
        with at_threads(threads), requests.evaluating(self.example.model):
            for captured, weighted in graphs:
                count = len(weighted[0][0])
                run = profiler.serve(captured.aten, range(count, count + len(captured.constants)))
                for tensors, weight in weighted:
                    for profiler.counting in (0, weight):
                        run([*tensors, *captured.constants])
        return profiler.dearest_first()

    def calls(self, sizes: Sequence[Sequence[int] | None]) -> list[list[torch.Tensor]]:
        """The example's tensors at each of these batch sizes and lengths. None keeps the example's."""
        choices = []
        for axis, (name, extents) in enumerate(zip(("batch", "length"), sizes, strict=True)):
            group = next((group for group in self.groups if group[0][1] == axis), None)
            if extents and (group is None or isinstance(self.first.extents[group[0]], int)):
                raise InputError(f"the model has no free {name} axis")
            choices.append([dict.fromkeys(group or (), extent) for extent in extents] if extents else [{}])
        for each in (found := [batch | length for batch, length in itertools.product(*choices)]):
            if isinstance(failure := self._eager.at(each), Exception):
                raise InputError(f"the model fails at the sizes {sorted(set(each.values()))}: {failure!r}"[:2000])
        return list(map(self.example.resized, found))

    def _resizable(self, axes: list[Axis]) -> list[list[Axis]]:
        """All of them, if eager runs when they are resized together. Equal extents may also be chance."""

        def works(group: Sequence[Axis]) -> bool:
            old = self.example.extent(group[0])
            others = dict.fromkeys((old + 1, old - 1, 2 * old, old // 2) if self._explicit else (old + 1, old - 1))
            return any(n > 1 and not isinstance(self._eager.at(dict.fromkeys(group, n)), Exception) for n in others)

        if len(axes) > MOST_FREE_SIZES // 2:
            return [axes] if works(axes) else []
        subsets = (each for count in range(len(axes), 0, -1) for each in itertools.combinations(axes, count))
        return [list(group) for group in itertools.islice(filter(works, subsets), 1)]

    def _capture(self, extents: Extents) -> Captured:
        with self._eager.borrowing():
            captured = capture(self.example, self.example.resized(extents), self.free)
        self._eager.operators |= {str(node.target) for node in captured.aten.graph.nodes}
        return captured

    def _machines(self, db: Path, threads: int) -> list[Kernels]:
        """Those with a record of some step, this one first, or else this one alone."""
        here = detect()
        known = {hardware_key(here.to_dict()): here}
        if db.exists():
            with Store(db) as database:
                for _, run in database.runs(EVERYTHING):
                    known.setdefault(hardware_key(run.hardware), _hardware(run.hardware) or here)
        steps, found = self.first.module.steps, []
        for key, hardware in known.items():
            kernels = Kernels(db, threads, hardware, self._generates)
            if kernels.key != key or hardware.gpu or not any(map(kernels.catalog.options, steps)):
                continue
            if lacking := hardware.flags - here.flags:
                message = f"the kernels for {key} are left out: checking them needs {', '.join(sorted(lacking))}"
                warnings.warn(message, stacklevel=4)
            else:
                found.append(kernels)
        return found or [Kernels(db, threads, here, self._generates)]

    @functools.cached_property
    def _tolerance(self) -> float:
        def is_narrow(node: torch.fx.Node) -> bool:
            return isinstance(node.target, QuantizedLayer | Int8Step) or getattr(value(node), "dtype", None) in (
                torch.float16,
                torch.bfloat16,
            )

        return checking.NARROW if any(map(is_narrow, self.first.module.nodes)) else checking.FLOAT32

    def _description(self, draft: writing.Draft, variants: Sequence[TargetVariant]) -> ModelDescription:
        """Describe the model before it has any entry point."""
        example = self.example
        return {
            "name": self._source["model"] or self._source["class"],
            "source": self._source,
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
            "task": self._task,
            "targets": [variant.data for variant in variants],
            "launcher": draft.library(toolchain.launcher()),
            "openmp": draft.library(Path(openmp.path()), "openmp"),
            **writing.UNFINISHED,
        }


def _labels(model: Any) -> list[tuple[int, str]] | None:
    """Return the names of a transformers model's classes, by their indices."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    # Every configuration has these two by default, even that of a model with no classes.
    placeholders = names == {0: "LABEL_0", 1: "LABEL_1"} and "Classification" not in type(model).__name__
    if not isinstance(names, Mapping) or placeholders:
        return None
    return sorted((int(index), str(name)) for index, name in names.items())


def _hardware(fields: Mapping[str, Any]) -> Hardware | None:
    try:
        return Hardware.from_dict(fields)
    except InputError:  # a newer release's
        return None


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
