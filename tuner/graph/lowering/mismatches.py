"""Says how a step differs from the one that was tuned, when another size or dtype has cost it its kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Node

from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import Extent, hint, is_dense, static
from tilewright.search_space.operators.base import FLOATS, dtype_of

Fields = Mapping[str, Any]

NONE_RAN = "no tuned kernel ran, and torch did the work"
TORCH_WAS_FASTER = "torch was faster in tuning"
_ADVICE = "tune the model again on such a call"
_DTYPES = ("dtype", "out_dtype", "activations")
# For each field that follows the input, what it is called.
_SIZES = {
    "shape": "sparse shape",
    "other": "second shape",
    "structure": "pattern",
    "other_structure": "second pattern",
}


class Mismatch(str):
    """The reason why a step runs in torch, if it was tuned at another size or dtype."""

    @classmethod
    def between(cls, tuned: Iterable[str], called: str) -> Mismatch:
        return cls(f"it was tuned for {' or '.join(list(dict.fromkeys(tuned))[:3])}, and is called with {called}")


class GroupMismatch(Mismatch):
    """It lists all operands, so it says less plainly than a layer's what differs."""


def of_operator(wanted: Fields, tuned: Sequence[Fields], free: Sequence[str] = ()) -> Mismatch | None:
    """For a layer or a sparse operator. Its kernels take any value of the fields in `free`."""
    sparse = "structure" in wanted
    may_differ = {*_DTYPES, *_SIZES, *(("n", "k") if sparse else ())}
    near = []
    for fields in tuned:
        differing = [name for name in {**wanted, **fields} if name not in free and fields.get(name) != wanted.get(name)]
        if differing and may_differ.issuperset(differing):
            # Patterns are matched loosely, so one matters only if nothing else does.
            near.append((fields, [name for name in differing if "structure" not in name] or differing))
    if not near:
        return None
    names = min((names for _, names in near), key=len)
    return Mismatch.between((_shown(fields, names) for fields, own in near if own == names), _shown(wanted, names))


def of_sizes(tuned: Sequence[Any], called: Mapping[str, Extent]) -> Mismatch:
    """`tuned` are operators that differ from a layer's only in sizes that they fix."""
    fixed = [name for name in called if any(isinstance(getattr(op, name), int) for op in tuned)]
    free = "" if static(called[name] for name in fixed) else ", left to run time"
    texts = (", ".join(f"{name}={getattr(op, name)}" for name in fixed) for op in tuned)
    return Mismatch.between(texts, ", ".join(f"{name}={hint(called[name])}" for name in fixed) + free)


def _shown(fields: Fields, names: Sequence[str]) -> str:
    def part(name: str) -> str:
        return str(fields.get(name)) if name == "dtype" else f"{_SIZES.get(name, name)} {fields.get(name, 'unset')}"

    return ", ".join(dict.fromkeys(map(part, names)))


def of_group(node: Node, tuned: Sequence[Fields]) -> Mismatch | None:
    """`tuned` are the operators with the group's digest."""
    tensors = list(map(value, node.all_input_nodes))
    called = " ".join(f"{dtype_of(x.dtype)}[{','.join(str(hint(n)) for n in x.shape)}]" for x in tensors)
    if not all(map(is_dense, tensors)):
        called += f" with strides {' '.join(str(tuple(map(hint, x.stride()))) for x in tensors)}"
    return GroupMismatch.between((str(fields.get("inputs")) for fields in tuned), called) if tuned else None


def of_dtype(node: Node, tuned: Sequence[Fields]) -> Mismatch | None:
    """If no tuned operator has its dtype. That may have given the step another form, as autocast does."""
    floats = (*FLOATS, "float64")
    known = sorted({str(fields.get("dtype")) for fields in tuned}.intersection(floats))
    results = value(node) if isinstance(value(node), tuple) else [value(node)]
    own = (dtype_of(x.dtype) for x in (*map(value, node.all_input_nodes), *results))
    other = next((dtype for dtype in own if dtype in floats and dtype not in known), None)
    return Mismatch.between(known, other) if known and other else None


def summary(reasons: Sequence[str | None]) -> str | None:
    """A warning's text, if at least half of the tuned steps lost their kernels. None stands for a kernel that ran."""
    lost = sorted((r for r in reasons if isinstance(r, Mismatch)), key=lambda r: isinstance(r, GroupMismatch))
    kept = sum(reason is None or reason.startswith(TORCH_WAS_FASTER) for reason in reasons)
    if not lost or len(lost) < kept:
        return None
    if None not in reasons:
        return f"{NONE_RAN}: {lost[0]}; {_ADVICE}"
    return f"{len(lost)} of the model's {len(lost) + kept} tuned steps ran in torch: {lost[0]}; {_ADVICE}"
