"""Ops that make or rearrange tensors."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx import helper
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._onnx import dtypes, known, limits
from torch_ort._onnx.known import Known, Value, larger
from torch_ort._onnx.table import Context, Floats, Ints, one_of, op, require
from torch_ort._private import check

# ONNX Runtime reads these ends of a Slice as "all the way", in either direction.
_TO_THE_END = 2**31 - 1, 2**63 - 1


def _literal(array: Known, device: torch.device) -> Tensor | dtypes.Carried:
    """Made of Python's numbers, which a tracer takes where it would refuse a real tensor."""
    kind = dtypes.name_of(helper.np_dtype_to_tensor_dtype(array.dtype))
    wide = array.astype(np.int64 if dtypes.is_integer(kind) else np.float64)
    return dtypes.typed(known.to_tensor(wide, device), kind)


@op("Constant")
def constant(
    *,
    value: Known | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    context: Context,
) -> Value:
    if value is not None:
        return _literal(value, context.device)
    if value_int is not None or value_ints is not None:
        array = np.array(value_int if value_ints is None else value_ints, np.int64)
    else:
        array = np.array(value_float if value_floats is None else value_floats, np.float32)
    return known.to_tensor(array, context.device)


@op("Identity")
def identity(x: Value) -> Value:
    return x


