"""Workload files. All of a file is read and checked before anything is tuned."""

from __future__ import annotations

import codecs
import csv
import functools
import io
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import InputError
from tilewright.measure.bench import refuse_oversized
from tilewright.records import limits
from tilewright.search_space.operators.base import Operator
from tilewright.workloads import fields

SUFFIXES = (".csv", ".tsv", ".txt", ".toml", ".json")


@dataclass(frozen=True)
class _Row:
    place: str  # as in "row 3"
    cells: Sequence[tuple[str, Any]]  # heading and value


def read(path: Path) -> list[tuple[str | None, Operator]]:
    """The operators in a CSV, TOML or JSON file, with their names."""
    suffix = path.suffix.lower()
    named: list[tuple[str | None, Operator]] = []
    with _at(str(path)):
        if suffix not in SUFFIXES:
            raise InputError(f"a workload file must end in one of {', '.join(SUFFIXES)}")
        text = _text(path)
        for row in _entries(text, suffix) if suffix in (".toml", ".json") else _csv_rows(text):
            if len(named) == limits.WORKLOAD_ROWS:
                raise InputError(f"it has more than {limits.WORKLOAD_ROWS} operators")
            named.append(_operator(row))
        if not named:
            raise InputError("it has no operators")
    return named


class _Located(InputError):
    """An error whose message already starts with a place."""


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except _Located as error:
        raise _Located(f"{place}, {error}") from None
    except fields.FieldError as error:
        raise _Located(f"{place}, column {error.field!r}: {error}") from None
    except InputError as error:
        raise _Located(f"{place}: {error}") from None


def _operator(row: _Row) -> tuple[str | None, Operator]:
    with _at(row.place):
        names = _field_names([heading for heading, _ in row.cells])
        name, op = fields.named_operator({name: value for name, (_, value) in zip(names, row.cells, strict=True)})
        if name and len(name) > limits.NAME_CHARACTERS:
            raise fields.FieldError("name", f"it is longer than {limits.NAME_CHARACTERS} characters")
        if name and re.fullmatch(r"(grand |sub)?totals?:?", name, re.IGNORECASE):
            raise fields.FieldError("name", f"{name!r} looks like a row of sums; remove it, or rename it")
        refuse_oversized(op)
    return name, op


def _field_names(headings: Sequence[str]) -> list[str]:
    names: list[str] = []
    for number, heading in enumerate(headings, 1):
        with _at(f"column {number}"):
            if (name := heading.strip() and fields.known_field(heading)) and name in names:
                raise InputError(f"{name!r} is given twice")
            names.append(name)
    return names


def _text(path: Path) -> str:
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
            if "\0" not in (text := data.decode(encoding)):
                return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeError:
            continue
    raise InputError("it is not text; save it as UTF-8")


def _csv_rows(text: str) -> Iterator[_Row]:
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter = _header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        with _at(f"row {start + 1}"):
            names = _field_names(next(reader))
        last = reader.line_num
        for cells in reader:
            # A quote that is never closed would swallow the rows after it.
            place, last = f"row {start + last + 1}", reader.line_num
            if any(_has_numbers(line.split(delimiter)) for c in cells if "\n" in c for line in c.split("\n")):
                raise _Located(f"{place}: a quote is opened here and not closed")
            filled = [cell.strip() for cell in cells if cell.strip()]
            if not filled or _is_remark(cells, names) or [fields.field_name(cell) for cell in cells] == names:
                continue
            for number, cell in enumerate(cells, 1):
                if cell.strip() and (number > len(names) or not names[number - 1]):
                    raise _Located(f"{place}, column {number}: {cell.strip()[:40]!r} stands under no heading")
            yield _Row(place, [(name, cell) for name, cell in zip(names, cells, strict=False) if name])
    except csv.Error as error:
        raise _Located(f"row {start + reader.line_num}: {error}") from None


def _is_remark(cells: Sequence[str], names: Sequence[str]) -> bool:
    """A line that starts with #, unless that is a name such as "#1"."""
    return cells[0].lstrip().startswith("#") and not (names[0] == "name" and re.match(r"\s*#\d", cells[0]))


def _has_numbers(cells: Sequence[str]) -> bool:
    """Whether these could be a row of data."""
    return sum(bool(re.fullmatch(r'[\s"]*\d[\d.,|]*[\s"]*', cell)) for cell in cells) >= 3


def _header(lines: Sequence[str]) -> tuple[int, str]:
    """The line and delimiter that name the most fields before any data. What stands above is a title."""
    most, found = 1, None
    for number, line in enumerate(lines[:100]):
        if line.lstrip().startswith("#"):
            continue
        splits = {mark: [cell.strip(' "\n') for cell in line.split(mark)] for mark in ",;\t|"}
        if any(map(_has_numbers, splits.values())):
            if found is None:
                raise _Located(f"row {number + 1}: this row of numbers has no header above it, such as name,m,n,k")
            break
        for mark, cells in splits.items():
            if (known := len({*map(fields.field_name, cells)} & {*fields.FIELDS})) > most:
                most, found = known, (number, mark)
    if found is None:
        raise InputError("it has no header row, such as name,m,n,k")
    return found


def _entries(text: str, suffix: str) -> Iterator[_Row]:
    """A list of entries or entries keyed by their names, bare or under one key; or one entry."""
    limits.refuse_deep(text)
    if suffix == ".toml" and re.search(rf"^(?:[^\n.=#]*+\.){{{limits.NESTING}}}", text, re.MULTILINE):
        raise InputError(f"it is nested more than {limits.NESTING} levels deep")
    try:
        # Decimals stay text, so that 1.000 is as ambiguous here as in a CSV.
        parse: Any = tomllib.loads if suffix == ".toml" else functools.partial(json.loads, object_pairs_hook=_unique)
        document = parse(text, parse_float=str)
    except (RecursionError, ValueError) as error:
        raise InputError(f"it is not valid {suffix[1:].upper()}: {error}") from None
    if isinstance(document, dict):
        content = [value for key, value in document.items() if key.lower() != "title" or not isinstance(value, str)]
        if len(content) == 1 and (isinstance(content[0], list) or _holds_entries(content[0])):
            document = content[0]
    entries: list[tuple[str, str | None, Any]]
    if isinstance(document, list):
        entries = [(f"entry {number}", None, entry) for number, entry in enumerate(document, 1)]
    elif _holds_entries(document):
        entries = [(f"entry {name!r}", name, entry) for name, entry in document.items()]
    else:
        entries = [("entry 1", None, document)]
    for place, name, entry in entries:
        if not isinstance(entry, dict) or not all(heading.strip() for heading in entry):
            raise _Located(f"{place}: expected named fields such as m, n and k, not {str(entry)[:40]!r}")
        implied = [("name", name)] if name and "name" not in map(fields.field_name, entry) else []
        yield _Row(place, [*entry.items(), *implied])


def _holds_entries(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(entry, dict) for entry in value.values())


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, value in pairs:
        if name in entries:
            raise ValueError(f"{name!r} is given twice")
        entries[name] = value
    return entries
