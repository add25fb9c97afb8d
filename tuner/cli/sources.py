"""The model that a command names: from Hugging Face, from a folder, or from a .gguf or .pt2 file."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import InputError


@dataclass(frozen=True)
class Loaded:
    """A model with an example call.

    Attributes:
        files: The tokenizer's, the chat template's and the processor's files, which a saved model keeps.
        task: The settings of `encode` or `predict`, as JSON data.
    """

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    preprocessor: Any = None
    report: Any = None  # of its quantisation
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    task: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Source:
    """A saved model keeps these fields, so that `bench-model` finds its original."""

    model: str
    dtype: str | None = None
    quantize: str | None = None
    group_size: int | None = None
    activations: str | None = None
    head: bool = True
    image_size: int | None = None
    calibration: str | None = None
    max_error: float | None = None
    autocast: bool = False  # for `dtype`, in place of casting the model
    embeddings: str | None = "float"  # of a quantised language model. None: int8.

    def __post_init__(self) -> None:
        if self.group_size is not None and self.quantize is None:
            raise InputError("--group-size needs --quantize")
        if self.embeddings not in (None, "float") and self.quantize is None:
            raise InputError("--embeddings needs --quantize")
        if self.max_error is not None and self.calibration is None:
            raise InputError("--max-error needs --calibration")
        if self.calibration is not None and self.quantize is None:
            raise InputError("--calibration needs --quantize")

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the model runs."""
        import torch

        return torch.autocast("cpu", torch.bfloat16, enabled=self.autocast)

    def in_float32(self) -> Source:
        return Source(self.model, head=self.head, image_size=self.image_size)

    @property
    def name(self) -> str:
        """In the records."""
        variants = [self.dtype, self.quantize, None if self.head else "no head"]
        return self.model + f" ({', '.join(filter(None, variants))})" * any(variants)

    def fields(self) -> dict[str, Any]:
        paths = {"model": self.model, "calibration": self.calibration}
        found = {name: str(Path(path).absolute()) for name, path in paths.items() if path and Path(path).exists()}
        return dataclasses.asdict(self) | found

    def load(self, db: Path, length: int, *, one_call: bool) -> Loaded:
        """With made-up inputs of at most `length` tokens. For `one_call`, a model that generates from an encoder's
        results gives that encoder."""
        import torch

        from tilewright.checkpoints import files, folders
        from tilewright.cli import samples
        from tilewright.frontend import hugging_face, quantizing
        from tilewright.search_space.operators.base import FLOATS, one_of
        from tilewright.workloads.fields import dtype_name

        path, wanted = Path(self.model), self.dtype and one_of("--dtype", dtype_name(self.dtype), FLOATS)
        if path.suffix.lower() == ".pt2" or (path.is_file() and not files.is_gguf(path)):
            if self.dtype or self.quantize or self.activations or self.image_size or not self.head:
                raise InputError(
                    "a .pt2 file is taken as it is, with no --dtype, --quantize or other option that changes the model"
                )
            return Loaded(*_exported(path))
        if self.calibration is not None:  # a file that cannot be read is named before the model loads
            samples.read(Path(self.calibration))
        if files.is_quantized(path):
            # llama.cpp rounds the inputs of these layers too.
            activations = self.activations or ("int8" if files.is_gguf(path) else None)
            module = folders.load_quantized(path, dtype=wanted, activations=activations, db=db)
            module = module if self.head else module.base_model
        elif self.activations and not self.quantize:
            raise InputError("--activations needs --quantize, or a quantised model")
        else:
            module = hugging_face.pretrained(
                self.model, getattr(torch, "float32" if self.autocast or not wanted else wanted), self.head
            )
        if one_call and module.config.is_encoder_decoder and (module.can_generate() or module is module.base_model):
            warnings.warn(f"{self.model} has an encoder and a decoder, and this takes its encoder", stacklevel=1)
            module = module.get_encoder()
        preprocessor = hugging_face.preprocessor(self.model, module)
        names = getattr(preprocessor, "model_input_names", None)
        inputs, report = hugging_face.example_inputs(module, length, names, self.image_size), None
        if self.quantize:
            real = (
                None
                if self.calibration is None
                else samples.batches(Path(self.calibration), module, preprocessor, inputs)
            )
            options: Any = {"activations": self.activations, "db": db, "calibration": real, "max_error": self.max_error}
            if hugging_face.generates(module) and self.embeddings != "float" and not files.is_quantized(path):
                options["embeddings"] = self.embeddings or "int8"
            with self.precision():
                report = quantizing.quantize(module, self.quantize, self.group_size, **options)
        return Loaded(module, (), inputs, preprocessor, report)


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
