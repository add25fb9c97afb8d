"""Loads the model that a command names: from Hugging Face, from a folder, or from a .gguf or .pt2 file."""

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
    from tilewright.models.sources.repository import Repository
    from tilewright.models.sources.sentence_models import TextTask
    from tilewright.quantization.report import Report
    from tilewright.runtime.text.sentences import Task


@dataclass(frozen=True)
class Loaded:
    """A model with an example call.

    Attributes:
        preprocessor: Its tokenizer, image processor or feature extractor, if it has one.
        recipe: How it was quantised after it had loaded, if it was.
        report: What that did.
        files: The tokenizer's, the chat template's and the processor's files, which a saved model keeps.
        task: The settings of `encode` or `predict`, as JSON data.
    """

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    preprocessor: Any = None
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
    in_int8 = dataclasses.replace(recipe, activations=activations or "int8")
    return in_int8 if in_int8.has_fixed_steps else recipe


@dataclass(frozen=True)
class Source:
    """A source says which model a command takes, and how it is converted.

    A saved model keeps these fields, so that `bench-model` finds its original.

    Attributes:
        recipe: How the model is quantised after it has loaded, if it is.
        activations: The type that the low-bit layers of a model that is quantised already round their inputs to.
        calibration: The path of the inputs that a calibrated recipe is fitted to.
        autocast: The model stays in float32, and runs under autocast to `dtype`.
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
            one_call: The model is to be saved. It then gets its sentence-transformers modules, and one that generates
                from an encoder's results gives that encoder.
        """
        from tilewright.cli import samples
        from tilewright.models.sources import hugging_face, preprocessors

        path = Path(self.model)
        if _is_exported(path):
            if self.dtype or self.recipe or self.activations or self.image_size or not self.head:
                raise InputError(
                    "a .pt2 file is taken as it is, with no --dtype, --quantize or other option that changes the model"
                )
            return Loaded(*_exported(path))
        if self.calibration is not None:  # a file that cannot be read is named before the model loads
            samples.read(Path(self.calibration))
        read = self._from_gguf if _is_gguf(path) else self._from_repository
        module, preprocessor, task = read(db, one_call)
        prepare = preprocessor.prepare
        image_size: int | tuple[int, ...] | None = self.image_size
        if image_size is None and prepare is not None and module.main_input_name == "pixel_values":
            image_size = preprocessors.image_size(prepare, getattr(module.config, "num_channels", 3))
        inputs = hugging_face.example_inputs(module, length, getattr(prepare, "model_input_names", None), image_size)
        loaded = Loaded(module, (), inputs, prepare, files=preprocessor.files, task=task)
        return self._quantize(loaded, self.recipe, db) if self.recipe else loaded

    @property
    def _dtype_name(self) -> str | None:
        from tilewright.search_space.arguments import one_of
        from tilewright.search_space.specs import FLOATS
        from tilewright.workloads.fields import dtype_name

        return one_of("--dtype", dtype_name(self.dtype), FLOATS) if self.dtype else None

    def _from_gguf(self, db: Path, one_call: bool) -> TextTask:
        from tilewright.models.sources import preprocessors
        from tilewright.models.sources.sentence_models import TextTask
        from tilewright.quantization.checkpoints import folders
        from tilewright.quantization.checkpoints.gguf import reading

        # Tuning alone reads no text, so it also takes a file whose tokenizer cannot be reproduced.
        preprocessor = preprocessors.from_tokenizer_files(reading.tokenizer_files(Path(self.model)) if one_call else {})
        # llama.cpp rounds the inputs of these layers too.
        module = folders.load_quantized(
            self.model, dtype=self._dtype_name, activations=self.activations or "int8", db=db
        )
        return TextTask(module if self.head else module.base_model, preprocessor, None)

    def _from_repository(self, db: Path, one_call: bool) -> TextTask:
        from tilewright.models.sources import hugging_face, preprocessors
        from tilewright.models.sources.sentence_models import SentenceFolder, TextTask

        sentences = SentenceFolder.read(repository := _repository(self.model))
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

    def _transformer(self, repository: Repository, subfolder: str, has_head: bool, db: Path) -> Any:
        """Load the model of transformers, through our own readers if it is quantised."""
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
            if (task := loaded.task) and task["method"] == "encode":  # the error that counts is that of its vectors
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: output[task["output"]]))
            return dataclasses.replace(loaded, recipe=recipe, report=flow.apply_recipe(module, recipe, batches, db))


def is_quantized(model: str) -> bool:
    """Tell whether the weights of the model that a command names are quantised already."""
    from tilewright.models.sources.sentence_models import SentenceFolder
    from tilewright.quantization.checkpoints import files

    if _is_gguf(path := Path(model)) or _is_exported(path):
        return _is_gguf(path)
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
    return path.suffix.lower() == ".pt2" or (path.is_file() and not _is_gguf(path))


def _exported(path: Path) -> tuple[Any, ...]:
    import torch

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .pt2 file from torch.export.save")
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # torch's reader fails in many ways
        raise InputError(f"cannot load {path}: {str(error).strip().partition(chr(10))[0]}") from None
    if program.example_inputs is None:
        raise InputError(f"{path} has no example inputs; give some to tilewright.tune_model")
    return program.module(), *program.example_inputs
