"""This module has the data that a GPU schedule returns: the CUDA kernels that one candidate launches."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import PointerType, PrimType
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tilewright.schedules.cuda.emit import DeviceMemory, TirExpr, let
from tilewright.search_space.cuda.device import SWIZZLE_BYTES, WARP
from tilewright.search_space.ir.expressions import Size, nodes
from tilewright.search_space.operators.base import Operator

FAILURE = "failure"
# Operands are declared this long. Only their addresses matter.
_ANY_LENGTH = 1 << 62


@dataclass(frozen=True)
class TensorMap:
    """A buffer as TMA sees it: `batch` matrices with no gaps, from which it copies 128 bytes of `box_rows` rows."""

    buffer: str
    itemsize: int
    batch: Size
    rows: Size
    columns: int
    box_rows: int


@dataclass(frozen=True)
class Launch:
    """A launch is one kernel of a candidate. It is skipped if it has no blocks.

    Attributes:
        function: The kernel, which takes all buffers of its candidate, and then all symbols.
        shared: The bytes of shared memory of a block.
        maps: The tensor maps that the kernel's copies name by number. Only a kernel for Hopper has any.
        instruction: The definition of the kernel's wgmma.
        persistent: True if only as many blocks start as the card holds at once. They then share the work of all.
    """

    name: str
    function: tirx.PrimFunc
    blocks: Size
    threads: int
    shared: int
    maps: Sequence[TensorMap] = ()
    instruction: str = ""
    persistent: bool = False


@dataclass(frozen=True)
class Thread:
    """The values that a kernel's code has at hand. The thread is `number` among the `count` threads of its `block`."""

    block: TirExpr
    number: TirExpr
    count: int
    shared: DeviceMemory
    memories: dict[str, DeviceMemory]
    symbols: dict[str, TirExpr]

    @property
    def lane(self) -> TirExpr:
        return self.number % WARP

    @property
    def warp(self) -> TirExpr:
        return self.number // WARP

    def size(self, size: Size) -> TirExpr:
        """Return the value of a size that is a number or a plain symbol."""
        return size if isinstance(size, int) else self.symbols[next(nodes(size)).name]


class Launches:
    """The kernels of one candidate, in order, and the buffers that they share.

    Attributes:
        operands: The tensors of a call, in order. A program that can fail has an int32 flag after its outputs.
        scratch: The bytes of each buffer that lives from one kernel to a later one.
        names: The identifier in the code of each buffer, and of each symbol after a "$".
    """

    def __init__(self, op: Operator, scratch: dict[str, Size]) -> None:
        self.inputs = [spec.name for spec in (*op.constants, *op.variables)]
        self.operands = [*self.inputs, *(spec.name for spec in op.outputs)]
        if op.can_fail:
            self.operands.append(FAILURE)
        self.symbols = op.symbols
        self.scratch = scratch
        self.launches: list[Launch] = []
        self.names = _identifiers([*self.buffers, *(f"${name}" for name in self.symbols)])

    @property
    def buffers(self) -> list[str]:
        return [*self.operands, *self.scratch]

    def script(self) -> str:
        return "\n\n".join(str(launch.function.script()) for launch in self.launches)

    @contextlib.contextmanager
    def kernel(
        self,
        name: str,
        blocks: Size,
        threads: int,
        shared: int = 0,
        *,
        maps: Sequence[TensorMap] = (),
        instruction: str = "",
        persistent: bool = False,
    ) -> Iterator[Thread]:
        """Add a kernel, whose code is what is emitted within this context. The arguments are those of `Launch`."""
        pointer = PointerType(PrimType("uint8"), "global")
        with IRBuilder() as builder, T.prim_func():
            T.func_name(name)
            data = {buffer: T.arg(self.names[buffer], tirx.Var(self.names[buffer], pointer)) for buffer in self.buffers}
            symbols = {
                symbol: T.arg(self.names[f"${symbol}"], tirx.Var(self.names[f"${symbol}"], "int64"))
                for symbol in self.symbols
            }
            memories = {
                buffer: DeviceMemory(T.decl_buffer((_ANY_LENGTH,), "uint8", data=data[buffer], layout=None))
                for buffer in data
            }
            known = blocks if isinstance(blocks, int) and blocks < 2**31 else 2**31 - 1
            with (
                T.launch_thread("blockIdx.x", max(known, 1)) as block,
                T.launch_thread("threadIdx.x", threads) as number,
            ):
                room = T.alloc_buffer((max(shared, 1),), "uint8", scope="shared.dyn", align=SWIZZLE_BYTES, layout=None)
                yield Thread(
                    let(block + 0), number, threads, DeviceMemory(IRBuilder.name("shared", room)), memories, symbols
                )
        self.launches.append(Launch(name, builder.get(), blocks, threads, shared, maps, instruction, persistent))


def _identifiers(names: Sequence[str]) -> dict[str, str]:
    """Return a C identifier for each name.

    Users choose some of the names, so only their letters reach the code. The number keeps them from being a keyword.
    """
    return {name: f"{re.sub('[^a-z]', '', name)[:16]}_arg{number}" for number, name in enumerate(names)}
