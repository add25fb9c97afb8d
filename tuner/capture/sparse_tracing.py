"""Traces the sparse tensors of a call as dense stand-ins, which torch's tracers can follow.

Most functions are traced on a stand-in as they would be on any dense tensor. Products, and functions that only sparse
tensors have, are kept whole instead. Afterwards `infer_sparsity` finds out which nodes are sparse.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from tilewright import torch_compat
from tilewright.graph.facts import set_value, value
from tilewright.graph.fake_tensors import Unsupported, aten
from tilewright.graph.model_graph import append_placeholder
from tilewright.graph.sparse.inference import infer_sparsity
from tilewright.graph.sparse.steps import Operand, SparseStep
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.reader import is_sparse
from tilewright.torch_compat import pytree

# The functions that make a sparse tensor, each with its layout. Those of the first kind convert a tensor, and those
# of the second take indices and values.
_CONVERSIONS = {"to_sparse": torch.sparse_coo}
_CONSTRUCTORS = {"sparse_compressed_tensor": torch.sparse_csr}
for _name in ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"):
    _CONVERSIONS[f"to_{_name}"] = _CONSTRUCTORS["_".join((_name, "tensor"))] = getattr(torch, _name)
MAKERS = frozenset({*_CONVERSIONS, *_CONSTRUCTORS})

_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "mv", "spmm", "dsmm", torch.sparse.mm.__name__)
_SCALED_PRODUCTS = ("addmm", torch.sparse.addmm.__name__)
_SUMS = ("add", "sub", "__add__", "__sub__", "__radd__", "__rsub__")
_TRANSPOSES = ("t", "T", "mT")
# These have no meaning for a dense tensor, and their result has the shape and the dtype of their first argument.
_SPARSE_ONLY = ("sparse_mask", torch.sparse.softmax.__name__, torch.sparse.log_softmax.__name__)
_LAYOUT_QUERIES: dict[str, Callable[[torch.layout], object]] = {
    "layout": lambda layout: layout,
    "is_sparse": lambda layout: layout == torch.sparse_coo,
    "is_sparse_csr": lambda layout: layout == torch.sparse_csr,
}
_FORM_QUERIES = ("is_coalesced", "sparse_dim", "dense_dim")
# What these give depends on the number of stored elements, which would become a constant of the graph.
_READERS = (
    *("values", "indices", "crow_indices", "col_indices", "ccol_indices", "row_indices"),
    *torch_compat.SPARSE_READERS,
)


class _WholeCall(NamedTuple):
    """A call that is one node. `arguments` are the leaves of its args and kwargs, and `tree` nests them."""

    function: Callable[..., Any]
    arguments: list[object]
    tree: Any


class _SparseInput(NamedTuple):
    """A real sparse tensor that the traced call uses, its stand-in, and the stand-in's count of writes at the start."""

    tensor: torch.Tensor
    stand_in: torch.Tensor
    version: int


