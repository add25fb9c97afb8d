"""One operator of a graph that may meet a sparse value. Between steps, such a value is a `Matrix`."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from tilewright.graph.lowering.choices import NO_KERNEL, InTorch
from tilewright.ops.sparse.baselines import as_listed
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.reading import Reader, is_sparse
from tilewright.ops.sparse.results import to_torch
from tilewright.search_space.operators.sparse import SparseOperator
from tilewright.torch_compat import pytree

Rule = Callable[..., Any]  # takes the step and the operator's arguments, and may return NotImplemented

_VOLATILE = InTorch("its pattern changes with every call, and packing it would cost more than the kernel saves")
_MOST_CHANGES = 3


class Host(Protocol):
    def sparse_kernel(self, op: SparseOperator) -> Any:
        """The kernel, or why there is none."""

    def observe(self, step: SparseStep, seconds: float) -> None: ...


class SparseStep:
    """Attributes:
    op, kernel: What the last call needed, and the kernel if one ran.
    refusal: Why torch did the last call's work, or None.
    """

    def __init__(self, host: Host, target: Any, rule: Rule | None) -> None:
        self.__name__ = getattr(target, "__name__", "step").partition(".")[0]
        self._host, self._target, self._rule = host, target, rule
        self._choices: dict[Any, tuple[SparseOperator, Any]] = {}
        self._readers: dict[int, Reader] = defaultdict(lambda: Reader(f"the result of {self.__name__}"))
        self._pattern: Any = None
        self.op: SparseOperator | None = None
        self.kernel: Any = None
        self.refusal: InTorch | None = NO_KERNEL
        self.calls, self.seconds, self.last_call, self._changes = 0, 0.0, 0.0, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        start = self.last_call = time.perf_counter()
        result = self._rule(self, *args, **kwargs) if self._rule else NotImplemented
        if result is NotImplemented:
            result = self.in_torch(self._target, *args, **kwargs)
        self.calls, self.seconds = self.calls + 1, self.seconds + (seconds := time.perf_counter() - start)
        self._host.observe(self, seconds)
        return result

    @property
    def reason(self) -> str | None:
        return self.refusal.reason if self.refusal else None

    @property
    def text(self) -> str:
        return str(self.kernel.op if self.kernel else self.op or f"sparse {self.__name__}")

    def run(
        self,
        make: Callable[[], SparseOperator],
        given: Mapping[str, Any],
        instead: Callable[[Any], Any] = lambda _: NotImplemented,
    ) -> Any:
        """The kernel's result for the inputs `given`, or that of `instead`, which takes the operator. The kernel is
        chosen once for each set of shapes, since it is right for any pattern."""
        key = tuple((type(x) is Matrix, x.shape, x.dtype) for x in given.values())
        if key not in self._choices:
            self._choices[key] = (op := make()), self._host.sparse_kernel(op)
        (op, kernel), pattern = self._choices[key], next(iter(given.values())).pattern
        self._pattern, self._changes = pattern, 0 if pattern is self._pattern else self._changes + 1
        reason = kernel if isinstance(kernel, InTorch) else _VOLATILE if self._changes > _MOST_CHANGES else None
        self.op, self.refusal, self.kernel = op, reason, self.kernel if reason else kernel
        return instead(op) if reason else kernel.apply(given)

    def in_torch(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """In the layouts as they are if torch can, or else in COO, or else on dense tensors."""

        def converted(convert: Callable[[Matrix], Any]) -> Any:
            own_args, own_kwargs = pytree.tree_map_only(Matrix, convert, (args, kwargs))
            return function(*own_args, **own_kwargs)

        for convert in (to_torch, as_listed):
            with contextlib.suppress(RuntimeError):  # NotImplementedError is one too
                result = converted(lambda matrix, c=convert: matrix.derived(c, lambda: c(matrix)))  # type: ignore[misc]
                break
        else:
            result = converted(Matrix.to_dense)
        leaves, tree = pytree.tree_flatten(result)
        return pytree.tree_unflatten([self._readers[i](x) if is_sparse(x) else x for i, x in enumerate(leaves)], tree)
