import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest

import tilewright as tw
from tilewright.search_space.hardware import detect

HERE = Path(__file__).parent
OFFLINE = HERE.parents[1] / "scripts" / "offline"


@pytest.fixture(scope="module")
def seen(tmp_path_factory, private_cache):
    if subprocess.run([OFFLINE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("Ray is only started in a network namespace, which needs unshare and ip")
    folder = tmp_path_factory.mktemp("cluster")
    # Ray takes half a minute to give a node up, unless it is told to be quicker.
    hasty = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0", "PYTHONUNBUFFERED": "1"}
    command = [OFFLINE, sys.executable, HERE / "scenarios.py", folder]
    done = subprocess.run(
        command, env={**os.environ, **hasty}, capture_output=True, text=True, timeout=400, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "seen.json").read_text())


def test_a_lost_nodes_trials_are_retried_and_not_held_against_them(seen):
    run = seen["losing a node"]
    trials = [record for record in run["records"] if record["stage"] == "trial"]
    assert run["records before"] < len(trials) == len({str(record["knobs"]) for record in trials}) == 32
    assert {record["status"] for record in run["records"]} == {"ok"}
    assert max(run["records"], key=lambda record: record["created"])["stage"] == "final"
    assert sum("was lost" in warning for warning in run["warnings"]) == 1
    assert run["works"] and run["still connected"]


def test_a_measurement_has_its_node_to_itself(seen):
    run = seen["losing a node"]
    assert run["free CPUs"] == 0
    # The driver has more cores than these pinned nodes, if the machine has.
    assert {(record["hardware"]["cores"], record["threads"]) for record in run["records"]} == {(1, 1)}


@pytest.mark.skipif(detect().isa not in ("avx2", "avx512"), reason="it needs two instruction sets")
def test_unlike_nodes_are_tuned_apart(seen):
    run, kinds = seen["unlike nodes"], [detect().isa, "sse2"]
    assert run["kinds"] == [kinds, kinds]
    trials = Counter((r["family"], r["hardware"]["isa"]) for r in run["records"] if r["stage"] == "trial")
    assert trials == {(family, isa): 3 for family in ("spmm", "scheduled") for isa in kinds}
    assert len({(record["run"], record["hardware"]["isa"]) for record in run["records"]}) == 2
    assert len({record["run"] for record in run["records"]}) == 2
    assert ["no thirds" in record["log"] for record in run["records"] if record["status"] != "ok"] == [True, True]


def test_a_model_is_tuned_by_a_driver_with_no_compiler(seen):
    assert seen["a model"] == ["ok"]


def test_a_driver_outside_the_cluster_tunes_through_rays_client(seen):
    status, message, trials = seen["a client"]
    assert (status, trials) == (0, ["ok", "ok"]), message


@pytest.mark.parametrize(
    ("case", "cause"), [("no cluster", "no Ray cluster answers at"), ("too many threads", "fewer than threads=4")]
)
def test_a_cluster_that_cannot_measure_says_why(seen, case, cause):
    status, message, wrote = seen[case]
    assert (status, cause in message, "Traceback" in message, wrote) == (1, True, False, False)


@pytest.mark.parametrize(
    ("failures", "attempts", "message"),
    [
        ([ConnectionAbortedError("no server")] * 2, 3, "none has a CPU"),
        ([ConnectionAbortedError("no server")] * 3, 3, "cannot join .*: no server"),
        ([ConnectionError("wrong token")], 1, "cannot join .*: wrong token"),
    ],
)
def test_joining_is_tried_again_only_if_the_clients_server_died(db, monkeypatch, failures, attempts, message):
    ray = Mock(is_initialized=lambda: False, init=Mock(side_effect=[*failures, None]), nodes=list)
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with pytest.raises(tw.TuningError, match=message):
        tw.tune(tw.ops.linear(1, 8, 8), db, ray="auto")
    assert ray.init.call_count == attempts


def test_without_ray_the_error_names_the_extra(db, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with pytest.raises(tw.Error, match=r"\.\[ray\]"):
        tw.tune(tw.ops.linear(1, 8, 8), db, ray="auto")
    assert tw.tune(tw.ops.linear(1, 8, 8), db, trials=1, progress=False).best.status == "ok"
