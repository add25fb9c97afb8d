"""The tokens of a GGUF file and the role of each, as llama.cpp understands them.

Many files mark their control tokens and the ends of their turns wrongly or not at all. llama.cpp corrects that by the
tokens' spellings, so the files count on it.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.quantization.checkpoints.gguf.metadata import Metadata


class Kind(enum.IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _infill_spellings(part: str) -> tuple[str, ...]:
    return f"<|fim_{part}|>", f"<fim-{part}>", f"<fim_{part}>", f"<|code_{part}|>", f"<|{part}|>"


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Each role has the key `<role>_token_id`. A fill-in-the-middle role that the file leaves out goes by these spellings.
_ROLES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("bos", "eos", "eot", "eom", "unknown", "padding"), ()),
    "fim_pre": (*_infill_spellings("prefix"), f"<{_BAR}fim▁begin{_BAR}>", "<PRE>", "▁<PRE>"),
    "fim_suf": (*_infill_spellings("suffix"), f"<{_BAR}fim▁hole{_BAR}>", "<SUF>", "▁<SUF>"),
    "fim_mid": (*_infill_spellings("middle"), f"<{_BAR}fim▁end{_BAR}>", "<MID>", "▁<MID>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_OLDER_ROLE_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDING_SPELLINGS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", f"<{_BAR}end▁of▁sentence{_BAR}>"),
    *("<|end|>", "<|im_end|>", "<|ifm|im_end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~["),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
# These divide an answer into channels, so they are shown even where the file calls them control tokens.
_SHOWN_SPELLINGS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


@dataclass(frozen=True)
class Vocabulary:
    """A file's tokens, in the order of their ids. It is empty if the file has none.

    Attributes:
        roles: The id of each token that has a role, under a name such as `bos` or `padding`.
        ends: The ids at which generation stops.
    """

    spellings: list[str]
    kinds: list[int]
    roles: Mapping[str, int]
    ends: list[int]


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    """Read the tokens from the file's metadata, and correct their kinds by their spellings."""
    keys = metadata.under("tokenizer.ggml")
    spellings = [spelling or f"[EMPTY_{token}]" for token, spelling in enumerate(keys.items("tokens", str))]
    kinds = keys.items("token_type", int) or [Kind.NORMAL] * len(spellings)
    if len(kinds) < len(spellings):
        raise InputError(f"tokenizer.ggml.token_type has {len(kinds)} items, and there are {len(spellings)} tokens")
    ids = {spelling: token for token, spelling in enumerate(spellings)}

    roles = _stated_roles(keys, len(spellings))
    for role, candidates in _ROLES.items():
        spelled = [ids[spelling] for spelling in candidates if spelling in ids]
        if spelled and role not in roles:
            roles[role] = spelled[0]
            kinds[spelled[0]] = Kind.CONTROL

    spelled_ends = sorted(ids[spelling] for spelling in _ENDING_SPELLINGS if spelling in ids)
    corrections = dict.fromkeys(spelled_ends, Kind.CONTROL)
    corrections |= {ids[spelling]: Kind.USER_DEFINED for spelling in _SHOWN_SPELLINGS if spelling in ids}
    false_ends = _false_ends(ids)
    for token, kind in (corrections | false_ends).items():
        kinds[token] = kind
    ends = dict.fromkeys([*(roles[role] for role in _ENDING_ROLES if role in roles), *spelled_ends])
    return Vocabulary(spellings, kinds[: len(spellings)], roles, [token for token in ends if token not in false_ends])


def _stated_roles(keys: Metadata, count: int) -> dict[str, int]:
    """Return the roles that the file's keys give. Converters write an id out of range for a role with no token."""
    roles = {}
    if keys.get("model", "") == "llama":
        roles = {role: token for role, token in _SENTENCEPIECE_ROLES.items() if token < count}
    for role, name in (*zip(_ROLES, _ROLES, strict=True), *_OLDER_ROLE_NAMES.items()):
        token = keys.get(f"{name}_token_id", -1)
        if token >= 0 and (token < count or count == 0):
            roles[role] = token
    return roles


def _false_ends(ids: Mapping[str, int]) -> dict[int, Kind]:
    """Return the tokens that are spelled as ends but end nothing in this vocabulary, each with its true kind."""
    false_ends = {}
    has_channels = ("<|call|>" in ids or "<|calls|>" in ids) and ("<|return|>" in ids or "<|flush|>" in ids)
    if has_channels and "<|end|>" in ids:  # it closes one channel of an answer
        false_ends[ids["<|end|>"]] = Kind.USER_DEFINED
    if "<|tool_response>" in ids and "</s>" in ids:  # it is the tag of HTML
        false_ends[ids["</s>"]] = Kind.NORMAL
    return false_ends
