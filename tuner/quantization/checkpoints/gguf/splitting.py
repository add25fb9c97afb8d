"""The rules by which a byte-level BPE vocabulary cuts text into words, for each value of `tokenizer.ggml.pre`.

The patterns are in the syntax of Oniguruma, which the `tokenizers` library uses. Where llama.cpp departs from a model's
own pattern, they follow llama.cpp.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    """The rules that a GGUF file names instead of stating them.

    Attributes:
        patterns: Each cuts the pieces that the one before it left, at both ends of every match.
        whole_words: Whether a word that is itself a token skips the merges.
        adds_bos: Whether a text starts with the BOS token, unless the file says otherwise.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_DIGIT, _THREE_DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL]{2})"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
# A run of spaces leaves its last one to the word that follows.
_SPACES = r"\s+(?!\S)|\s+"
_LINES_AND_SPACES = _any_of(r"\s*[\r\n]+", _SPACES)
_GPT2 = _any_of("'(?:[stmd]|[rv]e|ll)", r" ?\p{L}+", " ?" + _NUMBER, _SYMBOLS, _SPACES)


def _gpt4(digits: str, letter: str = r"\p{L}") -> str:
    """Return GPT-4's pattern, with a family's own grouping of digits and its own class of letters."""
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return _any_of(_CONTRACTION, f"{_BEFORE_WORD}[{letter}]+", digits, symbols, _LINES_AND_SPACES)


def _by_case(digits: str, suffix: str = "") -> str:
    """Return GPT-4o's pattern, in which a capital starts a word. llama.cpp knows the case of ASCII letters only."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = (f"{_BEFORE_WORD}{upper}*{lower}+{suffix}", f"{_BEFORE_WORD}{upper}+{lower}*{suffix}")
    return _any_of(*words, digits, _SYMBOLS + r"[\r\n/]*", _LINES_AND_SPACES)


# DeepSeek's first vocabularies list the letters that have a case, but for these ranges.
_LATER_LETTERS = (
    r"\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68}"
    r"\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DFFF}"
)
_DEEPSEEK_WORD = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LATER_LETTERS}]]+"
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+"
_DEEPSEEK_ASIAN = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"
_DEEPSEEK_3 = (
    _THREE_DIGITS,
    r"[\x{3040}-\x{30FF}\x{4E00}-\x{9FA5}]+",
    _any_of(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _LINES_AND_SPACES,
    ),
)
_BLOOM = r" ?[^\s()|.,!?\x{2026}\x{3001}\x{3002}\x{FF0C}\x{964}\x{60C}\x{6D4}]+"

_FAMILIES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": Splitting(
        (_gpt4(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": Splitting((_gpt4(_THREE_DIGITS),), whole_words=True),
    "minicpm5": Splitting((_THREE_DIGITS, _gpt4(_NUMBER)), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2": Splitting((_gpt4(_DIGIT),)),
    "qwen35": Splitting((_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "seed-coder": Splitting((_any_of(_CONTRACTION, _BEFORE_WORD + r"\p{L}+", _DIGIT, _SYMBOLS, _LINES_AND_SPACES),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "deepseek-llm": Splitting((r"[\r\n]", _DEEPSEEK_WORD, _DEEPSEEK_PUNCTUATION, r"\s+\z", _DEEPSEEK_ASIAN, _NUMBER)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK_3),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
