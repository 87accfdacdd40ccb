"""ONNX Runtime's fused activations, products, norms and embeddings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import limits
from torch_ort._onnx.ops.activations import named
from torch_ort._onnx.ops.products import gemm
from torch_ort._onnx.ops.windows import convolve
from torch_ort._onnx.table import Context, Floats, Ints, contrib, one_of, require


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@contrib("Gelu", "BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(plus(x, bias))


@contrib("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(plus(x, bias), approximate="tanh")


@contrib("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * (alpha * x).sigmoid()


@contrib("GemmFastGelu")
def multiply_and_gelu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(x @ weight, bias)


@contrib("BiasSplitGelu")
def gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = (x + bias).chunk(2, -1)
    return values * F.gelu(gates)


@contrib("BiasAdd")
def add_bias_and_skip(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@contrib("FusedMatMul")
def multiply_turned(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(x: Tensor, matrix: int, batch: int) -> Tensor:
        x = x.movedim(0, -2) if batch else x
        return x.mT if matrix and x.dim() > 1 else x

    return alpha * (turned(a, transA, transBatchA) @ turned(b, transB, transBatchB))


@contrib("FusedGemm")
def gemm_and_activate(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    settings = ([] if x is None else [x] for x in (activation_alpha, activation_beta))
    [function] = named([activation], *settings)
    return function(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB))


@contrib("FusedConv")
def convolve_and_activate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    how: Any = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    y = plus(convolve(x, weight, bias, group=group, **how), skip)
    if not activation:
        return y
    [function] = named([activation], activation_params[:1], activation_params[1:])
    return function(y)


@contrib("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    context: Context,
) -> Any:
    require(not any(context.outputs[1:3]), "an output of statistics")
    total = plus(x + skip, bias)
    return F.layer_norm(total, x.shape[-1:], scale, shift, epsilon), None, None, total


@contrib("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    context: Context,
) -> Any:
    require(not any(context.outputs[1:3]), "an output of statistics")
    total = plus(x + skip, bias)
    return F.rms_norm(total, x.shape[-1:], scale, epsilon), None, None, total


def lengths_of(ids: Tensor, mask: Tensor | None) -> Tensor:
    return (torch.zeros_like(ids) if mask is None else mask == 1).sum(1, dtype=torch.int32)


@contrib("EmbedLayerNormalization")
def embed(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    """The second output is the length of each sequence."""
    one_of("mask_index_type", mask_index_type, (0, 1))
    if words is None or positions is None or (segments is None) != (segment_ids is None):
        raise ValueError("a table of embeddings is missing")
    if position_ids is None:
        position_ids = torch.arange(ids.size(1), device=ids.device)
    total = F.embedding(ids, words) + F.embedding(position_ids, positions)
    if segments is not None and segment_ids is not None:
        total = total + F.embedding(segment_ids, segments)
    return (
        F.layer_norm(total, total.shape[-1:], scale, shift, epsilon),
        lengths_of(ids, mask),
        total,
    )


@contrib("GroupNorm")
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    one_of("activation", activation, (0, 1))
    limits.require_settings("number of groups", groups)
    axis = -1 if channels_last else 1
    y = F.group_norm(x.movedim(axis, 1), groups, scale.to(x.dtype), shift.to(x.dtype), epsilon)
    return (F.silu(y) if activation else y).movedim(1, axis)


@contrib("SkipGroupNorm")
def skip_group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Any:
    require(channels_last, "channels_last=0")
    total = plus(x + (skip[:, None, None] if skip.dim() == 2 else skip), bias)
    return group_norm(
        total, scale, shift, groups=groups, activation=activation, epsilon=epsilon
    ), total


@contrib("NhwcConv")
def convolve_channels_last(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    how: Any = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    y = convolve(x.movedim(-1, 1), weight.movedim(-1, 1), bias, group=group, **how)
    return y.movedim(1, -1)
