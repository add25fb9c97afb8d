"""This module traces a torch function, lowers its graph node by node, and returns the result as an operator."""

from __future__ import annotations

import contextlib
import hashlib
import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten import graphs, layers, movement, pointwise, reductions, scans, scatters, sorting  # noqa: F401 (they register)
from tilewright.ops.aten.codes import ENCODE, holds_codes
from tilewright.ops.aten.interpolation import lower_blend
from tilewright.ops.aten.registry import (
    Argument,
    Complex,
    OutputSpec,
    Value,
    cast,
    compute,
    converted,
    is_tensor,
    lowering_of,
    select,
)
from tilewright.ops.aten.ties import stable_ties
from tilewright.ops.aten.tracing import DynamicAxes, Trace, memory_order, on_tensors, trace
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.ir.expressions import CODES, DTYPES, Expr, Index, Size, apply, below
from tilewright.search_space.ir.program import COMPLEX, Operand, Program
from tilewright.search_space.operators.programs import Origin, Traced
from tilewright.torch_compat import pytree

# The most elements of a literal, such as `torch.tensor([1, 2])`, whose values are compiled into the kernel.
_LARGEST_LITERAL = 16
# These are the Python operations on run-time numbers that can be lowered.
_NUMBER_OPERATIONS: dict[str, Callable[..., object]] = {
    **{f"operator.{name}": getattr(operator, name) for name in ("add", "sub", "mul", "neg", "truediv")},
    "operator.pow": lambda x, y: apply("pow", x, y),
    "torch.sym_float": lambda x: x,
    **dict.fromkeys(("math.sqrt", torch_compat.SYM_SQRT_NAME), lambda x: apply("sqrt", x)),
}
_SCALAR_DTYPES = {
    torch.SymFloat: "float64",
    float: "float64",
    torch.SymInt: "int64",
    int: "int64",
    torch.SymBool: "bool",
    bool: "bool",
}


def from_function(
    function: Callable[..., object], examples: object, dynamic: DynamicAxes | None, constants: Sequence[int]
) -> Traced:
    """Trace a torch function on example inputs, and lower its ATen graph to an operator that holds an IR program.

    The arguments are described at `tilewright.ops.from_function`.
    """
    if not callable(function):
        raise InputError(f"expected a function, not a {type(function).__name__}")
    examples = list(examples) if isinstance(examples, list | tuple) else [examples]
    function = on_tensors(function, examples)
    traced = trace(function, examples, {} if dynamic is None else dynamic, constants)
    graph = traced.module.graph
    literals = _literals(traced.module)
    values: dict[torch.fx.Node, Any] = {}
    for position, (node, operand) in enumerate(zip(graph.find_nodes(op="placeholder"), traced.inputs, strict=True)):
        if not holds_codes(node):  # an int8 model's rounded activations have a dtype of their own
            one_of(f"the dtype of example input {position}", operand.dtype, (*DTYPES, *COMPLEX))
        real_tensor = operand.tensor
        if operand.dtype in COMPLEX:  # the real and imaginary parts lie along one more axis
            values[node] = compute(operand.shape, lambda *i, x=real_tensor: Complex(x[(*i, 0)], x[(*i, 1)]))
        else:
            values[node] = real_tensor
    for node in graph.nodes:
        if node.op in ("get_attr", "call_function"):
            values[node] = (
                _literal_as_selects(literals[node]) if node in literals else _lower_node(node, values, traced)
            )

    leaves = list(graph.output_node().args[0])  # type: ignore[arg-type]
    result_nodes = [leaf for leaf in leaves if isinstance(leaf, torch.fx.Node)]
    if not result_nodes:
        raise InputError("the function returns no tensor")
    outputs, results = zip(
        *(_output(f"out{i}", values[leaf], leaf.meta["val"]) for i, leaf in enumerate(result_nodes)), strict=True
    )
    program = Program(traced.inputs, outputs, results, tuple(traced.symbols.values), traced.conditions)

    # The operator's key comes from the ATen graph and not from the program, so a better lowering keeps its records.
    graph_data = graphs.to_data(traced.uncorrected.graph, _literals(traced.uncorrected))
    layouts = [repr(operand.fields) for operand in (*program.inputs, *program.outputs)]
    digest = hashlib.sha256(json.dumps([graph_data, layouts]).encode()).hexdigest()[:16]
    targets = (
        node.target for node in traced.uncorrected.graph.nodes if isinstance(node.target, torch_compat.OpOverload)
    )
    names = [str(target).split(".")[1].strip("_") for target in targets]
    summary = ",".join(dict.fromkeys(names))[:200] or "copy"
    origin = _origin(function, leaves, traced.structure, [target for target, *_ in graph_data])
    return Traced(digest, summary, program, graph_data, origin)


