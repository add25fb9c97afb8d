"""This module turns a user's message into token ids. A control token that the message spells out stays text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright.cli import chat
from tilewright.cli.chat import Message
from tilewright.errors import InputError
from tilewright.runtime.text.tokenizer import CHAT_BOS_SETTING, Tokenizer, require_unicode

# Unicode keeps these code points for a program's own use, so no token holds one.
_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


def prompt_ids(tokenizer: Tokenizer, message: str, system: str | None = None, use_chat: bool = True) -> list[int]:
    """Return the ids of a chat that holds this message, or of the message alone if there is no template to use."""
    messages = [{"role": "user", "content": message}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    for turn in messages:
        require_unicode(turn["content"])
    if use_chat and tokenizer.chat_template:
        return _chat_ids(tokenizer, tokenizer.chat_template, messages)
    if system is not None:
        raise InputError("--system needs a chat template")
    backend = tokenizer.new_backend()
    backend.encode_special_tokens = True
    return list(backend.encode(message).ids)


def _chat_ids(tokenizer: Tokenizer, template: str, messages: Sequence[Message]) -> list[int]:
    """Render the messages by the chat template and encode them. Only the template's text can hold control tokens."""
    # Where two spellings start at the same position, the tokenizer takes the longer one.
    spellings = sorted((token.content for token in tokenizer.control_tokens.values()), key=len, reverse=True)
    controls = re.compile("|".join(map(re.escape, spellings)) or "(?!)")  # (?!) never matches
    text = chat.render(template, messages, tokenizer.named_tokens)
    first_ids, bos = [], ""
    if tokenizer.settings.get(CHAT_BOS_SETTING):
        first_ids, bos = tokenizer.encode("")[:1], tokenizer.named_tokens.get("bos_token", "")
    if not any(controls.search(turn["content"]) for turn in messages):
        return first_ids + tokenizer.encode(text.removeprefix(bos), add_special_tokens=False)

    # Render it again with a mark on both sides of each spelling, to tell the messages' from the template's own.
    mark = next((character for character in _NONCHARACTERS if character not in text), _NONCHARACTERS[0])
    marked = [{**turn, "content": controls.sub(rf"{mark}\g<0>{mark}", turn["content"])} for turn in messages]
    marked_text = chat.render(template, marked, tokenizer.named_tokens)
    pieces = marked_text.removeprefix(bos).split(mark)
    if marked_text.replace(mark, "") != text or len(pieces) % 2 == 0:
        raise InputError("the prompt spells a control token, and the chat template does not leave that as text")
    return first_ids + _encode_whole(tokenizer, pieces, controls, mark)


def _encode_whole(tokenizer: Tokenizer, pieces: Sequence[str], controls: re.Pattern[str], mark: str) -> list[int]:
    """Encode the pieces as one text, in which only the pieces at even indices can hold control tokens.

    Encoding each piece alone would cut words apart, and give each a leading space in some vocabularies. So a private
    tokenizer takes all control tokens as text, and learns a stand-in for each one that the template wrote.
    """
    from tokenizers import AddedToken

    stand_ins = {added.content: f"{mark}{token}{mark}" for token, added in tokenizer.control_tokens.items()}
    text = "".join(
        piece if index % 2 else controls.sub(lambda match: stand_ins[match[0]], piece)
        for index, piece in enumerate(pieces)
    )
    backend, control_ids = tokenizer.new_backend(), {}
    backend.encode_special_tokens = True
    for token, added in tokenizer.control_tokens.items():
        if (stand_in := stand_ins[added.content]) in text:
            backend.add_tokens(
                [AddedToken(stand_in, lstrip=added.lstrip, rstrip=added.rstrip, normalized=added.normalized)]
            )
            control_ids[backend.token_to_id(stand_in)] = token
    return [control_ids.get(token, token) for token in backend.encode(text, add_special_tokens=False).ids]
