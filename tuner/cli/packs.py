"""`tune --pack` writes candidates into a folder, a pack, and `measure` times them on another machine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tilewright.errors import Error, InputError
from tilewright.records import text

if TYPE_CHECKING:
    from tilewright.search.options import Options
    from tilewright.search_space.operators.base import Operator


def write(ops: "list[tuple[str | None, Operator]]", folder: Path, db: Path, options: "Options") -> None:
    """Write a pack of candidates for the named operators, and tell the user what to do with it."""
    if options.ray is not None or options.time_limit is not None:
        raise InputError("--pack measures nothing, so it takes no --ray and no --time-limit")
    from tilewright.packs.writing import write_named

    pack = write_named(ops, folder, db, options)
    candidates = text.count(sum(len(entry.candidates) for entry in pack.entries), "candidate")
    print(f"{text.printable(folder)}: {candidates} for {pack.isa}; on that machine, run tilewright measure on it")


def measure(
    folder: Annotated[Path, Argument(help="The folder that tune --pack wrote.")],
    time_limit: Annotated[
        float | None, Option(help="The seconds after which the less promising candidates are left out.")
    ] = None,
) -> None:
    """Compile, check and time a pack's candidates. It needs no TVM. A second run resumes the first."""
    from tilewright.packs import measuring

    try:
        measuring.measure_pack(folder, time_limit=time_limit)
    except KeyboardInterrupt:
        raise Error(f"interrupted; all that was measured is in {folder}, and the same command resumes") from None
    print(f"{text.printable(folder / measuring.RECORDS)}: give it to tilewright records import")
