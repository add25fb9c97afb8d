"""Checks against eager the calls that torch takes apart while it traces a model.

Eager runs torch's C++ operators. Tracing replaces some with decompositions in Python, and not all of those give the
same result: `interpolate` may pick other pixels. So each distinct call of Dynamo's graph is run on fake tensors both
ways, and if it comes to other operators, on random tensors too. A call that then differs is kept whole.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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

Sizes = dict[Any, int]  # values for torch's symbols


@dataclass(frozen=True)
class _Operand:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def fake(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def random(self, generator: torch.Generator) -> torch.Tensor:
        """Bytes are pixels. Other integers are 0 or 1, which most operators take as indices."""
        count = dlpack.reach(torch.empty_strided(self.shape, self.strides, device="meta")) * all(self.shape)
        values = torch.randn(min(count, _RANDOM_VALUES), generator=generator, dtype=torch.float64, device="cpu")
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            values = values.erf() * 127 + 128 if self.dtype == torch.uint8 else values > 0
        flat = values.to(self.device, self.dtype).repeat(count // _RANDOM_VALUES + 1)
        return flat.as_strided(self.shape, self.strides)


class _Call:
    """A node of Dynamo's graph, as a function of its tensors and symbolic numbers."""

    def __init__(self, node: Node) -> None:
        self._op, self._target = node.op, node.target
        self.name = getattr(node.target, "__name__", str(node.target))
        self.examples = [source.meta.get("example_value") for source in node.all_input_nodes]
        places: dict[Node, Any] = {source: _Place(place) for place, source in enumerate(node.all_input_nodes)}
        self._arguments = torch.fx.node.map_arg((node.args, node.kwargs), places.__getitem__)
        self.form = self._target, repr(self._arguments)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        filled: Any = torch.fx.node.map_aggregate(
            self._arguments, lambda each: inputs[each.place] if isinstance(each, _Place) else each
        )
        args, kwargs = filled
        if self._op == "call_method":
            return getattr(args[0], self.name)(*args[1:], **kwargs)
        return self._target(*args, **kwargs)  # type: ignore[operator]

    def operands(self, sizes: Sizes | None = None) -> tuple[Any, ...]:
        """Its inputs with plain numbers for the symbolic ones. By default, those of the traced call."""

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
    def symbols(self) -> set[Any]:
        numbers = (n for x in self.examples for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
        return {symbol for n in numbers if isinstance(n, _SYMBOLIC) for symbol in n.node.expr.free_symbols}


@dataclass(frozen=True)
class _Place:
    place: int


def keep_eager_meaning(module: GraphModule) -> Callable[[Sequence[Any]], str | None] | None:
    """Keep whole those calls of Dynamo's graph whose decompositions differ from eager at the traced sizes.

    A decomposition that computes with a run-time size may be wrong at another. If there is one, this returns a check
    that takes the graph's inputs, and says why it must run in eager at their sizes, or None.
    """
    inputs = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    symbols = {place: x.node.expr for place, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
    verdicts: dict[Any, tuple[bool, bool]] = {}
    watched: list[_Call] = []
    for part in (each for each in module.modules() if isinstance(each, GraphModule)):
        for node in [node for node in part.graph.nodes if _is_checkable(node)]:
            call = _Call(node)
            if (key := (call.form, operands := call.operands())) not in verdicts:
                verdicts[key] = _verdict(call, operands)
            sound, counts = verdicts[key]
            if not sound or (counts and not call.symbols <= set(symbols.values())):
                _keep_whole(node, call)
                part.recompile()
            elif counts and call.symbols:
                watched.append(call)
    if not watched:
        return None

    @functools.lru_cache(_REMEMBERED_SIZES)
    def refusal_at(*numbers: int) -> str | None:
        sizes = dict(zip(symbols.values(), numbers, strict=True))
        with tracing_lock.lock:
            for call in watched:
                if not _agrees(call, operands := call.operands(sizes)):
                    shape = next(each.shape for each in operands if isinstance(each, _Operand))
                    return f"torch's decomposition of {call.name} differs from eager on the shape {shape}"
        return None

    return lambda arguments: refusal_at(*(arguments[place] for place in symbols))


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
        if (key := (call.form, operands := call.operands())) not in checked:
            checked.add(key)
            is_sound, _ = _verdict(call, operands)
            if not is_sound:
                raise Unsupported(f"torch's decomposition of {call.name} differs from eager")


def _is_checkable(node: Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    inputs = [source.meta.get("example_value") for source in node.all_input_nodes]
    tensors = [x for x in inputs if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested]
    numbers = [x for x in inputs if isinstance(x, (int, float, *_SYMBOLIC))]
    return bool(tensors and len(tensors) + len(numbers) == len(inputs) and _tensors(node.meta.get("example_value")))


def _tensors(item: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(item) if isinstance(leaf, torch.Tensor)]


def _verdict(call: _Call, operands: Sequence[Any]) -> tuple[bool, bool]:
    """Whether tracing keeps the call's meaning at these sizes, and whether it makes tensors out of sizes alone."""
    with _plainly(), torch_compat.quiet_tracing(), torch_compat.FakeTensorMode():
        eager, traced = (_operators(call, operands, decomposed) for decomposed in (False, True))
    random = any(torch.Tag.nondeterministic_seeded in getattr(each[0], "tags", ()) for each in traced)
    if eager == traced or random:
        return True, False
    return _agrees(call, operands), any(not layouts for _, layouts, _ in traced)


def _operators(call: _Call, operands: Sequence[Any], decomposed: bool) -> list[tuple[Any, ...]]:
    """Each operator that computes, with its tensors' layouts and its other arguments. Views show in the layouts."""
    found: list[tuple[Any, ...]] = []

    def note(target: Any, arguments: Any) -> None:
        leaves = pytree.tree_leaves(arguments)
        layouts = [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in _tensors(leaves)]
        found.append((target, layouts, [x for x in leaves if not isinstance(x, torch.Tensor)]))

    def observe(target: Any, args: Any, kwargs: Any) -> None:
        idle = target.is_view or target.overloadpacket in (torch_compat.aten_unsafe_view, torch.ops.aten.empty)
        if not (idle or target.namespace == "prim"):
            note(target, (args, kwargs))

    inputs = [each.fake() if isinstance(each, _Operand) else each for each in operands]
    # Fake tensors have no data, so a call that reads some stops there both ways.
    with contextlib.suppress(Exception):
        with torch_compat.observing(observe, decomposed):
            results = call(inputs)
        note("results", results)
    return found


def _agrees(call: _Call, operands: Sequence[Any]) -> bool:
    def run(context: contextlib.AbstractContextManager[Any]) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        inputs = [each.random(generator) if isinstance(each, _Operand) else each for each in operands]
        with context:
            return _tensors((call(inputs), inputs))  # it may change its inputs

    try:
        with _plainly():
            eager, traced = run(contextlib.nullcontext()), run(torch_compat.observing(lambda *_: None, True))
            return len(eager) == len(traced) and all(map(_close, eager, traced))
    except Exception:  # it refuses these values, so nothing vouches for its decomposition
        return False


def _close(eager: torch.Tensor, traced: torch.Tensor) -> bool:
    """The two round in their own ways, so this only catches a wrong meaning."""
    if (eager.shape, eager.dtype) != (traced.shape, traced.dtype):
        return False
    if (equal := torch.equal(eager, traced)) or not (eager.is_floating_point() or eager.is_complex()):
        return equal
    share = max(8 * torch.finfo(eager.dtype).eps, 1e-3)
    typical = eager.abs().nan_to_num(0, 0).mean().item()
    return torch.allclose(traced, eager, share, share * typical, equal_nan=True)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield


# The calls that graphs keep whole, each with which of its inputs are tensors and with its results' dtypes.
_kept: list[tuple[_Call, list[bool], list[torch.dtype]]] = []


def _keep_whole(node: Node, call: _Call) -> None:
    """Put an operator in its place that tracing cannot look into."""
    example = node.meta["example_value"]
    results = list(example) if isinstance(example, list | tuple) else [example]
    if not _are_new(results, call.examples):
        raise Unsupported(f"torch's decomposition of {call.name} differs from eager")
    are_tensors = [isinstance(x, torch.Tensor) for x in call.examples]
    call.examples = []  # they hold the whole trace
    _kept.append((call, are_tensors, [x.dtype for x in results]))
    pairs = list(zip(node.all_input_nodes, are_tensors, strict=True))
    tensors, numbers = ([source for source, is_tensor in pairs if is_tensor == wanted] for wanted in (True, False))
    with node.graph.inserting_before(node):
        arguments = call.name, len(_kept) - 1, tensors, numbers
        whole = node.graph.call_function(torch.ops.tilewright.as_in_eager.default, arguments)
        whole.meta = {**node.meta, "example_value": results}
        if example is results[0]:
            whole = node.graph.call_method("__getitem__", (whole, 0))
            whole.meta = dict(node.meta)
    node.replace_all_uses_with(whole)
    node.graph.erase_node(node)


def _are_new(results: Sequence[Any], inputs: Sequence[Any]) -> bool:
    try:
        storages = {x.untyped_storage() for x in _tensors(inputs)}
        return all(isinstance(x, torch.Tensor) and x.untyped_storage() not in storages for x in results)
    except RuntimeError:  # under vmap or grad, a tensor has no storage
        return False


def _run_kept(
    name: str, number: int, tensors: Sequence[torch.Tensor], numbers: Sequence[torch.types.Number]
) -> list[torch.Tensor]:
    call, are_tensors, dtypes = _kept[number]
    given = {True: iter(tensors), False: iter(numbers)}
    results = _tensors(call([next(given[is_tensor]) for is_tensor in are_tensors]))
    # A graph runs without the autocast that it was traced under.
    return [x.to(dtype) for x, dtype in zip(results, dtypes, strict=True)]


torch.library.custom_op("tilewright::as_in_eager", _run_kept, mutates_args=()).register_fake(_run_kept)
