"""Reads a folder with a quantised model: our own, or another program's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from tilewright.errors import InputError
from tilewright.models.sources.hugging_face import optional
from tilewright.models.sources.repository import parse_json, read_settings
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.quantization.checkpoints import compressed
from tilewright.quantization.checkpoints.settings import read_config
from tilewright.quantization.quantized_linear import take_weight

OWN_FILE = "tilewright.safetensors"
OWN_VERSION = 2
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
# Where config.json may say that the weights are quantised. The last is MLX's.
_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")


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
    """Whether a folder shows any sign of quantised weights, even of a kind that `read` refuses."""
    if not folder.is_dir():
        return is_gguf(folder)
    has_settings = any((folder / name).is_file() for name in (OWN_FILE, _MODELOPT_FILE, *_SETTINGS_FILES))
    return has_settings or bool(_settings_in(read_settings(folder / "config.json")))


def read(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder or a .gguf file")
    if (folder / OWN_FILE).exists():
        return _own(folder / OWN_FILE)
    config = read_settings(folder / "config.json")
    settings = foreign_settings(folder)
    tensors: dict[str, torch.Tensor] = {}
    for path in _shards(folder):
        found = _safetensors(path)[0]
        if twice := found.keys() & tensors.keys():
            raise InputError(f"{folder} has {min(twice)} in two files; keep one checkpoint in a folder")
        tensors |= compressed.without_unused(found) if isinstance(settings, compressed.CompressedConfig) else found
    checkpoint = Checkpoint(
        config or None, read_settings(folder / "generation_config.json"), tensors, settings=settings
    )
    if not checkpoint.layers:
        raise InputError(f"{folder} has no tensor named {settings.marker}")
    return checkpoint


def foreign_settings(folder: Path) -> Foreign:
    """Read how another program quantised a folder, without opening its weights."""
    if (folder / _MODELOPT_FILE).exists():
        raise InputError(f"{folder} has {_MODELOPT_FILE}, so NVIDIA's ModelOpt quantised it, which is not supported")
    in_config = _settings_in(read_settings(folder / "config.json"))
    sources = {name: found for name in _SETTINGS_FILES if (found := read_settings(folder / name))}
    if not (in_config or sources) or not all(isinstance(found, dict) for found in in_config.values()):
        raise InputError(f"{folder} has no quantization_config in config.json, and no {' or '.join(_SETTINGS_FILES)}")
    if "quantization" in in_config:
        raise InputError(f"{folder} has the key quantization in config.json, as MLX writes it, which is not supported")
    if in_config:
        (first_key, sources["config.json"]), *others = in_config.items()
        if differing := [key for key, found in others if found != sources["config.json"]]:
            raise InputError(f"{first_key} and {differing[0]} differ in {folder}/config.json; keep the right one")
    try:
        if sources.get("config.json", {}).get("quant_method") == compressed.METHOD or "compression_config" in in_config:
            return compressed.read_config(sources["config.json"])
        return read_config(sources)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None


def _settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Find the quantisation settings of a configuration and of its parts, such as `text_config`, by their paths."""
    found = {key: config[key] for key in _CONFIG_KEYS if config.get(key)}
    for name, part in config.items():
        if name not in _CONFIG_KEYS and name.endswith("_config") and isinstance(part, dict):
            found |= {f"{name}.{key}": settings for key, settings in _settings_in(part).items()}
    return found


def _own(path: Path) -> Checkpoint:
    tensors, metadata = _safetensors(path)
    described = parse_json(metadata.get("tilewright", "{}"), path)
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
    if config:  # `architectures` names the class that was saved, whatever code the model first came with
        config.pop("auto_map", None)
    return Checkpoint(config, generation, tensors, arithmetic=layers, calibrated=units, embeddings=embeddings)


def _shards(folder: Path) -> list[Path]:
    shards = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    index = read_settings(folder / "model.safetensors.index.json")
    if isinstance(index.get("weight_map"), dict):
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
