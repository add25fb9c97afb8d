"""`tilewright records`: inspect, compare, exchange and maintain record databases."""

import itertools
import re
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tilewright import records
from tilewright.cli.options import DEFAULT_DB, Db, Format, OutputFormat, grouped
from tilewright.errors import Error, InputError
from tilewright.ops import history
from tilewright.records import Filter, Record, output, text
from tilewright.records.record import describe
from tilewright.records.reports import columns, comparison, model_views, views
from tilewright.records.reports.breakdown import Breakdown, breakdowns
from tilewright.records.store.maintenance import DEFAULT_KEEP
from tilewright.records.store.store import Store
from tilewright.workloads import fields

app = typer.Typer(help="Inspect, compare and exchange tuning records.", no_args_is_help=True, rich_markup_mode=None)

_TABLE_ROWS = 300


@dataclass(frozen=True)
class Filters:
    operator: Annotated[str | None, Option("--operator", "--op", help="A family, such as linear.")] = None
    shape: Annotated[str | None, Option(help="Extents such as m=1,k=768, or MxNxK.")] = None
    dtype: str | None = None
    hardware: Annotated[str | None, Option(help="Part of the CPU's model or instruction set.")] = None
    threads: int | None = None
    status: Annotated[str | None, Option(help="ok, failed, build_error, wrong, crash or timeout.")] = None
    stage: Annotated[str | None, Option(help="trial or final.")] = None
    run: Annotated[str | None, Option(help="The start of a run's id.")] = None
    name: Annotated[str | None, Option(help="Part of the name.")] = None

    @property
    def where(self) -> Filter:
        lowered = {name: (value := getattr(self, name)) and value.lower() for name in ("operator", "status", "stage")}
        parsed = {"shape": self.shape and _shape(self.shape), "dtype": self.dtype and fields.dtype_name(self.dtype)}
        return Filter(**{**vars(self), **lowered, **parsed})


def _shape(given: str) -> dict[str, int]:
    compact = given.lower().replace(" ", "")
    if extents := re.fullmatch(r"(\d{1,18})[x×,](\d{1,18})[x×,](\d{1,18})", compact):
        return dict(zip("mnk", map(int, extents.groups()), strict=True))
    if re.fullmatch(r"\w+=\d{1,18}(,\w+=\d{1,18})*", compact):
        return {name: int(value) for name, value in (pair.split("=") for pair in compact.split(","))}
    raise InputError(f"--shape must look like m=1,k=768 or 1x2304x768, not {given!r}")


def _row(record: Record) -> dict[str, Any]:
    return {**views.record_row(record), **_age(record)}


def _age(record: Record | None) -> dict[str, bool]:
    if record is None:
        return {"stale": False, "newer": False}
    return {"stale": history.is_stale(record), "newer": history.is_newer(record)}


def _write(found: Iterable[Record], form: Format, limit: int | None) -> None:
    if limit is None and form == Format.table:
        limit = _TABLE_ROWS
    found = iter(found)
    output.write(map(_row, itertools.islice(found, limit or None)), form, views.short_record)
    if next(found, None):
        print(f"there are more than these {limit}: add a filter, or --limit 0 for all", file=sys.stderr)


Limit = Annotated[
    int | None, Option(min=0, max=2**62, help=f"Most rows; 0 for all. Default: {_TABLE_ROWS} in a table.")
]
Model = Annotated[str | None, Option(help="A tuned model's name, or a part of it: show where its time goes.")]


def _write_models(found: list[Breakdown], form: Format, limit: int | None) -> None:
    if limit is None and form == Format.table:
        limit = _TABLE_ROWS
    tables = [
        [{**model_views.part_row(model, part), **_age(part.record)} for part in model.parts[: limit or None]]
        for model in found
    ]
    if form == Format.table:
        for number, (model, rows) in enumerate(zip(found, tables, strict=True)):
            _print_model(number, model_views.summary(model), list(map(model_views.short_part, rows)))
            for line in model_views.reasons(rows):
                print()
                columns.print_paragraph(line)
    else:
        output.write(itertools.chain(*tables), form)
    if limit and any(len(model.parts) > limit for model in found):
        print(f"there are more than these {limit}: add a filter, or --limit 0 for all", file=sys.stderr)


