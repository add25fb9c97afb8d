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
from tilewright.errors import Error, InputError
from tilewright.graph.facts import value
from tilewright.graph.int8_layers import Int8Step
from tilewright.graph.low_bit.layers import QuantizedLayer
from tilewright.measure.pool import thread_count
from tilewright.models.saving import checking
from tilewright.models.saving import draft as writing
from tilewright.models.saving.eager import Eager
from tilewright.models.saving.kernels import Kernels
from tilewright.models.saving.probes import MOST_FREE_SIZES, probes
from tilewright.models.saving.target_variant import Machine
from tilewright.models.sources import hugging_face
from tilewright.models.tuning.profiling import Profiler, Site
from tilewright.models.tuning.tune import at_threads
from tilewright.quantization.int8.modules import Int8Layer
from tilewright.records import text
from tilewright.records.filters import EVERYTHING
from tilewright.records.record import hardware_key
from tilewright.records.store.connection import path_of
from tilewright.records.store.store import Store
from tilewright.runtime import openmp, toolchain
from tilewright.runtime.saved.graph import Shapes
from tilewright.runtime.saved.inputs import Input
from tilewright.runtime.saved_model import SavedModel, axes_of_one
from tilewright.search_space.hardware import Hardware, detect
from tilewright.search_space.operators.base import FLOATS, dtype_of, one_of

if TYPE_CHECKING:
    from tilewright.models.saving.generation import Steps

