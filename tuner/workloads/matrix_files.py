"""Sparse matrices from Matrix Market's and SciPy's files."""

from __future__ import annotations

import bz2
import gzip
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from tilewright import ops, torch_compat
from tilewright.errors import InputError
from tilewright.ops.sparse.reading import from_scipy
from tilewright.search_space.operators.base import Operator, one_of
from tilewright.search_space.operators.sparse import DTYPES


def operator(family: str, matrix: str, dtype: str | None = None, **fields: Any) -> Operator:
    """Only the pattern is used, so the values are ones of `dtype`."""
    listed = read(Path(matrix))
    dtype = one_of("dtype", dtype or ("complex64" if listed.is_complex() else "float32"), DTYPES)
    ones = torch.ones(torch_compat.stored_count(listed), dtype=getattr(torch, dtype))
    made: Operator = getattr(ops, family)(
        torch.sparse_coo_tensor(torch_compat.coo_indices(listed), ones, listed.shape, check_invariants=False), **fields
    )
    return made


def read(path: Path) -> torch.Tensor:
    from scipy import sparse

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        matrix = sparse.load_npz(path) if zipfile.is_zipfile(path) else _matrix_market(path)
    except Exception as error:  # SciPy's readers fail in many ways
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"cannot read {path} as Matrix Market or as SciPy's .npz: {reason}") from None
    return from_scipy(matrix if sparse.issparse(matrix) else sparse.coo_array(matrix), str(path))


def _matrix_market(path: Path) -> Any:
    """SciPy's parser crashes the process on an unfinished last line, and on each thing that is refused here."""
    from scipy import io

    unpack: Any = {".gz": gzip.decompress, ".bz2": bz2.decompress}.get(path.suffix.lower(), bytes)
    content = unpack(path.read_bytes()) + b"\n"
    if b"\0" in content:
        raise ValueError("it is not plain text")
    rows, columns, _, form, _, symmetry = io.mminfo(BytesIO(content))
    if symmetry != "general" and rows != columns:
        raise ValueError(f"it is {symmetry}, but has {rows} rows and {columns} columns")
    if form == "array" and not rows * columns:
        raise ValueError("the array is empty")
    return io.mmread(BytesIO(content))
