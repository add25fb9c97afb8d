"""The conditions on sizes under which a captured graph computes what the model does."""

from __future__ import annotations

import contextlib
from typing import Any

import sympy
import torch

from tilewright.ops.aten.sizes import Guards
from tilewright.torch_compat import pytree


class ModelGuards(Guards):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if "interpolate" in name or "upsample" in name:
            # Its decomposition picks other pixels than eager at some sizes, so it gets only those that are checked.
            first, *rest = args
            for size in (*first.shape[2:], *pytree.tree_leaves((rest, kwargs))):
                if isinstance(size, torch.SymInt):
                    int(size)
        # A convolution asks in order to pick a back end. Its answers would be taken for granted later on.
        with self.environment.suppress_guards() if name.startswith("conv") else contextlib.nullcontext():
            return super().__torch_function__(func, types, args, kwargs)

    def rules(self) -> list[Any]:
        """Those so far, as sympy's relations."""
        return [*(_loosened(guard) if loosely else guard for guard, loosely in self.binding()), *self.branches]


def _loosened(guard: Any) -> Any:
    kinds = (sympy.StrictLessThan, sympy.Le), (sympy.StrictGreaterThan, sympy.Ge)
    return next((loose(*guard.args, evaluate=False) for strict, loose in kinds if isinstance(guard, strict)), guard)
