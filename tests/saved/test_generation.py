"""A saved language model's generate, against that of transformers."""

import copy
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from language_models import byte_tokenizer, tiny, write_gguf
from torch.testing import assert_close

import tilewright as tw
from tilewright.cli.prompts import Tokenizer
from tilewright.saved import folder as folders

IDS = torch.randint(1, 300, (3, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) >= torch.tensor([[0], [4], [8]])).long()


@pytest.fixture(scope="module")
def llama(save):
    torch.manual_seed(0)
    return types.SimpleNamespace(model=(model := tiny()), served=save(model, IDS[:1]))


def assert_agree(model, served, ids=IDS, mask=MASK, **options):
    results, options = [], {"max_new_tokens": 12, "pad_token_id": 0, **options}
    for each in (model, served):
        torch.manual_seed(1)
        results.append(each.generate(input_ids=ids, attention_mask=mask, **options))
    assert results[0].tolist() == results[1].tolist()
    return results[1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7},
        {"do_sample": True},
        {"do_sample": True, "temperature": 1.8, "top_k": 0, "top_p": 0.6},
        {"do_sample": True, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.3},
        {"do_sample": True, "top_k": None, "min_p": 0.2},
        {"max_new_tokens": None, "max_length": 13},
    ],
)
def test_a_padded_batch_gets_the_tokens_of_transformers(llama, options):
    assert_agree(llama.model, llama.served, **options)


def test_rows_end_at_their_end_tokens(llama):
    free = assert_agree(llama.model, llama.served)
    ends = [int(free[row, 10 + row]) for row in range(3)]
    assert assert_agree(llama.model, llama.served, eos_token_id=ends).shape[1] <= 13
    assert_agree(llama.model, llama.served, eos_token_id=ends, min_new_tokens=5)


@pytest.mark.parametrize(("length", "new"), [(1, 300), (300, 5), (397, 4)])
def test_any_length_within_the_context(llama, length, new):
    ids = torch.randint(1, 300, (1, length))
    out = llama.served.generate(ids, max_new_tokens=new, return_dict_in_generate=True, output_logits=True)
    expected = llama.model(out.sequences[:, :-1]).logits[:, length - 1 :]
    assert_close(torch.stack(out.logits, 1), expected, atol=1e-3, rtol=1e-3)


def test_a_second_turn_runs_only_its_new_tokens(llama):
    first = llama.served.generate(IDS, MASK, max_new_tokens=4, return_dict_in_generate=True)
    ids, mask = torch.cat([first.sequences, IDS], 1), torch.cat([MASK, torch.ones(3, 4).long(), MASK], 1)
    expected = assert_agree(llama.model, llama.served, ids, mask)
    spoiled = copy.deepcopy(first.past_key_values)
    spoiled.stores[0][:, :12] = 1
    assert not torch.equal(llama.served.generate(ids, mask, max_new_tokens=12, past_key_values=spoiled), expected)
    assert torch.equal(llama.served.generate(ids, mask, max_new_tokens=12, cache=first.cache), expected)
    ids[0, 5] += 1  # the cache is now of another conversation
    expected = assert_agree(llama.model, llama.served, ids, mask)
    assert torch.equal(llama.served.generate(ids, mask, max_new_tokens=12, cache=first["past_key_values"]), expected)


def test_a_seed_and_a_streamer_on_several_threads(llama):
    def answer(seed):
        streamer = transformers.TextIteratorStreamer(byte_tokenizer(), skip_prompt=True)
        ids = llama.served.generate(IDS[:1].numpy(), max_new_tokens=30, do_sample=True, seed=seed, streamer=streamer)
        assert "".join(streamer) == byte_tokenizer().decode(ids[0, 9:])
        return ids.tolist()

    with ThreadPoolExecutor(4) as threads:
        a, b, c, d = threads.map(answer, (1, 2, 1, 2))
    assert a == c != b == d


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 2}, "does not support num_beams"),
        ({"max_tokens": 2}, "does not support max_tokens"),
        ({"input_ids": np.ones((1, 401), int)}, "401 tokens, and the model's context is 400"),
        ({"max_new_tokens": 10**12}, "max_new_tokens=.* context of 400"),
        ({"max_length": 9}, "max_length is 9"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"do_sample": True, "temperature": 0}, "temperature must be positive"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"input_ids": IDS[0]}, "input_ids must be"),
        ({"input_ids": IDS.float()}, "input_ids must be"),
        ({"input_ids": IDS + 300}, "out of range.*input_ids"),
        ({"attention_mask": MASK.flip(1)}, "pad on the left"),
        ({"attention_mask": MASK[:1]}, "attention_mask must be"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values must be"),
        ({"streamer": print}, "streamer must have"),
    ],
)
def test_bad_arguments_are_named(llama, arguments, message):
    with pytest.raises(tw.InputError, match=message):
        llama.served.generate(**{"input_ids": IDS, **arguments})


