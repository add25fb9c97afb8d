"""The `records` commands inspect, compare, exchange and maintain record databases."""

import itertools
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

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

_DEFAULT_TABLE_ROWS = 300


@dataclass(frozen=True)
class Filters:
    """These options, which every `records` command takes, choose the records that it works on."""

    operator: Annotated[
        str | None, Option("--operator", "--op", help="Keep one family of operators, such as linear.")
    ] = None
    shape: Annotated[str | None, Option(help="Keep operators with these extents, as in m=1,k=768 or MxNxK.")] = None
    dtype: Annotated[str | None, Option(help="Keep operators of this dtype.")] = None
    hardware: Annotated[str | None, Option(help="Keep machines whose model or instruction set contains this text.")] = (
        None
    )
    threads: Annotated[int | None, Option(help="Keep records that were timed on this many threads.")] = None
    status: Annotated[
        str | None, Option(help="Keep one status: ok, build_error, wrong, crash, timeout, or failed for all but ok.")
    ] = None
    stage: Annotated[str | None, Option(help="Keep one stage of the search: trial or final.")] = None
    run: Annotated[str | None, Option(help="Keep the run whose id starts with this text.")] = None
    name: Annotated[str | None, Option(help="Keep operators whose name contains this text.")] = None

    @property
    def where(self) -> Filter:
        """The filter that the options describe, with their spelling normalised."""
        conditions = dict(vars(self))
        for name in ("operator", "status", "stage"):
            if conditions[name]:
                conditions[name] = conditions[name].lower()
        if self.shape:
            conditions["shape"] = _parse_shape(self.shape)
        if self.dtype:
            conditions["dtype"] = fields.dtype_name(self.dtype)
        return Filter(**conditions)


def _parse_shape(shape: str) -> dict[str, int]:
    """Return the extents by name that a value of --shape gives."""
    compact = shape.lower().replace(" ", "")
    if extents := re.fullmatch(r"(\d{1,18})[x×,](\d{1,18})[x×,](\d{1,18})", compact):
        return dict(zip("mnk", map(int, extents.groups()), strict=True))
    if re.fullmatch(r"\w+=\d{1,18}(,\w+=\d{1,18})*", compact):
        return {name: int(value) for name, value in (pair.split("=") for pair in compact.split(","))}
    raise InputError(f"--shape must look like m=1,k=768 or 1x2304x768, not {shape!r}")


def _row(record: Record) -> output.Row:
    return {**views.record_row(record), **_version_flags(record)}


def _version_flags(record: Record | None) -> dict[str, bool]:
    """Return the columns that say whether a record is from an older or a newer release's version of its kernel."""
    if record is None:
        return {"stale": False, "newer": False}
    return {"stale": history.is_stale(record), "newer": history.is_newer(record)}


def _write_records(matches: Iterable[Record], output_format: Format, limit: int | None) -> None:
    """Print at most `limit` records, and say so if there are more. A limit of 0 prints them all."""
    if limit is None and output_format == Format.table:
        limit = _DEFAULT_TABLE_ROWS
    remaining = iter(matches)
    output.write(map(_row, itertools.islice(remaining, limit or None)), output_format, views.short_record)
    if next(remaining, None):
        print(f"there are more than these {limit}: add a filter, or --limit 0 for all", file=sys.stderr)


Limit = Annotated[
    int | None,
    Option(min=0, max=2**62, help=f"The most rows to print, or 0 for all. Default: {_DEFAULT_TABLE_ROWS} in a table."),
]
Model = Annotated[str | None, Option(help="Show where the time goes in the tuned model whose name contains this text.")]


def _write_models(models: list[Breakdown], output_format: Format, limit: int | None) -> None:
    """Print where each model's time goes, with at most `limit` parts of each."""
    if limit is None and output_format == Format.table:
        limit = _DEFAULT_TABLE_ROWS
    tables = [
        [{**model_views.part_row(model, part), **_version_flags(part.record)} for part in model.parts[: limit or None]]
        for model in models
    ]
    if output_format == Format.table:
        for index, (model, rows) in enumerate(zip(models, tables, strict=True)):
            _print_model(index, model_views.summary(model), list(map(model_views.short_part, rows)))
            for line in model_views.reasons(rows):
                print()
                columns.print_paragraph(line)
    else:
        output.write(itertools.chain(*tables), output_format)
    if limit and any(len(model.parts) > limit for model in models):
        print(f"there are more than these {limit}: add a filter, or --limit 0 for all", file=sys.stderr)


