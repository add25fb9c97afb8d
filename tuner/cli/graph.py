"""The `graph` command prints a model's graph after any pass."""

import enum
from typing import Annotated

from typer import Option

from tilewright.cli.models import Activations, Calibration, Dtype, GroupSize, Head, ImageSize, Model, Quantize
from tilewright.cli.options import DEFAULT_DB, Db
from tilewright.cli.sources import Source, recipe_of
from tilewright.errors import InputError
from tilewright.records import text

# A text model is traced at this length. The graph leaves the length symbolic wherever the model allows that.
_TRACED_LENGTH = 16


class EntryPointName(enum.StrEnum):
    """The entry points that a model from the command line can have."""

    forward = "forward"
    prefill = "prefill"
    step = "step"


def graph(
    model: Model,
    after: Annotated[
        str | None, Option(metavar="PASS", help="The last pass to run, or capture for none. Default: all.")
    ] = None,
    entry_point: Annotated[
        EntryPointName, Option(help="The entry point to print. A language model also has prefill and step.")
    ] = EntryPointName.forward,
    db: Db = DEFAULT_DB,
    dtype: Dtype = None,
    quantize: Quantize = None,
    group_size: GroupSize = None,
    activations: Activations = None,
    calibration: Calibration = None,
    head: Head = True,
    image_size: ImageSize = None,
) -> None:
    """Print the graph that a model is tuned and saved as, one node a line. Nothing is tuned or written."""
    recipe = recipe_of(quantize, group_size, activations, calibration)
    activations = recipe.activations if recipe else activations
    source = Source(model, dtype, recipe, activations, head, image_size, calibration)
    from tilewright.graph import pipeline, printing
    from tilewright.models.saving.captured_model import CapturedModel

    pipeline.passes_until(after)  # An unknown pass is reported before the model loads.
    loaded = source.load(db, _TRACED_LENGTH, one_call=True)
    captured = CapturedModel(loaded.module, loaded.args, loaded.kwargs)
    if entry_point is EntryPointName.forward:
        call = captured.first
    elif captured.generation is None:
        raise InputError(f"the model has no entry point {entry_point}: {captured.why_no_generation}")
    else:
        call = captured.generation.entry_points[entry_point].graphs[0]
    shown = call.graph if after is None else pipeline.run_passes(call.traced, until=after)
    for line in printing.graph_lines(shown):
        print(text.printable(line))
