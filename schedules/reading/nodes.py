"""Helpers that inspect TVM's nodes, and substitute variables in them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import tvm
import tvm_ffi

Node: TypeAlias = tvm_ffi.Object  # any node of TE or TIR


def kind_of(node: Node) -> str:
    """Return TVM's name for a node's type, without its namespace."""
    return str(type(node).__tvm_ffi_type_info__.type_key).rpartition(".")[2]


def field_names(kind: type) -> list[str]:
    """Return the fields that TVM's reflection gives a class of nodes, inherited ones included."""
    names: list[str] = []
    info = kind.__tvm_ffi_type_info__  # type: ignore[attr-defined]
    while info is not None:
        names += (field.name for field in info.fields or ())
        info = info.parent_type_info
    return names


def dtype_of(expression: Node) -> str:
    return str(expression.ty.dtype)


def is_integer(node: Node, value: int) -> bool:
    return kind_of(node) == "IntImm" and node.value == value


def is_call(node: Node, name: str) -> bool:
    return kind_of(node) == "Call" and kind_of(node.op) == "Op" and node.op.name == name


def is_same(a: Node, b: Node) -> bool:
    """Return whether two expressions are written alike. TVM's own comparison does not take TE's tensors."""
    if isinstance(a, list | tvm.ir.Array):
        return len(a) == len(b) and all(map(is_same, a, b))
    if not (isinstance(a, tvm_ffi.Object) and isinstance(b, tvm_ffi.Object)):
        return type(a) is type(b) and bool(a == b)
    if a.same_as(b):
        return True
    if kind_of(a) != kind_of(b) or isinstance(a, tvm.ir.Var | tvm.te.tensor.Operation):
        return False
    return all(is_same(getattr(a, name), getattr(b, name)) for name in field_names(type(a)) if name != "span")


def find(item: Node, kind: type) -> list[Node]:
    """Return every node of one class within `item`."""
    matches: list[Node] = []
    tvm_ffi.structural_walk(item, (kind, matches.append))
    return matches


def variables_in(item: Node) -> set[Node]:
    return set(find(item, tvm.ir.Var))


def substituted(item: Node, values: Mapping[Node, Node]) -> Node:
    """Return `item` with some of its variables replaced."""
    return tvm_ffi.structural_map(item, (tvm.ir.Var, lambda variable: values.get(variable, variable)))
