"""Sparse matrices from Matrix Market's and SciPy's files."""

from __future__ import annotations

import bz2
import codecs
import gzip
import re
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from tilewright import ops, torch_compat
from tilewright.errors import InputError
from tilewright.ops.sparse.reading import from_scipy
from tilewright.search_space.arguments import one_of, whole_number
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.sparse import DTYPES

_BANNER = re.compile(
    rb"\s*%%?matrixmarket\s+matrix\s+(coordinate|array)\s+(real|double|(?:unsigned-)?integer|complex|pattern)\s+(\S+)"
)
_NUMBER = rb"-?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|inf(?:inity)?|nan)"
_VALUES = {
    b"real": (_NUMBER, "one number, such as -1.5e3"),
    b"complex": (_NUMBER + rb"[ \t]++" + _NUMBER, "two numbers, such as -1.5e3"),
    b"pattern": (rb".*", "nothing else"),
}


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
    """SciPy's parser crashes the process on an unfinished last line and on much that is refused here, and it reads
    what begins as a number, such as 1,5 or 1D3, as that beginning. So it gets only plain, checked lines."""
    from scipy import io

    unpack: Any = {".gz": gzip.decompress, ".bz2": bz2.decompress}.get(path.suffix.lower(), bytes)
    content = unpack(path.read_bytes()).removeprefix(codecs.BOM_UTF8) + b"\n"
    if b"\0" in content:
        raise ValueError("it is not plain text")
    first, _, body = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n").lower().partition(b"\n")
    if not (banner := _BANNER.match(first)):
        raise ValueError("its first line is not like %%MatrixMarket matrix coordinate real general")
    form, field, symmetry = banner.groups()
    field = field if field in _VALUES else b"real"
    # Remarks and plus signs go, and Fortran's exponents become C's. Every line keeps its number.
    body = re.sub(rb"\+(?<=\s\+)(?=[\w.])", b"", re.sub(rb"%.*", b"", b"\n" + body)).replace(b"d", b"e")
    _check_lines(body, form == b"array", field, symmetry.decode(errors="replace"))
    return io.mmread(BytesIO(b" ".join((b"%%MatrixMarket matrix", form, field, symmetry)) + body))


def _check_lines(body: bytes, dense: bool, field: bytes, symmetry: str) -> None:
    if not (sizes := re.match(rb"\s*(\d+)[ \t]+(\d+)" + (b"" if dense else rb"[ \t]+(\d+)") + rb"[ \t]*(?=\n)", body)):
        raise ValueError(f"it does not begin with the numbers of rows and columns{'' if dense else ' and entries'}")
    names = ("the number of rows", "the number of columns", "the number of entries")
    rows, columns, *entries = (whole_number(name, int(size)) for name, size in zip(names, sizes.groups(), strict=False))
    if symmetry != "general" and rows != columns:
        raise ValueError(f"it is {symmetry}, but has {rows} rows and {columns} columns")
    if dense and not rows * columns:
        raise ValueError("the array is empty")
    if (entries[0] if entries else rows * (columns - 1) // 2) > body.count(b"\n"):
        raise ValueError("it has fewer lines than entries")
    values, described = _VALUES[field]
    entry = values if dense else rb"\d++[ \t]++\d++(?![^ \t\n])[ \t]*+" + values
    if wrong := re.compile(rb"\n(?![ \t]*+(?:" + entry + rb")?[ \t]*+(?:\n|\Z))").search(body, sizes.end()):
        line = body.count(b"\n", 0, wrong.end()) + 1
        raise ValueError(f"line {line} must hold {'' if dense else 'a row, a column and '}{described}")