def _print_model(number: int, summary: list[str], rows: list[dict[str, Any]]) -> None:
    for line in [""] * bool(number) + [*summary, ""]:
        columns.print_paragraph(line)
    columns.print_table(rows, model_views.LAYOUT)
    if not rows:
        print("nothing to show", file=sys.stderr)


@app.command("list")
@grouped
def list_records(filters: Filters, db: Db = DEFAULT_DB, form: OutputFormat = Format.table, limit: Limit = None) -> None:
    """Every trial and final timing, search by search."""
    with Store(db) as database:
        _write(database.records(filters.where), form, limit)


@app.command()
@grouped
def best(
    filters: Filters, db: Db = DEFAULT_DB, form: OutputFormat = Format.table, limit: Limit = None, model: Model = None
) -> None:
    """The best record of each operator, machine and thread count."""
    with Store(db) as database:
        if model is None:
            _write(database.best(filters.where), form, limit)
        else:
            _write_models(breakdowns(database, model, filters.where), form, limit)


@app.command()
@grouped
def show(
    filters: Filters,
    record_id: Annotated[str | None, Argument(metavar="[ID]", help="Its start is enough.")] = None,
    db: Db = DEFAULT_DB,
    form: OutputFormat = Format.table,
    definition: Annotated[bool, Option("--definition", help="Add the operator's TE definition.")] = False,
    tir: Annotated[bool, Option("--tir", help="Add the kernel's TIR.")] = False,
    asm: Annotated[bool, Option("--asm", help="Add the kernel's assembly, or its CUDA source.")] = False,
    reproduce: Annotated[bool, Option("--reproduce", help="Build, check and time it again.")] = False,
) -> None:
    """One record in full. With no id, the one best record that the filters leave."""
    from tilewright.serving import inspection

    with Store(db) as database:
        record = database.get(record_id) if record_id is not None else _only(database, filters.where)
        rivals = database.final_round(record)
    if reproduce:
        print(inspection.reproduce(record))
        return
    row = _row(record)
    wanted = {"definition": definition, "tir": tir, "asm": asm}
    sources = {name: inspection.kernel_source(record, name) for name, on in wanted.items() if on}
    command, analysis = None, inspection.analysis(record)
    if record.status != "ok":
        command = shlex.join(["tilewright", "records", "show", record.id, f"--db={db.absolute()}", "--reproduce"])
    if form != Format.table:
        output.write_one(
            {**row, "final_round": [r.id for r in rivals], "reproduce": command, "analysis": analysis, **sources}, form
        )
        return
    stale = "its times are of an older release's code; tune again" if row["stale"] else None
    for name, value in {**views.details(record), "stale": stale, "reproduce": command}.items():
        if value is not None:
            print(f"{name:<10} {text.printable(value)}")
    if rivals:
        print("\nIts final round, timed side by side:")
        text.print_table([views.rival_row(rival, record) for rival in rivals])
    for title, body in {"analysis": analysis, "log": record.log, **sources}.items():
        if body:
            print(f"\n{title}:\n{text.printable_lines(body)}")


def _only(database: Store, where: Filter) -> Record:
    about_best = where.status in (None, "ok") and where.stage != "trial"
    found = list(itertools.islice(database.best(where) if about_best else database.records(where), 2))
    if len(found) != 1:
        raise InputError(f"{'several records match' if found else 'no record matches'}; give an id from `records list`")
    return found[0]


