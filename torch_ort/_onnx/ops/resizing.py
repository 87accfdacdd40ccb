"""Resize, one axis at a time. Sizes and positions round as ONNX Runtime's do, in float32."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._onnx import known, limits
from torch_ort._onnx.dtypes import widened
from torch_ort._onnx.ops.indexing import along
from torch_ort._onnx.ops.reductions import extremes_of
from torch_ort._onnx.table import Floats, Ints, one_of, op, require

_ROUNDINGS: dict[str, Any] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
}
_TRANSFORMS = (
    *("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("tf_crop_and_resize", "tf_half_pixel_for_nn"),
)
_SIZES_TRIED = 2**16


def _scaled(size: Any, scale: float) -> Any:
    """In float32, 10 times 0.7 is 7, though the float32 nearest to 0.7 is less than that."""
    if not scale > 0:
        raise ValueError(f"a scale is {scale}")
    if isinstance(size, torch.SymInt):
        sizes = np.arange(_SIZES_TRIED)
        wanted = np.floor(sizes.astype(np.float32) * np.float32(scale))
        for ratio in Fraction(scale).limit_denominator(1000), Fraction(scale):
            if (sizes * ratio.numerator // ratio.denominator == wanted).all():
                return size * ratio.numerator // ratio.denominator
        raise known.NeedsValues(f"the scale {scale} is not supported for a dynamic size")
    return int(np.float32(size) * np.float32(scale))


def _positions(old: Tensor, new: Tensor, scale: Tensor, index: Tensor, mode: str, crop: Any) -> Any:
    """Where each element of the result is, in the old axis."""
    if mode == "asymmetric":
        return index / scale
    if mode == "align_corners":
        return index * (old - 1) / (new - 1).clamp_min(1)
    if mode == "tf_half_pixel_for_nn":
        return (index + 0.5) / scale
    if mode == "tf_crop_and_resize":
        start, end = crop
        spread = start * (old - 1) + index * (end - start) * (old - 1) / (new - 1)
        return torch.where(new > 1, spread, (start + end) * (old - 1) / 2)
    if mode == "half_pixel_symmetric":
        offset = old / 2 * (1 - new / (scale * old))
        return (offset + (index.double() + 0.5) / scale - 0.5).float()
    centred = (index + 0.5) / scale - 0.5
    return torch.where(new > 1, centred, 0) if mode == "pytorch_half_pixel" else centred


def _cubic(a: float) -> Callable[[Tensor], Tensor]:
    def weigh(d: Tensor) -> Tensor:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
        return torch.where(d <= 1, near, torch.where(d < 2, far, 0))

    return weigh


def _interpolate(
    x: Tensor, axis: int, positions: Tensor, weigh: Any, reach: float, stretch: float, inside: bool
) -> Tensor:
    """`weigh` takes a distance of up to `reach`. If `inside`, the edges are not repeated."""
    last, radius = x.size(axis) - 1, math.ceil(reach * stretch)
    limits.require_within(radius, 2**15, "the radius of the filter")
    taps = positions.floor() + torch.arange(1 - radius, 1 + radius, device=x.device)[:, None]
    weights = weigh((taps - positions).abs() / stretch)
    if inside:
        weights = torch.where((taps >= 0) & (taps <= last), weights, 0)
    weights = (weights / weights.sum(0)).to(x.dtype)
    terms = [
        x.index_select(axis, tap) * along(weight, axis, x.dim())
        for tap, weight in zip(taps.clamp(0, last).long().unbind(), weights.unbind(), strict=True)
    ]
    return sum(terms[1:], terms[0])


def _with_aspect_kept(olds: Ints, sizes: Ints, policy: str) -> tuple[Ints, Floats]:
    one_of("keep_aspect_ratio_policy", policy, ("not_larger", "not_smaller"))
    if any(type(size) is not int for size in (*olds, *sizes)):
        raise known.NeedsValues("keep_aspect_ratio_policy is not supported for dynamic sizes")
    ratios = np.array(sizes, np.float32) / np.array(olds, np.float32)
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    return [int(float(scale * np.float32(old)) + 0.5) for old in olds], [float(scale)] * len(olds)


def _resize(
    x: Tensor,
    roi: Tensor | None,
    scales: Floats,
    sizes: Ints,
    *,
    axes: Ints = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    transform, dtype, axes = coordinate_transformation_mode, x.dtype, axes or range(x.dim())
    one_of("mode", mode, ("nearest", "linear", "cubic"))
    one_of("coordinate_transformation_mode", transform, _TRANSFORMS)
    crops = transform == "tf_crop_and_resize"
    require(not crops or roi is not None, "cropping without a region")
    if bool(sizes) == bool(scales) or len(sizes or scales) != len(axes):
        raise ValueError(f"it needs either sizes or scales, for {len(axes)} axes")
    olds = [x.size(axis) for axis in axes]
    if scales:
        sizes = list(map(_scaled, olds, scales))
    elif keep_aspect_ratio_policy != "stretch":
        sizes, scales = _with_aspect_kept(olds, sizes, keep_aspect_ratio_policy)

    if all(statically_known_true(old == new) for old, new in zip(olds, sizes, strict=True)):
        return x  # as in ONNX Runtime, whatever the scales and the region

    x, is_outside = x if mode == "nearest" else widened(x), None
    for i, (axis, old, new) in enumerate(zip(axes, olds, sizes, strict=True)):
        is_kept = statically_known_true(old == new)
        if scales[i] == 1 if scales else is_kept:
            continue
        limits.require_shape([*x.movedim(axis, 0).shape[1:], new])
        kind = {"dtype": torch.float32, "device": x.device}
        lengths = [torch.full((), size, **kind) for size in (old, new)]  # type: ignore[call-overload]
        scale = torch.full((), scales[i], **kind) if scales else lengths[1] / lengths[0]  # type: ignore[call-overload]
        crop = roi.detach().float().view(2, -1)[:, i] if crops and roi is not None else None
        index = torch.arange(new, device=x.device).float()
        positions = _positions(lengths[0], lengths[1], scale, index, transform, crop)
        if crops:
            is_past = along((positions < 0) | (positions > old - 1), axis, x.dim())
            is_outside = is_past if is_outside is None else is_outside | is_past
        if mode == "nearest":
            rounding = nearest_mode
            if rounding == "simple":  # as before opset 11
                rounding = "ceil" if scales[i] < 1 else "floor"
            x = x.index_select(axis, _ROUNDINGS[rounding](positions).clamp(0, old - 1).long())
            continue
        if antialias and is_kept:
            continue
        stretch = max(1 / scales[i] if scales else int(old) / int(new), 1) if antialias else 1
        weigh = _cubic(cubic_coeff_a) if mode == "cubic" else lambda d: (1 - d).clamp_min(0)
        reach = 2 if mode == "cubic" else 1
        x = _interpolate(x, axis, positions, weigh, reach, stretch, bool(exclude_outside))
    if mode != "nearest" and not dtype.is_floating_point:
        # ONNX Runtime truncates. The margin keeps a flat region from losing a step to rounding.
        x = x.round() if antialias else x + x.sign() * 1e-4
        x = x.clamp(*extremes_of(dtype))
    return (x if is_outside is None else torch.where(is_outside, extrapolation_value, x)).to(dtype)


@op("Upsample")
def upsample(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
    return _resize(x, None, scales, (), mode=mode.removeprefix("bi"), **how)  # type: ignore[arg-type]


@op("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Floats = (),
    sizes: Ints = (),
    **how: Any,
) -> Tensor:
    return _resize(x, roi, scales, sizes, **how)
