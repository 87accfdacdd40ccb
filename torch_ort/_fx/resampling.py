"""Traces `F.interpolate` as one op, whose rule is in aten_ops/rules/resizing.h."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torch_ort._private import suggest_memory_format

# By the mode and the input's rank: the rule's name for the mode, and PyTorch's for the op.
_MODES = {
    **{("nearest", rank): ("nearest", f"upsample_nearest{rank - 2}d") for rank in (3, 4, 5)},
    ("linear", 3): ("linear", "upsample_linear1d"),
    ("bilinear", 4): ("linear", "upsample_bilinear2d"),
    ("trilinear", 5): ("linear", "upsample_trilinear3d"),
    ("bicubic", 4): ("cubic", "upsample_bicubic2d"),
}
_OPS = {(kind, rank): name for (_, rank), (kind, name) in _MODES.items()}


def _settings(rank: int, mode: str, align_corners: bool, *scales: float | None) -> list[Any]:
    """The arguments of PyTorch's op after the sizes."""
    return [*([] if mode == "nearest" else [align_corners]), *scales[5 - rank :]]


@torch.library.custom_op("torch_ort::traced_resize", mutates_args=())
def _resize(
    x: Tensor,
    size: Sequence[int],
    mode: str,
    align_corners: bool,
    scales_d: float | None,
    scales_h: float | None,
    scales_w: float | None,
    is_channels_last: bool,
) -> Tensor:
    settings = _settings(x.dim(), mode, align_corners, scales_d, scales_h, scales_w)
    resized: Tensor = getattr(torch.ops.aten, _OPS[mode, x.dim()]).default(x, size, *settings)
    return resized.contiguous(memory_format=suggest_memory_format(x))


@_resize.register_fake
def _(x: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    shape, layout = [*x.shape[:2], *size], suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.shape, ctx.settings = inputs[0].shape, inputs[2:-1]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    op = getattr(torch.ops.aten, f"{_OPS[ctx.settings[0], grad.dim()]}_backward").default
    return op(grad, grad.shape[2:], ctx.shape, *_settings(grad.dim(), *ctx.settings)), *[None] * 7


_resize.register_autograd(_gradient, setup_context=_remember)


def _scaled(size: Any, factor: float) -> Any:
    if factor % 1 == 0:
        return size * int(factor)
    is_halving = factor < 1 and (1 / factor) in (2, 4, 8, 16, 32, 64)
    return size // int(1 / factor) if is_halving else torch.sym_int(size * factor)


def as_one_op(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """`F.interpolate`, or NotImplemented for a call that is not covered, or not valid."""
    old, given = input.shape[2:], scale_factor if size is None else size
    given = list(given) if isinstance(given, list | tuple) else [given] * len(old)
    kinds = (int | float) if size is None else (int | torch.SymInt)
    if (
        (mode, input.dim()) not in _MODES
        or len(given) != len(old)
        or not all(isinstance(x, kinds) for x in given)
        or (size is not None and (scale_factor is not None or recompute_scale_factor))
        or (mode == "nearest" and align_corners is not None)
        or antialias
        or not input.is_floating_point()
        or (torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float32)
    ):
        return NotImplemented
    new = given if size is not None else [_scaled(n, x) for n, x in zip(old, given, strict=True)]
    if any(isinstance(n, int) and n <= 0 for n in (*input.shape[1:], *new)):
        return NotImplemented
    scales = [] if size is not None or recompute_scale_factor else [*map(float, given)]
    is_channels_last = suggest_memory_format(input) != torch.contiguous_format and input.size(1) > 3
    settings = _MODES[mode, input.dim()][0], bool(align_corners), *[None] * (3 - len(scales))
    return _resize(input, new, *settings, *scales, bool(is_channels_last))


def _interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, *rest: Any, **options: Any
) -> Any:
    """PyTorch's formulas are right for whole factors, and for its CUDA kernels."""
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]
    is_fractional = any(isinstance(x, float) and x % 1 for x in factors) and not input.is_cuda
    arguments: Any = input, size, scale_factor, *rest
    result = as_one_op(*arguments, **options) if is_fractional else NotImplemented
    return F.interpolate(*arguments, **options) if result is NotImplemented else result


def unify_resampling(module: fx.GraphModule) -> None:
    """For a graph of Dynamo's, and the graphs within it."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            calls = [node for node in part.graph.nodes if node.target is F.interpolate]
            for node in calls:
                node.target = _interpolate
            if calls:
                part.recompile()
