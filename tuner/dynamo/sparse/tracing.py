"""A call of a model as a graph over all its tensors: the arguments', the parameters and the buffers."""

from __future__ import annotations

import contextlib
import operator
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from tilewright import torch_compat
from tilewright.capture.references import reachable
from tilewright.graph.fake_tensors import Unsupported
from tilewright.ops.sparse.reading import is_sparse
from tilewright.torch_compat import pytree

PLAIN = frozenset({bool, int, float, complex, str, type(None), torch.dtype, torch.device})
_MAKERS = ("to_sparse", "sparse_coo_tensor", "sparse_cs", "sparse_bs", "sparse_compressed_tensor")
# While it is traced a sparse tensor has no elements, and that count would become a constant of the graph.
_COUNTING = frozenset(
    {"values", "indices", "crow_indices", "col_indices", "ccol_indices", "row_indices", *torch_compat.SPARSE_READERS}
)

# What every module has. Parameters, buffers, children and hooks are looked at apart.
_BUILT_IN = vars(torch.nn.Module()).keys() - {"training"}
# How far an attribute is looked into for changes, as for `self.config.scales[0]`. Every call pays for it.
_DEEPEST, _MOST_ITEMS = 3, 256

Container = dict[Any, Any] | list[Any]
Slot = tuple[Any, Any]  # a container, and a name or a place in it


def has_sparse(values: Iterable[Any]) -> bool:
    return any(
        is_sparse(x) or (type(x) in (list, tuple, dict) and has_sparse(x.values() if type(x) is dict else x))
        for x in values
    )


def holds_or_makes_sparse(model: torch.nn.Module | None, function: Any) -> bool:
    """Whether a tensor of the model is sparse, or a `forward` in it names a way to make one."""

    def makes(code: Any) -> bool:
        inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        return any(name.startswith(_MAKERS) for name in code.co_names) or any(map(makes, inner))

    functions = {function, *(type(module).forward for module in (model.modules() if model is not None else ()))}
    codes = filter(None, (getattr(each, "__code__", None) for each in functions))
    return has_sparse(own[name] for own, name in ModelCall(model, (), {}).slots) or any(map(makes, codes))


class _Identity:
    """It is equal only for one object, and keeps that alive so that no other gets its id."""

    def __init__(self, item: Any) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._item is self._item

    def __hash__(self) -> int:
        return id(self._item)


class Contents:
    """What some dictionaries and lists hold now."""

    def __init__(self, containers: Sequence[Container]) -> None:
        self._saved = [(own, own.copy()) for own in containers]

    def changed(self, counts: Callable[[Any], bool] = lambda _: True) -> str | None:
        """The name of an entry that has been set since, to a value that `counts`."""
        for own, saved in self._saved:
            if _holds_the_same(own, saved):
                continue
            now, then = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (own, saved))
            for name in {**now, **then}:
                if now.get(name, self) is not then.get(name, self) and counts(now.get(name)):
                    return f"its attribute {name}" if isinstance(own, dict) else "an item of a list"
        return None

    def restore(self) -> None:
        for own, saved in self._saved:
            if isinstance(own, list):
                own[:] = saved
                continue
            own.update(saved)
            for name in own.keys() - saved:
                del own[name]


def _holds_the_same(own: Container, saved: Container) -> bool:
    """Compare by identity, with no loop in Python: every call of a model pays for it."""
    if len(own) != len(saved) or not all(map(operator.is_, own, saved)):
        return False
    return not (isinstance(own, dict) and isinstance(saved, dict)) or all(
        map(operator.is_, own.values(), saved.values())
    )


