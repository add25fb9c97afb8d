"""Describes the frame that Dynamo is compiling as plain data: what its guards read, and what it changes.

Guards and sources are told apart by the names of Dynamo's classes. A name that is not listed here makes the frame
opaque, so a later release of torch can cost speed, but cannot have a guard overlooked.
"""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch._C._dynamo import guards as native_guards
from torch._dynamo import eval_frame, guards, symbolic_convert, utils
from torch._dynamo.source import AttrSource, GenericAttrSource, GlobalSource, LocalSource, TensorPropertySource
from torch._dynamo.variables.base import VariableTracker
from torch._guards import ChainedSource, Source, TracingContext
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph


class LookupKind(enum.Enum):
    """The ways in which a lookup gets its value."""

    LOCAL = enum.auto()  # it is a variable of the frame
    GLOBAL = enum.auto()  # it is a global of the frame's module
    TYPE = enum.auto()  # it is the type of its base
    ATTRIBUTE = enum.auto()  # it is an attribute of its base, which may run Python
    ITEM = enum.auto()  # it indexes its base, which may run Python
    FIELD = enum.auto()  # it reads what its base holds, and runs no Python


class GuardKind(enum.Enum):
    """The things that a guard can ask of a value."""

    TYPE = enum.auto()
    TENSOR = enum.auto()  # its dtype, device, layout and `requires_grad`
    IDENTITY = enum.auto()
    EQUALITY = enum.auto()
    ATTRIBUTE = enum.auto()  # whether it has an attribute
    CONTENTS = enum.auto()  # its length, its keys or its members


class Lookup(NamedTuple):
    """A step on the path to a guarded value.

    Attributes:
        base: The index of the lookup that this one starts from, or None for a variable.
        expression: The step as Python, in which `base` stands for the value of that lookup.
        name: The name of the variable or of the attribute.
    """

    kind: LookupKind
    base: int | None
    expression: str
    name: str = ""


class Guard(NamedTuple):
    """A condition on the value of the lookup with this index. An object that the frame changes has one too."""

    kind: GuardKind
    lookup: int
    attribute: str = ""


@dataclass(frozen=True, eq=False)
class FrameTrace:
    """A frame that Dynamo compiled, from its start to its return, into one graph."""

    code: types.CodeType
    lookups: Sequence[Lookup]
    guards: Sequence[Guard]


class FrameVariables:
    """The variables of a frame that is running Dynamo's code.

    Attributes:
        variadic_names: The names of its `*args` and `**kwargs`.
        loaded_names: Every global and attribute that the code names.
        code_id: The key of the frame's code in `rewritten_codes`.
    """

    def __init__(self, frame: types.FrameType, original: types.CodeType) -> None:
        self.locals: dict[str, object] = dict(frame.f_locals)
        self.globals: dict[str, object] = frame.f_globals
        signature = inspect.getargs(original)
        self.variadic_names = [name for name in (signature.varargs, signature.varkw) if name]
        self.loaded_names, self.code_id = frozenset(frame.f_code.co_names), id(frame.f_code)
        self._scope = {**guards._get_closure_vars(), "L": self.locals, "G": self.globals}

    def evaluate(self, lookup: Lookup, base: object) -> object:
        """Return the value of a lookup. It raises whatever the lookup does."""
        return eval(_compiled(lookup.expression), self._scope, {"base": base})


