"""This module reads workload files, which list operators. The whole file is checked before anything is tuned."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import InputError
from tilewright.measure.bench import refuse_oversized
from tilewright.records import limits
from tilewright.search_space.operators.base import Operator
from tilewright.workloads import fields

SUFFIXES = (".csv", ".tsv", ".txt", ".toml", ".json")


@dataclass(frozen=True)
class _Row:
    """A row holds one operator's values as they stand in the file.

    Attributes:
        location: The row's position for messages, such as "row 3" or "entry 'qkv'".
        cells: The heading and the value of each cell.
    """

    location: str
    cells: Sequence[tuple[str, object]]


def read(path: Path) -> list[tuple[str | None, Operator]]:
    """Return the name and the operator of each row of a CSV, TOML or JSON file."""
    suffix = path.suffix.lower()
    named: list[tuple[str | None, Operator]] = []
    with _locate_errors(str(path)):
        if suffix not in SUFFIXES:
            raise InputError(f"a workload file must end in one of {', '.join(SUFFIXES)}")
        text = _read_text(path)
        rows = _document_rows(text, suffix) if suffix in (".toml", ".json") else _csv_rows(text)
        for row in rows:
            if len(named) == limits.WORKLOAD_ROWS:
                raise InputError(f"it has more than {limits.WORKLOAD_ROWS} operators")
            named.append(_row_operator(row))
        if not named:
            raise InputError("it has no operators")
    return named


class _LocatedError(InputError):
    """This error's message already starts with a location, such as "row 3"."""


@contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    """Put a location before the message of any input error. Nested uses give "file, row 3, column 'm': ..."."""
    try:
        yield
    except _LocatedError as error:
        raise _LocatedError(f"{location}, {error}") from None
    except fields.FieldError as error:
        raise _LocatedError(f"{location}, column {error.field!r}: {error}") from None
    except InputError as error:
        raise _LocatedError(f"{location}: {error}") from None


def _row_operator(row: _Row) -> tuple[str | None, Operator]:
    """Check a row, and return its name and its operator."""
    with _locate_errors(row.location):
        names = _field_names([heading for heading, _ in row.cells])
        name, op = fields.named_operator({name: value for name, (_, value) in zip(names, row.cells, strict=True)})
        if name and len(name) > limits.NAME_CHARACTERS:
            raise fields.FieldError("name", f"it is longer than {limits.NAME_CHARACTERS} characters")
        if name and re.fullmatch(r"(grand |sub)?totals?:?", name, re.IGNORECASE):
            raise fields.FieldError("name", f"{name!r} looks like a row of sums; remove it, or rename it")
        refuse_oversized(op)
    return name, op


def _field_names(headings: Sequence[str]) -> list[str]:
    """Return the field that each heading names, or "" for a blank heading. A field may occur only once."""
    names: list[str] = []
    for number, heading in enumerate(headings, 1):
        with _locate_errors(f"column {number}"):
            name = fields.known_field(heading) if heading.strip() else ""
            if name and name in names:
                raise InputError(f"{name!r} is given twice")
            names.append(name)
    return names


def _read_text(path: Path) -> str:
    """Read and decode a file of limited size, and normalise its line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.WORKLOAD_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it ({error.strerror})") from None
    if len(data) > limits.WORKLOAD_BYTES:
        raise InputError(f"it is larger than {limits.WORKLOAD_BYTES >> 20} MiB")
    # Spreadsheets save "Unicode text" as UTF-16, and plain CSV in Windows' own code page.
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            # Some programs write a second byte-order mark, or end a file with Ctrl-Z.
            return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    raise InputError("it is not text; save it as UTF-8")


def _csv_rows(text: str) -> Iterator[_Row]:
    """Yield the rows under the header, but for blank rows, comments and repeats of the header."""
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter = _find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        with _locate_errors(f"row {start + 1}"):
            names = _field_names(next(reader))
        lines_read = reader.line_num
        for cells in reader:
            location = f"row {start + lines_read + 1}"
            lines_read = reader.line_num
            # A quote that is never closed would swallow the rows after it.
            quoted_lines = [line for cell in cells if "\n" in cell for line in cell.split("\n")]
            if any(_looks_like_data(line.split(delimiter)) for line in quoted_lines):
                raise _LocatedError(f"{location}: a quote is opened here and not closed")
            is_blank = not any(cell.strip() for cell in cells)
            if is_blank or _is_comment(cells, names) or [fields.field_name(cell) for cell in cells] == names:
                continue
            for number, cell in enumerate(cells, 1):
                if cell.strip() and (number > len(names) or not names[number - 1]):
                    raise _LocatedError(f"{location}, column {number}: {cell.strip()[:40]!r} stands under no heading")
            yield _Row(location, [(name, cell) for name, cell in zip(names, cells, strict=False) if name])
    except csv.Error as error:
        raise _LocatedError(f"row {start + reader.line_num}: {error}") from None


def _is_comment(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Tell whether a row is a comment. A comment starts with #, unless that begins a name such as "#1"."""
    return cells[0].lstrip().startswith("#") and not (names[0] == "name" and re.match(r"\s*#\d", cells[0]))


