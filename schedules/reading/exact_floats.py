"""This module hides from TVM's simplifier the few float expressions that it would change.

The simplifier treats floats as real numbers here: x == x is true, not (a < b) is b <= a, and (x + c) - c is x. The
first two are how a program asks for a NaN, and the last is how it rounds.
"""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import tirx

from tilewright.schedules.reading.nodes import Node, dtype_of, is_call, is_same, kind_of

_ORDERINGS = ("LT", "LE", "GT", "GE")
_REINTERPRET = "tirx.reinterpret"


def kept_exact(item: Node) -> Node:
    """Return an expression or a statement in which those cases are hidden. The rest stays as it is."""
    rules = [(tirx.Sub, _difference), ((tirx.EQ, tirx.NE), _equality), (tirx.Not, _negation), (tirx.Or, _alternatives)]
    return tvm_ffi.structural_map(item, rules)


def is_hidden(node: Node) -> bool:
    """Return whether a node only hides its one argument, and has the same value."""
    return is_call(node, _REINTERPRET) and dtype_of(node) == dtype_of(node.args[0])


def _hidden(value: Node) -> Node:
    return tvm.ir.Call(_REINTERPRET, [value], ret_ty=value.ty)


def _is_float(value: Node) -> bool:
    return "float" in dtype_of(value)


def _orders_floats(node: Node) -> bool:
    return kind_of(node) in _ORDERINGS and _is_float(node.a)


def _has_term(total: Node, term: Node) -> bool:
    return kind_of(total) == "Add" and (is_same(total.a, term) or is_same(total.b, term))


def _difference(node: Node) -> Node:
    a, b = node.a, node.b
    cancels = _is_float(node) and (is_same(a, b) or _has_term(a, b) or _has_term(b, a))
    return tirx.Sub(_hidden(a), b) if cancels else node


def _equality(node: Node) -> Node:
    if not (_is_float(node.a) and is_same(node.a, node.b)):
        return node
    equal = tirx.EQ(_hidden(node.a), node.b)
    return equal if kind_of(node) == "EQ" else tirx.Not(_hidden(equal))  # TVM's != is false for a NaN


def _negation(node: Node) -> Node:
    def hide_orderings(condition: Node) -> Node:
        if kind_of(condition) in ("And", "Or"):
            return type(condition)(hide_orderings(condition.a), hide_orderings(condition.b))
        return _hidden(condition) if _orders_floats(condition) else condition

    return tirx.Not(hide_orderings(node.a))


def _alternatives(node: Node) -> Node:
    """Hide a < b or b <= a, which TVM would simplify to true although it is false for a NaN."""
    a, b = node.a, node.b
    if _orders_floats(a) and _orders_floats(b) and any(is_same([a.a, a.b], pair) for pair in ([b.a, b.b], [b.b, b.a])):
        return tirx.Or(_hidden(a), b)
    return node
