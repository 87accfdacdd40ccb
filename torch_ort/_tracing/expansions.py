"""Takes apart, for ONNX models, the ops that the device runs as views or leaves to PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._fx.preparation import decompositions
from torch_ort._private import OpOverload, check, tree_map_only
from torch_ort._tracing.markers import onnx_node, template

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def _slogdet(x: Tensor) -> Any:
    """ONNX has only the determinant itself. That of a small matrix stays in range once the largest
    element of each row and column is 1."""
    if x.dtype != torch.float32 or not isinstance(x.size(-1), int) or not 1 <= x.size(-1) <= 8:
        return NotImplemented
    scaled, logarithms = x, []
    for axis in (-1, -2):
        largest = scaled.abs().amax(axis, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
        scaled = scaled / largest
        logarithms.append(largest.log().sum((-2, -1)))
    value = aten._linalg_det(scaled)[0]
    return value.sign(), sum(logarithms, value.abs().log()), *aten._linalg_det(x)[1:]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: Indices) -> list[Tensor | None]:
    spread = ((x.nonzero().unbind(1) if x is not None and _is_mask(x) else [x]) for x in indices)
    return [index for each in spread for index in each]


def _index(x: Tensor, indices: Indices) -> Any:
    return aten.index(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    *leading, last = indices
    is_fill = statically_known_true(values.numel() == 1) and all(each is None for each in leading)
    if not any(map(_is_mask, indices)):
        return NotImplemented
    if is_fill and last is not None and last.dtype == torch.bool:
        if values.dim() == 0:
            return NotImplemented
        return aten.index_put(x, indices, values.reshape(()), accumulate)
    return aten.index_put(x, _without_masks(indices), values, accumulate)


def _nonzero(x: Tensor) -> Any:
    """ONNX's NonZero needs an axis."""
    return x.reshape(1).nonzero()[:, :0] if x.dim() == 0 else NotImplemented


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero()[:, 0])


def _repeated_positions(repeats: Tensor, output_size: Any = None) -> Tensor:
    """A running count of the runs that have ended."""
    ends, total = repeats.cumsum(0), output_size
    if total is None:
        total = repeats.sum().item()
        check(total >= 0)
    marks = torch.zeros(total + 1, dtype=torch.int64).index_add(0, ends, torch.ones_like(ends))
    return marks.cumsum(0).narrow(0, 0, total).to(repeats.dtype)


def _runs(x: Tensor, dim: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal slices, the run of each slice, and the runs' lengths."""
    steps = torch.arange(x.size(dim))
    differs = (x != x.index_select(dim, (steps - 1).clamp(min=0))).movedim(dim, 0)
    is_first = (steps == 0) | (differs.flatten(1).any(1) if x.dim() > 1 else differs)
    firsts, runs = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    counts = torch.zeros(firsts.shape, dtype=torch.int64).index_add(0, runs, torch.ones_like(runs))
    return x.index_select(dim, firsts), runs, counts


def _unique(x: Tensor, *_: bool) -> Any:
    """ONNX's Unique has no place for NaN."""
    ordered, order = x.reshape(-1).sort()
    values, runs, counts = _runs(ordered)
    return values, runs.scatter(0, order, runs).view(x.shape), counts


def _unique_slices(x: Tensor, dim: int, *_: bool) -> Any:
    """Each element is replaced by its rank, and each NaN has its own."""
    dim %= x.dim()
    ranks, vector = _unique(x)[1], template([x.size(dim)], torch.int64)
    like, unknown = [ranks, vector, vector, vector], [[dim], [0], [], [0]]
    firsts, inverse, counts = onnx_node("Unique", [ranks], like, unknown, axis=dim)[1:]
    return x.index_select(dim, firsts), inverse, counts


def _unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: Any = None
) -> Any:
    if dim is not None:
        return _runs(x, dim)
    values, runs, lengths = _runs(x.reshape(-1))
    return values, runs.view(x.shape), lengths


def _as_strided(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Within a contiguous tensor, strides are arithmetic on positions."""
    reshaped = decompositions()[aten.as_strided.default](x, size, stride, storage_offset)
    if reshaped is not NotImplemented or not x.is_contiguous():
        return reshaped
    start = 0 if storage_offset is None else storage_offset - x.storage_offset()
    if (
        start < 0
        or start + sum((n - 1) * s for n, s in zip(size, stride, strict=True)) >= x.numel()
    ):
        return NotImplemented
    positions = torch.full((), start)
    for length, step in zip(size, stride, strict=True):
        positions = positions[..., None] + torch.arange(length) * step
    return aten.index(x.reshape(-1), [positions])


def _copied(view: Callable[..., Any]) -> Callable[..., Any]:
    dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return lambda *args, **kwargs: tree_map_only(Tensor, dense, view(*args, **kwargs))


def _resize(x: Tensor, size: Sequence[Any], memory_format: Any = None) -> Any:
    """A tensor that grows would show what lies after it in memory."""
    count = math.prod(size)
    is_dense = x.is_contiguous() and memory_format in (None, torch.contiguous_format)
    if not is_dense or not statically_known_true(count <= x.numel()):
        return NotImplemented
    return x.reshape(-1)[:count].clone().view(size)


def _clamp(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Any:
    """ONNX Runtime's Max and Min may give a bound of 0.0 in place of -0.0."""
    if not x.is_floating_point() or any(b is not None and b.dtype != x.dtype for b in (min, max)):
        return NotImplemented
    if min is not None:
        x = torch.where((x < min) | min.isnan(), min, x)
    return x if max is None else torch.where((x > max) | max.isnan(), max, x)


def _bitwise_with_number(op: OpOverload, a: Any, b: Any) -> Any:
    """One operand is a number, and only the overload for two tensors has a rule."""
    x, number = (a, b) if isinstance(a, Tensor) else (b, a)
    if isinstance(number, float | torch.SymFloat):
        return NotImplemented
    is_widened = x.dtype == torch.bool and not isinstance(number, bool | torch.SymBool)
    other = torch.scalar_tensor(number, dtype=torch.int64)
    return op(x, other if is_widened else other.to(x.dtype))


@functools.cache
def expansions() -> dict[OpOverload, Callable[..., Any]]:
    return {
        **decompositions(),
        **{
            overload: functools.partial(_bitwise_with_number, op.Tensor)
            for op in (aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)
            for overload in (op.Scalar, op.Scalar_Tensor)
        },
        aten._linalg_slogdet.default: _slogdet,
        aten.as_strided.default: _as_strided,
        aten.clamp.Tensor: _clamp,
        aten.clamp_min.Tensor: _clamp,
        aten.clamp_max.Tensor: lambda x, bound: _clamp(x, max=bound),
        aten.index.Tensor: _index,
        aten.index_put.default: _index_put,
        aten._unique2.default: _unique,
        aten.unique_consecutive.default: _unique_consecutive,
        aten.unique_dim.default: _unique_slices,
        aten.nonzero.default: _nonzero,
        aten.resize.default: _resize,
        aten.as_strided_copy.default: _copied(aten.as_strided.default),
        aten.narrow_copy.default: _copied(torch.narrow),
        aten.permute_copy.default: _copied(aten.permute.default),
        aten.unbind_copy.int: _copied(aten.unbind.int),
        aten.view_copy.default: _copied(torch.reshape),
        aten.masked_select.default: _masked_select,
        aten.repeat_interleave.Tensor: _repeated_positions,
        aten._unsafe_index.Tensor: aten.index.Tensor,
    }
