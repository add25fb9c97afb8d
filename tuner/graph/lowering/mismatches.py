"""Says how a step differs from the one that was tuned, when another size or dtype has cost it its kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from torch.fx import Node

from tilewright.graph.facts import tensor_of, value
from tilewright.graph.fake_tensors import Extent, hint, is_dense, is_size, static
from tilewright.graph.lowering.choices import Cause, InTorch
from tilewright.graph.lowering.signatures import operand_dtype, operand_shape
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.specs import FLOATS

OperatorFields = Mapping[str, object]  # an operator as its `to_dict` gives it

NONE_RAN = "no tuned kernel ran, and torch did the work"
_ADVICE = "tune the model again on such a call"
_MOST_LISTED = 3
_DTYPE_FIELDS = ("dtype", "out_dtype", "activations")
# These fields of a sparse operator follow its input. A message calls them by these names.
_SPARSE_FIELD_NAMES = {
    "shape": "sparse shape",
    "other": "second shape",
    "structure": "pattern",
    "other_structure": "second pattern",
}


def of_operator(wanted: OperatorFields, tuned: Sequence[OperatorFields], free: Collection[str] = ()) -> InTorch | None:
    """Compare a layer or a sparse operator with the nearest tuned ones. Return None if none of them is near.

    Args:
        wanted: The operator that the model calls.
        tuned: All operators that were tuned.
        free: The fields for which a kernel takes any value.
    """
    may_differ = {*_DTYPE_FIELDS, *_SPARSE_FIELD_NAMES}
    if "structure" in wanted:
        may_differ |= {"n", "k"}
    near: list[tuple[OperatorFields, list[str]]] = []
    for fields in tuned:
        differing = [name for name in {**wanted, **fields} if name not in free and fields.get(name) != wanted.get(name)]
        if differing and may_differ.issuperset(differing):
            # Patterns are matched loosely, so a pattern matters only if nothing else differs.
            near.append((fields, [name for name in differing if "structure" not in name] or differing))
    if not near:
        return None
    fewest = min((differing for _, differing in near), key=len)
    nearest = (fields for fields, differing in near if differing == fewest)
    return _mismatch((_field_text(fields, fewest) for fields in nearest), _field_text(wanted, fewest))


def of_sizes(tuned: Sequence[Operator], called: Mapping[str, Extent]) -> InTorch:
    """Compare a layer's sizes with tuned operators that differ from it only in sizes that they fix."""
    fixed = [name for name in called if any(isinstance(getattr(op, name), int) for op in tuned)]
    tuned_texts = (", ".join(f"{name}={getattr(op, name)}" for name in fixed) for op in tuned)
    called_text = ", ".join(f"{name}={hint(called[name])}" for name in fixed)
    if not static(called[name] for name in fixed):
        called_text += ", left to run time"
    return _mismatch(tuned_texts, called_text)


def of_group(node: Node, tuned: Sequence[OperatorFields]) -> InTorch | None:
    """Compare a group's operands with those of the tuned operators that have its digest, if there are any."""
    if not tuned:
        return None
    sources = node.all_input_nodes
    called = " ".join(
        f"{operand_dtype(source)}[{','.join(str(hint(extent)) for extent in operand_shape(source))}]"
        for source in sources
    )
    tensors = [tensor_of(source) for source in sources if not is_size(source)]
    if not all(map(is_dense, tensors)):
        called += f" with strides {' '.join(str(tuple(map(hint, tensor.stride()))) for tensor in tensors)}"
    return _mismatch((str(fields.get("inputs")) for fields in tuned), called, Cause.OPERAND_MISMATCH)


def of_dtype(node: Node, tuned: Sequence[OperatorFields]) -> InTorch | None:
    """Report a float dtype of the step that no tuned operator has.

    Another dtype may have given the step another form, as autocast does, so no tuned operator needs to be near it.
    """
    floats = (*FLOATS, "float64")
    tuned_dtypes = sorted({str(fields.get("dtype")) for fields in tuned}.intersection(floats))
    results = value(node) if isinstance(value(node), tuple) else [value(node)]
    dtypes = [*map(operand_dtype, node.all_input_nodes), *(dtype_of(result.dtype) for result in results)]
    untuned = [dtype for dtype in dtypes if dtype in floats and dtype not in tuned_dtypes]
    return _mismatch(tuned_dtypes, untuned[0]) if tuned_dtypes and untuned else None


def summary(steps: Sequence[InTorch | None]) -> str | None:
    """Return the text of a warning if at least half of the tuned steps lost their kernels to a mismatch.

    Args:
        steps: Why each step ran in torch, or None for a step whose kernel ran.
    """
    in_torch = [step for step in steps if step is not None]
    # The warning quotes the first of these, and a layer's reason says more plainly than a group's what differs.
    lost = [step for cause in (Cause.MISMATCH, Cause.OPERAND_MISMATCH) for step in in_torch if step.cause is cause]
    kernels = len(steps) - len(in_torch)
    as_tuned = kernels + sum(step.cause is Cause.TORCH_WAS_FASTER for step in in_torch)
    if not lost or len(lost) < as_tuned:
        return None
    if not kernels:
        return f"{NONE_RAN}: {lost[0].reason}; {_ADVICE}"
    return f"{len(lost)} of the model's {len(lost) + as_tuned} tuned steps ran in torch: {lost[0].reason}; {_ADVICE}"


def _mismatch(tuned: Iterable[str], called: str, cause: Cause = Cause.MISMATCH) -> InTorch:
    listed = list(dict.fromkeys(tuned))[:_MOST_LISTED]
    return InTorch(f"it was tuned for {' or '.join(listed)}, and is called with {called}", cause)


def _field_text(fields: OperatorFields, names: Sequence[str]) -> str:
    parts = [
        str(fields.get(name))
        if name == "dtype"
        else f"{_SPARSE_FIELD_NAMES.get(name, name)} {fields.get(name, 'unset')}"
        for name in names
    ]
    return ", ".join(dict.fromkeys(parts))
