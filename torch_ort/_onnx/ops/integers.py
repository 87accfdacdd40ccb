"""Products and convolutions of integers, which are exact."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._onnx import dtypes, known, limits
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.indexing import along
from torch_ort._onnx.ops.quantized import saturated
from torch_ort._onnx.ops.shapes import pad_last
from torch_ort._onnx.ops.windows import window_of
from torch_ort._onnx.table import Ints, op
from torch_ort._quantization.ops import integer_convolution

# float32 holds each sum of so many products of bytes.
_MOST_EXACT_TERMS = 256


def _of_rows(factors: Tensor) -> Tensor:
    if factors.numel() == 1:
        return factors.reshape(())
    return factors[:, None] if factors.dim() == 1 else factors


def _unsigned(x: Tensor) -> Tensor:
    return x if x.dtype == torch.uint8 else (x.short() + 128).to(torch.uint8)


def _zero_of(x: Tensor, zero: Value) -> Tensor:
    return x.new_zeros(()) if zero is None else known.to_tensor(zero, x.device)


def _window_sums(
    x: Tensor, zero: Tensor, kernel: Ints, strides: Ints, padding: Ints, dilations: Ints
) -> Tensor:
    """The sum of `x - zero` over all channels of each window."""
    totals = x.sum(1, keepdim=True, dtype=torch.int32) - x.size(1) * zero.int()
    totals = pad_last(totals, padding, padding)
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        taps = totals.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        totals = taps.sum(-1, dtype=torch.int32)
    return totals


def _convolve_bytes(
    x: Tensor, weight: Tensor, x_zero: Tensor, weight_zero: Value, *window: Any
) -> Tensor:
    """Most weights are known to be symmetric, and then need no sums of the input."""
    center = 0 if weight.dtype == torch.int8 else 128
    x, x_zero = _unsigned(x), _unsigned(x_zero)
    filters = (weight.short() - center).to(torch.int8) if center else weight
    sums = integer_convolution(x, filters, x_zero, *window)
    given = np.zeros(()) if weight_zero is None else weight_zero
    if isinstance(given, np.ndarray) and (given == center).all():
        return sums
    totals = _window_sums(x, x_zero, list(weight.shape[2:]), *window)
    return sums - totals * along(_zero_of(weight, weight_zero).flatten().int() - center, 1, x.dim())


def _are_bytes(*tensors: Tensor) -> bool:
    return all(x.dtype in (torch.int8, torch.uint8) and x.numel() != 0 for x in tensors)


@op("MatMulInteger")
def multiply_integers(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Value = None
) -> Tensor:
    a_zero = _of_rows(_zero_of(a, a_zero))
    if not _are_bytes(a, b) or b.dim() != 2 or a_zero.dim() != 0 or a.size(-1) != b.size(0):
        return ((a.double() - a_zero) @ (b.double() - _zero_of(b, b_zero))).long().int()
    rows = a.reshape(-1, a.size(-1), 1)
    sums = _convolve_bytes(rows, b.t()[..., None], a_zero, b_zero, [1], [0], [1])
    return sums.view(*a.shape[:-1], b.size(1))


@op("ConvInteger")
def convolve_integers(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Value = None,
    *,
    group: int = 1,
    **rest: Any,
) -> Tensor:
    limits.require_settings("number of groups", group)
    window, x_zero = window_of(x, weight, rest), _zero_of(x, x_zero).reshape(())
    window.require_modest(x.size(0), weight.size(0))
    if statically_known_true(x.numel() == 0):
        return x.new_zeros(x.size(0), weight.size(0), *window.counts(), dtype=torch.int32)
    padding = window.before
    if not window.has_plain_padding(False):
        x, padding = window.padded(x - x_zero) + x_zero, [0] * window.rank  # bytes wrap around
    sliding = window.strides, padding, window.dilations
    if group == 1:
        return _convolve_bytes(x, weight, x_zero, weight_zero, *sliding)
    zeros = _zero_of(weight, weight_zero).flatten().expand(weight.size(0))
    if math.prod(weight.shape[1:]) > _MOST_EXACT_TERMS:
        parts = zip(x.chunk(group, 1), weight.chunk(group), zeros.chunk(group), strict=True)
        return torch.cat([_convolve_bytes(a, b, x_zero, zero, *sliding) for a, b, zero in parts], 1)
    filters = weight.float() - along(zeros, 0, weight.dim())
    with torch.autocast(x.device.type, enabled=False):
        sums = torch.convolution(x.float() - x_zero, filters, None, *sliding, False, [0], group)
    return sums.round().int()


def requantized(sums: Tensor, factor: Tensor, zero: Tensor) -> Any:
    return saturated(sums.float() * factor, zero, dtypes.type_of(zero))


@op("QLinearMatMul")
def multiply_quantized(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Value,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Any:
    if any(x.is_floating_point() for x in (a, b, y_zero)):
        raise NotImplementedError("float8 is not supported")
    factor = _of_rows(a_scale).float() * b_scale.float() / _of_rows(y_scale).float()
    return requantized(multiply_integers(a, b, a_zero, b_zero), factor, _of_rows(y_zero))


@op("QLinearConv")
def convolve_quantized(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Value,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **how: Any,
) -> Any:
    sums = convolve_integers(x, weight, x_zero, weight_zero, **how)
    sums = sums if bias is None else sums + along(bias, 1, x.dim())
    return requantized(sums, along(x_scale * weight_scale / y_scale, 1, x.dim()), y_zero)
