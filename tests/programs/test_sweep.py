"""scripts/sweep_operators.py, on one case of every operator."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "sweep_operators.py"


def test_every_operator_agrees_with_eager_or_is_refused(tmp_path):
    options = ["--once", "--cases", "4", "--kernels", "0.4"]
    done = subprocess.run([sys.executable, SCRIPT, tmp_path / "log", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert counts["operators not tried"] == 0 and "fault" not in counts
    assert counts["operators"] >= 400 and counts["kernel"] >= 200 and counts["interpreter"] >= 200
