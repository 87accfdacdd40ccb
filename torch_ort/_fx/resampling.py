"""Resizing by a factor that may leave an axis at its size, or at twice its size.

At such sizes PyTorch's CPU kernels disregard the factor, and its formulas for tracing do not. A
factor of 1.3 takes 3 pixels to 3, which are copied and not sampled at steps of 1 / 1.3.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torch_ort._private import suggest_memory_format

_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
# Up to this height plus width, nearest resizing takes the kernel for the channels-last layout.
_SMALL_IMAGE = 128


def _size(size: Any, like: Tensor) -> Tensor:
    """As a tensor, so that comparing it is no branch."""
    return torch.scalar_tensor(size, dtype=torch.int64, device=like.device)


def _nearest(x: Tensor, sizes: list[Any], factors: list[float]) -> Tensor:
    """Only the kernel for the channels-last layout disregards the factor."""
    if suggest_memory_format(x) != torch.contiguous_format and x.size(1) > 3:
        disregards = _size(1, x) == 1
    else:
        disregards = _size(sum(sizes), x) <= (_SMALL_IMAGE if x.dim() == 4 else -1)
    for axis, new, factor in zip(range(2, x.dim()), sizes, factors, strict=True):
        old, positions = x.size(axis), torch.arange(new, device=x.device)
        sources = (positions.float() * (1 / factor)).long().minimum(_size(old - 1, x))
        if (whole := int(factor)) in (1, 2):
            is_whole = disregards & (_size(new, x) == _size(whole * old, x))
            sources = torch.where(is_whole, positions // whole, sources)
        x = x.index_select(axis, sources)
    return x


def _linear(x: Tensor, sizes: list[Any], factors: list[float]) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, new, factor in zip(range(2, x.dim()), sizes, factors, strict=True):
        old, positions = x.size(axis), torch.arange(new, dtype=y.dtype, device=x.device)
        is_kept, last = _size(new, x) == _size(old, x), _size(old - 1, x)
        places = ((positions + 0.5) * (1 / factor) - 0.5).clamp(min=0)
        places = torch.where(is_kept, positions, places)
        low = places.long().minimum(last)
        high = (low + (~is_kept).long()).minimum(last)
        weight = (places - low).view(-1, *[1] * (x.dim() - 1 - axis))
        first, second = (y.index_select(axis, each) for each in (low, high))
        y = first * (1 - weight) + second * weight
    return y.to(x.dtype)


def at_kept_sizes(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """`F.interpolate`, or NotImplemented where the formula for tracing is right at every size."""
    is_list = isinstance(scale_factor, list | tuple)
    factors = list(scale_factor) if is_list else [scale_factor] * (input.dim() - 2)
    is_nearest = mode == "nearest" and align_corners is None and input.dim() in (4, 5)
    is_linear = mode == _LINEAR_MODES.get(input.dim()) and input.is_floating_point()
    is_plain = size is None and not (align_corners or recompute_scale_factor or antialias)
    if not (is_nearest or is_linear) or not is_plain or input.is_cuda:
        return NotImplemented
    if len(factors) != input.dim() - 2 or not all(isinstance(x, int | float) for x in factors):
        return NotImplemented
    # With any other factor, only an axis of one pixel keeps or doubles its size.
    wholes = (1, 2) if is_nearest else (1,)
    if not any(
        whole < factor < whole + 0.5 and (not isinstance(n, int) or int(n * factor) == whole * n)
        for n, factor in zip(input.shape[2:], factors, strict=True)
        for whole in wholes
    ):
        return NotImplemented
    sizes = [torch.sym_int(n * x) for n, x in zip(input.shape[2:], factors, strict=True)]
    resized = (_nearest if is_nearest else _linear)(input, sizes, factors)
    return resized.contiguous(memory_format=suggest_memory_format(input))


def _interpolate(*args: Any, **kwargs: Any) -> Any:
    result = at_kept_sizes(*args, **kwargs)
    return F.interpolate(*args, **kwargs) if result is NotImplemented else result


def unify_resampling(module: fx.GraphModule) -> None:
    """For a graph of Dynamo's, and the graphs within it."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            calls = [node for node in part.graph.nodes if node.target is F.interpolate]
            for node in calls:
                node.target = _interpolate
            if calls:
                part.recompile()
