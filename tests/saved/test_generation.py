"""A saved language model's generate, against that of transformers."""

import copy
import pickle
import shutil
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
from tilewright.runtime.saved import numpy_arrays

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
        {"suppress_tokens": list(range(0, 300, 2))},
        {"remove_invalid_values": False, "encoder_repetition_penalty": 1.0, "suppress_tokens": []},
        {"begin_suppress_tokens": [], "guidance_scale": 1.0, "penalty_alpha": 0, "min_length": 1, "use_cache": False},
        {"length_penalty": 2.0, "early_stopping": True, "typical_p": 0.5, "renormalize_logits": True},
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
    spoiled.state.filled("cache_2x16")[:] = 1
    assert not torch.equal(llama.served.generate(ids, mask, max_new_tokens=12, past_key_values=spoiled), expected)
    assert torch.equal(llama.served.generate(ids, mask, max_new_tokens=12, cache=first.cache), expected)
    ids[0, 5] += 1  # the cache is now of another conversation
    expected = assert_agree(llama.model, llama.served, ids, mask)
    assert torch.equal(llama.served.generate(ids, mask, max_new_tokens=12, cache=first["past_key_values"]), expected)


@pytest.mark.parametrize("length", [379, 380, 381, 399])
def test_the_default_length_at_the_edge_of_the_context(llama, length):
    ids = torch.randint(1, 300, (1, length), generator=torch.Generator().manual_seed(0))
    with pytest.warns(UserWarning, match="max_length"):
        expected = llama.model.generate(ids)
    assert llama.served.generate(ids).shape == expected.shape


def first_turn(served):
    return served.generate(IDS[:1], max_new_tokens=4, return_dict_in_generate=True)


def streamer_of(put):
    return types.SimpleNamespace(put=put, end=lambda: None)


def test_a_cache_in_use_is_refused_to_a_thread_and_to_a_streamer(llama):
    served, cache = llama.served, first_turn(llama.served).cache
    expected, other = (served.generate(IDS[row : row + 1], max_new_tokens=3) for row in (0, 1))

    def intrude():
        with pytest.raises(tw.InputError, match="in use by another generate"):
            served.generate(IDS[1:2], cache=cache)
        with pytest.raises(tw.InputError, match="in use by another generate"):
            copy.deepcopy(cache)
        assert torch.equal(served.generate(IDS[1:2], max_new_tokens=3), other)

    with ThreadPoolExecutor(1) as thread:
        streamer = streamer_of(lambda _: (intrude(), thread.submit(intrude).result()))
        assert torch.equal(served.generate(IDS[:1], max_new_tokens=3, cache=cache, streamer=streamer), expected)
    assert torch.equal(served.generate(IDS[1:2], max_new_tokens=3, cache=cache), other)


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_threads_fork_one_cache_and_share_nothing(llama, fork):
    first = first_turn(llama.served)
    prompts = [torch.cat([first.sequences[:, : 12 - row], IDS[row % 3][None]], 1) for row in range(6)]
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda ids: llama.served.generate(ids, cache=fork(first.cache)), prompts))
    answers.append(llama.served.generate(prompts[0], cache=first.cache))
    for ids, answer in zip([*prompts, prompts[0]], answers, strict=True):
        assert torch.equal(answer, llama.served.generate(ids))


@pytest.mark.parametrize("fault", ["interrupt", "token", "memory"])
def test_a_cache_outlives_a_call_that_fails(llama, monkeypatch, fault):
    first = first_turn(llama.served)
    ids = torch.cat([first.sequences[:, :7], IDS[1:2].repeat(1, 35)], 1)  # it makes the cache grow
    allocate, pieces = numpy_arrays.allocate, []

    def interrupt(tokens):
        pieces.append(tokens)
        if len(pieces) == 3:
            raise KeyboardInterrupt

    def allocate_no_cache(shape, dtype):
        return allocate((2**60,) if len(shape) == 5 else shape, dtype)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt if fault == "interrupt" else tw.Error):
        if fault == "memory":
            patch.setattr(numpy_arrays, "allocate", allocate_no_cache)
        failing = torch.cat([ids, torch.tensor([[300]])], 1) if fault == "token" else ids
        llama.served.generate(failing, cache=first.cache, streamer=streamer_of(interrupt))
    assert first.cache.get_seq_length() >= 7
    assert torch.equal(llama.served.generate(ids, cache=first.cache), llama.served.generate(ids))


def test_another_model_with_the_same_weights_has_its_own_cache_and_settings(llama, save):
    other = tiny(rms_norm_eps=0.1)
    other.load_state_dict(llama.model.state_dict())
    other.generation_config.update(remove_invalid_values=False, encoder_repetition_penalty=1.0, suppress_tokens=[])
    other.generation_config.chat_format = "a publisher's own entry"
    assert_agree(other, served := save(other, IDS[:1]))
    with pytest.raises(tw.InputError, match="past_key_values must be the cache that this model"):
        served.generate(IDS[:1], cache=first_turn(llama.served).cache)


def test_an_answer_is_printed_as_it_is_but_for_terminal_controls(llama, cli, tmp_path):
    folder = shutil.copytree(llama.served.path, tmp_path / "model")
    status, _, err = cli("generate", folder, "a")
    assert status == 2 and "tokenizer.save_pretrained" in err
    ordinary = "no\u00a0break \U0001f469\u200d\U0001f4bb\u3000\u200c\tend\n"
    token = int(llama.served.generate([[5]], max_new_tokens=1)[0, -1])
    words = {f"word{number}": number for number in range(300) if number != token}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words | {ordinary + "\x1b[2J\x9b\r": token}, "word5"))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)
    assert cli("generate", folder, "word5", "--max-new-tokens", 1)[:2] == (0, ordinary + "\\x1b[2J\\x9b\\r\n")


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
        ({"do_sample": True, "typical_p": 0.5}, "does not support typical_p"),
        ({"bad_words_ids": [[3]]}, "does not support bad_words_ids"),
        ({"suppress_tokens": list(range(300))}, "leave no token"),
        ({"input_ids": np.ones((1, 400), int)}, "400 tokens, and max_length is 400"),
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
    (tmp_path / "tokenizer.json").write_text("another model's")
    status, _, err = cli("build", path, "--output", folder := tmp_path / "saved", "--db", db, "--trials", 1)
    assert status == 0 and "warning" not in err, err
    assert next(folder.glob("weights-*")).stat().st_size < 1.1 * path.stat().st_size
    served, tokenizer = tw.load_model(folder), byte_tokenizer()
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="pt")["input_ids"]
    out = served.generate(ids, max_new_tokens=40, return_dict_in_generate=True, output_logits=True)
    expected = meant(out.sequences[:, :-1]).logits[:, ids.shape[1] - 1 :]
    assert (torch.stack(out.logits, 1) - expected).norm() < 0.1 * expected.norm()
    assert [array.dtype for array in out.cache.state.tensors.values()] == [np.float16]
    status, answer, err = cli("generate", folder, "Hi", "--max-new-tokens", 40)
    letters = [c for c in tokenizer.decode(out.sequences[0, ids.shape[1] :]) if c.isascii() and c.isprintable()]
    assert status == 0 and "answer: 40 tokens at" in err and letters and set(letters[:-1]) <= set(answer), err
    assert cli("generate", folder, "a " * 400)[0] == 2
