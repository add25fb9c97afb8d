"""Expressions as JSON data: a list of nodes, each of which refers to earlier ones by their positions."""

from __future__ import annotations

from typing import Any

from tilewright.search_space.ir.expressions import CODES, DTYPES, OPERATIONS, TENSORS, Expr, Index, nodes, polynomial

# A program's loads are clamped to their tensors. A loop nest's flat reads and writes are not, so data has none.
_NODES = {*OPERATIONS, *TENSORS, "const", "var", "sym", "load", "cast", "select", "index", "negative", "checked"}
_NODES |= {"quotient", "remainder", "least", "most", "clamp"}


def to_data(item: tuple[object, ...]) -> list[Any]:
    """Return the nodes under `item` as JSON data. The last entry stands for `item` itself."""
    positions = {node: position for position, node in enumerate(nodes(item, into_tensors=True))}

    def encoded(part: object) -> object:
        if isinstance(part, Expr):
            return {"node": positions[part]}
        if isinstance(part, Index):
            return {"terms": [[factor, *(positions[atom] for atom in atoms)] for atoms, factor in part.terms.items()]}
        return list(map(encoded, part)) if isinstance(part, tuple) else part

    return [*([node.op, node.dtype, *map(encoded, node.args)] for node in positions), encoded(item)]


def from_data(data: list[Any]) -> Any:
    """Rebuild the item that `to_data` was given."""
    decoded_nodes: list[Expr] = []

    def decoded(part: object) -> Any:
        if isinstance(part, dict) and "node" in part:
            return decoded_nodes[part["node"]]
        if isinstance(part, dict):
            return polynomial(
                (tuple(decoded_nodes[position] for position in atoms), int(factor)) for factor, *atoms in part["terms"]
            )
        return tuple(map(decoded, part)) if isinstance(part, list) else part

    for op, dtype, *args in data[:-1]:
        if dtype not in (*DTYPES, CODES) or op not in _NODES:
            raise ValueError(f"unknown node {op!r} of dtype {dtype!r}")
        decoded_nodes.append(Expr(op, dtype, *decoded(args)))
    return decoded(data[-1])
