"""Rebuilds the shipped prior from the surveyed records. It takes no measurement.

python scripts/train_prior.py
"""

from pathlib import Path

import measured

if __name__ == "__main__":
    surveys = measured.read()
    target = Path(__file__).parents[1] / "tuner" / "cost_model" / "prior.json"
    target.write_bytes(measured.train(surveys))
    records = sum(len(training_set.times) for survey in surveys for training_set in survey.training_sets)
    print(f"{target.name}: {target.stat().st_size >> 10} KiB, from {records} records of {len(surveys)} operators")
