"""Layers: the operators of a graph whose kernels take packed weights, together with what was fused into them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import Argument

from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, position_of, tensor_of, value
from tilewright.graph.fake_tensors import Extent, operand
from tilewright.ops.reference import epilogues
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.epilogue import WithEpilogue
from tilewright.search_space.operators.int8 import Int8Linear
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import Conv2d
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.operators.sparse import Spmm
from tilewright.search_space.specs import Dynamic

LayerOperator = Linear | QuantizedLinear | QuantizedEmbedding | Int8Linear | Conv2d | Spmm


class Arguments(Protocol):
    """The values of a graph's inputs in one call, by position. A layer looks up only its own weights."""

    def __getitem__(self, position: int, /) -> Any: ...


class ViewLayout(NamedTuple):
    """The shape and the strides of a view, and its offset in elements from the tensor that it views."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class WeightView:
    """A weight as a layer reads it: an input of the graph, perhaps viewed and perhaps cast.

    Attributes:
        position: The position of the input.
        view: The view that is taken of the input, or None for the input as it is.
        dtype: The dtype that the weight is cast to, as autocast does, or None.
    """

    position: int
    view: ViewLayout | None = None
    dtype: torch.dtype | None = None

    @classmethod
    def of(cls, node: Argument, axes: Sequence[int] | None = None) -> Self | None:
        """Describe these axes of the node, or all of them. Return None unless it is a fixed view of a weight."""
        if not isinstance(node, Node):
            return None
        owner, dtype = fake_tensors.root(node), None
        tensor, whole = value(node), value(owner)
        if fake_tensors.is_cast(owner) and fake_tensors.same_strides(whole, tensor_of(operand(owner))):
            owner, dtype = operand(owner), whole.dtype
        if not facts(owner).is_weight or not fake_tensors.is_plain(tensor):
            return None
        axes = range(tensor.ndim) if axes is None else axes
        shape = [tensor.shape[axis] for axis in axes]
        strides = [tensor.stride(axis) for axis in axes]
        offset = tensor.storage_offset() - whole.storage_offset()
        if not fake_tensors.static((*shape, *strides, offset, *whole.shape, *whole.stride())):
            return None
        view = ViewLayout(tuple(map(int, shape)), tuple(map(int, strides)), int(offset))
        is_whole = view == (whole.shape, whole.stride(), 0)
        return cls(position_of(owner), None if is_whole else view, dtype)

    def read(self, arguments: Arguments) -> torch.Tensor:
        """Return the weight as the model's operator gets it."""
        weight = self.read_uncast(arguments)
        return weight.to(self.dtype) if self.dtype else weight

    def read_uncast(self, arguments: Arguments) -> torch.Tensor:
        """Return the weight before its cast has rounded it."""
        tensor: torch.Tensor = arguments[self.position]
        if self.view is None:
            return tensor
        return tensor.as_strided(self.view.shape, self.view.strides, tensor.storage_offset() + self.view.offset)


@dataclass(frozen=True)
class LayerPart:
    """The weight and the bias of one layer of the model. A merged layer has several parts."""

    weight: WeightView
    bias: WeightView | None = None


