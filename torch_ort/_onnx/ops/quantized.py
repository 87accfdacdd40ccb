"""From real numbers to integers, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._onnx import dtypes, known
from torch_ort._onnx.dtypes import Carried
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.conversions import convert
from torch_ort._onnx.ops.indexing import along
from torch_ort._onnx.ops.shapes import checked_axis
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
    values = x.new_zeros(1) if statically_known_true(x.numel() == 0) else x
    least, most = values.amin().clamp_max(0), values.amax().clamp_min(0)
    # CUDA would multiply by the reciprocal of a Python number, and round otherwise.
    scale = torch.where(most == least, 1, (most - least) / torch.full_like(most, 255))
    zero = (-least / scale).clamp(0, 255).round()
    return saturated(x / scale, zero, "UINT8"), scale, zero.to(torch.uint8)
