"""This module finds the files of a model, in a folder or under a name on the Hugging Face Hub."""

from __future__ import annotations

import re
from pathlib import Path

from tilewright.errors import InputError
from tilewright.transformers_compat import optional, summary

# These small files describe a model. They are fetched first, so that an unsupported model's weights never are.
_DESCRIPTION_FILES = (
    *("*config*.json", "modules.json", "*.index.json", "*chat_template.*", "*added_tokens.json"),
    "*tilewright.safetensors",  # `save_quantized` writes the configuration and the weights as one file
    *("*tokenizer.json", "*special_tokens_map.json", "*vocab.*", "*merges.txt", "*.model"),
)
# These folders hold copies of the model for other runtimes, and are not fetched.
_OTHER_FORMATS = ("onnx/*", "openvino/*", "coreml/*", "original/*")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Repository:
    """A repository gives access to a model's files on this machine, and fetches them from the Hub as needed.

    Attributes:
        name: The folder's path or the name on the Hub, as the user gave it.
        is_local: True if the name is the path of a folder.
        folder: That folder, or the Hub's cached copy, which holds at least the files that describe the model.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_local = Path(name).is_dir()
        if not self.is_local and not _HUB_NAME.fullmatch(name):
            raise InputError(f"cannot load the model {name!r}: there is no such folder")
        self.folder = Path(name) if self.is_local else self._download(_DESCRIPTION_FILES, _OTHER_FORMATS, revision=None)

    def fetch(self, pattern: str) -> None:
        """Bring the files that match a pattern into `folder`. A `*` in the pattern matches within one directory."""
        if not self.is_local:
            # The Hub's `*` also matches a slash, so files in deeper directories have to be excluded.
            deeper_files = "*/" * (pattern.count("/") + 1) + "*"
            # The cached folder is named after its revision.
            self._download((pattern,), (deeper_files,), revision=self.folder.name)

    def _download(self, wanted: tuple[str, ...], unwanted: tuple[str, ...], revision: str | None) -> Path:
        """Download the files that match a `wanted` pattern and no `unwanted` one, and return the cached folder."""
        hub = optional("huggingface_hub")
        optional("transformers").logging.disable_progress_bar()
        try:
            patterns = {"allow_patterns": list(wanted), "ignore_patterns": list(unwanted)}
            return Path(hub.snapshot_download(self.name, revision=revision, **patterns))
        except Exception as error:  # the network, the cache and the Hub each fail in their own ways
            raise InputError(
                f"cannot load the model {self.name!r}: it is no folder, and the Hub does not give it: {summary(error)}"
            ) from None
