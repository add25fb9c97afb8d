"""The command line. Commands import what they need when they run, so that the others start at once."""

import io
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tilewright.cli import generating, graph, models, packs, records
from tilewright.cli.options import DEFAULT_DB, Db, Format, OutputFormat, Ray, Target, Threads, Weights, Where, grouped
from tilewright.errors import Error, InputError
from tilewright.records import output, text

app = typer.Typer(
    help="Find the fastest correct kernel for a tensor operator, and keep what was learned.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(records.app, name="records")


@app.command()
@grouped
def tune(
    target: Target,
    db: Db = DEFAULT_DB,
    trials: Annotated[
        int | None, Option(help="The total for each operator in the database. Default: up to 64.")
    ] = None,
    time_limit: Annotated[float | None, Option(help="Seconds for the whole run.")] = None,
    threads: Threads = None,
    seed: int = 0,
    inputs: Annotated[str, Option(help="Time on normal, uniform, integers, zeros or ones.")] = "normal",
    weights: Weights = "auto",
    timeout: Annotated[float | None, Option(help="Seconds after which a candidate counts as hung.")] = None,
    ray: Ray = None,
    where: Where = "cpu",
    pack: Annotated[Path | None, Option(metavar="DIR", help="Measure nothing, and write the candidates here.")] = None,
) -> None:
    """Tune operators. A second run resumes the first."""
    from tilewright.search import display, tuning
    from tilewright.search.options import Options

    options = Options(trials, time_limit, threads, seed, inputs, weights, timeout, progress=True, ray=ray, target=where)
    if pack is not None:
        return packs.write(target.operators(), pack, db, options)
    try:
        results = tuning.tune_named(target.operators(), db, options)
    except KeyboardInterrupt:
        raise Error(f"interrupted; all that was measured is in {db}, and the same command resumes") from None
    display.print_summary(results, stderr=False)


app.command("tune-model")(models.tune_model)
app.command()(models.build)
app.command()(graph.graph)
app.command("bench-model")(models.bench_model)
app.command()(generating.generate)
app.command()(packs.measure)


@app.command()
@grouped
def bench(
    target: Target,
    db: Db = DEFAULT_DB,
    threads: Threads = None,
    peers: Annotated[
        str, Option(help="Any of these, and inductor.")
    ] = "torch,mkl,onednn,onnxruntime,fbgemm,onnxruntime_dynamic,torch_bsr,torch_dense,scipy,torch_int4,bitblas",
    rounds: Annotated[int, Option(min=2, max=10**6)] = 30,
    weights: Weights = "auto",
    output_format: OutputFormat = Format.table,
    where: Where = "cpu",
) -> None:
    """Time tuned kernels beside other libraries. With no target, all that the database has."""
    named = target.operators(db, where)
    from tilewright.benchmark import comparison

    rows = comparison.bench(named, db, threads, [peer.strip() for peer in peers.split(",")], weights, rounds, where)
    output.write(rows, output_format, comparison.for_people)


@app.command()
@grouped
def export(
    target: Target,
    folder: Annotated[Path, Option("--output", "-o", help="The bundle's folder.")] = Path("kernels"),
    db: Db = DEFAULT_DB,
    threads: Threads = None,
    where: Where = "cpu",
) -> None:
    """Write a bundle for hosts with no compiler. With no target, all that the database has."""
    from tilewright.serving import exporting

    ops = {op: None for _, op in target.operators(db, where)}
    exporting.export(list(ops), folder, db, threads=threads, target=where)
    print(f"{text.printable(folder)}: {text.count(len(ops), 'operator')} exported")


@app.command()
def doctor(where: Where = "cpu") -> None:
    """Show what was detected, and build and check one kernel."""
    from tilewright.cli import diagnosis

    diagnosis.run(where)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks a name's letters
    warnings.formatwarning = lambda message, *_, **__: f"tilewright: warning: {text.printable_lines(message)}\n"
    try:
        app()
    except Error as error:
        print(f"tilewright: {text.printable_lines(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:  # standard output is a full disk, or the like
        print(f"tilewright: {text.printable(error)}", file=sys.stderr, flush=True)
        os._exit(1)
