"""Rebuild a shipped prior from the surveyed records. It takes no measurement.

python scripts/train_prior.py [--gpu]
"""

import argparse
from pathlib import Path

import measured

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    source, name = (measured.GPU_PATH, "prior_gpu.json") if parser.parse_args().gpu else (measured.PATH, "prior.json")
    surveys, target = measured.read(source), Path(__file__).parents[1] / "tuner" / "cost_model" / name
    target.write_bytes(measured.train(surveys))
    records = sum(len(training_set.times) for survey in surveys for training_set in survey.training_sets)
    print(f"{target.name}: {target.stat().st_size >> 10} KiB, from {records} records of {len(surveys)} operators")
