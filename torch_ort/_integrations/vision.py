"""torchvision's `nms` and `roi_align` for the device, written in ops that have rules."""

from typing import Any

import torch
from torch import Tensor

from torch_ort._private import check

# Boxes are settled this many at a time, in this many rounds between looks at the result.
BLOCK, ROUNDS = 512, 4


def _overlap(first: Tensor, second: Tensor, threshold: float) -> Tensor:
    """For each of the second boxes, which of the first cover too much of it."""
    (x1, y1, x2, y2), (u1, v1, u2, v2) = first.T[:, None], second.T[:, :, None]
    width, height = x2.minimum(u2) - x1.maximum(u1), y2.minimum(v2) - y1.maximum(v1)
    common = width.clamp(min=0) * height.clamp(min=0)
    share: Tensor = common / ((x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - common)
    # torchvision compares in float64, where a share of 0.3 in float32 is more than 0.3.
    rounded = torch.tensor(threshold, dtype=share.dtype, device="cpu").item()
    return share >= rounded if rounded > threshold else share > rounded


def _settle(boxes: Tensor, allowed: Tensor, threshold: float) -> Tensor:
    """A box stays unless an earlier one that stays overlaps it. Each round settles one at least."""
    overlaps, kept = _overlap(boxes, boxes, threshold).tril(-1), allowed
    while True:
        for _ in range(ROUNDS):
            before, kept = kept, allowed & ~(overlaps & kept).any(1)
        if not (before != kept).any():
            return kept


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if boxes.shape[1:] != (4,) or scores.shape != boxes.shape[:1]:
        raise RuntimeError(
            f"nms takes boxes of sizes [N, 4] and scores of sizes [N], but got "
            f"{list(boxes.shape)} and {list(scores.shape)}"
        )
    order = scores.argsort(descending=True, stable=True)
    if len(order) == 0:
        return order
    boxes = boxes.detach()[order].to(torch.promote_types(boxes.dtype, torch.float32))
    kept = torch.ones_like(order, dtype=torch.bool)
    for start in range(0, len(order), BLOCK):
        block, rest = slice(start, start + BLOCK), slice(start + BLOCK, None)
        kept[block] = _settle(boxes[block], kept[block], threshold)
        kept[rest] &= ~(_overlap(boxes[block], boxes[rest], threshold) & kept[block]).any(1)
    return order[kept]


def _taps(start: Tensor, length: Tensor, bins: int, samples: int, size: Any) -> tuple[Tensor, ...]:
    """Along an axis, the pixels that each bin of each region averages, and their weights.

    These are the two neighbours of each sample. A region that needs fewer samples than another
    gives the rest no weight.
    """
    step = (length / bins)[:, None, None]
    counts = torch.full_like(step, samples) if samples > 0 else step.ceil()
    most: Any = samples
    if samples <= 0:
        most = torch.cat([counts.flatten(), step.new_ones(1)]).max().long().item()
        check(most >= 1)
    ranks, shares = torch.arange(most, device=step.device), counts.clamp(min=1)
    starts = start[:, None, None] + torch.arange(bins, device=step.device)[:, None] * step
    places = starts + (ranks + 0.5).to(step.dtype) * step / shares
    weights = ((ranks < counts) & (places >= -1) & (places <= size)) / shares
    places = places.clamp(0, size - 1)
    low, fraction = places.floor().long(), places - places.floor()
    pixels = torch.cat([low, (low + 1).clamp(max=size - 1)], -1)
    return pixels, torch.cat([weights * (1 - fraction), weights * fraction], -1)


def _samples(
    sizes: Any, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Places in the batch's pixels, and their weights, as (regions, height, width, taps)."""
    regions = regions.to(torch.promote_types(regions.dtype, torch.float32))
    left, top, right, bottom = (regions[:, 1:] * scale - 0.5 * aligned).unbind(1)
    tall, wide = (n if aligned else n.clamp(min=1) for n in (bottom - top, right - left))
    i, a = (x[:, :, None, :, None] for x in _taps(top, tall, height, samples, sizes[2]))
    j, b = (x[:, None, :, None, :] for x in _taps(left, wide, width, samples, sizes[3]))
    images = regions[:, 0].long()[:, None, None, None, None]
    return ((images * sizes[2] + i) * sizes[3] + j).flatten(3), (a * b).flatten(3)


def roi_align(x: Tensor, regions: Tensor, *settings: Any) -> Tensor:
    if x.dim() != 4 or regions.shape[1:] != (5,):
        raise RuntimeError(
            f"roi_align takes an input of sizes [N, C, H, W] and regions of sizes [K, 5], but got "
            f"{list(x.shape)} and {list(regions.shape)}"
        )
    places, weights = _samples(x.shape, regions, *settings)
    terms = x.permute(0, 2, 3, 1).flatten(0, 2)[places] * weights[..., None]
    return terms.sum(3).permute(0, 3, 1, 2).to(x.dtype).contiguous()


def _roi_align_backward(
    gradient: Tensor, regions: Tensor, scale: float, height: int, width: int, *rest: Any
) -> Tensor:
    images, channels, rows, columns, *sampling = rest
    places, weights = _samples(rest[:4], regions, scale, height, width, *sampling)
    terms = gradient.permute(0, 2, 3, 1)[:, :, :, None] * weights[..., None]
    sums = terms.new_zeros(images * rows * columns, channels)
    sums.index_add_(0, places.flatten(), terms.flatten(0, 3))
    in_order = sums.view(images, rows, columns, channels).permute(0, 3, 1, 2)
    return in_order.to(gradient.dtype).contiguous()


_library = torch.library.Library("torchvision", "IMPL", "PrivateUse1")


def register() -> None:
    _library.impl("nms", nms)
    _library.impl("roi_align", roi_align)
    _library.impl("_roi_align_backward", _roi_align_backward)