def _looks_like_data(cells: Sequence[str]) -> bool:
    """Tell whether the cells could be a row of data, which holds at least three numbers."""
    return sum(bool(re.fullmatch(r'[\s"]*\d[\d.,|]*[\s"]*', cell)) for cell in cells) >= 3


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """Return the index of the header's line, and the delimiter.

    The header is the line before any data that names the most fields, and at least two. Lines above it are a title.
    """
    most_fields, header = 1, None
    for index, line in enumerate(lines[:100]):
        if line.lstrip().startswith("#"):
            continue
        splits = {delimiter: [cell.strip(' "\n') for cell in line.split(delimiter)] for delimiter in ",;\t|"}
        if any(map(_looks_like_data, splits.values())):
            if header is None:
                raise _LocatedError(f"row {index + 1}: this row of numbers has no header above it, such as name,m,n,k")
            break
        for delimiter, cells in splits.items():
            field_count = len({fields.field_name(cell) for cell in cells} & set(fields.FIELDS))
            if field_count > most_fields:
                most_fields, header = field_count, (index, delimiter)
    if header is None:
        raise InputError("it has no header row, such as name,m,n,k")
    return header


def _document_rows(text: str, suffix: str) -> Iterator[_Row]:
    """Yield a row for each entry of a TOML or JSON document.

    The document is a single entry, a list of entries, or a table of entries by their names. The list or the table may
    stand under one key, beside a title.
    """
    limits.refuse_deep(text)
    # In TOML, the dots of a key nest tables too.
    if suffix == ".toml" and re.search(rf"^(?:[^\n.=#]*+\.){{{limits.NESTING}}}", text, re.MULTILINE):
        raise InputError(f"it is nested more than {limits.NESTING} levels deep")
    try:
        # Decimals stay text, so that 1.000 is as ambiguous here as in a CSV.
        if suffix == ".toml":
            document = tomllib.loads(text, parse_float=str)
        else:
            document = json.loads(text, parse_float=str, object_pairs_hook=_without_duplicate_keys)
    except (RecursionError, ValueError) as error:
        raise InputError(f"it is not valid {suffix[1:].upper()}: {error}") from None
    if isinstance(document, dict):
        content = [value for key, value in document.items() if key.lower() != "title" or not isinstance(value, str)]
        if len(content) == 1 and (isinstance(content[0], list) or _holds_entries(content[0])):
            document = content[0]
    entries: list[tuple[str, str | None, object]]
    if isinstance(document, list):
        entries = [(f"entry {number}", None, entry) for number, entry in enumerate(document, 1)]
    elif _holds_entries(document):
        entries = [(f"entry {name!r}", name, entry) for name, entry in document.items()]
    else:
        entries = [("entry 1", None, document)]
    for location, name, entry in entries:
        if not isinstance(entry, dict) or not all(heading.strip() for heading in entry):
            raise _LocatedError(f"{location}: expected named fields such as m, n and k, not {str(entry)[:40]!r}")
        implied_name = [("name", name)] if name and "name" not in map(fields.field_name, entry) else []
        yield _Row(location, [*entry.items(), *implied_name])


def _holds_entries(value: object) -> bool:
    """Tell whether the value is a table of entries by their names."""
    return isinstance(value, dict) and all(isinstance(entry, dict) for entry in value.values())


def _without_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Make a JSON object's dictionary. On its own, `json` would silently keep the last value of a repeated key."""
    entries: dict[str, object] = {}
    for name, value in pairs:
        if name in entries:
            raise ValueError(f"{name!r} is given twice")
        entries[name] = value
    return entries