class SparseTracer(torch.overrides.TorchFunctionMode):
    """The mode under which a call with real sparse tensors is traced. Each that it uses becomes an input.

    Args:
        frozen: The sparse tensors never change, so whatever is computed from them alone is computed at once.
    """

    def __init__(self, frozen: bool) -> None:
        super().__init__()
        self._frozen = frozen
        self._calls: list[_WholeCall | torch.Tensor] = []  # what each opaque node stands for: a call, or an input
        self._inputs: dict[int, _SparseInput] = {}  # by the tensor's id
        # By their ids, the traced tensors that may be sparse, each with its likely layout. All others are dense.
        self._maybe_sparse: dict[int, tuple[torch.Tensor, torch.layout]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name_of(function)
        tensors = _tensors_in((*args, *kwargs.values()))
        with torch_compat.without_function_modes():  # each of them would see the question
            is_dense = not any(id(tensor) in self._maybe_sparse or is_sparse(tensor) for tensor in tensors)
        if is_dense and name not in MAKERS:
            return function(*args, **kwargs)
        if all(map(is_sparse, tensors)):  # No argument is traced.
            is_query = name in _LAYOUT_QUERIES or name in _FORM_QUERIES
            if is_query or not tensors or (self._frozen and name not in _TRANSPOSES):
                with torch_compat.untraced():
                    return function(*args, **kwargs)
        if torch.is_autocast_enabled("cpu"):
            raise Unsupported("sparse kernels do not run under autocast")
        if name in _READERS:
            raise Unsupported(f"it calls {name}() on a sparse tensor, and a graph does not know how much that stores")
        args, kwargs = self.traced((args, kwargs))
        return self._trace(function, name, args, kwargs)

    def traced(self, tree: object) -> Any:
        """Return a nest of values with a stand-in in the place of each real sparse tensor."""
        return pytree.tree_map_only(torch.Tensor, lambda x: self._stand_in(x) if is_sparse(x) else x, tree)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter the mode for one trace, and forget any earlier one. Hold the tracing lock."""
        self._calls, self._inputs, self._maybe_sparse = [], {}, {}
        with self, torch_compat.reporting_layout_calls():
            yield
        if any(torch_compat.version(used.stand_in) != used.version for used in self._inputs.values()):
            raise Unsupported("it changes a sparse tensor in place")

    @property
    def inputs(self) -> list[torch.Tensor]:
        """List the sparse tensors that the call used, in the order in which `finish` adds them to the graph."""
        return [used.tensor for used in self._inputs.values()]

    def finish(
        self, module: GraphModule, dense: Sequence[torch.Tensor], matrices: Sequence[Matrix], steady: Sequence[bool]
    ) -> None:
        """Add the sparse inputs after all others, and turn the stand-ins into sparse nodes.

        Args:
            module: The traced graph.
            dense: The example's value for each input that the graph has so far.
            matrices: The example's value for each of the sparse `inputs`.
            steady: For each of those, whether it changes seldom enough to be packed as a weight.
        """
        graph, added = module.graph, []
        for node in graph.find_nodes(op="call_function", target=_OPAQUE):
            tensors, index = node.args[:2]
            assert isinstance(tensors, list) and isinstance(index, int)
            if isinstance(call := self._calls[index], _WholeCall):
                _restore(node, call, tensors)
            else:
                added.append(placeholder := append_placeholder(graph, "sparse"))
                set_value(placeholder, value(node))
                node.replace_all_uses_with(placeholder)
                graph.erase_node(node)
        for node in graph.find_nodes(op="call_function", target=torch_compat.aten_assert_tensor_metadata.default):
            graph.erase_node(node)
        if self._calls:
            graph.eliminate_dead_code(lambda node: node.is_impure() or _is_layout_check(node))
            examples: list[Operand] = [*dense, *matrices]
            by_input = dict(zip(graph.find_nodes(op="placeholder"), examples, strict=True))
            infer_sparsity(module, by_input, frozenset(itertools.compress(added, steady)))

    def _trace(self, function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Trace a call that makes a sparse tensor, or that has an argument which may be sparse."""
        if name in _CONVERSIONS:
            layout = kwargs.get("layout") or _CONVERSIONS[name]
            return self._mark(self._whole(args[0], function, *args, **kwargs), layout)
        if name in _CONSTRUCTORS:
            like = _constructed(name, args, kwargs)
            return self._mark(self._whole(like, function, *args, **kwargs), kwargs.get("layout") or _CONSTRUCTORS[name])
        if name in _LAYOUT_QUERIES:  # The answer is a guess, which the example must bear out.
            answer = _LAYOUT_QUERIES[name](self._layout(args[0]) or torch.strided)
            self._whole(args[0], check_layout, args[0], name, answer)
            return answer
        if name == "is_coalesced":
            return True
        if name in _FORM_QUERIES:
            raise Unsupported(f"it calls {name}() on a sparse tensor that it computes")
        if name == "coalesce":
            return args[0]
        if name == "data":  # Only `detach` shares the count of writes.
            return self._mark(args[0].detach(), self._layout(args[0]))
        if name == "to_dense":
            dense = self._whole(args[0], aten.to_dense.default, args[0])
            return dense.to((args[1] if len(args) > 1 else kwargs.get("dtype")) or dense.dtype)
        if (product := self._trace_product(name, args, kwargs)) is not None:
            return product
        layouts = [self._layout(tensor) for tensor in _tensors_in((*args, *kwargs.values()))]
        if name in _SPARSE_ONLY:
            result = self._whole(args[0], function, *args, **kwargs)
        elif name == torch.sparse.sampled_addmm.__name__:
            result = self._whole(torch.matmul(*args[1:3]), aten.sparse_sampled_addmm.default, *args, **kwargs)
        elif name == torch_compat.aten_sparse_sum.__name__:
            result = torch.sum(*args, **kwargs)
        elif name in ("mul_", "multiply_", "__imul__") and layouts[0] is None:  # A dense tensor stays dense.
            return function(args[0], self._whole(args[1], aten.to_dense.default, args[1]))
        else:
            result = function(*args, **kwargs)
        if not (name in _SUMS and None in layouts):
            operands = set(map(id, _tensors_in((*args, *kwargs.values()))))
            for tensor in _tensors_in([result]):
                if id(tensor) not in operands:
                    self._mark(tensor, next(filter(None, layouts)) if tensor.ndim else torch.strided)
        return result

    def _trace_product(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
        """Spell out any kind of product with `_matmul`. Return None for another function."""
        if name == "linear":
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | dict(kwargs)
            weight = named["weight"]
            product = self._matmul(named["input"], self._mark(weight.t(), self._layout(weight)))
            return product if named.get("bias") is None else product + named["bias"]
        if name in _SCALED_PRODUCTS and len(args) == 3 and kwargs.keys() <= {"alpha", "beta"}:
            addend, alpha, beta = args[0], kwargs.get("alpha", 1), kwargs.get("beta", 1)
            product = self._matmul(*args[1:])
            layout = self._layout(product)
            result = product if alpha == 1 else product * alpha
            if beta:
                result = result + (addend if beta == 1 else addend * beta)
            return self._mark(result, layout)
        if name == torch.sparse.mm.__name__ and len(args) + len(kwargs) > 2:  # It has a reduction other than the sum.
            return self._whole(torch.mm(*args[:2]), torch.sparse.mm, *args, **kwargs)
        if len(args) != 2 or kwargs:
            return None
        if name == "__rmatmul__":
            return self._matmul(args[1], args[0])
        return self._matmul(*args) if name in _PRODUCTS else None

    def _matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Keep a product whole. torch would take it apart into views, which a sparse tensor does not have."""
        dense_product = torch.matmul(a, b)
        if self._layout(a) is None and self._layout(b) is None:
            return dense_product
        product = self._whole(dense_product, aten.matmul.default, a, b)
        return self._mark(product, self._layout(b) and self._layout(a))

    def _whole(self, like: torch.Tensor, function: Callable[..., Any], *args: object, **kwargs: object) -> torch.Tensor:
        """Add one node for a call, whose result has the shape and the dtype of `like`."""
        leaves, tree = pytree.tree_flatten((args, kwargs))
        if any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in leaves):
            raise Unsupported("it makes a sparse tensor whose size varies")
        return self._opaque(_WholeCall(function, leaves, tree), _tensors_in(leaves), like)

    def _opaque(self, call: _WholeCall | torch.Tensor, tensors: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        self._calls.append(call)
        # Writes to the result are traced only if some argument is traced, which the empty tensor is.
        traced = torch.empty(0, device="cpu")
        result: torch.Tensor = _OPAQUE([*tensors, traced], len(self._calls) - 1, like.shape, like.dtype)
        return result

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._inputs:
            if not tensor.is_cpu:
                raise Unsupported("sparse kernels run on the CPU")
            with torch.inference_mode(False):  # only an ordinary tensor counts the writes to it
                stand_in = self._opaque(tensor, [], like=tensor)
            self._inputs[id(tensor)] = _SparseInput(tensor, stand_in, torch_compat.version(stand_in))
            self._mark(stand_in, tensor.layout)
        return self._inputs[id(tensor)].stand_in

    def _mark(self, tensor: torch.Tensor, layout: torch.layout | None) -> torch.Tensor:
        if layout is not None:
            self._maybe_sparse[id(tensor)] = tensor, layout
        return tensor

    def _layout(self, tensor: torch.Tensor) -> torch.layout | None:
        """Return the likely layout of a traced tensor that may be sparse, and None for one that is surely dense."""
        marked = self._maybe_sparse.get(id(tensor))
        return None if marked is None else marked[1]


def check_layout(tensor: torch.Tensor, query: str, answer: object) -> None:
    """Raise Unsupported unless the model was given the right answer when it asked for a tensor's layout."""
    if _LAYOUT_QUERIES[query](tensor.layout) != answer:
        raise Unsupported(f"it asks for {query} of a tensor that it computes from a sparse one")


def _name_of(function: Callable[..., Any]) -> str:
    """Return the name of one of torch's functions. Return "" for a user's, which may mean anything by its name."""
    name = torch_compat.torch_function_name(function)
    if name is None and inspect.isbuiltin(function):  # such as `torch.sparse.addmm`
        name = function.__name__
    return name or ""


def _is_layout_check(node: Node) -> bool:
    return isinstance(node.target, SparseStep) and node.target.function is check_layout


def _tensors_in(items: Sequence[object]) -> list[torch.Tensor]:
    tensors = []
    for item in items:
        if isinstance(item, torch.Tensor):
            tensors.append(item)
        elif isinstance(item, list | tuple):
            tensors += _tensors_in(item)
    return tensors


def _constructed(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
    """Return a dense tensor with the shape and the dtype that a constructor's result will have."""
    values_index = 1 if name == "sparse_coo_tensor" else 2
    values = args[values_index] if len(args) > values_index else kwargs.get("values")
    shape = args[values_index + 1] if len(args) > values_index + 1 else kwargs.get("size")
    if shape is None:
        raise Unsupported(f"it calls {name}() with no size, so the shape depends on the data")
    return torch.empty(shape, dtype=kwargs.get("dtype") or torch.as_tensor(values).dtype)


def _restore(node: Node, call: _WholeCall, tensors: Sequence[object]) -> None:
    """Give an opaque node the function and the arguments of its call, with `tensors` as the nodes among them."""
    sources = iter(tensors)
    leaves = [next(sources) if isinstance(leaf, torch.Tensor) else leaf for leaf in call.arguments]
    node.target = SparseStep(call.function)
    node.args, node.kwargs = pytree.tree_unflatten(leaves, call.tree)


def _opaque_result(
    tensors: Sequence[torch.Tensor], index: int, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


# This operator exists only within a trace. Its `index` is among the tracer's calls.
torch.library.custom_op("tilewright::opaque_sparse_call", _opaque_result, mutates_args=()).register_fake(_opaque_result)
_OPAQUE = torch.ops.tilewright.opaque_sparse_call.default
