"""Lowers `flex_attention` to ops that have rules, which autograd then differentiates.

Dynamo hands its op `score_mod` and `mask_mod` as graphs. If `score_mod` only adds a bias, the bias
and the mask become the mask of the fused attention op. Any other `score_mod` is applied to the
whole matrix of scores, where the planner fuses it with the softmax.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from torch_ort._private import FLEX_DEVICE_CHECK, implement_flex_attention
from torch_ort._support.patching import after_import, around

aten = torch.ops.aten
Mod = Callable[..., Tensor]

_fused = aten._scaled_dot_product_flash_attention_for_cpu
_fused_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
_ONE_BLOCK = 1 << 30  # the block size of the BlockMask that stands for no mask
_FLASH_HAS_BASE_E = torch.__version__ >= "2.12"  # for the logsumexp of BACKEND="FLASH"


class _IndexingByTensors(torch.overrides.TorchFunctionMode):
    """`table[q_idx]` would read the value of a 0-dim index, which vmap does not allow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args
            items = index if isinstance(index, tuple | list) else [index]
            is_position = all(isinstance(x, Tensor | int | torch.SymInt) for x in items)
            if is_position and any(isinstance(x, Tensor) for x in items):
                full = functools.partial(torch.full, (), dtype=torch.int64, device=table.device)
                return aten.index(table, [x if isinstance(x, Tensor) else full(x) for x in items])
        return func(*args, **(kwargs or {}))


def _at_each_position(
    mod: Mod, captured: Sequence[Any], positions: Sequence[Tensor], *scores: Tensor
) -> Tensor:
    """Calls `mod` for each batch, head, query and key."""

    def mapped(*arguments: Tensor) -> Tensor:
        return mod(*arguments, *captured)

    for axis in reversed(range(4)):
        axes = [0 if i == axis else None for i in range(4)]
        mapped = torch.vmap(mapped, (*[0] * len(scores), *axes))
    with _IndexingByTensors():
        return mapped(*scores, *positions)


def _compact(x: Tensor) -> Tensor:
    """With a size of 1 on the axes along which vmap has only repeated it."""
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride())]


def _parameters_and_result(mod: Mod) -> tuple[list[fx.Node], Any]:
    """A mod is no graph where PyTorch's flag for debugging has turned Dynamo off."""
    if not isinstance(mod, fx.GraphModule):
        return [], None
    return mod.graph.find_nodes(op="placeholder"), mod.graph.output_node().args[0]


def _masks_nothing(mask_mod: Mod) -> bool:
    _, result = _parameters_and_result(mask_mod)
    return isinstance(result, fx.Node) and result.target == "new_ones"


def _is_causal(mask_mod: Mod) -> bool:
    parameters, result = _parameters_and_result(mask_mod)
    if not isinstance(result, fx.Node):
        return False
    query, key = parameters[2:4]
    comparisons = (operator.ge, (query, key)), (operator.le, (key, query))
    return (result.target, result.args) in comparisons


def _count_added_terms(score_mod: Mod) -> int | None:
    """How many terms `score_mod` adds to the score, or None if it does more with the score."""
    parameters, result = _parameters_and_result(score_mod)
    if not parameters:
        return None
    total, count = parameters[0], 0
    while total is not result:
        if len(total.users) != 1:
            return None
        (user,) = total.users
        adds = user.target is operator.add or (
            user.target is operator.sub and user.args[0] is total
        )
        if not adds or user.args[0] is user.args[1]:
            return None
        total, count = user, count + 1
    return count


