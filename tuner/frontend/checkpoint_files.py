"""Reads a folder with a quantised model: our own, GPTQ's or AWQ's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.frontend.hugging_face import optional
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.records import limits

OWN_FILE = "tilewright.safetensors"
OWN_VERSION = 1
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}


@dataclass
class Checkpoint:
    """`settings` has the method's own: for ours, each low-bit layer's arithmetic by name."""

    method: str
    settings: Mapping[str, Any]
    config: Mapping[str, Any] | None
    tensors: dict[str, torch.Tensor]
    generation: Mapping[str, Any] | None = None

    @property
    def layers(self) -> list[str]:
        if self.method == "tilewright":
            return list(self.settings)
        return [key.removesuffix(".qweight") for key in self.tensors if key.endswith(".qweight")]

    def take_weight(self, layer: str, k: int) -> QuantizedWeight:
        """Its tensors leave `tensors`."""
        taken: Any = {key: self.tensors.pop(f"{layer}.{key}", None) for key in ("qweight", "qzeros", "scales", "g_idx")}
        group_size = self.settings.get("group_size", self.settings.get("q_group_size"))
        if self.method == "awq":
            del taken["g_idx"]
            version = self.settings.get("version") or self.settings.get("format") or "gemm"
            return QuantizedWeight.from_awq(**taken, group_size=group_size, version=version)
        bits: Any = self.settings.get("bits")
        if self.settings.get("dynamic") and taken["qweight"].ndim:  # then each layer may have its own
            bits, group_size = len(taken["qweight"]) * 32 // k, None
        form = str(self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq").lower()
        if form not in _GPTQ_VERSIONS:
            raise InputError(f"checkpoint_format must be gptq or gptq_v2, not {form!r}")
        return QuantizedWeight.from_gptq(**taken, bits=bits, version=_GPTQ_VERSIONS[form], group_size=group_size)


def is_quantized(folder: Path) -> bool:
    has_settings = any((folder / name).is_file() for name in (OWN_FILE, *_SETTINGS_FILES))
    return has_settings or bool((_json(folder / "config.json") or {}).get("quantization_config"))


def read(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    if (folder / OWN_FILE).exists():
        return _own(folder / OWN_FILE)
    config = _json(folder / "config.json")
    beside = next(filter(None, (_json(folder / name) for name in _SETTINGS_FILES)), {})
    within = (config or {}).get("quantization_config") or {}
    if not isinstance(within, dict) or not (settings := {**beside, **within}):
        raise InputError(f"{folder} has no quantization_config in config.json, and no {' or '.join(_SETTINGS_FILES)}")
    method = str(settings.get("quant_method") or ("awq" if "w_bit" in settings else "gptq")).lower()
    if method not in ("gptq", "awq"):
        raise InputError(f"{folder} was quantised by {method!r}; gptq and awq can be read")
    if method == "awq" and (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise InputError(f"{folder} is AWQ with {bits!r} bits; only 4 can be read")
    tensors: dict[str, torch.Tensor] = {}
    for path in _shards(folder):
        found = _safetensors(path)[0]
        if twice := found.keys() & tensors.keys():
            raise InputError(f"{folder} has {min(twice)} in two files; keep one checkpoint in a folder")
        tensors |= found
    checkpoint = Checkpoint(method, settings, config, tensors, _json(folder / "generation_config.json"))
    if not checkpoint.layers:
        raise InputError(f"{folder} has no tensor named qweight")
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
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} was not written by save_quantized: {error!r}") from None
    return Checkpoint("tilewright", layers, config, tensors, generation)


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
