"""Writes rows to standard output as a table, as JSON or as CSV."""

from __future__ import annotations

import csv
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilewright.records import text

# A row is a JSON object, whose fields depend on the command.
Row = Mapping[str, Any]

# A table is aligned in blocks of this many rows, each under its own header.
_BLOCK = 5000


def write(rows: Iterable[Row], form: str, for_people: Callable[[Row], Row] = dict) -> None:
    """Print rows as "json", "csv" or a table. `for_people` turns a row of exact values into a shorter table row."""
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
    """Print a single row. In JSON it is an object, not a list of one."""
    if form == "json":
        print(json.dumps(row, indent=1))
    else:
        write([row], form)


def _cell(value: object) -> object:
    """Return the value as it is written in a CSV file."""
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet would run these as formulas. A leading apostrophe tells it that the cell is text.
    value = text.printable(value)
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