def _lower_node(node: torch.fx.Node, values: dict[torch.fx.Node, Any], traced: Trace) -> object:
    """Lower one call of the graph. `values` has the results of the earlier nodes: tensors, numbers or tuples."""
    example, name = node.meta.get("val"), graphs.name_of(node.target)
    if isinstance(example, torch.SymInt):
        with contextlib.suppress(InputError):  # a size that comes from `item()` is lowered below, like any number
            return traced.size(example)
    if (blend := lower_blend(node, values)) is not None:  # a step of a linear interpolation
        return blend
    arguments: Any = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    args, kwargs = arguments
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise InputError(f"result {args[1]} of {node.args[0].target} cannot be computed")  # type: ignore[union-attr]
        return converted(args[0][args[1]], dtype_of(example.dtype))  # type: ignore[union-attr]
    if name in _NUMBER_OPERATIONS and type(example) in _SCALAR_DTYPES:
        return _NUMBER_OPERATIONS[name](*(cast(arg, _SCALAR_DTYPES[type(example)]) for arg in args))
    if (lower := lowering_of(node.target)) is None:
        if not isinstance(node.target, torch_compat.OpOverload):
            raise InputError(f"{name} on a run-time number cannot be traced; compute it on a tensor")
        raise InputError(f"{name} has no lowering; register one with tilewright.lowering")

    first_result = example[0] if isinstance(example, list | tuple) and example else example
    out = OutputSpec((), "float64")
    if isinstance(first_result, torch.Tensor):
        examples = torch.fx.node.map_arg(node.args, lambda arg: arg.meta["val"])
        dtype = dtype_of(first_result.dtype)
        dtype = CODES if node.target is ENCODE else one_of(f"the dtype of {name}", dtype, (*DTYPES, *COMPLEX))
        largest_sizes = {symbol: sizes[-1] for symbol, sizes in traced.symbols.values}
        out = OutputSpec(tuple(map(traced.size, first_result.shape)), dtype, examples, largest_sizes)
    try:
        result = lower(out, *args, **kwargs)
    except (ArithmeticError, AttributeError, InputError, LookupError, TypeError, ValueError) as error:
        dtypes = sorted({leaf.dtype for leaf in pytree.tree_leaves(args) if is_tensor(leaf)})
        raise InputError(f"cannot lower {name} on {' and '.join(dtypes) or 'numbers'}: {error}") from error
    if isinstance(example, torch.Tensor) and not (
        is_tensor(result) and (result.shape, result.dtype) == (out.shape, out.dtype)
    ):
        raise InputError(f"the lowering of {name} must give a {out.dtype} tensor of shape {out.shape}, not {result!r}")
    return result


def _literals(module: torch.fx.GraphModule) -> dict[torch.fx.Node, torch.Tensor]:
    return {node: _literal(module, node) for node in module.graph.nodes if node.op == "get_attr"}


