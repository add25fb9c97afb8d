import os

import pytest
import torch

import tilewright as tw
from tilewright.measure import pool
from tilewright.search_space import cpus

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "35 30 0:31 {} /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"
OTHERS = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n36 30 0:32 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"


def v1(folder, quota):
    return {f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("mount", "groups", "files", "expected"),
    [
        (V2, "0::/", {"cpu.max": "200000 100000"}, 2),
        (V2, "0::/", {"cpu.max": "max 100000"}, 64),
        (V2, "0::/pods/a/b", {"pods/a/cpu.max": "200000 100000", "pods/a/b/cpu.max": "max 100000"}, 2),
        (V2, "0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "150000 50000", "c/cpu.max": "1 9"}, 3),
        (V2, "0::/", {"cpu.max": "250000 100000"}, 2),
        (V2, "0::/", {"cpu.max": "10000 100000"}, 1),
        (V2, "0::/", {"cpu.max": "12800000 100000"}, 64),
        (V1.format("/docker/1f"), "3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", v1(".", "200000"), 2),
        (V1.format("/"), "2:cpu,cpuacct:/jobs/7", v1("jobs", "200000") | v1("jobs/7", "-1") | v1(".", "-1"), 2),
        (V1.format("/docker/1f"), "2:cpu,cpuacct:/", v1(".", "400000"), 4),
        (V1.format("/"), "2:cpu,cpuacct:/", v1(".", "-1"), 64),
        (V2, "", {}, 64),
    ],
)
def test_quotas_on_a_large_host(tmp_path, monkeypatch, mount, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/mountinfo": OTHERS + mount, "proc/self/cgroup": groups, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")
    assert cpus.usable(tmp_path) == expected


def test_the_default_count_follows_them_and_serving_warns(db, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(cpus, "usable", lambda: 2)
    assert (pool.thread_count(None), pool.thread_count(7)) == (2, 7)
    op = tw.ops.linear(4, 8, 8)
    assert tw.tune(op, db, trials=1, progress=False).best.threads == 2
    with pytest.warns(UserWarning, match=r"torch runs 64 threads.*set_num_threads\(2\)"):
        tw.load(op, db)


def test_binding_threads_hides_no_cpu_from_the_tuner_or_its_processes(python):
    script = """
import os, torch
from tilewright.measure.process import Process
from tilewright.search_space import cpus
process = Process("builtins:object")
process.start()
print(len(os.sched_getaffinity(0)), len(cpus.allowed()), len(os.sched_getaffinity(process._process.pid)))
process.stop()
"""
    count = str(len(os.sched_getaffinity(0)))
    assert python(script, OMP_PROC_BIND="true").split() == ["1", count, count]
