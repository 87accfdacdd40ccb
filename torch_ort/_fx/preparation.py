"""Steers tracing toward ops that have rules. It lowers nothing itself."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_ort._native import ops

aten = torch.ops.aten


def _is_reshape(x: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: Any) -> bool:
    """Whether a strided view shows all of a contiguous tensor, in order."""
    count = 1
    for length, step in zip(reversed(size), reversed(stride), strict=True):
        if not (statically_known_true(length == 1) or statically_known_true(step == count)):
            return False
        count *= length
    same_start = offset is None or statically_known_true(offset == x.storage_offset())
    return same_start and x.is_contiguous() and statically_known_true(count == x.numel())


# A rule cannot know what strides mean, since graph values have none. These two cover what global
# average pooling does in the channels-last layout.
def _as_strided(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    return x.view(size) if _is_reshape(x, size, stride, storage_offset) else NotImplemented


def _as_strided_scatter(
    x: torch.Tensor, source: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    if not _is_reshape(x, size, stride, storage_offset):
        return NotImplemented
    return source.to(x.dtype).clone(memory_format=torch.contiguous_format).view(x.shape)


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """PyTorch's own decompositions, of the ops that have no rule."""
    table = {
        op: decomposition
        for op, decomposition in _core_aten_decompositions_post_autograd().items()
        if isinstance(op, OpOverload) and not ops.has_rule(op.name())
    }
    table[aten.as_strided.default] = _as_strided
    table[aten.as_strided_scatter.default] = _as_strided_scatter
    return table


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
    """Attention as the one fused op that has a rule, or else as matmuls and a softmax."""
    kind = query.device.type
    if torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    operands = query, key, value
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
    is_plain = (
        dropout_p == 0
        and all(x.dim() == 4 and x.numel() != 0 for x in operands)
        and key.shape == value.shape
        and (query.size(0), query.size(3)) == (key.size(0), key.size(3))
        and (enable_gqa or query.size(1) == key.size(1))
        and (attn_mask is None or not (is_causal or attn_mask.requires_grad))
    )
    if is_plain:
        mask = None if attn_mask is None else attn_mask.to(query.dtype)
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(*operands, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    if scale is None:
        scale = int(query.size(-1)) ** -0.5  # a graph cannot take a symbolic float
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


_ATTENTION = F.scaled_dot_product_attention, aten.scaled_dot_product_attention.default


class UnifiedAttention(torch.overrides.TorchFunctionMode):
    """What `unify_attention` does to a graph, for the code that runs under it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_attention if func in _ATTENTION else func)(*args, **(kwargs or {}))


def unify_attention(module: fx.GraphModule) -> None:
    """Keeps PyTorch from picking one of its CUDA attention ops, whose saved state is private."""
    for target in _ATTENTION:
        for node in module.graph.find_nodes(op="call_function", target=target):
            node.target = _attention
    module.recompile()


def unify_casts(module: fx.GraphModule) -> None:
    """Changing Python floats become tensors after decomposition, with a cast from outside ATen."""
    target = torch.ops.prims.convert_element_type.default
    for node in module.graph.find_nodes(op="call_function", target=target):
        node.target = aten._to_copy.default
        node.args, node.kwargs = node.args[:1], {"dtype": node.args[1]}


@contextlib.contextmanager
def plain_cpu_ops() -> Iterator[None]:
    """Keeps a trace from depending on sizes, or using private ops, for the sake of a library."""
    without_mkldnn = torch.backends.mkldnn.flags(False, None, None, None)
    with without_mkldnn, torch.backends.nnpack.flags(False):
        yield
