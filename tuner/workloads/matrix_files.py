"""This module reads sparse matrices from Matrix Market files and from SciPy's .npz files."""

from __future__ import annotations

import bz2
import codecs
import gzip
import re
import zipfile
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tilewright import ops, torch_compat
from tilewright.errors import InputError
from tilewright.ops.sparse.reader import from_scipy
from tilewright.search_space.arguments import one_of, whole_number
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.sparse import DTYPES

if TYPE_CHECKING:
    from numpy import ndarray
    from scipy.sparse import spmatrix

_BANNER = re.compile(
    rb"\s*%%?matrixmarket\s+matrix\s+(coordinate|array)\s+(real|double|(?:unsigned-)?integer|complex|pattern)\s+(\S+)"
)
_NUMBER = rb"-?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|inf(?:inity)?|nan)"
# For each field of a banner, this has the pattern of an entry's value, and its description for messages.
_VALUE_FORMATS = {
    b"real": (_NUMBER, "one number, such as -1.5e3"),
    b"complex": (_NUMBER + rb"[ \t]++" + _NUMBER, "two numbers, such as -1.5e3"),
    b"pattern": (rb".*", "nothing else"),
}


def operator(family: str, matrix: str, dtype: str | None = None, **fields: object) -> Operator:
    """Build a sparse operator for the matrix in a file. Only its pattern is used, so every value becomes 1."""
    stored = read(Path(matrix))
    dtype = one_of("dtype", dtype or ("complex64" if stored.is_complex() else "float32"), DTYPES)
    values = torch.ones(torch_compat.stored_count(stored), dtype=getattr(torch, dtype))
    pattern = torch.sparse_coo_tensor(torch_compat.coo_indices(stored), values, stored.shape, check_invariants=False)
    op: Operator = getattr(ops, family)(pattern, **fields)
    return op


def read(path: Path) -> torch.Tensor:
    """Return the matrix in a Matrix Market or .npz file as a sparse tensor."""
    from scipy import sparse

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        matrix = sparse.load_npz(path) if zipfile.is_zipfile(path) else _read_matrix_market(path)
    except Exception as error:  # SciPy's readers fail in many ways
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"cannot read {path} as Matrix Market or as SciPy's .npz: {reason}") from None
    return from_scipy(matrix if sparse.issparse(matrix) else sparse.coo_array(matrix), str(path))


def _read_matrix_market(path: Path) -> spmatrix | ndarray:
    """Read a Matrix Market file, which may be compressed. Raise ValueError if it is malformed.

    SciPy's parser crashes the process on an unfinished last line, and on much else that is refused here. It also reads
    only the start of a value such as 1,5 or 1D3. So it is given only plain lines that have been checked.
    """
    from scipy import io

    content = path.read_bytes()
    if path.suffix.lower() == ".gz":
        content = gzip.decompress(content)
    elif path.suffix.lower() == ".bz2":
        content = bz2.decompress(content)
    content = content.removeprefix(codecs.BOM_UTF8) + b"\n"
    if b"\0" in content:
        raise ValueError("it is not plain text")
    first_line, _, body = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n").lower().partition(b"\n")
    if not (banner := _BANNER.match(first_line)):
        raise ValueError("its first line is not like %%MatrixMarket matrix coordinate real general")
    storage, field, symmetry = banner.groups()
    field = field if field in _VALUE_FORMATS else b"real"
    # These changes keep the number of every line, for messages.
    body = re.sub(rb"%.*", b"", b"\n" + body)  # Remove comments.
    body = re.sub(rb"\+(?<=\s\+)(?=[\w.])", b"", body)  # Remove the plus signs before numbers.
    body = body.replace(b"d", b"e")  # Turn Fortran's exponents into C's.
    _check_lines(body, storage == b"array", field, symmetry.decode(errors="replace"))
    return io.mmread(BytesIO(b" ".join((b"%%MatrixMarket matrix", storage, field, symmetry)) + body))


def _check_lines(body: bytes, dense: bool, field: bytes, symmetry: str) -> None:
    """Check the line of sizes and the lines of entries that follow a banner. Raise ValueError at the first fault."""
    entry_count_pattern = b"" if dense else rb"[ \t]+(\d+)"
    sizes = re.match(rb"\s*(\d+)[ \t]+(\d+)" + entry_count_pattern + rb"[ \t]*(?=\n)", body)
    if not sizes:
        raise ValueError(f"it does not begin with the numbers of rows and columns{'' if dense else ' and entries'}")
    names = ("the number of rows", "the number of columns", "the number of entries")
    rows, columns, *entries = (whole_number(name, int(size)) for name, size in zip(names, sizes.groups(), strict=False))
    if symmetry != "general" and rows != columns:
        raise ValueError(f"it is {symmetry}, but has {rows} rows and {columns} columns")
    if dense and rows * columns == 0:
        raise ValueError("the array is empty")
    # A dense array states no count, but lists at least its lower triangle.
    fewest_entries = entries[0] if entries else rows * (columns - 1) // 2
    if fewest_entries > body.count(b"\n"):
        raise ValueError("it has fewer lines than entries")
    value_pattern, described = _VALUE_FORMATS[field]
    entry_pattern = value_pattern if dense else rb"\d++[ \t]++\d++(?![^ \t\n])[ \t]*+" + value_pattern
    # This finds a line break that is followed by neither an entry nor a blank line.
    bad_line = re.compile(rb"\n(?![ \t]*+(?:" + entry_pattern + rb")?[ \t]*+(?:\n|\Z))").search(body, sizes.end())
    if bad_line:
        line = body.count(b"\n", 0, bad_line.end()) + 1
        raise ValueError(f"line {line} must hold {'' if dense else 'a row, a column and '}{described}")
