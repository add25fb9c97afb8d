"""Converts saved models of format 1 to today's, once, as they are read."""

from __future__ import annotations

from pathlib import Path
from typing import Any

_BLOCK = 4096
# What transformers' `save_pretrained` writes for a tokenizer or a processor.
_PREPROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "normalizer.json", "preprocessor_config.json", "processor_config.json"),
)
_SECONDS_TO_COMMIT = 600


def upgraded(model: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the model of a manifest of this version in today's format."""
    return _from_format_1(model) if version == 1 else dict(model)


def _from_format_1(model: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has a checksum in each constant, and lists no tokenizer's files: `files` becomes None."""
    constants = {tuple(constant) for machine in model["machines"] for constant in machine["constants"]}
    pieces = [[start, start + size + -size % _BLOCK, checksum] for start, size, _, _, checksum in sorted(constants)]
    machines = [
        {"steps": [], **machine, "constants": [constant[:4] for constant in machine["constants"]]}
        for machine in model["machines"]
    ]
    return {
        "generation": "the release that saved it had none; save it again",
        **model,
        "machines": machines,
        "checksums": {"kind": "crc32 of sums", "pieces": pieces},
        "files": None,
        "labels": None,
        "task": None,
    }


def unlisted_files(manifest: Path, model: dict[str, Any]) -> list[Path]:
    """Return the tokenizer's and the processor's files that `build` wrote beside a manifest of format 1.

    It wrote them right after the manifest. Later ones are the user's. So are all beside an exported program, and beside
    a model that `save_model` wrote, whose source lacks the options of `build`. Copying a folder resets its times, so
    the result may still hold a file of the user's.
    """
    if "image_size" not in model["source"] or model["source"]["class"] == "GraphModule":
        return []
    found = (path for pattern in _PREPROCESSOR_FILES for path in manifest.parent.glob(pattern))
    return [path for path in found if abs(path.lstat().st_mtime - manifest.stat().st_mtime) < _SECONDS_TO_COMMIT]