def _in_listed_blocks(
    counts: Tensor, indices: Tensor, block_sizes: Sequence[int], positions: Sequence[Tensor]
) -> Tensor:
    """Whether each query and key is in one of the blocks that a BlockMask lists for a row."""
    batches, heads, queries, keys = positions
    height, width = block_sizes
    counts, indices = counts[(None,) * (3 - counts.dim())], indices[(None,) * (4 - indices.dim())]
    is_listed = torch.arange(indices.size(3), device=keys.device) < counts[..., None]
    columns = torch.arange((keys.size(0) + width - 1) // width, device=keys.device)
    blocks = (is_listed[..., None] & (indices[..., None] == columns)).any(3)
    for axis, wanted in enumerate((batches, heads)):
        if blocks.size(axis) != 1 and blocks.size(axis) != wanted.size(0):
            blocks = blocks.index_select(axis, wanted % blocks.size(axis))
    return blocks.index_select(2, queries // height).index_select(3, keys // width)


def _visible(
    block_mask: tuple[Any, ...], captured: Sequence[Any], positions: Sequence[Tensor], blocks: bool
) -> Tensor | None:
    _, _, counts, indices, full_counts, full_indices, *_, height, width, mask_mod = block_mask
    visible = None
    if not _masks_nothing(mask_mod):
        visible = _compact(_at_each_position(mask_mod, captured, positions))
    if not blocks:
        return visible
    listed = _in_listed_blocks(counts, indices, (height, width), positions)
    visible = listed if visible is None else listed & visible
    if full_counts is None:
        return visible
    return visible | _in_listed_blocks(full_counts, full_indices, (height, width), positions)


class _Logsumexp(torch.autograd.Function):
    """Gives the fused op's logsumexp a gradient, without the matrix of weights P.

    For a gradient g, that of the queries is g * scale * P @ K, which is attention with the keys as
    its values. That of the keys is P.T @ (g * scale * Q), which is the gradient of those values.
    """

    @staticmethod
    def forward(ctx: Any, logsumexp: Tensor, *operands: Any) -> Tensor:
        query, key, mask, ctx.is_causal, ctx.scale = operands
        ctx.save_for_backward(query, key, mask)
        return logsumexp.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, mask = ctx.saved_tensors
        operands, options = (query, key, key), {"attn_mask": mask, "scale": ctx.scale}
        mean_key, logsumexp = _fused(*operands, 0.0, ctx.is_causal, **options)
        factor = (grad * ctx.scale)[..., None]
        weighted = (query * factor).to(query.dtype)
        *_, key_grad = _fused_backward(
            weighted, *operands, mean_key, logsumexp, 0.0, ctx.is_causal, **options
        )
        return None, (mean_key * factor).to(query.dtype), key_grad, None, None, None


def _attend_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    result, logsumexp = _fused(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad):
        logsumexp = _Logsumexp.apply(logsumexp, query, key, mask, is_causal, scale)
    if mask is not None:
        logsumexp = logsumexp.masked_fill((mask == -math.inf).all(3), -math.inf)
    return result, logsumexp


def _attend_by_scores(scores: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A query that sees no key gets zeros, and passes no gradient back."""
    largest = scores.detach().amax(3, keepdim=True)
    is_blind = largest == -math.inf
    weights = (scores - largest.masked_fill(is_blind, 0)).exp()
    total = weights.sum(3, keepdim=True).masked_fill(is_blind, 1)
    result = (weights / total).to(value.dtype) @ value
    return result, (largest + total.log()).squeeze(3), largest.squeeze(3)


def _laid_out_like(query: Tensor, result: Tensor) -> Tensor:
    order = [*(axis for axis in query.dim_order() if axis != 3), 3]
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
    *,
    is_compiled: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's op: the result, and each query's logsumexp and largest score, both in base 2.

    As in PyTorch, only a compiled call reads a BlockMask's lists of blocks as well as its
    `mask_mod`. That makes no difference to one from `create_block_mask`.
    """
    kind = query.device.type
    if torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        query = query.to(torch.get_autocast_dtype(kind))
    key, value = (x.to(query.dtype).expand(query.size(0), -1, -1, -1) for x in (key, value))
    precise = torch.promote_types(query.dtype, torch.float32)
    sizes = *query.shape[:3], key.size(2)
    positions = [torch.arange(size, device=query.device) for size in sizes]
    modify = functools.partial(_at_each_position, score_mod, score_mod_other_buffers, positions)

    reads_blocks = is_compiled and block_mask[-2] != _ONE_BLOCK
    terms = _count_added_terms(score_mod)
    learns_bias = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in score_mod_other_buffers
    )
    # The fused op's mask has the dtype of the queries, which in a half type would round a bias.
    fuses = (
        (terms == 0 or (terms is not None and query.dtype == precise and not learns_bias))
        and not kernel_options.get("OUTPUT_MAX")
        and key.shape == value.shape
        and all(x.numel() != 0 for x in (query, key))
    )
    is_causal = fuses and terms == 0 and not reads_blocks and _is_causal(block_mask[-1])

    with torch.autocast(kind, enabled=False):
        visible = None
        if not is_causal:
            visible = _visible(block_mask, mask_mod_other_buffers, positions, reads_blocks)
        if fuses:
            mask, zero = None, query.new_zeros(())
            if terms:

                def bias(*arguments: Any) -> Tensor:
                    return score_mod(zero, *arguments)

                mask = _at_each_position(bias, score_mod_other_buffers, positions)
                mask = _compact(mask).to(query.dtype)
            if visible is not None:
                mask = torch.where(visible, zero if mask is None else mask, -math.inf)
            result, logsumexp = _attend_fused(query, key, value, mask, is_causal, scale)
            largest = torch.empty_like(logsumexp)  # which was not asked for
        else:
            group = query.size(1) // key.size(1)
            key, value = (x.repeat_interleave(group, 1) for x in (key, value))
            scores = query.to(precise) @ key.to(precise).mT * scale
            if visible is None:
                scores = modify(scores)
            else:  # The inner `where` drops what score_mod makes of a hidden score's gradient.
                scores = torch.where(visible, modify(torch.where(visible, scores, 0)), -math.inf)
            result, logsumexp, largest = _attend_by_scores(scores.to(precise), value)
    is_natural = kernel_options.get("BACKEND") == "FLASH" and _FLASH_HAS_BASE_E
    unit = 1.0 if is_natural else math.log(2)
    return _laid_out_like(query, result), logsumexp / unit, largest / unit


def _accept_the_device(module: ModuleType) -> None:
    implement_flex_attention(functools.partial(attend, is_compiled=False))

    @around(module, FLEX_DEVICE_CHECK)
    def _(validate: Any, query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "ort":
            validate(query, key, value)


def register() -> None:
    after_import("torch.nn.attention.flex_attention", _accept_the_device)
