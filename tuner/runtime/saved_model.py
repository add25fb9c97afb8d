"""`load_model`: a saved model, ready to answer."""

from __future__ import annotations

import functools
import importlib
import operator
import os
import sys
import warnings
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright import digests
from tilewright.errors import InputError, NotTuned
from tilewright.runtime import loader
from tilewright.runtime.generation import loop
from tilewright.runtime.generation.decoder import Decoder
from tilewright.runtime.plan.executor import StepFailed
from tilewright.runtime.saved import folder as folders
from tilewright.runtime.saved import numpy_arrays, structures, weights
from tilewright.runtime.saved.graph import SavedGraph, Shapes, import_torch
from tilewright.runtime.saved.inputs import Input, Signature, is_torch
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.shortcuts import Shortcuts
from tilewright.runtime.saved.weights import Constant
from tilewright.runtime.text.sentences import Sentences
from tilewright.search_space import hardware

_REMEMBERED_SHAPES = 1024
_MOST_THREADS = 4096
_FAILURES = {1: "an index is out of range", 2: "an integer is divided by zero"}


def load_model(path: str | os.PathLike[str], threads: int | None = None, mmap: bool = False) -> SavedModel:
    """Open a folder that `save_model` wrote. It needs NumPy alone, and never traces, compiles or tunes.

    Args:
        threads: The most for each call. Default: torch's count if torch is imported, or else the count that the model
            was tuned for, as far as the process has CPUs.
        mmap: Map the weights, so that processes share their memory. Their file must then be left alone. By default
            they are read, and the model keeps its answers whatever happens to its files.
    """
    if threads is not None and (
        type(threads) is bool or not hasattr(threads, "__index__") or not 0 < threads <= _MOST_THREADS
    ):
        raise InputError(f"threads must be an integer from 1 to {_MOST_THREADS}, not {threads!r}")
    if not isinstance(mmap, bool):
        raise InputError(f"mmap must be True or False, not {mmap!r}")
    folder = folders.path_of("path", path)
    served = folders.load(
        folder, lambda data: SavedModel(folder, data, _machine(folder, data), threads and int(threads), mmap)
    )
    here = hardware.detect()
    if served.hardware != (host := f"{here.model}, {here.isa}"):
        warnings.warn(f"{folder} was tuned for {served.hardware}, not for {host}", stacklevel=2)
    return served


def _unpickled(folder: Path, threads: int | None, mmap: bool, identity: str) -> SavedModel:
    served = load_model(folder, threads, mmap)
    if served.identity != identity:
        raise InputError(f"{folder} no longer holds the model that was pickled; load the new one with load_model")
    return served


def _machine(folder: Path, data: dict[str, Any]) -> dict[str, Any]:
    """The part of the manifest that serves this CPU."""
    here = hardware.detect()
    host, machines = f"{here.model}, {here.isa}", data["machines"]
    if not (runnable := [machine for machine in machines if here.flags.issuperset(machine["flags"])]):
        fewest = min((set(machine["flags"]) - here.flags for machine in machines), key=len)
        lacking = ", ".join(sorted(fewest))
        built = " and ".join(machine["hardware"] for machine in machines)
        raise NotTuned(f"{folder} was built for {built}, and this CPU lacks {lacking}")
    machine = min(runnable, key=lambda machine: (machine["hardware"] != host, -len(machine["flags"])))
    return dict(machine)


