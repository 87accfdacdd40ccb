"""ONNX Runtime's attention ops."""

from typing import Any

import torch
from torch import Tensor

from torch_ort._onnx import limits
from torch_ort._onnx.known import larger
from torch_ort._onnx.ops.attention import (
    attend,
    bias_of,
    distances,
    merge_heads,
    rotary_embedding,
    split_heads,
    total,
    usual_scale,
)
from torch_ort._onnx.ops.fused import plus
from torch_ort._onnx.ops.shapes import pieces_of
from torch_ort._onnx.table import Ints, contrib, require


def _allowed(mask: Tensor, key: Tensor) -> Tensor:
    """A mask of one axis has the end of each sequence's keys, and then perhaps their starts."""
    if mask.dim() > 1:
        require(mask.dim() <= 3, "a mask of 4 axes")
        return (mask[:, None, None] if mask.dim() == 2 else mask[:, None]) > 0
    keys, batch = torch.arange(key.size(2), device=key.device), key.size(0)
    if mask.size(0) == batch:
        return keys < mask.view(-1, 1, 1, 1)
    require(mask.size(0) == 2 * batch, "a mask of cumulative lengths")
    ends, starts = mask.view(2, -1, 1, 1, 1).unbind()
    return (keys < ends) & (keys >= starts)


def attend_masked(
    heads: list[Tensor],
    past: Any,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: int,
    penalty: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and all keys and values so far."""
    (query, key, value), offset = heads, 0
    if past is not None:
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
        offset = past[0].size(2)
    biases = [] if bias is None else [bias]
    if mask is not None:
        biases.append(
            bias_of(_allowed(mask, key), query, max(penalty, torch.finfo(query.dtype).min))
        )
    if causal and (query.size(2) != 1 or key.size(2) != offset + 1):
        require(key.size(2) == offset + query.size(2), "causal attention to another sequence")
        biases.append(bias_of(distances(query, key, offset) >= 0, query))
    y = attend(query, key, value, total(biases), scale or usual_scale(query))
    return merge_heads(y), key, value


@contrib("Attention")
def project_and_attend(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    require(not do_rotary, "do_rotary")
    require(not past_present_share_buffer, "past_present_share_buffer")
    parts = pieces_of(plus(x @ weight, bias), qkv_hidden_sizes or [weight.size(1) // 3] * 3, -1)
    heads = [split_heads(part, num_heads) for part in parts]
    y, key, value = attend_masked(
        heads, past, mask, attention_bias, unidirectional, mask_filter_value, scale
    )
    return (y, torch.stack([key, value])) if key.size(-1) == value.size(-1) else y


@contrib("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    if key is None:  # packed as [batch, position, head, 3, feature]
        require(query.dim() == 5, "a query of 3 axes without a key")
        parts = [x.flatten(2) for x in query.unbind(3)]
    else:
        parts = [query, *([x.flatten(2) for x in key.unbind(3)] if value is None else [key, value])]
    if bias is not None:  # keys and values that come as heads have had theirs added
        width = parts[0].size(2)
        shares = bias.tensor_split([width, 2 * width])
        parts = [x + share if x.dim() == 3 else x for x, share in zip(parts, shares, strict=True)]
    heads = [split_heads(x, num_heads) if x.dim() == 3 else x for x in parts]
    past = None if past_key is None else (past_key, past_value)
    return attend_masked(
        heads, past, mask, attention_bias, unidirectional, mask_filter_value, scale
    )


@contrib("RotaryEmbedding")
def rotate(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    require(scale == 1 and not is_packed_batching, "a scale, or packed batching,")
    if positions.dim() < 2:  # it is the first one
        positions = positions.reshape(1, 1) + torch.arange(x.size(-2), device=x.device)
    count = num_heads or x.size(-1) // (2 * cos.size(1))
    how = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cos, sin, positions, num_heads=count, **how)


def _cached(past: Tensor | None, new: Tensor, positions: Tensor, length: int) -> Tensor:
    """Each sequence's past, then what is new at its positions, and then zeros."""
    limits.require_shape([*new.shape[:2], length, new.size(3)])
    cache = new.new_zeros(*new.shape[:2], length, new.size(3))
    if past is not None:
        is_past = torch.arange(past.size(2), device=new.device) < positions[:, :1]
        cache = cache.slice_scatter(past.where(is_past[:, None, :, None], 0), 2, 0, past.size(2))
    return cache.scatter(2, positions[:, None, :, None].expand_as(new), new)


@contrib("GroupQueryAttention")
def grouped_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Tensor | None = None,
    total_length: int = 0,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> Any:
    require(smooth_softmax != 1, "smooth_softmax")
    if last_positions is None or (do_rotary and (cos is None or sin is None)):
        raise ValueError("its lengths, or its tables of angles, are missing")
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = split_heads(query, sum(counts)).split(counts, 1)
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    count, ends = query.size(2), last_positions.long().flatten() + 1
    starts = torch.zeros_like(ends) if count == total_length else ends - count  # a first prompt
    positions = starts[:, None] + torch.arange(count, device=query.device)
    if do_rotary and cos is not None and sin is not None:
        how = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.size(1)}
        query, key = (rotary_embedding(x, cos, sin, positions, **how) for x in (query, key))
    length = total_length if past_key is None else larger(total_length, past_key.size(2))
    keys, values = (
        _cached(*each, positions, length) for each in ((past_key, key), (past_value, value))
    )

    key, value = keys[:, :, :total_length], values[:, :, :total_length]
    behind = distances(query, key, starts)
    is_allowed = (behind >= 0) & (
        torch.arange(total_length, device=key.device) < ends.view(-1, 1, 1, 1)
    )
    if local_window_size >= 0:
        is_allowed = is_allowed & (behind < local_window_size)
    bias = plus(bias_of(is_allowed, query), attention_bias)
    y = attend(query, key, value, bias, scale or usual_scale(query), softcap)
    return merge_heads(y), keys, values
