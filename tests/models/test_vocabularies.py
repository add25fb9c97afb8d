"""Tokenizers built from GGUF files. Each small vocabulary shows one of llama.cpp's rules."""

import gguf
import pytest
import tokenizers
import transformers
from language_models import add_keys

import tilewright as tw
from tilewright.cli.prompts import prompt_ids
from tilewright.quantization.checkpoints.gguf import container
from tilewright.quantization.checkpoints.gguf.reading import tokenizer_files
from tilewright.quantization.checkpoints.gguf.splitting import SPLITTINGS
from tilewright.quantization.checkpoints.gguf.vocabulary import Kind, read_vocabulary
from tilewright.runtime.text.tokenizer import Tokenizer

WIDE_BOS = "<\uff5cbegin▁of▁sentence\uff5c>"
BYTE_LEVEL = {
    **dict.fromkeys(sorted(set(tokenizers.pre_tokenizers.ByteLevel.alphabet()) - {"Ą"}), Kind.NORMAL),  # no byte 4
    **dict.fromkeys(["ĠĠ", "12", "123", "34", "!!", "word", "</s>"], Kind.NORMAL),
    **{WIDE_BOS: Kind.CONTROL, "<für>": Kind.USER_DEFINED, "[PAD9]": Kind.UNUSED},
}
PIECES = {
    **{"<unk>": Kind.UNKNOWN, "<s>": Kind.CONTROL, "</s>": Kind.CONTROL, "<|user|>": Kind.CONTROL},
    **{f"<0x{byte:02X}>": Kind.BYTE for byte in range(256)},
    **dict.fromkeys(["bc", "ab", "▁H", "▁Hi", "Hi", "▁▁", "▁▁▁", "▁", *"abcHi"], Kind.NORMAL),
}
# The earlier piece is the likelier, and runs of spaces tie.
SCORES = [-1e9 if piece.startswith("▁▁") else -float(number) for number, piece in enumerate(PIECES)]
TEXTS = ["", " ", "  Hi\tabc  ", "語\n\nÉcole 12345's \U0001f469\u200d\U0001f4bb", "a\u00a0b\r\n"]


@pytest.fixture
def write(tmp_path):
    def write(model, tokens, /, name="tiny", template=None, **keys):
        keys = {"model": model, "tokens": list(tokens), "token_type": list(map(int, tokens.values()))} | keys
        writer = gguf.GGUFWriter(path := tmp_path / "v.gguf", "llama")
        add_keys(writer, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
        add_keys(writer, {"general.name": name, "tokenizer.chat_template": template})
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return path

    return write


@pytest.fixture
def byte_level(write):
    usual = {"merges": ["Ġ Ġ", "1 2", "3 4", "12 3", "! !"], "bos_token_id": list(BYTE_LEVEL).index(WIDE_BOS)}
    return lambda **keys: Tokenizer(tokenizer_files(write("gpt2", BYTE_LEVEL, **usual | keys)))


@pytest.fixture
def sentencepiece(write):
    return lambda **keys: Tokenizer(tokenizer_files(write("llama", PIECES, **{"scores": SCORES} | keys)))


def spelled(vocabulary, ids):
    return [list(vocabulary)[token] for token in ids]


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({"pre": "smollm"}, "a  12", ["a", "ĠĠ", "1", "2"]),
        ({"pre": "gpt-2"}, "a  12", ["a", "Ġ", "Ġ", "12"]),
        ({"pre": "gpt-2"}, "1234 word", ["12", "34", "Ġ", *"word"]),
        ({"pre": "qwen2", "normalizer.nfc": True, "clean_spaces": False}, "12", ["1", "2"]),
        ({}, "1234", ["123", "4"]),
        ({"pre": "llama-bpe"}, "word1234", [WIDE_BOS, "word", "123", "4"]),
        ({"pre": "llama-bpe", "add_bos_token": False}, "word", ["word"]),
        ({"pre": "deepseek-coder", "add_bos_token": True}, f"a{WIDE_BOS}", [WIDE_BOS, "a", WIDE_BOS]),
        ({"pre": "gpt-2", "add_eos_token": True, "eos_token_id": 0}, "a", ["a", "!"]),
        ({"pre": "gpt-2"}, "<für></s>", ["<für>", "</s>"]),
        ({"pre": "gpt-2"}, "!\x04!", ["!", "!"]),
        ({"pre": "gpt-2", "merges": ["12 3", "1 2", "3 4", "12 3"]}, "1234", ["123", "4"]),
    ],
)
def test_byte_level_vocabularies(byte_level, keys, text, expected):
    assert spelled(BYTE_LEVEL, byte_level(**keys).encode(text)) == expected


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "Hi", ["▁Hi"]),
        ({"add_space_prefix": False}, "Hi", ["Hi"]),
        ({"metaspace.prepend_scheme": "first"}, " Hi", ["▁", "▁Hi"]),
        ({}, "abc", ["▁", "a", "bc"]),
        ({}, "a    a", ["▁", "a", "▁▁▁", "▁", "a"]),
        ({}, "é", ["▁", "<0xC3>", "<0xA9>"]),
        ({}, "<s>Hi</s>Hi", ["<s>", "▁Hi", "</s>", "▁Hi"]),
        ({}, "<|user|>\nHi", ["<|user|>", "▁", "<0x0A>", "Hi"]),
        ({"name": "Phi-3 mini"}, "<|user|>\nHi</s>\n<s> ", ["<|user|>", "▁Hi", "</s>", "<s>", "▁▁"]),
    ],
)
def test_sentencepiece_vocabularies(sentencepiece, keys, text, expected):
    assert spelled(PIECES, sentencepiece(**keys).encode(text)) == ["<s>", *expected]


