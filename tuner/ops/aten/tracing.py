"""This module traces a torch function into an ATen graph over fake tensors, with its run-time sizes as symbols."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.interpolation import Scales
from tilewright.ops.aten.refusals import Refusals
from tilewright.ops.aten.registry import lowering_of
from tilewright.ops.aten.sizes import Guards, Names, size_of
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.ir.codes import STORAGE
from tilewright.search_space.ir.expressions import DTYPES, Expr, Size
from tilewright.search_space.ir.program import COMPLEX, Operand, Symbols
from tilewright.search_space.specs import Dynamic
from tilewright.torch_compat import DimDynamic, FakeTensorMode, ShapeEnv, StatelessSymbolicContext, pytree

# The run-time sizes, by the position of the input and by axis.
DynamicAxes = Mapping[int, Mapping[int, Dynamic]]

_ALSO_DECOMPOSED = ("linalg_vector_norm", "hardtanh", "elu", "split", "unbind")


@dataclass(frozen=True)
class Trace:
    """The result of tracing a function.

    Attributes:
        module: The graph to lower.
        uncorrected: The graph before the scales of `interpolate` were corrected. The operator's key is made from it.
        inputs: The description of each input.
        symbols: The run-time sizes, with the values to tune them at.
        names: The IR's size for each of torch's symbols.
        conditions: The conditions on the run-time sizes that the trace relies on.
        structure: The pytree structure of what the function returns.
    """

    module: torch.fx.GraphModule
    uncorrected: torch.fx.GraphModule
    inputs: tuple[Operand, ...]
    symbols: Symbols
    names: Names
    conditions: tuple[Expr, ...]
    structure: pytree.TreeSpec

    def size(self, value: int | torch.SymInt) -> Size:
        """Convert an extent of a traced tensor to a size of the IR."""
        return size_of(value.node.expr, self.names) if isinstance(value, torch.SymInt) else int(value)


def trace(
    function: Callable[..., object], examples: Sequence[object], dynamic: DynamicAxes, constants: Sequence[int]
) -> Trace:
    """Trace a function on fake tensors like `examples`, with a symbol for each size that `dynamic` names."""
    tensors = _as_tensors(examples)
    if not isinstance(dynamic, Mapping) or not isinstance(constants, list | tuple):
        raise InputError("dynamic must map positions of inputs to their axes, and constants must list positions")
    for position in (*dynamic, *constants):
        known = (
            isinstance(position, int) and 0 <= position < len(tensors) and isinstance(examples[position], torch.Tensor)
        )
        if not known or (position in dynamic and position in constants):
            raise InputError(
                f"dynamic and constants name distinct tensors among the {len(tensors)} inputs, from 0; not {position!r}"
            )
    environment, symbols, names = ShapeEnv(duck_shape=False), Symbols(), {}
    mode, fakes, inputs = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True), [], []
    mode.cache_enabled = False  # few calls repeat, so the cache would cost more than it saves
    # Each Dynamic object, by its id, is one size: a symbol of the IR and a symbol of torch.
    extents: dict[int, tuple[Size, torch.SymInt]] = {}
    for position, tensor in enumerate(tensors):
        shape: list[Size] = list(tensor.shape)
        torch_shape: list[int | torch.SymInt] = list(tensor.shape)
        for axis, size in sorted(_checked_axes(dynamic.get(position, {}), tensor, position).items()):
            if id(size) not in extents:
                torch_extent = _symbolic_extent(mode, max(size.sizes[-1], 2))
                extent = names[torch_extent.node.expr] = symbols.extent(size)
                extents[id(size)] = extent, torch_extent
            shape[axis], torch_shape[axis] = extents[id(size)]
        inputs.append(_operand(f"x{position}", shape, tensor, position in constants))
        with mode:
            fakes.append(torch.empty_permuted(torch_shape, memory_order(tensor), dtype=tensor.dtype))

    guards, scales = Guards(environment), Scales()
    uncorrected, structure = _graph(function, fakes, mode, guards, scales)
    module = _graph(function, fakes, mode, guards, scales)[0] if scales.settle() else uncorrected
    return Trace(module, uncorrected, tuple(inputs), symbols, names, guards.conditions(names), structure)


def on_tensors(function: Callable[..., object], examples: Sequence[object]) -> Callable[..., object]:
    """Wrap a function so that it takes each number among its inputs as a tensor with no axes.

    The function itself still receives a number, so that torch promotes it as a number.
    """
    numbers = [not isinstance(example, torch.Tensor) for example in examples]
    if not any(numbers):
        return function
    return lambda *inputs: function(*(x.item() if number else x for x, number in zip(inputs, numbers, strict=True)))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Return a tensor's axes in the order of their strides, the largest first.

    An axis whose stride means nothing, because it is 0 or the extent is 1, stays where a contiguous tensor has it.
    """
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in tensor.stride()]
    strided_axes = [
        axis
        for axis, extent in enumerate(tensor.shape)
        if strides[axis] and (isinstance(extent, torch.SymInt) or extent > 1)
    ]
    ordered = iter(sorted(strided_axes, key=lambda axis: -(strides[axis] or 0)))
    return [next(ordered) if axis in strided_axes else axis for axis in range(tensor.ndim)]


