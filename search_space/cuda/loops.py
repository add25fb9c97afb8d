"""The space of one loop nest on a GPU.

Neighbouring threads step along the `coalesced` axis, `vector` elements each. That is a pointwise axis, or "inner" for
an axis of each pass. `along` threads share the passes of a point. A thread has `unroll` points if there are no such
passes, and else takes `unroll` terms at once: if those are all its terms, later passes find them in registers. Where an
operand is contiguous along another axis, a thread also takes `turned` elements along that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tilewright.search_space.cuda import device
from tilewright.search_space.cuda.device import MOST_THREADS, VECTOR_BYTES, WARP, Work, powers
from tilewright.search_space.cuda.gemm import divisor
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.access import Access, accesses, contiguous_axis, contiguous_bytes, moved_bytes
from tilewright.search_space.ir.expressions import Size, SizeEstimate
from tilewright.search_space.ir.nests import Nest, Pass
from tilewright.search_space.ir.program import cost
from tilewright.search_space.space import Cost, Knob, Knobs
from tilewright.search_space.specs import DTYPE_BYTES

INNER = "inner"
# With a second contiguous axis, threads lie in squares of this side.
PATCH_WIDTH = 8
_SECTOR = 32  # the fewest bytes that L2 delivers at a time
_BASE_REGISTERS = 24  # what a thread needs beside its elements
# A thread's instructions: to begin, for each access that it makes anew, and for each round of combining totals.
_START_INSTRUCTIONS, _ACCESS_INSTRUCTIONS, _COMBINE_INSTRUCTIONS = 40.0, 6, 4
# A thread's code is repeated for each element that it holds. These bound its registers, and the time to compile it.
_MOST_VALUES, _MOST_INSTRUCTIONS = 96, 4000


class CudaLoopSpace:
    """The knobs and the analytic model of the kernel for one loop nest. `sweeps` are the passes that have axes."""

    def __init__(self, name: str, nest: Nest, hardware: Hardware, value: SizeEstimate) -> None:
        """Analyse the nest: its passes' instructions for one element, and the contiguous bytes along each axis."""
        self.name, self.nest, self.hardware, self.value = name, nest, hardware, value
        self.extents = {axis: value(extent) for axis, extent in nest.axes.items()}
        self.sweeps = [nest_pass for nest_pass in nest.passes if nest_pass.axes]
        self.terms = max((value(math.prod(nest_pass.axes.values())) for nest_pass in self.sweeps), default=1)
        self.slots = {effect.slot: effect.dtype for effect in nest.effects if effect.op == "fold"}
        self._accesses = [accesses(nest_pass.effects) for nest_pass in nest.passes]
        # An element takes its arithmetic, 2 instructions for each access, and one more.
        self._costs = [
            sum(map(cost, nest_pass.effects)) + 2 * len(accesses(nest_pass.effects)) + 1 for nest_pass in nest.passes
        ]
        self._scores = dict.fromkeys([*([INNER] if self.sweeps else []), *reversed(list(nest.axes))], 0)
        for nest_pass, touched in zip(nest.passes, self._accesses, strict=True):
            for axis, score in contiguous_bytes(touched, self._extents_in(nest_pass)).items():
                self._scores[axis if axis in nest.axes else INNER] += score

    def knobs(self) -> Sequence[Knob]:
        return [
            Knob("coalesced", lambda _: self._contiguous[:2]),
            Knob("vector", self._vectors),
            Knob("turned", self._turns),
            Knob("along", self._alongs),
            Knob("unroll", self._unrolls),
            Knob("threads", self._threads),
        ]

    @functools.cache  # noqa: B019 (spaces are few, and the analysis is slow)
    def inner_axis(self, number: int) -> str:
        """Return the axis along which the pass of this number moves most bytes."""
        nest_pass = self.nest.passes[number]
        scores = contiguous_bytes(self._accesses[number], self._extents_in(nest_pass))
        return max(list(nest_pass.axes)[::-1], key=scores.__getitem__)

    def second_axis(self, knobs: Knobs) -> str | None:
        """Return another axis along which some operand is contiguous, if the nest is pointwise and has one."""
        others = [axis for axis in self._contiguous if axis != knobs["coalesced"]]
        return others[0] if others and not self.sweeps else None

    def widths(self, knobs: Knobs) -> dict[str, int]:
        """Return how many neighbouring points a thread has, for each pointwise axis along which it has several."""
        widths = {knobs["coalesced"]: knobs["vector"], self.second_axis(knobs): knobs["turned"]}
        return {axis: widths[axis] for axis in self.nest.axes if widths.get(axis, 1) > 1}

    def inner_width(self, knobs: Knobs, number: int) -> int:
        extent = self.nest.passes[number].axes[self.inner_axis(number)]
        return divisor(extent, knobs["vector"]) if knobs["coalesced"] == INNER else 1

    def shared_bytes(self, knobs: Knobs) -> int:
        """Return the bytes of shared memory: eight for each partial result that crosses a warp."""
        if knobs["along"] <= (WARP if knobs["coalesced"] == INNER else 1):
            return 0
        return int(8 * knobs["threads"] * math.prod(self.widths(knobs).values()))

    def cost(self, knobs: Knobs) -> Cost:
        return device.cost_of(self.work(knobs), self.hardware)

    def work(self, knobs: Knobs) -> Work:
        """Count the instructions, loads and waits of a candidate's kernel."""
        threads, along, points = knobs["threads"], knobs["along"], math.prod(self.extents.values())
        per_thread = math.prod(self.widths(knobs).values()) * (1 if self.sweeps else knobs["unroll"])
        blocks = ceil_div(points, per_thread * threads // along)
        instructions, loaded, waits, seen = _START_INSTRUCTIONS * threads, 0.0, 1.0, set()
        for number, nest_pass in enumerate(self.nest.passes):
            width = self.inner_width(knobs, number) if nest_pass.axes else 1
            terms = self.value(math.prod(nest_pass.axes.values()))
            rounds = ceil_div(terms, width * along * knobs["unroll"]) if nest_pass.axes else 1
            visits = rounds * (knobs["unroll"] if nest_pass.axes else 1)
            fresh = [access for access in self._accesses[number] if rounds > 1 or access not in seen]
            seen.update(fresh)
            instructions += (
                threads * visits * (per_thread * width * self._costs[number] + _ACCESS_INSTRUCTIONS * len(fresh))
            )
            if nest_pass.axes:
                instructions += threads * per_thread * _COMBINE_INSTRUCTIONS * math.log2(along)
            loaded += sum(self._sectors(access, number, knobs) for access in fresh) / blocks
            reads = any(not access.write for access in fresh)
            # Combining totals across warps counts as a tenth of a wait for memory.
            waits += (rounds if reads else 0) + (0.1 if along > WARP else 0)
        return Work(
            kernel=self.name,
            shape=tuple(knobs.values()),
            blocks=blocks,
            threads=threads,
            registers=self._held(knobs) + _BASE_REGISTERS,
            shared=self.shared_bytes(knobs),
            instructions=instructions,
            loaded=loaded,
            waits=waits,
            traffic=self._traffic,
            features={
                **{name: value for name, value in knobs.items() if name != "coalesced"},
                "inner": knobs["coalesced"] == INNER,
                "in_registers": self._rounds(knobs) <= knobs["unroll"],
            },
        )

    def describe(self, knobs: Knobs) -> list[str]:
        scores = ", ".join(f"{axis} {score} bytes" for axis, score in self._scores.items())
        return [f"{self.name}: axes {self.extents}, coalesced along {knobs['coalesced']} (contiguous: {scores})"]

    @functools.cached_property
    def _contiguous(self) -> list[str]:
        """The axes along which something large is contiguous, the best first."""
        ranked = sorted(self._scores, key=self._scores.__getitem__, reverse=True)
        large = [axis for axis in ranked if axis == ranked[0] or 8 * self._scores[axis] > self._scores[ranked[0]]]
        return large or [""]

    @functools.cached_property
    def _traffic(self) -> int:
        pairs = zip(self.nest.passes, self._accesses, strict=True)
        return sum(
            {
                a.buffer: moved_bytes(a, self._extents_in(nest_pass)) for nest_pass, touched in pairs for a in touched
            }.values()
        )

    def _extents_in(self, nest_pass: Pass) -> dict[str, int]:
        return {**self.extents, **{axis: self.value(extent) for axis, extent in nest_pass.axes.items()}}

    def _sectors(self, access: Access, number: int, knobs: Knobs) -> float:
        """Estimate the bytes that an access takes from L2.

        They come in sectors, of which a scattered read uses little.
        """
        nest_pass = self.nest.passes[number]
        extents, size = self._extents_in(nest_pass), DTYPE_BYTES[access.dtype]
        coalesced = self.inner_axis(number) if knobs["coalesced"] == INNER and nest_pass.axes else knobs["coalesced"]
        axis, moved = (contiguous_axis(access, extents) or ("", 1))[0], moved_bytes(access, extents)
        if axis == coalesced:
            run = knobs["vector"] * (knobs["along"] if knobs["coalesced"] == INNER else WARP)
        else:
            run = knobs["turned"] * PATCH_WIDTH if axis == self.second_axis(knobs) else 1
        return float(moved * max(_SECTOR / (run * size), 1))

    def _widest(self, extent: Size) -> list[int]:
        narrowest = min((DTYPE_BYTES[access.dtype] for touched in self._accesses for access in touched), default=4)
        return powers(1, divisor(extent, min(VECTOR_BYTES // narrowest, 8)))

    def _vectors(self, knobs: Knobs) -> list[int]:
        if knobs["coalesced"] == INNER:
            extents = [
                nest_pass.axes[self.inner_axis(i)] for i, nest_pass in enumerate(self.nest.passes) if nest_pass.axes
            ]
            return self._small(knobs, "vector", max(map(self._widest, extents), key=len))
        return self._small(knobs, "vector", self._widest(self.nest.axes.get(knobs["coalesced"], 1)))

    def _turns(self, knobs: Knobs) -> list[int]:
        second = self.second_axis(knobs)
        return self._small(knobs, "turned", self._widest(self.nest.axes[second])) if second else [1]

    def _alongs(self, knobs: Knobs) -> list[int]:
        if knobs["coalesced"] != INNER:
            return powers(1, WARP, self.terms)
        counts = powers(1, MOST_THREADS, ceil_div(self.terms, knobs["vector"]))
        return counts[:6]

    def _unrolls(self, knobs: Knobs) -> list[int]:
        rounds = self._rounds(knobs) if self.sweeps else 4
        counts = [rounds] if rounds <= 32 else []
        counts += [count for count in (4, 2, 1) if count <= rounds and count != rounds]
        return self._small(knobs, "unroll", counts)

    def _threads(self, knobs: Knobs) -> list[int]:
        least = knobs["along"] * (1 if knobs["coalesced"] == INNER else PATCH_WIDTH)
        counts = [count for count in (256, 128, 512, 64) if count >= least]
        return [n for n in counts if 2 * self._held(knobs) + _BASE_REGISTERS <= device.register_limit(n)] or [
            max(least, 64)
        ]

    def _small(self, knobs: Knobs, name: str, counts: list[int]) -> list[int]:
        """Return the `counts` for a knob with which a thread's values and code stay within bounds. A 1 always stays."""

        def fits(tried: Knobs) -> bool:
            elements = tried["vector"] * tried.get("turned", 1) * tried.get("unroll", 1)
            registers = device.register_limit(
                tried.get("along", 1) * (1 if tried["coalesced"] == INNER else PATCH_WIDTH)
            )
            roomy = self._held(tried) <= min(_MOST_VALUES, (registers - _BASE_REGISTERS) // 2)
            return roomy and elements * sum(self._costs) <= _MOST_INSTRUCTIONS

        return [count for count in counts if count == 1 or fits({**knobs, name: count})]

    def _rounds(self, knobs: Knobs) -> int:
        return ceil_div(self.terms, knobs["along"] * (knobs["vector"] if knobs["coalesced"] == INNER else 1))

    def _held(self, knobs: Knobs) -> int:
        """Return the registers that a thread's elements take."""
        return int(knobs["vector"] * knobs.get("turned", 1) * knobs.get("unroll", 1) * self._words)

    @functools.cached_property
    def _words(self) -> float:
        reads = ([access for access in touched if not access.write] for touched in self._accesses)
        return max(max(sum(DTYPE_BYTES[access.dtype] for access in touched) for touched in reads) / 4, 1)
