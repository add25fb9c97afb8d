"""Where results go: rows on standard output as a table, JSON or CSV, and whole files."""

from __future__ import annotations

import contextlib
import csv
import itertools
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

from tilewright import temporary
from tilewright.errors import Error, InputError
from tilewright.records import text
from tilewright.records.store.connection import is_sqlite, path_of

Row = Mapping[str, Any]

# A table is aligned in blocks of this many rows, each under its own header.
_BLOCK = 5000


def write(rows: Iterable[Row], form: str, for_people: Callable[[Row], Row] = dict) -> None:
    """`for_people` turns a row of exact values into the table's shorter one."""
    rows = iter(rows)
    if form == "json":
        separator = "["
        for row in rows:
            sys.stdout.write(f"{separator}\n{json.dumps(row)}")
            separator = ","
        print("[]" if separator == "[" else "\n]")
    elif form == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        for number, row in enumerate(rows):
            if number == 0:
                writer.writerow(row)
            writer.writerow(map(_cell, row.values()))
    else:
        shown = False
        while block := [for_people(row) for row in itertools.islice(rows, _BLOCK)]:
            text.print_table(block)
            shown = True
        if not shown:
            print("nothing to show", file=sys.stderr)


def write_one(row: Row, form: str) -> None:
    if form == "json":
        print(json.dumps(row, indent=1))
    else:
        write([row], form)


@contextlib.contextmanager
def replacing(output: str | os.PathLike[str]) -> Iterator[IO[str]]:
    """A stream whose content replaces the file only once it is whole. It never replaces a database."""
    path = path_of("output", output)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder is missing"))
    try:
        if (path.exists() and not path.is_file()) or str(path).startswith(("/dev/std", "/dev/fd/")):
            with path.open("a", encoding="utf-8") as stream:  # a pipe, a device, or what the shell has opened
                yield stream
            return
        if path.exists() and is_sqlite(path):
            raise InputError(f"{path} is a database; it was left as it is")
        with temporary.replacing(path.resolve()) as draft:
            with draft.open("w", encoding="utf-8") as stream:
                yield stream
            if path.exists():
                shutil.copymode(path, draft)
    except OSError as error:
        raise Error(f"cannot write {path} ({error.strerror})") from None


def _cell(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet would run these as formulas. The apostrophe is its own mark for text.
    value = text.printable(value)
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
