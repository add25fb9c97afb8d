"""A torch function as an ATen graph over fake tensors, with its run-time sizes as symbols."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.refusals import Refusals
from tilewright.ops.aten.registry import lowering_of
from tilewright.ops.aten.resizing import Scales
from tilewright.ops.aten.sizes import Guards, size_of
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.ir.codes import STORAGE
from tilewright.search_space.ir.expressions import DTYPES, Expr, Size
from tilewright.search_space.ir.program import COMPLEX, Operand, Symbols
from tilewright.search_space.specs import Dynamic
from tilewright.torch_compat import DimDynamic, FakeTensorMode, ShapeEnv, StatelessSymbolicContext, pytree

DynamicAxes = Mapping[int, Mapping[int, Dynamic]]

_ALSO_DECOMPOSED = ("linalg_vector_norm", "hardtanh", "elu", "split", "unbind")


@dataclass(frozen=True)
class Trace:
    module: torch.fx.GraphModule
    named: torch.fx.GraphModule  # the same, before any correction; keys rest on it
    inputs: tuple[Operand, ...]
    symbols: Symbols
    names: Mapping[Any, Size]  # ours for torch's symbols
    conditions: tuple[Expr, ...]
    structure: Any  # of what the function returns

    def size(self, value: Any) -> Size:
        return size_of(value.node.expr, self.names) if isinstance(value, torch.SymInt) else int(value)


def trace(
    function: Callable[..., Any], examples: Sequence[Any], dynamic: DynamicAxes, constants: Sequence[int]
) -> Trace:
    tensors = _as_tensors(examples)
    if not isinstance(dynamic, Mapping) or not isinstance(constants, list | tuple):
        raise InputError("dynamic must map places of inputs to their axes, and constants must list places")
    for place in (*dynamic, *constants):
        known = isinstance(place, int) and 0 <= place < len(tensors) and isinstance(examples[place], torch.Tensor)
        if not known or (place in dynamic and place in constants):
            raise InputError(
                f"dynamic and constants name distinct tensors among the {len(tensors)} inputs, from 0; not {place!r}"
            )
    environment, symbols, extents, names = ShapeEnv(duck_shape=False), Symbols(), {}, {}
    mode, fakes, inputs = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True), [], []
    mode.cache_enabled = False  # few calls repeat, so the cache would cost more than it saves
    for place, tensor in enumerate(tensors):
        shape: list[Any] = [(extent, extent) for extent in tensor.shape]
        for axis, size in sorted(_checked(dynamic.get(place, {}), tensor, place).items()):
            if id(size) not in extents:  # one Dynamic object is one size
                traced = _symbolic_extent(mode, max(size.sizes[-1], 2))
                extents[id(size)] = symbols.extent(size), traced
                names[traced.node.expr] = extents[id(size)][0]
            shape[axis] = extents[id(size)]
        inputs.append(_operand(f"x{place}", [ours for ours, _ in shape], tensor, place in constants))
        with mode:
            fakes.append(
                torch.empty_permuted([theirs for _, theirs in shape], memory_order(tensor), dtype=tensor.dtype)
            )

    guards, scales = Guards(environment), Scales()
    named, structure = _graph(function, fakes, mode, guards, scales)
    module = _graph(function, fakes, mode, guards, scales)[0] if scales.settle() else named
    return Trace(module, named, tuple(inputs), symbols, names, guards.conditions(names), structure)


def on_tensors(function: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    """A number travels as a tensor with no axes. The function still gets a number, which promotes as one."""
    numbers = [not isinstance(example, torch.Tensor) for example in examples]
    if not any(numbers):
        return function
    return lambda *inputs: function(*(x.item() if number else x for x, number in zip(inputs, numbers, strict=True)))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes from the outermost. An axis with no stride of its own stays where a contiguous tensor has it."""
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in tensor.stride()]
    own = [
        axis
        for axis, stride in enumerate(strides)
        if stride and (isinstance(n := tensor.shape[axis], torch.SymInt) or n > 1)
    ]
    ordered = iter(sorted(own, key=lambda axis: -(strides[axis] or 0)))
    return [next(ordered) if axis in own else axis for axis in range(tensor.ndim)]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    also = [*(getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED), torch_compat.aten_fused_rms_norm]
    return {**torch_compat.core_aten_decompositions(), **torch_compat.get_decompositions(also)}


def _as_tensors(examples: Sequence[Any]) -> list[torch.Tensor]:
    kinds = {int: torch.int64, float: torch.float64}
    tensors = []
    for place, example in enumerate(examples):
        tensor = torch.tensor(example, dtype=kinds[type(example)]) if type(example) in kinds else example
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise InputError(
                f"example input {place} must be a dense torch tensor, an int or a float, not a {type(example).__name__}"
            )
        if dtype_of(tensor.dtype) != STORAGE:  # only the traced graph shows whether that is codes
            one_of(f"the dtype of example input {place}", dtype_of(tensor.dtype), (*DTYPES, *COMPLEX))
        tensors.append(tensor)
    return tensors


def _checked(axes: Any, tensor: torch.Tensor, place: int) -> dict[int, Dynamic]:
    sound = isinstance(axes, Mapping) and all(
        isinstance(size, Dynamic) and isinstance(axis, int) and -tensor.ndim <= axis < tensor.ndim
        for axis, size in axes.items()
    )
    if not sound:
        raise InputError(f"dynamic[{place}] must map some of the input's {tensor.ndim} axes to a Dynamic, not {axes!r}")
    return {axis % tensor.ndim: size for axis, size in axes.items()}


def _symbolic_extent(mode: FakeTensorMode, hint: int) -> Any:
    context = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
    return mode.from_tensor(torch.empty(hint), symbolic_context=context).shape[0]


def _operand(name: str, shape: Sequence[Size], example: torch.Tensor, constant: bool) -> Operand:
    """An example with gaps or repeats says that all strides but a unit one may be anything."""
    order = memory_order(example)
    operand = Operand.dense(name, shape, dtype_of(example.dtype), order, constant)
    if constant or example.permute(order).is_contiguous():
        return operand
    unit = max((axis for axis in order if example.stride(axis) == 1 and shape[axis] != 1), default=None)
    strides = (
        0 if extent == 1 else 1 if axis == unit else operand.stride_symbol(axis) for axis, extent in enumerate(shape)
    )
    return dataclasses.replace(operand, strides=tuple(strides))


def _graph(
    function: Callable[..., Any], fakes: Sequence[torch.Tensor], mode: FakeTensorMode, guards: Guards, scales: Scales
) -> tuple[torch.fx.GraphModule, Any]:
    structures = []

    def flat(*inputs: torch.Tensor) -> Any:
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
