"""The integers that a graph needs in one call, such as shapes and offsets, from its run-time sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph

from tilewright.frontend.passes.fake_tensors import Extent, Unsupported, expression, value
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.torch_compat import PythonPrinter


class SizeTable:
    """Hands out places in a list, and makes the function that fills it from the graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self._reads: dict[str, str] = {}
        for place, node in enumerate(graph.find_nodes(op="placeholder")):
            given = value(node)
            found: list[tuple[Extent, str]] = [(given, "")] if isinstance(given, torch.SymInt) else []
            if isinstance(given, torch.Tensor) and given.layout == torch.strided:
                found += [(extent, f".size({axis})") for axis, extent in enumerate(given.shape)]
                found += [(step, f".stride({axis})") for axis, step in enumerate(given.stride())]
            for extent, call in found:
                if getattr(expression(extent), "is_Symbol", False):
                    name, read = str(expression(extent)), f"arguments[{place}]{call}"
                    self._reads[name] = self._reads.get(name, read) if call else read
        self._texts: list[str] = []
        self._places: dict[tuple[str, ...], int] = {}
        self._lines: list[str] = []

    def text(self, extent: Extent) -> str:
        found = expression(extent)
        if not all(str(symbol) in self._reads for symbol in getattr(found, "free_symbols", ())):
            raise Unsupported(f"the size {found} depends on the data")
        return str(found) if isinstance(found, int) else f"({PythonPrinter().doprint(found)})"

    def place(self, *items: Extent | str) -> int:
        """Where these lie, side by side."""
        texts = tuple(item if isinstance(item, str) else self.text(item) for item in items)
        if texts not in self._places:
            self._places[texts] = len(self._texts)
            self._texts += texts
        return self._places[texts]

    def layout(self, tensor: torch.Tensor, owner: torch.Tensor) -> int:
        """Its offset in bytes from `owner`, its shape and its strides."""
        offset = (tensor.storage_offset() - owner.storage_offset()) * tensor.itemsize
        return self.place(offset, *tensor.shape, *tensor.stride())

    def stack(self, slots: Sequence[Sequence[str]]) -> None:
        """Lay slots end to end, each as long as the longest of its sizes. `slot0`, `slot1`, … name their
        starts, and the next name their end."""
        self._lines = ["slot0 = 0"]
        for number, sizes in enumerate(slots):
            longest = f"max(0, {', '.join(dict.fromkeys(sizes))})"
            self._lines.append(f"slot{number + 1} = slot{number} - -{longest} // {CACHE_LINE} * {CACHE_LINE}")

    def function(self) -> Callable[[Sequence[Any]], list[int]]:
        lines = [*(f"{name} = {read}" for name, read in self._reads.items()), *self._lines]
        source = "\n    ".join(["def fill(arguments):", *lines, f"return [{', '.join(self._texts)}]"])
        scope: dict[str, Any] = {"math": math, "torch": torch}
        exec(source, scope)  # it holds only numbers and torch's names for sizes
        fill: Callable[[Sequence[Any]], list[int]] = scope["fill"]
        return fill
