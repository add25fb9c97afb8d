"""Builds the files of a tokenizer that gives llama.cpp's ids, from a GGUF file's own keys."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tilewright.errors import InputError
from tilewright.quantization.checkpoints.gguf.metadata import Metadata
from tilewright.quantization.checkpoints.gguf.splitting import SPLITTINGS, Splitting
from tilewright.quantization.checkpoints.gguf.vocabulary import Kind, Vocabulary, read_vocabulary
from tilewright.runtime.text.tokenizer import CHAT_BOS_SETTING, DEFINITION_FILE, SETTINGS_FILE, TEMPLATE_FILE

Merge = tuple[str, str]

_SPACE = "▁"  # SentencePiece's spelling of a space
_CONTROL_KINDS = (Kind.CONTROL, Kind.UNKNOWN)
# Tokens of these kinds are found in the text before it is split into words.
_ADDED_KINDS = (*_CONTROL_KINDS, Kind.USER_DEFINED)
_TOKEN_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_IRRELEVANT_KEYS = (
    # These serve encoders, or chats with tools, or repeat what the other keys say.
    *("ggml.seperator_token_id", "ggml.cls_token_id", "ggml.mask_token_id", "ggml.add_sep_token"),
    *("ggml.token_type_count", "ggml.add_padding_token", "ggml.add_unknown_token"),
    *("chat_templates", "chat_template.*", "huggingface.json"),
    # llama.cpp composes no characters in these vocabularies, and tidies no spaces in the text that it generates.
    *("ggml.normalizer.nfc", "ggml.clean_spaces"),
    # This one goes to the settings for generating.
    "ggml.suppress_tokens",
)


def build_files(metadata: Metadata) -> dict[str, bytes]:
    """Return the tokenizer's files by name, or none if the GGUF file has no vocabulary."""
    keys = metadata.under("tokenizer.ggml")
    model = keys.get("model", "")
    if model in ("none", "no_vocab") or (not model and "tokens" not in keys):
        return {}
    vocabulary = read_vocabulary(metadata)
    if model == "llama":
        tokenizer, adds_bos = _sentencepiece(keys, vocabulary), True
    elif model == "gpt2":
        splitting = _splitting(keys)
        tokenizer, adds_bos = _byte_level(keys, vocabulary, splitting), splitting.adds_bos
    elif model == "gemma4":
        tokenizer, adds_bos = _by_lines(keys, vocabulary), True
    else:
        raise InputError(f"its tokenizer.ggml.model is {model!r:.60}; llama, gpt2 and gemma4 can be reproduced")
    # Early files of Gemma 4 say that it needs no BOS token, and llama.cpp overrules them.
    adds_bos = keys.get("add_bos_token", adds_bos) or model == "gemma4"
    tokenizer.add_tokens(_added_tokens(vocabulary, metadata.get("general.name", "")))
    tokenizer.post_processor = _ends_of_text(vocabulary, adds_bos, keys.get("add_eos_token", False))

    settings: dict[str, str | bool] = {"tokenizer_class": "PreTrainedTokenizerFast", CHAT_BOS_SETTING: adds_bos}
    for role, name in _TOKEN_NAMES.items():
        if role in vocabulary.roles:
            settings[name] = vocabulary.spellings[vocabulary.roles[role]]
    files = {DEFINITION_FILE: tokenizer.to_str(), SETTINGS_FILE: json.dumps(settings, ensure_ascii=False, indent=2)}
    if template := metadata.get("tokenizer.chat_template", ""):
        if "{" not in template:
            raise InputError(f"its tokenizer.chat_template is the name {template!r:.60}, and not a Jinja template")
        files[TEMPLATE_FILE] = template
    _refuse_other_keys(metadata.under("tokenizer"))
    return {name: text.encode() for name, text in files.items()}


def _refuse_other_keys(keys: Metadata) -> None:
    for switch in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
        keys.accept(f"ggml.{switch}", False)
    keys.ignore(*_IRRELEVANT_KEYS)
    keys.refuse_the_rest()


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    if not vocabulary.spellings:
        raise InputError("its tokenizer.ggml.tokens is missing")
    ids: dict[str, int] = {}
    for token, spelling in enumerate(vocabulary.spellings):
        if ids.setdefault(spelling, token) != token:
            raise InputError(f"its tokenizer.ggml.tokens has {spelling!r:.60} twice")
    return ids


