"""Chooses what a forward graph saves, and what its backward graph computes again."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from torch_ort._fx import snapshots
from torch_ort._fx.segment import can_read_gaps, is_view
from torch_ort._private import (
    InputMutation,
    OpOverload,
    aot_config,
    default_partition,
    get_decompositions,
    min_cut_partition,
)

aten = torch.ops.aten


def _nll_loss_backward(grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
    """Only the input's sizes matter, so this keeps it from being saved."""
    if not any(x.stride()):
        return NotImplemented
    return aten.nll_loss_backward(grad, grad.new_zeros(()).expand(x.shape), *rest)


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Into the ops that PyTorch's partitioner knows to be cheap."""
    log_softmax = [aten._log_softmax.default, aten._log_softmax_backward_data.default]
    table: dict[Any, Callable[..., Any]] = get_decompositions(log_softmax)
    table[aten.detach.default] = aten.alias.default
    table[aten.nll_loss_backward.default] = _nll_loss_backward
    return table


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


def _unrepeatable(graph: fx.Graph) -> Iterator[fx.Node]:
    """Random ops, and those that read an input which the function then overwrites."""
    results = graph.output_node().meta.get("desc", ())
    overwritten = [x.mutated_input for x in results if isinstance(x, InputMutation)]
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            yield node
        elif node.op == "placeholder" and node.meta.get("desc") in overwritten:
            yield from _readers(node)


def split(joint: fx.GraphModule, *arguments: Any, recomputes: bool, **keywords: Any) -> Any:
    """Without `recomputes`, only the regions that the user checkpoints are computed again."""
    snapshots.mark_eager_reads(joint.graph)
    for node in _unrepeatable(joint.graph):
        for pinned in (node, *(user for user in node.users if user.target is operator.getitem)):
            pinned.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    weights = keywords.get("static_lifetime_input_indices") or ()
    keywords["static_lifetime_input_indices"] = snapshots.free_to_save(joint.graph, {*weights})
    # `as_strided` would read other elements from a copy of a saved value.
    cut = min_cut_partition if recomputes and not can_read_gaps(joint.graph) else default_partition
    # PyTorch's search for common subexpressions would merge two draws of most random ops.
    with aot_config.patch(cse=False):
        forward, backward = cut(joint, *arguments, **keywords)
    snapshots.copy_exposed_values(forward, keywords["num_fwd_outputs"])
    return forward, backward
