"""The model that a command names: from Hugging Face, from a folder or from a .pt2 file."""

from __future__ import annotations

import dataclasses
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import InputError


@dataclass(frozen=True)
class Loaded:
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    preprocessor: Any = None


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

    def __post_init__(self) -> None:
        if self.group_size is not None and self.quantize is None:
            raise InputError("--group-size needs --quantize")

    @property
    def name(self) -> str:
        """In the records."""
        variants = [self.dtype, self.quantize, None if self.head else "no head"]
        return self.model + f" ({', '.join(filter(None, variants))})" * any(variants)

    def fields(self) -> dict[str, Any]:
        path = Path(self.model)
        return dataclasses.asdict(self) | {"model": str(path.absolute()) if path.exists() else self.model}

    def load(self, db: Path, length: int, *, one_call: bool) -> Loaded:
        """With made-up inputs of at most `length` tokens. For `one_call`, a model that generates from an encoder's
        results gives that encoder."""
        import torch

        from tilewright.checkpoints import files, folders
        from tilewright.frontend import hugging_face, quantizing
        from tilewright.search_space.operators.base import FLOATS, one_of
        from tilewright.workloads.fields import dtype_name

        path, wanted = Path(self.model), self.dtype and one_of("--dtype", dtype_name(self.dtype), FLOATS)
        if path.suffix.lower() == ".pt2" or path.is_file():
            if self.dtype or self.quantize or self.activations or self.image_size or not self.head:
                raise InputError(
                    "a .pt2 file is taken as it is, with no --dtype, --quantize or other option that changes the model"
                )
            return Loaded(*_exported(path))
        if files.is_quantized(path):
            module = folders.load_quantized(path, dtype=wanted, activations=self.activations, db=db)
            module = module if self.head else module.base_model
        elif self.activations and not self.quantize:
            raise InputError("--activations needs --quantize, or a quantised model")
        else:
            module = hugging_face.pretrained(self.model, getattr(torch, wanted or "float32"), self.head)
        if one_call and module.config.is_encoder_decoder and (module.can_generate() or module is module.base_model):
            warnings.warn(f"{self.model} has an encoder and a decoder, and this takes its encoder", stacklevel=1)
            module = module.get_encoder()
        if self.quantize:
            quantizing.quantize(module, self.quantize, self.group_size, activations=self.activations, db=db)
        preprocessor = hugging_face.preprocessor(self.model, module)
        names = getattr(preprocessor, "model_input_names", None)
        return Loaded(module, (), hugging_face.example_inputs(module, length, names, self.image_size), preprocessor)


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
