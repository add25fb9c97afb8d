"""A seeded share of scripts/sweep_operators.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "sweep_operators.py"


@pytest.mark.parametrize("kind", ["samples", "special"])
def test_operators_agree_with_eager_or_are_refused(tmp_path, kind):
    options = ["--kinds", kind, "--shard", "0/24", "--cases", "3", "--kernels", "0.5"]
    done = subprocess.run([sys.executable, SCRIPT, tmp_path / "log", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert counts["kernel"] >= 30 and counts["interpreter"] >= 30 and "fault" not in counts
