"""The files of a model, in a folder or under a name on the Hugging Face Hub."""

from __future__ import annotations

import re
from pathlib import Path

from tilewright.errors import InputError
from tilewright.transformers_compat import optional, summary

# The small files that say what a model is. Its weights are fetched once those are understood.
_DESCRIPTIONS = (
    *("*config*.json", "modules.json", "*.index.json", "*chat_template.*", "*added_tokens.json"),
    "*tilewright.safetensors",  # `save_quantized` writes the configuration and the weights as one file
    *("*tokenizer.json", "*special_tokens_map.json", "*vocab.*", "*merges.txt", "*.model"),
)
_EXPORTS = ("onnx/*", "openvino/*", "coreml/*", "original/*")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Repository:
    """A model's files on this machine.

    Attributes:
        name: The folder's path or the name on the Hub, as the user gave it.
        is_local: Whether the name is a folder's.
        folder: The folder itself, or the Hub's cached copy, which holds at least the files that describe the model.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_local = Path(name).is_dir()
        if not self.is_local and not _HUB_NAME.fullmatch(name):
            raise InputError(f"cannot load the model {name!r}: there is no such folder")
        self.folder = Path(name) if self.is_local else self._download(_DESCRIPTIONS, _EXPORTS, revision=None)

    def fetch(self, pattern: str) -> None:
        """Bring the files that match a pattern into `folder`. A `*` in the pattern matches within one directory."""
        if not self.is_local:
            deeper = "*/" * (pattern.count("/") + 1) + "*"
            self._download((pattern,), (deeper,), revision=self.folder.name)

    def _download(self, wanted: tuple[str, ...], unwanted: tuple[str, ...], revision: str | None) -> Path:
        hub = optional("huggingface_hub")
        optional("transformers").logging.disable_progress_bar()
        try:
            patterns = {"allow_patterns": list(wanted), "ignore_patterns": list(unwanted)}
            return Path(hub.snapshot_download(self.name, revision=revision, **patterns))
        except Exception as error:  # the network, the cache and the Hub each fail in their own ways
            raise InputError(
                f"cannot load the model {self.name!r}: it is no folder, and the Hub does not give it: {summary(error)}"
            ) from None
