"""The conditions on sizes under which a captured graph computes what the model does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from tilewright.graph.fake_tensors import expression
from tilewright.ops.aten.sizes import Guards
from tilewright.torch_compat import pytree

# The packages that tracing itself runs on, which must tell a symbolic size from a number.
_TRACERS = frozenset({"torch", "sympy", "tilewright", *sys.stdlib_module_names}) - {"__main__"}


@contextlib.contextmanager
def sizes_as_integers() -> Iterator[None]:
    """Make `isinstance(size, int)` true of a symbolic size in the model's own code, as it is in eager.

    Otherwise a branch behind that test would be skipped, and leave no guard. Where an object's type does not match,
    `isinstance` asks for its `__class__`. Hold the tracing lock.
    """

    def attribute(size: torch.SymInt, name: str) -> Any:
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
    """`sizes` are those of the model's inputs."""

    def __init__(self, environment: Any, sizes: Sequence[Any]) -> None:
        super().__init__(environment)
        self._sizes = [size for size in sizes if isinstance(size, torch.SymInt)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if "interpolate" in name or "upsample" in name:
            # Its decomposition picks other pixels than eager at some sizes, so it gets only those that are checked.
            # As plain numbers, they also let a resized constant be computed once.
            first, *rest = args
            pytree.tree_map_only(torch.SymInt, self._fixed, tuple(first.shape[2:]))
            rest, kwargs = pytree.tree_map_only(torch.SymInt, self._fixed, (rest, kwargs))
            args = (first, *rest)
        # A convolution asks in order to pick a back end. Its answers would be taken for granted later on.
        with self.environment.suppress_guards() if name.startswith("conv") else contextlib.nullcontext():
            return super().__torch_function__(func, types, args, kwargs)

    def _fixed(self, size: torch.SymInt) -> int:
        """It fixes the inputs' sizes that this one follows."""
        symbols = sympy.sympify(expression(size)).free_symbols
        for own in [own for own in self._sizes if expression(own) in symbols]:
            int(own)
        return int(size)

    def rules(self) -> list[Any]:
        """Those so far, as sympy's relations."""
        return [*(_loosened(guard) if loosely else guard for guard, loosely in self.binding()), *self.branches]


def _loosened(guard: Any) -> Any:
    kinds = (sympy.StrictLessThan, sympy.Le), (sympy.StrictGreaterThan, sympy.Ge)
    return next((loose(*guard.args, evaluate=False) for strict, loose in kinds if isinstance(guard, strict)), guard)
