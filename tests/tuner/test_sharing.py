"""Sharing a machine: how many threads a call uses, and that its memory goes back."""

import contextlib
import ctypes
import math
import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.runtime import openmp, sharing, toolchain, torch_arrays
from tilewright.runtime.plan import arena
from tilewright.runtime.saved import numpy_arrays
from tilewright.search_space import cpus


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        pass
    return condition()


class FakeMachine:
    """sharing.c on a machine of eight CPUs, whose counters in /proc the test makes up."""

    SOURCE = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
#include <omp.h>
#include <sched.h>
double now, used, ran, idle_ticks, waits[8];
static int fake_clock(clockid_t clock, struct timespec *time) {
  double seconds = clock == CLOCK_PROCESS_CPUTIME_ID ? used : clock == CLOCK_THREAD_CPUTIME_ID ? ran : now;
  *time = (struct timespec){seconds, (seconds - (long)seconds) * 1e9};
  return 0;
}
static FILE *fake_stat(void) {
  static char text[200];
  const char *lines = "cpu  1 1 1 %.0f 0\\ncpu0 1 1 1 %.0f 0\\ncpu9 1 1 1 %.0f 0\\n"; /* CPU 9 is not allowed */
  int length = sprintf(text, lines, now * 900, idle_ticks, now * 100);
  return fmemopen(text, length, "r");
}
#define clock_gettime fake_clock
#define sched_getaffinity(process, size, cpus) 1
#define fopen(path, mode) fake_stat()
#define WAITED waits[omp_get_thread_num()]
#define read(file, text, room) snprintf(text, room, "%f %f", now - WAITED, WAITED)
#include "SHARING"
"""

    def __init__(self, folder):
        source = folder / "fake.c"
        source.write_text(f"/* {folder} */" + self.SOURCE.replace("SHARING", str(toolchain.LAUNCHER_SOURCES[1])))
        openmp.share()
        self.library = ctypes.CDLL(str(toolchain.openmp_library([source])))
        self.library.tilewright_share((ctypes.c_int * 8)(*range(8)), 8, 8)
        self.width = 8

    def run(self, seconds, free_cpus, own_threads=0, torch_threads=0):
        """Let time pass while others leave `free_cpus`, and return the team's size. `own_threads` are busy threads of
        the same process, and `torch_threads` are busy only while the team is not.
        The CPUs that the team lacks are taken from its threads half a CPU at a time."""
        waits = (ctypes.c_double * 8).in_dll(self.library, "waits")
        for _ in range(round(seconds * 100)):
            busy = max(self.width, torch_threads)
            idle, lacking = max(free_cpus - busy, 0), max(self.width - free_cpus, 0)
            rates = {"now": 1, "ran": 1, "used": busy - lacking + own_threads}
            for name, rate in (rates | {"idle_ticks": idle * os.sysconf("SC_CLK_TCK")}).items():
                ctypes.c_double.in_dll(self.library, name).value += rate / 100
            queuing = min(math.ceil(2 * lacking), self.width)
            for thread in range(queuing):
                waits[thread] += lacking / queuing / 100
            self.width = self.library.tilewright_team_size(8)
        return self.width


@pytest.mark.skipif(not Path("/proc/thread-self/schedstat").exists(), reason="the system keeps no such count")
class TestTheTeam:
    def test_it_follows_the_cpus_that_others_leave(self, tmp_path):
        machine = FakeMachine(tmp_path)
        free = [8, 7.9, 7, 4, 5.2, 0.5, 3, 8]
        assert [machine.run(0.5, count) for count in free] == [8, 8, 7, 4, 5, 1, 3, 8]

    def test_it_seldom_tries_for_cpus_that_other_threads_of_the_process_keep_busy(self, tmp_path):
        machine = FakeMachine(tmp_path)
        machine.run(5, 1, own_threads=7)
        assert [machine.run(0.01, 1, own_threads=7) for _ in range(1000)].count(1) > 950

    def test_it_takes_back_cpus_that_torch_uses_between_its_kernels(self, tmp_path):
        machine = FakeMachine(tmp_path)
        assert machine.run(0.3, 1) == 1
        assert machine.run(0.2, 8, torch_threads=8) == 8

    def test_a_kernel_beside_busy_processes_runs_alone_and_stays_right(self, python):
        script = """
