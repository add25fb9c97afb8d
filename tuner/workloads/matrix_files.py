"""Sparse matrices from Matrix Market's and SciPy's files."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import torch

from tilewright import ops
from tilewright.errors import InputError
from tilewright.ops.sparse.reading import from_scipy
from tilewright.search_space.operators.base import Operator, one_of
from tilewright.search_space.operators.sparse import DTYPES


def operator(family: str, matrix: str, dtype: str | None = None, **fields: Any) -> Operator:
    """Only the pattern is used, so the values are ones of `dtype`."""
    listed = read(Path(matrix))
    dtype = one_of("dtype", dtype or ("complex64" if listed.is_complex() else "float32"), DTYPES)
    ones = torch.ones(listed._nnz(), dtype=getattr(torch, dtype))
    made: Operator = getattr(ops, family)(
        torch.sparse_coo_tensor(listed._indices(), ones, listed.shape, check_invariants=False), **fields
    )
    return made


def read(path: Path) -> torch.Tensor:
    from scipy import io, sparse

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        matrix = sparse.load_npz(path) if zipfile.is_zipfile(path) else io.mmread(path)
    except Exception as error:  # SciPy's readers fail in many ways
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"cannot read {path} as Matrix Market or as SciPy's .npz: {reason}") from None
    return from_scipy(matrix if sparse.issparse(matrix) else sparse.coo_array(matrix), str(path))