_NAMES_SHOWN = 5
_MOST_REDRAWS = 3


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
        task: Mapping[str, Any] | None = None,
    ) -> None:
        self._files, self._task = files or {}, task
        model = twins.original_of(torch_compat.uncompiled(model))
        model = model.function if isinstance(model, compiled.Forward) else model
        if not callable(model) or isinstance(model, type):
            raise InputError(f"expected a torch module or a function, not a {type(model).__name__}")
        self._generates = hugging_face.generates(model)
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
            own |= {"quantize": "int8", "activations": "int8"}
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
    def steps(self) -> Steps | str:
        """Those of `generate`, or why the model will lack it."""
        if not self._generates:
            return "it is not a causal language model of transformers"
        from tilewright.models.saving.generation import Steps  # it loads transformers

        try:
            with requests.evaluating(self.example.model):
                return Steps(self.example.model, self._cache_dtype)
        except Exception as error:  # a model that keeps another kind of state fails in its own way
            return str(error).partition("\n")[0][:300].removeprefix("the model cannot be saved: ")

    @property
    def _base(self) -> Extents:
        return {axis: max(self.example.extent(axis), 2) for axis in self.free}

    def save(self, folder: Path, db: Path, threads: int) -> None:
        for dictionary in self._eager.unordered_dictionaries():
            self.example.allow_any_order(dictionary)
        with writing.draft(folder) as draft:
            writing.check(folder, self._files)
            machines = [Machine(kernels, draft, self.example) for kernels in self._machines(db, threads)]
            self._eager.refuse_state(self._tolerance)
            graphs = self._cover(machines[0], draft)
            for machine in machines[1:]:
                for captured, graph in zip(graphs, machines[0].data["graphs"], strict=True):
                    machine.add(captured, graph["ones"])
            model = self._manifest(draft, machines, graphs)
            model["generation"] = self._generation(draft, machines, model)
            for machine in machines:
                served = SavedModel(draft.folder, model, machine.data, None, mmap=True)
                if fault := self._fault(served, None, {}, self._eager.at({})):
                    raise _wrong(fault, self.example.tensors)
            draft.commit(model, self._files)
        if self._generates and isinstance(model["generation"], str):
            warnings.warn(f"the saved model has no generate: {model['generation']}", stacklevel=3)
        _warn(machines, db)

    def _generation(self, draft: writing.Draft, machines: Sequence[Machine], model: dict[str, Any]) -> Any:
        """Its part of the manifest, or why there is none."""
        if isinstance(steps := self.steps, str):
            return steps
        model = {**model, "generation": steps.data}
        tolerance = max(self._tolerance, checking.NARROW * (steps.data["dtype"] != "float32"))
        try:
            with requests.evaluating(self.example.model):
                for machine in machines:
                    served = functools.partial(SavedModel, draft.folder, model, machine.data, None, mmap=True)
                    steps.add_to(machine, served, tolerance)
        except InputError as error:
            for machine in machines:
                machine.data["steps"].clear()
            return str(error).removeprefix("the model cannot be saved: ")
        return steps.data

    def sites(self, calls: Sequence[Sequence[torch.Tensor]], threads: int) -> list[Site]:
        """The operators of its first graph, as they run in torch on these inputs, and those of `generate`."""
        profiler, graphs = Profiler(), [(self.first, [(tensors, 1) for tensors in calls])]
        if not isinstance(self.steps, str):
            graphs += self.steps.typical_calls(sorted({len(tensors[0]) for tensors in calls}))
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

    def _cover(self, machine: Machine, draft: writing.Draft) -> list[Captured]:
        """Check the graphs against eager at each probe, and capture one more wherever none holds."""
        graphs, served = [self.first], None
        machine.add(self.first, [[]])
        failed: list[tuple[int, Any]] = []  # graphs, with sets of axes at 1
        done: set[tuple[Shapes, bool]] = set()
        for extents, needed in probes(self._base, self.groups, graphs, self.example.image_axes):
            shapes = self.example.shapes(extents)
            if (shapes, needed) in done:
                continue
            done.add((shapes, needed))
            served = served or self._served(draft, machine, graphs)
            ones = axes_of_one(self._inputs(graphs, self.free), shapes)
            fitting = [(n, g) for n, g in enumerate(served.graphs) if (n, ones) not in failed and g.numbers(shapes)]
            if not (fitting or needed) or isinstance(expected := self._eager.at(extents), Exception):
                continue
            for number, graph in fitting:
                if not (fault := self._fault(served, graph, extents, expected)):
                    if ones not in graph.data["ones"]:
                        graph.data["ones"].append(ones)
                    break
                if ones in graph.data["ones"][:1]:  # it was captured for these
                    raise _wrong(fault, self.example.resized(extents))
                failed.append((number, ones))
                graph.data["ones"][:] = [each for each in graph.data["ones"] if each != ones]
            else:
                if needed:
                    graphs.append(self._capture(extents))
                    machine.add(graphs[-1], [ones])
                    served = self._served(draft, machine, graphs)
                    if not served.graphs[-1].numbers(shapes):
                        raise _wrong("torch traced it for other sizes", self.example.resized(extents))
                    if fault := self._fault(served, served.graphs[-1], extents, expected):
                        raise _wrong(fault, self.example.resized(extents))
        return graphs

    def _fault(self, served: SavedModel, graph: Any, extents: Extents, expected: Any, start: int = 0) -> str | None:
        """Return how the saved model differs from eager on the example, resized from the index `start` on."""
        tensors = self.example.resized(extents, start)
        try:
            found = checking.flattened(served.run(tensors, graph), tensors, self.example.names)
        except (Error, IndexError, RuntimeError) as error:
            return str(error)
        fault = checking.difference(expected, found, self._tolerance)
        if not fault or not any(isinstance(node.target, Int8Step) for node in self.first.module.nodes):
            return fault
        # On inputs unlike its calibration, a code that rounds the other way can move a result far. Eager shows how far.
        with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
            jostled = self._eager.at(extents, start)
        if isinstance(jostled, Exception):
            return fault
        unsteadiness = checking.unsteadiness(expected, jostled)
        fault = checking.difference(expected, found, max(self._tolerance, unsteadiness))
        if fault and unsteadiness == checking.WIDEST and start < _MOST_REDRAWS:
            # Eager does not agree with itself here, as where two logits are both near 0. Other values must decide.
            other = self._eager.at(extents, start + 1)
            if not isinstance(other, Exception):
                return self._fault(served, graph, extents, other, start + 1)
        return fault

    @functools.cached_property
    def _tolerance(self) -> float:
        def is_narrow(node: torch.fx.Node) -> bool:
            return isinstance(node.target, QuantizedLayer | Int8Step) or getattr(value(node), "dtype", None) in (
                torch.float16,
                torch.bfloat16,
            )

        return checking.NARROW if any(map(is_narrow, self.first.module.nodes)) else checking.FLOAT32

    def _served(self, draft: writing.Draft, machine: Machine, graphs: Sequence[Captured]) -> SavedModel:
        model = self._manifest(draft, [machine], graphs, final=False)
        return SavedModel(draft.folder, model, machine.data, None, mmap=True)

    def _inputs(self, graphs: Sequence[Captured], free: Sequence[Axis]) -> list[Input]:
        if any(graph.updated != graphs[0].updated for graph in graphs):
            raise InputError("the model cannot be saved: which inputs it updates in place depends on their sizes")
        return [
            Input(
                name,
                str(x.dtype).removeprefix("torch."),
                [None if (place, axis) in free else n for axis, n in enumerate(x.shape)],
                place in graphs[0].updated,
            )
            for place, (name, x) in enumerate(zip(self.example.names, self.example.tensors, strict=True))
        ]

    def _manifest(
        self, draft: writing.Draft, machines: Sequence[Machine], graphs: Sequence[Captured], final: bool = True
    ) -> dict[str, Any]:
        # An axis that every graph fixes at the example's extent is not free after all.
        free = [a for a in self.free if not final or any(g.extents[a] != self.example.extent(a) for g in graphs)]
        if self._explicit and (fixed := set(self.free) - set(free)):
            raise InputError(
                f"dynamic names {self.example.axis_name(min(fixed))}, but the model's graph is for one size of it"
            )
        return {
            "name": self._source["model"] or self._source["class"],
            "source": self._source,
            "parameters": self.example.parameters,
            "arguments": list(self.example.arguments.items()),
            "optional": self.example.optional,
            "inputs": self._inputs(graphs, free),
            "labels": _labels(self.example.model),
            "task": self._task,
            "generation": "its graphs are not checked yet",
            **writing.UNFINISHED,
            "launcher": draft.library(toolchain.launcher()),
            "openmp": draft.library(Path(openmp.path()), "openmp"),
            "machines": [machine.data for machine in machines],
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


def _wrong(fault: str, tensors: Sequence[torch.Tensor]) -> Error:
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
    return Error(f"the model was not saved, since it fails its check on inputs of shape {shapes}: {fault}")


def _warn(machines: Sequence[Machine], db: Path) -> None:
    graphs = machines[0].data["graphs"] + machines[0].data["steps"]
    steps, when = (
        (step for graph in graphs for step in graph["steps"]),
        " at some small sizes" * (not graphs[0]["operators"]),
    )
    if in_torch := {step["operator"]: step for step in steps if step["reason"]}:
        lines = [
            f"{name}{' in ' * bool(step['module'])}{step['module']} ({step['reason']})"
            for name, step in in_torch.items()
        ]
        warnings.warn(f"the saved model needs torch{when}, for {'; '.join(lines)}", stacklevel=4)
    for machine in machines:
        if names := list(machine.untuned):
            shown = ", ".join(names[:_NAMES_SHOWN]) + ", …" * (len(names) > _NAMES_SHOWN)
            lacks = f"{db} has no record for {machine.data['hardware']} of {text.count(len(names), 'layer')}"
            warnings.warn(
                f"{lacks}, so the saved model has default schedules for {shown}; tune it first, or for longer",
                stacklevel=4,
            )
