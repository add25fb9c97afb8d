"""Fused programs, convolution and attention against their targets. Run nothing else meanwhile.

    python scripts/benchmark_programs.py [--db FILE] [--trials N] [--only NAME] [SECTION ...]

It takes about half an hour on two cores. With --db, a second run skips the tuning.
"""

import argparse
import functools
import statistics
import sys
import tempfile

import programs
import torch

import tilewright as tw
from tilewright.benchmark import comparison
from tilewright.records import output
from tilewright.search_space.hardware import detect

THREADS = 2
ROUNDS = 30


def fused(cases):
    return {name: functools.partial(tw.ops.from_function, *case) for name, case in cases.items()}


def resnet50(layout):
    """Its distinct convolutions as (channels, side, filters, kernel, stride), with the stride in the 3×3."""
    shapes, channels, side = [(3, 224, 64, 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        small = side // stride
        shapes += [
            (channels, side, width, 1, 1),
            (width, side, width, 3, stride),
            (channels, side, 4 * width, 1, stride),
        ]
        shapes += [(width, small, 4 * width, 1, 1), (4 * width, small, width, 1, 1), (width, small, width, 3, 1)]
        channels, side = 4 * width, small
    conv = functools.partial(tw.ops.conv2d, layout=layout, bias=True, epilogue="relu")
    return {
        f"{c}x{s}x{s}_{k}x{k}s{step}_{f}": functools.partial(conv, 1, c, s, s, f, k, stride=step, padding=k // 2)
        for c, s, f, k, step in shapes
    }


def windows():
    """Depthwise, grouped and 1-D layers of well-known networks, for any batch and size, as a model has them."""

    def conv(channels, image, filters, kernel, stride=1, groups=1, padding=None):
        one_axis = isinstance(image, int)
        sizes = (1, tw.Dynamic(image)) if one_axis else map(tw.Dynamic, image)
        padding = kernel // 2 if padding is None else padding
        kernel, stride, padding = ((1, kernel), (1, stride), (0, padding)) if one_axis else (kernel, stride, padding)
        options = {"stride": stride, "padding": padding, "groups": groups, "layout": "nhwc"}
        return functools.partial(tw.ops.conv2d, tw.Dynamic(1), channels, *sizes, filters, kernel, bias=True, **options)

    return {
        "mobilenet_3x3": conv(144, (56, 56), 144, 3, groups=144),
        "mobilenet_3x3_s2": conv(96, (112, 112), 96, 3, 2, groups=96),
        "mobilenet_3x3_late": conv(576, (14, 14), 576, 3, groups=576),
        "efficientnet_5x5": conv(240, (28, 28), 240, 5, groups=240),
        "convnext_7x7": conv(96, (56, 56), 96, 7, groups=96),
        "convnext_7x7_late": conv(384, (14, 14), 384, 7, groups=384),
        "resnext_groups_of_4": conv(128, (56, 56), 128, 3, groups=32),
        "resnext_groups_of_8": conv(256, (28, 28), 256, 3, groups=32),
        "resnext_groups_of_16": conv(512, (14, 14), 512, 3, groups=32),
        "whisper_first": conv(80, 3000, 384, 3),
        "whisper_second": conv(384, 3000, 384, 3, 2),
        "wav2vec2_first": conv(1, 16000, 512, 10, 5, padding=0),
        "wav2vec2_second": conv(512, 3199, 512, 3, 2, padding=0),
        "wav2vec2_positions": conv(768, 49, 768, 128, groups=16),
        "conformer_depthwise": conv(256, 500, 256, 31, groups=256),
    }


def attention():
    op = functools.partial(functools.partial, tw.ops.attention)
    return {
        "minilm": op(1, 12, 128, 128, 32),
        "minilm_padded_batch": op(8, 12, 64, 64, 32, mask="padding"),
        "gpt2_prefill": op(1, 12, 128, 128, 64, causal=True),
        "gpt2_long_prefill": op(1, 12, 1024, 1024, 64, causal=True),
        "gpt2_decode": op(1, 12, 1, 512, 64),
        "smollm2_prefill": op(1, 9, 512, 512, 64, kv_heads=3, causal=True),
        "smollm2_decode": op(1, 9, 1, 2048, 64, kv_heads=3),
    }


SECTIONS = {
    "listed": (fused(programs.LISTED), ["torch", "inductor"]),
    "more": (fused(programs.MORE), ["torch", "inductor"]),
    "conv": (resnet50("nhwc"), ["torch", "onednn"]),
    "conv_nchw": (resnet50("nchw"), ["torch", "onednn"]),
    "windows": (windows(), ["torch", "onednn"]),
    "attention": (attention(), ["torch", "inductor"]),
}


def measure(makers, peers, db, trials):
    rows = []
    for name, make in makers.items():
        op = make()
        tw.tune({name: op}, db, trials=trials, progress=False)
        figures = comparison.compare(tw.load(op, db), op.sizes[0], peers, cold=False, rounds=ROUNDS).figures()
        rows.append({"name": name, "operator": {"family": op.family}, "size": op.sizes[0], **figures})
        print(f"{name}: {figures['speedup']:.2f}×", file=sys.stderr)
    output.write(rows, "table", comparison.for_people)
    speedups = [row["speedup"] for row in rows]
    print(f"geometric mean {statistics.geometric_mean(speedups):.3f}×, lowest {min(speedups):.3f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--db")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--only", action="append", metavar="NAME")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    torch.set_num_threads(THREADS)
    print(detect())
    with tempfile.TemporaryDirectory() as folder:
        for section in arguments.sections or SECTIONS:
            makers, peers = SECTIONS[section]
            if chosen := {name: make for name, make in makers.items() if name in (arguments.only or [name])}:
                print(f"\n== {section}", flush=True)
                measure(chosen, peers, arguments.db or f"{folder}/tuning.db", arguments.trials)


if __name__ == "__main__":
    main()
