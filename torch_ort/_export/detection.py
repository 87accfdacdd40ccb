"""The ops of torchvision that detectors use."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_ort._export.layers import are_plain
from torch_ort._integrations import vision
from torch_ort._support.thread_patches import replaced
from torch_ort._tracing.markers import onnx_node, template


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
            stack.enter_context(replaced(sys.modules[name], "batched_nms", batched_nms))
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


def sample_regions(x: Tensor, regions: Tensor, *settings: Any) -> Any:
    """`roi_align` in plain ops."""
    return vision.roi_align(x, regions, *settings) if are_plain(x, regions) else NotImplemented
