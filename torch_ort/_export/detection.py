"""The ops of torchvision that detectors use."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from torch_ort._export.layers import are_plain
from torch_ort._fx.markers import onnx_node, template


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    if not are_plain(boxes, scores) or not 0 <= threshold <= 1:
        return NotImplemented
    limits = (
        torch.tensor([torch.iinfo(torch.int32).max]),
        torch.tensor([threshold], dtype=torch.float32),
    )
    operands = [boxes[None], scores[None, None], *limits]
    return onnx_node("NonMaxSuppression", operands, [template([0, 3], torch.int64)], [[0]])[0][:, 2]


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    """With no branch on the number of boxes. Each class is moved to a region of its own."""
    corners = torch.cat([boxes.flatten(), boxes.new_zeros(1)])
    offsets = idxs.to(boxes.dtype) * (corners.max() - corners.min() + 1)
    return torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)


@contextlib.contextmanager
def without_branches() -> Iterator[None]:
    """torchvision's `batched_nms` is plain Python, which no mode is told about."""
    with contextlib.ExitStack() as stack:
        for name in {"torchvision.ops", "torchvision.ops.boxes"} & sys.modules.keys():
            stack.enter_context(mock.patch.object(sys.modules[name], "batched_nms", batched_nms))
        yield


def roi_align(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Any:
    if not are_plain(x, regions):
        return NotImplemented
    return onnx_node(
        "RoiAlign",
        [x, regions[:, 1:], regions[:, 0].long()],
        [template([regions.size(0), x.size(1), height, width])],
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(samples, 0),
        spatial_scale=float(scale),
    )[0]


def _taps(
    start: Tensor, length: Tensor, bins: int, samples: int, size: Any
) -> list[tuple[Tensor, Tensor]]:
    """The two neighbours of each sample along an axis, and their weights in its bin's average.

    Their shape is (regions, bins, samples). The samples that a region does not need weigh 0.
    """
    step = (length / bins)[:, None, None]
    counts = torch.full_like(step, samples) if samples > 0 else step.ceil()
    most: Any = (
        samples if samples > 0 else torch.cat([counts.flatten(), torch.ones(1)]).max().long().item()
    )
    torch._check(most >= 1)
    ranks, shares = torch.arange(most), counts.clamp(min=1)
    places = (
        start[:, None, None] + torch.arange(bins)[:, None] * step + (ranks + 0.5) * step / shares
    )
    weights = ((ranks < counts) & (places >= -1) & (places <= size)) / shares
    places = places.clamp(0, size - 1)
    low, fraction = places.floor().long(), places - places.floor()
    return [(low, weights * (1 - fraction)), ((low + 1).clamp(max=size - 1), weights * fraction)]


def sample_regions(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Any:
    """`roi_align` in plain ops."""
    if not are_plain(x, regions):
        return NotImplemented
    left, top, right, bottom = (regions[:, 1:] * scale - 0.5 * aligned).unbind(1)
    tall, wide = (n if aligned else n.clamp(min=1) for n in (bottom - top, right - left))
    pixels, images = x.permute(0, 2, 3, 1), regions[:, 0].long()[:, None, None, None, None]
    rows = _taps(top, tall, height, samples, x.size(2))
    columns = _taps(left, wide, width, samples, x.size(3))
    terms = (
        pixels[images, i[..., None, None], j[:, None, None]]
        * (a[..., None, None] * b[:, None, None])[..., None]
        for i, a in rows
        for j, b in columns
    )
    return sum(terms, next(terms)).sum((2, 4)).permute(0, 3, 1, 2).contiguous()
