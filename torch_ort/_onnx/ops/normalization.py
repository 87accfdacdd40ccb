"""Normalizations."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import dtypes, limits
from torch_ort._onnx.dtypes import widened
from torch_ort._onnx.ops.shapes import checked_axis, pad_last
from torch_ort._onnx.table import CONTRIB, Context, contrib, one_of, op


@op("BatchNormalization", folds=False)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    context: Context,
) -> Any:
    if not spatial and scale.dim() > 1:  # each element of a sample has its own statistics
        return (x - mean) * (scale * (variance + epsilon).rsqrt()) + bias
    if not (training_mode and context.training):
        if mean.requires_grad or variance.requires_grad:  # which PyTorch's op refuses
            gain = scale * (variance + epsilon).rsqrt()
            y = ((x.movedim(1, -1) - mean) * gain + bias).movedim(-1, 1).to(x.dtype)
        else:
            y = F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
        return (y, mean, variance) if training_mode else y
    seen_variance, seen_mean = torch.var_mean(x.detach(), [0, *range(2, x.dim())], correction=0)
    return (
        F.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon),
        seen_mean.to(mean.dtype).lerp(mean, momentum),
        seen_variance.to(variance.dtype).lerp(variance, momentum),
    )


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    limits.require_settings("number of channels", x.size(1))
    return torch.group_norm(x, x.size(1), scale, bias, epsilon)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """PyTorch's kernels take their statistics in float32 at least, which is never too coarse."""
    return x.double() if dtypes.dtype_of(stash_type) == torch.float64 else x


@op("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    limits.require_settings("num_groups", num_groups)
    x_, scale, bias = (_stashed(each, stash_type) for each in (x, scale, bias))
    return torch.group_norm(x_, num_groups, scale, bias, epsilon).to(x.dtype)


@op("LayerNormalization", f"{CONTRIB}.LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> Any:
    shape, wide = x.shape[checked_axis(axis, x.dim()) :], _stashed(x, stash_type)
    if len(context.outputs) > 1:
        wide = widened(wide)
    elif wide is x and scale.shape == shape and (bias is None or bias.shape == shape):
        return torch.native_layer_norm(x, shape, scale, bias, epsilon)[0]
    y, *statistics = torch.native_layer_norm(wide, shape, None, None, epsilon)
    y = y.to(x.dtype) * scale
    return y if bias is None else y + bias, *(z.to(dtypes.dtype_of(stash_type)) for z in statistics)


@op("RMSNormalization")
@contrib("SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[checked_axis(axis, x.dim()) :]
    return F.rms_norm(_stashed(x, stash_type), shape, eps=epsilon).to(scale.dtype) * scale


@op("LpNormalization")
def unit_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, (1, 2))
    norm = torch.linalg.vector_norm(x.double(), p, axis, keepdim=True)
    return torch.div(x, torch.where(norm == 0, 1, norm)).to(x.dtype)


@op("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    limits.require_settings("size", size)
    squares = widened(x).square().movedim(1, -1)
    padded = pad_last(squares, [(size - 1) // 2], [math.ceil((size - 1) / 2)])
    means = F.avg_pool2d(padded.reshape(-1, 1, 1, padded.size(-1)), (1, size), 1)
    return torch.div(x, (bias + alpha * means.reshape(squares.shape).movedim(-1, 1)) ** beta).to(
        x.dtype
    )
