"""This module makes the cases of sweep_operators.py: torch's samples, and pointwise operators on special values."""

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
# The results of these operators are uninitialised memory.
_UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_ALSO_POINTWISE = {
    *("addcdiv", "addcmul", "clamp", "lerp", "masked_fill", "where"),
    *(f"nn.functional.{name}" for name in ("gelu", "hardswish", "leaky_relu")),
}
# C leaves it undefined what a float becomes in an integer type that cannot hold it.
_TO_INTEGERS = {"byte", "char", "int", "long", "short"}
# Dividing the least integer by -1 kills the process in eager.
_DIVISIONS = {"div", "floor_divide", "fmod", "remainder", "__rmod__"}
# Eager's loops drop a NaN term, where ours give a NaN.
_DROP_NANS = {"nn.functional.multi_margin_loss", "nn.functional.multilabel_margin_loss"}
_NUMBERS = (0, 1, -1, 2, -2, 3, 7, 300, 0.5, -0.5, 0.1, -0.0, 2.5, 88.5, 1e5, 1e-8, math.inf, -math.inf, math.nan, True)


@dataclass(frozen=True)
class Case:
    """A case is a function that returns a list of tensors, with lists of inputs.

    The function is traced on the first list of `inputs`, and run on each.
    """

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
    """Return a case for each of torch's samples.

    Most also run with NaNs, infinities, zeros and subnormals strewn over the first tensor.
    """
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
    """Return cases that run each form of a pointwise operator on every combination of special values.

    A binary operator also gets Python numbers, tensors with no axes and tensors of other dtypes, on either side.
    """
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
        scalars = [
            torch.tensor(n, dtype=torch.float64 if x.is_floating_point() else torch.int64) for n in _NUMBERS[1:16]
        ]
        # A decomposition does not round such a tensor to the other's dtype, as eager does.
        scalars = [n for n in scalars if "xlog" not in op.name or n.to(x.dtype) == n]
        cases.append(Case(function, [[x, n] for n in scalars if works(function, x, n)], "x, 0-d", True))
        cases.append(Case(function, [[n, divisors] for n in scalars if works(function, n, divisors)], "0-d, x", True))
        for other in (other for other in (torch.int32, torch.float16) if other != x.dtype):
            cases.append(Case(function, [_grid(op, [x.dtype, other])], f"x, {other}", True))
    return [case for case in cases if case.inputs]


def _samples(op, dtype):
    if dtype not in dtypes_of(op):
        return []
    torch.manual_seed(zlib.crc32(f"{op.full_name} {dtype}".encode()))
    return list(op.sample_inputs("cpu", getattr(torch, dtype), set_seed=False))


def _flattened(op, sample):
    """Return the sample as a function of its tensors, those tensors, and its other arguments as text."""
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensor_indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def filled(values):
        replacements = dict(zip(tensor_indices, values, strict=True))
        return pytree.tree_unflatten([replacements.get(index, leaf) for index, leaf in enumerate(leaves)], structure)

    def function(*tensors):
        args, kwargs = filled(tensors)
        return [y for y in pytree.tree_leaves(op(*args, **kwargs)) if isinstance(y, torch.Tensor)]

    return function, [leaves[index].detach() for index in tensor_indices], str(filled(["x"] * len(tensor_indices)))


def works(function, *operands):
    """Tell whether eager accepts these operands, and returns a tensor."""
    try:
        return bool(function(*(x.clone() if isinstance(x, torch.Tensor) else x for x in operands)))
    except Exception:
        return False


def _strewn(x):
    """Yield copies of x in which about 30% of the elements are special values."""
    subnormal = torch.finfo(x.dtype).tiny / 4
    for values in ([math.nan], [math.inf, -math.inf], [-math.inf], [0.0, -0.0, subnormal]):
        picks = torch.tensor(values, dtype=x.dtype)[torch.randint(len(values), x.shape)]
        yield torch.where(torch.rand(x.shape) < 0.3, picks, x)


def special_values(dtype, every=False):
    """Return the values of a dtype at which operators tend to go wrong.

    `every` adds all values of a 16-bit float. For wider floats, it adds the powers of 2 and 10 and a fine grid.
    """
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        parts = torch.tensor([0, 1, -1, 0.5, -2.5, 100, 1e-3], dtype=dtype.to_real())
        return torch.view_as_complex(torch.cartesian_prod(parts, parts))
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        integers = [0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 64, 100, 2049, 2**24 + 1, limits.max - 1, limits.max]
        return torch.tensor([n for n in (*integers, limits.min, limits.min + 1) if limits.min <= n <= limits.max]).to(
            dtype
        )
    if every and dtype.itemsize == 2:
        return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    limits = torch.finfo(dtype)
    magnitudes = [
        0,
        limits.tiny * limits.eps,
        limits.tiny / 4,
        limits.tiny,
        limits.eps,
        0.1,
        0.5,
        1 - limits.eps / 2,
        1,
    ]
    magnitudes += [1.5, 2, 2.5, 3, 7, 10, 88.5, 100, 1e4, 1 / limits.eps + 1, 2 * limits.max**0.5, limits.max, math.inf]
    if every:
        magnitudes += [2.0**n for n in range(-1074, 1024)] + [float(f"1e{n}") for n in range(-307, 309)]
        magnitudes += [n / 8 for n in range(1, 1200)]
    return torch.tensor(
        [math.nan, *magnitudes, *(-float(magnitude) for magnitude in magnitudes)], dtype=torch.float64
    ).to(dtype)


def _grid(op, dtypes, every=True):
    """Return one tensor for each operand. Together they hold every combination of special values that is defined."""
    operands = [special_values(dtype, every and len(dtypes) == 1) for dtype in dtypes]
    if op.name in _TO_INTEGERS and not operands[0].is_complex():
        operands = [
            operand[(operand > -1) & (operand < 128)] if operand.is_floating_point() else operand
            for operand in operands
        ]
    if op.name in _DIVISIONS and not any(operand.is_floating_point() or operand.is_complex() for operand in operands):
        operands = [
            operand if operand.dtype == torch.bool else operand[operand != torch.iinfo(operand.dtype).min]
            for operand in operands
        ]
        if len(operands) == 2:
            divisor = 0 if op.name == "__rmod__" else 1
            operands[divisor] = operands[divisor][operands[divisor] != 0]
    index_grids = torch.meshgrid(*(torch.arange(len(operand)) for operand in operands), indexing="ij")
    return [operand[indices.flatten()] for operand, indices in zip(operands, index_grids, strict=True)]
