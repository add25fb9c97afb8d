"""The space of `quantized_linear` on a GPU.

All engines decode the weight in registers:
- "gemv" multiplies on CUDA cores, and "gemv_mma" on tensor cores. Both read straight from memory, `ahead` chunks at a
  time, and with `early` a round before their turn. `slices` warps share k.
- "gemm" keeps `ahead` stages in shared memory.
- "warpgroups", for Hopper, does so too. TMA fills the stages, and wgmma multiplies.

A warp has `tiles` of 16 channels and `warp_m` rows, and a block has `warps_n` × `block_m` / `warp_m` warps.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import InputError
from tilewright.search_space.cuda import device
from tilewright.search_space.cuda.code_tiles import CHANNELS, CHUNK, STEP, CodeTiles, InputTerms
from tilewright.search_space.cuda.device import WARP, WARPGROUP, WARPGROUPS, CudaSpace, Work, powers
from tilewright.search_space.cuda.gemm import GemmOutput, Tile
from tilewright.search_space.cuda.warpgroups import BARRIER_BYTES, MANY_REGISTERS
from tilewright.search_space.hardware import WGMMA
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.layouts.base import Fragments, Layouts
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.space import Knob, Knobs, Workload
from tilewright.search_space.weight_formats import CODE_TYPES

SUM_PADDING = 4
_MOST_WARPS = 16
_STAGED = ("gemm", WARPGROUPS)
# 255 · 128 · k then stays below 2^31.
_LONGEST_INTEGER_SUM = 1 << 16


class CudaLowBitSpace(CudaSpace):
    """The space of a low-bit linear layer on a GPU.

    Attributes:
        whole: True if the sums need no scaling until they are complete.
        sums_x: True if the sums are corrected by the sums of x.
    """

    version = 2

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, QuantizedLinear)
        self.op = op = workload.op
        if op.weight.dtype not in CODE_TYPES or op.weight.subgroup_size:
            raise InputError(f"{op} has no CUDA schedule: its weight's format is for CPUs only")
        self.m, self.packed = max(workload.size, 1), CodeTiles(op)
        self.result = GemmOutput(1, op.rows, op.n, op.epilogue_effect(op.out_dtype))
        self.whole = self.packed.integers and not (self.packed.grouped or op.quantizes_x or op.k > _LONGEST_INTEGER_SUM)
        self.sums_x = self.packed.centred or op.weight.zeros in ("original", "rescale")
        self._room = device.shared_limit(workload.hardware)
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        """Return the knobs. The number of rows decides which engines are offered."""
        engines = {"gemv_mma": self.m <= 32, "gemv": self.m <= 4, "gemm": self.m > 4}
        engines[WARPGROUPS] = self.m > 4 and WGMMA in self.workload.hardware.extensions
        return [
            Knob("engine", lambda _: [name for name, suits in engines.items() if suits]),
            Knob("block_m", self._block_rows),
            Knob("warp_m", self._warp_rows),
            Knob("tiles", self._tiles),
            Knob("warps_n", self._warps),
            Knob("slices", self._slices),
            Knob("ahead", self._aheads),
            Knob("early", self._earlies),
            Knob("split", lambda knobs: device.splits(self._blocks(knobs), self.packed.chunks, 2 * knobs["slices"])),
        ]

    def layouts(self, knobs: Knobs) -> Layouts:
        return {"weight": Fragments()}

    def activations(self, knobs: Knobs) -> InputTerms:
        return InputTerms.of(self.packed, knobs["engine"] != "gemv", knobs["engine"] == WARPGROUPS)

    def threads(self, knobs: Knobs) -> int:
        copying = 0
        if knobs["engine"] == WARPGROUPS:
            copying = WARPGROUP if self.trades_registers(knobs) else WARP
        return int(WARP * knobs["block_m"] // knobs["warp_m"] * knobs["warps_n"] * knobs["slices"] + copying)

    def trades_registers(self, knobs: Knobs) -> bool:
        """Return whether the copying warpgroup hands most of its registers to the two that multiply."""
        two = knobs["engine"] == WARPGROUPS and knobs["warps_n"] * WARP == 2 * WARPGROUP
        return two and self._registers(knobs) > device.register_limit(3 * WARPGROUP)

    def columns(self, knobs: Knobs) -> int:
        return int(CHANNELS * knobs["tiles"] * knobs["warps_n"])

    def stage(self, knobs: Knobs) -> tuple[Tile, Tile]:
        """Return the tiles of one chunk of the weight and of x.

        A step of padding keeps the rows that are read together in different banks.
        """
        x = self.activations(knobs)
        weight = Tile(knobs["tiles"] * knobs["warps_n"], self.packed.chunk_bytes)
        return weight, Tile(knobs["block_m"] * x.terms, CHUNK * x.itemsize, 0 if x.dealt else STEP * x.itemsize)

    def stage_bytes(self, knobs: Knobs) -> int:
        size = sum(tile.bytes for tile in self.stage(knobs))
        return int(round_up(size, device.SWIZZLE_BYTES if knobs["engine"] == WARPGROUPS else 1))

    def shared_bytes(self, knobs: Knobs) -> int:
        staged = knobs["ahead"] * self.stage_bytes(knobs) if knobs["engine"] in _STAGED else 0
        gates = knobs["ahead"] * BARRIER_BYTES if knobs["engine"] == WARPGROUPS else 0
        return int(max(staged, 4 * knobs["slices"] * knobs["block_m"] * (self.columns(knobs) + SUM_PADDING)) + gates)

    def works(self, knobs: Knobs) -> Sequence[Work]:
        """Count the instructions, loads and waits of a candidate's main kernel."""
        op, packed, hardware, x = self.op, self.packed, self.workload.hardware, self.activations(knobs)
        rows, columns, engine, split = knobs["block_m"], self.columns(knobs), knobs["engine"], knobs["split"]
        chunks, warps_m = ceil_div(packed.chunks, split), rows // knobs["warp_m"]
        codes, products = warps_m * columns * chunks * CHUNK, rows * columns * chunks * CHUNK
        weight_bytes = columns // CHANNELS * chunks * packed.chunk_bytes
        x_bytes = rows * chunks * CHUNK * x.terms * x.itemsize
        staged = engine in _STAGED
        decoding = 1 if packed.integers else 2  # instructions for each code
        instructions = codes * (3 if packed.tabled else decoding)
        if not self.whole:  # each block's sums are scaled
            instructions += products / packed.unit * (4 if engine == "gemv" else 1) * (2 if packed.integers else 1)
        if engine == "gemv":
            instructions += products / 4 if packed.integers else products + codes
        # This is how many times over a block reads its x.
        readers = knobs["warps_n"] * {"gemv": 8, WARPGROUPS: 1 / 4}.get(engine, 1)
        reads = x_bytes * readers + weight_bytes * (warps_m + 1 if staged else warps_m)
        # A NormalFloat is several halves, and the sums of x are a further tile.
        passes: float = x.terms
        if packed.tabled and not packed.integers:
            passes = max(passes, 3 if x.dtype == "bfloat16" else 2)
        if self.sums_x:
            passes *= 1 + 1 / knobs["tiles"]
        unit = WARPGROUPS if engine == WARPGROUPS else "tensor"
        tensor_cycles = device.product_cycles(hardware, products * passes * x.itemsize / 2, unit)
        others = device.pass_cycles(hardware, 4 * split * self.m * op.n) if split > 1 else 0
        if x.prepared:
            others += device.pass_cycles(hardware, 4 * self.m * op.k)
        in_flight = (knobs["ahead"] - 1 if staged else knobs["ahead"]) + knobs["early"]
        work = Work(
            kernel="product",
            shape=(self.threads(knobs), *(knobs[name] for name in ("engine", "warp_m", "tiles", "ahead", "early"))),
            blocks=self._blocks(knobs) * split,
            threads=self.threads(knobs),
            registers=self._registers(knobs),
            shared=self.shared_bytes(knobs),
            products=0 if engine == "gemv" else tensor_cycles,
            # Each read of 16 bytes adds one instruction, and each slice's result adds 12.
            instructions=instructions + reads / 16 + 12 * rows * columns * knobs["slices"],
            shared_reads=reads,
            loaded=weight_bytes + x_bytes * min(self.m / rows, 1),
            # A block waits twice whatever its length, and once for each round of the chunks in flight.
            waits=2 + ceil_div(chunks, knobs["slices"]) / in_flight,
            traffic=op.bytes(self.m),
            others=others,
            features={
                **{name: value for name, value in knobs.items() if name != "engine"},
                **{f"engine_{name}": engine == name for name in ("gemv", *_STAGED)},
                "useful": self.m * op.n / (self._blocks(knobs) * rows * columns),
            },
        )
        return [work]

    def _block_rows(self, knobs: Knobs) -> list[int]:
        if knobs["engine"] in _STAGED:
            return [
                rows
                for rows in powers(16, 128 if knobs["engine"] == "gemm" else 256, self.m)
                if self._fits({**knobs, "block_m": rows})
            ]
        return powers(1, 4, self.m)[:1] if knobs["engine"] == "gemv" else powers(8, 32, self.m)

    def _warp_rows(self, knobs: Knobs) -> list[int]:
        rows = knobs["block_m"]
        return powers(max(rows // 4, 16), min(rows, 64)) if knobs["engine"] == "gemm" else [rows]

    def _tiles(self, knobs: Knobs) -> list[int]:
        fitting = [tiles for tiles in powers(2, 4, self.packed.tiles) if self._fits({**knobs, "tiles": tiles})]
        return [*fitting, 1] if self.packed.tiles > 1 else [1]

    def _warps(self, knobs: Knobs) -> list[int]:
        least = _fewest_warps(knobs)
        counts = powers(least, 8 if knobs["engine"] in _STAGED else 2, ceil_div(self.packed.tiles, knobs["tiles"]))
        return [count for count in counts if count == least or self._fits({**knobs, "warps_n": count})]

    def _slices(self, knobs: Knobs) -> list[int]:
        counts = powers(1, 1 if knobs["engine"] in _STAGED else _MOST_WARPS, self.packed.chunks)
        return [count for count in counts if count == 1 or self._fits({**knobs, "slices": count})]

    def _aheads(self, knobs: Knobs) -> list[int]:
        staged, most = knobs["engine"] in _STAGED, ceil_div(self.packed.chunks, knobs["slices"])
        counts = [count for count in ((3, 4, 6) if staged else (2, 4)) if count <= most]
        return [*(count for count in counts if self._fits({**knobs, "ahead": count})), 2 if staged else 1]

    def _earlies(self, knobs: Knobs) -> list[int]:
        rounds = knobs["engine"] not in _STAGED and knobs["ahead"] == 1 and self.packed.chunks > knobs["slices"]
        return [1, 0] if rounds and self._fits({**knobs, "early": 1}) else [0]

    def _fits(self, chosen: Knobs) -> bool:
        """Return whether the knobs so far fit the GPU, with the least value of each later knob."""
        least = {"warp_m": self._warp_rows(chosen)[-1], "tiles": 1, "warps_n": _fewest_warps(chosen), "slices": 1}
        knobs = {**least, "ahead": 2 if chosen["engine"] in _STAGED else 1, **chosen}
        threads = self.threads(knobs)
        limit = MANY_REGISTERS if self.trades_registers(knobs) else device.register_limit(threads)
        roomy = threads <= WARP * _MOST_WARPS and self._registers(knobs) <= limit
        return roomy and self.shared_bytes(knobs) <= self._room

    def _registers(self, knobs: Knobs) -> int:
        """Estimate a thread's registers.

        They hold the sums, one block's sums, the codes as loaded and as decoded, and addresses.
        """
        rows, tiles, bits = knobs["warp_m"], knobs["tiles"], self.op.weight.codes.bits
        sums = tiles * rows * 2 if knobs["engine"] == "gemv" else tiles * rows // 2
        loaded = tiles * (2 * bits + self.packed.note_words) * (1 if knobs["engine"] in _STAGED else knobs["ahead"])
        if knobs.get("early"):  # a second round of codes, and a round of x
            x = self.activations(knobs)
            loaded += loaded + 8 * x.terms * x.itemsize * (rows if knobs["engine"] == "gemv" else rows // 8) - 16
        # The last term of each total below is a flat allowance, for addresses and all else.
        all_sums = sums if self.whole else 2 * sums
        if knobs["engine"] == WARPGROUPS:  # two steps are decoded at a time, and x stays in shared memory
            decoded = tiles * (48 if self.packed.tabled else 16)
            return int(all_sums + (rows // 2 if self.sums_x else 0) + loaded + decoded + 32)
        return int(all_sums + loaded + tiles * (24 if self.packed.tabled else 8) + rows // 2 + 48)

    def _blocks(self, knobs: Knobs) -> int:
        return int(ceil_div(self.m, knobs["block_m"]) * ceil_div(self.op.n, self.columns(knobs)))


def _fewest_warps(knobs: Knobs) -> int:
    return WARPGROUP // WARP if knobs["engine"] == WARPGROUPS else 1
