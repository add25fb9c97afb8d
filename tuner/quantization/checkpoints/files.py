"""Reads a folder with a quantised model: Tilewright's own, or another program's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.json_files import read_settings
from tilewright.quantization.checkpoints import compressed, own_format
from tilewright.quantization.checkpoints.checkpoint import Checkpoint, ForeignLayout, read_safetensors
from tilewright.quantization.checkpoints.settings import read_config

_SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
# Where config.json may say that the weights are quantised. The last is MLX's.
_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def is_quantized(folder: Path) -> bool:
    """Tell whether a folder shows any sign of quantised weights, even of a kind that `read` refuses."""
    if not folder.is_dir():
        return is_gguf(folder)
    has_settings = any((folder / name).is_file() for name in (own_format.FILE_NAME, _MODELOPT_FILE, *_SETTINGS_FILES))
    return has_settings or bool(_settings_in(read_settings(folder / "config.json")))


def read(folder: Path) -> Checkpoint:
    """Read the folder's checkpoint, or refuse it with the reason."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder or a .gguf file")
    if (folder / own_format.FILE_NAME).exists():
        return own_format.read(folder / own_format.FILE_NAME)
    config = read_settings(folder / "config.json")
    settings = foreign_settings(folder)
    tensors: dict[str, torch.Tensor] = {}
    for path in _shards(folder):
        shard, _ = read_safetensors(path)
        if twice := shard.keys() & tensors.keys():
            raise InputError(f"{folder} has {min(twice)} in two files; keep one checkpoint in a folder")
        tensors |= compressed.without_unused(shard) if isinstance(settings, compressed.CompressedConfig) else shard
    checkpoint = Checkpoint(config or None, read_settings(folder / "generation_config.json"), tensors, foreign=settings)
    if not checkpoint.layers:
        raise InputError(f"{folder} has no tensor named {settings.marker}")
    return checkpoint


def foreign_settings(folder: Path) -> ForeignLayout:
    """Read how another program quantised a folder, without opening its weights."""
    if (folder / _MODELOPT_FILE).exists():
        raise InputError(f"{folder} has {_MODELOPT_FILE}, so NVIDIA's ModelOpt quantised it, which is not supported")
    in_config = _settings_in(read_settings(folder / "config.json"))
    sources = {name: settings for name in _SETTINGS_FILES if (settings := read_settings(folder / name))}
    if not (in_config or sources) or not all(isinstance(settings, dict) for settings in in_config.values()):
        raise InputError(f"{folder} has no quantization_config in config.json, and no {' or '.join(_SETTINGS_FILES)}")
    if "quantization" in in_config:
        raise InputError(f"{folder} has the key quantization in config.json, as MLX writes it, which is not supported")
    if in_config:
        (first_key, sources["config.json"]), *others = in_config.items()
        if differing := [key for key, settings in others if settings != sources["config.json"]]:
            raise InputError(f"{first_key} and {differing[0]} differ in {folder}/config.json; keep the right one")
    try:
        if sources.get("config.json", {}).get("quant_method") == compressed.METHOD or "compression_config" in in_config:
            return compressed.read_config(sources["config.json"])
        return read_config(sources)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None


def _settings_in(config: Mapping[str, object]) -> dict[str, Any]:
    """Find the quantisation settings of a configuration and of its parts, such as `text_config`, by their paths."""
    by_path = {key: config[key] for key in _CONFIG_KEYS if config.get(key)}
    for name, part in config.items():
        if name not in _CONFIG_KEYS and name.endswith("_config") and isinstance(part, dict):
            by_path |= {f"{name}.{key}": settings for key, settings in _settings_in(part).items()}
    return by_path


def _shards(folder: Path) -> list[Path]:
    """Return the files of weights: those that the index lists, or all if there is no index."""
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
