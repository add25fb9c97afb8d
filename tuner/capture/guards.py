"""The conditions on sizes under which a captured graph computes what the model does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch

from tilewright.graph.fake_tensors import expression
from tilewright.ops.aten.sizes import Guards
from tilewright.torch_compat import pytree

if TYPE_CHECKING:
    from tilewright.torch_compat import ShapeEnv

# The packages that tracing itself runs on, which must tell a symbolic size from a number.
_TRACERS = frozenset({"torch", "sympy", "tilewright", *sys.stdlib_module_names}) - {"__main__"}


@contextlib.contextmanager
def sizes_as_integers() -> Iterator[None]:
    """Make `isinstance(size, int)` true of a symbolic size in the model's own code, as it is in eager.

    Otherwise a branch behind that test would be skipped, and leave no guard. Where an object's type does not match,
    `isinstance` asks for its `__class__`. Hold the tracing lock.
    """

    def attribute(size: torch.SymInt, name: str) -> object:
        if name == "__class__":
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__") == "abc" and caller.f_back:  # for `numbers.Integral`
                caller = caller.f_back
            if caller.f_globals.get("__name__", "").partition(".")[0] not in _TRACERS:
                return int
        return object.__getattribute__(size, name)

    torch.SymInt.__getattribute__ = attribute  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        del torch.SymInt.__getattribute__


class ModelGuards(Guards):
    """Collects the guards of a model's trace.

    Args:
        sizes: The extents of the model's inputs.
    """

    def __init__(self, environment: ShapeEnv, sizes: Sequence[int | torch.SymInt]) -> None:
        super().__init__(environment)
        self._sizes = [size for size in sizes if isinstance(size, torch.SymInt)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if "interpolate" in name or "upsample" in name:
            # The decomposition picks other pixels than eager at some sizes, so it only gets sizes that are checked.
            # As plain numbers, those also let a resized constant be computed once.
            first, *rest = args
            pytree.tree_map_only(torch.SymInt, self._fixed, tuple(first.shape[2:]))
            rest, kwargs = pytree.tree_map_only(torch.SymInt, self._fixed, (rest, kwargs))
            args = (first, *rest)
        # A convolution asks in order to pick a back end. Its answers would be taken for granted later on.
        with self.environment.suppress_guards() if name.startswith("conv") else contextlib.nullcontext():
            return super().__torch_function__(func, types, args, kwargs)

    def _fixed(self, size: torch.SymInt) -> int:
        """Fix this size, and each size of the inputs that it depends on, at the traced value. Return that value."""
        symbols = sympy.sympify(expression(size)).free_symbols
        for input_size in [input_size for input_size in self._sizes if expression(input_size) in symbols]:
            int(input_size)  # this adds the guard
        return int(size)

    def rules(self) -> list[sympy.Basic]:
        """Return the conditions that have been collected so far, as sympy's relations."""
        return [*(_loosened(guard) if loosely else guard for guard, loosely in self.binding()), *self.branches]


def _loosened(guard: sympy.Basic) -> sympy.Basic:
    """Return a strict inequality as one that also holds where its sides are equal. Any other guard stays as it is."""
    if isinstance(guard, sympy.StrictLessThan):
        return sympy.Le(*guard.args, evaluate=False)
    if isinstance(guard, sympy.StrictGreaterThan):
        return sympy.Ge(*guard.args, evaluate=False)
    return guard
