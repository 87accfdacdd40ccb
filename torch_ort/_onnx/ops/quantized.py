"""Quantization, and products of integers, which are exact."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ort._onnx import dtypes, known, limits
from torch_ort._onnx.dtypes import Carried
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.conversions import convert
from torch_ort._onnx.ops.indexing import along
from torch_ort._onnx.ops.shapes import checked_axis
from torch_ort._onnx.ops.windows import window_of
from torch_ort._onnx.table import CONTRIB, Context, op


def spread(factors: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points of a whole tensor, an axis or its blocks, to broadcast against it."""
    if block_size == 0 and factors.numel() == 1:
        return factors.reshape(())
    axis = checked_axis(axis, x.dim())
    if block_size == 0:
        if factors.shape != (x.size(axis),):
            raise ValueError(f"{list(factors.shape)} factors do not fit {x.size(axis)} elements")
        return along(factors, axis, x.dim())
    if block_size < 0:
        raise ValueError(f"its block_size is {block_size}")
    blocks = torch.arange(x.size(axis), device=x.device) // block_size
    return factors.index_select(axis, blocks)


def _real(value: Value, context: Context) -> Tensor:
    typed = known.to_typed(value, context.device)
    is_plain = isinstance(typed, Tensor) and typed.is_floating_point() and typed.itemsize > 1
    return dtypes.bare(typed if is_plain else convert(typed, "FLOAT"))


def saturated(x: Tensor, zero: Tensor | None, kind: str) -> Tensor | Carried:
    steps = dtypes.widened(x).round()
    return dtypes.typed(
        (steps if zero is None else steps + zero).clamp(*dtypes.range_of(kind)), kind
    )


@op("QuantizeLinear", f"{CONTRIB}.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    context: Context,
) -> Value:
    kind, shift = dtypes.name_of(output_dtype) if output_dtype else "UINT8", None
    if zero is not None:
        kind = dtypes.type_of(known.to_typed(zero, context.device))
        shift = spread(_real(zero, context), x, axis, block_size)
    divisor = spread(_real(scale, context), x, axis, block_size)
    dtype = dtypes.dtype_of(precision) if precision else divisor.dtype
    steps = x.detach().to(dtype) / divisor.to(dtype)
    if dtypes.is_integer(kind):
        return saturated(steps, shift, kind)
    shifted = steps if shift is None else torch.where(shift == 0, steps, steps + shift)
    return convert(shifted, kind, saturate)


@op("DequantizeLinear", f"{CONTRIB}.DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    context: Context,
) -> Tensor:
    steps, factor = _real(x, context).float(), _real(scale, context)
    if zero is not None:
        steps = steps - spread(_real(zero, context), steps, axis, block_size)
    y = steps * spread(factor, steps, axis, block_size)
    return y.to(dtypes.dtype_of(output_dtype) if output_dtype else factor.dtype)


@op("DynamicQuantizeLinear")
def quantize_to_fit(x: Tensor) -> Any:
    x = x.detach()
    least, most = x.amin().clamp_max(0), x.amax().clamp_min(0)
    # CUDA would multiply by the reciprocal of a Python number, and round otherwise.
    scale = torch.where(most == least, 1, (most - least) / torch.full_like(most, 255))
    zero = (-least / scale).clamp(0, 255).round()
    return saturated(x / scale, zero, "UINT8"), scale, zero.to(torch.uint8)


def _of_rows(factors: Tensor) -> Tensor:
    return (
        factors.reshape(())
        if factors.numel() == 1
        else factors[:, None]
        if factors.dim() == 1
        else factors
    )


def _signed(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
    """As int8, with the zero point as int32."""
    point = x.new_zeros((), dtype=torch.int32) if zero is None else zero.int()
    return (x, point) if x.dtype == torch.int8 else ((x.int() - 128).to(torch.int8), point - 128)


@op("MatMulInteger")
def multiply_integers(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero = None if a_zero is None else _of_rows(a_zero)
    if a.device.type != "ort" or b.dim() != 2 or a.dim() < 2:
        a, b = (
            x.double() if zero is None else x.double() - zero
            for x, zero in ((a, a_zero), (b, b_zero))
        )
        return (a @ b).long().int()
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    product: Tensor = torch.ops.aten._int_mm(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])
    rows, columns = a.sum(-1, keepdim=True, dtype=torch.int32), b.sum(0, dtype=torch.int32)
    return product - b_zero * rows - a_zero * (columns - b.size(0) * b_zero)


@op("ConvInteger")
def convolve_integers(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **rest: Any,
) -> Tensor:
    """A convolution in float32 would round, and one in float64 has no lowering."""
    limits.require_settings("number of groups", group)
    window, filters = window_of(x, weight, rest), weight.flatten(1).double()
    taps = window.taps(
        window.padded(x.short() if x_zero is None else x.short() - x_zero.reshape(()))
    )
    sizes = taps.shape[3:]
    columns = taps.reshape(x.size(0), group, filters.size(1), math.prod(sizes)).double()
    filters = filters if weight_zero is None else filters - _of_rows(weight_zero)
    y: Tensor = filters.unflatten(0, (group, -1)) @ columns
    return y.reshape(x.size(0), weight.size(0), *sizes).long().int()


def requantized(sums: Tensor, factor: Tensor, zero: Tensor) -> Any:
    return saturated(sums.float() * factor, zero, dtypes.type_of(zero))


@op("QLinearMatMul")
def multiply_quantized(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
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
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **how: Any,
) -> Any:
    sums = convolve_integers(x, weight, x_zero, weight_zero, **how)
    sums = sums if bias is None else sums + along(bias, 1, x.dim())
    return requantized(sums, along(x_scale * weight_scale / y_scale, 1, x.dim()), y_zero)
