"""The `generate` command prints one answer of a saved language model."""

import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.errors import InputError
from tilewright.records import text

_DEFAULT_NEW_TOKENS = 512
# This matches the C0 and C1 controls and DEL, except tab and newline. Every terminal escape starts with one.
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    folder: Annotated[Path, Argument(help="The folder of a saved language model, with its tokenizer's files.")],
    prompt: Annotated[str, Argument(help="The message to answer, or the text to continue.")],
    max_new_tokens: Annotated[
        int | None,
        Option(
            min=1, help=f"The most tokens to generate. Default: {_DEFAULT_NEW_TOKENS}, or as many as fit the context."
        ),
    ] = None,
    temperature: Annotated[
        float | None, Option(help="The sampling temperature; 0 always takes the likeliest token. Default: the model's.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens. Default: the model's.")] = None,
    top_p: Annotated[
        float | None,
        Option(help="Sample among the likeliest tokens that reach this probability. Default: the model's."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="A value above 1 makes tokens that have occurred less likely. Default: the model's.")
    ] = None,
    seed: Annotated[int | None, Option(help="The seed for sampling, which makes the answer repeatable.")] = None,
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None,
    chat: Annotated[
        bool, Option(help="Use the model's chat template, if it has one. With --no-chat it continues the prompt.")
    ] = True,
    threads: Annotated[
        int | None, Option(help="The number of threads. Default: the count that it was tuned at.")
    ] = None,
) -> None:
    """Stream a saved language model's answer, and print its speed."""
    from tilewright.cli.prompts import prompt_ids
    from tilewright.runtime.saved_model import load_model
    from tilewright.runtime.text.tokenizer import Tokenizer

    model = load_model(folder, threads)
    context, tokenizer = model.decoder.context, Tokenizer(model.files)
    ids = prompt_ids(tokenizer, prompt, system, chat)
    if not ids:
        raise InputError("the prompt is empty")
    sampling = {"temperature": temperature or None, "top_k": top_k, "top_p": top_p}
    options: dict[str, float] = {name: value for name, value in sampling.items() if value is not None}
    if options or temperature == 0:
        options["do_sample"] = temperature != 0
    if repetition_penalty is not None:
        options["repetition_penalty"] = repetition_penalty
    default_count = _DEFAULT_NEW_TOKENS if context is None else min(max(context - len(ids), 1), _DEFAULT_NEW_TOKENS)
    printer = _Printer(tokenizer.stream(ids))
    model.generate(
        [ids], [[1] * len(ids)], max_new_tokens=max_new_tokens or default_count, seed=seed, streamer=printer, **options
    )
    prompt_time, first_token_time, *later_times = printer.times
    prompt_speed = len(ids) / (first_token_time - prompt_time)
    speeds = f"prompt: {text.count(len(ids), 'token')} at {prompt_speed:.1f} tokens/s"
    if later_times:
        answer_speed = len(later_times) / (later_times[-1] - first_token_time)
        speeds += f"; answer: {1 + len(later_times)} tokens at {answer_speed:.1f} tokens/s"
    print(speeds, file=sys.stderr)


class _Printer:
    """A printer is a streamer for `generate`. It prints each token as it arrives, with terminal controls escaped.

    Attributes:
        times: The time at which the prompt arrived, followed by the time of each generated token.
    """

    def __init__(self, decode: Callable[[int], str]) -> None:
        self._decode = decode
        self.times: list[float] = []

    def put(self, tokens: Sequence[int]) -> None:
        self.times.append(time.perf_counter())
        # The first call brings the prompt, which is not printed.
        if len(self.times) > 1:
            piece = self._decode(int(tokens[0]))
            print(_TERMINAL_CONTROLS.sub(lambda match: text.printable(match[0]), piece), end="", flush=True)

    def end(self) -> None:
        print()