@dataclass(frozen=True)
class FoldedNorm:
    """A batch norm that was folded into the convolution before it."""

    scale: WeightView | None
    shift: WeightView | None
    mean: WeightView
    variance: WeightView
    eps: float

    @property
    def sources(self) -> tuple[WeightView, ...]:
        return tuple(filter(None, (self.scale, self.shift, self.mean, self.variance)))

    def factors(self, arguments: Arguments) -> torch.Tensor:
        """Return the factor by which the norm multiplies each channel."""
        factors = (self.variance.read(arguments).float() + self.eps).rsqrt()
        return factors * self.scale.read(arguments) if self.scale else factors

    def applied(self, channels: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        """Normalise a vector that has one value for each channel."""
        shift = self.shift.read(arguments) if self.shift else 0
        return (channels - self.mean.read(arguments)) * self.factors(arguments) + shift


@dataclass(frozen=True)
class Layer:
    """The operator of a node that takes x, and a residual if its epilogue adds one. Weights are not among its operands.

    The defaults describe a product of the rows of x with a weight of n × k. Subclasses override what differs.

    Attributes:
        op: The operator that is tuned, with placeholders in its `size_fields`.
        parts: The model's layers that this one computes. Several parts read the same x, and their results are joined.
        takes_rows: The kernel sees x as rows, so a reshape of the leading axes does not separate it from its epilogue.
        takes_epilogue: An activation can be fused into the kernel.
        takes_residual: The sum with a residual can be fused into the kernel.
        has_float_weight: torch can run the layer at its usual speed, so it may beat the kernel.
    """

    __name__ = "layer"  # FX names a node after its target

    takes_rows: ClassVar[bool] = True
    takes_epilogue: ClassVar[bool] = True
    takes_residual: ClassVar[bool] = True
    has_float_weight: ClassVar[bool] = True

    op: LayerOperator
    parts: tuple[LayerPart, ...]

    @property
    def width(self) -> int:
        """Return the number of the result's channels, which is the length of the bias."""
        assert not isinstance(self.op, Conv2d | Spmm)
        return self.op.n

    @property
    def has_bias(self) -> bool:
        """Tell whether the kernel's last constant is a bias."""
        return isinstance(self.op, WithEpilogue) and self.op.bias

    @property
    def epilogue(self) -> tuple[str, ...]:
        """Return the steps that the kernel applies to its sums, such as ("residual", "relu")."""
        return self.op.steps if isinstance(self.op, WithEpilogue) else ()

    @property
    def can_merge(self) -> bool:
        """Tell whether the layer can be joined with others of its kind that read the same x."""
        return self.takes_rows

    def with_op(self, **fields: Any) -> Self:
        """Return the layer with other values in these fields of its operator."""
        return dataclasses.replace(self, op=dataclasses.replace(self.op, **fields))

    def with_bias(self, bias: WeightView) -> Self | None:
        """Return the layer with `bias` added to its result, or None if its kernel cannot add it."""
        return None

    @property
    def size_fields(self) -> tuple[str, ...]:
        """Name the operator's fields that depend on the shape of x."""
        return ("m",)

    def sizes(self, x: torch.Tensor) -> list[Extent]:
        """Return the values of the `size_fields` for this x."""
        return [math.prod(x.shape[:-1])]

    def order(self, rank: int) -> Sequence[int]:
        """Return the order in memory, from the outermost, that the kernel needs of its operands' axes."""
        return range(rank)

    def at(self, *sizes: int | Dynamic) -> Operator:
        """Return the operator with these values in its `size_fields`."""
        return self.with_op(**dict(zip(self.size_fields, sizes, strict=True))).op

    def tuned_at(self, points: Sequence[Sequence[int]]) -> Operator:
        """Return the operator that leaves all its sizes to run time, and is tuned at these values of them.

        Sizes are tuned side by side, so a size that has fewer values than the others stays at its largest.
        """
        columns = [sorted(set(column)) for column in zip(*points, strict=True)]
        count = max(map(len, columns))
        return self.at(*(Dynamic(*(column if len(column) == count else column[-1:])) for column in columns))

    @property
    def weight_sources(self) -> tuple[WeightView, ...]:
        """Return the weights that `pack` reads."""
        return tuple(part.weight for part in self.parts)

    @property
    def sources(self) -> tuple[WeightView, ...]:
        """Return every weight that the layer reads."""
        return (*self.weight_sources, *(part.bias for part in self.parts if part.bias))

    @property
    def variant(self) -> Hashable:
        """Return what the packed weight depends on, beside the `weight_sources` and the kernel's layouts."""
        return self.op.family, self.op.arithmetic

    def weight(self, arguments: Arguments) -> object:
        """Return the operator's constant "weight", before it is packed."""
        return self._joined_weights(arguments)

    def bias(self, arguments: Arguments) -> torch.Tensor:
        """Return the operator's constant "bias". A part that has no bias contributes zeros."""
        biases = []
        for part in self.parts:
            if part.bias:
                biases.append(part.bias.read(arguments))
            else:
                weight = part.weight.read(arguments)
                biases.append(weight.new_zeros(len(weight)))
        return torch.cat(biases)

    def constant_count(self, kernel: Kernel) -> int:
        """Count the constant tensors that the kernel takes, the bias included."""
        return len(kernel.op.constants)

    def pack(self, kernel: Kernel, arguments: Arguments, device: torch.device | None) -> Sequence[torch.Tensor]:
        """Pack the kernel's constants, except for the bias, which every kernel takes as it is."""
        constants = {"weight": self.weight(arguments)}
        if self.has_bias:
            constants["bias"] = self.bias(arguments)
        return kernel.code.pack(constants, device)[:1]

    def originals(self, arguments: Arguments) -> list[torch.Tensor]:
        """List the model's tensors that are no longer read once the weight is packed."""
        return [arguments[part.weight.position] for part in self.parts]

    def __call__(self, arguments: Arguments, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Run the layer in torch."""
        results = [self._part(part, arguments, x) for part in self.parts]
        result = torch.cat(results, -1) if len(results) > 1 else results[0]
        if residual is not None:
            result = result.reshape_as(residual)
        return epilogues.finish(self.epilogue, result, residual)

    def _part(self, part: LayerPart, arguments: Arguments, x: torch.Tensor) -> torch.Tensor:
        """Compute one part in torch, without the epilogue."""
        return F.linear(x, part.weight.read(arguments), _read_optional(part.bias, arguments))

    def _joined_weights(self, arguments: Arguments) -> torch.Tensor:
        weights = [part.weight.read(arguments) for part in self.parts]
        return torch.cat(weights) if len(weights) > 1 else weights[0]

    def _biased(self, bias: WeightView) -> Self | None:
        """Return a copy of a layer with this bias, for a layer whose operator has the field `bias`."""
        if self.has_bias:
            return None
        (part,) = self.parts
        return dataclasses.replace(self.with_op(bias=True), parts=(dataclasses.replace(part, bias=bias),))


@dataclass(frozen=True)
class LinearLayer(Layer):
    """A linear layer with a float weight."""

    op: Linear

    def with_bias(self, bias: WeightView) -> Self | None:
        return self._biased(bias)


@dataclass(frozen=True)
class ImageLayer(Layer):
    """A layer over images. It reads and writes channels-last, so a chain of such layers never changes layout.

    Attributes:
        norm: The batch norm that was folded into the layer.
        one_axis: The model's layer slides along one axis. x is then given a height of 1, which the result lacks.
    """

    takes_rows: ClassVar[bool] = False

    op: Conv2d
    norm: FoldedNorm | None = None
    one_axis: bool = False

    @property
    def width(self) -> int:
        return self.op.filters

    def with_norm(self, norm: FoldedNorm) -> Self:
        """Return the layer with this batch norm applied to its result."""
        return dataclasses.replace(self, norm=norm)

    @property
    def size_fields(self) -> tuple[str, ...]:
        return ("batch", "width") if self.one_axis else ("batch", "height", "width")

    def sizes(self, x: torch.Tensor) -> list[Extent]:
        batch, _, height, width = x.shape
        return [batch, width] if self.one_axis else [batch, height, width]

    def order(self, rank: int) -> Sequence[int]:
        return (0, *range(2, rank), 1)

    @property
    def variant(self) -> Hashable:
        return super().variant, self.norm.eps if self.norm else None

    def _with_height(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give the filters or the residual of a layer with one axis their height of 1."""
        return tensor.unsqueeze(2) if self.one_axis else tensor


@dataclass(frozen=True)
class Convolution(ImageLayer):
    """A convolution with float filters. A batch norm is folded into them before they are rounded to their dtype."""

    def with_norm(self, norm: FoldedNorm) -> Self:
        return super().with_norm(norm).with_op(bias=True)

    @property
    def weight_sources(self) -> tuple[WeightView, ...]:
        scales = (self.norm.scale, self.norm.variance) if self.norm else ()
        return (self.parts[0].weight, *filter(None, scales))

    @property
    def sources(self) -> tuple[WeightView, ...]:
        shifts = (self.norm.shift, self.norm.mean) if self.norm else ()
        return (*super().sources, *filter(None, shifts))

    def weight(self, arguments: Arguments) -> torch.Tensor:
        filters = self._with_height(self.parts[0].weight.read_uncast(arguments))
        if self.norm:
            filters = filters * self.norm.factors(arguments).view(-1, 1, 1, 1)
        return filters.to(getattr(torch, self.op.dtype))

    def bias(self, arguments: Arguments) -> torch.Tensor:
        (part,) = self.parts
        if part.bias:
            bias = part.bias.read_uncast(arguments)
        else:
            bias = part.weight.read_uncast(arguments).new_zeros(self.width)
        if self.norm:
            bias = self.norm.applied(bias.float(), arguments)
        return bias.to(getattr(torch, self.op.dtype), memory_format=torch.contiguous_format, copy=True)

    def _part(self, part: LayerPart, arguments: Arguments, x: torch.Tensor) -> torch.Tensor:
        op, norm = self.op, self.norm
        filters, bias = self._with_height(part.weight.read(arguments)), _read_optional(part.bias, arguments)
        result = F.conv2d(x, filters, bias, op.stride, op.padding, op.dilation, op.groups)
        if norm is None:
            return result
        scale, shift = _read_optional(norm.scale, arguments), _read_optional(norm.shift, arguments)
        mean, variance = norm.mean.read(arguments), norm.variance.read(arguments)
        return F.batch_norm(result, mean, variance, scale, shift, eps=norm.eps)


def _read_optional(source: WeightView | None, arguments: Arguments) -> torch.Tensor | None:
    return source.read(arguments) if source else None


def layer_of(node: Node) -> Layer | None:
    """Return the node's operator if that is a layer, and otherwise None."""
    return node.target if isinstance(node.target, Layer) else None
