"""Checks against eager the calls that torch takes apart while it traces a model.

Eager runs torch's C++ operators. Tracing replaces some with decompositions in Python, and not all of those give the
same result: `interpolate` may pick other pixels. So each distinct call of Dynamo's graph is run on fake tensors both
ways, and if it comes to other operators, on random tensors too. A call that then differs is kept whole.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node

from tilewright import torch_compat
from tilewright.capture import tracing_lock
from tilewright.graph.fake_tensors import Unsupported
from tilewright.runtime import dlpack
from tilewright.torch_compat import pytree

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_RANDOM_VALUES = 65521  # a prime, so that rows do not repeat
_UNKNOWN_SIZE = 3  # stands for one that depends on the data
_REMEMBERED_SIZES = 4096

SymbolValues = Mapping[sympy.Expr, int]


@dataclass(frozen=True)
class _Operand:
    """The layout of a tensor that a call takes, in plain numbers."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def fake(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def random(self, generator: torch.Generator) -> torch.Tensor:
        """Return random values. Bytes are pixels. Other integers are 0 or 1, which most operators take as indices."""
        count = dlpack.reach(torch.empty_strided(self.shape, self.strides, device="meta")) if all(self.shape) else 0
        values = torch.randn(min(count, _RANDOM_VALUES), generator=generator, dtype=torch.float64, device="cpu")
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            values = values.erf() * 127 + 128 if self.dtype == torch.uint8 else values > 0
        flat = values.to(self.device, self.dtype).repeat(count // _RANDOM_VALUES + 1)
        return flat.as_strided(self.shape, self.strides)


class _Call:
    """A node of Dynamo's graph, as a function of its tensors and symbolic numbers.

    Attributes:
        examples: The fake value of each of those inputs.
        form: The function and its other arguments, which calls that differ only in those inputs share.
    """

    def __init__(self, node: Node) -> None:
        self._op, self._target = node.op, node.target
        self.name = getattr(node.target, "__name__", str(node.target))
        self.examples = [source.meta.get("example_value") for source in node.all_input_nodes]
        indices: dict[Node, Any] = {source: _InputIndex(index) for index, source in enumerate(node.all_input_nodes)}
        self._arguments = torch.fx.node.map_arg((node.args, node.kwargs), indices.__getitem__)
        self.form = self._target, repr(self._arguments)

    def __call__(self, inputs: Sequence[Any]) -> object:
        filled: Any = torch.fx.node.map_aggregate(
            self._arguments, lambda item: inputs[item.index] if isinstance(item, _InputIndex) else item
        )
        args, kwargs = filled
        if self._op == "call_method":
            return getattr(args[0], self.name)(*args[1:], **kwargs)
        return self._target(*args, **kwargs)  # type: ignore[operator]

    def operands(self, sizes: SymbolValues | None = None) -> tuple[Hashable, ...]:
        """Describe the inputs with plain numbers for the symbolic ones. The default sizes are the traced ones."""

        def number(item: Any) -> Any:
            if not isinstance(item, _SYMBOLIC):
                return item
            if sizes is None:
                return item.node.pytype(_UNKNOWN_SIZE if item.node.hint is None else item.node.hint)
            return item.node.pytype(item.node.expr.subs(sizes))

        def operand(x: torch.Tensor) -> _Operand:
            return _Operand(tuple(map(number, x.shape)), tuple(map(number, x.stride())), x.dtype, x.device)

        return tuple(operand(x) if isinstance(x, torch.Tensor) else number(x) for x in self.examples)

    @property
    def symbols(self) -> set[sympy.Symbol]:
        """Return the symbols that the shapes and the numbers among its inputs depend on."""
        numbers = (n for x in self.examples for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
        return {symbol for n in numbers if isinstance(n, _SYMBOLIC) for symbol in n.node.expr.free_symbols}


@dataclass(frozen=True)
class _InputIndex:
    """Stands for one of a call's inputs among its arguments."""

    index: int


class _Verdict(NamedTuple):
    """The outcome of comparing a call with its decomposition at one set of sizes.

    Attributes:
        is_sound: Tracing keeps the call's meaning.
        depends_on_sizes: The decomposition makes tensors out of sizes alone, so it may be wrong at other sizes.
    """

    is_sound: bool
    depends_on_sizes: bool


class _OperatorCall(NamedTuple):
    """An operator that ran, with the layouts of its tensors and its other arguments."""

    target: object
    layouts: list[tuple[object, ...]]
    others: list[object]


class _KeptCall(NamedTuple):
    """A call that a graph keeps whole, with which of its inputs are tensors, and the dtypes of its results."""

    call: _Call
    are_tensors: list[bool]
    dtypes: list[torch.dtype]


def keep_eager_meaning(module: GraphModule) -> Callable[[Sequence[object]], str | None] | None:
    """Keep whole the calls of Dynamo's graph whose decompositions differ from eager at the traced sizes.

    A decomposition that computes with a run-time size may be wrong at another. If there is one, this returns a check
    that takes the graph's inputs, and says why it must run in eager at their sizes, or None.
    """
    inputs = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    symbols = {index: x.node.expr for index, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
    verdicts: dict[Hashable, _Verdict] = {}
    watched: list[_Call] = []
    for part in (child for child in module.modules() if isinstance(child, GraphModule)):
        for node in [node for node in part.graph.nodes if _is_checkable(node)]:
            call = _Call(node)
            operands = call.operands()
            if (call.form, operands) not in verdicts:
                verdicts[call.form, operands] = _verdict(call, operands)
            is_sound, depends_on_sizes = verdicts[call.form, operands]
            # A call can be checked again at run time only if the graph's inputs give all of its sizes.
            if not is_sound or (depends_on_sizes and not call.symbols <= set(symbols.values())):
                _keep_whole(node, call)
                part.recompile()
            elif depends_on_sizes and call.symbols:
                watched.append(call)
    if not watched:
        return None

    @functools.lru_cache(_REMEMBERED_SIZES)
    def refusal_at(*numbers: int) -> str | None:
        sizes = dict(zip(symbols.values(), numbers, strict=True))
        with tracing_lock.lock:
            for call in watched:
                operands = call.operands(sizes)
                if not _agrees(call, operands):
                    shape = next(operand.shape for operand in operands if isinstance(operand, _Operand))
                    return f"torch's decomposition of {call.name} differs from eager on the shape {shape}"
        return None

    return lambda arguments: refusal_at(*(arguments[index] for index in symbols))


def require_eager_meaning(calls: Iterable[tuple[Callable[..., Any], Sequence[object], Mapping[str, object]]]) -> None:
    """Raise Unsupported if tracing changes what one of these calls computes. Each is a function, args and kwargs."""
    graph, checked = torch.fx.Graph(), set()

    def placeholder(example: object) -> Node:
        node = graph.placeholder("operand")
        node.meta["example_value"] = example
        return node

    for function, args, kwargs in calls:
        arguments = pytree.tree_map_only((torch.Tensor, *_SYMBOLIC), placeholder, (tuple(args), dict(kwargs)))
        call = _Call(graph.call_function(function, *arguments))
        operands = call.operands()
        if (call.form, operands) not in checked:
            checked.add((call.form, operands))
            if not _verdict(call, operands).is_sound:
                raise Unsupported(f"torch's decomposition of {call.name} differs from eager")


def _is_checkable(node: Node) -> bool:
    """Tell whether the node computes tensors from dense tensors and numbers alone."""
    if node.op not in ("call_function", "call_method"):
        return False
    inputs = [source.meta.get("example_value") for source in node.all_input_nodes]
    tensors = [x for x in inputs if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested]
    numbers = [x for x in inputs if isinstance(x, (int, float, *_SYMBOLIC))]
    return bool(tensors and len(tensors) + len(numbers) == len(inputs) and _tensors(node.meta.get("example_value")))


def _tensors(item: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(item) if isinstance(leaf, torch.Tensor)]


def _verdict(call: _Call, operands: Sequence[object]) -> _Verdict:
    """Compare the call with its decomposition: by their operators, and if those differ, by their results."""
    with _plainly(), torch_compat.quiet_tracing(), torch_compat.FakeTensorMode():
        eager, traced = (_operators(call, operands, decomposed) for decomposed in (False, True))
    is_random = any(torch.Tag.nondeterministic_seeded in getattr(ran.target, "tags", ()) for ran in traced)
    if eager == traced or is_random:
        return _Verdict(is_sound=True, depends_on_sizes=False)
    return _Verdict(_agrees(call, operands), depends_on_sizes=any(not ran.layouts for ran in traced))


def _operators(call: _Call, operands: Sequence[object], decomposed: bool) -> list[_OperatorCall]:
    """List the operators that compute in the call, and then its results. Views show in the layouts."""
    calls: list[_OperatorCall] = []

    def note(target: object, arguments: object) -> None:
        leaves = pytree.tree_leaves(arguments)
        layouts: list[tuple[object, ...]] = [
            (x.dtype, x.shape, x.stride(), x.storage_offset()) for x in _tensors(leaves)
        ]
        calls.append(_OperatorCall(target, layouts, [x for x in leaves if not isinstance(x, torch.Tensor)]))

    def observe(target: Any, args: object, kwargs: object) -> None:
        is_idle = target.is_view or target.overloadpacket in (torch_compat.aten_unsafe_view, torch.ops.aten.empty)
        if not (is_idle or target.namespace == "prim"):
            note(target, (args, kwargs))

    inputs = [operand.fake() if isinstance(operand, _Operand) else operand for operand in operands]
    # Fake tensors have no data, so a call that reads some stops there both ways.
    with contextlib.suppress(Exception):
        with torch_compat.observing(observe, decomposed):
            results = call(inputs)
        note("results", results)
    return calls


def _agrees(call: _Call, operands: Sequence[object]) -> bool:
    """Tell whether the call and its decomposition give the same results on random tensors."""

    def run(context: contextlib.AbstractContextManager[object]) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        inputs = [operand.random(generator) if isinstance(operand, _Operand) else operand for operand in operands]
        with context:
            return _tensors((call(inputs), inputs))  # it may change its inputs

    try:
        with _plainly():
            eager, traced = run(contextlib.nullcontext()), run(torch_compat.observing(lambda *_: None, True))
            return len(eager) == len(traced) and all(map(_close, eager, traced))
    except Exception:  # it refuses these values, so nothing vouches for its decomposition
        return False


def _close(eager: torch.Tensor, traced: torch.Tensor) -> bool:
    """Compare two results loosely. Each rounds in its own way, so this only catches a wrong meaning."""
    if (eager.shape, eager.dtype) != (traced.shape, traced.dtype):
        return False
    is_equal = torch.equal(eager, traced)
    if is_equal or not (eager.is_floating_point() or eager.is_complex()):
        return is_equal
    share = max(8 * torch.finfo(eager.dtype).eps, 1e-3)
    typical = eager.abs().nan_to_num(0, 0).mean().item()
    return torch.allclose(traced, eager, share, share * typical, equal_nan=True)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Run with no gradients, no inference mode and no warnings."""
    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield


_kept: list[_KeptCall] = []  # graphs name these by their indices


def _keep_whole(node: Node, call: _Call) -> None:
    """Replace the node with an operator that makes its call, and that tracing cannot look into."""
    example = node.meta["example_value"]
    results = list(example) if isinstance(example, list | tuple) else [example]
    if not _are_new(results, call.examples):
        raise Unsupported(f"torch's decomposition of {call.name} differs from eager")
    are_tensors = [isinstance(x, torch.Tensor) for x in call.examples]
    call.examples = []  # they hold the whole trace
    _kept.append(_KeptCall(call, are_tensors, [x.dtype for x in results]))
    tensors = [source for source, is_tensor in zip(node.all_input_nodes, are_tensors, strict=True) if is_tensor]
    numbers = [source for source in node.all_input_nodes if source not in tensors]
    with node.graph.inserting_before(node):
        arguments = call.name, len(_kept) - 1, tensors, numbers
        whole = node.graph.call_function(torch.ops.tilewright.as_in_eager.default, arguments)
        whole.meta = {**node.meta, "example_value": results}
        if example is results[0]:
            whole = node.graph.call_method("__getitem__", (whole, 0))
            whole.meta = dict(node.meta)
    node.replace_all_uses_with(whole)
    node.graph.erase_node(node)


def _are_new(results: Sequence[object], inputs: Sequence[object]) -> bool:
    """Tell whether all results are tensors that share no memory with an input."""
    try:
        storages = {x.untyped_storage() for x in _tensors(inputs)}
        return all(isinstance(x, torch.Tensor) and x.untyped_storage() not in storages for x in results)
    except RuntimeError:  # under vmap or grad, a tensor has no storage
        return False


def _run_kept(
    name: str, number: int, tensors: Sequence[torch.Tensor], numbers: Sequence[torch.types.Number]
) -> list[torch.Tensor]:
    """Make the kept call with this `number`. Its `name` only serves readers of the graph."""
    call, are_tensors, dtypes = _kept[number]
    next_tensor, next_number = iter(tensors), iter(numbers)
    results = _tensors(call([next(next_tensor) if is_tensor else next(next_number) for is_tensor in are_tensors]))
    # A graph runs without the autocast that it was traced under.
    return [x.to(dtype) for x, dtype in zip(results, dtypes, strict=True)]


torch.library.custom_op("tilewright::as_in_eager", _run_kept, mutates_args=()).register_fake(_run_kept)