@op("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Known:
    sizes = _sizes(x)[start:end]
    return known.from_sizes(sizes, [len(sizes)])


@op("Size")
def size_of(x: Value) -> Known:
    return known.from_sizes([math.prod(_sizes(x))], [])


def _sizes(x: Value) -> Ints:
    if x is None or isinstance(x, list):
        raise TypeError("its input is no tensor")
    return (x.tensor if isinstance(x, dtypes.Carried) else x).shape


@op("ConstantOfShape")
def filled(shape: Ints, *, value: Known | None = None, context: Context) -> Value:
    limits.require_shape(shape)
    element = _literal(np.zeros(1, np.float32) if value is None else value, context.device)
    return dtypes.typed(dtypes.bare(element).reshape(()).expand(shape), dtypes.type_of(element))


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    ones = rows[:, None] + k == columns
    return ones.to(x.dtype) if dtype is None else dtypes.typed(ones, dtypes.name_of(dtype))


@op("Range")
def counted(
    start: Value, limit: Known, delta: Known, *, stash_type: int = 1, context: Context
) -> Tensor:
    dtype = known.to_tensor(start, torch.device("cpu")).dtype
    first, last, step = known.read(start, "its start").item(), limit.item(), delta.item()
    if statically_known_true((last - first) * step <= 0) and step != 0:
        return torch.empty(0, dtype=dtype, device=context.device)
    if not dtype.is_floating_point:
        limits.require_shape([(last - first) // step])
        return torch.arange(first, last, step, dtype=dtype, device=context.device)
    count = math.ceil((last - first) / step)
    limits.require_shape([count])
    steps = torch.arange(count, dtype=torch.float64, device=context.device)
    return torch.add(steps * step, first).to(dtype)


@op("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    if not allowzero:  # a symbol is taken not to be 0
        shape = [
            x.size(i) if type(size) is int and size == 0 else size for i, size in enumerate(shape)
        ]
    elif all(type(size) is int for size in (*shape, *x.shape)) and {0, -1} <= {*shape}:
        # ONNX forbids this, and ONNX Runtime infers the size from the axes that are not empty.
        rest = math.prod(filter(None, x.shape)) // -math.prod(filter(None, shape))
        shape = [rest if size == -1 else size for size in shape]
    if type(count := x.numel()) is int:  # PyTorch's product of the sizes could overflow
        limits.require_shape(shape, max(count, limits.ELEMENTS))
    return x.reshape(shape)


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if not axes:
        if any(type(size) is not int for size in x.shape):
            raise known.NeedsValues("leaving out axes, with dynamic sizes, is not supported")
        return x.squeeze()
    for axis in axes:
        check(x.size(axis) == 1, lambda: "an axis to squeeze must have size 1")
    return x.squeeze(list(axes))


def checked_axis(axis: int, rank: int) -> int:
    """Counted from the first."""
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted([checked_axis(axis, x.dim() + len(axes)) for axis in axes]):
        x = x.unsqueeze(axis)
    return x


@op("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.dim()))) if perm is None else list(perm))


@op("Concat")
def concat(*pieces: Tensor, axis: int) -> Tensor:
    return torch.cat(pieces, axis)


def pieces_of(x: Tensor, sizes: Ints, axis: int) -> tuple[Tensor, ...]:
    """PyTorch's own sum of the sizes could overflow, and it would then read past the tensor."""
    for size in sizes:
        if type(size) is int:
            limits.require_shape([size])
    return x.split_with_sizes(list(sizes), axis)


@op("Split")
def split_up(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, context: Context
) -> Any:
    count = len(context.outputs)
    if num_outputs not in (0, count) or (split and len(split) != count):
        raise ValueError(f"it has {count} outputs for {num_outputs or split} pieces")
    if not split:
        split = [(x.size(axis) + count - 1) // count] * (count - 1)
        split.append(x.size(axis) - sum(split))
    return tuple(pieces_of(x, split, axis))


@op("Slice")
def sliced(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    ranges = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in ranges:
        if step < 0:
            if type(end) is int and end in _TO_THE_END:
                end = -(2**63)
            if start < -1:  # one that is before the axis means its first element
                start = larger(start, -x.size(axis))
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = torch.ops.aten.slice(x, axis, start, end, min(step, limits.ELEMENTS))
    return x


@op("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    sizes = torch.broadcast_shapes(x.shape, shape)
    limits.require_shape(sizes)
    return x.expand(sizes)


@op("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    limits.require_shape([size * count for size, count in zip(x.shape, repeats, strict=True)])
    return x.repeat(repeats)


def pad_last(x: Tensor, before: Ints, after: Ints, value: float = 0) -> Tensor:
    sizes = [size for pair in reversed(list(zip(before, after, strict=True))) for size in pair]
    if all(statically_known_true(size == 0) for size in sizes):
        return x
    kept = x.dim() - len(before)
    limits.require_shape([*x.shape[:kept], *map(sum, zip(x.shape[kept:], before, after))])  # noqa: B905
    return F.pad(x, sizes, value=value)


@op("Pad")
def pad(
    x: Tensor, pads: Ints, value: float = 0, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    one_of("mode", mode, ("constant", "edge", "reflect", "wrap"))
    require(x.dtype != torch.int64 or abs(value) <= 2**53, "an integer value past 2**53")
    chosen = axes or range(x.dim())
    sides = list(zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True))
    if statically_known_true(x.numel() == 0):
        shape = list(x.shape)
        for axis, before, after in sides:
            shape[axis] += before + after
        limits.require_shape(shape)
        if mode == "constant" or 0 in shape:
            return x.new_full(shape, value)
    if mode == "constant" and not axes and all(type(size) is int and size >= 0 for size in pads):
        return pad_last(x, pads[: x.dim()], pads[x.dim() :], value)
    for axis, before, after in sides:
        if statically_known_true(before == 0) and statically_known_true(after == 0):
            continue
        grown = [larger(side, 0) for side in (before, after)]
        cut = [before - grown[0]], [after - grown[1]]
        last = x.movedim(axis, -1)
        if mode == "constant":
            x = pad_last(pad_last(last, grown[:1], grown[1:], value), *cut).movedim(-1, axis)
            continue
        x, (before, after) = pad_last(last, *cut).movedim(-1, axis), grown
        size = x.size(axis)
        limits.require_shape([*last.shape[:-1], before + size + after])
        index = torch.arange(-before, size + after, device=x.device)
        if mode == "reflect":
            index = size - 1 - (index % larger(2 * size - 2, 1) - size + 1).abs()
        x = x.index_select(axis, index % size if mode == "wrap" else index.clamp(0, size - 1))
    return x


@op("Trilu")
def triangle(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    if type(k) is int:  # the kernel adds a row's number to it
        k = max(-limits.ELEMENTS, min(k, limits.ELEMENTS))
    return x.triu(k) if upper else x.tril(k)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    one_of("mode", mode, ("DCR", "CRD"))
    limits.require_settings("blocksize", blocksize)
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    one_of("mode", mode, ("DCR", "CRD"))
    limits.require_settings("blocksize", blocksize)
    y = F.pixel_unshuffle(x, blocksize)
    if statically_known_true(x.numel() == 0):  # whose shape PyTorch leaves as it is
        batch, channels, height, width = x.shape
        return y.reshape(batch, channels * blocksize**2, height // blocksize, width // blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y
