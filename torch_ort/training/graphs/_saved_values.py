"""Chooses the values that a forward model hands to its backward model."""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import fx

from torch_ort._fx.segment import example_of, is_random, is_view
from torch_ort._writing.writer import ancestors

aten = torch.ops.aten
_COSTLY = {aten.addmm, aten.baddbmm, aten.bmm, aten.convolution, aten.mm, aten.sort}


def _is_cheap(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return getattr(source.target, "overloadpacket", None) not in _COSTLY and not is_random(source)


def is_cast(node: fx.Node) -> bool:
    return node.target is aten._to_copy.default


def values_to_save(
    inputs: Collection[fx.Node],
    outputs: Sequence[fx.Node],
    gradients: Sequence[fx.Node],
    given: Collection[fx.Node],
    recompute: bool,
) -> list[fx.Node]:
    """Those that the gradients need, apart from the `given` ones.

    Views and casts are made again from their sources, and so is whatever follows from sizes and
    weights alone, unless it is random. With `recompute`, so is everything else that is cheap.
    """
    varying, kept = set(inputs), set()
    for node in ancestors(outputs):
        if is_random(node) or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            is_free = is_view(node) or (is_cast(node) and _widens(node))
            is_single = isinstance(example_of(node), torch.Tensor)
            if is_single and not is_free and not (recompute and _is_cheap(node)):
                kept.add(node)
    computed = ancestors(gradients, {*kept, *given})
    read = {*gradients, *(each for node in computed for each in node.all_input_nodes)}
    return sorted(read & kept - set(given))


def _widens(cast: fx.Node) -> bool:
    return bool(example_of(cast).itemsize >= example_of(cast.all_input_nodes[0]).itemsize)
