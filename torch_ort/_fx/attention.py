"""Steers attention to the ops that have rules.

PyTorch would pick one of its CUDA attention ops, whose saved state is private.
"""

import contextlib
import math
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torch_ort._integrations import flex_attention
from torch_ort._native import ops, traits_on
from torch_ort._private import flex_attention_op

aten = torch.ops.aten


def _fuses_dropout(query: torch.Tensor) -> bool:
    """Without a fused kernel, it is quicker to keep the weights than to draw them again."""
    # TORCH_ORT_CHECK would hand our seed to PyTorch's backward kernel.
    is_able = traits_on(query.device)["fuses_dropout"]
    return is_able and query.dtype != torch.float64 and not ops.is_checking()


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Attention as a fused op, or else as matmuls and a softmax."""
    kind = query.device.type
    autocasts = torch.is_autocast_enabled(kind)
    if autocasts and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    operands = query, key, value
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
    is_plain = (
        (dropout_p == 0 or (0 < dropout_p < 1 and _fuses_dropout(query)))
        and all(x.dim() == 4 and x.numel() != 0 for x in operands)
        and key.shape == value.shape
        and (query.size(0), query.size(3)) == (key.size(0), key.size(3))
        and (enable_gqa or query.size(1) == key.size(1))
        and (attn_mask is None or not (is_causal or attn_mask.requires_grad))
    )
    if is_plain:
        mask = None if attn_mask is None else attn_mask.to(query.dtype)
        if dropout_p != 0:
            if query.size(1) != key.size(1):  # this op's traced gradient has no shared heads
                group = query.size(1) // key.size(1)
                key, value = (x.repeat_interleave(group, 1) for x in (key, value))
            dropping = aten._scaled_dot_product_efficient_attention
            return dropping(query, key, value, mask, True, dropout_p, is_causal, scale=scale)[0]
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(*operands, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    if scale is None:
        scale = int(query.size(-1)) ** -0.5  # a graph cannot take a symbolic float
    if len({x.dtype for x in operands}) > 1:
        raise RuntimeError(f"attention needs one dtype, not {[x.dtype for x in operands]}")
    if autocasts and attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype)
    # `sdpa_kernel` would choose this formula for all threads.
    with torch.autocast(kind, enabled=False) if autocasts else contextlib.nullcontext():
        return aten._scaled_dot_product_attention_math(
            *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]


# This function of PyTorch's is one node in a graph, so it gets a copy that calls ours. Under a
# function mode, as in tracing, the copy must not hand the call back to the original.
multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "scaled_dot_product_attention": _attention, "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
multi_head_attention.__module__ = __name__
_REPLACEMENTS: dict[Any, Any] = {
    F.scaled_dot_product_attention: _attention,
    aten.scaled_dot_product_attention.default: _attention,
    F.multi_head_attention_forward: multi_head_attention,
    flex_attention_op: flex_attention.attend,
}


class UnifiedAttention(torch.overrides.TorchFunctionMode):
    """What `unify_attention` does to a graph, for the code that runs under it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def unify_attention(module: fx.GraphModule) -> None:
    """Checkpointed regions, branches and custom autograd functions are modules within this one."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function":
                    node.target = _REPLACEMENTS.get(node.target, node.target)
            part.recompile()
