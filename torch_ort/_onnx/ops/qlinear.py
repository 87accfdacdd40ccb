"""ONNX Runtime's ops from quantized tensors to a quantized one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import dtypes
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.fused import plus
from torch_ort._onnx.ops.integers import multiply_integers
from torch_ort._onnx.ops.quantized import saturated
from torch_ort._onnx.ops.windows import average_pool, average_whole_windows, global_average_pool
from torch_ort._onnx.table import Ints, contrib


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (x.float() if zero is None else x.float() - zero) * scale


def _like(x: Tensor, y: Tensor, scale: Tensor | None, zero: Tensor | None) -> Any:
    if scale is None:
        raise ValueError("the scale of its result is missing")
    return saturated(y / scale, zero, dtypes.type_of(x))


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    def run(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None = None,
        scale: Tensor | None = None,
        zero: Tensor | None = None,
    ) -> Any:
        return _like(a, function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero)

    return run


contrib("QLinearAdd")(_binary(torch.add))
contrib("QLinearMul")(_binary(torch.mul))


@contrib("QLinearSigmoid")
def sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Any:
    return _like(x, _real(x, x_scale, x_zero).sigmoid(), scale, zero)


@contrib("QLinearLeakyRelu")
def leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Any:
    return _like(x, F.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero)


@contrib("QLinearSoftmax")
def softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Any:
    """`opset` is that of the Softmax which was quantized."""
    real = _real(x, x_scale, x_zero)
    y = real.softmax(axis) if opset >= 13 else real.flatten(axis).softmax(-1).reshape(x.shape)
    return _like(x, y, scale, zero)


@contrib("QLinearWhere")
def where(condition: Tensor, *rest: Tensor) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = rest
    y = torch.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _like(a, y, scale, zero)


@contrib("QLinearAveragePool")
def average_windows(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    # ONNX Runtime counts what hangs over the padding here, and not in AveragePool.
    pool = average_whole_windows if count_include_pad else average_pool
    axis = -1 if channels_last else 1
    means = pool(
        _real(x, x_scale, x_zero).movedim(axis, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        pads=pads,
        strides=strides,
    )
    return _like(x, means.movedim(1, axis), scale, zero)


@contrib("QLinearGlobalAveragePool")
def average(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    channels_last: int = 0,
) -> Any:
    axis = -1 if channels_last else 1
    means = global_average_pool(_real(x, x_scale, x_zero).movedim(axis, 1)).movedim(1, axis)
    return _like(x, means, scale, zero)


@contrib("QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Any:
    pieces = [_real(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return _like(zero, torch.cat(pieces, axis), scale, zero)


@contrib("QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Value,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    sums = multiply_integers(a.t() if transA else a, b.t() if transB else b, a_zero, b_zero)
    y = plus(sums, bias).float() * (alpha * a_scale * b_scale)
    return y if zero is None else _like(zero, y, scale, zero)
