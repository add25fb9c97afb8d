"""The types of a graph's sparse values, and the nodes that take or give them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from tilewright.errors import InputError
from tilewright.ops.sparse.baselines import as_coo
from tilewright.ops.sparse.matrix import Matrix, Pattern
from tilewright.ops.sparse.reader import Reader, is_sparse, read
from tilewright.ops.sparse.results import to_torch
from tilewright.runtime.sparse_kernel import SparseKernel
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.sparse import SparseOperator, Spmm
from tilewright.search_space.specs import Dynamic
from tilewright.torch_compat import pytree

Operand = Matrix | torch.Tensor
Rule = Callable[..., Operand]  # It takes a `Runner` and then the operator's arguments.

# After this many new patterns in a row, a step leaves its work to torch.
_MOST_CHANGES = 3


@dataclass(frozen=True)
class SparseValue:
    """The type of a node that gives a sparse tensor. While a plan runs, that tensor is a `Matrix`.

    Attributes:
        is_steady: The node is an input that seldom changes, so that it is worth packing as a layer's weight.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_steady: bool = False

    def __str__(self) -> str:
        return f"sparse {dtype_of(self.dtype)}[{', '.join(map(str, self.shape))}]"


class Declined(Exception):
    """A rule, or torch's sparse operator, does not take these arguments."""


class PatternHistory:
    """Counts in how many calls in a row a step has met a new pattern."""

    def __init__(self) -> None:
        self._last: Pattern | None = None
        self._changes = 0

    def note(self, pattern: Pattern) -> None:
        self._changes = 0 if pattern is self._last else self._changes + 1
        self._last = pattern

    @property
    def is_volatile(self) -> bool:
        """Tell whether packing each new pattern would cost more than the kernel saves."""
        return self._changes > _MOST_CHANGES


@dataclass(frozen=True, eq=False)
class SparseStep:
    """The target of a node that takes or gives a sparse tensor. Calling it runs the step without a kernel.

    The number of stored elements is known only at run time, so a plan launches such a step's kernel from Python.

    Attributes:
        function: The torch function that the step stands for.
        rule: Computes the same on a `Matrix`, with a kernel or on its values. Without one, torch runs `function`.
        op: The operator of the rule's kernel, made for the pattern that the example call had.
        gives_sparse: The result is sparse. It is None where that is not known yet, and for several results.
    """

    function: Callable[..., Any]
    rule: Rule | None = None
    op: SparseOperator | None = None
    gives_sparse: bool | None = None
    history: PatternHistory = dataclasses.field(default_factory=PatternHistory, init=False, repr=False)

    @property
    def __name__(self) -> str:
        """Name the step in FX's code."""
        return "sparse_" + self.name

    @property
    def name(self) -> str:
        """Name the step's function for a person, such as "softmax" for `torch.sparse.softmax`."""
        return self.function.__name__.partition(".")[0].removeprefix("_sparse").removeprefix("_")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._without_kernel(*args, **kwargs)

    @functools.cached_property
    def _without_kernel(self) -> Runner:
        return Runner(self, None)


class Runner:
    """Runs a step by its rule, or else by torch's sparse operator, or else on dense copies.

    Attributes:
        op: The operator that the rule computes with. If the step has none yet, the rule's first run makes it.
    """

    def __init__(self, step: SparseStep, kernel: SparseKernel | None) -> None:
        self._step, self._kernel = step, kernel
        self._readers: dict[int, Reader] = defaultdict(lambda: Reader(f"the result of {step.name}"))
        self.op = step.op

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self.without_dense_copies(*args, **kwargs)
        except Declined:
            result = self._in_torch(Matrix.to_dense, args, kwargs)
        # The data can decide which way a step takes, but its readers rely on the type that it had in the example.
        if self._step.gives_sparse is False and isinstance(result, Matrix):
            return result.to_dense()
        if self._step.gives_sparse and isinstance(result, torch.Tensor):
            return read(result.to_sparse(), "a result")
        return result

    def without_dense_copies(self, *args: Any, **kwargs: Any) -> Any:
        """Run the rule, or else torch's operator in the operands' own layouts or in COO. Raise Declined if all fail."""
        if self._step.rule is not None:
            with contextlib.suppress(Declined):
                return self._step.rule(self, *args, **kwargs)
        for convert in (to_torch, as_coo):
            with contextlib.suppress(RuntimeError):  # NotImplementedError is one too
                return self._in_torch(functools.partial(_converted_once, convert), args, kwargs)
        raise Declined

    def apply(
        self,
        make_op: Callable[[], SparseOperator],
        operands: Mapping[str, Operand],
        in_torch: Callable[[Any], Operand] | None = None,
    ) -> Operand:
        """Return the kernel's result, for a rule. A kernel is right for any pattern of its shape.

        Args:
            make_op: Makes the kernel's operator.
            operands: The kernel's inputs by name. The first is sparse.
            in_torch: Computes the result from the operator if there is no kernel. By default the rule declines.
        """
        if self.op is None:
            try:
                self.op = make_op()
            except InputError:  # No kernel takes such operands, as when an axis is empty.
                raise Declined from None
        if self._kernel is not None:
            first = next(iter(operands.values()))
            assert isinstance(first, Matrix)
            self._step.history.note(first.pattern)
            if not self._step.history.is_volatile:
                result: Operand = self._kernel.apply(operands)
                return result
        if in_torch is None:
            raise Declined
        return in_torch(self.op)

    def _in_torch(self, convert: Callable[[Matrix], torch.Tensor], args: object, kwargs: object) -> Any:
        torch_args, torch_kwargs = pytree.tree_map_only(Matrix, convert, (args, kwargs))
        leaves, tree = pytree.tree_flatten(self._step.function(*torch_args, **torch_kwargs))
        # A reader gives back the same pattern object for as long as the indices stay the same.
        results = [self._readers[index](leaf) if is_sparse(leaf) else leaf for index, leaf in enumerate(leaves)]
        return pytree.tree_unflatten(results, tree)


def sparse_operator_of(node: Node) -> SparseOperator | None:
    """Return the operator of a sparse step that can have a kernel, and None for any other node."""
    return node.target.op if isinstance(node.target, SparseStep) else None


def with_sizes(op: SparseOperator, *sizes: int) -> SparseOperator:
    """Return the operator that is tuned at these sizes. Only a product with the matrix on its right has a free size."""
    return dataclasses.replace(op, n=Dynamic(*sizes)) if isinstance(op, Spmm) and op.dynamic else op


def _converted_once(convert: Callable[[Matrix], torch.Tensor], matrix: Matrix) -> torch.Tensor:
    return matrix.derived(convert, lambda: convert(matrix))