_LOOKUPS = {
    "TypeSource": LookupKind.TYPE,
    **dict.fromkeys(("GetItemSource", "DictGetItemSource"), LookupKind.ITEM),
    **dict.fromkeys(("TypeDictSource", "TypeMROSource", "CodeSource", "ClosureSource"), LookupKind.FIELD),
    **dict.fromkeys(("DefaultsSource", "NamedTupleFieldsSource", "DataclassFieldsSource"), LookupKind.FIELD),
    **dict.fromkeys(("ConstDictKeySource", "DictSubclassGetItemSource", "ListGetItemSource"), LookupKind.FIELD),
}
_GUARDS = {
    "TYPE_MATCH": GuardKind.TYPE,
    "TENSOR_MATCH": GuardKind.TENSOR,
    "HASATTR": GuardKind.ATTRIBUTE,
    **dict.fromkeys(("ID_MATCH", "BOOL_MATCH", "NONE_MATCH", "NOT_NONE_MATCH", "DUPLICATE_INPUT"), GuardKind.IDENTITY),
    **dict.fromkeys(("CLASS_MATCH", "MODULE_MATCH", "CLOSURE_MATCH", "BUILTIN_MATCH"), GuardKind.IDENTITY),
    **dict.fromkeys(("EQUALS_MATCH", "CONSTANT_MATCH"), GuardKind.EQUALITY),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS", "DICT_KEYS_MATCH", "DICT_VERSION"), GuardKind.CONTENTS),
    **dict.fromkeys(("SET_CONTAINS", "SET_NOT_CONTAINS", "SEQUENCE_LENGTH", "MAPPING_KEYS_CHECK"), GuardKind.CONTENTS),
    **dict.fromkeys(("NOT_PRESENT_IN_GENERIC_DICT", "EMPTY_NN_MODULE_HOOKS_DICT"), GuardKind.CONTENTS),
}
# `settings_check`, `tensors_check` and `ambient_variables` stand in for these. Hooks on saved tensors need gradients,
# and an annotation only labels the nodes of a trace.
_SETTINGS_GUARDS = frozenset(
    {"GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE", "DUAL_LEVEL"}
    | {"SHAPE_ENV", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FX_ANNOTATION"}
)


class _Opaque(Exception):
    """The frame has a guard, a source or a side effect of a kind that is not known here."""


class _Lookups:
    """Turns Dynamo's sources into lookups, each of which is listed once and after its base."""

    def __init__(self) -> None:
        self.indices: dict[Lookup, int] = {}
        self._by_source: dict[Source, int] = {}

    def index_of(self, source: Source | None) -> int:
        """Return the index of the lookup that gives a source's value."""
        if source is None:
            raise _Opaque
        if source not in self._by_source:
            # Some sources only label their base. A size of a tensor is covered with the tensor.
            if isinstance(source, TensorPropertySource) or _is_label(source):
                assert isinstance(source, ChainedSource)
                self._by_source[source] = self.index_of(source.base)
            else:
                self._by_source[source] = self.indices.setdefault(self._lookup(source), len(self.indices))
        return self._by_source[source]

    def _lookup(self, source: Source) -> Lookup:
        """Translate one of Dynamo's sources to a `Lookup`, or raise `_Opaque` if its kind is not known."""
        if isinstance(source, LocalSource):
            return Lookup(LookupKind.LOCAL, None, source.name, source.local_name)
        if isinstance(source, GlobalSource):
            return Lookup(LookupKind.GLOBAL, None, source.name, source.global_name)
        if not isinstance(source, ChainedSource):
            raise _Opaque
        base, expression = self.index_of(source.base), source._name_template.format("base")
        if isinstance(source, AttrSource | GenericAttrSource):
            return Lookup(LookupKind.ATTRIBUTE, base, expression, source.member)
        if type(source).__name__ not in _LOOKUPS:
            raise _Opaque
        if isinstance(key := getattr(source, "index", None), Source):
            self.index_of(key)
        return Lookup(_LOOKUPS[type(source).__name__], base, expression)


def _is_label(source: Source) -> bool:
    return isinstance(source, ChainedSource) and source._name_template == "{0}"


def current_trace() -> FrameTrace | None:
    """Describe the frame whose graph AOTAutograd is compiling. Return None if the frame has a graph break, changes a
    tensor that it was given, reads a number out of a tensor, or is opaque."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is None:
        return None
    output = translator.output
    # Dynamo's code draws random numbers, logs and registers hooks outside the graph.
    has_effects = output.random_calls or translator.debug_locals or output.side_effects.tensor_hooks
    if output.compile_subgraph_reason.graph_break or has_effects:
        return None
    # A number that depends on the data could not be told from a constant, where the frame returns or stores it.
    if free_unbacked_symbols(list(output.shape_env.var_to_range)):
        return None
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    inputs = metadata.input_info
    if any(info.mutates_data or info.mutates_metadata or info.mutates_storage_metadata for info in inputs):
        return None
    lookups = _Lookups()
    try:
        frame_guards = list(dict.fromkeys(_guards_of(output, lookups)))
    except _Opaque:
        return None
    return FrameTrace(translator.f_code, list(lookups.indices), frame_guards)


def _guards_of(output: OutputGraph, lookups: _Lookups) -> Iterator[Guard]:
    """Yield a guard for each value that the frame checks, takes as an input, changes or passes on."""
    for guard in output.guards:
        if (name := guard.create_fn_name()) in _SETTINGS_GUARDS:
            continue
        if name not in _GUARDS:
            raise _Opaque
        options = getattr(guard.create_fn, "keywords", {})
        yield Guard(_GUARDS[name], lookups.index_of(guard.originating_source), options.get("attr", ""))
        if "source_b" in options:
            yield Guard(_GUARDS[name], lookups.index_of(options["source_b"]))
    for graph_input in output.graphargs:
        yield Guard(GuardKind.TYPE, lookups.index_of(graph_input.source))
    for symbolic in output.tracked_fakes:  # the guards on sizes read these
        yield Guard(GuardKind.TYPE, lookups.index_of(symbolic.source))
    for changed in output.side_effects._get_modified_vars():
        if not type(changed.mutation_type).__name__.endswith("New"):
            yield Guard(GuardKind.CONTENTS, lookups.index_of(changed.source))
    for source in _passed_on_sources(output):
        yield Guard(GuardKind.TYPE, lookups.index_of(source))


def _passed_on_sources(output: OutputGraph) -> list[Source]:
    """List the sources of what the frame returns or stores. Dynamo's code loads them in each call, without a guard."""
    variables: list[VariableTracker] = []
    roots = [output.root_tx.stack, output.side_effects._get_modified_vars()]
    VariableTracker.visit(variables.append, roots, side_effects=output.side_effects)
    return [
        variable.source
        for variable in variables
        if not variable.is_realized() and variable.source is not None  # realising a variable gives it a guard
    ]


def outermost_variables(trace: FrameTrace, caller: types.FrameType) -> FrameVariables | None:
    """Return the variables of the traced frame, from within its graph. Return None unless `caller` has run nothing but
    that frame: one with a graph break, or one that Dynamo skipped, may have called it."""
    callees: list[types.FrameType] = []
    frame = inspect.currentframe()
    while frame is not None and frame is not caller:
        callees.insert(0, frame)
        frame = frame.f_back
    entries = [n for n, callee in enumerate(callees) if callee.f_code.co_name == "compile_wrapper"]
    rewritten = [n for n, callee in enumerate(callees) if callee.f_code in utils.orig_code_map]
    if frame is None or len(entries) != 1 or rewritten != [entries[0] + 1]:
        return None
    traced = callees[rewritten[0]]
    return FrameVariables(traced, trace.code) if utils.orig_code_map[traced.f_code] is trace.code else None


def ambient_variables() -> list[tuple[dict[str, object], str]]:
    """List the globals of torch's that decide whether a compiled graph runs, each with the dictionary that holds it."""
    return [(vars(eval_frame), "_stance"), (vars(torch.autograd.forward_ad), "_current_level")]


def rewritten_codes() -> dict[int, types.CodeType]:
    """Return the original of each code that Dynamo wrote, by that code's id. `torch.compiler.reset` clears this."""
    return utils.orig_code_map.values


def settings_check() -> Callable[[], bool]:
    """Return Dynamo's own test that gradient mode, autocast, the thread count and the like are as they are now."""
    return native_guards.GlobalStateGuard().check


def tensors_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return Dynamo's own test that as many distinct tensors are like these, in all but their elements and offsets.
    It also fails under another dispatch mode, such as inference mode or a tracer's."""
    return native_guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


function_mode_count: Callable[[], int] = torch._C._len_torch_function_stack
without_autocast = torch._C._DisableAutocast


def has_user_attributes(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor has attributes other than Dynamo's notes."""
    return any(not name.startswith("_dynamo") for name in vars(tensor))


@functools.lru_cache(maxsize=1024)
def _compiled(expression: str) -> types.CodeType:
    return compile(expression, "<guard>", "eval")
