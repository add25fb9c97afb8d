"""Language models beside llama.cpp, on the same GGUF files.

It needs llama.cpp's source in LLAMA_CPP and its library in LLAMA_CPP_LIB_PATH, as docs/benchmarks.md says.
"""

import math
import os
import pydoc_data.topics
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import tilewright as tw
from benchmarks import llama_peer
from benchmarks.runner import Benchmark
from tilewright.measure import limits
from tilewright.search_space.hardware import detect

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = "random-llama-1b"
NEW_TOKENS, ROUNDS, SCORED_TOKENS = 24, 7, 512
PROMPT_LENGTHS = 256, 2048
FIRST_TOKEN = """
import sys, tilewright
print(tilewright.load_model(sys.argv[1]).generate([list(map(int, sys.argv[2:]))], max_new_tokens=1)[0, -1], flush=True)
"""
# A child of this process would inherit its peak.
WITH_PEAK = """
import resource, subprocess, sys, time
start = time.perf_counter()
with subprocess.Popen([sys.executable, "-P", *sys.argv[1:]], stdout=subprocess.PIPE) as child:
    assert child.stdout.readline()
    seconds = time.perf_counter() - start
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def source_of(folder, name):
    """Save the model anew and return its folder. llama.cpp's converter refuses the masks that older files hold."""
    if not (source := folder / Path(name).name).exists():
        if name == RANDOM:
            sizes = {
                "hidden_size": 2048,
                "intermediate_size": 8192,
                "num_attention_heads": 32,
                "num_key_value_heads": 8,
            }
            config = transformers.LlamaConfig(
                **sizes, num_hidden_layers=16, vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=True
            )
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).half()
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(name)
        model.save_pretrained(source)
        transformers.AutoTokenizer.from_pretrained(SMALL if name == RANDOM else name).save_pretrained(source)
    return source


def built(name, kind, settings):
    """Return the GGUF file that llama.cpp's own tools make, and the folder that `build` makes from that."""
    folder, stem = settings.folder, Path(name).name
    halves, file, saved = (folder / f"{stem}{end}" for end in (".gguf", f"-{kind}.gguf", f"-{kind}"))
    with (folder / f"{stem}-{kind}.log").open("a") as log:
        if not halves.exists():
            converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
            options = "--outtype", "f16", "--outfile", halves
            subprocess.run([sys.executable, converter, source_of(folder, name), *options], stderr=log, check=True)
        if not file.exists():
            llama_peer.quantize(halves, file, kind)
        if not saved.exists():
            options = f"--db={settings.db}", f"--time-limit={settings.time_limit}", f"--trials={settings.trials}"
            command = [sys.executable, "-m", "tilewright", "build", file, "--output", saved, "--threads=2", *options]
            subprocess.run(command, stdout=log, stderr=log, check=True)
    return file, saved


