"""Turns text into token ids and back, from a tokenizer's files.

transformers takes seconds to import and may rebuild a tokenizer by its class, so this module gives `tokenizer.json`
straight to the `tokenizers` library.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from tilewright.errors import InputError

if TYPE_CHECKING:
    import tokenizers

DEFINITION_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
TEMPLATE_FILE = "chat_template.jinja"
FILES = (DEFINITION_FILE, SETTINGS_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE)
# A setting of a tokenizer made from a GGUF file: llama.cpp starts a chat with the BOS token whatever the template says.
CHAT_BOS_SETTING = "chat_starts_with_bos"

_INSTALL = 'run pip install "tokenizers<1"'
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """A tokenizer made from the contents of its files, by their names. Any number of threads may share it.

    Attributes:
        settings: The contents of `tokenizer_config.json`.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        if DEFINITION_FILE not in files:
            raise InputError(f"the model has no {DEFINITION_FILE}; add it with tokenizer.save_pretrained(folder)")
        self._files = files
        self.settings = self._json_object(SETTINGS_FILE)
        self._backend = self.new_backend()

    def new_backend(self) -> tokenizers.Tokenizer:
        """Return a tokenizer of the library that neither pads nor truncates. The caller owns it, and may set it up."""
        try:
            import tokenizers
        except ImportError:
            raise InputError(f"this needs the package tokenizers; {_INSTALL}") from None
        if not tokenizers.__version__.startswith("0."):
            raise InputError(f"tokenizers {tokenizers.__version__} has another interface; {_INSTALL}")
        definition = self._text(DEFINITION_FILE)
        try:
            backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library has no class for its errors
            raise InputError(f"{DEFINITION_FILE} is damaged: {error}") from None
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        """The spelling of each token that has a role, under a name such as `bos_token` or `pad_token`."""
        tokens = {}
        for name, token in (self._json_object(SPECIAL_TOKENS_FILE) | self.settings).items():
            spelling = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(spelling, str):
                tokens[name] = spelling
        return tokens

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of a text. The spelling of a control token in it becomes that token."""
        require_unicode(text)
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    @functools.cached_property
    def control_tokens(self) -> dict[int, tokenizers.AddedToken]:
        """The tokens that structure a text and are no part of it, by their ids."""
        return {token: added for token, added in self._backend.get_added_tokens_decoder().items() if added.special}

    def stream(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Return a function from each token after the prompt to the text that this token completes."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)

        def step(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(self._backend, token) or ""
            except Exception:  # the bytes so far turned out to be no character
                stream = DecodeStream(skip_special_tokens=True)
                return "\N{REPLACEMENT CHARACTER}" + (stream.step(self._backend, token) or "")

        for token in prompt:  # a token's text may depend on those before it
            step(token)
        return step

    @functools.cached_property
    def chat_template(self) -> str | None:
        """The template for a chat without tools, or None if the model has no template."""
        if TEMPLATE_FILE in self._files:
            return self._text(TEMPLATE_FILE) or None
        template = self.settings.get("chat_template")
        if isinstance(template, list):
            template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        if isinstance(template, dict):
            template = template.get("default", template)
        if not template:
            return None
        if not isinstance(template, str):
            raise InputError(f"{SETTINGS_FILE} has no chat template named default; --no-chat does without one")
        return template

    def _text(self, name: str) -> str:
        try:
            return self._files[name].decode("utf-8-sig")
        except UnicodeError as error:
            raise InputError(f"{name} is not text in UTF-8: {error}") from None

    def _json_object(self, name: str) -> dict[str, object]:
        if name not in self._files:
            return {}
        text = self._text(name)
        try:
            content = json.loads(text)
        except (RecursionError, ValueError) as error:
            raise InputError(f"{name} is damaged: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{name} is damaged: it must hold a JSON object")
        return content


def require_unicode(text: str) -> None:
    """Refuse the lone surrogates that Python makes of bytes that are not UTF-8."""
    if _SURROGATE.search(text):
        raise InputError("the text is not valid text in UTF-8")
