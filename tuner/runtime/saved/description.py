"""The description of a saved model, which is the content of its manifest.

These are dictionaries, so that loading is one `json.loads`. JSON reads each tuple back as a list.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

from tilewright.runtime.plan.plan import PlanData
from tilewright.runtime.plan.sizes import SizeProgramData
from tilewright.runtime.saved.structures import Structure
from tilewright.runtime.saved.weights import Checksums
from tilewright.runtime.text.sentences import Task

FORWARD, PREFILL, STEP = "forward", "prefill", "step"

# The index of a tensor and one of its axes. An entry point's tensors are its inputs, and then the state that it reads.
TensorAxis = tuple[int, int]
# The free axes that have extent 1 in a call, in ascending order. Each is the index of a tensor and one of its axes.
UnitAxes = list[list[int]]


class InputData(TypedDict):
    """A tensor that an entry point takes. None in its shape marks a free axis. A call writes to it if `updated`."""

    name: str
    dtype: str
    shape: Sequence[int | None]
    updated: bool


class StateDeclaration(TypedDict):
    """A tensor that lasts from one call to the next.

    Attributes:
        kind: How calls change the tensor. "appended" grows along `length_axis`, as a cache of keys and values does.
            "overwritten" starts as zeros and gets a new value in each call, as a recurrent layer's state does.
            "written once" gets one value that later calls only read, as an encoder's result does.
        shape: The extents, with None for the batch axis and the length axis. State that is written once may have
            further free axes, whose extents its writer chooses.
    """

    kind: Literal["appended", "overwritten", "written once"]
    dtype: str
    shape: Sequence[int | None]
    batch_axis: int
    length_axis: NotRequired[int]


class EntryPointData(TypedDict):
    """The inputs of an entry point, and its use of the state.

    A graph of the entry point takes the inputs and then the state that it `reads`. It returns the tensors of the
    result, then the new values of the state that it `writes`, and then those of the updated inputs.

    Attributes:
        reads: The names of the state that the graphs take. Kernels write straight into the appended state among it.
        writes: The names of the state that a call overwrites, or writes once.
        new_positions: The input's axis that counts the positions, such as tokens, by which a call advances the state.
            An entry point has one if it changes appended or overwritten state.
        all_positions: The input's axis whose extent is the length of the state after the call. It tells the graphs
            where to append, so an entry point has one if it reads appended state.
    """

    inputs: Sequence[InputData]
    reads: Sequence[str]
    writes: Sequence[str]
    new_positions: TensorAxis | None
    all_positions: TensorAxis | None


class StepReport(TypedDict):
    """A step of a plan, as `explain` and error messages describe it.

    Attributes:
        module: The path of the model's module that the step comes from.
        reason: Why torch runs the step, or None if a kernel does.
        default: Whether the kernel has a default schedule.
        inputs: The names of the inputs whose values can make the kernel fail.
    """

    operator: str
    module: str
    reason: str | None
    default: bool
    inputs: Sequence[str]


class GraphData(TypedDict):
    """A captured graph of an entry point as a plan, with the calls that it may serve.

    Attributes:
        kernels: The index of each of the plan's kernels in its target variant's table.
        constants: The index of each of the plan's constants there. The first `packed` of them are packed weights.
        operators: The ATen graph of each step that torch runs.
        inputs: How many tensors the plan takes.
        result: The structure that the plan's first outputs are returned in.
        dtypes: The dtype of each output, or "" for a number.
        limits: The arithmetic on sizes that decides whether the graph holds.
        rules: The text of each limit, with the index of its truth value among the results of that arithmetic.
        unit_axes: The sets of axes at whose extent 1 the graph agreed with eager. torch traces as if no free size
            were 1, so the graph serves no other set. The empty set stands for calls with no such axis.
    """

    plan: PlanData
    kernels: Sequence[int]
    constants: Sequence[int]
    packed: int
    operators: Sequence[list[object]]
    steps: Sequence[StepReport]
    inputs: int
    result: Structure
    dtypes: Sequence[str]
    limits: SizeProgramData
    rules: Sequence[tuple[str, int]]
    unit_axes: list[UnitAxes]


class TargetData(TypedDict):
    """The part of the model that is specific to one kind of CPU. Its entry points share its kernels and constants.

    Attributes:
        threads: The thread count that the kernels were tuned for.
        flags: The CPU's features that the kernels need.
        kernels: Each kernel's variants, as pairs of a size and the name of a library.
        constants: The fields of each `weights.Constant`.
        graphs: The graphs of each entry point, by its name. A call takes the first that serves it.
    """

    hardware: str
    threads: int
    flags: list[str]
    kernels: list[Sequence[tuple[int, str]]]
    constants: list[tuple[int, int, int, str]]
    graphs: dict[str, list[GraphData]]


class SignatureData(TypedDict):
    """The arguments of a Python call, which hold the inputs of `forward`.

    Attributes:
        parameters: The names of the arguments that may be given by position.
        arguments: The name and the structure of each argument of the example.
        optional: The names of the arguments that may be left out.
    """

    parameters: Sequence[str]
    arguments: Sequence[tuple[str, Structure]]
    optional: Sequence[str]


class GenerationSettings(TypedDict):
    """The settings of `generate`, which calls the entry points `prefill` and `step`.

    Attributes:
        context: The most tokens that the model takes, or None if it states no limit.
        defaults: The options that the model's own configuration sets.
    """

    context: int | None
    defaults: Mapping[str, object]


class DataFiles(TypedDict):
    """The model's files other than libraries. They are known only when it is whole.

    Attributes:
        weights: The name of the file of constants, whose pieces have the `checksums`.
        files: The digest of each of the tokenizer's and the processor's files, or None if the model does not say.
    """

    weights: str
    checksums: Checksums
    files: Mapping[str, str] | None


class ModelDescription(DataFiles):
    """A saved model: named entry points over shared weights and declared state.

    Attributes:
        source: Where the model came from, and how it was converted. `bench-model` loads the original by these.
        omitted: The reason why the model lacks a method such as "generate", by the method's name.
        labels: The name of each class, with its index.
        task: The settings of `encode` or `predict`.
        launcher: The name of the library that runs the plans.
        openmp: The name of the OpenMP runtime that is loaded if the process has none.
    """

    name: str
    source: Mapping[str, object]
    signature: SignatureData
    entry_points: Mapping[str, EntryPointData]
    state: Mapping[str, StateDeclaration]
    generation: GenerationSettings | None
    omitted: Mapping[str, str]
    labels: Sequence[tuple[int, str]] | None
    task: Task | None
    targets: Sequence[TargetData]
    launcher: str
    openmp: str


def graphs_of(target: TargetData) -> list[GraphData]:
    """Return the graphs of all entry points."""
    return [graph for graphs in target["graphs"].values() for graph in graphs]
