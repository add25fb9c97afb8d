"""The native driver, on plans that are written by hand."""

import ctypes
import json
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from forking import passes_in_a_child

import tilewright as tw
from tilewright.errors import OutOfMemory
from tilewright.runtime import gpu, loader, toolchain, torch_arrays
from tilewright.runtime.plan import arena, build, native
from tilewright.runtime.plan.driver import ConstantExtent, ConstantTable, Driver, StepFailed, UnsupportedSizes
from tilewright.runtime.plan.encoding import KernelCode
from tilewright.runtime.plan.plan import KernelStep, NewObject, OperandStorage, OperatorStep, Plan, StepOperand
from tilewright.runtime.plan.sizes import SizeProgram, SizeRead
from tilewright.runtime.saved import numpy_arrays

# The input is a vector of n > 0 elements. The arena holds a flag, and from byte 64 on one more such vector.
SIZES = SizeProgram(
    reads=[SizeRead(0, "shape", 0)],
    literals=[0, 1, 4, 64],
    operations=[("mul", [0, 3]), ("add", [5, 4]), ("lt", [1, 0])],
    conditions=[7],
    numbers=[1, 0, 2, 4, 6],
)
ZERO = VECTOR = 0  # the layout of a vector starts with its offset of 0
LENGTH, SLOT, ARENA_BYTES = 1, 3, 4
INPUT, RESULT = (StepOperand(OperandStorage.OBJECT, index, VECTOR, 1) for index in (0, 1))
IN_ARENA = StepOperand(OperandStorage.ARENA, SLOT, VECTOR, 1)
TABLE = np.arange(100, 150, dtype=np.int32)
CONSTANTS = ConstantTable([ConstantExtent(TABLE.ctypes.data, TABLE.nbytes, len(TABLE))], lambda _: TABLE)


@pytest.fixture(scope="module")
def launcher():
    return loader.open_launcher(toolchain.launcher())


@pytest.fixture(scope="module")
def address(launcher):
    library = ctypes.CDLL(toolchain.openmp_library([Path(__file__).with_name("kernels.c")]))
    return lambda name: ctypes.cast(library[name], ctypes.c_void_p).value


def new_vector(index):
    return NewObject(index, "int32", VECTOR, 1)


def two_steps(second_operands=(IN_ARENA, RESULT), flag=None):
    """Return a plan whose first kernel writes into the arena, and whose second writes the result."""
    first = KernelStep(0, LENGTH, [INPUT, IN_ARENA], [], None, 0)
    second = KernelStep(1, LENGTH, second_operands, [new_vector(1)], flag, 1)
    return Plan(SIZES, [first, second], [RESULT], ARENA_BYTES, objects=2, timers=2)


@pytest.fixture
def adding(launcher, address):
    """The first kernel adds 1. The second adds 1 up to size 4, and 10 above it."""
    cpu = launcher.cpu()
    variants = [(4, address("add_one")), (64, address("add_ten"))]
    return Driver(two_steps(), [KernelCode(variants[:1], cpu), KernelCode(variants, cpu)], [])


def looking_up(address, device):
    plan = two_steps([StepOperand(OperandStorage.PACKED, 0), IN_ARENA, RESULT], flag=ZERO)
    return Driver(plan, [KernelCode([(1, address(name))], device) for name in ("add_one", "look_up")], [])


@pytest.mark.parametrize("keep_team", [False, True])
@pytest.mark.parametrize(("library", "convert"), [(numpy_arrays, np.asarray), (torch_arrays, torch.from_numpy)])
def test_each_size_gets_its_variant(adding, library, convert, keep_team):
    bound = adding.bind(CONSTANTS, library, keep_team)
    for length, added in [(1, 2), (4, 2), (5, 11), (65, 11), (9_000_000, 11), (3, 2)]:
        x = np.arange(length, dtype=np.int32)
        (y,) = bound.run([convert(x)])
        assert type(y) is type(convert(x)) and np.array_equal(y, x + added)
    assert adding.calls == 6 and all(adding.seconds)


def test_a_new_shape_runs_no_python(adding):
    bound, called = adding.bind(CONSTANTS, numpy_arrays), []
    bound.run([np.zeros(1, np.int32)])
    inputs = [np.zeros(77, np.int32)]
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
    try:
        bound.run(inputs)
    finally:
        sys.setprofile(None)
    assert called == ["run"]