class ModelCall:
    """Attributes:
    tensors: The distinct ones, the model's first. The first `weights` are parameters or buffers.
    containers: The dictionaries and lists that hold the model's state.
    signature: All that a trace depends on.
    """

    def __init__(self, model: torch.nn.Module | None, args: Any, kwargs: Any) -> None:
        self.slots: list[Slot] = []
        self._attributes: list[Slot] = []
        self._plain: list[Any] = []
        self.containers: list[Container] = []
        self._seen: set[int] = set()
        if model is not None:
            self._visit(model)
        self.weights = len({id(own[name]) for own, name in self.slots})
        self.slots += self._attributes
        self._model, (self._leaves, self._tree) = model, pytree.tree_flatten((args, kwargs))
        places: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []
        self._places = []
        for x in (*(own[name] for own, name in self.slots), *self._leaves):
            if isinstance(x, torch.Tensor):
                if id(x) not in places:
                    places[id(x)] = len(self.tensors)
                    self.tensors.append(x)
                self._places.append(places[id(x)])
            elif type(x) in PLAIN:
                self._plain += type(x), x
            else:
                raise Unsupported(f"torch.export takes no {type(x).__name__} as an argument")
        forms = ((x.shape, x.dtype, x.layout, x.layout == torch.strided and x.stride()) for x in self.tensors)
        self.signature = self._tree, self.weights, *self._places, *self._plain, *forms

    def _visit(self, module: torch.nn.Module) -> None:
        own = vars(module)
        self.containers += own, own[torch_compat.PARAMETERS], own[torch_compat.BUFFERS]
        self._plain += (
            id(module),
            type(module),
            *own[torch_compat.FORWARD_HOOKS],
            None,
            *own[torch_compat.FORWARD_PRE_HOOKS],
        )
        for held in (own[torch_compat.PARAMETERS], own[torch_compat.BUFFERS]):
            self.slots += [(held, name) for name, x in held.items() if x is not None]
        for name in [name for name in own if name not in _BUILT_IN]:
            self._note(own, name, _DEEPEST, True)
        for child in own[torch_compat.CHILDREN].values():
            if child is not None:
                self._visit(child)

    def _note(self, own: Any, name: Any, depth: int, replaceable: bool) -> None:
        """A tensor becomes an input of the graph if its place can take another. All else goes into the signature."""
        x = own[name]
        if type(x) in PLAIN:
            self._plain += name, type(x), x
            return
        if isinstance(x, torch.Tensor) and replaceable:
            self._plain.append(name)
            self._attributes.append((own, name))
            return
        holds = type(x) in (list, tuple, dict)
        inner = x if holds else None if isinstance(x, torch.Tensor) or callable(x) else getattr(x, "__dict__", None)
        readable = type(inner) in (list, tuple, dict) and depth and len(inner) <= _MOST_ITEMS  # type: ignore[arg-type]
        if not readable or id(inner) in self._seen:
            self._plain += name, _Identity(x), holds and len(x)
            return
        self._plain += name, type(x) if holds else _Identity(x), len(inner)  # type: ignore[arg-type]
        self._seen.add(id(inner))
        if replaceable := type(x) in (list, dict):
            self.containers.append(x)
        for key in list(inner) if isinstance(inner, dict) else range(len(inner)):  # type: ignore[arg-type]
            self._note(inner, key, depth - 1, replaceable)

    def run(
        self,
        function: Callable[..., Any],
        tensors: Sequence[torch.Tensor],
        is_state: Callable[[Any], bool] = lambda _: True,
    ) -> Any:
        """The call on other tensors. The model is left as it was, and must keep no new value that `is_state`."""
        others, before = (tensors[place] for place in self._places), Contents(self.containers)
        try:
            for own, name in self.slots:
                own[name] = next(others)
            leaves = [next(others) if isinstance(x, torch.Tensor) else x for x in self._leaves]
            args, kwargs = pytree.tree_unflatten(leaves, self._tree)
            installed, given = Contents(self.containers), Contents(_containers((args, kwargs)))
            result = function(*args, **kwargs)
            if changed := installed.changed(is_state):
                raise Unsupported(f"it sets {changed}, which a graph would not do again")
            if given.changed():
                raise Unsupported("it changes a list or a dict that it is given, which a graph would not do again")
            return result
        finally:
            before.restore()


def _containers(arguments: Any) -> list[Container]:
    return [x for x in reachable([arguments], through_callables=False) if isinstance(x, list | dict)]


@dataclass(frozen=True)
class SparseTrace:
    """`module` returns a list of tensors, and `result` makes of them what the model returns."""

    module: GraphModule
    result: Callable[[Sequence[Any]], Any]


def traced(function: Callable[..., Any], call: ModelCall) -> SparseTrace:
    """Tracing fails wherever torch has no sparse operator, as for a linear layer on a batch. Dense tensors without
    memory then stand in."""

    def stand_in(x: torch.Tensor) -> torch.Tensor:
        return torch.empty((), dtype=x.dtype).expand(x.shape) if is_sparse(x) else x

    failures = []
    for tensors in (call.tensors, map(stand_in, call.tensors)):
        try:
            with _quiet(), torch.inference_mode(False), torch.no_grad():
                return _exported(function, call, [x.detach() for x in tensors])
        except Unsupported:
            raise
        except Exception as error:  # torch.export fails in many ways
            failures.append(str(error).strip().partition("\n")[0][:200] or type(error).__name__)
    raise Unsupported(f"torch.export cannot trace it: {failures[0]}")


def _exported(function: Callable[..., Any], call: ModelCall, tensors: Sequence[torch.Tensor]) -> SparseTrace:
    leaves: list[Any] = []
    trees: list[Any] = []

    class Flat(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
            with _NoCounting():
                found, tree = pytree.tree_flatten(call.run(function, tensors))
            if other := next((type(x) for x in found if not (isinstance(x, torch.Tensor) or type(x) in PLAIN)), None):
                raise Unsupported(f"torch.export cannot return a {other.__name__}")
            leaves[:], trees[:] = [... if isinstance(x, torch.Tensor) else x for x in found], [tree]
            return [x for x in found if isinstance(x, torch.Tensor)]

    def result(tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        return pytree.tree_unflatten([next(given) if leaf is ... else leaf for leaf in leaves], trees[0])

    return SparseTrace(torch.export.export(Flat(), tuple(tensors)).module(check_guards=False), result)


class _NoCounting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _COUNTING:
            raise Unsupported(f"it calls {name}() on a sparse tensor, which torch.export traces as empty")
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch logs each failure at length, and here one is expected."""
    with torch_compat.quiet_tracing(), warnings.catch_warnings(action="ignore"):
        yield
