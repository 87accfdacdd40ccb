"""ONNX's own ops for views, indexing and the making of tensors."""

from typing import Any

import sympy
import torch

from torch_ort._writing.direct import direct
from torch_ort._writing.graph import CODES, Type
from torch_ort._writing.sizes import SizedGraph, dtype_of

aten = torch.ops.aten
_INDICES = torch.int32, torch.int64
_SELECTIONS = {"Slice", "Expand", "Reshape", "Unsqueeze", "Gather", "GatherElements"}


def _is_plain(kind: Type) -> bool:
    """ONNX Runtime lacks kernels for the other types, and the rules fold empty tensors away."""
    common = torch.float32, torch.float64, torch.int32, torch.int64, torch.bool, torch.float16
    return kind.dtype in common and kind.rank > 0 and 0 not in kind.shape


@direct(aten.slice.Tensor)
def _slice(g: SizedGraph, result: Type, x: str, dim: int, start: Any, end: Any, step: Any) -> Any:
    if result.shape == g.types[x].shape:
        return x
    if result.dtype.itemsize == 1 and result.dtype.is_floating_point:
        return None
    bounds = start or 0, torch.iinfo(torch.int64).max if end is None else end, dim, step
    return g.add("Slice", x, *(g.vector([each]) for each in bounds))


@direct(aten.select.int)
def _select(g: SizedGraph, result: Type, x: str, dim: int, index: Any) -> Any:
    if not _is_plain(g.types[x]):
        return None
    return g.add("Gather", x, g.scalar(sympy.sympify(index), torch.int64), axis=dim)


@direct(aten.unsqueeze.default)
def _unsqueeze(g: SizedGraph, result: Type, x: str, dim: int) -> Any:
    if sum(not size.is_Number for size in result.shape) < 2 or not _is_plain(result):
        return None  # a Reshape to a constant shape, which merges with its neighbours
    axes = [dim % result.rank]
    if earlier := g.made_by("Unsqueeze", x):
        x, before = earlier.inputs[0], g.constants[earlier.inputs[1]].tolist()
        axes += [axis + (axis >= axes[0]) for axis in before]
    return g.add("Unsqueeze", x, g.constant(sorted(axes)))


@direct(aten.split.Tensor, aten.split_with_sizes.default)
def _split(g: SizedGraph, results: list[Type], x: str, _: Any, dim: int) -> Any:
    if len(results) < 2 or not all(map(_is_plain, results)) or x in g.constants:
        return None
    sizes = g.vector([each.shape[dim] for each in results])
    return g.add_many("Split", [x, sizes], len(results), {"axis": dim})


@direct(aten.constant_pad_nd.default)
def _pad(g: SizedGraph, result: Type, x: str, pad: list[Any], value: Any) -> Any:
    is_cut = any(not sympy.sympify(each).is_nonnegative for each in pad)
    if not any(pad):
        return x
    if result.dtype != torch.float32 or not _is_plain(g.types[x]) or isinstance(value, sympy.Basic):
        return None
    pairs = [*pad, *[0] * (2 * result.rank - len(pad))]
    if is_cut and all(isinstance(each, int) for each in pad):
        return None
    pads = g.vector([*pairs[-2::-2], *pairs[::-2]])
    return g.add("Pad", x, pads, g.constant(value, result.dtype))


def _is_never_negative(g: SizedGraph, x: str) -> bool:
    """Positions are mostly taken from a buffer, or counted."""
    if x in g.constants:
        return bool((g.constants[x].cpu() >= 0).all())
    node = g.producers.get(x)
    if node is not None and node.op == "Range":
        return all(_is_never_negative(g, each) for each in node.inputs[::2])
    return node is not None and node.op in _SELECTIONS and _is_never_negative(g, node.inputs[0])


def _from_the_start(g: SizedGraph, index: str) -> str:
    """ONNX would count a negative index from the end, where these ops of PyTorch's raise."""
    if _is_never_negative(g, index):
        return index
    dtype = g.types[index].dtype
    is_negative = g.add("Less", index, g.constant(0, dtype))
    return g.add("Where", is_negative, g.constant(torch.iinfo(dtype).max, dtype), index)


@direct(aten.embedding.default)
def _embedding(g: SizedGraph, result: Type, weight: str, indices: str, *_: Any) -> Any:
    return g.add("Gather", weight, _from_the_start(g, indices)) if _is_plain(result) else None


@direct(aten.index_select.default)
def _index_select(g: SizedGraph, result: Type, x: str, dim: int, index: str) -> Any:
    if not _is_plain(result) or g.types[index].rank != 1:
        return None
    return g.add("Gather", x, _from_the_start(g, index), axis=dim)


@direct(aten.gather.default)
def _gather(g: SizedGraph, result: Type, x: str, dim: int, index: str, _: bool) -> Any:
    if not _is_plain(result) or g.types[x].rank != result.rank:
        return None
    return g.add("GatherElements", x, _from_the_start(g, index), axis=dim)


@direct(aten.index.Tensor)
def _index(g: SizedGraph, result: Type, x: str, indices: list[str | None]) -> Any:
    given = [each for each in indices if each is not None]
    if not _is_plain(result) or any(g.types[each].dtype not in _INDICES for each in given):
        return None
    if len(given) == 1:
        return g.add("Gather", x, given[0], axis=indices.index(given[0]))
    if None in indices:
        return None
    shape = result.shape[: result.rank - g.types[x].rank + len(given)]
    spread = (g.expand(g.cast(each, torch.int64), shape) for each in given)
    columns = (g.add("Unsqueeze", each, g.constant([-1])) for each in spread)
    return g.add("GatherND", x, g.add("Concat", *columns, axis=-1))


@direct(aten.nonzero.default)
def _nonzero(g: SizedGraph, result: Type, x: str) -> Any:
    if g.types[x].rank == 0:
        rows = g.add("NonZero", g.reshape(g.cast(x, torch.bool), [1]))
        return g.add("Slice", g.transpose(rows, [1, 0]), *(g.constant([n]) for n in (0, 0, 1)))
    return g.transpose(g.add("NonZero", g.cast(x, torch.bool)), [1, 0])


@direct(aten.empty_strided.default, aten.new_empty_strided.default, aten.empty_permuted.default)
def _uninitialized(g: SizedGraph, result: Type, *_: Any) -> Any:
    return g.expand(g.cast(g.constant(0, torch.float32), result.dtype), result.shape)


@direct(aten.full.default)
def _full(g: SizedGraph, result: Type, _: Any, value: Any, *options: Any) -> Any:
    if not isinstance(value, sympy.Basic):
        return None
    wide = result.dtype if result.dtype.itemsize >= 4 else dtype_of(value)
    filled = g.expand(g.scalar(value, wide), result.shape)
    return filled if wide == result.dtype else g.cast(filled, result.dtype)


direct(aten.full_like.default)(_full)
direct(aten.scalar_tensor.default)(lambda g, result, value, *_: _full(g, result, None, value))
direct(aten.new_full.default)(lambda g, result, x, size, value, *_: _full(g, result, size, value))


def _draws(op: str) -> Any:
    def draw(g: SizedGraph, result: Type, *_: Any) -> Any:
        # From opset 22 on, ONNX Runtime has no kernels for these.
        if g.opset >= 22 or result.dtype not in (torch.float32, torch.float64):
            return None
        like = g.expand(g.constant(0, result.dtype), result.shape)
        return g.add(op, like, dtype=CODES[result.dtype])

    return draw


direct(aten.rand.default, aten.rand_like.default)(_draws("RandomUniformLike"))
direct(aten.randn.default, aten.randn_like.default)(_draws("RandomNormalLike"))
