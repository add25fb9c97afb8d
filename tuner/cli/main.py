"""This module assembles the command line, and defines the commands `tune`, `bench`, `export` and `doctor`.

A command imports heavy modules only when it runs, so that `--help` and the other commands start at once.
"""

import io
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tilewright.cli import generation, graph, models, packs, records
from tilewright.cli.options import (
    DEFAULT_DB,
    Db,
    Format,
    OperatorSelection,
    OutputFormat,
    Ray,
    Seed,
    TargetDevice,
    Threads,
    Weights,
    grouped,
)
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
    selection: OperatorSelection,
    db: Db = DEFAULT_DB,
    trials: Annotated[
        int | None,
        Option(help="The candidates to try for each operator, counting those in the database. Default: up to 64."),
    ] = None,
    time_limit: Annotated[float | None, Option(help="The seconds that the whole run may take.")] = None,
    threads: Threads = None,
    seed: Seed = 0,
    inputs: Annotated[
        str, Option(help="The values that kernels are timed on: normal, uniform, integers, zeros or ones.")
    ] = "normal",
    weights: Weights = "auto",
    timeout: Annotated[
        float | None,
        Option(help="The seconds after which a candidate counts as hung. Default: 10, more for large work."),
    ] = None,
    ray: Ray = None,
    target_device: TargetDevice = "cpu",
    pack: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Measure nothing, and write the candidates to this folder for `tilewright measure`."
        ),
    ] = None,
) -> None:
    """Tune operators. A second run resumes the first."""
    from tilewright.search import display, tuning
    from tilewright.search.options import Options

    options = Options(
        trials, time_limit, threads, seed, inputs, weights, timeout, progress=True, ray=ray, target=target_device
    )
    if pack is not None:
        return packs.write(selection.operators(), pack, db, options)
    try:
        results = tuning.tune_named(selection.operators(), db, options)
    except KeyboardInterrupt:
        raise Error(f"interrupted; all that was measured is in {db}, and the same command resumes") from None
    display.print_summary(results, stderr=False)


app.command("tune-model")(models.tune_model)
app.command()(models.build)
app.command()(graph.graph)
app.command("bench-model")(models.bench_model)
app.command()(generation.generate)
app.command()(packs.measure)


@app.command()
@grouped
def bench(
    selection: OperatorSelection,
    db: Db = DEFAULT_DB,
    threads: Threads = None,
    peers: Annotated[
        str, Option(help="The libraries to compare with, separated by commas: any of the defaults, and inductor.")
    ] = "torch,mkl,onednn,onnxruntime,fbgemm,onnxruntime_dynamic,torch_bsr,torch_dense,scipy,torch_int4,bitblas",
    rounds: Annotated[
        int, Option(min=2, max=10**6, help="The number of timing rounds, in which the kernel and its peers take turns.")
    ] = 30,
    weights: Weights = "auto",
    output_format: OutputFormat = Format.table,
    target_device: TargetDevice = "cpu",
) -> None:
    """Time tuned kernels beside other libraries.

    If no operator or file is named, every operator that the database has for this machine is timed.
    """
    operators = selection.operators(db, target_device)
    from tilewright.benchmark import comparison

    rows = comparison.bench(
        operators, db, threads, [peer.strip() for peer in peers.split(",")], weights, rounds, target_device
    )
    output.write(rows, output_format, comparison.for_people)


@app.command()
@grouped
def export(
    selection: OperatorSelection,
    folder: Annotated[Path, Option("--output", "-o", help="The folder to write the bundle to.")] = Path("kernels"),
    db: Db = DEFAULT_DB,
    threads: Threads = None,
    target_device: TargetDevice = "cpu",
) -> None:
    """Write a bundle of kernels for hosts that have no compiler.

    If no operator or file is named, the bundle holds every operator that the database has for this machine.
    """
    from tilewright.serving import exporting

    distinct_ops = list(dict.fromkeys(op for _, op in selection.operators(db, target_device)))
    exporting.export(distinct_ops, folder, db, threads=threads, target=target_device)
    print(f"{text.printable(folder)}: {text.count(len(distinct_ops), 'operator')} exported")


@app.command()
def doctor(target_device: TargetDevice = "cpu") -> None:
    """Show the hardware and compilers that were detected, and build and check one kernel."""
    from tilewright.cli import diagnosis

    diagnosis.run(target_device)


def main() -> None:
    """Run the command line. An error is printed without a traceback, and exits with 2 for bad input or else 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack the letters of a name
    warnings.formatwarning = lambda message, *_, **__: f"tilewright: warning: {text.printable_lines(message)}\n"
    try:
        app()
    except Error as error:
        print(f"tilewright: {text.printable_lines(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:  # for example, standard output goes to a full disk
        print(f"tilewright: {text.printable(error)}", file=sys.stderr, flush=True)
        os._exit(1)
