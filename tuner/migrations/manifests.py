"""This module opens the older manifests of bundles, packs and saved models, which each had their own envelope."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright import digests

_BUNDLE, _PACK, _MODEL = "tilewright-bundle", "tilewright-pack", "tilewright-model"
_LAST_OLD_VERSIONS = {_BUNDLE: 2, _PACK: 1, _MODEL: 2}
# transformers' `save_pretrained` writes these files for a tokenizer or a processor.
_PREPROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "normalizer.json", "preprocessor_config.json", "processor_config.json"),
)
# A file counts as written with a manifest if their times are closer than this.
_SECONDS_TO_COMMIT = 600

# This pairs an artifact's content with its files. A file with a fixed name maps to its digest, and any other to "".
_Unwrapped = tuple[dict[str, Any], dict[str, str]]


def has_old_envelope(manifest: Mapping[str, Any]) -> bool:
    """Tell whether a manifest's version is from before the shared envelope."""
    return bool(manifest["version"] <= _LAST_OLD_VERSIONS[manifest["format"]])


def unwrap(manifest: Mapping[str, Any]) -> _Unwrapped:
    """Check an old manifest's checksums, and return its content and its files. Raise ValueError if it was altered."""
    unwrappers = {_BUNDLE: _unwrap_bundle, _PACK: _unwrap_pack, _MODEL: _unwrap_model}
    return unwrappers[manifest["format"]](manifest)


def unlisted_files(manifest_path: Path, format_tag: str, version: int, content: Mapping[str, Any]) -> list[Path]:
    """Return the tokenizer's and the processor's files that `build` wrote beside a saved model's manifest of format 1.

    `build` wrote them right after the manifest, so files with a later time are the user's. So are all files beside an
    exported program, and beside a model that `save_model` wrote, whose source lacks the options of `build`. Copying a
    folder resets its times, so the result may still hold a file of the user's.
    """
    if (format_tag, version) != (_MODEL, 1):
        return []
    if "image_size" not in content["source"] or content["source"]["class"] == "GraphModule":
        return []
    saved_at = manifest_path.stat().st_mtime
    paths = (path for pattern in _PREPROCESSOR_FILES for path in manifest_path.parent.glob(pattern))
    return [path for path in paths if abs(path.lstat().st_mtime - saved_at) < _SECONDS_TO_COMMIT]


def _unwrap_bundle(manifest: Mapping[str, Any]) -> _Unwrapped:
    """Unwrap a bundle's manifest, which had a checksum in each entry."""
    entries, names = [], []
    for stored in manifest["kernels"]:
        entry = {key: value for key, value in stored.items() if key != "checksum"}
        _check(entry, stored["checksum"])
        entries.append(entry)
        names += [entry["launcher"], *(binary["library"] for binary in entry["binaries"])]
    return {"kernels": entries}, dict.fromkeys(names, "")


def _unwrap_pack(manifest: Mapping[str, Any]) -> _Unwrapped:
    pack, names = manifest["pack"], []
    _check(pack, manifest["checksum"])
    for entry in pack["entries"]:
        names += [*entry["files"].values(), *(candidate["file"] for candidate in entry["candidates"])]
    return pack, dict.fromkeys(names, "")


def _unwrap_model(manifest: Mapping[str, Any]) -> _Unwrapped:
    model = manifest["model"]
    _check(model, manifest["checksum"])
    names = [model["weights"], model["launcher"], model["openmp"]]
    for machine in model["machines"]:
        names += [name for variants in machine["kernels"] for _, name in variants]
    return model, dict.fromkeys(names, "") | (model.get("files") or {})


def _check(data: object, checksum: str) -> None:
    if checksum != digests.of_json(data):
        raise ValueError("it was altered")
