"""torch's symbolic sizes as ours, and the conditions on them that a trace relies on."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.search_space.ir.expressions import Expr, Size, below, index_atom
from tilewright.torch_compat import ShapeEnv, pytree

Names = Mapping[Any, Size]  # our size for each of torch's symbols

_FUNCTIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "quotient"),
    **dict.fromkeys(("Mod", "PythonMod"), "remainder"),
    "Min": "least",
    "Max": "most",
}
_RELATIONS: dict[str, Callable[[Size, Size], Expr]] = {
    "StrictLessThan": below,
    "StrictGreaterThan": lambda a, b: below(b, a),
    "LessThan": lambda a, b: ~below(b, a),
    "GreaterThan": lambda a, b: ~below(a, b),
    "Unequality": lambda a, b: below(a, b) | below(b, a),
    "Equality": lambda a, b: ~(below(a, b) | below(b, a)),
}

# Their guards only choose how torch computes.
_FREE_ASKERS = ("conv", torch_compat.aten_to_copy.__name__)


class Guards(TorchFunctionMode):
    """Sorts out what torch asks of the sizes within its own calls. Much of that picks a back end or
    decides whether to copy, and does not change the result.

    Attributes:
        branches: What the function's own code found to be true of the sizes.
    """

    def __init__(self, environment: ShapeEnv) -> None:
        super().__init__()
        self.environment = environment
        self.branches: dict[Any, None] = {}
        self._askers: dict[int, str] = {}
        self._deciding = False
        torch_compat.watch_questions(environment, self._note)

    def __enter__(self) -> Any:
        self._deciding = True
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *details: Any) -> None:
        self._deciding = False
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, name = len(self.environment.guards), getattr(func, "__name__", "")
        self._deciding = name.startswith("squeeze")  # the one call whose result's rank depends on a size
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            self._deciding = True
        if name == "__getitem__" and any(
            isinstance(index, int | torch.SymInt) for index in pytree.tree_leaves(args[1])
        ):
            name = "select"
        self._askers |= dict.fromkeys(range(before, len(self.environment.guards)), name)
        return result

    def _note(self, question: Any, answer: Any) -> None:
        if self._deciding and question.free_symbols:
            is_condition = isinstance(question, sympy.logic.boolalg.Boolean) and not question.is_Symbol
            self.branches[(question if answer else ~question) if is_condition else sympy.Eq(question, answer)] = None

    def conditions(self, names: Names) -> tuple[Expr, ...]:
        """What the trace took for granted, beyond that no size is 0 or 1."""
        if fixed := [names[each] for each in names if self.environment.replace(each).is_Integer]:
            raise InputError(
                f"the function fixes the run-time size {fixed[0]}, as len(x) and a loop over it do; use x.shape"
            )
        return tuple(
            _condition(guard, names, loosely) for guard, loosely in self.binding() if guard.free_symbols & set(names)
        )

    def binding(self) -> Iterator[tuple[Any, bool]]:
        """The guards that bear on the result, each with whether it also holds where its two sides are equal."""
        for number, guard in enumerate(guard.expr for guard in self.environment.guards):
            asker = None if guard in self.branches else self._askers.get(number)
            if asker is None or not (asker.startswith(_FREE_ASKERS) or type(guard).__name__ == "Unequality"):
                # Where a slice ends just at the end, clipping it and not clipping it agree.
                yield guard, asker in ("__getitem__", "narrow")


def _condition(guard: Any, names: Names, loosely: bool) -> Expr:
    kind = type(guard).__name__
    if kind in ("And", "Or"):
        parts = (_condition(part, names, loosely) for part in guard.args)
        return functools.reduce(operator.and_ if kind == "And" else operator.or_, parts)
    if kind not in _RELATIONS:
        raise InputError(f"the function assumes {guard} of its run-time sizes, which cannot be checked")
    return _RELATIONS[kind.removeprefix("Strict") if loosely else kind](*(size_of(side, names) for side in guard.args))


def size_of(expression: Any, names: Names) -> Size:
    if expression.is_Integer:
        return int(expression)
    if expression in names:
        return names[expression]
    kind, parts = type(expression).__name__, [size_of(part, names) for part in expression.args]
    if kind in ("Add", "Mul"):
        return sum(parts) if kind == "Add" else math.prod(parts)
    if kind in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] > 0:
        return math.prod([parts[0]] * parts[1])
    if kind in _FUNCTIONS and len(parts) == 2:
        return index_atom(_FUNCTIONS[kind], *parts)
    raise InputError(f"the size {expression} depends on the data, or is too irregular")
