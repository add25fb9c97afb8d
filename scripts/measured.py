"""Read and extend the surveyed records in scripts/measured*.jsonl.xz, which train the priors and feed the replays.

python scripts/measured.py DB    # add a survey's database to its file; it replaces the same workloads
"""

import dataclasses
import functools
import io
import json
import lzma
import sys
from pathlib import Path

from tilewright.cost_model import boosting
from tilewright.cost_model.prior import Prior
from tilewright.cost_model.training_sets import training_sets_of
from tilewright.migrations.knobs import current_records
from tilewright.ops import registry
from tilewright.records import export_records
from tilewright.records.store import validation
from tilewright.search_space.hardware import ISAS

PATH, GPU_PATH = (Path(__file__).with_name(f"measured{kind}.jsonl.xz") for kind in ("", "_gpu"))


@dataclasses.dataclass(eq=False)
class Survey:
    """A survey holds the records of one operator. Only the large surveys, which are replayed, have a name."""

    recorded: list

    def __post_init__(self):
        first = self.recorded[0]
        self.name, self.cold, self.cpu = first.name, first.cold, first.hardware["model"]

    @functools.cached_property
    def space(self):
        return registry.space_of_record(self.recorded[0])

    @functools.cached_property
    def records(self):
        return current_records(self.space, self.recorded)

    @functools.cached_property
    def training_sets(self):
        return training_sets_of(self.space, self.records)


def read(path=PATH):
    """Return the surveys in a file. The records of one run make one survey."""
    records_by_run = {}
    with lzma.open(path, "rt") as lines:
        for line in lines:
            fields = {name: value for name, value in json.loads(line).items() if name not in ("format", "id")}
            records_by_run.setdefault(fields["run"], []).append(validation.from_json(fields))
    return list(map(Survey, records_by_run.values()))


def train(surveys):
    """Train a prior, and return it as JSON. A large survey is weighted like a few operators, not like many."""
    training_sets = [training_set for survey in surveys for training_set in survey.training_sets]
    weighted = [
        dataclasses.replace(training_set, weight=min((48 / len(training_set.times)) ** 0.5, 2))
        for training_set in training_sets
    ]
    return boosting.train(weighted, boosting.PRIOR).to_json()


def prior_without(surveys, left_out):
    """Return a prior that is trained on all the surveys but those in `left_out`."""
    return Prior(train([survey for survey in surveys if survey not in left_out]))


def _workload(line):
    return json.dumps([line[name] for name in ("operator", "hardware", "threads")], sort_keys=True)


def write(db):
    """Add a database's trials to the file, in place of older records of the same workloads.

    The ids are left out, since they are hashes and would not compress.
    """
    export_records(db, text := io.StringIO())
    new = [{name: x for name, x in json.loads(line).items() if name != "id"} for line in text.getvalue().splitlines()]
    new = [line for line in new if line["stage"] == "trial"]
    replaced, path = set(map(_workload, new)), GPU_PATH if ISAS[new[0]["hardware"]["isa"]].gpu else PATH
    with lzma.open(path, "rt") as file:
        lines = [*(line for line in map(json.loads, file) if _workload(line) not in replaced), *new]
    with lzma.open(path, "wt", preset=9) as file:
        file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


if __name__ == "__main__":
    write(*sys.argv[1:])
