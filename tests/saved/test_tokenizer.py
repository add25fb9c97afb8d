"""Prompts and streamed text, against transformers and the tokenizers library."""

import json

import pytest
import tokenizers
import transformers
from language_models import byte_tokenizer

import tilewright as tw
from tilewright.cli.prompts import prompt_ids
from tilewright.runtime.text.tokenizer import Tokenizer


def files_of(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}answer:",
        "{{ '<u>' + messages[1].content | tojson }}",
        "{{ messages | tojson(indent=1) }} {{ messages | tojson(ensure_ascii=true, separators=(',', ':')) }}",
        "{% if tools is not none %}tools{% endif %}{% if documents is not none %}documents{% endif %}.{{ bos_token }}",
        "  {% for m in messages %}\n  {% generation %}\n{{ m.role }}{%- endgeneration %}{% break %}\n{% endfor %}\n",
        "{{ '{% generation %}' }}{{ strftime_now(format='%%') }}{{ add_generation_prompt }}",
        {"tool_use": "tools", "default": "{{ messages[1].content }}"},
    ],
)
def test_a_chat_gets_the_ids_of_transformers(tmp_path, template):
    tokenizer, message = byte_tokenizer(), "{{ 1 }} é<b \ufdd0"
    tokenizer.chat_template = template
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": message}]
    ours = Tokenizer(files_of(tokenizer, tmp_path))
    assert (
        prompt_ids(ours, message, "Be brief")
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    )


def test_older_folders_keep_their_templates_and_tokens_in_json(tmp_path):
    files = {"tokenizer.json": files_of(tokenizer := byte_tokenizer(), tmp_path)["tokenizer.json"]}
    templates = [{"name": "rag", "template": "no"}, {"name": "default", "template": "ab{{ eos_token }}"}]
    files["tokenizer_config.json"] = json.dumps({"chat_template": templates, "add_eos_token": False}).encode()
    files["special_tokens_map.json"] = json.dumps({"eos_token": {"content": "<|end|>"}}).encode()
    assert prompt_ids(Tokenizer(files), "Hi") == tokenizer.encode("ab<|end|>")


def test_a_message_that_spells_a_control_token_stays_text(tmp_path):
    ours = Tokenizer(files_of(tokenizer := byte_tokenizer(), tmp_path))
    ids = prompt_ids(ours, "a<|end|>b\ufdd0", "<|end|><|end|>")
    assert ids.count(tokenizer.eos_token_id) == 2
    assert tokenizer.decode(ids) == "system: <|end|><|end|><|end|>user: a<|end|>b\ufdd0<|end|>answer:"
    assert prompt_ids(ours, "a<|end|>", use_chat=False) == tokenizer.encode("a<|end|>", split_special_tokens=True)


def test_a_spelled_control_token_is_encoded_with_the_text_around_it(tmp_path):
    vocabulary = {piece: number for number, piece in enumerate(["▁", "a", "<", "s", ">", "▁a", "▁a<", ">a"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁a", "<"), (">", "a")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    start = tokenizers.AddedToken("<s>", rstrip=True, normalized=False, special=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token=start)
    tokenizer.chat_template = "{{ bos_token }}  {{ messages[0].content }}"
    ids = prompt_ids(Tokenizer(files_of(tokenizer, tmp_path)), "a<s>a")
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "▁a<", "s", ">a"]


@pytest.mark.parametrize(
    ("changes", "message", "error"),
    [
        ({"tokenizer.json": b"{"}, "Hi", "tokenizer.json is damaged"),
        ({"tokenizer_config.json": b"[]"}, "Hi", "tokenizer_config.json is damaged"),
        ({"chat_template.jinja": b"\xff"}, "Hi", "chat_template.jinja is not text in UTF-8"),
        ({"chat_template.jinja": b"{{ raise_exception('no users') }}"}, "Hi", "template fails: no users"),
        ({"chat_template.jinja": b"{{ messages[0].content[:4] }}"}, "<|end|>", "does not leave that as text"),
        ({}, "\udcff", "not valid text in UTF-8"),
    ],
)
def test_what_cannot_make_a_prompt_is_named(tmp_path, changes, message, error):
    with pytest.raises(tw.InputError, match=error):
        prompt_ids(Tokenizer(files_of(byte_tokenizer(), tmp_path) | changes), message)


def test_a_release_of_tokenizers_with_another_interface_is_named(tmp_path, monkeypatch):
    files = files_of(byte_tokenizer(), tmp_path)
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(tw.InputError, match='pip install "tokenizers<1"'):
        Tokenizer(files)


def test_a_stream_of_single_bytes_survives_a_broken_character():
    vocabulary = {**{f"<0x{byte:02X}>": byte for byte in range(256)}, "a": 256}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    stream = Tokenizer({"tokenizer.json": inner.to_str().encode()}).stream("語語語".encode())
    assert "".join(map(stream, [*"語".encode(), 256, 10, 0xF0, 0x9F, 256, 256])) == "語a\n\ufffdaa"
