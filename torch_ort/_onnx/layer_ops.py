"""Convolution, pooling, normalization, dropout, resizing and losses."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._onnx.shape_ops import pad_last
from torch_ort._onnx.table import Context, Ints, op, require


class _Window:
    """The attributes that convolution and pooling share, with their defaults."""

    def __init__(
        self,
        x: Tensor,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        dilations: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.rank = rank = len(kernel_shape)
        self.kernel = list(kernel_shape)
        self.dilations, self.strides = list(dilations or [1] * rank), list(strides or [1] * rank)
        self.before, self.after = list(pads[:rank] or [0] * rank), list(pads[rank:] or [0] * rank)
        for axis in range(rank if auto_pad.startswith("SAME") else 0):
            reach = (self.kernel[axis] - 1) * self.dilations[axis]
            total = torch.sym_max(reach - (x.size(2 + axis) - 1) % self.strides[axis], 0)
            self.before[axis] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            self.after[axis] = total - self.before[axis]

    def has_plain_padding(self, pools: bool) -> bool:
        """Whether PyTorch's op takes it."""
        return all(
            type(a) is int and type(b) is int and a == b and not (pools and 2 * a > size)
            for a, b, size in zip(self.before, self.after, self.kernel, strict=True)
        )

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        return pad_last(x, self.before, self.after, value)


@op("Conv")
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **rest: Any
) -> Tensor:
    window = _Window(x, **{"kernel_shape": weight.shape[2:], **rest})
    zeros = [0] * window.rank
    x, padding = (
        (x, window.before) if window.has_plain_padding(False) else (window.padded(x), zeros)
    )
    return torch.convolution(
        x, weight, bias, window.strides, padding, window.dilations, False, zeros, group
    )


@op("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **rest: Any,
) -> Tensor:
    require(not output_shape and "SAME" not in rest.get("auto_pad", ""), "automatic padding")
    window = _Window(x, **{"kernel_shape": weight.shape[2:], **rest})
    zeros = [0] * window.rank
    whole = torch.convolution(
        x,
        weight,
        bias,
        window.strides,
        zeros,
        window.dilations,
        True,
        output_padding or zeros,
        group,
    )
    return pad_last(whole, [-size for size in window.before], [-size for size in window.after])


def _pool(kind: str, rank: int) -> Any:
    if rank > 1:
        return getattr(F, f"{kind}{rank}d")

    def as_image(x: Tensor, *settings: Any) -> Any:
        """PyTorch's ops for one axis take its size for a constant."""
        neutral = 1, 1, 0, 1  # for the kernel, the strides, the padding and the dilations
        widened = [[neutral[i], *x] if isinstance(x, list) else x for i, x in enumerate(settings)]
        return _pool(kind, 2)(x.unsqueeze(2), *widened).squeeze(2)

    return as_image


@op("MaxPool")
def max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **rest: Any) -> Any:
    window = _Window(x, **rest)
    padding = window.before
    if not window.has_plain_padding(True):
        require(not ceil_mode, "ceil_mode with uneven padding")
        x, padding = (
            window.padded(x, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min),
            [0] * window.rank,
        )
    pool = _pool("max_pool", window.rank)
    return pool(x, window.kernel, window.strides, padding, window.dilations, bool(ceil_mode))


@op("AveragePool")
def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **rest: Any) -> Any:
    window = _Window(x, **rest)
    require(set(window.dilations) == {1}, "dilation")
    pool, sizes = _pool("avg_pool", window.rank), (window.kernel, window.strides)
    if window.has_plain_padding(True):
        return pool(x, *sizes, window.before, bool(ceil_mode), bool(count_include_pad))
    require(not ceil_mode, "ceil_mode with uneven padding")
    means = pool(window.padded(x), *sizes)
    return (
        means
        if count_include_pad
        else means / pool(window.padded(torch.ones_like(x[:1, :1])), *sizes)
    )


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True)


@op("BatchNormalization")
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
    require(spatial, "spatial=0")
    if not (training_mode and context.training):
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
    return F.group_norm(x, x.size(1), scale, bias, epsilon)


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return torch.native_layer_norm(x, shape, scale, bias, epsilon)
    y, *statistics = torch.native_layer_norm(x, shape, None, None, epsilon)
    return (y * scale if bias is None else y * scale + bias, *statistics)


@op("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale


@op("Dropout")
def dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0, context: Context
) -> Any:
    """The draws come from the device's generator or from the session, and not from `seed`."""
    if training_mode and context.training and ratio != 0:
        return torch.native_dropout(x, ratio, True)
    return x, torch.ones_like(x, dtype=torch.bool)


def _source_positions(x: Tensor, axis: int, size: int, scale: Any, mode: str) -> Tensor:
    index, old = torch.arange(size, dtype=torch.float64, device=x.device), x.size(axis)
    if mode == "align_corners":
        return torch.div(index * (old - 1), torch.sym_max(size - 1, 1))
    require(mode in ("asymmetric", "half_pixel", "pytorch_half_pixel"), f"the mode '{mode}'")
    shift = 0 if mode == "asymmetric" else 0.5
    positions: Tensor = (index + shift) * old / size if scale is None else (index + shift) / scale
    is_lone = mode == "pytorch_half_pixel" and statically_known_true(size == 1)
    return index if is_lone else (positions - shift).clamp(0, old - 1)


_ROUNDINGS: dict[str, Any] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
}


@op("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Sequence[float] = (),
    sizes: Ints = (),
    *,
    axes: Ints = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    context: Context,
    **of_other_modes: Any,
) -> Tensor:
    require(context.opset >= 11, "its form before opset 11")
    require(mode in ("nearest", "linear") and not antialias, "cubic or antialiased resizing")
    require(keep_aspect_ratio_policy == "stretch", "keep_aspect_ratio_policy")
    for position, axis in enumerate(axes or range(x.dim())):
        scale = None if sizes else scales[position]
        if scale is None:
            size = sizes[position]
        else:
            numerator, denominator = scale.as_integer_ratio()
            size = x.size(axis) * numerator // denominator
        if scale in (None, 1) and statically_known_true(size == x.size(axis)):
            continue
        source = _source_positions(x, axis, size, scale, coordinate_transformation_mode)
        if mode == "nearest":
            x = x.index_select(axis, _ROUNDINGS[nearest_mode](source).long())
        else:
            low, high = (x.index_select(axis, i.long()) for i in (source.floor(), source.ceil()))
            x = low.lerp(
                high, source.frac().to(x.dtype).view(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
            )
    return x


@op("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    return F.nll_loss(x, target.long(), weight, ignore_index=ignore_index, reduction=reduction)


@op("SoftmaxCrossEntropyLoss")
def cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, **how: Any) -> Any:
    log_probabilities = x.log_softmax(1)
    return negative_log_likelihood(log_probabilities, target, weight, **how), log_probabilities
