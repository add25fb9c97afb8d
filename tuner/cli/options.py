"""Options that several commands share."""

import dataclasses
import enum
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilewright.errors import InputError, NotTuned

if TYPE_CHECKING:
    from tilewright.search_space.operators.base import Operator


class Format(enum.StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


Db = Annotated[Path, Option("--db", help="The record database.", readable=False)]
DEFAULT_DB = Path("tuning.db")
Threads = Annotated[int | None, Option(help="Default: torch's thread count.")]
Weights = Annotated[str, Option(help="Time on cold or warm weights; auto is cold where fetching them decides.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Build and measure on this Ray cluster.")]
Where = Annotated[str, Option("--target", help="cpu, or cuda for a GPU. A pack also takes cuda:sm_80 or cuda:sm_90.")]
OutputFormat = Annotated[Format, Option("--format")]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass, whose fields Typer then sees as options."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat = [
        member.replace(kind=member.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for member in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


@dataclass(frozen=True)
class Target:
    """The operators that a command works on."""

    target: Annotated[str | None, Argument(help="An operator, such as linear, or a .csv, .toml or .json file.")] = None
    m: Annotated[str | None, Option("--m", help="Rows of x. A list such as 1,16,128 leaves it to run time.")] = None
    n: Annotated[str | None, Option("--n", help="Output features.")] = None
    k: Annotated[str | None, Option("--k", help="Input features.")] = None
    dtype: Annotated[str | None, Option(help="float32 (the default), float16, bfloat16; see the manual for more.")] = (
        None
    )
    bias: Annotated[bool, Option("--bias", help="Add a bias.")] = False
    epilogue: Annotated[
        str | None, Option(help="relu, gelu, gelu_tanh, silu, relu6, hardswish, residual; join them with +.")
    ] = None
    alpha: Annotated[str | None, Option(help="Factor of the product.")] = None
    beta: Annotated[str | None, Option(help="Factor of the bias.")] = None
    weight_layout: Annotated[str | None, Option(help="nk (the default) or kn.")] = None
    transpose_output: Annotated[bool, Option("--transpose-output", help="Write (n, m).")] = False
    weight: Annotated[str | None, Option(help="Of quantized_linear: uint4 (the default), int8, nf4 and others.")] = None
    group_size: Annotated[str | None, Option(help="Inputs that share a scale. Default: all.")] = None
    scales: Annotated[str | None, Option(help="group, channel, tensor or none.")] = None
    zeros: Annotated[str | None, Option(help="quantized, original, rescale or none.")] = None
    scale_dtype: Annotated[str | None, Option(help="float32 (the default), float16 or bfloat16.")] = None
    act_order: Annotated[bool, Option("--act-order", help="The groups are over permuted inputs.")] = False
    subgroup_size: Annotated[str | None, Option(help="16 or 32, as in GGUF's K-quants.")] = None
    activations: Annotated[str | None, Option(help="float32 (the default), or int8 to round x in the call.")] = None
    out_dtype: Annotated[str | None, Option(help="float32, float16, bfloat16 or int32.")] = None
    batch: Annotated[str | None, Option(help="Of batch_matmul, conv2d and attention.")] = None
    transpose_a: Annotated[bool, Option("--transpose-a", help="a is (batch, k, m).")] = False
    transpose_b: Annotated[bool, Option("--transpose-b", help="b is (batch, n, k).")] = False
    channels: Annotated[str | None, Option(help="Of conv2d's input.")] = None
    height: str | None = None
    width: str | None = None
    filters: Annotated[str | None, Option(help="Output channels.")] = None
    kernel: Annotated[str | None, Option(help="One number, or two as in 3x1; so are the next three.")] = None
    stride: str | None = None
    padding: str | None = None
    dilation: str | None = None
    groups: str | None = None
    layout: Annotated[str | None, Option(help="nchw (the default) or nhwc.")] = None
    heads: Annotated[str | None, Option(help="Of attention's queries.")] = None
    kv_heads: str | None = None
    queries: Annotated[str | None, Option(help="A length, or a list of them to leave it to run time.")] = None
    keys: str | None = None
    depth: Annotated[str | None, Option(help="Features of a head.")] = None
    causal: Annotated[bool, Option("--causal", help="Query i sees keys 0 to i.")] = False
    mask: Annotated[str | None, Option(help="bool, float or padding.")] = None
    scale: Annotated[str | None, Option(help="Factor of the scores.")] = None
    matrix: Annotated[str | None, Option(help="Of spmm, spmv and sddmm: a Matrix Market or SciPy .npz file.")] = None
    side: Annotated[str | None, Option(help="Of spmm's matrix: left (the default) or right.")] = None
    transpose: Annotated[bool, Option("--transpose", help="Multiply by the matrix's transpose.")] = False
    name: Annotated[str | None, Option(help="A name for the records.")] = None

    def operators(self, db: Path | None = None, where: str = "cpu") -> "list[tuple[str | None, Operator]]":
        """With no target, every operator that `db` has tuned for this machine."""
        from tilewright.workloads import fields, files

        given = {name: value for name, value in vars(self).items() if name != "target" and value not in (None, False)}
        if self.target in fields.NAMED_FAMILIES:
            for name in ("m", "batch", "queries", "keys", *["n"] * (self.target == "spmm")):
                if re.fullmatch(r"\d+(, ?[1-9]\d*)+", given.get(name, "")):
                    given[name] = f"[{given[name]}]"
            try:
                return [fields.named_operator({"op": self.target, **given})]
            except fields.FieldError as error:
                raise InputError(f"--{error.field.replace('_', '-')}: {error}") from None
        if self.target is not None and not Path(self.target).suffix:
            known = ", ".join(fields.NAMED_FAMILIES)
            raise InputError(f"{self.target!r} is neither an operator ({known}) nor a workload file")
        if given:
            raise InputError(f"--{next(iter(given)).replace('_', '-')} needs an operator before it, such as linear")
        if self.target is not None:
            return files.read(Path(self.target))
        if db is None:
            raise InputError("name an operator, as in: tune linear --m 128 --n 1536 --k 384, or a workload file")
        from tilewright.serving.selection import tuned_here

        if not (found := tuned_here(db, where)):
            raise NotTuned(f"{db} has nothing tuned for this machine")
        return found