@functools.cache
def decompositions() -> dict[torch_compat.OpOverload, Callable[..., Any]]:
    """Return torch's decompositions, which break an operator with no lowering into simpler ones."""
    also = [*(getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED), torch_compat.aten_fused_rms_norm]
    return {**torch_compat.core_aten_decompositions(), **torch_compat.get_decompositions(also)}


def _as_tensors(examples: Sequence[object]) -> list[torch.Tensor]:
    """Check the example inputs, and turn each Python number into a tensor with no axes."""
    kinds = {int: torch.int64, float: torch.float64}
    tensors = []
    for position, example in enumerate(examples):
        tensor = torch.tensor(example, dtype=kinds[type(example)]) if type(example) in kinds else example
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise InputError(
                f"example input {position} must be a dense torch tensor, an int or a float, "
                f"not a {type(example).__name__}"
            )
        if dtype_of(tensor.dtype) != STORAGE:  # only the traced graph shows whether that is codes
            one_of(f"the dtype of example input {position}", dtype_of(tensor.dtype), (*DTYPES, *COMPLEX))
        tensors.append(tensor)
    return tensors


def _checked_axes(axes: object, tensor: torch.Tensor, position: int) -> dict[int, Dynamic]:
    """Validate one input's entry of `dynamic`, and return it with no negative axes."""
    if not isinstance(axes, Mapping) or not all(
        isinstance(size, Dynamic) and isinstance(axis, int) and -tensor.ndim <= axis < tensor.ndim
        for axis, size in axes.items()
    ):
        raise InputError(
            f"dynamic[{position}] must map some of the input's {tensor.ndim} axes to a Dynamic, not {axes!r}"
        )
    return {axis % tensor.ndim: size for axis, size in axes.items()}


def _symbolic_extent(mode: FakeTensorMode, hint: int) -> torch.SymInt:
    """Return a new symbol of torch, whose example value is `hint`."""
    context = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
    extent: torch.SymInt = mode.from_tensor(torch.empty(hint), symbolic_context=context).shape[0]
    return extent


def _operand(name: str, shape: Sequence[Size], example: torch.Tensor, constant: bool) -> Operand:
    """Describe an input. If its example has gaps or repeats, every stride but a unit one is left to run time."""
    order = memory_order(example)
    operand = Operand.dense(name, shape, dtype_of(example.dtype), order, constant)
    if constant or example.permute(order).is_contiguous():
        return operand
    unit = max((axis for axis in order if example.stride(axis) == 1 and shape[axis] != 1), default=None)

    def stride(axis: int) -> Size:
        if shape[axis] == 1:
            return 0
        return 1 if axis == unit else operand.stride_symbol(axis)

    return dataclasses.replace(operand, strides=tuple(map(stride, range(len(shape)))))


def _graph(
    function: Callable[..., object], fakes: Sequence[torch.Tensor], mode: FakeTensorMode, guards: Guards, scales: Scales
) -> tuple[torch.fx.GraphModule, pytree.TreeSpec]:
    """Return a function's graph, with no mutation and no dead code, and the structure of its result."""
    structures = []

    def flat(*inputs: torch.Tensor) -> object:
        with guards, scales, Refusals():
            leaves, structure = pytree.tree_flatten(function(*inputs))
        structures.append(structure)
        return leaves

    table = {target: rule for target, rule in decompositions().items() if lowering_of(target) is None}
    try:
        with torch.no_grad(), mode:
            module = torch_compat.trace_symbolically(flat, table)(*fakes)
            if any(torch_compat.mutates(node.target) for node in module.graph.nodes):
                module = torch_compat.trace_symbolically(torch.func.functionalize(module), table)(*fakes)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if "DataDependent" in type(error).__name__:
            reason = (
                "a branch, a shape, a math function or an operator's setting depends on an input's value; "
                "close over a number that should be fixed"
            )
        raise InputError(f"the function cannot be traced: {reason}") from error
    if any(torch_compat.mutates(node.target) for node in module.graph.nodes):
        raise InputError("the function changes one of its inputs or a tensor outside it; return the new value instead")
    module.graph.eliminate_dead_code()
    return module, structures[0]
