"""Ops that choose elements by their values. But for TopK, their sizes depend on those."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ort._onnx import known
from torch_ort._onnx.known import Known
from torch_ort._onnx.table import Context, one_of, op

_SIZE = "the size of its result"


@op("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Of equal elements, ONNX takes the first."""
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(each.narrow(axis, 0, k) for each in ranked)


@op("NonZero")
def nonzero(x: Tensor) -> Tensor:
    known.require_values(x, _SIZE)
    return (x[None] if x.dim() == 0 else x).nonzero().t()


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    chosen = nonzero(condition[: x.numel() if axis is None else x.size(axis)])[0]
    return x.flatten()[chosen] if axis is None else x.index_select(axis, chosen)


@op("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Any:
    values = known.read(x, _SIZE)
    _, first, inverse, counts = np.unique(values, True, True, True, axis)
    inverse = inverse.ravel()
    if not sorted:
        order = first.argsort()
        first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
    chosen, *rest = (torch.from_numpy(y).to(x.device) for y in (first, inverse, counts))
    return x.flatten()[chosen] if axis is None else x.index_select(axis, chosen), chosen, *rest


def _survivors(corners: Known, candidates: Known, most: int, threshold: float) -> list[int]:
    """`corners` has the least and the greatest of each box, and `candidates` the best first."""
    areas = (corners[:, 1] - corners[:, 0]).prod(-1)
    kept: list[int] = []
    while len(candidates) and len(kept) < most:
        best, candidates = candidates[0], candidates[1:]
        kept.append(best)
        low = np.maximum(corners[best, 0], corners[candidates, 0])
        high = np.minimum(corners[best, 1], corners[candidates, 1])
        shared = np.maximum(high - low, 0).prod(-1)
        with np.errstate(invalid="ignore"):
            overlaps = shared / (areas[best] + areas[candidates] - shared)
        candidates = candidates[~(overlaps > np.float32(threshold))]
    return kept


@op("NonMaxSuppression")
def suppress_overlaps(
    boxes: Known,
    scores: Known,
    most: int = 0,
    overlap_threshold: float = 0.0,
    score_threshold: float | None = None,
    *,
    center_point_box: int = 0,
    context: Context,
) -> Tensor:
    one_of("center_point_box", center_point_box, (0, 1))
    a, b = boxes[..., :2], boxes[..., 2:]
    corners = np.sort(np.stack([a - b / 2, a + b / 2] if center_point_box else [a, b], -2), -2)
    chosen = []
    for batch, kind in np.ndindex(scores.shape[:2]) if scores.size else ():
        order = np.argsort(-scores[batch, kind], kind="stable")
        if score_threshold is not None:
            order = order[scores[batch, kind, order] > score_threshold]
        survivors = _survivors(corners[batch], order, most, overlap_threshold)
        chosen += [(batch, kind, box) for box in survivors]
    return torch.from_numpy(np.array(chosen, np.int64).reshape(-1, 3)).to(context.device)
