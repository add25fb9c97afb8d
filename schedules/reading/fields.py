"""This module refuses any TE or TIR whose meaning would be lost when it is *read*: translated to Tilewright's IR.

`FIELDS` lists every supported kind of node, and says for each of its fields whether it is translated, ignored, or
accepted only with a harmless value. A node or a field that is not listed is refused, so nothing that a later TVM adds
is dropped in silence.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from tilewright.errors import InputError
from tilewright.schedules.reading.nodes import Node, field_names, is_integer, kind_of


class Use(enum.Enum):
    """The rule for a field that may have any value: the translation either reads it or ignores it."""

    READ = "It is part of the program's meaning."
    IGNORED = "It cannot change a result."


@dataclass(frozen=True)
class OnlyHarmless:
    """The rule for a field that is not translated, and so is accepted only with a value that changes nothing.

    Attributes:
        is_harmless: The test of the field's value.
        advice: The end of the error message for any other value.
    """

    is_harmless: Callable[[Node], bool]
    advice: str


def _is_row_major(layout: Node) -> bool:
    if layout is None:
        return True
    if kind_of(layout) != "TileLayout" or not layout.is_trivial():
        return False
    same, extents = tvm.sym.Analyzer().can_prove_equal, [part.extent for part in layout.shard]
    return all(same(part.stride, math.prod(extents[axis + 1 :])) for axis, part in enumerate(layout.shard))


Rules = Mapping[str, Use | OnlyHarmless]


def _read(*names: str) -> Rules:
    return dict.fromkeys(names, Use.READ)


def _ignored(*names: str) -> Rules:
    return dict.fromkeys(names, Use.IGNORED)


def _must_be_empty(name: str, advice: str) -> Rules:
    return {name: OnlyHarmless(lambda value: value is None or len(value) == 0, advice)}


_SPAN = _ignored("span")  # a node's position in the source text
_VALUE = {**_SPAN, **_read("ty")}
_OPERATION = _ignored("name", "tag", "attrs")  # labels and hints for schedules
_BINARY = (
    *("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max"),
    *("EQ", "NE", "LT", "LE", "GT", "GE", "And", "Or", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "LShift", "RShift"),
)

FIELDS: dict[str, Rules] = {
    # Expressions.
    **{kind: {**_VALUE, **_read("a", "b")} for kind in _BINARY},
    **{kind: {**_VALUE, **_read("a")} for kind in ("Not", "BitwiseNot")},
    **{kind: {**_VALUE, **_read("value")} for kind in ("IntImm", "FloatImm", "Cast")},
    "Var": {**_VALUE, **_read("name")},
    "Select": {**_VALUE, **_read("condition", "true_value", "false_value")},
    "TensorLoad": {**_VALUE, **_read("source", "indices")},
    "Call": {
        **_VALUE,
        **_read("op", "args"),
        "attrs": OnlyHarmless(lambda attrs: attrs is None, "call a function that takes none"),
        **_must_be_empty("ty_args", "call a function that takes none"),
    },
    "Op": {
        **_read("name"),
        **_ignored("span", "ty", "description", "arguments", "attrs_type_key", "num_inputs", "support_level"),
    },
    "Range": {**_SPAN, **_read("min", "extent")},
    "IterVar": {
        **_SPAN,
        **_read("dom", "var", "iter_type"),
        **_must_be_empty("thread_tag", "leave threads to the schedule"),
    },
    # Types.
    "PrimType": {
        **_SPAN,
        "dtype": OnlyHarmless(lambda dtype: dtype.lanes == 1, "write scalars, and not vectors of lanes"),
    },
    "BufferType": {
        **_SPAN,
        **_read("dtype", "shape"),
        **_ignored("storage_scope", "data_alignment", "offset_factor"),
        **_must_be_empty("strides", "a buffer must be contiguous"),
        **_must_be_empty("allocated_addr", "buffers at fixed addresses could overlap"),
        "layout": OnlyHarmless(_is_row_major, "a buffer must be row-major"),
        # A variable here takes its value from the tensor that is passed.
        "elem_offset": OnlyHarmless(
            lambda offset: is_integer(offset, 0) or kind_of(offset) == "Var", "index the buffer instead"
        ),
    },
    # TIR. A function's attributes, like all annotations, say how to compile and not what to compute.
    "PrimFunc": {**_read("params", "body"), **_ignored("span", "ty", "attrs", "ret_type")},
    "SeqStmt": {**_SPAN, **_read("seq")},
    "Bind": {**_SPAN, **_read("var", "value")},
    "BufferStore": {**_SPAN, **_read("buffer", "value", "indices")},
    "AllocBuffer": {**_SPAN, **_read("buffer"), **_ignored("annotations")},
    "Evaluate": {**_SPAN, "value": OnlyHarmless(lambda value: is_integer(value, 0), "only stores may have an effect")},
    "For": {
        **_SPAN,
        **_read("loop_var", "min", "extent", "body"),
        **_ignored("annotations"),
        "kind": OnlyHarmless(lambda kind: kind != tirx.ForKind.THREAD_BINDING, "bind no loop to threads"),
        "thread_binding": OnlyHarmless(lambda thread: thread is None, "bind no loop to threads"),
        "step": OnlyHarmless(lambda step: step is None or is_integer(step, 1), "multiply the loop's variable instead"),
    },
    "SBlockRealize": {**_SPAN, **_read("iter_values", "predicate", "block")},
    "SBlock": {
        **_SPAN,
        **_read("iter_vars", "alloc_buffers", "init", "body"),
        **_ignored("name_hint", "annotations", "reads", "writes"),  # the regions only repeat what the body does
        **_must_be_empty("match_buffers", "index the whole buffer instead"),
    },
    # TE.
    "Tensor": {**_read("shape", "dtype", "op", "value_index"), **_ignored("span", "ty")},
    "PlaceholderOp": {**_OPERATION, **_read("shape", "dtype")},
    "ComputeOp": {**_OPERATION, **_read("axis", "reduce_axis", "body")},
    "ExternOp": {**_OPERATION, **_read("inputs", "input_placeholders", "output_placeholders", "body")},
    "Reduce": {**_VALUE, **_read("combiner", "source", "init", "axis", "condition", "value_index")},
    "CommReducer": {**_SPAN, **_read("lhs", "rhs", "result", "identity_element")},
}

# What to tell the user of the nodes that are refused most often.
_ADVICE = {
    "IfThenElse": "write the condition as if_then_else in the stored value",
    "While": "only loops of a known extent can be analysed",
    "DeclBuffer": "it is a second name for another buffer's memory, so index that buffer instead",
    "ScanOp": "a scan cannot be scheduled",
    "Let": "write its value in its place",
    "GlobalVar": "write the called function's body in place",
}


def refuse_unread(root: Node) -> None:
    """Raise an `InputError` that names the first node or field under `root` that the translation would lose."""
    pending = [root]
    seen: dict[int, Node] = {}  # by address, since == on an expression builds a comparison
    while pending:
        node = pending.pop()
        if isinstance(node, list | tvm.ir.Array):
            pending += reversed(list(node))
        elif isinstance(node, tvm_ffi.Object) and node.__chandle__() not in seen:
            seen[node.__chandle__()] = node
            pending += reversed(_checked_children(node))


def _checked_children(node: Node) -> list[Node]:
    """Check a node against `FIELDS`, and return the values of the fields that are translated."""
    kind, parts = kind_of(node), []
    if kind not in FIELDS:
        raise InputError(f"TVM's {kind} is not supported" + (f": {_ADVICE[kind]}" if kind in _ADVICE else ""))
    for name in field_names(type(node)):
        rule = FIELDS[kind].get(name)
        if rule is None:
            raise InputError(f"this TVM's {kind} has a field `{name}`, whose meaning Tilewright does not know")
        if rule is Use.READ:
            parts.append(getattr(node, name))
        elif isinstance(rule, OnlyHarmless) and not rule.is_harmless(getattr(node, name)):
            raise InputError(f"the `{name}` of a {kind} is not supported: {rule.advice}")
    return parts
