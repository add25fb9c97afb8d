"""What sweep_operators.py runs: torch's own samples of each operator, and pointwise operators on special values."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from tilewright.search_space.ir.expressions import DTYPES as REAL_DTYPES
from tilewright.search_space.ir.program import COMPLEX

DTYPES = (*REAL_DTYPES, *COMPLEX)
# Their results are uninitialised memory.
_UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_ALSO_POINTWISE = {
    *("addcdiv", "addcmul", "clamp", "lerp", "masked_fill", "where"),
    *(f"nn.functional.{name}" for name in ("gelu", "hardswish", "leaky_relu")),
}
# C leaves it undefined what a float becomes in an integer type that cannot hold it.
_TO_INTEGERS = {"byte", "char", "int", "long", "short"}
# The least integer over -1 kills the process in eager.
_DIVISIONS = {"div", "floor_divide", "fmod", "remainder", "__rmod__"}
# Eager's loops drop a NaN term, where ours give a NaN.
_DROP_NANS = {"nn.functional.multi_margin_loss", "nn.functional.multilabel_margin_loss"}
_NUMBERS = (0, 1, -1, 2, -2, 3, 7, 300, 0.5, -0.5, 0.1, -0.0, 2.5, 88.5, 1e5, 1e-8, math.inf, -math.inf, math.nan, True)


@dataclass(frozen=True)
class Case:
    """`function` is traced on the first of `inputs`, and run on each. It returns a list of tensors."""

    function: Callable
    inputs: list
    label: str
    pointwise: bool = False


def operators():
    return {op.full_name: op for op in op_db if op.name not in _UNDEFINED}


def dtypes_of(op):
    """Return those of our dtypes in which eager has the operator on a CPU."""
    supported = op.supported_dtypes("cpu")
    return [dtype for dtype in DTYPES if getattr(torch, dtype) in supported]


def is_pointwise(op):
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) or op.name in _ALSO_POINTWISE


def samples(op, dtype):
    """torch's samples. Each is also run with NaNs, infinities, zeros and subnormals strewn over its first tensor."""
    cases = []
    for sample in _samples(op, dtype):
        function, tensors, settings = _flattened(op, sample)
        inputs = [tensors]
        floats = tensors and tensors[0].layout == torch.strided and tensors[0].is_floating_point()
        if floats and not is_pointwise(op) and op.name not in _DROP_NANS:
            inputs += [[strewn, *tensors[1:]] for strewn in _strewn(tensors[0])]
        cases.append(Case(function, inputs, f"{[tuple(x.shape) for x in tensors]} {settings}"))
    return cases


def special_cases(op, dtype):
    """Each form of a pointwise operator on every combination of special values. A binary one also gets Python numbers,
    tensors with no axes and tensors of other dtypes, on either side."""
    forms = {}
    for sample in _samples(op, dtype):
        function, tensors, settings = _flattened(op, sample)
        if len({x.shape for x in tensors}) == 1 or op.name != "nn.functional.prelu":
            forms.setdefault((settings, *(x.dtype for x in tensors)), function)
    cases = []
    for (settings, *dtypes), function in list(forms.items())[:6]:
        cases.append(Case(function, [_grid(op, dtypes)], f"{dtypes} {settings}", True))
    if isinstance(op, BinaryUfuncInfo) and cases:
        function, (x,) = cases[0].function, _grid(op, [getattr(torch, dtype)], every=False)
        divisors = x[x != 0] if op.name in _DIVISIONS and not x.is_floating_point() else x
        for label, tensor, call in (("x, n", x, function), ("n, x", divisors, lambda x, n: function(n, x))):
            if numbers := [n for n in _NUMBERS if works(call, tensor, n)]:
                several = lambda x, call=call, numbers=numbers: [y for n in numbers for y in call(x, n)]  # noqa: E731
                cases.append(Case(several, [[tensor]], f"{label} for n in {numbers}", True))
        alone = [torch.tensor(n, dtype=torch.float64 if x.is_floating_point() else torch.int64) for n in _NUMBERS[1:16]]
        # A decomposition does not round such a tensor to the other's dtype, as eager does.
        alone = [n for n in alone if "xlog" not in op.name or n.to(x.dtype) == n]
        cases.append(Case(function, [[x, n] for n in alone if works(function, x, n)], "x, 0-d", True))
        cases.append(Case(function, [[n, divisors] for n in alone if works(function, n, divisors)], "0-d, x", True))
        for other in (other for other in (torch.int32, torch.float16) if other != x.dtype):
            cases.append(Case(function, [_grid(op, [x.dtype, other])], f"x, {other}", True))
    return [case for case in cases if case.inputs]


