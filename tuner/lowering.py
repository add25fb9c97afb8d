"""This module lets a user teach `from_function` a new operator. docs/programs.md has an example."""

from tilewright.ops.aten import functions as _builtin  # noqa: F401 (a user's entry must come after these)
from tilewright.ops.aten.registry import at, cast, compute, select
from tilewright.ops.aten.registry import lowering as register
from tilewright.search_space.ir.expressions import apply, below, checked
from tilewright.search_space.ir.tensors import reduce

__all__ = ["apply", "at", "below", "cast", "checked", "compute", "reduce", "register", "select"]
