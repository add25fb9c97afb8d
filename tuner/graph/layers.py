"""Steps whose weights are packed: linear layers and convolutions, with what was fused into them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, position_of, value
from tilewright.graph.fake_tensors import Extent
from tilewright.ops.reference import epilogues
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.specs import Dynamic

Arguments = Any  # the graph's inputs in one call, by their places


@dataclass(frozen=True)
class WeightView:
    """One of the graph's inputs, or a view of it: a shape, strides and an offset. Autocast gives it a `dtype`."""

    place: int
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None = None
    dtype: torch.dtype | None = None

    @classmethod
    def of(cls, node: Any, axes: Sequence[int] | None = None) -> Self | None:
        """These axes of the node, if it views a parameter or a buffer."""
        owner = fake_tensors.root(node)
        tensor, whole, dtype = value(node), value(owner), None
        if fake_tensors.is_cast(owner) and fake_tensors.same_strides(whole, value(owner.args[0])):  # type: ignore[arg-type]
            owner, dtype = owner.all_input_nodes[0], whole.dtype
        if not facts(owner).is_weight or not fake_tensors.is_plain(tensor):
            return None
        axes = range(tensor.ndim) if axes is None else axes
        shape, strides = ([items[axis] for axis in axes] for items in (tensor.shape, tensor.stride()))
        offset = tensor.storage_offset() - whole.storage_offset()
        if not fake_tensors.static((*shape, *strides, offset, *whole.shape, *whole.stride())):
            return None
        view = tuple(map(int, shape)), tuple(map(int, strides)), int(offset)
        return cls(position_of(owner), None if view == (whole.shape, whole.stride(), 0) else view, dtype)

    def read(self, arguments: Arguments) -> torch.Tensor:
        return self.exact(arguments).to(self.dtype) if self.dtype else self.exact(arguments)

    def exact(self, arguments: Arguments) -> torch.Tensor:
        """Before it is cast."""
        tensor: torch.Tensor = arguments[self.place]
        return tensor.as_strided(*self.view[:2], tensor.storage_offset() + self.view[2]) if self.view else tensor


@dataclass(frozen=True)
class LayerPart:
    """A layer as the model has it."""

    weight: WeightView
    bias: WeightView | None = None


