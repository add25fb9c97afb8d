"""A sparse matrix times one vector. Registers run down a block, or along a row through a gather."""

from __future__ import annotations

from tvm import tirx

from tilewright.schedules.cpu.emit import Memory, TirExpr, bits_as, let, loop, minimum, tasks, vector_type, zeros
from tilewright.schedules.cpu.emit import splat as broadcast
from tilewright.schedules.cpu.sparse.numbers import Cursor, Sum, Value, add, splat, steps, totals
from tilewright.schedules.cpu.sparse.rows import Rows, Segment
from tilewright.schedules.cpu.sparse.tiles import Operands
from tilewright.search_space.cpu.sparse_products import SpmmSpace
from tilewright.search_space.space import Knobs


def emit(space: SpmmSpace, knobs: Knobs, operands: Operands, matrix: Rows) -> None:
    """Emit the product of a sparse matrix and one vector, which sums and finishes `height` rows at a time."""
    op, numbers, height = space.op, operands.numbers, knobs["height"]
    with tasks(knobs["parts"], knobs["threads"]) as part, matrix.bands(part) as band, matrix.segments(band) as segment:
        sums, first = numbers.stack(height), let(segment.row * height)
        numbers.store(sums, 0, _sums(space, knobs, operands, matrix, segment))
        with loop(0, minimum(op.rows - first, height) if op.rows % height else height) as r:
            row = let(first + r)
            operands.finish(numbers.load(sums, r), *((0, row) if op.right else (row, 0)))


def _sums(space: SpmmSpace, knobs: Knobs, operands: Operands, matrix: Rows, segment: Segment) -> Value:
    """Emit one segment's product with x, and return its sum for each row of the block.

    With the knob `gather`, whole vectors of non-zeros go first, and the rest are taken one at a time.
    """
    numbers, height, unroll, x = operands.numbers, knobs["height"], knobs["unroll"], operands.x
    position, results = Cursor(segment.start), []
    if knobs["gather"]:
        lanes = space.lanes
        sums = [Sum(numbers, numbers.zeros(lanes)) for _ in range(unroll)]
        for length in sorted({unroll, 1}, reverse=True):
            with steps(position, segment.stop, length * lanes) as at:
                for i in range(length):
                    columns = matrix.columns.memory.load(at + i * lanes, lanes).astype(vector_type("int32", lanes))
                    values = numbers.load(matrix.values, at + i * lanes, lanes)
                    sums[i].add_product(values, (_gathered(x, let(columns), lanes),))
        results.append(totals([add(*(total.get() for total in sums))]))
    sums = [Sum(numbers, numbers.zeros(height)) for _ in range(unroll)]
    for length in sorted({unroll, 1}, reverse=True):
        with steps(position, segment.stop, length) as at:
            for i in range(length):
                if distance := knobs["prefetch"]:
                    x.prefetch(matrix.columns[at + (i + 4 * distance)] * numbers.halves, 1)
                factor = splat(numbers.load(x, matrix.columns[at + i]), height)
                sums[i].add_product(numbers.load(matrix.values, (at + i) * height, height), factor)
    return add(*results, *(total.get() for total in sums))


def _gathered(x: Memory, columns: TirExpr, lanes: int) -> TirExpr:
    """Gather elements of x by x86's own intrinsic. LLVM's portable one takes a vector of pointers, which TIR lacks."""
    operands = zeros("float32", lanes), tirx.address_of(x.load(0)), columns
    if lanes == 16:
        name, rest = "avx512.mask.gather.dps.512", (broadcast(tirx.const(True, "bool"), lanes), tirx.const(4, "int32"))
    else:
        everything = bits_as("float32", broadcast(tirx.const(-1, "int32"), lanes))
        name, rest = "avx2.gather.d.ps.256", (everything, tirx.const(4, "int8"))
    return let(tirx.call_llvm_intrin(vector_type("float32", lanes), f"llvm.x86.{name}", *operands, *rest))
