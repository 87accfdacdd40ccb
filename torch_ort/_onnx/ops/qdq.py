"""Layers whose operands come from `DequantizeLinear`: see `idioms.py` and `weight_only.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ort._onnx import dtypes, known
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.fused import plus
from torch_ort._onnx.ops.indexing import along
from torch_ort._onnx.ops.integers import convolve_integers, multiply_integers
from torch_ort._onnx.ops.products import gemm, multiply
from torch_ort._onnx.ops.quantized import dequantize
from torch_ort._onnx.ops.windows import convolve
from torch_ort._onnx.table import Context, op
from torch_ort._quantization import ops

CODED_LAYER = "a layer with a dequantized weight"
DEQUANTIZED_LAYER = "a dequantized layer"
LAYERS: dict[str, Callable[..., Tensor]] = {"Conv": convolve, "Gemm": gemm, "MatMul": multiply}


def _bytes(value: Value, context: Context) -> Tensor | None:
    typed = known.to_typed(value, context.device)
    return dtypes.bare(typed) if dtypes.type_of(typed) in ("INT8", "UINT8") else None


@op(DEQUANTIZED_LAYER)
def dequantized_layer(
    x: Value,
    x_scale: Tensor,
    x_zero: Value,
    weight: Value,
    scale: Tensor,
    zero: Value,
    bias: Tensor | None = None,
    *,
    layer: str,
    axes: tuple[int, int],
    how: dict[str, Any],
    context: Context,
) -> Tensor:
    """It sums in integers if there are bytes, with scales that are the same throughout each sum."""
    a, b = _bytes(x, context), _bytes(weight, context)
    outputs = 0 if layer == "Conv" or how.get("transB") else 1
    is_plain = layer == "Conv" or (
        (how.get("alpha", 1), how.get("beta", 1), how.get("transA", 0)) == (1, 1, 0)
    )
    if (
        a is None
        or b is None
        or not is_plain
        or (b.dim() == 2) == (layer == "Conv")
        or x_scale.numel() != 1
        or not (
            scale.numel() == 1 or (axes[1] % b.dim(), scale.shape) == (outputs, (b.size(outputs),))
        )
    ):
        operands = zip((x, weight), (x_scale, scale), (x_zero, zero), axes, strict=True)
        reals = [dequantize(*parts, axis=axis, context=context) for *parts, axis in operands]
        return LAYERS[layer](*reals, *([] if bias is None else [bias]), **how)
    point = None if x_zero is None else known.to_tensor(x_zero, context.device)
    factors = x_scale.float().reshape(()) * scale.float().flatten()
    if layer == "Conv":
        y = convolve_integers(a, b, point, zero, **how) * along(factors, 1, a.dim())
        return plus(y, None if bias is None else along(bias, 1, a.dim())).to(x_scale.dtype)
    y = multiply_integers(a, b.t() if outputs == 0 else b, point, zero) * factors
    return plus(y, bias).to(x_scale.dtype)


@op(CODED_LAYER)
def coded_layer(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Signed codes have 8 bits, and unsigned ones are pairs of 4 bits."""
    is_packed = codes.dtype == torch.uint8
    features = codes.size(1) * (2 if is_packed else 1)
    if x.size(-1) != features:
        raise ValueError(f"its input has {x.size(-1)} features, but its weight has {features}")
    block = 0 if scales.size(1) == 1 else features // scales.size(1)
    weight = ops.CodedWeight(codes, scales, zeros, "uint4" if is_packed else "int8", block)
    if bias is not None and bias.shape == codes.shape[:1]:
        return ops.linear(x, weight, bias)
    return plus(ops.linear(x, weight), bias)