@dataclass(frozen=True)
class FoldedNorm:
    scale: WeightView | None
    shift: WeightView | None
    mean: WeightView
    variance: WeightView
    eps: float

    @property
    def sources(self) -> tuple[WeightView, ...]:
        return tuple(filter(None, (self.scale, self.shift, self.mean, self.variance)))

    def factors(self, arguments: Arguments) -> torch.Tensor:
        factors = (self.variance.read(arguments).float() + self.eps).rsqrt()
        return factors * self.scale.read(arguments) if self.scale else factors

    def applied(self, x: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        """To one value of each channel."""
        shift = self.shift.read(arguments) if self.shift else 0
        return (x - self.mean.read(arguments)) * self.factors(arguments) + shift


@dataclass(frozen=True)
class Layer:
    """The target of a node that takes x, and a residual if it has one. Several parts share x and are merged."""

    __name__ = "layer"

    op: Any  # at a size of 1
    parts: tuple[LayerPart, ...]

    @property
    def size_fields(self) -> tuple[str, ...]:
        """Those of its operator that follow x."""
        return ("m",)

    @property
    def has_bias(self) -> bool:
        """Whether its kernel's last constant is `bias`."""
        return bool(self.op.bias)

    @property
    def width(self) -> int:
        """The length of its bias."""
        return int(self.op.n)

    def order(self, rank: int) -> Sequence[int]:
        """Of its operands' axes in memory."""
        return range(rank)

    def sizes(self, x: torch.Tensor) -> list[Extent]:
        return [math.prod(x.shape[:-1])]

    def at(self, *sizes: int | Dynamic) -> Operator:
        op: Operator = dataclasses.replace(self.op, **dict(zip(self.size_fields, sizes, strict=True)))
        return op

    def tuned_at(self, points: Sequence[Sequence[int]]) -> Operator:
        """With all sizes left to run time. They are tuned side by side, so one that does not rise with the others stays
        at its largest."""
        columns = [sorted(set(column)) for column in zip(*points, strict=True)]
        count = max(map(len, columns))
        return self.at(*(Dynamic(*(column if len(column) == count else column[-1:])) for column in columns))

    @property
    def weight_sources(self) -> tuple[WeightView, ...]:
        return tuple(part.weight for part in self.parts)

    @property
    def sources(self) -> tuple[WeightView, ...]:
        return (*self.weight_sources, *(part.bias for part in self.parts if part.bias))

    @property
    def variant(self) -> Any:
        """What its packed weight depends on, beside its sources and its kernel's layouts."""
        return self.op.family, self.op.arithmetic

    def weight(self, arguments: Arguments) -> Any:
        weights = [part.weight.read(arguments) for part in self.parts]
        return torch.cat(weights) if len(weights) > 1 else weights[0]

    def bias(self, arguments: Arguments) -> torch.Tensor:
        weights = [part.weight.read(arguments) for part in self.parts]
        pairs = zip(self.parts, weights, strict=True)
        return torch.cat([part.bias.read(arguments) if part.bias else w.new_zeros(len(w)) for part, w in pairs])

    def constant_count(self, kernel: Kernel) -> int:
        """How many packed tensors the kernel takes."""
        return len(kernel.op.constants)

    def pack(self, kernel: Kernel, arguments: Arguments, device: torch.device | None) -> Sequence[torch.Tensor]:
        """All of those but the bias, which every kernel takes as it is."""
        bias = {"bias": self.bias(arguments)} if self.has_bias else {}
        return kernel.code.pack({"weight": self.weight(arguments), **bias}, device)[:1]

    def originals(self, arguments: Arguments) -> list[torch.Tensor]:
        """The tensors that a packed weight makes idle."""
        return [arguments[part.weight.place] for part in self.parts]

    def __call__(self, arguments: Arguments, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Run in torch."""
        results = [self._part(part, arguments, x) for part in self.parts]
        result = torch.cat(results, -1) if len(results) > 1 else results[0]
        return epilogues.finish(self.op.steps, result if residual is None else result.reshape_as(residual), residual)

    def _part(self, part: LayerPart, arguments: Arguments, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, part.weight.read(arguments), _optional(part.bias, arguments))


@dataclass(frozen=True)
class OverImages(Layer):
    """It reads and writes channels-last, so a chain of them never changes layout. With `one_axis`, x is given a height
    of 1, which its result does not have."""

    norm: FoldedNorm | None = None
    one_axis: bool = False

    @property
    def size_fields(self) -> tuple[str, ...]:
        return ("batch", "width") if self.one_axis else ("batch", "height", "width")

    @property
    def width(self) -> int:
        return int(self.op.filters)

    @property
    def variant(self) -> Any:
        return super().variant, self.norm and self.norm.eps

    def order(self, rank: int) -> Sequence[int]:
        return (0, *range(2, rank), 1)

    def sizes(self, x: torch.Tensor) -> list[Extent]:
        return [x.shape[0], *x.shape[2 + self.one_axis :]]


@dataclass(frozen=True)
class Convolution(OverImages):
    """A batch norm is folded into its weight before that is rounded."""

    @property
    def weight_sources(self) -> tuple[WeightView, ...]:
        scales = (self.norm.scale, self.norm.variance) if self.norm else ()
        return (self.parts[0].weight, *filter(None, scales))

    @property
    def sources(self) -> tuple[WeightView, ...]:
        return (*super().sources, *filter(None, (self.norm.shift, self.norm.mean) if self.norm else ()))

    def weight(self, arguments: Arguments) -> torch.Tensor:
        weight = self._filters(self.parts[0].weight.exact(arguments))
        folded = weight * self.norm.factors(arguments).view(-1, 1, 1, 1) if self.norm else weight
        return folded.to(getattr(torch, self.op.dtype))

    def bias(self, arguments: Arguments) -> torch.Tensor:
        own = self.parts[0].bias
        bias = own.exact(arguments) if own else self.parts[0].weight.exact(arguments).new_zeros(self.width)
        folded = self.norm.applied(bias.float(), arguments) if self.norm else bias
        return folded.to(getattr(torch, self.op.dtype), memory_format=torch.contiguous_format, copy=True)

    def _filters(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.unsqueeze(2) if self.one_axis else weight

    def _part(self, part: LayerPart, arguments: Arguments, x: torch.Tensor) -> torch.Tensor:
        op, norm, bias = self.op, self.norm, _optional(part.bias, arguments)
        y = F.conv2d(x, self._filters(part.weight.read(arguments)), bias, op.stride, op.padding, op.dilation, op.groups)
        if norm is None:
            return y
        tensors: Any = (_optional(source, arguments) for source in (norm.mean, norm.variance, norm.scale, norm.shift))
        return F.batch_norm(y, *tensors, eps=norm.eps)  # type: ignore[misc]


def _optional(source: WeightView | None, arguments: Arguments) -> torch.Tensor | None:
    return source.read(arguments) if source else None


def layer_of(node: Node) -> Layer | None:
    return node.target if isinstance(node.target, Layer) else None
