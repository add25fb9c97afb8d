"""This module loads the model that a command names: from Hugging Face, a folder, or a .gguf or .pt2 file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from tilewright.errors import InputError
from tilewright.quantization.recipe import Recipe

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedModel

    from tilewright.models.sources.preprocessors import Processor
    from tilewright.models.sources.repository import Repository
    from tilewright.models.sources.sentence_models import TextTask
    from tilewright.quantization.report import Report
    from tilewright.runtime.text.sentences import Task


@dataclass(frozen=True)
class Loaded:
    """This class holds a model that has been loaded, with an example call.

    Attributes:
        module: The model. It may be a model of transformers, a sentence model or an exported program's module.
        args: The example call's positional arguments.
        kwargs: The example call's keyword arguments.
        preprocessor: The model's tokenizer, image processor or feature extractor, if it has one.
        recipe: The recipe by which the model was quantised after it had loaded, if it was.
        report: The report on that quantisation.
        files: The tokenizer's, the chat template's and the processor's files, which a saved model keeps.
        task: The settings of `encode` or `predict`, as JSON data.
    """

    module: PreTrainedModel | Module
    args: tuple[object, ...]
    kwargs: dict[str, Any]
    preprocessor: Processor | None = None
    recipe: Recipe | None = None
    report: Report | None = None
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    task: Task | None = None


def recipe_of(
    quantize: str | None,
    group_size: int | None,
    activations: str | None,
    calibration: str | None = None,
    max_error: float | None = None,
    embeddings: str | None = "float",
) -> Recipe | None:
    """Return the recipe that a command's options ask for, or None without --quantize."""
    if group_size is not None and quantize is None:
        raise InputError("--group-size needs --quantize")
    if embeddings not in (None, "float") and quantize is None:
        raise InputError("--embeddings needs --quantize")
    if max_error is not None and calibration is None:
        raise InputError("--max-error needs --calibration")
    if calibration is not None and quantize is None:
        raise InputError("--calibration needs --quantize")
    if quantize is None:
        return None
    recipe = Recipe.of(
        quantize,
        group_size,
        activations=activations,
        embeddings=None if embeddings == "float" else embeddings or "int8",
        calibrated=calibration is not None,
        max_error=max_error,
    )
    # Calibrated int8 weights get int8 activations, unless the user asks for others.
    with_int8_activations = dataclasses.replace(recipe, activations=activations or "int8")
    return with_int8_activations if with_int8_activations.has_fixed_steps else recipe


