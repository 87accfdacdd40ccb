"""Attention and rotary embeddings. Heads are [batch, head, position, feature]."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._onnx import dtypes, limits
from torch_ort._onnx.ops.shapes import pad_last
from torch_ort._onnx.table import OPS, Context, one_of, op
from torch_ort._private import check

SPELLED_OUT = "attention in pieces"  # no op of a file


def split_heads(x: Tensor, count: int) -> Tensor:
    limits.require_settings("number of heads", count)
    return torch.unflatten(x, 2, (count, x.size(2) // count)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def bias_of(is_allowed: Tensor, like: Tensor, penalty: float = -math.inf) -> Tensor:
    return like.new_zeros(is_allowed.shape).masked_fill(~is_allowed, penalty)


def distances(query: Tensor, key: Tensor, offset: Tensor | int) -> Tensor:
    """How far each key is behind each query. The first query is at `offset` among the keys."""
    queries, keys = (torch.arange(x.size(2), device=x.device) for x in (query, key))
    return (
        queries[:, None]
        - keys
        + (offset.view(-1, 1, 1, 1) if isinstance(offset, Tensor) else offset)
    )


def total(biases: list[Tensor]) -> Tensor | None:
    return sum(biases[1:], biases[0]) if biases else None


def _shared(x: Tensor, query: Tensor) -> Tensor:
    group = query.size(1) // x.size(1)
    return x if group == 1 else x.repeat_interleave(group, 1)


def stages(
    query: Tensor, key: Tensor, bias: Tensor | None, scale: float, softcap: float, dtype: Any = None
) -> list[Tensor]:
    """The scores as they are, capped, biased, and as weights. A row with no key has zeros."""
    root = math.sqrt(abs(scale))
    scores = (query * math.copysign(root, scale)) @ (_shared(key, query) * root).mT
    capped = (scores / softcap).tanh() * softcap if softcap > 0 else scores
    if bias is None:
        return [scores, capped, capped, capped.softmax(-1, dtype).to(scores.dtype)]
    biased, is_blind = capped + bias, (bias == -math.inf).all(-1, keepdim=True)
    weights = biased.masked_fill(is_blind, 0).softmax(-1, dtype).masked_fill(is_blind, 0)
    return [scores, capped, biased, weights.to(scores.dtype)]


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, softcap: float = 0
) -> Tensor:
    limits.require_settings("number of heads", query.size(1), key.size(1), value.size(1))
    check(key.size(2) == value.size(2), lambda: "it must have as many keys as values")
    if softcap > 0:
        return stages(query, key, bias, scale, softcap)[3] @ _shared(value, query)
    mask = bias if bias is None or bias.dim() == 4 else bias[(None,) * (4 - bias.dim())]
    is_grouped = bool(query.size(1) != key.size(1))
    return F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=is_grouped
    )


def usual_scale(query: Tensor) -> float:
    return 1 / math.sqrt(int(query.size(-1)))


@op("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    context: Context,
) -> Any:
    if is_flat := query.dim() == 3:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    offset: Tensor | int = 0 if key_counts is None else key_counts - query.size(2)
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or key_counts is not None:
            raise ValueError("a past needs both keys and values, and no counts of keys")
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
        offset = past_key.size(2)

    biases = []
    if mask is not None:
        mask = bias_of(mask, query) if mask.dtype == torch.bool else mask.to(query.dtype)
        biases.append(pad_last(mask, [0], [key.size(2) - mask.size(-1)], -math.inf))
    if is_causal or right_window_size >= 0:
        ahead = 0 if is_causal else right_window_size
        biases.append(bias_of(distances(query, key, offset) >= -ahead, query))
    if left_window_size >= 0:
        biases.append(bias_of(distances(query, key, offset) <= left_window_size, query))
    if key_counts is not None:
        keys = torch.arange(key.size(2), device=key.device)
        biases.append(bias_of(keys < key_counts.view(-1, 1, 1, 1), query))

    bias, scale = total(biases), usual_scale(query) if scale is None else scale
    precision = dtypes.dtype_of(softmax_precision) if softmax_precision else None
    if len(context.outputs) < 4 and precision != torch.float64:  # fused kernels use float32
        y, shown = attend(query, key, value, bias, scale, softcap), None
    else:
        one_of("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
        scores = stages(query, key, bias, scale, softcap, precision)
        y, shown = scores[3] @ _shared(value, query), scores[qk_matmul_output_mode]
    return merge_heads(y) if is_flat else y, key, value, shown


def _suits_kernel(query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Its gradients would differ for a row that a large finite mask hides entirely."""
    if query.device.type != "ort" or torch.is_grad_enabled():
        return False
    tensors = [query, keys, value, *([] if mask is None else [mask])]
    if any(x.dim() != 4 or x.dtype != torch.float32 or x.numel() == 0 for x in tensors):
        return False
    scores = *query.shape[:3], keys.size(3)
    fits = mask is None or all(a in (b, 1) for a, b in zip(mask.shape, scores, strict=True))
    return fits and query.shape[:2] == keys.shape[:2] == value.shape[:2]


@op(SPELLED_OUT)
def attend_as_spelled(
    query: Tensor,
    keys: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    factor: float = 1.0,
    divisor: float = 1.0,
    axis: int | None = None,
    context: Context,
) -> Tensor:
    """Softmax(query @ keys * factor / divisor + mask) @ value, which `idioms.py` finds."""
    is_last = axis in (3, -1) or (axis is None and context.opset >= 13)
    if is_last and _suits_kernel(query, keys, value, mask):
        y = attend(query, keys.mT, value, mask, factor / divisor)
        # The kernel gives zeros for a row that is all -inf, and Softmax gives NaN.
        return y if mask is None else y + mask.amax(-1, keepdim=True) * 0
    scores = query @ keys
    scores = scores if factor == 1 else scores * factor
    scores = scores if divisor == 1 else scores / divisor
    weights: Tensor = OPS["Softmax"](
        scores if mask is None else scores + mask, axis, context=context
    )
    return weights @ value


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turns the first features of each head, by angles that are [batch, position, pair]."""
    count, cos, sin = cos.size(-1), cos[:, None], sin[:, None]
    turned, rest = x[..., : 2 * count], x[..., 2 * count :]
    a, b = turned.unflatten(-1, (count, 2)).unbind(-1) if interleaved else turned.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1) if rest.size(-1) else pairs.flatten(-2)


@op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads) if x.dim() == 3 else x
    if positions is not None:
        cos, sin = F.embedding(positions, cos), F.embedding(positions, sin)
    count = (rotary_embedding_dim or heads.size(-1)) // 2
    y = rotate(heads, cos.narrow(-1, 0, count), sin.narrow(-1, 0, count), interleaved)
    return merge_heads(y) if x.dim() == 3 else y