class SavedModel:
    """Made by `tilewright.load_model`. It is called like the model, from any number of threads.

    Attributes:
        inputs: Each tensor that it takes, with `name`, `dtype` and `shape`, in which None is a free axis.
        hardware: The CPU that its kernels were tuned for.
        threads: The most that a call uses, or None while that follows torch.
        labels: The name of each class, by its index, or None if the model has none.
        files: The content of its tokenizer's and its processor's files, by their names.
        task: The settings of `encode` or `predict`, or None if it has neither.
    """

    def __init__(
        self, folder: Path, data: dict[str, Any], machine: dict[str, Any], threads: int | None, mmap: bool
    ) -> None:
        self._data, self._machine, self._mmap = data, machine, mmap
        self.files: Mapping[str, bytes] = folders.files(folder, data["files"])
        self.labels: dict[int, str] | None = dict(data["labels"]) if data["labels"] else None
        self.task: Mapping[str, Any] | None = data["task"]
        self.path, self.name, self.hardware = folder, data["name"], machine["hardware"]
        self.inputs = [Input(name, dtype, tuple(shape), updated) for name, dtype, shape, updated in data["inputs"]]
        self._signature = Signature(data["parameters"], dict(data["arguments"]), data["optional"], self.inputs)
        self._updated = [place for place, each in enumerate(self.inputs) if each.updated]
        for graph in (*machine["graphs"][:1], *machine["steps"]):
            if graph["operators"]:  # now, so that its OpenMP runtime is the one
                import_torch(graph)
        self._openmp = loader.open_openmp(folders.library(folder, data["openmp"]))
        launcher = loader.open_launcher(folders.library(folder, data["launcher"]), for_torch=False)
        self._launcher, self._thread_count, self._asked = launcher, launcher.thread_count, threads
        if threads is None and "torch" not in sys.modules:
            threads = min(machine["threads"], hardware.detect().cores, self._openmp.omp_get_max_threads())
        self.threads = threads
        kernels = [
            [(size, launcher.open_kernel(folders.library(folder, name))) for size, name in variants]
            for variants in machine["kernels"]
        ]
        constants = [Constant(*fields) for fields in machine["constants"]]
        content = self._load_weights(constants)
        self._opened = lambda graph: SavedGraph(graph, kernels, launcher.replay, content, constants)
        self._generation = data["generation"]
        self._known: dict[Shapes, tuple[SavedGraph, array[int]]] = {}
        self._shortcuts = Shortcuts(launcher, self._signature, self._general, threads)
        self._call = self._shortcuts.call

    def _load_weights(self, constants: Sequence[Constant]) -> Array:
        path, checksums = self.path / self._data["weights"], self._data["checksums"]
        threads = self._asked or hardware.detect().cores
        if not self._mmap:
            return weights.read(path, checksums, constants, threads)
        graphs = (*self._machine["graphs"], *self._machine["steps"])
        packed = {constants[n] for graph in graphs for n in graph["constants"][: graph["packed"]]}
        return weights.mapped(path, checksums, constants, packed, threads)

    @functools.cached_property
    def identity(self) -> str:
        """A digest of all that decides the model's answers."""
        return digests.of_json([self._data, {name: digests.of_bytes(content) for name, content in self.files.items()}])

    @functools.cached_property
    def graphs(self) -> list[SavedGraph]:
        return list(map(self._opened, self._machine["graphs"]))

    @functools.cached_property
    def decoder(self) -> Decoder:
        if isinstance(self._generation, str):
            raise InputError(f"{self.name} was saved without generate: {self._generation}")
        graphs = list(map(self._opened, self._machine["steps"]))
        replay, threads = self._launcher.replay_in_team, self.threads or 0
        # Models with equal weights compute other keys if they differ in a setting, such as a norm's epsilon.
        owner = digests.of_json([self._data["weights"], self._machine])
        return Decoder(self._generation, owner, graphs, self._execute, lambda tape, at: replay(tape, at, threads))

    def generate(self, input_ids: Any = None, attention_mask: Any = None, **options: Any) -> Any:
        """The prompt and its continuation, as from transformers' `generate`, whose options of these names it takes:
        max_new_tokens, max_length, min_new_tokens, do_sample, temperature, top_k, top_p, min_p, repetition_penalty,
        suppress_tokens, eos_token_id, pad_token_id, streamer, return_dict_in_generate, output_logits, and
        past_key_values or cache. `seed` fixes what is sampled."""
        return loop.generate(self.decoder, input_ids, attention_mask, options)

    @functools.cached_property
    def _sentences(self) -> Sentences:
        return Sentences(self, self.inputs, self.files, self.task)

    def encode(self, inputs: Any, **options: Any) -> Any:
        """Return the vectors of a text or of a list of texts, as `SentenceTransformer.encode` does."""
        return self._sentences.encode(inputs, **options)

    def predict(self, inputs: Any, **options: Any) -> Any:
        """Return the scores of a pair of texts or of a list of pairs, as `CrossEncoder.predict` does."""
        return self._sentences.predict(inputs, **options)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{each.name}: {each.dtype}{each}" for each in self.inputs)
        return f"<SavedModel {self.name}: {inputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as its folder. Unpickling raises an error if that holds another model by then."""
        return _unpickled, (self.path, self._asked, self._mmap, self.identity)

    # NumPy arrays in give NumPy arrays out, and torch tensors give torch tensors. It is native: see shortcuts.py.
    __call__: Any = property(operator.attrgetter("_call"))

    def _general(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self._signature.tensors(args, kwargs))

    def run(self, given: Sequence[Any], graph: SavedGraph | None = None) -> Any:
        """On the tensors in the order of `inputs`. A `graph` runs even at sizes of 1 that it was not checked at."""
        if (tensors := self._signature.as_numpy(given)) is None:
            tensors = self._signature.as_torch(given)
        shapes = tuple([tensor.shape for tensor in tensors])
        graph, numbers = (graph, graph.numbers(shapes)) if graph else self._known.get(shapes) or self._find(shapes)
        assert numbers is not None
        if graph.data["operators"] and not is_torch(tensors[0]):
            import_torch(graph.data)
            tensors = self._signature.as_torch(given)
        if self._updated:
            self._signature.check_updated(given)
        in_torch, results = is_torch(tensors[0]), self._execute(graph, tensors, numbers)
        converted = graph.halves and not in_torch
        if shapes in self._known and not (self._updated or converted) and all(map(operator.is_, tensors, given)):
            self._shortcuts.add(graph.executor, numbers, graph.table, graph.data["result"], tensors, results)
        for place in graph.borrowed:
            results[place] = results[place].clone() if in_torch else results[place].copy()
        if in_torch and not any(map(is_torch, given)):
            results = list(map(_to_numpy, results))
        for place in () if in_torch else graph.halves:
            results[place] = numpy_arrays.widened(results[place])
        for place in reversed(self._updated):  # only now, so a call that fails changes nothing
            _assign(given[place], results.pop())
        return structures.rebuilt(graph.data["result"], results)

    def _execute(self, graph: SavedGraph, tensors: Sequence[Any], numbers: array[int]) -> list[Any]:
        in_torch = is_torch(tensors[0])
        arrays: Any = importlib.import_module("tilewright.runtime.torch_arrays") if in_torch else numpy_arrays
        before = self.threads and self._thread_count()
        try:
            if before != self.threads:  # OpenMP keeps a count for each calling thread
                self._openmp.omp_set_num_threads(self.threads)
            return graph.executor.run(tensors, numbers, graph.table, graph.constants[in_torch], arrays)
        except StepFailed as failure:
            step = graph.data["steps"][failure.step.timer]
            where = f"{_FAILURES.get(failure.kind)} in {step['module'] or step['operator']}"
            raise InputError(f"{where}: check the values of {' and '.join(step['inputs']) or 'the inputs'}") from None
        finally:
            if before != self.threads:
                self._openmp.omp_set_num_threads(before)

    def _find(self, shapes: Shapes) -> tuple[SavedGraph, array[int]]:
        self._signature.check_shapes(shapes)
        ones = axes_of_one(self.inputs, shapes)
        for graph in self.graphs:
            if ones in graph.data["ones"] and (numbers := graph.numbers(shapes)) is not None:
                if len(self._known) >= _REMEMBERED_SHAPES:
                    self._known.clear()
                self._known[shapes] = graph, numbers
                return graph, numbers
        given = [
            f"{each.name} has shape {tuple(shape)}"
            for each, shape in zip(self.inputs, shapes, strict=True)
            if None in each.shape
        ]
        broken = self.graphs[0].broken_limits(shapes)
        cause = f"was saved for {broken[0]}" if broken else "does not run at these sizes"
        raise InputError(f"{', '.join(given)}, but the model {cause}")


def axes_of_one(inputs: Sequence[Input], shapes: Shapes) -> list[list[int]]:
    """The free axes of extent 1. torch traces as if there were none, so a graph is checked for each such set."""
    pairs = enumerate(zip(inputs, shapes, strict=True))
    return [
        [n, axis]
        for n, (each, shape) in pairs
        for axis, fixed in enumerate(each.shape)
        if fixed is None and shape[axis] == 1
    ]


def _to_numpy(result: Any) -> Any:
    if not is_torch(result):
        return result
    return (result.float() if str(result.dtype) == "torch.bfloat16" else result).numpy(force=True)


def _assign(target: Any, source: Any) -> None:
    if is_torch(target):
        with sys.modules["torch"].inference_mode(target.is_inference()):
            target.detach().copy_(source)
    else:
        target[...] = _to_numpy(source)
