"""The command `generate`, which prints one answer of a saved language model."""

import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.errors import InputError
from tilewright.records import text

_USUAL_TOKENS = 512
# The C0 and C1 controls and DEL, but for tab and newline. Every sequence that drives a terminal starts with one.
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    folder: Annotated[Path, Argument(help="A saved language model, with its tokenizer's files.")],
    prompt: str,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help=f"Default: {_USUAL_TOKENS}, as far as the context has room.")
    ] = None,
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token. Default: the model's.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None,
    chat: Annotated[bool, Option(help="Use the chat template, if there is one. Or else continue the prompt.")] = True,
    threads: Annotated[int | None, Option(help="Default: as the model was tuned.")] = None,
) -> None:
    """Stream a saved language model's answer, and print its speed."""
    from tilewright.cli.prompts import prompt_ids
    from tilewright.runtime.saved_model import load_model
    from tilewright.runtime.text.tokenizer import Tokenizer

    served = load_model(folder, threads)
    context, tokenizer = served.decoder.context, Tokenizer(served.files)
    ids = prompt_ids(tokenizer, prompt, system, chat)
    if not ids:
        raise InputError("the prompt is empty")
    sampling = {"temperature": temperature or None, "top_k": top_k, "top_p": top_p}
    options: dict[str, float] = {name: value for name, value in sampling.items() if value is not None}
    if options or temperature == 0:
        options["do_sample"] = temperature != 0
    if repetition_penalty is not None:
        options["repetition_penalty"] = repetition_penalty
    room = _USUAL_TOKENS if context is None else min(max(context - len(ids), 1), _USUAL_TOKENS)
    printer = _Printer(tokenizer.stream(ids))
    served.generate(
        [ids], [[1] * len(ids)], max_new_tokens=max_new_tokens or room, seed=seed, streamer=printer, **options
    )
    start, first, *later = printer.times
    speeds = f"prompt: {text.count(len(ids), 'token')} at {len(ids) / (first - start):.1f} tokens/s"
    if later:
        speeds += f"; answer: {1 + len(later)} tokens at {len(later) / (later[-1] - first):.1f} tokens/s"
    print(speeds, file=sys.stderr)


class _Printer:
    """A streamer that prints the answer. `times` has the arrival of the prompt, and then that of each token."""

    def __init__(self, decode: Callable[[int], str]) -> None:
        self._decode, self.times = decode, list[float]()

    def put(self, tokens: Sequence[int]) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            piece = self._decode(int(tokens[0]))
            print(_TERMINAL_CONTROLS.sub(lambda match: text.printable(match[0]), piece), end="", flush=True)

    def end(self) -> None:
        print()