import time, torch, warnings, tilewright as tw
from tilewright.runtime import sharing
warnings.simplefilter("ignore")
torch.set_num_threads(2)
x, w = torch.randn(64, 256), torch.randn(256, 256)
layer, deadline = tw.load(tw.ops.linear(64, 256, 256), "none.db", fallback=True).bind(w), time.monotonic() + 60
def threads_of_torch():
    with sharing.TorchLimit(2):
        return torch.get_num_threads()
while threads_of_torch() > 1 and time.monotonic() < deadline:
    layer(x)
print(threads_of_torch(), torch.get_num_threads(), torch.allclose(layer(x), x @ w.T, atol=1e-3))
"""
        with contextlib.ExitStack() as stack:
            for _ in range(cpus.usable()):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"])).kill)
            assert python(script).split() == ["1", "2", "True"]


def test_a_team_has_no_more_threads_than_the_process_has_cpus(monkeypatch):
    monkeypatch.setattr(sharing, "_adapts", True)
    monkeypatch.setattr(sharing, "_team_size", None)
    openmp.share()
    launcher = ctypes.CDLL(str(toolchain.openmp_library(toolchain.LAUNCHER_SOURCES[1:2])))
    sharing.connect(launcher)
    assert launcher.tilewright_team_size(4096) <= cpus.usable()

    def pinned_later():
        os.sched_setaffinity(0, [min(cpus.allowed())])
        return launcher.tilewright_team_size(4096)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(pinned_later).result() == 1


def test_generate_limits_torch_between_compiled_calls_and_traces_once(monkeypatch, db):
    class Model(torch.nn.Linear):
        def generate(self, x):
            return [(self(x), torch.get_num_threads())[1] for _ in range(3)]

    before = torch.get_num_threads()
    fast = tw.compile(Model(4, 4), db)
    torch.set_num_threads(2)
    try:
        with torch.no_grad():
            with pytest.warns(UserWarning):  # nothing was tuned
                fast(torch.ones(3, 4))
            monkeypatch.setattr(sharing, "_team_size", lambda _: 1)
            with torch.compiler.set_stance("fail_on_recompile"):
                assert fast.generate(torch.ones(3, 4)) == [1, 1, 1]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_a_large_arena_goes_back_while_small_calls_go_on():
    block = arena.take(256 << 20)
    alive = weakref.ref(block.owner)
    arena.give_back(block)
    del block

    def after_a_smaller_call():
        arena.give_back(arena.take(1 << 20))
        return alive() is None

    assert eventually(after_a_smaller_call)


def test_large_calls_in_a_row_share_their_arena(monkeypatch):
    monkeypatch.setattr(arena, "_large", arena._LargeBlocks())
    monkeypatch.setattr(arena._large, "_sweeping", True)
    arena.give_back(block := arena.take(256 << 20))
    assert arena.take(200 << 20) is block
    arena.give_back(block)
    arena.give_back(smaller := arena.take(40 << 20))
    assert smaller is not block
    assert arena.take(256 << 20) is block and arena.take(40 << 20) is smaller


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: arena.take(1 << 50),
        lambda: numpy_arrays.empty([1 << 50], [1], "float32", "cpu"),
        lambda: numpy_arrays.allocate([1 << 40, 1 << 40], np.dtype("float32")),
        lambda: torch_arrays.empty([1 << 50], [1], "float32", "cpu"),
    ],
)
def test_memory_that_is_not_there_is_our_error(allocate):
    with pytest.raises(tw.Error, match="GiB at once"):
        allocate()


def test_a_process_that_loaded_a_model_before_torch_can_save_one(python, tmp_path, recwarn):
    tw.save_model(torch.nn.Linear(8, 8), tmp_path / "first", torch.ones(2, 8), db=tmp_path / "none.db")
    script = """
import sys, numpy as np, tilewright as tw
tw.load_model(sys.argv[1] + "/first")
import torch
tw.save_model(torch.nn.ReLU(), sys.argv[1] + "/second", torch.ones(2, 8), db=sys.argv[1] + "/none.db")
print(tw.load_model(sys.argv[1] + "/second")(np.full((2, 8), 2, np.float32)).sum())
"""
    assert python(script, tmp_path).split() == ["32.0"]
