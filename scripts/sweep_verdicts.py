"""This module decides whether a result agrees with eager's, for sweep_operators.py."""

import functools
import operator

import torch

from tilewright.ops.aten.ties import stable_ties
from tilewright.ops.reference.error_bounds import gap

# These round at most once, so they must give eager's very value.
_EXACT = {
    *("abs", "neg", "sign", "sgn", "ceil", "floor", "trunc", "frac", "clamp", "clamp_min", "clamp_max", "where"),
    *("maximum", "minimum", "fmax", "fmin", "max", "min", "masked_fill", "nan_to_num", "copysign", "heaviside"),
    *("fmod", "remainder", "__rmod__", "floor_divide", "div.trunc_rounding", "div.floor_rounding", "round"),
}
# torch's own vector and scalar loops differ in the sign of these zeros.
_ANY_ZERO = {"maximum", "minimum", "fmax", "fmin", "max", "min", "clamp", "clamp_min", "clamp_max"}
# Eager's vector loops give a NaN where the quotient overflows.
_MODULI = {"fmod", "remainder", "__rmod__"}
# A product and a sum, which eager fuses on some CPUs. Whether the product is rounded, or overflows, is then open.
_FUSED = {"addcmul", "addcdiv", "lerp"}
# Their terms cancel, so the error is relative to the input.
_CANCELLING = {"nn.functional.gelu", "nn.functional.tanhshrink", "special.ndtr"}
# Eager's mean of a row with an infinity is that infinity or a NaN, depending on its position in the row.
_WITH_MEANS = {"var_mean", "std_mean", "native_layer_norm", "native_group_norm", "native_batch_norm"}
_WITH_MEANS |= {"_native_batch_norm_legit"}


def references(function, inputs, operators):
    """Return three references for each output: eager's, that of its scalar loops, and that in float64.

    Strided tensors make eager take its scalar loops. Where one of the last two fails, eager's result stands in for it.
    """

    def attempt(change):
        try:
            return function(*map(change, inputs))
        except Exception:
            return None

    def strided(x):
        return torch.stack([x, x], -1)[..., 0] if x.layout == torch.strided else x

    def widened(x):
        return x.to(torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype)

    with stable_ties(operators):
        eager = function(*(x.clone() for x in inputs))
        others = [attempt(change) or eager for change in (strided, widened)]
    return list(zip(eager, *others, strict=True))


def mismatch(op, case, inputs, ours, reference):
    """Describe where `ours` is wrong, or return None if it agrees with the references.

    A float may be as far from eager's value as a few roundings, or as near as eager to the value in float64. In a
    pointwise operator, the roundings are relative to the element itself, and a whole number that both references give
    must be met exactly.
    """
    eager = reference[0]
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return f"{ours.dtype} {tuple(ours.shape)} for {eager.dtype} {tuple(eager.shape)}"
    if not ours.numel():
        return None
    dtype, reference = eager.dtype, [y if y.shape == eager.shape else eager for y in reference]
    if dtype.is_floating_point or dtype.is_complex:
        right = _close(op, case, inputs, ours, *reference)
    else:
        right = (ours == eager) | (ours == reference[1])
    if right.all():
        return None
    wrong_indices = [tuple(index.tolist()) for index in (~right).nonzero()]
    shown = [
        f"{[x[at].item() if x.ndim else x.item() for x in inputs] if case.pointwise else at} gives {ours[at].item()}, "
        f"not {eager[at].item()}"
        for at in wrong_indices[:: -(-len(wrong_indices) // 3)]
    ]
    return f"{len(wrong_indices)} of {ours.numel()}: {'; '.join(shown)}"


def _close(op, case, inputs, ours, eager, scalar, precise):
    """Return a mask of the elements of a float or complex result that agree with the references."""
    limits, is_complex = torch.finfo(eager.dtype), eager.is_complex()
    if is_complex:
        ours, eager, scalar, precise = (
            torch.view_as_real(y.to(torch.complex128).resolve_conj()) for y in (ours, eager, scalar, precise)
        )
    precise, magnitudes = precise.double(), eager.double().abs().nan_to_num(0, 0)
    magnitudes = magnitudes.amax(-1, keepdim=True) if is_complex else magnitudes
    if case.pointwise:
        tolerance = (2 if limits.bits == 16 else 8) * limits.eps * (magnitudes + limits.tiny)
    else:
        floats = (x for x in inputs if (x.is_floating_point() or x.is_complex()) and x.numel())
        input_magnitudes = [x.abs().nan_to_num(0, 0).double().mean() for x in floats]
        tolerance = (
            (4 if limits.bits == 16 else 64)
            * limits.eps
            * (magnitudes + magnitudes.mean() + max(input_magnitudes, default=0))
        )
    fused = case.pointwise and (op.name in _FUSED or "alpha" in case.label)
    if fused or op.name in _CANCELLING:
        terms = sum(x.to(torch.complex128).abs().nan_to_num(0, 0) for x in inputs)
        tolerance = tolerance + 8 * limits.eps * (terms[..., None] if is_complex else terms)
    real = not any(x.is_complex() for x in inputs)
    exact = (
        case.pointwise
        and not is_complex
        and real
        and bool({op.name, op.full_name} & _EXACT)
        and "decimals" not in op.full_name
    )
    pinned = (
        (eager == precise) & (precise == precise.round()) & (magnitudes < 2**11) & (case.pointwise and not is_complex)
    )
    pinned &= not fused and op.name not in _CANCELLING
    if limits.bits == 64:  # nothing is more precise, so a 1 may be eager's rounding of its neighbour
        pinned &= magnitudes != 1
    tolerance = tolerance * ~(pinned | exact)

    right = (gap(ours, eager) <= tolerance) | (gap(ours, scalar) <= tolerance)
    if not exact:
        eager_error = gap(eager, precise).nan_to_num(0, 0)
        right |= precise.isfinite() & (
            gap(ours, precise) <= tolerance + 2 * eager_error + 2 * limits.eps * precise.abs() * ~pinned
        )
    if case.pointwise and not (is_complex or fused) and op.name not in _ANY_ZERO:
        signs = (ours.signbit() == y.signbit() for y in (eager, scalar, precise))
        right &= (ours != 0) | (eager != 0) | (scalar != 0) | functools.reduce(operator.or_, signs)
    if op.name == "log1p" and not is_complex:  # eager's vector loop loses the least subnormal
        right |= (ours == inputs[0]) & (ours.abs() < limits.tiny)
    if op.name in _MODULI:
        right |= eager.isnan() & (ours == precise.to(ours.dtype))
    if "conv_transpose" in op.name:  # oneDNN's makes NaNs of the infinities among halves
        right |= eager.isnan() & (ours == precise)
    if fused and not is_complex:
        right |= terms > limits.max**0.5
    if op.name in _WITH_MEANS:
        right |= ~ours.isfinite() & ~eager.isfinite()
    # Eager multiplies a complex addend by 1, so where one part is not finite, it makes the other a NaN.
    return right.all(-1) | (~eager.isfinite().all(-1) & ~ours.isfinite().all(-1)) if is_complex else right
