"""Holds what is known about a node beside its operator and its arguments. Only this file reads its `node.meta`."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from tilewright import torch_compat

_FACTS = "tilewright"
_VALUE = "val"  # torch's tracers store a node's fake result under this key
# Dynamo spells a module as L['self'].layers.0 or L['args'][0].layers.0. The path of a global module starts otherwise.
_LOCAL_MODULE = re.compile(r"L\['\w+'\](?:\[\d+\])?(?P<path>.*)")


class InputKind(enum.Enum):
    """Says where an input of a graph comes from."""

    CALL = "call"  # the caller passes it
    WEIGHT = "weight"  # the model holds it, and a kernel may pack it
    STATE = "state"  # it is kept from one call to the next, as a cache of keys is


@dataclass(frozen=True)
class GraphInput:
    """An input of a graph. Its name is unique in the graph."""

    name: str
    kind: InputKind


@dataclass(frozen=True)
class NodeFacts:
    """Holds what capture and the passes record on a node. It is frozen, so copies of the node can share it.

    Attributes:
        module: The path of the innermost module that the node came from, such as "encoder.layer.0". It is empty for
            the model itself, and None until it is known.
        input: The input that a placeholder stands for.
        position: The index of a placeholder among the graph's inputs.
        memory_order: The order of a cache's axes in memory, from the outermost. Its strides do not show that order
            where an axis has one element.
        is_merged_slice: The node slices one layer's columns out of the result of several merged layers.
        starts_rounding: The node is the first of the operators that round a tensor to int8 codes.
        joins_source: The node must share the kernel of the node that it reads.
    """

    module: str | None = None
    input: GraphInput | None = None
    position: int | None = None
    memory_order: tuple[int, ...] | None = None
    is_merged_slice: bool = False
    starts_rounding: bool = False
    joins_source: bool = False

    @property
    def is_weight(self) -> bool:
        """Tell whether the node is the placeholder of a weight."""
        return self.input is not None and self.input.kind is InputKind.WEIGHT


_NO_FACTS = NodeFacts()


def facts(node: Node) -> NodeFacts:
    """Return what has been recorded on the node."""
    recorded: NodeFacts = node.meta.get(_FACTS, _NO_FACTS)
    return recorded


def set_facts(node: Node, recorded: NodeFacts) -> None:
    """Replace what is recorded on the node."""
    node.meta[_FACTS] = recorded


def set_module(node: Node, path: str) -> None:
    """Record the path of the module that the node came from."""
    recorded = facts(node)
    set_facts(node, _only_module(path) if recorded is _NO_FACTS else dataclasses.replace(recorded, module=path))


@functools.lru_cache(maxsize=64)
def _only_module(path: str) -> NodeFacts:
    return NodeFacts(module=path)


def module_of(node: Node) -> str:
    """Return the path of the innermost module that the node came from, as it was recorded or as Dynamo noted it."""
    recorded = facts(node).module
    if recorded is not None:
        return recorded
    stack = node.meta.get("nn_module_stack") or {}
    return _innermost_module(tuple(path for path, _ in stack.values()))


@functools.lru_cache(maxsize=64)
def _innermost_module(dynamo_paths: tuple[str, ...]) -> str:
    for dynamo_path in reversed(dynamo_paths):
        if local := _LOCAL_MODULE.match(dynamo_path):
            names = re.findall(r"\w+", local["path"])
            return ".".join(name for name in names if name not in (torch_compat.CHILDREN, "__self__", "__dict__"))
    return ""


def position_of(placeholder: Node) -> int:
    """Return the index of a placeholder among the graph's inputs."""
    position = facts(placeholder).position
    assert position is not None, f"{placeholder} is not an input of a ModelGraph"
    return position


def value(node: Node) -> Any:
    """Return what the node gave in tracing: a fake tensor, a symbolic number, a tuple of them, or any other object."""
    return node.meta.get(_VALUE)


def tensor_of(node: Node) -> torch.Tensor:
    """Return the fake tensor of a node that is known to give one."""
    tensor: torch.Tensor = node.meta[_VALUE]
    return tensor


def set_value(node: Node, result: object) -> None:
    """Record the node's fake result. A step's real results are given the same strides."""
    node.meta[_VALUE] = result
