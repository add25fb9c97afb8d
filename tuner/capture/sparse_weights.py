"""While a model is captured, its sparse weights stay real, and their products become `sparse_product`."""

from __future__ import annotations

from typing import Any

import torch

from tilewright import torch_compat
from tilewright.graph import sparse_product
from tilewright.graph.fake_tensors import Unsupported
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.reading import is_sparse, read
from tilewright.torch_compat import pytree

_LINEAR = ("input", "weight", "bias")
_PRODUCTS = ("matmul", "mm", "spmm", "__matmul__", torch_compat.aten_sparse_mm.__name__)
_TRANSPOSES = (torch.t, torch.Tensor.t, torch.Tensor.T.__get__, torch.Tensor.mT.__get__)  # type: ignore[attr-defined]


class SparseWeights(torch.overrides.TorchFunctionMode):
    """It keeps alive the matrices and the operators that the graph names."""

    def __init__(self) -> None:
        super().__init__()
        self._matrices: dict[int, tuple[torch.Tensor, Matrix, bool]] = {}  # by id: the tensor, and what it transposes
        self._operators: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(is_sparse, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if all(is_sparse(x) for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)):
            with torch_compat.untraced():
                result = function(*args, **kwargs)
                if function in _TRANSPOSES:
                    matrix, transposed = self._matrix(args[0])
                    self._matrices[id(result)] = result, matrix, not transposed
            return result
        if name == "linear" or (name in _PRODUCTS and not kwargs and len(args) == 2):
            given = dict(zip(_LINEAR, args, strict=False)) | kwargs
            a, b, bias = map(given.get, _LINEAR)
            if (product := self._product(a, b, name == "linear")) is not None:
                return product if bias is None else product + bias
        raise Unsupported(
            f"it passes a sparse tensor to {name}, and only products of sparse weights with dense tensors are saved"
        )

    def _product(self, a: Any, b: Any, linear: bool) -> torch.Tensor | None:
        right = is_sparse(b)
        with torch_compat.untraced():
            x, (matrix, transposed) = (a if right else b), self._matrix(b if right else a)
            handle = sparse_product.handle_of(matrix)
        if is_sparse(x) or (linear and not right) or not sparse_product.fits(matrix, x, right, transposed != linear):
            return None
        with torch_compat.untraced():
            op, described = sparse_product.operator_for(matrix, x, right, transposed != linear)
        self._operators.append(op)
        product: torch.Tensor = sparse_product.OPERATOR(x, handle, described)
        return product

    def _matrix(self, tensor: torch.Tensor) -> tuple[Matrix, bool]:
        if id(tensor) not in self._matrices:
            self._matrices[id(tensor)] = tensor, read(tensor, "a sparse weight"), False
        return self._matrices[id(tensor)][1:]
