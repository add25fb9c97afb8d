"""The parts that Hopper's kernels share: wgmma, and the ring between the copying thread and the multiplying warps.

A gate is one of Hopper's mbarriers, in shared memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from tilewright.schedules.cuda.emit import (
    Registers,
    TirExpr,
    barrier,
    either,
    let,
    perform,
    pure,
    select,
    short,
    unrolled,
    when,
)
from tilewright.schedules.cuda.launches import Thread
from tilewright.search_space.cuda.device import WARP, WARPGROUP
from tilewright.search_space.cuda.warpgroups import BARRIER_BYTES, FEW_REGISTERS, MANY_REGISTERS

PART_BYTES = 32  # along k, of one wgmma
_TYPES = {"float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16", "int8": "k32.s32.s8.s8"}


def instruction(dtype: str, columns: int, turned: tuple[bool, bool] = (False, False), held: bool = False) -> str:
    """Return the definition of tw_group_mma, whose text names each of its registers.

    `turned` says which sides are transposed. With `held`, the left side is in registers and not in shared memory.
    """
    count, (kind, constraint) = columns // 2, ("int", "r") if dtype == "int8" else ("float", "f")

    def listed(first: int, length: int) -> str:
        return "{" + ", ".join(f"%{number}" for number in range(first, first + length)) + "}"

    right = count + (4 if held else 1)
    operands = [listed(0, count), listed(count, 4) if held else f"%{count}", f"%{right}", "adding"]
    options = [] if dtype == "int8" else [1, 1, *map(int, turned[1:] if held else turned)]
    text = (
        f"{{ .reg .pred adding; setp.ne.b32 adding, %{right + 1}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}{_TYPES[dtype]} {', '.join(map(str, [*operands, *options]))}; }}"
    )
    sums = ", ".join(f'"+{constraint}"(c[{number}])' for number in range(count))
    shape = f"{dtype}, {kind}, {columns}, {turned[0]:d}, {turned[1]:d}"
    return f'TW_GROUP_{"HELD" if held else "SHARED"}({shape}, "{text}", {sums})'


@contextlib.contextmanager
def products() -> Iterator[None]:
    """Open a batch of wgmma. After it, only this batch may still be under way."""
    perform("tw_group_begin")
    yield
    perform("tw_group_commit")
    perform("tw_group_wait", 1)


def finish(sums: Registers) -> None:
    """Wait for all wgmma. The sums may be read only after this."""
    perform("tw_group_wait", 0)
    with unrolled(sums.count) as index:
        perform("tw_pin", sums.at(index))


class Ring:
    """A ring of `stages` buffers of `size` bytes, which one thread fills and `takers` warps empty.

    Each side keeps its own position in the ring. The buffers lie at the start of shared memory, and their gates at
    `gates`. All threads of the block must make the ring together.
    """

    def __init__(self, thread: Thread, stages: int, size: int, takers: int, gates: int, maps: int) -> None:
        """Emit the set-up of each stage's two gates and the warming of `maps` tensor maps, and then a barrier."""
        self._thread, self._stages, self._size, self._gates = thread, stages, size, gates
        with when(thread.number < stages):
            perform("tw_gate", self._full(thread.number), 1)
            perform("tw_gate", self._empty(thread.number), takers)
        with when(thread.number >= thread.count - 1):
            for number in range(maps):
                perform("tw_warm_map", number)
        barrier()
        self._position = Registers("int32", 2, 0)  # the stage, and the parity of the lap
        self.warp = let(pure("tw_uniform", "int32", thread.warp))

    def fill(self, size: int | None = None) -> tuple[TirExpr, TirExpr]:
        """Wait for the next empty buffer. Return it, and the gate for the copies of its bytes, or of `size` of them."""
        stage, lap = self._turn()
        perform("tw_pass", self._empty(stage), lap ^ 1)
        perform("tw_expect", self._full(stage), size or self._size)
        return let(stage * self._size), self._full(stage)

    def take(self) -> TirExpr:
        """Wait for the next full buffer, and return it."""
        stage, lap = self._turn()
        perform("tw_pass", self._full(stage), lap)
        return let(stage * self._size)

    def release(self, back: int = 1, condition: TirExpr = True) -> None:
        """Hand back the buffer that was taken last, or `back` takes ago."""
        stage = let(self._position[0] - back)
        with when(condition), when(self._thread.lane < 1):
            perform("tw_arrive", self._empty(select(stage < 0, stage + self._stages, stage)))

    def go_to(self, taken: TirExpr) -> None:
        """Move to the position after this many takes."""
        self._position[0], self._position[1] = short(taken % self._stages), short(taken // self._stages % 2)

    def _turn(self) -> tuple[TirExpr, TirExpr]:
        """Return the current stage and the parity of its lap, and move the position on to the next stage."""
        stage, lap = let(self._position[0]), let(self._position[1])
        self._position[0] = stage + 1
        with when(stage >= self._stages - 1):
            self._position[0], self._position[1] = 0, lap ^ 1
        return stage, lap

    def _full(self, stage: TirExpr) -> TirExpr:
        return self._thread.shared.at(self._gates + stage * BARRIER_BYTES)

    def _empty(self, stage: TirExpr) -> TirExpr:
        return self._thread.shared.at(self._gates + BARRIER_BYTES // 2 + stage * BARRIER_BYTES)


class Baton:
    """A lock that two warpgroups hold in turn, the first group first.

    It must be made before the ring, whose barrier it needs.
    """

    def __init__(self, thread: Thread, gates: int) -> None:
        self._thread, self._gates = thread, gates
        with when(thread.number < 2):
            perform("tw_gate", self._gate(thread.number), WARPGROUP // WARP)

    @contextlib.contextmanager
    def held(self, turn: TirExpr) -> Iterator[None]:
        """Hold the baton within this context. `turn` counts the turns of both groups."""
        perform("tw_pass", self._gate(turn % 2), (turn + 3) // 2 % 2)
        yield
        with when(self._thread.lane < 1):
            perform("tw_arrive", self._gate(1 - turn % 2))

    def _gate(self, group: TirExpr) -> TirExpr:
        return self._thread.shared.at(self._gates + group * (BARRIER_BYTES // 2))


def in_roles(thread: Thread, ring: Ring, warps: int, multiply: Callable[[], None], copy: Callable[[], None]) -> None:
    """Emit both roles: the first `warps` multiply, and the next thread copies.

    If the copying thread has a whole warpgroup, that gives up registers to the others.
    """
    trading = thread.count == warps * WARP + WARPGROUP

    def multiplying() -> None:
        if trading:
            perform("tw_take_registers", MANY_REGISTERS)
        multiply()

    def copying() -> None:
        if trading:
            perform("tw_give_registers", FEW_REGISTERS)
        with when(thread.number <= warps * WARP):
            copy()

    either(ring.warp < warps, multiplying, copying)