@dataclass(frozen=True)
class Source:
    """A source says which model a command takes, and how it is converted.

    A saved model keeps these fields, so that `bench-model` finds its original.

    Attributes:
        model: A name on the Hub, or the path of a folder or a file.
        dtype: The float dtype that the user asked for, in the user's spelling.
        recipe: The recipe by which the model is quantised after it has loaded, if it is.
        activations: The dtype that an already quantised model's low-bit layers round their inputs to.
        head: True to keep the head for the model's task, and False to take the model under it.
        image_size: The side of an image model's example input. By default, its processor decides.
        calibration: The path of the inputs that a calibrated recipe is fitted to.
        autocast: True if the weights stay in float32, and the model runs under autocast to bfloat16.
    """

    model: str
    dtype: str | None = None
    recipe: Recipe | None = None
    activations: str | None = None
    head: bool = True
    image_size: int | None = None
    calibration: str | None = None
    autocast: bool = False

    def precision(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which the model runs."""
        import torch

        return torch.autocast("cpu", torch.bfloat16, enabled=self.autocast)

    def in_float32(self) -> Source:
        """Return the source of the same model in float32, with no quantisation."""
        return Source(self.model, head=self.head, image_size=self.image_size)

    @property
    def name(self) -> str:
        """The model's name in the records."""
        weights = self.recipe.weights.dtype if self.recipe else None
        variants = ", ".join(filter(None, [self.dtype, weights, None if self.head else "no head"]))
        return f"{self.model} ({variants})" if variants else self.model

    def fields(self, loaded: Loaded) -> dict[str, object]:
        """Return the fields as JSON data, with absolute paths and the recipe that the loaded model was given."""
        paths = {"model": self.model, "calibration": self.calibration}
        absolute = {name: str(Path(path).absolute()) for name, path in paths.items() if path and Path(path).exists()}
        return vars(self) | absolute | {"recipe": loaded.recipe.to_dict() if loaded.recipe else None}

    def load(self, db: Path, length: int, *, one_call: bool) -> Loaded:
        """Load the model, and make up inputs of at most `length` tokens for it.

        Args:
            db: The records that low-bit layers take their kernels from.
            one_call: True if the model is to be saved as a single call. It then gets its sentence-transformers modules,
                and an encoder-decoder model is reduced to its encoder.
        """
        from tilewright.cli import samples
        from tilewright.models.sources import hugging_face, preprocessors

        path = Path(self.model)
        if _is_exported(path):
            if self.dtype or self.recipe or self.activations or self.image_size or not self.head:
                raise InputError(
                    "a .pt2 file is taken as it is, with no --dtype, --quantize or other option that changes the model"
                )
            return _load_exported(path)
        if self.calibration is not None:  # a file that cannot be read is named before the model loads
            samples.read(Path(self.calibration))
        load_module = self._from_gguf if _is_gguf(path) else self._from_repository
        module, preprocessor, task = load_module(db, one_call)
        processor = preprocessor.processor
        image_size: int | tuple[int, ...] | None = self.image_size
        if image_size is None and processor is not None and module.main_input_name == "pixel_values":
            image_size = preprocessors.image_size(processor, getattr(module.config, "num_channels", 3))
        inputs = hugging_face.example_inputs(module, length, getattr(processor, "model_input_names", None), image_size)
        loaded = Loaded(module, (), inputs, processor, files=preprocessor.files, task=task)
        return self._quantize(loaded, self.recipe, db) if self.recipe else loaded

    @property
    def _dtype_name(self) -> str | None:
        """The canonical name of `dtype`. Reading it raises an error if that is not a float dtype."""
        from tilewright.search_space.arguments import one_of
        from tilewright.search_space.specs import FLOATS
        from tilewright.workloads.fields import dtype_name

        return one_of("--dtype", dtype_name(self.dtype), FLOATS) if self.dtype else None

    def _from_gguf(self, db: Path, one_call: bool) -> TextTask:
        """Load a GGUF file, whose weights stay quantised."""
        from tilewright.models.sources import preprocessors
        from tilewright.models.sources.sentence_models import TextTask
        from tilewright.quantization.checkpoints import folders
        from tilewright.quantization.checkpoints.gguf import reading

        # Tuning alone reads no text, so it also takes a file whose tokenizer cannot be reproduced.
        preprocessor = preprocessors.from_tokenizer_files(reading.tokenizer_files(Path(self.model)) if one_call else {})
        # The default is int8, since llama.cpp rounds the inputs of these layers too.
        module = folders.load_quantized(
            self.model, dtype=self._dtype_name, activations=self.activations or "int8", db=db
        )
        return TextTask(module if self.head else module.base_model, preprocessor, None)

    def _from_repository(self, db: Path, one_call: bool) -> TextTask:
        """Load a model and its preprocessor from a folder or from the Hub."""
        from tilewright.models.sources import hugging_face, preprocessors
        from tilewright.models.sources.sentence_models import SentenceFolder, TextTask

        repository = _repository(self.model)
        sentences = SentenceFolder.read(repository)
        has_head = self.head and not sentences.embeds
        module = self._transformer(repository, sentences.subfolder, has_head, db)
        preprocessor = preprocessors.load(repository, sentences.subfolder, module)
        if not one_call:
            return TextTask(module, preprocessor, None)
        if self.head and (completed := sentences.complete(module, preprocessor)).task is not None:
            return completed
        if hugging_face.needs_decoder_inputs(module):
            warnings.warn(f"{self.model} has an encoder and a decoder, and this takes its encoder", stacklevel=1)
            module = module.get_encoder()
        return TextTask(module, preprocessor, None)

    def _transformer(self, repository: Repository, subfolder: str, has_head: bool, db: Path) -> PreTrainedModel:
        """Load the transformers model itself. A quantised checkpoint goes through Tilewright's own readers."""
        import torch

        from tilewright.models.sources import whole_model
        from tilewright.quantization.checkpoints import files, folders, own_format

        whole_model.refuse_adapter(repository, subfolder)
        folder, dtype = repository.folder / subfolder, self._dtype_name
        if not files.is_quantized(folder):
            if self.activations and not self.recipe:
                raise InputError("--activations needs --quantize, or a quantised model")
            weight_dtype = getattr(torch, "float32" if self.autocast or dtype is None else dtype)
            return whole_model.load(repository, subfolder, weight_dtype, has_head)
        if not (folder / own_format.FILE_NAME).exists():
            files.foreign_settings(folder)  # a format that cannot be read is refused before its weights are fetched
        repository.fetch(str(PurePosixPath(subfolder, "*.safetensors")))
        module = folders.load_quantized(folder, dtype=dtype, activations=self.activations, db=db)
        return module if has_head else module.base_model

    def _quantize(self, loaded: Loaded, recipe: Recipe, db: Path) -> Loaded:
        """Quantise the loaded model in place, and return it with the recipe that applied and the report."""
        from tilewright.cli import samples
        from tilewright.models.sources import hugging_face
        from tilewright.quantization import flow

        module, batches = loaded.module, None
        if self.calibration is not None:
            batches = samples.batches(Path(self.calibration), module, loaded.preprocessor, loaded.kwargs)
        if recipe.embeddings and (not hugging_face.generates(module) or is_quantized(self.model)):
            recipe = dataclasses.replace(recipe, embeddings=None)
        with self.precision(), contextlib.ExitStack() as hooks:
            task = loaded.task
            if task and task["method"] == "encode":  # an embedding model's error is measured on its vectors alone
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: output[task["output"]]))
            return dataclasses.replace(loaded, recipe=recipe, report=flow.apply_recipe(module, recipe, batches, db))


def is_quantized(model: str) -> bool:
    """Tell whether the weights of the model that a command names are quantised already."""
    from tilewright.models.sources.sentence_models import SentenceFolder
    from tilewright.quantization.checkpoints import files

    path = Path(model)
    if _is_gguf(path):
        return True
    if _is_exported(path):
        return False
    repository = _repository(model)
    return files.is_quantized(repository.folder / SentenceFolder.read(repository).subfolder)


@functools.cache
def _repository(model: str) -> Repository:
    """Open a model's files. A command asks the Hub once, so that all its steps see one revision."""
    from tilewright.models.sources.repository import Repository

    return Repository(model)


def _is_gguf(path: Path) -> bool:
    from tilewright.quantization.checkpoints import files

    return files.is_gguf(path)


def _is_exported(path: Path) -> bool:
    """Tell whether to read the path as an exported program. Every file that is not GGUF is tried as one."""
    return path.suffix.lower() == ".pt2" or (path.is_file() and not _is_gguf(path))


def _load_exported(path: Path) -> Loaded:
    """Load a .pt2 file, with the example inputs that it was exported with."""
    import torch

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .pt2 file from torch.export.save")
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # torch's reader fails in many ways
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {path}: {first_line}") from None
    if program.example_inputs is None:
        raise InputError(f"{path} has no example inputs; give some to tilewright.tune_model")
    return Loaded(program.module(), *program.example_inputs)