@app.command()
@grouped
def diff(
    old: Annotated[str, Argument(help="A database, or the id of a run in --db.")],
    new: Annotated[str, Argument(help="Likewise.")],
    filters: Filters,
    db: Db = DEFAULT_DB,
    form: OutputFormat = Format.table,
    threshold: Annotated[float, Option(help="Smaller changes are always noise; 0.05 is 5%.")] = 0.05,
    fail_on_regression: Annotated[bool, Option("--fail-on-regression", help="Exit with 1 on one.")] = False,
    model: Model = None,
) -> None:
    """Compare the best records of two databases or runs, and tell regressions from noise."""
    (old_db, old_run), (new_db, new_run) = (
        (db, side) if re.fullmatch(r"[\w-]+", side) and not Path(side).exists() else (Path(side), None)
        for side in (old, new)
    )
    where = filters.where
    found = records.diff(old_db, new_db, where, old_run=old_run, new_run=new_run, threshold=threshold, model=model)
    if model is None:
        output.write(map(views.difference_row, found), form, views.short_difference)
    elif form != Format.table:
        output.write(map(model_views.difference_row, found), form)
    else:
        for number, (before, after) in enumerate(
            comparison.model_sides(old_db, new_db, where, old_run, new_run, model)
        ):
            own = (each for each in found if (each.key.hardware, each.key.threads) == (after.hardware, after.threads))
            rows = [model_views.short_difference(model_views.difference_row(each)) for each in own]
            _print_model(number, model_views.summary_of_change(before, after), rows)
    if fail_on_regression:
        if regressions := sum(difference.regression for difference in found):
            raise Error(text.count(regressions, "regression"))
        if not any(difference.ratio for difference in found):
            raise Error("the two sides have no operator, machine and thread count in common, so nothing was compared")


@app.command()
@grouped
def report(
    filters: Filters,
    file: Annotated[Path, Option("--output", "-o", help="The HTML file to write.")] = Path("report.html"),
    db: Db = DEFAULT_DB,
    model: Model = None,
) -> None:
    """Write one HTML page that works offline."""
    records.report(db, file, filters.where, model=model)
    print(text.printable(file))


@app.command()
@grouped
def export(
    filters: Filters,
    file: Annotated[Path | None, Option("--output", "-o", help="Default: standard output.")] = None,
    db: Db = DEFAULT_DB,
) -> None:
    """Write records as JSON Lines."""
    records.export_records(db, file if file and str(file) != "-" else sys.stdout, filters.where)


@app.command("import")
@grouped
def import_files(
    files: Annotated[list[Path], Argument(help="Exports; - is standard input.", readable=False)],
    filters: Filters,
    db: Db = DEFAULT_DB,
    form: OutputFormat = Format.table,
) -> None:
    """Add exported records. If any line is bad, nothing changes."""
    output.write_one({"added": records.import_records(files, db, filters.where)}, form)


@app.command()
@grouped
def merge(
    sources: Annotated[list[Path], Argument(help="Databases, which are only read.", readable=False)],
    filters: Filters,
    db: Db = DEFAULT_DB,
    form: OutputFormat = Format.table,
) -> None:
    """Add the records of other databases to --db."""
    output.write_one({"added": records.merge(sources, db, filters.where)}, form)


@app.command()
@grouped
def prune(
    filters: Filters,
    db: Db = DEFAULT_DB,
    form: OutputFormat = Format.table,
    keep: Annotated[int, Option(help="The fastest trials of each operator that stay.")] = DEFAULT_KEEP,
    older_than: Annotated[float, Option(help="Drop only records older than this many days.")] = 0,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would go, and change nothing.")] = False,
) -> None:
    """Drop matching records, but never a best one. Dropped trials no longer count towards --trials."""
    pruned = records.prune(db, filters.where, keep=keep, older_than=older_than, dry_run=dry_run)
    rows = ({**views.key_row(each.key), "dropped": each.dropped, "kept": each.kept} for each in pruned)
    output.write(rows, form, lambda row: {**views.short_key(row), "dropped": row["dropped"], "kept": row["kept"]})
    total = text.count(sum(each.dropped for each in pruned), "record")
    print(f"dry run: {total} would be dropped" if dry_run else f"{total} dropped", file=sys.stderr)


@app.command()
@grouped
def check(filters: Filters, db: Db = DEFAULT_DB, form: OutputFormat = Format.table) -> None:
    """Verify the whole file, and list stale and unusable records. Damage makes it exit with 1."""
    from tilewright.serving.inspection import check_records

    findings = check_records(db, filters.where)
    if not findings and form == Format.table:
        print(f"{text.printable(db)} is intact, and no record is stale")
        return
    rows = (
        {
            "kind": finding.kind,
            "records": finding.count,
            "first": finding.record and finding.record.id,
            "run": finding.record and finding.record.run,
            "operator": finding.record and describe(finding.record.operator, finding.record.size),
            "reason": finding.reason,
        }
        for finding in findings
    )
    output.write(rows, form)
    if any(finding.kind == "damaged" for finding in findings):
        raise Error(f"{db} is damaged; it was left as it is")