def _print_model(index: int, summary: list[str], rows: Sequence[output.Row]) -> None:
    """Print a model's summary and its table. An empty line parts it from the model before."""
    if index > 0:
        columns.print_paragraph("")
    for line in [*summary, ""]:
        columns.print_paragraph(line)
    columns.print_table(rows, model_views.LAYOUT)
    if not rows:
        print("nothing to show", file=sys.stderr)


@app.command("list")
@grouped
def list_records(
    filters: Filters, db: Db = DEFAULT_DB, output_format: OutputFormat = Format.table, limit: Limit = None
) -> None:
    """List every trial and final timing, search by search."""
    with Store(db) as database:
        _write_records(database.records(filters.where), output_format, limit)


@app.command()
@grouped
def best(
    filters: Filters,
    db: Db = DEFAULT_DB,
    output_format: OutputFormat = Format.table,
    limit: Limit = None,
    model: Model = None,
) -> None:
    """List the best record of each operator, machine and thread count."""
    with Store(db) as database:
        if model is None:
            _write_records(database.best(filters.where), output_format, limit)
        else:
            _write_models(breakdowns(database, model, filters.where), output_format, limit)


@app.command()
@grouped
def show(
    filters: Filters,
    record_id: Annotated[str | None, Argument(metavar="[ID]", help="A record's id, or the start of it.")] = None,
    db: Db = DEFAULT_DB,
    output_format: OutputFormat = Format.table,
    definition: Annotated[bool, Option("--definition", help="Add the operator's TE definition.")] = False,
    tir: Annotated[bool, Option("--tir", help="Add the kernel's TIR.")] = False,
    asm: Annotated[bool, Option("--asm", help="Add the kernel's assembly, or its CUDA source.")] = False,
    reproduce: Annotated[bool, Option("--reproduce", help="Build, check and time the record's kernel again.")] = False,
) -> None:
    """Show one record in full. If no id is given, the filters must leave exactly one best record."""
    from tilewright.serving import inspection

    with Store(db) as database:
        record = database.get(record_id) if record_id is not None else _only_match(database, filters.where)
        rivals = database.final_round(record)
    if reproduce:
        print(inspection.reproduce(record))
        return
    row = _row(record)
    wanted = {"definition": definition, "tir": tir, "asm": asm}
    sources = {name: inspection.kernel_source(record, name) for name, is_wanted in wanted.items() if is_wanted}
    command, analysis = None, inspection.analysis(record)
    if record.status != "ok":
        command = shlex.join(["tilewright", "records", "show", record.id, f"--db={db.absolute()}", "--reproduce"])
    if output_format != Format.table:
        output.write_one(
            {
                **row,
                "final_round": [rival.id for rival in rivals],
                "reproduce": command,
                "analysis": analysis,
                **sources,
            },
            output_format,
        )
        return
    stale_note = "its times are of an older release's code; tune again" if row["stale"] else None
    for name, value in {**views.details(record), "stale": stale_note, "reproduce": command}.items():
        if value is not None:
            print(f"{name:<10} {text.printable(value)}")
    if rivals:
        print("\nIts final round, timed side by side:")
        text.print_table([views.rival_row(rival, record) for rival in rivals])
    for title, body in {"analysis": analysis, "log": record.log, **sources}.items():
        if body:
            print(f"\n{title}:\n{text.printable_lines(body)}")


def _only_match(database: Store, where: Filter) -> Record:
    """Return the one record that the filter leaves: among the best ones, unless it asks for failures or trials."""
    among_best = where.status in (None, "ok") and where.stage != "trial"
    matches = list(itertools.islice(database.best(where) if among_best else database.records(where), 2))
    if len(matches) != 1:
        problem = "several records match" if matches else "no record matches"
        raise InputError(f"{problem}; give an id from `records list`")
    return matches[0]


def _database_and_run(argument: str, db: Path) -> tuple[Path, str | None]:
    """Resolve an argument of `diff`. A plain word that names no file is the id of a run in `db`."""
    if re.fullmatch(r"[\w-]+", argument) and not Path(argument).exists():
        return db, argument
    return Path(argument), None


