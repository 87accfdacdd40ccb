"""Keeps a backward graph from reading memory that the caller may change before `backward()`.

The partitioner may save an argument or a result of the function in order to compute other values
again from it. For `(x * 2 + 1) * weight`, eager PyTorch saves `x * 2 + 1` and the partitioner saves
`x`, which NumPy may refill. So the forward graph saves a copy, unless eager PyTorch saves `x` too.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from torch_ort._fx.segment import example_of, is_view, tensors_of
from torch_ort._private import is_backward, is_tangent

aten = torch.ops.aten

_READ_BY_EAGER = "read_by_eager_backward"  # a key of `Node.meta`, which the partitioner copies
_CHECKPOINTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
# The views that show every element of their operand.
_WHOLE_VIEWS = {
    *(aten.alias, aten.detach, aten.expand, aten.permute, aten.squeeze, aten.t, aten.transpose),
    *(aten.unsqueeze, aten.view, aten._unsafe_view),
}


def _is_alias(node: fx.Node) -> bool:
    return is_view(node) or node.target is aten._unsafe_view.default


def _owner(node: fx.Node) -> fx.Node:
    """The node whose memory this one shows."""
    while _is_alias(node):
        node = node.all_input_nodes[0]
    return node


def _reads_in_backward(user: fx.Node) -> bool:
    """Eager PyTorch, too, runs a checkpointed region again."""
    is_late = is_backward(user) or user.meta.get("recompute") in _CHECKPOINTED
    return is_late and user.op != "output" and bool(tensors_of(user))


def mark_eager_reads(joint: fx.Graph) -> None:
    """Marks the values whose every element eager PyTorch's backward pass would have at hand."""
    for node in reversed(joint.nodes):
        node.meta[_READ_BY_EAGER] = any(
            _reads_in_backward(user)
            or (
                getattr(user.target, "overloadpacket", None) in _WHOLE_VIEWS
                and user.meta[_READ_BY_EAGER]
            )
            for user in node.users
        )
    for node in filter(_is_alias, joint.nodes):
        node.meta[_READ_BY_EAGER] |= node.all_input_nodes[0].meta[_READ_BY_EAGER]


def free_to_save(joint: fx.Graph, weights: Collection[int]) -> list[int]:
    """Of the arguments at these positions, those that would be saved without a copy."""
    arguments = [x for x in joint.find_nodes(op="placeholder") if not is_tangent(x)]
    return [i for i, x in enumerate(arguments) if i in weights and x.meta[_READ_BY_EAGER]]


def copy_exposed_values(forward: fx.GraphModule, result_count: int) -> None:
    """A forward graph returns the function's results, and then the values that it saves."""
    graph, output = forward.graph, forward.graph.output_node()
    values: Sequence[Any] = output.args[0]  # type: ignore[assignment]
    results, saved = values[:result_count], values[result_count:]
    exposed = {_owner(x) for x in results if isinstance(x, fx.Node)}
    exposed.update(graph.find_nodes(op="placeholder"))

    def private(node: fx.Node) -> fx.Node:
        example = example_of(node)
        is_exposed = isinstance(example, torch.Tensor) and _owner(node) in exposed
        if not is_exposed or node.meta.get(_READ_BY_EAGER, True):
            return node
        with graph.inserting_before(output):
            copy = graph.call_function(aten.clone.default, (node,))
        with example.fake_mode:
            copy.meta["val"] = example.clone()
        return copy

    output.args = ((*results, *map(private, saved)),)
    forward.recompile()
