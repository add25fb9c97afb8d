"""The built-in dense operators in TE. Each function gives the placeholders, and then the output."""

from __future__ import annotations

from tvm import te

from tilewright.schedules.te import programs
from tilewright.schedules.te.library import TE
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import NamedOperator


def linear(op: Linear) -> list[te.Tensor]:
    inputs = TE.placeholders(op.operands(op.m if isinstance(op.m, int) else te.var("m", "int64"), op.n, op.k))
    return [*inputs.values(), op.define(TE, **inputs)]


def named(op: NamedOperator) -> list[te.Tensor]:
    """Return the inputs and the result in TE of a batched product, a convolution or an attention."""
    known = programs.placeholders(op.program)
    inputs = {operand.name: known[operand.tensor] for operand in op.program.inputs}
    return [*inputs.values(), op.define(TE, **inputs)]
