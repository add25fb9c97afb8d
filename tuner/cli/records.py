"""`tilewright records`: inspect a record database."""

import typer

from tilewright.cli.options import DEFAULT_DB, Db, Format, OutputFormat
from tilewright.records import Database, output

app = typer.Typer(help="Inspect a record database.", no_args_is_help=True, rich_markup_mode=None)


@app.command("list")
def list_records(db: Db = DEFAULT_DB, output_format: OutputFormat = Format.table) -> None:
    """Every record, oldest first."""
    with Database(db) as database:
        output.write(({"id": record.id, **record.to_dict()} for record in database.records()), output_format)
