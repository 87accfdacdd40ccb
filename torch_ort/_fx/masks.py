"""Replaces an attention mask that is only causal, or masks nothing, with the op's own flag.

Flash attention takes no mask, and with the flag it skips half of the work.
"""

import math
from typing import Any

import torch
from torch import fx
from torch.fx.operator_schemas import normalize_function

from torch_ort._fx.segment import example_of, is_random, tensors_of
from torch_ort._private import OpOverload, unset_fake_temporarily

aten = torch.ops.aten

MASK_ARGUMENTS = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: "attn_mask",
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: "attn_mask",
    aten._scaled_dot_product_efficient_attention.default: "attn_bias",
    aten._scaled_dot_product_efficient_attention_backward.default: "attn_bias",
}
# These take only the type and perhaps the sizes from their first operand.
LOOKALIKES = (
    *(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
)
MOST_ELEMENTS = 1 << 26


def _find_constants(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on no input, and so on no dynamic size."""
    constants: set[fx.Node] = set()
    for node in graph.nodes:
        is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
        if (
            is_aten
            and not is_random(node)
            and constants.issuperset(node.all_input_nodes[node.target in LOOKALIKES :])
            and all(isinstance(x.numel(), int) for x in tensors_of(node))
            and all(x.numel() <= MOST_ELEMENTS for x in tensors_of(node))
        ):
            constants.add(node)
    return constants


def _compute_on_cpu(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    if node.target in LOOKALIKES:
        filling: Any = node.args[-1] if "full" in str(node.target) else "ones" in str(node.target)
        return torch.full(
            example_of(node).shape, filling, dtype=example_of(node).dtype, device="cpu"
        )
    if node not in known:
        arguments, keywords = fx.map_arg(
            (node.args, node.kwargs), lambda operand: _compute_on_cpu(operand, known)
        )
        if "device" in keywords:
            keywords = {**keywords, "device": torch.device("cpu")}
        assert callable(node.target)
        known[node] = node.target(*arguments, **keywords)
    return known[node]


def _flag_for(mask: torch.Tensor, queries: Any, keys: Any) -> bool | None:
    """The value of `is_causal` that does what the mask does, if there is one."""
    if not mask.any():
        return False
    if not all(isinstance(size, int) for size in (queries, keys)) or queries != keys:
        return None
    # Beside a score that is not masked, the lowest number weighs as little as -inf.
    hidden = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -math.inf)
    causal = torch.full((queries, keys), -math.inf, dtype=mask.dtype).triu(1)
    return True if (hidden == causal).all() else None


def simplify_masks(module: fx.GraphModule) -> None:
    """The graph must have no mutations, and must hold a forward op's backward op too."""
    nodes = [node for node in module.graph.nodes if node.target in MASK_ARGUMENTS]
    constants = _find_constants(module.graph) if nodes else set()
    flags: dict[fx.Node, bool | None] = {}
    for node in nodes:
        name = MASK_ARGUMENTS[node.target]
        call = normalize_function(node.target, node.args, node.kwargs, None, None, True)
        assert call is not None
        mask = call.kwargs[name]
        if mask not in constants or call.kwargs["is_causal"]:
            continue
        if mask not in flags:
            lengths = (example_of(call.kwargs[each]).size(2) for each in ("query", "key"))
            with unset_fake_temporarily():
                flags[mask] = _flag_for(_compute_on_cpu(mask, {}), *lengths)
        if flags[mask] is not None:
            node.args, node.kwargs = (), {**call.kwargs, name: None, "is_causal": flags[mask]}
    if flags:
        module.graph.eliminate_dead_code()
        module.recompile()