def test_sizes_outside_the_conditions_or_the_limits_are_refused(launcher, address):
    below_four = SizeProgram(SIZES.reads, [4], [("lt", [0, 1])], [2], [])
    driver = Driver(two_steps(), [KernelCode([(1, address("add_one"))], launcher.cpu())] * 2, [], below_four)
    bound = driver.bind(CONSTANTS, numpy_arrays)
    for length in (0, 4):
        with pytest.raises(UnsupportedSizes):
            bound.run([np.zeros(length, np.int32)])
    assert driver.calls == 0 and bound.run([np.zeros(3, np.int32)])[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_raised_flag_names_its_step_and_spoils_no_later_call(launcher, address, monkeypatch, on_gpu):
    monkeypatch.setattr(gpu, "current_stream", lambda _: 0)
    driver = looking_up(address, gpu.CudaDevice(torch.device("cpu")) if on_gpu else launcher.cpu())
    bound = driver.bind(CONSTANTS, numpy_arrays)
    with pytest.raises(StepFailed) as failure:
        bound.run([np.array([3, 49], np.int32)])
    assert failure.value.step is driver.plan.steps[1] and failure.value.kind == 1
    assert bound.run([np.array([3, 48], np.int32)])[0].tolist() == [104, 149] and driver.calls == 1


@pytest.mark.parametrize("waits", [False, True])
def test_a_gpu_supplies_its_stream_and_scratch_memory(address, monkeypatch, waits):
    streams, finished = iter([7, 20, 0]), []
    monkeypatch.setattr(gpu, "current_stream", lambda _: next(streams))
    monkeypatch.setattr(gpu, "finish", lambda: finished.append(True))
    kernel = KernelCode([(1, address("add_stream"))], gpu.CudaDevice(torch.device("cpu"), waits))
    bound, x = Driver(two_steps(), [kernel, kernel], []).bind(CONSTANTS, torch_arrays), torch.arange(3).int()
    assert [bound.run([x])[0].tolist() for _ in range(2)] == [[14, 15, 16], [40, 41, 42]]
    assert len(finished) == (4 if waits else 0)
    with pytest.raises(tw.Error, match="could not be launched: too many blocks"):
        bound.run([torch.arange(101).int()])


def test_a_lack_of_memory_is_our_error_and_the_arena_comes_back(launcher, address, adding):
    adding.bind(CONSTANTS, numpy_arrays).run([np.zeros(3, np.int32)])
    idle_before = {block.address for block in arena.idle_slots if block}
    lacking = Driver(two_steps(), [KernelCode([(1, address("lack_memory"))], launcher.cpu())] * 2, [])
    with pytest.raises(OutOfMemory, match="scratch memory"):
        lacking.bind(CONSTANTS, numpy_arrays).run([np.zeros(3, np.int32)])
    with pytest.raises(OutOfMemory, match="GiB at once"):
        adding.bind(CONSTANTS, numpy_arrays).run([np.broadcast_to(np.int32(0), 1 << 50)])
    assert idle_before and {block.address for block in arena.idle_slots if block} == idle_before


def test_operators_run_between_kernels_and_objects_go_after_their_last_use(launcher, address):
    whole = [StepOperand(OperandStorage.WHOLE, index) for index in range(5)]
    view = [StepOperand(OperandStorage.OBJECT, index, VECTOR, 1) for index in range(5)]
    length, seen = StepOperand(OperandStorage.NUMBER, LENGTH), []

    def strided_product(tensor, factor):
        seen.append(weakref.ref(tensor))
        return (tensor * factor).repeat_interleave(2)[::2]

    steps = [
        KernelStep(0, LENGTH, [view[0], view[1]], [new_vector(1)], None, 0),
        OperatorStep(0, [whole[1], length], new_vector(2), 1),
        KernelStep(0, LENGTH, [view[2], view[3]], [new_vector(3)], None, 2),
        OperatorStep(1, [], NewObject(4), 3),
    ]
    plan = Plan(SIZES, steps, [whole[3], view[3], length, whole[4]], ARENA_BYTES, objects=5, timers=4)
    plan = Plan.from_data(json.loads(json.dumps(plan.to_data())))
    kernels = [KernelCode([(1, address("add_one"))], launcher.cpu())]
    bound = Driver(plan, kernels, [strided_product, lambda: seen[0]() is None]).bind(CONSTANTS, torch_arrays)
    result, its_view, count, was_released = bound.run([torch.arange(3, dtype=torch.int32)])
    assert result.tolist() == its_view.tolist() == [4, 7, 10] and result is not its_view
    assert count == 3 and was_released


def test_calls_leak_no_references(launcher, address):
    bound, good, bad = looking_up(address, launcher.cpu()).bind(CONSTANTS, numpy_arrays), TABLE - 101, TABLE.copy()
    bound.run([good])
    watched = good, bad, *filter(None, arena.idle_slots), bound.callbacks
    before = list(map(sys.getrefcount, watched))
    for _ in range(3):
        result = weakref.ref(bound.run([good])[0])
        with pytest.raises(StepFailed):
            bound.run([bad])
    assert result() is None and list(map(sys.getrefcount, watched)) == before


def test_a_limit_on_threads_holds_for_the_kernels_alone(launcher, address):
    before = torch.get_num_threads()
    driver = Driver(two_steps(), [KernelCode([(1, address("count_threads"))], launcher.cpu(before + 3))] * 2, [])
    assert driver.bind(CONSTANTS, numpy_arrays).run([np.zeros(1, np.int32)])[0].tolist() == [before + 3]
    assert torch.get_num_threads() == before


def check_answers(bound, seed):
    for length in range(20_000 + seed, 400_000, 19_001):
        x = np.arange(length, dtype=np.int32) + seed
        assert np.array_equal(bound.run([x])[0], x + 11)


def test_threads_that_run_at_once_have_arenas_of_their_own(adding):
    bound = adding.bind(CONSTANTS, numpy_arrays)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: check_answers(bound, seed), range(12)))


def test_a_forked_child_runs_the_parents_plan(adding):
    bound = adding.bind(CONSTANTS, numpy_arrays, keep_team=True)
    check_answers(bound, 0)
    assert passes_in_a_child(lambda: check_answers(bound, 1))


def test_a_missing_damaged_or_stale_build_is_named(monkeypatch, tmp_path):
    load, built = native.functions.__wrapped__, build.LIBRARY
    monkeypatch.setattr(build, "LIBRARY", tmp_path / "libdriver.so")
    with pytest.raises(tw.Error, match=r"has not been built; install Tilewright again.*build\.py"):
        load()
    build.LIBRARY.write_bytes(b"not a library")
    with pytest.raises(tw.Error, match="cannot be loaded"):
        load()
    shutil.copyfile(built, build.LIBRARY)
    assert build.is_current() and load()
    monkeypatch.setattr(build, "source_digest", lambda: "crc32-changed")
    assert not build.is_current()
    with pytest.raises(tw.Error, match="built from other sources"):
        load()
