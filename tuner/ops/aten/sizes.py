"""This module converts torch's symbolic sizes to the IR's, and collects the conditions that a trace relies on."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import sympy
import torch
from torch.overrides import TorchFunctionMode

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.search_space.ir.expressions import Expr, Size, below, index_atom
from tilewright.torch_compat import ShapeEnv, pytree

# The IR's size for each of torch's symbols.
Names = Mapping[sympy.Symbol, Size]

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

# The guards that these calls add only choose how torch computes, and never change the result.
_CALLS_WITH_HARMLESS_GUARDS = ("conv", torch_compat.aten_to_copy.__name__)


class Guards(TorchFunctionMode):
    """A mode that sorts a trace's guards into those that the result depends on and those that it does not.

    Many guards that torch adds within its own calls only pick a back end or decide whether to copy.

    Attributes:
        branches: The conditions on sizes that the function's own code branched on, as an ordered set.
    """

    def __init__(self, environment: ShapeEnv) -> None:
        super().__init__()
        self.environment = environment
        self.branches: dict[sympy.Basic, None] = {}
        self._call_of_guard: dict[int, str] = {}
        self._deciding = False
        torch_compat.watch_questions(environment, self._note)

    def __enter__(self) -> Self:
        self._deciding = True
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: object) -> None:
        self._deciding = False
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """Run a torch call, and remember its name for each guard on sizes that it adds."""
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
        self._call_of_guard |= dict.fromkeys(range(before, len(self.environment.guards)), name)
        return result

    def _note(self, question: sympy.Basic, answer: object) -> None:
        """Record the value that torch assumed for an expression, if the function's own code asked for it."""
        if self._deciding and question.free_symbols:
            is_condition = isinstance(question, sympy.logic.boolalg.Boolean) and not question.is_Symbol
            self.branches[(question if answer else ~question) if is_condition else sympy.Eq(question, answer)] = None

    def conditions(self, names: Names) -> tuple[Expr, ...]:
        """Return the conditions that the trace took for granted, apart from that no size is 0 or 1."""
        if fixed := [names[symbol] for symbol in names if self.environment.replace(symbol).is_Integer]:
            raise InputError(
                f"the function fixes the run-time size {fixed[0]}, as len(x) and a loop over it do; use x.shape"
            )
        return tuple(
            _condition(guard, names, loosely) for guard, loosely in self.binding() if guard.free_symbols & set(names)
        )

    def binding(self) -> Iterator[tuple[sympy.Basic, bool]]:
        """Yield the guards that bear on the result, each with whether it also holds where its two sides are equal."""
        for number, guard in enumerate(guard.expr for guard in self.environment.guards):
            call = None if guard in self.branches else self._call_of_guard.get(number)
            if call is None or not (
                call.startswith(_CALLS_WITH_HARMLESS_GUARDS) or type(guard).__name__ == "Unequality"
            ):
                # Where a slice ends just at the end, clipping it and not clipping it agree.
                yield guard, call in ("__getitem__", "narrow")


def _condition(guard: sympy.Basic, names: Names, loosely: bool) -> Expr:
    """Convert a guard to the IR. If `loosely`, a strict inequality also accepts equal sides."""
    kind = type(guard).__name__
    if kind in ("And", "Or"):
        parts = (_condition(part, names, loosely) for part in guard.args)
        return functools.reduce(operator.and_ if kind == "And" else operator.or_, parts)
    if kind not in _RELATIONS:
        raise InputError(f"the function assumes {guard} of its run-time sizes, which cannot be checked")
    return _RELATIONS[kind.removeprefix("Strict") if loosely else kind](*(size_of(side, names) for side in guard.args))


def size_of(expression: sympy.Basic, names: Names) -> Size:
    """Convert a sympy expression of torch's symbols to a size of the IR."""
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
