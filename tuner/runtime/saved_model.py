"""`load_model` opens a saved model, and returns an object that runs it."""

from __future__ import annotations

import functools
import operator
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright import digests
from tilewright.errors import InputError, NotTuned
from tilewright.runtime import loader
from tilewright.runtime.generation import loop
from tilewright.runtime.generation.cache import CacheOwner
from tilewright.runtime.generation.decoder import Decoder
from tilewright.runtime.saved import folder as folders
from tilewright.runtime.saved import weights
from tilewright.runtime.saved.description import FORWARD, STEP, GraphData, ModelDescription, TargetData, graphs_of
from tilewright.runtime.saved.direct_call import DirectCall
from tilewright.runtime.saved.entry_points import EntryPoint
from tilewright.runtime.saved.graph import SavedGraph, import_torch
from tilewright.runtime.saved.inputs import Signature, Tensor
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.state import State
from tilewright.runtime.saved.weights import Constant
from tilewright.runtime.text.sentences import Floats, Sentences
from tilewright.search_space import hardware

_MOST_THREADS = 4096


def load_model(path: str | os.PathLike[str], threads: int | None = None, mmap: bool = False) -> SavedModel:
    """Open a folder that `save_model` wrote. It needs NumPy alone, and never traces, compiles or tunes.

    Args:
        threads: The most threads for each call. Default: torch's count if torch is imported, or else the count that
            the model was tuned for, as far as the process has CPUs.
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
    limit = None if threads is None else int(threads)

    def open_model(description: ModelDescription) -> SavedModel:
        return SavedModel(folder, description, _target_for_this_cpu(folder, description), limit, mmap)

    served = folders.load(folder, open_model)
    here = hardware.detect()
    host = f"{here.model}, {here.isa}"
    if served.hardware != host:
        warnings.warn(f"{folder} was tuned for {served.hardware}, not for {host}", stacklevel=2)
    return served


def _unpickled(folder: Path, threads: int | None, mmap: bool, identity: str) -> SavedModel:
    """Load a pickled model from its folder, which must still hold the same model."""
    served = load_model(folder, threads, mmap)
    if served.identity != identity:
        raise InputError(f"{folder} no longer holds the model that was pickled; load the new one with load_model")
    return served


def _target_for_this_cpu(folder: Path, description: ModelDescription) -> TargetData:
    """Return the variant that was tuned for this CPU, or else the one with the most instructions that runs here."""
    here = hardware.detect()
    host, targets = f"{here.model}, {here.isa}", description["targets"]
    runnable = [target for target in targets if here.flags.issuperset(target["flags"])]
    if not runnable:
        lacking = min((set(target["flags"]) - here.flags for target in targets), key=len)
        built_for = " and ".join(target["hardware"] for target in targets)
        raise NotTuned(f"{folder} was built for {built_for}, and this CPU lacks {', '.join(sorted(lacking))}")
    return min(runnable, key=lambda target: (target["hardware"] != host, -len(target["flags"])))


class SavedModel:
    """A saved model that `tilewright.load_model` has opened. It is called like the model, from any number of threads.

    Attributes:
        inputs: The tensors of a call, each with `name`, `dtype` and `shape`. None in a shape marks a free axis.
        entry_points: The ways to call the model, by their names. A plain call is "forward".
        hardware: The CPU that the kernels were tuned for.
        threads: The most threads that a call uses, or None while that follows torch.
        labels: The name of each class, by its index, or None if the model has none.
        files: The content of the tokenizer's and the processor's files, by their names.
        task: The settings of `encode` or `predict`, or None if the model has neither.
    """

    def __init__(
        self, folder: Path, description: ModelDescription, target: TargetData, threads: int | None, mmap: bool
    ) -> None:
        """Load the target's libraries and weights, settle the number of threads, and set up the entry points."""
        self._description, self._target, self._asked_threads, self._mmap = description, target, threads, mmap
        self.path, self.name, self.hardware = folder, description["name"], target["hardware"]
        self.files: Mapping[str, bytes] = folders.files(folder, description["files"])
        self.labels = dict(description["labels"]) if description["labels"] else None
        self.task = description["task"]
        # If torch is needed, it comes first, so that the kernels use its OpenMP runtime. The further graphs of
        # `forward` are for unusual sizes, and do not keep a model from loading without torch.
        for name, graphs in target["graphs"].items():
            for graph in graphs[:1] if name == FORWARD else graphs:
                if graph["operators"]:
                    import_torch(graph)
        openmp = loader.open_openmp(folders.library(folder, description["openmp"]))
        launcher = loader.open_launcher(folders.library(folder, description["launcher"]), for_torch=False)
        if threads is None and "torch" not in sys.modules:
            threads = min(target["threads"], hardware.detect().cores, openmp.omp_get_max_threads())
        self.threads = threads
        kernels = [
            [(size, launcher.open_kernel(folders.library(folder, name))) for size, name in variants]
            for variants in target["kernels"]
        ]
        constants = [Constant(*fields) for fields in target["constants"]]
        content, cpu = self._load_weights(constants), launcher.cpu(threads)

        def open_graph(graph: GraphData) -> SavedGraph:
            return SavedGraph(graph, kernels, cpu, content, constants)

        self.entry_points = {
            name: EntryPoint(name, data, description["state"], target["graphs"].get(name, ()), open_graph)
            for name, data in description["entry_points"].items()
        }
        self._forward = self.entry_points[FORWARD]
        self.inputs = self._forward.inputs
        signature = description["signature"]
        self._signature = Signature(
            signature["parameters"], dict(signature["arguments"]), signature["optional"], len(self.inputs)
        )
        self._forward.direct_call = DirectCall(launcher, self._signature, self.inputs, self._checked_call)
        self._call = self._forward.direct_call.call

    def _load_weights(self, constants: Sequence[Constant]) -> Array:
        path, checksums = self.path / self._description["weights"], self._description["checksums"]
        threads = self._asked_threads or hardware.detect().cores
        if not self._mmap:
            return weights.read(path, checksums, constants, threads)
        graphs = graphs_of(self._target)
        packed = {constants[index] for graph in graphs for index in graph["constants"][: graph["packed"]]}
        return weights.mapped(path, checksums, constants, packed, threads)

    @functools.cached_property
    def identity(self) -> str:
        """A digest of all that decides the model's answers."""
        files = {name: digests.of_bytes(content) for name, content in self.files.items()}
        return digests.of_json([self._description, files])

    def new_state(self, batch: int) -> State:
        """Return the empty state for a batch of sequences, which the entry points then take."""
        return State(self._description["state"], batch)

    @functools.cached_property
    def decoder(self) -> Decoder:
        """The decoder behind `generate`. Reading this raises an error if the model has no `generate`."""
        description = self._description
        if description["generation"] is None:
            raise InputError(f"{self.name} was saved without generate: {description['omitted']['generate']}")
        # One graph of `step` shows all that the model computes, and all graphs would take several milliseconds.
        target = self._target
        computation = digests.of_json([target["kernels"], target["constants"], target["graphs"][STEP][0]])
        owner = CacheOwner(description["weights"], computation)
        return Decoder(description["generation"], owner, self.entry_points, description["state"])

    def generate(self, input_ids: object = None, attention_mask: object = None, **options: object) -> Any:
        """Return the prompt and its continuation, as transformers' `generate` does.

        It takes transformers' options max_new_tokens, max_length, min_new_tokens, do_sample, temperature, top_k, top_p,
        min_p, repetition_penalty, suppress_tokens, eos_token_id, pad_token_id, streamer, return_dict_in_generate,
        output_logits, and past_key_values or cache. `seed` fixes what is sampled.
        """
        return loop.generate(self.decoder, input_ids, attention_mask, options)

    @functools.cached_property
    def _sentences(self) -> Sentences:
        return Sentences(self, {tensor.name: tensor.shape for tensor in self.inputs}, self.files, self.task)

    def encode(self, inputs: str | Iterable[str], **options: Any) -> Floats:
        """Return the vectors of a text or of a list of texts, as `SentenceTransformer.encode` does."""
        return self._sentences.encode(inputs, **options)

    def predict(self, inputs: Sequence[str] | Iterable[Sequence[str]], **options: Any) -> Floats:
        """Return the scores of a pair of texts or of a list of pairs, as `CrossEncoder.predict` does."""
        return self._sentences.predict(inputs, **options)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{tensor.name}: {tensor.dtype}{tensor}" for tensor in self.inputs)
        return f"<SavedModel {self.name}: {inputs}>"

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the model as its path. Unpickling raises an error if that folder holds another model by then."""
        return _unpickled, (self.path, self._asked_threads, self._mmap, self.identity)

    # NumPy arrays in give NumPy arrays out, and torch tensors give torch tensors. direct_call.py makes this function.
    __call__: Any = property(operator.attrgetter("_call"))

    def _checked_call(self, /, *args: object, **kwargs: object) -> object:
        return self.run(self._signature.tensors(args, kwargs))

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """Call the model on tensors in the order of `inputs`."""
        return self._forward.run(tensors)
