"""A call of a model as a graph over all its tensors: the arguments', the parameters and the buffers."""

from __future__ import annotations

import contextlib
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from tilewright import torch_compat
from tilewright.capture.model_call import PLAIN, ModelCall
from tilewright.graph.fake_tensors import Unsupported
from tilewright.ops.sparse.reading import is_sparse
from tilewright.torch_compat import pytree

_MAKERS = ("to_sparse", "sparse_coo_tensor", "sparse_cs", "sparse_bs", "sparse_compressed_tensor")
# While it is traced a sparse tensor has no elements, and that count would become a constant of the graph.
_COUNTING = frozenset(
    {"values", "indices", "crow_indices", "col_indices", "ccol_indices", "row_indices", *torch_compat.SPARSE_READERS}
)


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
