"""Operators that are tensor programs. Their space and schedule follow from their reads and writes."""

from __future__ import annotations

import contextlib
import functools
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from tilewright.errors import InputError
from tilewright.search_space.ir.program import Operand, Program
from tilewright.search_space.operators.base import SymbolSource
from tilewright.search_space.operators.planned import PlannedOperator
from tilewright.search_space.passes.canonicalize import canonicalized
from tilewright.search_space.passes.plan import ProgramPlan, plans
from tilewright.search_space.specs import Dynamic, TensorSpec


class ProgramOperator(PlannedOperator):
    """An operator that is defined by a `Program` in the IR."""

    origin: Origin | None = None

    @property
    @abstractmethod
    def program(self) -> Program: ...

    @property
    def size(self) -> int | Dynamic:
        return self.program.size

    @functools.cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.program.specs(self.program.inputs)

    @functools.cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.program.specs(self.program.outputs)

    @property
    def output(self) -> TensorSpec:
        return self.outputs[0]

    def flops(self, size: int) -> int:
        return self.program.flops(size)

    @property
    def symbols(self) -> Mapping[str, SymbolSource | None]:
        sources = self.program.sources.items()
        sizes = {name: SymbolSource(operand.name, "shape", *position) for name, (operand, *position) in sources}
        free = ((operand.name, axis) for operand in self.program.inputs for axis in operand.free_axes)
        return sizes | {f"{name}.stride{axis}": SymbolSource(name, "strides", axis) for name, axis in free}

    @property
    def can_fail(self) -> bool:
        return self.program.can_fail

    def plans(self, threads: int) -> dict[str, ProgramPlan]:
        return plans(self.program, threads)

    def hints(self, size: int) -> dict[str, int]:
        return self.program.hints(size)


@dataclass(frozen=True)
class Origin:
    """The origin of a program is what only the process that described it knows.

    Attributes:
        run: A function that computes the outputs the original way: in torch, or by TVM with no schedule.
        function: The torch function itself.
        returned: A function that turns the output tensors into what the original returns, if that is more than them.
        scheduled: A function that applies a user's own schedule for some knobs, and returns the result as TVM's JSON.
        names: The user's name for each input.
    """

    run: Callable[..., Sequence[Any]]
    function: Callable[..., Any] | None = None
    returned: Callable[[Sequence[Any]], Any] | None = None
    scheduled: Callable[[Mapping[str, Any]], str] | None = None
    names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Traced(ProgramOperator):
    """A torch function, traced into a program. `tilewright.ops.from_function` makes it.

    Attributes:
        digest: A hash of the ATen graph, so that records outlive a change to how the graph is lowered.
        text: The names of the graph's operators, for people to read.
    """

    family: ClassVar[str] = "function"

    digest: str
    text: str
    definition: Program = field(repr=False)
    graph: Any = field(default=None, repr=False)  # the ATen graph as data, for the baseline
    origin: Origin | None = field(default=None, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.digest)

    @functools.cached_property
    def program(self) -> Program:
        if isinstance(self, Scheduled):  # TVM builds a user's schedule as it is written
            return self.definition
        return canonicalized(self.definition)

    def to_dict(self) -> dict[str, Any]:
        return {**self._identity, "definition": self._definition}

    def for_workers(self) -> dict[str, Any]:
        return {**self.to_dict(), "graph": self.graph}

    @functools.cached_property
    def _definition(self) -> list[Any]:
        return self.program.to_data()

    @property
    def _identity(self) -> dict[str, object]:
        program = self.program
        sizes = {name: list(values) for name, values in program.symbols}
        dtype = (program.inputs or program.outputs)[0].dtype
        described = {"text": self.text, "inputs": " ".join(map(_shown, program.inputs)), "digest": self.digest}
        return {"family": self.family, "dtype": dtype, **described, **sizes}

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        if "definition" not in fields:
            raise InputError(f"a {cls.family} operator is made in Python, and not from named values")
        return cls(
            str(fields.get("digest")),
            str(fields.get("text")),
            Program.from_data(fields["definition"]),
            fields.get("graph"),
        )

    def __str__(self) -> str:
        return f"{self.family}({self.text}; {self._identity['inputs']})"


@dataclass(frozen=True, eq=False)
class Grouped(Traced):
    """A fused group of a model.

    Its `digest` leaves the shapes out, so that a graph at other sizes finds it. `layouts` has the order of each
    operand's axes in memory.
    """

    family: ClassVar[str] = "group"

    layouts: str = ""

    @property
    def _identity(self) -> dict[str, object]:
        return {**super()._identity, "layouts": self.layouts}

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        return replace(super().from_fields(fields), layouts=str(fields.get("layouts")))


@dataclass(frozen=True, eq=False)
class Described(Traced):
    """A user's TE or TIR, whose `digest` is a hash of its structure.

    `tilewright.ops.from_te` and `from_tir` make it.
    """

    family: ClassVar[str] = "te"


@dataclass(frozen=True, eq=False)
class Scheduled(Described):
    """TE or TIR with a user's own knobs and schedule. Only a process that has the schedule can build it."""

    family: ClassVar[str] = "scheduled"

    knobs: tuple[tuple[str, tuple[int | str, ...]], ...] = ()

    @staticmethod
    def checked_knobs(knobs: object) -> tuple[tuple[str, tuple[int | str, ...]], ...]:
        if not isinstance(knobs, Mapping):
            raise InputError(f"knobs must map names to lists of values, not be a {type(knobs).__name__}")
        choices = {name: _choices(name, values) for name, values in knobs.items()}
        return tuple(sorted(choices.items()))

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "knobs": {name: list(values) for name, values in self.knobs}}

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        return replace(super().from_fields(fields), knobs=cls.checked_knobs(fields.get("knobs")))


def _choices(name: object, values: object) -> tuple[int | str, ...]:
    """Return a knob's distinct values as Python's own, which NumPy's integers and texts are not."""
    ordered = isinstance(values, Iterable) and not isinstance(values, str | bytes | Set | Mapping)
    with contextlib.suppress(TypeError):  # a value is no integer, or an array has no axis
        listed = list(values) if ordered and isinstance(name, str) else []  # type: ignore[call-overload]
        if listed and all(isinstance(value, str) for value in listed):
            return tuple(dict.fromkeys(map(str, listed)))
        if listed and all(not isinstance(value, bool) and 0 <= operator.index(value) < 2**63 for value in listed):
            return tuple(dict.fromkeys(map(operator.index, listed)))
    raise InputError(f"the knob {name!r} must list texts, or integers from 0, not {values!r}")


def _shown(operand: Operand) -> str:
    return f"{operand.dtype}[{','.join(str(extent).replace(' ', '') for extent in operand.shape)}]"
