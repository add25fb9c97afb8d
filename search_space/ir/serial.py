"""Expressions as JSON data: a list of nodes, each of which refers to earlier ones by their places."""

from __future__ import annotations

from typing import Any

from tilewright.search_space.ir.expressions import CODES, DTYPES, OPERATIONS, TENSORS, Expr, Index, nodes, polynomial

# A program's loads are clamped to their tensors. A loop nest's flat reads and writes are not, so data has none.
_NODES = {*OPERATIONS, *TENSORS, "const", "var", "sym", "load", "cast", "select", "index", "negative", "checked"}
_NODES |= {"quotient", "remainder", "least", "most", "clamp"}


def to_data(item: tuple[Any, ...]) -> list[Any]:
    """The last entry stands for `item`."""
    places = {node: place for place, node in enumerate(nodes(item, into_tensors=True))}

    def encoded(part: Any) -> Any:
        if isinstance(part, Expr):
            return {"node": places[part]}
        if isinstance(part, Index):
            return {"terms": [[factor, *(places[atom] for atom in atoms)] for atoms, factor in part.terms.items()]}
        return list(map(encoded, part)) if isinstance(part, tuple) else part

    return [*([node.op, node.dtype, *encoded(node.args)] for node in places), encoded(item)]


def from_data(data: list[Any]) -> Any:
    made: list[Expr] = []

    def decoded(part: Any) -> Any:
        if isinstance(part, dict) and "node" in part:
            return made[part["node"]]
        if isinstance(part, dict):
            return polynomial((tuple(made[place] for place in atoms), int(factor)) for factor, *atoms in part["terms"])
        return tuple(map(decoded, part)) if isinstance(part, list) else part

    for op, dtype, *args in data[:-1]:
        if dtype not in (*DTYPES, CODES) or op not in _NODES:
            raise ValueError(f"unknown node {op!r} of dtype {dtype!r}")
        made.append(Expr(op, dtype, *decoded(args)))
    return decoded(data[-1])
