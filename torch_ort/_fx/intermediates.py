"""Notices when a program asks for a gradient that a backward graph keeps to itself.

A compiled call is one node to autograd. If it returns a tensor and another that is computed from
it, the gradient that flows from the second to the first never leaves the graph.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction

from torch_ort._private import base_of, has_gradient_hooks

Function = Callable[..., Sequence[Any]]


def _sources(module: fx.GraphModule) -> dict[int, frozenset[int]]:
    """For each output whose gradient flows to other outputs, their positions."""
    outputs: Any = module.graph.output_node().args[0]
    edges = {
        position: (x.grad_fn, x.output_nr)
        for position, node in enumerate(outputs)
        if isinstance(node, fx.Node)
        and isinstance(x := node.meta.get("example_value"), torch.Tensor)
        and x.grad_fn is not None
    }
    sources = {}
    for position, (start, _) in edges.items() if len(edges) > 1 else ():
        reached: set[Any] = set()
        pending: list[Any] = [start]
        while pending:
            new = {edge for edge in pending.pop().next_functions if edge[0]} - reached
            reached |= new
            pending += [function for function, _ in new]
        if behind := frozenset(i for i, edge in edges.items() if edge in reached):
            sources[position] = behind
    return sources


def _check(
    sources: dict[int, list[weakref.ref[torch.Tensor]]], gradients: Sequence[torch.Tensor | None]
) -> None:
    for x in (each() for i, refs in sources.items() if gradients[i] is not None for each in refs):
        if x is not None and x.retains_grad:
            raise RuntimeError(
                "retain_grad() was called on a tensor that a compiled graph made and went on to "
                "use, and the gradient from that use stays inside the graph. Call retain_grad() "
                "as soon as the tensor is made, or run this model uncompiled."
            )
        if x is not None and has_gradient_hooks(x):
            warnings.warn(
                "A tensor that a compiled graph made and went on to use has a hook, which does "
                "not see the gradient from that use. Register it as soon as the tensor is made.",
                stacklevel=1,
            )


def watching(module: fx.GraphModule, function: Function) -> Function:
    sources = _sources(module)
    if not sources:
        return function

    def run(*inputs: Any) -> Sequence[Any]:
        results = function(*inputs)
        watched: dict[Any, dict[int, list[weakref.ref[torch.Tensor]]]] = {}
        for position, behind in sources.items():
            made = base_of(results[position])
            if isinstance(made.grad_fn, BackwardCFunction):
                refs = [
                    weakref.ref(x)
                    for x in (results[i] for i in behind)
                    if base_of(x) is not made and base_of(x).grad_fn is made.grad_fn
                ]
                watched.setdefault(made.grad_fn, {})[made.output_nr] = refs
        for node, refs_by_output in watched.items():
            node.register_prehook(functools.partial(_check, refs_by_output))
        return results

    hidden_from_dynamo: Function = torch.compiler.disable(run)
    return hidden_from_dynamo