def _literal(module: torch.fx.GraphModule, node: torch.fx.Node) -> torch.Tensor:
    """Return the tensor of a `get_attr` node. Only a small literal is accepted, not a tensor that is closed over."""
    tensor: torch.Tensor = operator.attrgetter(str(node.target))(module)
    is_literal = all("lift_fresh" in str(user.target) for user in node.users)
    if is_literal and tensor.numel() > _LARGEST_LITERAL:
        raise InputError(
            f"a literal tensor may have {_LARGEST_LITERAL} elements, not {tensor.numel()}; pass it as an input"
        )
    if not is_literal:
        raise InputError(
            f"the function uses a tensor of shape {tuple(tensor.shape)} that is not among its inputs, and later "
            "changes to it would be missed; pass it as an input"
        )
    return tensor


def _literal_as_selects(tensor: torch.Tensor) -> Value:
    """Describe a small constant tensor by a chain of selects on its indices."""
    dtype = dtype_of(tensor.dtype)

    def element(items: Any, *indices: Size) -> Value:
        if not indices:
            return cast(items, dtype)
        value = cast(0, dtype)
        for position in reversed(range(len(items))):
            value = select(below(indices[0], position + 1), element(items[position], *indices[1:]), value)
        return value

    return compute(tensor.shape, lambda *i: element(tensor.tolist(), *i))


def _output(name: str, value: Argument, example: object) -> tuple[Operand, Expr]:
    """Return an output's operand, and the real-valued tensor that fills it.

    The output's axes lie in memory in the same order as in eager torch, but with no gaps.
    """
    if not isinstance(example, torch.Tensor):
        number = cast(value, _SCALAR_DTYPES[type(example)]) if isinstance(value, int | Index) else value
        assert isinstance(number, Expr)
        return Operand.dense(name, (), number.dtype), compute((), lambda: number)
    assert isinstance(value, Expr | Complex)
    operand = Operand.dense(name, value.shape, value.dtype, memory_order(example))
    if isinstance(value, Complex):
        return operand, compute(
            (*value.shape, 2), lambda *i: select(below(i[-1], 1), value.real[i[:-1]], value.imag[i[:-1]])
        )
    return operand, value


@dataclass(frozen=True)
class Returned:
    """A function that turns a kernel's outputs into what the traced function returns. A pickled kernel carries it.

    Attributes:
        fixed: The leaves of the result, with None in place of each output.
        places: The position of each output among the leaves.
        numbers: The positions of the outputs that are returned as Python numbers.
        structure: The pytree structure of the result.
    """

    fixed: list[object]
    places: list[int]
    numbers: list[int]
    structure: pytree.TreeSpec

    def __call__(self, outputs: Sequence[torch.Tensor]) -> object:
        filled = list(self.fixed)
        for position, output in zip(self.places, outputs, strict=True):
            filled[position] = output.item() if position in self.numbers else output
        return pytree.tree_unflatten(filled, self.structure)


def _origin(
    function: Callable[..., object], leaves: Sequence[object], structure: pytree.TreeSpec, operators: Sequence[str]
) -> Origin:
    """Return the means to run the original function, and to give a kernel's outputs the structure of its result."""
    nodes = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, torch.fx.Node)}
    positions = list(nodes)
    numbers = [position for position, node in nodes.items() if not isinstance(node.meta["val"], torch.Tensor)]

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with stable_ties(operators):
            results = pytree.tree_leaves(function(*inputs))
        for position in numbers:
            number = results[position]
            results[position] = torch.tensor(number, dtype=getattr(torch, _SCALAR_DTYPES[type(number)]))
        return [results[position] for position in positions]

    # A kernel already returns one tensor or a tuple of tensors. Only another structure needs a `Returned`.
    kernel_structure = pytree.tree_structure(tuple(positions) if len(positions) > 1 else 0)
    if structure == kernel_structure and not numbers:
        return Origin(run, function)
    fixed = [None if position in nodes else leaf for position, leaf in enumerate(leaves)]
    return Origin(run, function, Returned(fixed, positions, numbers, structure))
