"""Files that db2cb5b wrote. Every later release must open them whole: never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.records import Database, import_records
from tilewright.search_space.hardware import detect
from tilewright.serving.selection import choice_of

FIXTURES = Path(__file__).with_name("format_1")


@pytest.fixture
def old(tmp_path):
    return shutil.copy(FIXTURES / "tuning.db", tmp_path / "old.db")


def test_the_database_and_the_export_hold_the_same_records(old, db, contents):
    import_records(FIXTURES / "records.jsonl", db)
    assert contents(old) == contents(db)
    ids = [json.loads(line)["id"] for line in (FIXTURES / "records.jsonl").read_text().splitlines()]
    assert [record.id for record in contents(old)] == ids
    assert len(ids) == 25
    assert {record.name for record in contents(old)} == {"up", "decode", "half"}


def test_every_old_record_still_names_a_candidate(old, contents):
    assert all(choice_of(record) for record in contents(old))
    assert {finding.kind for finding in tw.check_records(old)} <= {"stale"}


@pytest.mark.filterwarnings("ignore:.*tuned for")
def test_an_old_database_loads_a_correct_kernel(old):
    op = tw.ops.linear(48, 200, 300, bias=True, epilogue="gelu")
    kernel = tw.load(op, old, threads=2, fallback=True)
    x, weight, bias = torch.randn(48, 300), torch.randn(200, 300) / 17, torch.randn(200)
    torch.testing.assert_close(
        kernel(x, weight, bias), torch.nn.functional.gelu(x @ weight.T + bias), atol=1e-4, rtol=0
    )
    if "avx2" in detect().flags:
        with Database(old) as database:
            (best,) = database.best(tw.records.Filter(name="up"))
        assert kernel.knobs[48] == choice_of(best).knobs
