"""Refuses to hand out part of a gradient, where a backward graph keeps the rest to itself.

A compiled call is one node to autograd. If it returns a tensor and another that is computed from
it, the gradient that flows from the second to the first never leaves the graph. So `retain_grad()`,
a hook and `autograd.grad` would miss it, and each of them raises.
"""

import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction

from torch_ort._private import base_of, before_backward_passes, keep_hooks_in, write_count

Function = Callable[..., Sequence[Any]]
Edge = tuple[Any, int]  # an autograd node, and the number of one of its forward results

# The keys of an autograd node's `metadata`. Each leads to a dict by the number of a result.
_IS = "torch_ort.intermediate"  # the _Intermediate that the result is
_USES = "torch_ort.uses"  # the _Intermediates that the result was computed from


def _refusal(request: str, advice: str) -> RuntimeError:
    return RuntimeError(
        f"{request} a tensor that a compiled graph made and went on to use, and the gradient from "
        f"that use stays inside the graph. {advice}, or run this model uncompiled."
    )


def _only_times_backward(hook: Any) -> bool:
    """FSDP hooks every result to learn when the backward pass arrives, and reads no gradient."""
    hook = inspect.unwrap(hook)
    hook = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.")


class _Hooks(OrderedDict[int, Any]):
    """A tensor's hooks. Autograd would call them with None if only other results got a gradient."""

    def __setitem__(self, key: int, hook: Callable[[Tensor], Any]) -> None:
        super().__setitem__(key, functools.wraps(hook)(lambda x: x if x is None else hook(x)))


class _Intermediate:
    def __init__(self, x: Tensor) -> None:
        self._tensor, self._writes = weakref.ref(x), write_count(x)
        self._hooks = _Hooks()  # which outlive the tensor
        keep_hooks_in(x, self._hooks)

    def refuse_observers(self) -> None:
        x = self._tensor()
        if x is not None and x.retains_grad and write_count(x) == self._writes:
            raise _refusal("retain_grad() was called on", "Call it as soon as the tensor is made")
        if not all(map(_only_times_backward, self._hooks.values())):
            raise _refusal("There is a hook on", "Register it as soon as the tensor is made")


def _edge(x: Any) -> Edge:
    return (x.grad_fn if isinstance(x, Tensor) else x.node), x.output_nr


def _reached(starts: Iterable[Edge]) -> set[Edge]:
    """The edges that a gradient passes after these."""
    reached: set[Edge] = set()
    pending = [node for node, _ in starts if node is not None]
    while pending:
        new = {edge for edge in pending.pop().next_functions if edge[0]} - reached
        reached |= new
        pending += [node for node, _ in new]
    return reached


def _noted(key: str, edge: Edge) -> Any:
    return None if edge[0] is None else edge[0].metadata.get(key, {}).get(edge[1])


def _refuse_partial_gradients(roots: Sequence[Any], inputs: Sequence[Any]) -> None:
    """For `autograd.grad(roots, inputs)` and `backward(inputs=inputs)`."""
    wanted = {_noted(_IS, _edge(x)) for x in inputs} - {None}
    starts = [*map(_edge, roots)] if wanted else []
    if any(wanted.intersection(_noted(_USES, x) or ()) for x in {*starts, *_reached(starts)}):
        raise _refusal(
            "The gradient was asked for of", "Compile what comes before and after the tensor apart"
        )


@functools.cache
def _watch_backward_passes() -> None:
    """No hook is told which gradients a backward pass returns."""
    before_backward_passes(_refuse_partial_gradients)


def _check(uses: dict[int, set[_Intermediate]], gradients: Sequence[Tensor | None]) -> None:
    for each in set().union(*(used for i, used in uses.items() if gradients[i] is not None)):
        each.refuse_observers()


def _sources(module: fx.GraphModule) -> dict[int, frozenset[int]]:
    """For each value whose gradient flows to others, their positions. The values are the results
    and then the arguments, of which only those count that the function writes to."""
    results: Any = module.graph.output_node().args[0]
    arguments = module.graph.find_nodes(op="placeholder")
    edges = {
        position: _edge(x)
        for position, node in enumerate([*results, *arguments])
        if isinstance(node, fx.Node)
        and isinstance(x := node.meta.get("example_value"), Tensor)
        and x.grad_fn is not None
        and (position < len(results) or write_count(x) > 0)
    }
    sources = {}
    for position, start in edges.items() if len(edges) > 1 else ():
        reached = _reached([start])
        if behind := frozenset(i for i, edge in edges.items() if edge in reached):
            sources[position] = behind
    return sources


def _note_uses(result: Tensor, used: Collection[Tensor]) -> None:
    # AOTAutograd makes the views among the results outside the graph, where autograd sees them.
    base = base_of(result)
    used = [x for x in used if x is not base and x.grad_fn is not None]
    # A view gets another node when its base is written to, so the base's node is the one to watch.
    is_own = isinstance(base.grad_fn, BackwardCFunction)
    is_own = is_own and not any(base_of(x) is base for x in used)
    node, number = _edge(base if is_own else result)
    if node is None or not used:
        return
    if _USES not in node.metadata:
        node.register_prehook(functools.partial(_check, node.metadata.setdefault(_USES, {})))
    uses = node.metadata[_USES].setdefault(number, set())
    for x in used:
        source, place = _edge(x)
        known = source.metadata.setdefault(_IS, {})
        if place not in known:
            known[place] = _Intermediate(x)
        uses.add(known[place])


def watching(module: fx.GraphModule) -> Callable[[Function], Function]:
    """What wraps the function that the graph, as it is now, is compiled to."""
    return functools.partial(_watch, _sources(module))


def _watch(sources: dict[int, frozenset[int]], function: Function) -> Function:
    if not sources:
        return function
    _watch_backward_passes()

    def run(*inputs: Any) -> Sequence[Any]:
        before = {id(x): x.grad_fn for x in inputs if isinstance(x, Tensor)}
        results = function(*inputs)
        values = [*results, *inputs]
        # An argument that the call left as it was gets its whole gradient from autograd.
        made = {
            i: x
            for i, x in enumerate(values)
            if isinstance(x, Tensor) and x.grad_fn is not before.get(id(x))
        }
        for position in sources.keys() & made.keys():
            _note_uses(made[position], [made[i] for i in sources[position] if i in made])
        return results

    hidden_from_dynamo: Function = torch.compiler.disable(run)
    return hidden_from_dynamo
