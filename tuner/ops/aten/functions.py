"""From a traced graph to an operator."""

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
from tilewright.ops.aten.registry import Complex, OutputSpec, cast, compute, converted, is_tensor, lowering_of, select
from tilewright.ops.aten.resizing import blended
from tilewright.ops.aten.ties import stable_ties
from tilewright.ops.aten.tracing import DynamicAxes, Trace, memory_order, on_tensors, trace
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.ir.expressions import CODES, DTYPES, Expr, Index, apply, below
from tilewright.search_space.ir.program import COMPLEX, Operand, Program
from tilewright.search_space.operators.programs import Origin, Traced
from tilewright.torch_compat import pytree

# A tensor that the function closes over is frozen into it. Only a literal should be.
_LARGEST_LITERAL = 16
_NUMBERS: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in ("add", "sub", "mul", "neg", "truediv")},
    "operator.pow": lambda x, y: apply("pow", x, y),
    "torch.sym_float": lambda x: x,
    **dict.fromkeys(("math.sqrt", torch_compat.SYM_SQRT_NAME), lambda x: apply("sqrt", x)),
}
_SCALARS = {
    torch.SymFloat: "float64",
    float: "float64",
    torch.SymInt: "int64",
    int: "int64",
    torch.SymBool: "bool",
    bool: "bool",
}


def from_function(
    function: Callable[..., Any], examples: Any, dynamic: DynamicAxes | None, constants: Sequence[int]
) -> Traced:
    if not callable(function):
        raise InputError(f"expected a function, not a {type(function).__name__}")
    examples = list(examples) if isinstance(examples, list | tuple) else [examples]
    function = on_tensors(function, examples)
    traced = trace(function, examples, {} if dynamic is None else dynamic, constants)
    graph = traced.module.graph
    literals = _literals(traced.module)
    values: dict[torch.fx.Node, Any] = {}
    for place, (node, operand) in enumerate(zip(graph.find_nodes(op="placeholder"), traced.inputs, strict=True)):
        if not holds_codes(node):
            one_of(f"the dtype of example input {place}", operand.dtype, (*DTYPES, *COMPLEX))
        real = operand.tensor
        values[node] = (
            compute(operand.shape, lambda *i, x=real: Complex(x[(*i, 0)], x[(*i, 1)]))
            if operand.dtype in COMPLEX
            else real
        )
    for node in graph.nodes:
        if node.op in ("get_attr", "call_function"):
            values[node] = _spelled_out(literals[node]) if node in literals else _lowered(node, values, traced)

    leaves = list(graph.output_node().args[0])  # type: ignore[arg-type]
    computed = [leaf for leaf in leaves if isinstance(leaf, torch.fx.Node)]
    if not computed:
        raise InputError("the function returns no tensor")
    outputs, results = zip(
        *(_output(f"out{i}", values[leaf], leaf.meta["val"]) for i, leaf in enumerate(computed)), strict=True
    )
    program = Program(traced.inputs, outputs, results, tuple(traced.symbols.values), traced.conditions)

    data = graphs.to_data(traced.named.graph, _literals(traced.named))
    layouts = [repr(operand.fields) for operand in (*program.inputs, *program.outputs)]
    digest = hashlib.sha256(json.dumps([data, layouts]).encode()).hexdigest()[:16]
    targets = (node.target for node in traced.named.graph.nodes if isinstance(node.target, torch_compat.OpOverload))
    names = [str(target).split(".")[1].strip("_") for target in targets]
    text = ",".join(dict.fromkeys(names))[:200] or "copy"
    origin = _origin(function, leaves, traced.structure, [target for target, *_ in data])
    return Traced(digest, text, program, data, origin)


