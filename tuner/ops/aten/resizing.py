"""Where torch's decomposition of `interpolate` differs from eager."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from tilewright import torch_compat
from tilewright.ops.aten.registry import at, compute
from tilewright.search_space.ir.expressions import REALS

aten = torch.ops.aten
_SIGNATURE = inspect.signature(F.interpolate)


class Scales(TorchFunctionMode):
    """Some of eager's kernels ignore the scale of an axis whose extent stays or doubles; the decomposition never does.
    This notes the calls in one trace, and after `settle` gives those in the next the scales that eager would use."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[dict[str, Any]] = []
        self._settled: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.interpolate:
            return func(*args, **(kwargs or {}))
        call = dict(_SIGNATURE.bind(*args, **(kwargs or {})).arguments)
        self._calls.append(call)
        scales = self._settled.pop(0) if self._settled else None
        return func(**(call if scales is None else {**call, "scale_factor": scales}))

    def settle(self) -> bool:
        """Whether any call needs other scales."""
        with torch_compat.unset_fake_temporarily():
            self._settled = list(map(_eagers_scales, self._calls))
        return any(self._settled)


def _eagers_scales(call: dict[str, Any]) -> list[float] | None:
    """Which kernel eager takes depends on sizes and strides, so it is tried."""
    x, scales = call["input"], call.get("scale_factor")
    scales = list(scales) if isinstance(scales, list | tuple) else [scales] * (x.ndim - 2)
    if not all(isinstance(scale, int | float) for scale in scales) or call.get("recompute_scale_factor"):
        return None
    shape, strides = ([n if isinstance(n, int) else n.node.hint for n in sizes] for sizes in (x.shape, x.stride()))
    whole = [
        next((float(times) for times in (1, 2) if int(extent * scale) == extent * times), scale)
        for extent, scale in zip(shape[2:], scales, strict=True)
    ]
    if whole == scales:
        return None
    probe = torch.empty_like(torch.empty_strided(shape, strides, dtype=x.dtype, device="cpu"))
    probe.random_(100, generator=torch.Generator().manual_seed(0))
    given, rounded = (F.interpolate(**{**call, "input": probe, "scale_factor": each}) for each in (scales, whole))
    return whole if torch.equal(given, rounded) else None


def blended(node: Node, values: dict[Node, Any]) -> Any:
    """A step a + (b − a)·t of a linear interpolation, as eager's a·(1 − t) + b·t, which keeps an infinity. None for
    any other node."""
    if not _is_blend(node) or values[node.all_input_nodes[0]].dtype not in REALS:
        return None
    step: Any = node.args[1]
    a, b, t = values[step.args[0].args[1]], values[step.args[0].args[0]], values[step.args[1]]
    return compute(a.shape, lambda *i: a[i] * (1 - at(t, i)) + b[i] * at(t, i))


def _is_blend(node: Any) -> bool:
    def calls(each: Any, target: Any) -> bool:
        return isinstance(each, Node) and each.target is target and not each.kwargs

    if not (calls(node, aten.add.Tensor) and calls(step := node.args[1], aten.mul.Tensor)):
        return False
    if not (calls(step.args[0], aten.sub.Tensor) and (a := step.args[0].args[1]) is node.args[0]):
        return False
    return calls(a, torch_compat.aten_unsafe_index.Tensor) or _is_blend(a)