def manual_tokens(tokenizer, count):
    """Return tokens from the second half of Python's manual."""
    topics = pydoc_data.topics.topics
    text = "\n".join(topics[name] for name in sorted(topics)[len(topics) // 2 :])
    return tokenizer(text[: 20 * count]).input_ids[:count]


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def settled(function, *arguments):
    """Time a call, after the last contestant's threads have stopped spinning."""
    time.sleep(0.03)
    return timed(function, *arguments)


def speeds(served, model, prompt):
    """Return the speeds in prefill and in decoding, our share of the bandwidth in decoding, and that bandwidth."""
    sessions = [llama_peer.Session(model, flash, len(prompt) + 256) for flash in (0, 1)]
    inputs = np.array([prompt]), np.ones((1, len(prompt)), int)
    state, reads = {}, limits.probes(detect(), "float32")[1]

    def our_prefill():
        state["cache"] = served.generate(*inputs, max_new_tokens=1, return_dict_in_generate=True).cache

    def our_steps():
        served.generate(*inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None, cache=state["cache"])

    def their_prefill(session):
        session.keep(0)
        session.logits(prompt)

    def their_steps(session):
        session.keep(len(prompt) - 1)
        token = prompt[-1]
        for _ in range(NEW_TOKENS):
            token = session.logits([token]).argmax()

    def compared(ours, theirs, rounds, tokens):
        """Return our tokens per second, llama.cpp's, and the median of the rounds' ratios. Long rounds stop early."""
        taken, start = [], time.monotonic()
        while len(taken) < rounds and (not taken or time.monotonic() - start < 15):
            taken.append([settled(ours), *(settled(theirs, session) for session in sessions)])
            bandwidths.append(max(probe.amount / timed(probe.call) for probe in reads * 3))
        our_times, *others = zip(*taken, strict=True)
        best = min(others, key=statistics.median)
        ratio = statistics.median(b / a for a, b in zip(our_times, best, strict=True))
        return tokens / statistics.median(our_times), tokens / statistics.median(best), ratio

    bandwidths = []
    prefill = compared(our_prefill, their_prefill, ROUNDS, len(prompt))
    bandwidths.clear()
    steps = compared(our_steps, their_steps, ROUNDS, NEW_TOKENS)
    for session in sessions:
        session.close()
    weights = next(served.path.glob("weights-*")).stat().st_size
    cached = sum(store[:, : len(prompt) + NEW_TOKENS // 2].nbytes for store in state["cache"].state.tensors.values())
    return prefill, steps, steps[0] * (weights + cached) / (bandwidth := statistics.median(bandwidths)), bandwidth


def perplexity(logits_after, tokens):
    """Return the perplexity of the tokens, which are scored one by one as in generating."""
    losses = []
    for stop in range(1, len(tokens)):
        logits = logits_after(stop).astype(np.float64)
        losses.append(np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[tokens[stop]])
    return math.exp(statistics.mean(losses))


def perplexities(served, model, tokens):
    ids, mask, cache = np.array([tokens]), np.ones((1, len(tokens)), bool), served.decoder.cache_for(1)
    steps = served.decoder.logits(ids, mask, cache, 1)
    ours = perplexity(lambda _: next(steps)[0], tokens)
    session = llama_peer.Session(model, 0, len(tokens))
    theirs = perplexity(lambda n: session.logits(tokens[n - 1 : n]), tokens)
    session.close()
    return ours, theirs


def first_token(*arguments):
    """Return the seconds and the peak MiB of a new process, up to its first token."""
    command = [sys.executable, "-c", WITH_PEAK, *map(str, arguments)]
    return min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(3))


def measure(case, settings):
    """Yield a row for each length of prompt, and one for start-up and accuracy. Brackets have llama.cpp's figures."""
    name, kind = case
    file, saved = built(name, kind, settings)
    served, model = tw.load_model(saved), llama_peer.load(file)
    tokens = manual_tokens(transformers.AutoTokenizer.from_pretrained(saved), max(*PROMPT_LENGTHS, SCORED_TOKENS))
    for length in PROMPT_LENGTHS:
        length = min(length, served.decoder.context - 2 * NEW_TOKENS)
        prefill, steps, share, bandwidth = speeds(served, model, tokens[:length])
        yield {
            "prompt": length,
            "prefill": prefill[2],
            "prefill tokens/s": "{:.1f} ({:.1f})".format(*prefill),
            "decoding": steps[2],
            "decoding tokens/s": "{:.1f} ({:.1f})".format(*steps),
            "of bandwidth": f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s",
        }
    ours = first_token("-c", FIRST_TOKEN, saved, *tokens[:16])
    theirs = min(first_token(llama_peer.__file__, file, flash, 256, *tokens[:16]) for flash in (0, 1))
    scored = tokens[: 64 if name == RANDOM else SCORED_TOKENS]
    yield {
        "first token, s": f"{ours[0]:.2f} ({theirs[0]:.2f})",
        "peak MiB": f"{ours[1]:.0f} ({theirs[1]:.0f})",
        "perplexity": "{:.3f} ({:.3f})".format(*perplexities(served, model, scored)),
        "bytes over the file's": next(saved.glob("weights-*")).stat().st_size / file.stat().st_size,
    }


CASES = [
    *((name, kind) for name in (SMALL, "openai-community/gpt2", RANDOM) for kind in ("Q4_0", "Q4_K_M", "Q8_0")),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "Q4_K_M"),
    ("distilbert/distilgpt2", "Q4_0"),
]
BENCHMARKS = {
    "gguf": Benchmark({f"{Path(name).name} {kind}": (name, kind) for name, kind in CASES}, measure, 8, 150),
}