def _lowered(node: torch.fx.Node, values: dict[torch.fx.Node, Any], traced: Trace) -> Any:
    example, name = node.meta.get("val"), graphs.name_of(node.target)
    if isinstance(example, torch.SymInt):
        with contextlib.suppress(InputError):  # then it comes from a tensor's item
            return traced.size(example)
    if (blend := blended(node, values)) is not None:
        return blend
    arguments: Any = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    args, kwargs = arguments
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise InputError(f"result {args[1]} of {node.args[0].target} cannot be computed")  # type: ignore[union-attr]
        return converted(args[0][args[1]], dtype_of(example.dtype))  # type: ignore[union-attr]
    if name in _NUMBERS and type(example) in _SCALARS:
        return _NUMBERS[name](*(cast(arg, _SCALARS[type(example)]) for arg in args))
    if (lower := lowering_of(node.target)) is None:
        if not isinstance(node.target, torch_compat.OpOverload):
            raise InputError(f"{name} on a run-time number cannot be traced; compute it on a tensor")
        raise InputError(f"{name} has no lowering; register one with tilewright.lowering")

    first = example[0] if isinstance(example, list | tuple) and example else example
    out = OutputSpec((), "float64")
    if isinstance(first, torch.Tensor):
        examples = torch.fx.node.map_arg(node.args, lambda arg: arg.meta["val"])
        dtype = dtype_of(first.dtype)
        dtype = CODES if node.target is ENCODE else one_of(f"the dtype of {name}", dtype, (*DTYPES, *COMPLEX))
        tuned = {symbol: sizes[-1] for symbol, sizes in traced.symbols.values}
        out = OutputSpec(tuple(map(traced.size, first.shape)), dtype, examples, tuned)
    try:
        result = lower(out, *args, **kwargs)
    except (ArithmeticError, AttributeError, InputError, LookupError, TypeError, ValueError) as error:
        dtypes = sorted({each.dtype for each in pytree.tree_leaves(args) if is_tensor(each)})
        raise InputError(f"cannot lower {name} on {' and '.join(dtypes) or 'numbers'}: {error}") from error
    if isinstance(example, torch.Tensor) and not (
        is_tensor(result) and (result.shape, result.dtype) == (out.shape, out.dtype)
    ):
        raise InputError(f"the lowering of {name} must give a {out.dtype} tensor of shape {out.shape}, not {result!r}")
    return result


def _literals(module: torch.fx.GraphModule) -> dict[torch.fx.Node, torch.Tensor]:
    return {node: _literal(module, node) for node in module.graph.nodes if node.op == "get_attr"}


def _literal(module: torch.fx.GraphModule, node: torch.fx.Node) -> torch.Tensor:
    tensor: torch.Tensor = operator.attrgetter(str(node.target))(module)
    fresh = all("lift_fresh" in str(user.target) for user in node.users)
    if fresh and tensor.numel() > _LARGEST_LITERAL:
        raise InputError(
            f"a literal tensor may have {_LARGEST_LITERAL} elements, not {tensor.numel()}; pass it as an input"
        )
    if not fresh:
        raise InputError(
            f"the function uses a tensor of shape {tuple(tensor.shape)} that is not among its inputs, and later "
            "changes to it would be missed; pass it as an input"
        )
    return tensor


def _spelled_out(tensor: torch.Tensor) -> Any:
    dtype = dtype_of(tensor.dtype)

    def element(items: Any, *indices: Any) -> Any:
        if not indices:
            return cast(items, dtype)
        value = cast(0, dtype)
        for place in reversed(range(len(items))):
            value = select(below(indices[0], place + 1), element(items[place], *indices[1:]), value)
        return value

    return compute(tensor.shape, lambda *i: element(tensor.tolist(), *i))


def _output(name: str, value: Any, example: Any) -> tuple[Operand, Expr]:
    """It is laid out as eager's would be, but with no gaps."""
    if not isinstance(example, torch.Tensor):
        number = cast(value, _SCALARS[type(example)]) if isinstance(value, int | Index) else value
        return Operand.dense(name, (), number.dtype), compute((), lambda: number)
    operand = Operand.dense(name, value.shape, value.dtype, memory_order(example))
    if isinstance(value, Complex):
        return operand, compute(
            (*value.shape, 2), lambda *i: select(below(i[-1], 1), value.real[i[:-1]], value.imag[i[:-1]])
        )
    return operand, value


@dataclass(frozen=True)
class Returned:
    """Turns a kernel's outputs into what the function returns. A pickled kernel carries it."""

    fixed: list[Any]  # the result's leaves, with None for each output
    places: list[int]  # each output's among them
    numbers: list[int]  # those places that hold numbers
    structure: Any

    def __call__(self, outputs: Sequence[Any]) -> Any:
        filled = list(self.fixed)
        for place, output in zip(self.places, outputs, strict=True):
            filled[place] = output.item() if place in self.numbers else output
        return pytree.tree_unflatten(filled, self.structure)


def _origin(function: Callable[..., Any], leaves: Sequence[Any], structure: Any, operators: Sequence[str]) -> Origin:
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.fx.Node)]
    numbers = {place for place in places if not isinstance(leaves[place].meta["val"], torch.Tensor)}
    fixed = [None if place in places else leaf for place, leaf in enumerate(leaves)]

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with stable_ties(operators):
            results = pytree.tree_leaves(function(*inputs))
        return [
            torch.tensor(results[p], dtype=getattr(torch, _SCALARS[type(results[p])])) if p in numbers else results[p]
            for p in places
        ]

    native = pytree.tree_structure(tuple(places) if len(places) > 1 else 0)
    return Origin(
        run,
        function,
        None if structure == native and not numbers else Returned(fixed, places, sorted(numbers), structure),
    )
