"""Users' own products against the built-in operators, each tuned alike. Run nothing else meanwhile.

python scripts/benchmark_products.py [--db FILE] [--trials N] [--only TEXT]
"""

import argparse
import statistics
import tempfile

import products
import torch

import tilewright as tw
from tilewright.measure import timing
from tilewright.search_space.hardware import detect

CASES = products.cases(product=(128, 1536, 1024), batch=(12, 256, 256, 64), image=(128, 28, 128))


def speed(pair, db, trials):
    """Of the user's operator, over the built-in one's."""
    tw.tune([pair.own, pair.built_in], db, trials=trials, weights="warm", progress=False)
    sides = (pair.built_in, pair.built_in_inputs), (pair.own, pair.inputs)
    samples = timing.interleave([products.bound(tw.load(op, db), inputs) for op, inputs in sides], 2, 200)
    return timing.ratio(*samples), statistics.median(samples[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--db")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose names hold it")
    arguments, ratios = parser.parse_args(), []
    torch.set_num_threads(2)
    print(detect())
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in CASES if arguments.only in name):
            ratio, seconds = speed(CASES[name](), arguments.db or f"{folder}/tuning.db", arguments.trials)
            ratios.append(ratio)
            print(f"{name:36} {seconds * 1e6:7.0f} µs  {ratio:.2f}×", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}×, lowest {min(ratios):.3f}×")


if __name__ == "__main__":
    main()