def test_it_generates_without_torch(llama, python):
    script = "import sys, tilewright as tw\n"
    script += "print(tw.load_model(sys.argv[1]).generate([[5, 6]]).tolist(), 'torch' in sys.modules)"
    expected = llama.model.generate(torch.tensor([[5, 6]]), max_new_tokens=20).tolist()
    assert python(script, llama.served.path) == f"{expected} False\n"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2LMHeadModel", {}),
        ("Gemma3ForCausalLM", {"head_dim": 16, "sliding_window": 5, "sliding_window_pattern": 2}),
        (
            "Gemma2ForCausalLM",
            {"head_dim": 16, "num_hidden_layers": 1, "attn_implementation": "eager", "attn_logit_softcapping": 0.5},
        ),
        ("GPTJForCausalLM", {"rotary_dim": 8, "num_hidden_layers": 1}),
    ],
)
def test_other_architectures(save, name, settings):
    assert_agree(model := tiny(name, **settings), served := save(model, IDS[:1]))
    assert_agree(model, served, IDS[:1], MASK[:1])


def test_a_folder_from_before_generate_says_so(bert, monkeypatch):
    data = folders.read(bert.served.path)
    del data["generation"]
    for machine in data["machines"]:
        del machine["steps"]
    monkeypatch.setattr(folders, "read", lambda _: data)
    with pytest.raises(tw.InputError, match="save it again"):
        tw.load_model(bert.served.path).generate([[1]])


def test_a_model_with_other_state_is_saved_without_generate(save, bert):
    model = tiny("Lfm2ForCausalLM", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
    with pytest.warns(UserWarning, match="has no generate"):
        served = save(model, IDS[:1], dynamic={})
    for each in (served, bert.served):
        with pytest.raises(tw.InputError, match="saved without generate"):
            each.generate(IDS)


def test_from_a_gguf_file_to_an_answer(cli, db, tmp_path):
    meant = tiny(hidden_size=256, intermediate_size=256, num_hidden_layers=1, vocab_size=2000, tie_word_embeddings=True)
    meant.model.norm.weight.normal_()  # or a tied head would only repeat the last token
    path = write_gguf(tmp_path / "m.gguf", meant, "llama", lambda name: "Q6_K" if "embd" in name else "Q4_K")
    status, _, err = cli("build", path, "--output", folder := tmp_path / "saved", "--db", db, "--trials", 1)
    assert status == 0 and "warning" not in err, err
    assert next(folder.glob("weights-*")).stat().st_size < 1.1 * path.stat().st_size
    served, tokenizer = tw.load_model(folder), byte_tokenizer()
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="pt")["input_ids"]
    out = served.generate(ids, max_new_tokens=40, return_dict_in_generate=True, output_logits=True)
    expected = meant(out.sequences[:, :-1]).logits[:, ids.shape[1] - 1 :]
    assert (torch.stack(out.logits, 1) - expected).norm() < 0.1 * expected.norm()
    assert out.cache.stores[0].dtype == np.float16
    status, answer, err = cli("generate", folder, "Hi", "--max-new-tokens", 40)
    letters = [c for c in tokenizer.decode(out.sequences[0, ids.shape[1] :]) if c.isascii() and c.isprintable()]
    assert status == 0 and "answer: 40 tokens at" in err and letters and set(letters[:-1]) <= set(answer), err
    assert cli("generate", folder, "a " * 400)[0] == 2


def test_a_prompt_that_spells_a_control_token_stays_text(tmp_path):
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "{{ 1 }} café"}]
    assert (
        Tokenizer(tmp_path).prompt("{{ 1 }} café", "Be brief", True)
        == tokenizer.apply_chat_template(messages).input_ids
    )
    ids = Tokenizer(tmp_path).prompt("a<|end|>b", None, True)
    assert ids.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(ids) == "user: a<|end|>b<|end|>answer:"


def test_a_stream_of_single_bytes_survives_a_broken_character(tmp_path):
    vocabulary = {**{f"<0x{byte:02X}>": byte for byte in range(256)}, "a": 256}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    inner.save(str(tmp_path / "tokenizer.json"))
    stream = Tokenizer(tmp_path).stream("語語語".encode())
    assert "".join(map(stream, [*"語".encode(), 256, 10, 0xF0, 0x9F, 256, 256])) == "語a\n\ufffdaa"