@app.command()
@grouped
def diff(
    old: Annotated[str, Argument(help="The baseline: a database, or the id of a run in --db.")],
    new: Annotated[str, Argument(help="The database or the run to compare with the baseline.")],
    filters: Filters,
    db: Db = DEFAULT_DB,
    output_format: OutputFormat = Format.table,
    threshold: Annotated[float, Option(help="A change below this fraction always counts as noise; 0.05 is 5%.")] = 0.05,
    fail_on_regression: Annotated[
        bool,
        Option("--fail-on-regression", help="Exit with 1 if a kernel got slower or broke, or nothing was compared."),
    ] = False,
    model: Model = None,
) -> None:
    """Compare the best records of two databases or runs, and tell regressions from noise."""
    old_db, old_run = _database_and_run(old, db)
    new_db, new_run = _database_and_run(new, db)
    where = filters.where
    differences = records.diff(
        old_db, new_db, where, old_run=old_run, new_run=new_run, threshold=threshold, model=model
    )
    if model is None:
        output.write(map(views.difference_row, differences), output_format, views.short_difference)
    elif output_format != Format.table:
        output.write(map(model_views.difference_row, differences), output_format)
    else:
        model_pairs = comparison.model_sides(old_db, new_db, where, old_run, new_run, model)
        for index, (before, after) in enumerate(model_pairs):
            rows = [
                model_views.short_difference(model_views.difference_row(difference))
                for difference in differences
                if (difference.key.hardware, difference.key.threads) == (after.hardware, after.threads)
            ]
            _print_model(index, model_views.summary_of_change(before, after), rows)
    if fail_on_regression:
        if regressions := sum(difference.regression for difference in differences):
            raise Error(text.count(regressions, "regression"))
        if not any(difference.ratio for difference in differences):
            raise Error("the two sides have no operator, machine and thread count in common, so nothing was compared")


@app.command()
@grouped
def report(
    filters: Filters,
    file: Annotated[Path, Option("--output", "-o", help="The HTML file to write.")] = Path("report.html"),
    db: Db = DEFAULT_DB,
    model: Model = None,
) -> None:
    """Write a report on the records, as one HTML page that works offline."""
    records.report(db, file, filters.where, model=model)
    print(text.printable(file))


@app.command()
@grouped
def export(
    filters: Filters,
    file: Annotated[Path | None, Option("--output", "-o", help="The file to write. Default: standard output.")] = None,
    db: Db = DEFAULT_DB,
) -> None:
    """Write records as JSON Lines."""
    records.export_records(db, file if file and str(file) != "-" else sys.stdout, filters.where)


@app.command("import")
@grouped
def import_files(
    files: Annotated[
        list[Path], Argument(help="Files that records export wrote, or - for standard input.", readable=False)
    ],
    filters: Filters,
    db: Db = DEFAULT_DB,
    output_format: OutputFormat = Format.table,
) -> None:
    """Add exported records. If any line is bad, nothing changes."""
    output.write_one({"added": records.import_records(files, db, filters.where)}, output_format)


@app.command()
@grouped
def merge(
    sources: Annotated[
        list[Path], Argument(help="The databases to take records from. They are only read.", readable=False)
    ],
    filters: Filters,
    db: Db = DEFAULT_DB,
    output_format: OutputFormat = Format.table,
) -> None:
    """Add the records of other databases to --db."""
    output.write_one({"added": records.merge(sources, db, filters.where)}, output_format)


@app.command()
@grouped
def prune(
    filters: Filters,
    db: Db = DEFAULT_DB,
    output_format: OutputFormat = Format.table,
    keep: Annotated[int, Option(help="The number of each operator's fastest trials to keep.")] = DEFAULT_KEEP,
    older_than: Annotated[float, Option(help="Drop only records older than this many days.")] = 0,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be dropped, and change nothing.")] = False,
) -> None:
    """Drop matching records, but never a best one. Dropped trials no longer count towards --trials."""
    pruned = records.prune(db, filters.where, keep=keep, older_than=older_than, dry_run=dry_run)
    rows = ({**views.key_row(outcome.key), "dropped": outcome.dropped, "kept": outcome.kept} for outcome in pruned)
    output.write(
        rows, output_format, lambda row: {**views.short_key(row), "dropped": row["dropped"], "kept": row["kept"]}
    )
    total = text.count(sum(outcome.dropped for outcome in pruned), "record")
    print(f"dry run: {total} would be dropped" if dry_run else f"{total} dropped", file=sys.stderr)


@app.command()
@grouped
def check(filters: Filters, db: Db = DEFAULT_DB, output_format: OutputFormat = Format.table) -> None:
    """Verify the whole database, and list stale and unusable records. Exit with 1 if it is damaged."""
    from tilewright.serving.inspection import check_records

    findings = check_records(db, filters.where)
    if not findings and output_format == Format.table:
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
    output.write(rows, output_format)
    if any(finding.kind == "damaged" for finding in findings):
        raise Error(f"{db} is damaged; it was left as it is")
