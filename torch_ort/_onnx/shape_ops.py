"""Ops that make, rearrange or index tensors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._onnx import known
from torch_ort._onnx.table import Context, Ints, op, require


@op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> known.Known:
    sizes = x.shape[start:end]
    return known.from_sizes(sizes, [len(sizes)])


@op("Size")
def size_of(x: Tensor) -> known.Known:
    return known.from_sizes([x.numel()], [])


@op("ConstantOfShape")
def filled(shape: Ints, *, value: Any = None, context: Context) -> Tensor:
    if value is None:
        return torch.zeros(shape, dtype=torch.float32, device=context.device)
    return known.to_tensor(value, context.device).reshape(()).expand(shape)


@op("Range")
def counted(
    start: known.Known, limit: known.Known, delta: known.Known, *, context: Context
) -> Tensor:
    dtype = torch.int64 if known.is_symbolic(start) else getattr(torch, start.dtype.name)
    bounds = start.item(), limit.item(), delta.item()
    is_empty = statically_known_true((bounds[1] - bounds[0]) * bounds[2] <= 0)
    return torch.arange(*((0,) if is_empty else bounds), dtype=dtype, device=context.device)


@op("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    copies = [not allowzero and statically_known_true(size == 0) for size in shape]
    return x.reshape([x.size(axis) if copies[axis] else size for axis, size in enumerate(shape)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None:
        require(all(type(size) is int for size in x.shape), "leaving out axes, with dynamic sizes,")
        return x.squeeze()
    for axis in axes:
        torch._check(x.size(axis) == 1, lambda: "an axis to squeeze must have size 1")
    return x.squeeze(list(axes))


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@op("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.dim()))) if perm is None else list(perm))


@op("Concat")
def concat(*pieces: Tensor, axis: int) -> Tensor:
    return torch.cat(pieces, axis)


@op("Split")
def split_up(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, context: Context
) -> Any:
    if split is None:
        longest = (x.size(axis) + context.output_count - 1) // context.output_count
        split = [longest] * (context.output_count - 1)
        split.append(x.size(axis) - sum(split))
    return tuple(x.split_with_sizes(list(split), axis))


@op("Slice")
def sliced(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    ranges = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in ranges:
        if step < 0:
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = torch.ops.aten.slice(x, axis, start, end, step)
    return x


@op("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@op("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


def pad_last(x: Tensor, before: Ints, after: Ints, value: float = 0) -> Tensor:
    sizes = [size for pair in reversed(list(zip(before, after, strict=True))) for size in pair]
    is_same = all(statically_known_true(size == 0) for size in sizes)
    return x if is_same else F.pad(x, sizes, value=value)


@op("Pad")
def pad(
    x: Tensor, pads: Ints, value: float = 0, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    require(mode in ("constant", "edge", "reflect", "wrap"), f"the mode '{mode}'")
    chosen = axes or range(x.dim())
    for axis, before, after in zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True):
        if statically_known_true(before == 0) and statically_known_true(after == 0):
            continue
        grown = [torch.sym_max(side, 0) for side in (before, after)]
        cut = [before - grown[0]], [after - grown[1]]
        last = x.movedim(axis, -1)
        if mode == "constant":
            x = pad_last(pad_last(last, grown[:1], grown[1:], value), *cut).movedim(-1, axis)
            continue
        x, (before, after) = pad_last(last, *cut).movedim(-1, axis), grown
        size = x.size(axis)
        index = torch.arange(-before, size + after, device=x.device)
        if mode == "reflect":
            index = size - 1 - (index % torch.sym_max(2 * size - 2, 1) - size + 1).abs()
        x = x.index_select(axis, index % size if mode == "wrap" else index.clamp(0, size - 1))
    return x


@op("Trilu")
def triangle(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


def _from_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).long()


@op("Gather")
def gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    rows = x.index_select(axis, _from_start(index, x.size(axis)).flatten())
    return rows.reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


@op("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(index, x.size(axis)))


@op("GatherND")
def gather_points(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(batch_dims == 0, "batch_dims")
    return x[index.unbind(-1)]


@op("ScatterElements")
def scatter_elements(
    x: Tensor, index: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    require(reduction in ("none", "add"), f"the reduction '{reduction}'")
    scatter = x.scatter_add if reduction == "add" else x.scatter
    return scatter(axis, _from_start(index, x.size(axis)), updates)


@op("ScatterND")
def scatter_points(x: Tensor, index: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"), f"the reduction '{reduction}'")
    return x.index_put(index.unbind(-1), updates, accumulate=reduction == "add")
