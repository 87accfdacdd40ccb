"""Ops that sample an image between its pixels."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import known, limits
from torch_ort._onnx.dtypes import widened
from torch_ort._onnx.ops.indexing import along
from torch_ort._onnx.ops.windows import window_of
from torch_ort._onnx.table import Context, one_of, op, require

_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@op("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = _MODES.get(mode, mode)
    require(x.dim() == 4 or (x.dim() == 5 and mode != "bicubic"), f"{mode} at rank {x.dim()}")
    require(x.is_floating_point(), "sampling integers")
    wide = widened(x)
    y = F.grid_sample(wide, grid.to(wide.dtype), mode, padding_mode, bool(align_corners))
    return y.to(x.dtype)


def _corners(images: Tensor, points: list[Tensor]) -> list[Tensor]:
    """Each weighted neighbour of the points, which have a coordinate for each axis of the images.

    From images [n, channels, *sizes] and points [n, count] come terms [n, channels, count].
    """
    terms, flat = [], images.flatten(2)
    for steps in itertools.product((0, 1), repeat=len(points)):
        index, weight = torch.zeros_like(points[0], dtype=torch.int64), torch.ones_like(points[0])
        for point, step, size in zip(points, steps, images.shape[2:], strict=True):
            tap = point.detach().floor() + step
            nearness = 1 - (tap - point if step else point - tap)
            weight = weight * torch.where((tap >= 0) & (tap < size), nearness, 0)
            index = index * size + tap.clamp(0, size - 1).long()
        terms.append(flat.gather(2, index[:, None].expand(-1, flat.size(1), -1)) * weight[:, None])
    return terms


@op("DeformConv")
def convolve_deformed(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **rest: Any,
) -> Tensor:
    limits.require_settings("number of groups", group, offset_group)
    window = window_of(x, weight, rest)
    batch, sizes, count = x.size(0), offset.shape[2:], math.prod(window.kernel)
    offset = offset.reshape(batch * offset_group, count, window.rank, *sizes)
    padded, points = window.padded(x[:1, :1]), []
    for axis in range(window.rank):
        places = torch.arange(padded.size(2 + axis), device=x.device) - window.before[axis]
        plain = window.taps(along(places, axis, window.rank).expand_as(padded))[0]
        points.append((plain + offset[:, :, axis]).flatten(1))
    images = x.reshape(batch * offset_group, -1, *x.shape[2:])
    taps = torch.stack(_corners(images, points)).sum(0)
    if mask is not None:
        taps = taps * mask.reshape(batch * offset_group, 1, -1)
    columns = taps.reshape(batch, group, -1, math.prod(sizes))
    y = (weight.reshape(group, -1, columns.size(2)) @ columns).reshape(batch, -1, *sizes)
    return y if bias is None else y + along(bias, 1, y.dim())


def _align(image: Tensor, box: Any, bins: tuple[int, int], ratio: int, mode: str) -> Tensor:
    """`box` has the start and the length of each axis."""
    counts = [
        ratio or max(math.ceil(length / n), 1) for (_, length), n in zip(box, bins, strict=True)
    ]
    limits.require_shape([image.size(0), *bins, *counts])
    lines, is_inside = [], []
    for (start, length), n, count, size in zip(box, bins, counts, image.shape[1:], strict=True):
        steps = torch.arange(n * count, dtype=image.dtype, device=image.device) + 0.5
        line = float(start) + steps * float(length / n / count)
        lines.append(line.clamp(0, size - 1))
        is_inside.append((line >= -1) & (line <= size) & bool(ratio or length > 0))
    points = [x.reshape(1, -1) for x in torch.meshgrid(lines, indexing="ij")]
    terms = torch.cat(_corners(image[None], points))
    terms = torch.where((is_inside[0][:, None] & is_inside[1]).flatten(), terms, 0)
    terms = torch.unflatten(terms, 2, (bins[0], counts[0], bins[1], counts[1]))
    return terms.sum(0).mean((2, 4)) if mode == "avg" else terms.amax((0, 3, 5))


@op("RoiAlign")
def align_regions(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    context: Context,
) -> Tensor:
    one_of("mode", mode, ("avg", "max"))
    limits.require_settings("output's sizes", output_height, output_width)
    limits.require_settings("sampling_ratio", sampling_ratio, least=0)
    limits.require_shape([regions.size(0), x.size(1), output_height, output_width])
    transform = coordinate_transformation_mode if context.opset >= 16 else "output_half_pixel"
    one_of("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    corners = known.read(widened(regions), "its regions") * spatial_scale
    starts, lengths = corners[:, 1::-1], corners[:, :1:-1] - corners[:, 1::-1]
    if transform == "half_pixel":
        starts = starts - 0.5
    else:
        lengths = lengths.clip(min=1)
    bins, wide = (output_height, output_width), widened(x)
    aligned = [
        _align(wide[int(image)], list(zip(start, length, strict=True)), bins, sampling_ratio, mode)
        for image, start, length in zip(
            known.read(images, "its batch"), starts, lengths, strict=True
        )
    ]
    return torch.stack(aligned).to(x.dtype) if aligned else x.new_zeros(0, x.size(1), *bins)
