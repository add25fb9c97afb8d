"""Text to tokens and back, from the tokenizer's files beside a saved model. transformers takes seconds to import, so
this goes to the libraries that it uses."""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tilewright.errors import InputError

# A noncharacter, which no token holds. It marks where a message spells a control token.
_MARK = "\ufdd0"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            import tokenizers
        except ImportError:
            raise InputError("this needs the package tokenizers") from None
        self._folder, self._library = folder, tokenizers
        if (content := self._read("tokenizer.json")) is None:
            raise InputError(f"{folder} has no tokenizer.json; add it with tokenizer.save_pretrained(folder)")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(content)
            self._settings = dict(json.loads(self._read("tokenizer_config.json") or "{}"))
        except Exception as error:  # the library has no class for its errors
            raise InputError(f"the tokenizer's files in {folder} are damaged: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def prompt(self, message: str, system: str | None, chat: bool) -> list[int]:
        """A message that spells a control token stays text, so it cannot end its turn."""
        if re.search(f"[\ud800-\udfff{_MARK}]", message + (system or "")):
            raise InputError("the prompt is not valid text in UTF-8")
        template = chat and (self._read("chat_template.jinja") or self._settings.get("chat_template"))
        if not template:
            if system is not None:
                raise InputError("--system needs a chat template")
            return self._encoded(message, as_text=True, with_ends=True)
        added = self._tokenizer.get_added_tokens_decoder().values()
        controls = "|".join(re.escape(token.content) for token in added if token.special) or _MARK
        turns = [("system", system)] * (system is not None) + [("user", message)]
        marked = [
            {"role": role, "content": re.sub(controls, rf"{_MARK}\g<0>{_MARK}", own or "")} for role, own in turns
        ]
        pieces = self._rendered(template, marked).split(_MARK)
        return [token for place, piece in enumerate(pieces) for token in self._encoded(piece, as_text=place % 2 == 1)]

    def stream(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """From each new token to the text that it completes."""
        started = functools.partial(self._library.decoders.DecodeStream, skip_special_tokens=True)
        stream = started()

        def step(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(self._tokenizer, token) or ""
            except Exception:  # the bytes so far turned out to be no character
                stream = started()
                return "\N{REPLACEMENT CHARACTER}" + (stream.step(self._tokenizer, token) or "")

        for token in prompt:  # a token's text may depend on those before it
            step(token)
        return step

    def _encoded(self, piece: str, as_text: bool, with_ends: bool = False) -> list[int]:
        self._tokenizer.encode_special_tokens = as_text
        return list(self._tokenizer.encode(piece, add_special_tokens=with_ends).ids)

    def _rendered(self, template: Any, messages: list[Any]) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        named = ((name, own) for name, own in self._settings.items() if name.endswith("_token") and own)
        tokens = {name: own.get("content") if isinstance(own, dict) else own for name, own in named}
        try:
            # These tags only mark an answer's tokens, for training.
            source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", template)
            return environment.from_string(source).render(messages=messages, add_generation_prompt=True, **tokens)
        except Exception as error:  # a template is a program
            raise InputError(f"the chat template in {self._folder} fails: {error}; --no-chat does without") from None

    def _read(self, name: str) -> str | None:
        path = self._folder / name
        try:
            return path.read_text("utf-8-sig") if path.exists() else None
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read {path}: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