def _samples(op, dtype):
    if dtype not in dtypes_of(op):
        return []
    torch.manual_seed(zlib.crc32(f"{op.full_name} {dtype}".encode()))
    return list(op.sample_inputs("cpu", getattr(torch, dtype), set_seed=False))


def _flattened(op, sample):
    """The sample as a function of its tensors, those tensors, and the rest of it as text."""
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def filled(values):
        given = dict(zip(places, values, strict=True))
        return pytree.tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)

    def function(*tensors):
        args, kwargs = filled(tensors)
        return [y for y in pytree.tree_leaves(op(*args, **kwargs)) if isinstance(y, torch.Tensor)]

    return function, [leaves[place].detach() for place in places], str(filled(["x"] * len(places)))


def works(function, *operands):
    """Whether eager takes these operands, and gives a tensor."""
    try:
        return bool(function(*(x.clone() if isinstance(x, torch.Tensor) else x for x in operands)))
    except Exception:
        return False


def _strewn(x):
    subnormal = torch.finfo(x.dtype).tiny / 4
    for values in ([math.nan], [math.inf, -math.inf], [-math.inf], [0.0, -0.0, subnormal]):
        picks = torch.tensor(values, dtype=x.dtype)[torch.randint(len(values), x.shape)]
        yield torch.where(torch.rand(x.shape) < 0.3, picks, x)


def special_values(dtype, every=False):
    """`every` adds all values of a 16-bit float, and for wider ones the powers of 2 and 10 and a fine grid."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        parts = torch.tensor([0, 1, -1, 0.5, -2.5, 100, 1e-3], dtype=dtype.to_real())
        return torch.view_as_complex(torch.cartesian_prod(parts, parts))
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        whole = [0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 64, 100, 2049, 2**24 + 1, limits.max - 1, limits.max]
        return torch.tensor([n for n in (*whole, limits.min, limits.min + 1) if limits.min <= n <= limits.max]).to(
            dtype
        )
    if every and dtype.itemsize == 2:
        return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny / 4, limits.tiny, limits.eps, 0.1, 0.5, 1 - limits.eps / 2, 1]
    sizes += [1.5, 2, 2.5, 3, 7, 10, 88.5, 100, 1e4, 1 / limits.eps + 1, 2 * limits.max**0.5, limits.max, math.inf]
    if every:
        sizes += [2.0**n for n in range(-1074, 1024)] + [float(f"1e{n}") for n in range(-307, 309)]
        sizes += [n / 8 for n in range(1, 1200)]
    return torch.tensor([math.nan, *sizes, *(-float(size) for size in sizes)], dtype=torch.float64).to(dtype)


def _grid(op, dtypes, every=True):
    sides = [special_values(dtype, every and len(dtypes) == 1) for dtype in dtypes]
    if op.name in _TO_INTEGERS and not sides[0].is_complex():
        sides = [side[(side > -1) & (side < 128)] if side.is_floating_point() else side for side in sides]
    if op.name in _DIVISIONS and not any(side.is_floating_point() or side.is_complex() for side in sides):
        sides = [side if side.dtype == torch.bool else side[side != torch.iinfo(side.dtype).min] for side in sides]
        if len(sides) == 2:
            divisor = int(op.name != "__rmod__")
            sides[divisor] = sides[divisor][sides[divisor] != 0]
    places = torch.meshgrid(*(torch.arange(len(side)) for side in sides), indexing="ij")
    return [side[place.flatten()] for side, place in zip(sides, places, strict=True)]
