"""Ops that read or write at indices."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_ort._onnx import known, limits
from torch_ort._onnx.known import Value
from torch_ort._onnx.ops.shapes import checked_axis
from torch_ort._onnx.table import one_of, op, require

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).long()


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shaped to broadcast along that axis of a tensor of that rank."""
    return vector.reshape(-1, *[1] * (rank - 1 - checked_axis(axis, rank)))


@op("Gather")
def gather_or_select(x: Tensor, index: Value, *, axis: int = 0) -> Tensor:
    """One known index gives a view, and needs no kernel."""
    is_fixed = type(x.size(checked_axis(axis, x.dim()))) is int
    if is_fixed and isinstance(index, np.ndarray) and index.shape == () and index.dtype.kind == "i":
        return x.select(axis, int(index))
    return gather(x, known.to_tensor(index, x.device), axis=axis)


def gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    axis = checked_axis(axis, x.dim())
    rows = x.index_select(axis, _from_start(index, x.size(axis)).flatten())
    return rows.reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


@op("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(index, x.size(axis)))


@op("GatherND")
def gather_points(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    if index.size(-1) == 0:
        points, rest = index.shape[batch_dims:-1], x.shape[batch_dims:]
        alone = x.reshape(*x.shape[:batch_dims], *[1] * len(points), *rest)
        return alone.expand(*x.shape[:batch_dims], *points, *rest)
    rest = x.shape[batch_dims + index.size(-1) :]
    if any(type(size) is int and size == 0 for size in rest):  # so no index is read
        return x.new_zeros(*index.shape[:-1], *rest)
    batches = [
        along(torch.arange(x.size(axis), device=x.device), axis, index.dim() - 1)
        for axis in range(batch_dims)
    ]
    return x[(*batches, *index.long().unbind(-1))]


def _scatter(x: Tensor, axis: int, index: Tensor, updates: Tensor, reduction: str) -> Tensor:
    one_of("reduction", reduction, ("none", *_REDUCTIONS))
    if reduction in ("none", "add"):
        return (x.scatter_add if reduction == "add" else x.scatter)(axis, index, updates)
    if reduction != "mean":
        return x.scatter_reduce(axis, index, updates, _REDUCTIONS[reduction])
    require(x.dtype != torch.int64, "the mean of 64-bit integers")  # whose sum could overflow
    wide = [y.double() if y.is_floating_point() else y.long() for y in (x, updates)]
    return wide[0].scatter_reduce(axis, index, wide[1], "mean").to(x.dtype)


@op("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, index: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(x, axis, _from_start(index, x.size(axis)), updates, reduction)


@op("ScatterND")
def scatter_points(x: Tensor, index: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth, points = index.size(-1), index.long().unbind(-1)
    if reduction in ("none", "add") and depth > 0:
        return x.index_put(points, updates, accumulate=reduction == "add")
    count, width = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
    numbers = torch.arange(count, device=x.device).reshape(x.shape[:depth])
    rows = numbers[points].expand(index.shape[:-1]).flatten()
    updates = updates.reshape(rows.size(0), width)
    y = _scatter(x.reshape(count, width), 0, rows[:, None].expand_as(updates), updates, reduction)
    return y.reshape(x.shape)


@op("TensorScatter")
def write_into_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    one_of("mode", mode, ("linear", "circular"))
    index = along(torch.arange(update.size(axis), device=cache.device), axis, cache.dim())
    if starts is not None:
        index = index + along(starts, 0, cache.dim())
    if mode == "circular":
        index = index % cache.size(axis)
    return cache.scatter(axis, index.expand_as(update), update)


@op("OneHot")
def one_hot(index: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    depth = int(depth) if isinstance(depth, float) else depth
    limits.require_shape([*index.shape, depth])
    index = _from_start(index.long(), depth)
    classes = along(torch.arange(depth, device=index.device), axis, index.dim() + 1)
    return torch.where(index.unsqueeze(axis) == classes, values[1], values[0])


@op("ReverseSequence")
def reverse_sequences(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    one_of("pair of axes", (batch_axis, time_axis), ((0, 1), (1, 0)))
    times = along(torch.arange(x.size(time_axis), device=x.device), time_axis, x.dim())
    ends = along(lengths.long(), batch_axis, x.dim())
    return x.gather(time_axis, torch.where(times < ends, ends - 1 - times, times).expand_as(x))
