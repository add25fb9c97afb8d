"""Reads a folder with a quantised model: our own, or another program's."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from tilewright.checkpoints import compressed
from tilewright.checkpoints.settings import read_config
from tilewright.errors import InputError
from tilewright.frontend.hugging_face import optional
from tilewright.frontend.quantized_linear import take_weight
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.records import limits

OWN_FILE = "tilewright.safetensors"
OWN_VERSION = 2  # a file with no calibrated layer and no low-bit embedding is written as 1
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json")


class Foreign(Protocol):
    """How another program stores low-bit layers. Each has a tensor named `marker`."""

    @property
    def marker(self) -> str: ...

    @property
    def activations(self) -> str | None: ...

    def take_weight(self, tensors: dict[str, torch.Tensor], layer: str, k: int) -> QuantizedWeight: ...


@dataclass
class Checkpoint:
    """Our own has each low-bit layer's `arithmetic`, and `calibrated` units. Another program's has `settings`.
    `embeddings` names the layer whose weight each low-bit embedding reads."""

    config: Mapping[str, Any] | None
    generation: Mapping[str, Any] | None
    tensors: dict[str, torch.Tensor]
    arithmetic: Mapping[str, Any] = field(default_factory=dict)
    settings: Foreign | None = None
    calibrated: Sequence[Mapping[str, Any]] = ()
    embeddings: Mapping[str, str] = field(default_factory=dict)

    @property
    def layers(self) -> list[str]:
        if self.settings is None:
            return list(self.arithmetic)
        suffix = f".{self.settings.marker}"
        return [key.removesuffix(suffix) for key in self.tensors if key.endswith(suffix)]

    def take_weight(self, layer: str, k: int) -> QuantizedWeight:
        """Its tensors leave `tensors`."""
        if self.settings is None:
            return take_weight(self.tensors, f"{layer}.")
        return self.settings.take_weight(self.tensors, layer, k)


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def is_quantized(folder: Path) -> bool:
    if not folder.is_dir():
        return is_gguf(folder)
    has_settings = any((folder / name).is_file() for name in (OWN_FILE, *_SETTINGS_FILES))
    return has_settings or bool((_json(folder / "config.json") or {}).get("quantization_config"))


def read(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder or a .gguf file")
    if (folder / OWN_FILE).exists():
        return _own(folder / OWN_FILE)
    config = _json(folder / "config.json")
    sources: dict[str, Any] = {name: _json(folder / name) for name in _SETTINGS_FILES}
    sources["config.json"] = (config or {}).get("quantization_config")
    if not any(sources.values()) or not isinstance(sources["config.json"] or {}, dict):
        raise InputError(f"{folder} has no quantization_config in config.json, and no {' or '.join(_SETTINGS_FILES)}")
    try:
        settings: Foreign
        if (sources["config.json"] or {}).get("quant_method") == compressed.METHOD:
            settings = compressed.read_config(sources["config.json"])
        else:
            settings = read_config({name: found for name, found in sources.items() if found})
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    tensors: dict[str, torch.Tensor] = {}
    for path in _shards(folder):
        found = _safetensors(path)[0]
        if twice := found.keys() & tensors.keys():
            raise InputError(f"{folder} has {min(twice)} in two files; keep one checkpoint in a folder")
        tensors |= compressed.without_unused(found) if isinstance(settings, compressed.CompressedConfig) else found
    checkpoint = Checkpoint(config, _json(folder / "generation_config.json"), tensors, settings=settings)
    if not checkpoint.layers:
        raise InputError(f"{folder} has no tensor named {settings.marker}")
    return checkpoint


def _own(path: Path) -> Checkpoint:
    tensors, metadata = _safetensors(path)
    described = _parsed(metadata.get("tilewright", "{}"), path)
    try:
        if described["version"] > OWN_VERSION:
            raise InputError(f"{path} has format {described['version']}, which needs a newer Tilewright")
        layers = {
            str(name): {key: own[key] for key in ("activations", "dtype")} for name, own in described["layers"].items()
        }
        tensors |= {alias: tensors[name] for alias, name in described["tied"].items()}
        config, generation = (described[key] and dict(described[key]) for key in ("config", "generation"))
        units = [
            {"host": unit["host"] and str(unit["host"]), "layers": {**unit["layers"]}}
            for unit in described.get("calibrated", ())
        ]
        embeddings = {str(name): str(table) for name, table in described.get("embeddings", {}).items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} was not written by save_quantized: {error!r}") from None
    return Checkpoint(config, generation, tensors, arithmetic=layers, calibrated=units, embeddings=embeddings)


def _shards(folder: Path) -> list[Path]:
    shards = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if (index := _json(folder / "model.safetensors.index.json")) and isinstance(index.get("weight_map"), dict):
        listed = set(map(str, index["weight_map"].values()))
        if missing := listed - {path.name for path in shards}:
            raise InputError(f"{folder} lacks {min(missing)}")
        return [path for path in shards if path.name in listed]
    if not shards:
        raise InputError(f"{folder} has no .safetensors file; pickled weights are not read")
    return shards


def _safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    safetensors = optional("safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _json(path: Path) -> dict[str, Any] | None:
    try:
        if not path.is_file():
            return None
        if path.stat().st_size > limits.WORKLOAD_BYTES:
            raise InputError(f"{path} is over {limits.WORKLOAD_BYTES >> 20} MiB")
        content = path.read_bytes()
        return _parsed(content.decode(json.detect_encoding(content)), path)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _parsed(text: str, path: Path) -> dict[str, Any]:
    try:
        limits.refuse_deep(text)
        data = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold a JSON object")
    return data