def test_a_vocabulary_that_merges_within_lines(write):
    path = write("gemma4", PIECES, merges=["a b", "b c", "▁ H"], bos_token_id=1, add_bos_token=False)
    assert spelled(PIECES, Tokenizer(tokenizer_files(path)).encode("abc H\n")) == ["<s>", "ab", "c", "▁H", "<0x0A>"]


def test_every_splitting_decodes_to_its_text(byte_level, sentencepiece):
    names = {splitting: name for name, splitting in SPLITTINGS.items()}.values()
    for tokenizer in (
        *(byte_level(pre=name) for name in names),
        sentencepiece(),
        sentencepiece(add_space_prefix=False),
    ):
        for text in TEXTS:
            assert "".join(map(tokenizer.stream([]), tokenizer.encode(text))) == text


def test_control_and_unused_tokens_have_no_text_and_added_ones_keep_theirs(byte_level):
    ids = [list(BYTE_LEVEL).index(spelling) for spelling in (WIDE_BOS, "<für>", "[PAD9]", "</s>", "a")]
    assert "".join(map(byte_level().stream([]), ids)) == "<für>a"


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_starts_with_one_bos(sentencepiece, start):
    tokenizer = sentencepiece(name="phi3", template=start + "<|user|>\n{{ messages[0].content + eos_token }}\n\n")
    assert spelled(PIECES, prompt_ids(tokenizer, "Hi")) == ["<s>", "<|user|>", "▁Hi", "</s>"]
    as_text = [f"<0x{byte:02X}>" for byte in b"<s>"]
    assert spelled(PIECES, prompt_ids(tokenizer, "Hi<s>Hi")) == ["<s>", "<|user|>", "▁Hi", *as_text, "Hi", "</s>"]


def test_transformers_reads_the_same_tokenizer(write, tmp_path):
    files = tokenizer_files(write("llama", PIECES, scores=SCORES))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [theirs.encode(f"<s>{text}") for text in TEXTS] == [Tokenizer(files).encode(f"<s>{text}") for text in TEXTS]


@pytest.mark.parametrize(
    ("spellings", "ends"),
    [
        (["a", "</s>", "<eos>", "<|file_sep|>", "<|fim_prefix|>"], ["<|file_sep|>", "</s>", "<eos>"]),
        (["<|end|>", "<|call|>", "<|return|>"], ["<|call|>", "<|return|>"]),
        (["</s>", "<|tool_response>"], ["<|tool_response>"]),
    ],
)
def test_end_tokens_are_known_by_their_spelling(write, spellings, ends):
    metadata, _ = container.open_file(write("gpt2", dict.fromkeys(spellings, Kind.NORMAL)))
    assert spelled(spellings, read_vocabulary(metadata).ends) == ends


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("gpt2", {"pre": "kimi-k2"}, "tokenizer.ggml.pre is 'kimi-k2'"),
        ("t5", {}, "tokenizer.ggml.model is 't5'"),
        ("gpt2", {"merges": None}, "tokenizer.ggml.merges is missing"),
        ("gpt2", {"merges": ["a c"]}, "'a c', which makes no token"),
        ("gpt2", {"metaspace.prepend_scheme": "first"}, "prepend_scheme is 'first'"),
        ("gpt2", {"add_bos_token": True}, "tokenizer.ggml.bos_token_id"),
        ("llama", {"scores": [0.0] * len(PIECES)}, "scores does not rank"),
        ("llama", {"scores": [0.0]}, "scores has 1 items"),
        ("llama", {"token_type": [1]}, "token_type has 1 items"),
        ("llama", {"tokens": [*list(PIECES)[:-1], "H"]}, "has 'H' twice"),
        ("llama", {"tokens": [*list(PIECES)[:-1], "j"]}, "made of a character that"),
        ("llama", {"add_space_prefix": "no"}, "add_space_prefix must be true or false"),
        ("llama", {"normalizer.lowercase": True}, "normalizer.lowercase is True"),
        ("llama", {"precompiled_charsmap": [1, 2]}, "the key tokenizer.ggml.precompiled_charsmap"),
        ("llama", {"template": "vicuna"}, "chat_template is the name 'vicuna'"),
    ],
)
def test_what_cannot_be_reproduced_is_named(write, model, keys, message):
    with pytest.raises(tw.InputError, match=f"v.gguf: .*{message}"):
        tokenizer_files(write(model, PIECES, **{"scores": SCORES, "merges": ["a b"]} | keys))


def test_a_file_with_no_vocabulary_has_no_tokenizer(write):
    assert tokenizer_files(write("none", PIECES)) == {}
