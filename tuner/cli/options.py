"""This module declares the options that several commands share."""

import dataclasses
import enum
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tilewright.errors import InputError, NotTuned

if TYPE_CHECKING:
    from tilewright.search_space.operators.base import Operator


class Format(enum.StrEnum):
    """A format says how a command prints its rows: as a table for people, or as JSON or CSV for programs."""

    table = "table"
    json = "json"
    csv = "csv"


Db = Annotated[Path, Option("--db", help="The record database.", readable=False)]
DEFAULT_DB = Path("tuning.db")
Threads = Annotated[int | None, Option(help="The number of threads that kernels run on. Default: torch's count.")]
Seed = Annotated[int, Option(help="The seed of the random inputs and of the search.")]
Weights = Annotated[
    str,
    Option(
        help="Time kernels with their weights in the caches (warm) or out of them (cold). "
        "auto is cold where fetching the weights takes most of the time."
    ),
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Build and measure on this Ray cluster.")]
TargetDevice = Annotated[
    str, Option("--target", help="The device: cpu, or cuda for a GPU. A pack also takes cuda:sm_80 or cuda:sm_90.")
]
OutputFormat = Annotated[Format, Option("--format", help="The format of the output.")]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that it can take a dataclass, whose fields Typer then sees as separate options."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    flattened: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        members = inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        flattened += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @functools.wraps(command)
    def run(**values: object) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    run.__signature__ = inspect.Signature(flattened)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flattened}
    return run


# An operator's fields arrive as text, and are parsed by the code that reads them from workload files.
_Text = str | None


