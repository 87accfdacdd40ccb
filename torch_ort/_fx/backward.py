"""Leaves the outputs that got no gradient out of a backward graph.

AOTAutograd would pass zeros for them. That wastes work, can turn an infinite derivative into NaN,
and gives a gradient of zeros to parameters that should have none, so that weight decay moves them.
"""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction

from torch_ort._fx.segment import example_of, tensors_of
from torch_ort._fx.symbols import NotLowerable, Symbols
from torch_ort._private import base_of, is_tangent, next_sequence_number, sequence_number

aten = torch.ops.aten


def _tangents(module: fx.GraphModule) -> dict[int, fx.Node]:
    placeholders = module.graph.find_nodes(op="placeholder")
    return {i: node for i, node in enumerate(placeholders) if is_tangent(node)}


def can_prune(module: fx.GraphModule) -> bool:
    """Whether the sizes of each output's gradient are known without it."""
    tangents = _tangents(module).values()
    symbols = Symbols(x for x in module.graph.find_nodes(op="placeholder") if x not in tangents)
    try:
        for node in tangents:
            for tensor in tensors_of(node):
                symbols.encode_all(tensor.shape)
    except NotLowerable:
        return False
    return True


def _replace_with_zeros(tangent: fx.Node) -> fx.Node:
    graph, example = tangent.graph, tangent.meta.pop("val")

    def add(value: Any, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        node = graph.call_function(target, arguments, keywords)
        node.meta["val"] = value
        return node

    users = list(tangent.users)
    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
        sizes = [
            size if isinstance(size, int) else add(size, aten.sym_size.int, tangent, axis)
            for axis, size in enumerate(example.shape)
        ]
        zeros = add(
            example, aten.full.default, sizes, 0, dtype=example.dtype, device=example.device
        )
    for user in users:
        user.replace_input_with(tangent, zeros)
    return zeros


def _is_like(a: fx.Node, b: fx.Node) -> bool:
    x, y = example_of(a), example_of(b)
    return (x.dtype, str(x.shape), str(x.stride())) == (y.dtype, str(y.shape), str(y.stride()))


def _pruned(source: fx.GraphModule, missing: Collection[int]) -> fx.GraphModule:
    module = fx.GraphModule(source, copy.deepcopy(source.graph))
    tangents = _tangents(module)
    absent = {_replace_with_zeros(tangents[position]) for position in missing}
    present = {node for position, node in tangents.items() if position not in missing}
    for node in module.graph.nodes:
        operands = [each for each in node.all_input_nodes if tensors_of(each)]
        live = [each for each in operands if each in present]
        if node.op == "output":
            node.args = fx.map_arg(node.args, lambda x: None if x in absent else x)
        elif not absent.isdisjoint(operands) and not live:
            absent.add(node)
        elif live:
            present.add(node)
            is_sum = node.target is aten.add.Tensor and not node.kwargs
            if is_sum and not absent.isdisjoint(operands) and _is_like(node, live[0]):
                node.replace_all_uses_with(live[0])
    module.graph.eliminate_dead_code()
    return module


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError("a compiled graph does not support double backward")


def _refusing_derivatives(gradients: Sequence[Any]) -> list[Any]:
    """Under `create_graph`, PyTorch 2.11 takes the gradients for constants if no saved value
    requires a gradient, and a saved copy of an argument does not."""
    refuse: Any = _NoDerivative.apply
    return [
        refuse(x.detach().requires_grad_()) if isinstance(x, torch.Tensor) else x for x in gradients
    ]


def pruning(
    graph: Callable[[], fx.GraphModule],
    compile_module: Callable[[fx.GraphModule], Callable[..., Any]],
) -> Callable[..., Any]:
    """Runs a backward graph whose output gradients may be None. Its first call asks for it."""
    module = functools.cache(graph)
    positions = functools.cache(lambda: list(_tangents(module())))

    @functools.lru_cache(maxsize=64)
    def compiled(missing: tuple[int, ...]) -> Callable[..., Any]:
        return compile_module(_pruned(module(), missing) if missing else module())

    def run(*inputs: Any) -> Any:
        gradients = compiled(tuple(i for i in positions() if inputs[i] is None))(*inputs)
        return _refusing_derivatives(gradients) if torch.is_grad_enabled() else gradients

    return run


def passing_none(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """Tells the autograd node that each call makes to pass None for missing gradients."""

    def run(*inputs: Any) -> Sequence[Any]:
        first = next_sequence_number()
        results = function(*inputs)
        for result in results:
            if isinstance(result, torch.Tensor) and result.requires_grad:
                # AOTAutograd makes the views among the outputs outside the graph.
                node: Any = base_of(result).grad_fn
                if isinstance(node, BackwardCFunction) and sequence_number(node) >= first:
                    node.set_materialize_grads(False)
                    break
        return results

    hidden_from_dynamo: Callable[..., Sequence[Any]] = torch.compiler.disable(run)
    return hidden_from_dynamo
