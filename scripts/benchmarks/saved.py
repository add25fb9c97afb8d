"""Saved models beside eager, ONNX Runtime and OpenVINO, through the commands `build` and `bench-model`.

It needs the extras bench and models, OpenVINO and NNCF as in docs/saved-models.md, and scikit-image. Each precision
takes about half an hour on two cores.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.runner import THREADS, Benchmark
from tilewright.benchmark.models import OURS, for_people


class Model(NamedTuple):
    """A source for `build`. Its samples' files end in `suffix`, and it is tuned for `seconds`."""

    source: str
    suffix: str
    seconds: int
    options: str = ""


TEXT_AND_IMAGES = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", ".txt", 40, "--length 128"),
    "bert": Model("google-bert/bert-base-uncased", ".txt", 50, "--length 128 --no-head"),
    "vit": Model("google/vit-base-patch16-224", "", 50),
    "resnet": Model("microsoft/resnet-50", "", 150),
    "mobilenet": Model("random/mobilenet-v2", "", 120),
    "convnext": Model("random/convnext-tiny", "", 120),
    "distilbert": Model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", ".txt", 30, "--length 128"),
    "dinov2": Model("facebook/dinov2-small", "", 40, "--image-size 224"),
}
AUDIO = {
    "whisper": Model("openai/whisper-tiny", ".wav", 100),
    "wav2vec2": Model("facebook/wav2vec2-base-960h", ".wav", 120),
}


def tilewright(log, *arguments):
    """Run a command and return its standard output. Its progress goes to the end of the file `log`."""
    command = [sys.executable, "-m", "tilewright", *map(str, arguments), f"--threads={THREADS}"]
    with log.open("a") as stream:
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=stream, text=True, check=True).stdout


def build(precision, model, settings):
    """Build the model, and return its folder and the log of its commands."""
    folder = settings.folder
    if not (folder / "random").exists():
        from benchmarks import samples  # it needs scikit-image

        samples.write_all(folder)
    saved = folder / f"{Path(model.source).name}-{precision}{os.environ.get('TILEWRIGHT_ISA', '')}"
    source = folder / model.source if model.source.startswith("random/") else model.source
    seconds = model.seconds if settings.time_limit is None else settings.time_limit
    options = [f"--time-limit={seconds}", f"--trials={settings.trials}", f"--db={settings.db}", *model.options.split()]
    if precision == "int8":
        options += ["--quantize=int8", f"--calibration={folder}/fit{model.suffix}"]
    else:
        options.append(f"--dtype={precision}")
    tilewright(log := Path(f"{saved}.log"), "build", source, "--output", saved, *options)
    return saved, log


def beside_peers(precision, model, settings):
    saved, log = build(precision, model, settings)
    options = ["--peers=onnxruntime,openvino", "--seconds=6", "--format=json"]
    if (inputs := settings.folder / f"test{model.suffix}").exists():
        options.append(f"--inputs={inputs}")
    rows = json.loads(tilewright(log, "bench-model", saved, *options))
    gain = min(row["speedup"] for row in rows if row["runtime"] != OURS and row["speedup"])
    for row in rows:
        yield for_people(row) | {"over the fastest": gain if row["runtime"] == OURS else None}


BENCHMARKS = {
    "int8": Benchmark(TEXT_AND_IMAGES, functools.partial(beside_peers, "int8"), trials=12),
    "bfloat16": Benchmark(TEXT_AND_IMAGES, functools.partial(beside_peers, "bfloat16"), trials=12),
    "float32": Benchmark(TEXT_AND_IMAGES | AUDIO, functools.partial(beside_peers, "float32"), trials=12),
}