@dataclass(frozen=True)
class OperatorSelection:
    """These options choose the operators that a command works on: one operator by its fields, or a workload file."""

    target: Annotated[
        _Text, Argument(help="An operator, such as linear or conv2d, or a .csv, .toml or .json file of operators.")
    ] = None

    # These fields describe matrix products. Other operators share the dtype, the bias and the epilogue.
    m: Annotated[
        _Text, Option("--m", help="The rows of the input x. A list such as 1,16,128 leaves it to run time.")
    ] = None
    n: Annotated[_Text, Option("--n", help="The output features, which are the columns of the product.")] = None
    k: Annotated[_Text, Option("--k", help="The input features, which the product sums over.")] = None
    dtype: Annotated[
        _Text, Option(help="The operands' dtype: float32 (the default), float16 or bfloat16. Some operators take more.")
    ] = None
    bias: Annotated[bool, Option("--bias", help="Add a bias.")] = False
    epilogue: Annotated[
        _Text,
        Option(
            help="Steps fused onto the result, joined by +: relu, gelu, gelu_tanh, silu, relu6, hardswish, residual."
        ),
    ] = None
    alpha: Annotated[_Text, Option(help="The factor of linear's product. Default: 1.")] = None
    beta: Annotated[_Text, Option(help="The factor of linear's bias. Default: 1.")] = None
    weight_layout: Annotated[
        _Text, Option(help="The order of the axes of linear's weight: nk (the default) or kn.")
    ] = None
    transpose_output: Annotated[bool, Option("--transpose-output", help="Write linear's result as (n, m).")] = False

    # These fields describe quantized_linear.
    weight: Annotated[
        _Text, Option(help="The dtype of quantized_linear's weight: uint4 (the default), int8, nf4 and others.")
    ] = None
    group_size: Annotated[_Text, Option(help="The number of input features that share a scale. Default: all.")] = None
    scales: Annotated[
        _Text, Option(help="What each scale covers: group, channel or tensor; or none for no scales.")
    ] = None
    zeros: Annotated[_Text, Option(help="The kind of zero points: quantized, original, rescale or none.")] = None
    scale_dtype: Annotated[_Text, Option(help="The scales' dtype: float32 (the default), float16 or bfloat16.")] = None
    act_order: Annotated[bool, Option("--act-order", help="Form the groups over permuted input features.")] = False
    subgroup_size: Annotated[
        _Text, Option(help="The size of subgroups with integer scales, as in GGUF's K-quants: 16 or 32.")
    ] = None
    activations: Annotated[
        _Text, Option(help="The dtype that x is multiplied in: float32 (the default), or int8 to round x in the call.")
    ] = None
    out_dtype: Annotated[
        _Text, Option(help="The dtype of quantized_linear's result: float32, float16, bfloat16 or int32.")
    ] = None

    # These fields describe batch_matmul.
    batch: Annotated[_Text, Option(help="The batch size of batch_matmul, conv2d or attention.")] = None
    transpose_a: Annotated[bool, Option("--transpose-a", help="Take batch_matmul's a as (batch, k, m).")] = False
    transpose_b: Annotated[bool, Option("--transpose-b", help="Take batch_matmul's b as (batch, n, k).")] = False

    # These fields describe conv2d.
    channels: Annotated[_Text, Option(help="The number of conv2d's input channels.")] = None
    height: Annotated[_Text, Option(help="The height of conv2d's input.")] = None
    width: Annotated[_Text, Option(help="The width of conv2d's input.")] = None
    filters: Annotated[_Text, Option(help="The number of conv2d's output channels.")] = None
    kernel: Annotated[_Text, Option(help="The size of conv2d's window: one number, or height and width as in 3x1.")] = (
        None
    )
    stride: Annotated[_Text, Option(help="conv2d's stride: one number, or two as in 2x1. Default: 1.")] = None
    padding: Annotated[_Text, Option(help="conv2d's zero padding: one number, or two as in 1x0. Default: 0.")] = None
    dilation: Annotated[_Text, Option(help="conv2d's dilation: one number, or two as in 2x1. Default: 1.")] = None
    groups: Annotated[_Text, Option(help="The number of groups that conv2d splits its channels into. Default: 1.")] = (
        None
    )
    layout: Annotated[_Text, Option(help="The memory layout of conv2d's images: nchw (the default) or nhwc.")] = None

    # These fields describe attention.
    heads: Annotated[_Text, Option(help="The number of attention's query heads.")] = None
    kv_heads: Annotated[_Text, Option(help="The number of key and value heads. Default: as many as --heads.")] = None
    queries: Annotated[_Text, Option(help="The number of queries. A list such as 16,128 leaves it to run time.")] = None
    keys: Annotated[_Text, Option(help="The number of keys. A list such as 16,128 leaves it to run time.")] = None
    depth: Annotated[_Text, Option(help="The number of features in each attention head.")] = None
    causal: Annotated[bool, Option("--causal", help="Let query i see only keys 0 to i.")] = False
    mask: Annotated[_Text, Option(help="The kind of attention's mask: bool, float or padding. Default: no mask.")] = (
        None
    )
    scale: Annotated[_Text, Option(help="The factor of attention's scores. Default: 1 / sqrt(depth).")] = None

    # These fields describe sparse operators.
    matrix: Annotated[
        _Text, Option(help="The sparse matrix of spmm, spmv or sddmm, as a Matrix Market or SciPy .npz file.")
    ] = None
    side: Annotated[
        _Text, Option(help="The side of spmm that the sparse matrix is on: left (the default) or right.")
    ] = None
    transpose: Annotated[bool, Option("--transpose", help="Multiply by the sparse matrix's transpose.")] = False

    name: Annotated[_Text, Option(help="A name for the operator in the records.")] = None

    def operators(self, db: Path | None = None, target_device: str = "cpu") -> "list[tuple[str | None, Operator]]":
        """Return the chosen operators, each with its name if it has one.

        If no operator or file was named, return every operator that `db` has tuned for this machine's `target_device`.
        """
        from tilewright.workloads import fields, files

        values = {name: value for name, value in vars(self).items() if name != "target" and value not in (None, False)}
        if self.target in fields.NAMED_FAMILIES:
            # For an extent that may be left to run time, "1,16,128" is a list of sizes. The parser wants it bracketed.
            dynamic_extents = ["m", "batch", "queries", "keys"]
            if self.target == "spmm":
                dynamic_extents.append("n")
            for name in dynamic_extents:
                if re.fullmatch(r"\d+(, ?[1-9]\d*)+", values.get(name, "")):
                    values[name] = f"[{values[name]}]"
            try:
                return [fields.named_operator({"op": self.target, **values})]
            except fields.FieldError as error:
                raise InputError(f"{_option_name(error.field)}: {error}") from None
        if self.target is not None and not Path(self.target).suffix:
            families = ", ".join(fields.NAMED_FAMILIES)
            raise InputError(f"{self.target!r} is neither an operator ({families}) nor a workload file")
        if values:
            raise InputError(f"{_option_name(next(iter(values)))} needs an operator before it, such as linear")
        if self.target is not None:
            return files.read(Path(self.target))
        if db is None:
            raise InputError("name an operator, as in: tune linear --m 128 --n 1536 --k 384, or a workload file")
        from tilewright.serving.selection import tuned_here

        tuned = tuned_here(db, target_device)
        if not tuned:
            raise NotTuned(f"{db} has nothing tuned for this machine")
        return tuned


def _option_name(field: str) -> str:
    return "--" + field.replace("_", "-")