def _spellings_of(vocabulary: Vocabulary, *kinds: Kind) -> list[str]:
    return [spelling for spelling, kind in zip(vocabulary.spellings, vocabulary.kinds, strict=True) if kind in kinds]


def _added_tokens(vocabulary: Vocabulary, model_name: str) -> list[AddedToken]:
    # GGUF has no key for tokens that swallow the whitespace after them. llama.cpp knows Phi-3's by the model's name.
    swallows = re.search("phi-?3", model_name, re.IGNORECASE) is not None
    return [
        AddedToken(
            spelling,
            special=kind in _CONTROL_KINDS,
            normalized=False,
            rstrip=swallows and spelling not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for spelling, kind in zip(vocabulary.spellings, vocabulary.kinds, strict=True)
        if kind in _ADDED_KINDS
    ]


def _ends_of_text(vocabulary: Vocabulary, adds_bos: bool, adds_eos: bool) -> processors.TemplateProcessing:
    """Return the step that puts the BOS token before a text and the EOS token after it, as the file asks."""
    layout = ["bos"] if adds_bos else []
    layout += ["$A", "eos"] if adds_eos else ["$A"]
    tokens = []
    for role in ("bos", "eos"):
        if role in layout:
            if role not in vocabulary.roles:
                raise InputError(f"its texts need a token that tokenizer.ggml.{role}_token_id does not give")
            token = vocabulary.roles[role]
            tokens.append({"id": role, "ids": [token], "tokens": [vocabulary.spellings[token]]})
    return processors.TemplateProcessing(single=layout, pair=[*layout, "$B:1"], special_tokens=tokens)


def _hiding_unused(vocabulary: Vocabulary) -> list[decoders.Decoder]:
    """Return the step, if one is needed, that gives no text for the tokens that only pad the vocabulary."""
    unused = _spellings_of(vocabulary, Kind.UNUSED)
    if not unused:
        return []
    # There may be thousands, and most tokens differ from them all in the first character.
    initials = _one_of({spelling[0] for spelling in unused})
    return [decoders.Replace(Regex(rf"\A(?={initials}){_one_of(unused)}\z"), "")]


def _one_of(spellings: Iterable[str]) -> str:
    return "(?:" + "|".join(map(re.escape, sorted(spellings))) + ")"


def _sentencepiece(keys: Metadata, vocabulary: Vocabulary) -> Tokenizer:
    """Build a tokenizer that merges characters by the tokens' scores, and spells any other character in bytes."""
    keys.ignore("pre", "merges", "metaspace.prepend_scheme")  # llama.cpp encodes with none of them for this model
    ids = _ids(vocabulary)
    unknown = vocabulary.spellings[vocabulary.roles["unknown"]]
    merges = _merges_by_score(vocabulary, ids, keys.items("scores", float, int))
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = _character_decoding(vocabulary)
    if keys.get("add_space_prefix", True):
        # A normalizer sees each stretch between added tokens alone, so the text after each of them gets a space too.
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _by_lines(keys: Metadata, vocabulary: Vocabulary) -> Tokenizer:
    """Build a tokenizer with SentencePiece's alphabet, which merges the characters of each line by the file's list."""
    keys.ignore("pre", "scores", "add_space_prefix")  # llama.cpp encodes with none of them for this model
    ids = _ids(vocabulary)
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(keys, vocabulary, ids), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    tokenizer.decoder = decoders.Sequence(_character_decoding(vocabulary))
    return tokenizer


def _character_decoding(vocabulary: Vocabulary) -> list[decoders.Decoder]:
    return [*_hiding_unused(vocabulary), decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]


def _merges_by_score(vocabulary: Vocabulary, ids: Mapping[str, int], scores: list[float]) -> list[Merge]:
    """Return every way to join two tokens into a third, with the highest score of that third first."""
    if len(scores) < len(ids):
        raise InputError(f"its tokenizer.ggml.scores has {len(scores)} items, and there are {len(ids)} tokens")
    by_score = defaultdict[float, list[Merge]](list)
    for spelling, kind, score in zip(vocabulary.spellings, vocabulary.kinds, scores, strict=False):
        if kind in _CONTROL_KINDS or (kind == Kind.USER_DEFINED and _SPACE not in spelling):
            continue  # the text that is left to merge never spells it
        for cut in range(1, len(spelling)):
            left, right = spelling[:cut], spelling[cut:]
            if left in ids and right in ids:
                by_score[score].append((left, right))
            elif all(part in ids or len(part) == 1 for part in (left, right)):
                raise InputError(f"its token {spelling!r:.60} is made of a character that tokenizer.ggml.tokens lacks")
    merges = []
    for score in sorted(by_score, reverse=True):
        _refuse_ties(by_score[score])
        # Among equals llama.cpp takes the leftmost, so in a run of one character the piece on the left grows first.
        merges += sorted(by_score[score], key=lambda merge: -len(merge[0]))
    return merges


def _refuse_ties(merges: list[Merge]) -> None:
    """Refuse two tokens of one score that compete for a piece. Only its place in the text would decide for one."""
    mixed = [(left, right) for left, right in merges if len(set(left + right)) > 1]
    starting_with = {left: left + right for left, right in mixed}
    for left, right in mixed:
        rival = starting_with.get(right, left + right)
        if rival != left + right:
            raise InputError(
                f"its tokenizer.ggml.scores does not rank {left + right!r:.60} against {rival!r:.60}, "
                "so llama.cpp's splitting cannot be reproduced"
            )


def _splitting(keys: Metadata) -> Splitting:
    name = keys.get("pre", "") or "default"
    if name not in SPLITTINGS:
        raise InputError(f"its tokenizer.ggml.pre is {name!r:.60}, a splitting that cannot be reproduced")
    return SPLITTINGS[name]


def _byte_level(keys: Metadata, vocabulary: Vocabulary, splitting: Splitting) -> Tokenizer:
    """Build a tokenizer that cuts text into words, and merges the bytes of each by the file's list."""
    keys.ignore("scores", "add_space_prefix")  # llama.cpp encodes with neither for this model
    ids = _ids(vocabulary)
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(keys, vocabulary, ids), ignore_merges=splitting.whole_words))
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    encoding = [*(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns), to_bytes]
    if missing := alphabet - ids.keys():
        # A byte with no token is dropped. The library would then merge its neighbours, and llama.cpp does not.
        encoding.append(pre_tokenizers.Split(Regex(_one_of(missing)), "removed"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(encoding)
    decoding = _hiding_unused(vocabulary)
    for spelling in _spellings_of(vocabulary, *_ADDED_KINDS):
        # An added token is spelled as plain text, but the library would read a letter such as ü in it as one byte.
        if not spelling.isascii() and alphabet.issuperset(spelling):
            [(as_bytes, _)] = to_bytes.pre_tokenize_str(spelling)
            decoding.append(decoders.Replace(Regex(rf"\A{re.escape(spelling)}\z"), as_bytes))
    tokenizer.decoder = decoders.Sequence([*decoding, decoders.ByteLevel()])
    return tokenizer


def _listed_merges(keys: Metadata, vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[Merge]:
    """Return the file's merges, without those that can never apply. A merge that is listed twice has its first rank."""
    if "merges" not in keys:
        raise InputError("its tokenizer.ggml.merges is missing")
    keys.accept("metaspace.prepend_scheme", "never")
    merges, added = [], _spellings_of(vocabulary, *_ADDED_KINDS)
    for merge in dict.fromkeys(keys.items("merges", str)):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids:
            continue
        if left + right in ids:
            merges.append((left, right))
            continue
        text = decoders.ByteLevel().decode([left + right])
        if not any(spelling in text for spelling in added):  # or else that token is taken out before any merge
            raise InputError(f"its tokenizer.ggml.merges has {merge!r:.60}, which makes no token")
    return merges
