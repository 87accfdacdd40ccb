"""Formulas for ONNX models, of the arithmetic and random ops that have no rule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ort._private import OpOverload

aten = torch.ops.aten
_MOST_INTEGERS = 1 << 24  # that a uniform number tells apart


def _signbit(x: Tensor) -> Tensor:
    """ONNX cannot read the sign of a NaN."""
    return (x < 0) | (1 / x < 0)


def _copysign(x: Tensor, sign: Any) -> Any:
    sign = sign if isinstance(sign, Tensor) else torch.full((), sign, dtype=torch.float64)
    size = x.abs() if x.is_floating_point() else x.abs() * 1.0
    return size * torch.where(_signbit(sign), -1, 1).to(torch.result_type(size, sign))


def _isinf(x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    return x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.is_floating_point() or not x.is_floating_point():
        return x * torch.pow(2.0, exponent)
    # In three factors, as backend/ops/ldexp.cpp explains.
    whole = exponent.double().clamp(-2100, 2100)
    third = (whole / 3).trunc()
    factor = torch.pow(2.0, third)
    return (x.double() * factor * factor * torch.pow(2.0, whole - 2 * third)).to(x.dtype)


def _slogdet(x: Tensor) -> Any:
    """ONNX has only the determinant itself. That of a small matrix stays in range once the largest
    element of each row and column is 1."""
    if x.dtype != torch.float32 or not isinstance(x.size(-1), int) or not 1 <= x.size(-1) <= 8:
        return NotImplemented
    scaled, logarithms = x, []
    for axis in (-1, -2):
        largest = scaled.abs().amax(axis, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
        scaled = scaled / largest
        logarithms.append(largest.log().sum((-2, -1)))
    value = aten._linalg_det(scaled)[0]
    return value.sign(), sum(logarithms, value.abs().log()), *aten._linalg_det(x)[1:]


def _antialiased(
    x: Tensor, size: Any, align_corners: bool, scales_h: Any = None, scales_w: Any = None
) -> Any:
    """For the bilinear resizing that ONNX's Resize would place otherwise."""
    is_static = all(isinstance(n, int) for n in (*x.shape[2:], *size))
    if not (align_corners or scales_h or scales_w) or not is_static or x.dtype != torch.float32:
        return NotImplemented
    for new, factor in (size[1], scales_w), (size[0], scales_h):
        if (old := x.size(-1)) != new:
            step = 1 / factor if factor else old / new
            step = (old - 1) / max(new - 1, 1) * (new > 1) if align_corners else step
            reach, centers = max(step, 1), (torch.arange(new)[:, None] + 0.5) * step
            taps = (centers - reach + 0.5).long().clamp(min=0) + torch.arange(
                2 * math.ceil(reach) + 1
            )
            weights = (1 - (taps + 0.5 - centers).abs() / reach).clamp(min=0) * (taps < old)
            weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
            pixels = aten.index(x, [None, None, None, taps.clamp(max=old - 1)])
            x = (pixels.masked_fill(weights == 0, 0) * weights).sum(-1)
        x = x.transpose(-1, -2)
    return x.clone(memory_format=torch.contiguous_format)


def _batch_norm_with_update(*arguments: Any) -> Any:
    *tensors, momentum, epsilon = arguments
    *results, mean, variance = aten._native_batch_norm_legit_functional(
        *tensors, True, momentum, epsilon
    )
    return *results, torch.empty(0, dtype=torch.uint8), mean, variance


def _randint(low: Any, high: Any, size: Any, dtype: Any = None, **_: Any) -> Any:
    if high - low > _MOST_INTEGERS:
        return NotImplemented
    steps = (torch.rand(size, dtype=torch.float64) * (high - low)).long()
    return (steps.clamp(max=high - low - 1) + low).to(dtype or torch.int64)


def _randint_like(x: Tensor, *bounds: Any, dtype: Any = None, **_: Any) -> Any:
    low, high = (0, *bounds)[-2:]
    return _randint(low, high, x.shape, dtype or x.dtype)


def _normal(
    mean: float, std: float, size: Any, dtype: Any = None, generator: Any = None, **_: Any
) -> Any:
    return NotImplemented if generator else torch.randn(size, dtype=dtype) * std + mean


def _rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if generator:
        return NotImplemented
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, torch.rand_like(x) * (upper - lower) + lower, 1)
    return x * slopes, slopes


FORMULAS: dict[OpOverload, Callable[..., Any]] = {
    aten.copysign.Tensor: _copysign,
    aten.copysign.Scalar: _copysign,
    aten.signbit.default: _signbit,
    aten.isinf.default: _isinf,
    aten.ldexp.Tensor: _ldexp,
    aten._linalg_slogdet.default: _slogdet,
    aten._upsample_bilinear2d_aa.default: _antialiased,
    aten.dist.default: lambda a, b, p=2: torch.linalg.vector_norm(a - b, p),
    aten._batch_norm_with_update_functional.default: _batch_norm_with_update,
    aten.randint.default: lambda *args, **options: _randint(0, *args, **options),
    aten.randint.low: _randint,
    aten.randint_like.default: _randint_like,
    aten.randint_like.low_dtype: _randint_like,
    aten.normal.float_float: _normal,
    aten.rrelu_with_noise_functional.default: _rrelu,
}
