"""Splits an FX graph into compiled segments, and the nodes between them that PyTorch runs."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_ort._diagnostics.explain import line_of_node
from torch_ort._diagnostics.profile import end_fallback, start_fallback
from torch_ort._fx import head_loss
from torch_ort._fx.segment import Segment, example_of, is_mutation, is_view, tensors_of
from torch_ort._fx.symbols import NotLowerable, Symbols, evaluate
from torch_ort._native import ops
from torch_ort._private import HigherOrderOperator, OpOverload, without_dispatch_modes

DROPOUT_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
# PyTorch only steers these. Their branches and bodies are partitioned like any graph.
CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


def note_fallback(name: str) -> float | None:
    ops.note_fallback(name)
    return start_fallback()


def is_fallback(node: fx.Node) -> bool:
    """Whether PyTorch computes something here that no one else counts, as the device would."""
    if not isinstance(node.target, OpOverload | HigherOrderOperator):
        return False
    if node.target in CONTROL_FLOW or is_view(node) or is_mutation(node):
        return False
    if name_of(node) == head_loss.NAME:  # which runs a graph of ours
        return False
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    devices = {tensor.device.type for tensor in tensors}
    is_transfer = node.target is torch.ops.aten._to_copy.default and len(devices) > 1
    return bool(tensors_of(node)) and "ort" not in devices and not is_transfer


def name_of(node: fx.Node) -> str:
    """Some higher-order ops only wrap a plain one, such as a custom op that mutates."""
    for each in (node.target, *node.args[:2]):
        if isinstance(each, OpOverload):
            return str(each.name())
    return f"higher_order::{node.target}"


def runner(compiled: Any) -> Callable[..., Any]:
    run = compiled.run

    def run_segment(inputs: list[torch.Tensor], symbols: list[int]) -> Any:
        return run(inputs, symbols)

    return run_segment


class Partitioner:
    def __init__(self, source: fx.Graph, executor: str, freeze: bool) -> None:
        self.graph = fx.Graph()
        self._executor, self._freeze = executor, freeze
        placeholders = source.find_nodes(op="placeholder")
        self._copies = {node: self.graph.node_copy(node) for node in placeholders}
        self._symbols = Symbols(placeholders)
        self._symbol_values = [
            self.graph.call_method(s.method, (self._copies[s.placeholder], s.axis))
            if s.method
            else self._copies[s.placeholder]
            for s in self._symbols.sources
        ]
        self._segment = Segment(self._symbols, executor)
        self._lowered: set[fx.Node] = set()
        for node in source.nodes:
            if node not in self._copies and node not in self._lowered and not self._is_size(node):
                self._add(node)

    def _is_size(self, node: fx.Node) -> bool:
        """Whether the node is an integer that follows from the inputs' sizes alone."""
        if not isinstance(example_of(node), torch.SymInt):
            return False
        try:
            self._symbols.encode(example_of(node))
        except NotLowerable:
            return False
        return True

    def _add(self, node: fx.Node) -> None:
        if node in self._segment.members or self._segment.try_add(node):
            return
        if is_mutation(node) and not node.users and self._segment.try_mutate(node):
            self._lowered.add(node)
            return
        if node.target is DROPOUT_ATTENTION_BACKWARD and node.args[9] != 0:
            raise NotImplementedError(
                f"torch_ort cannot compile this call of {node.target.name()}, which needs "
                "PyTorch's own dropout; call F.scaled_dot_product_attention instead"
            )
        members = self._segment.members
        devices = {tensor.device for tensor in tensors_of(node)}
        moves_on = node.op == "call_function" and bool(devices - {self._segment.device})
        if node.is_impure() or moves_on or any(each in members for each in node.all_input_nodes):
            self._close_segment()
            if moves_on and self._segment.try_add(node):
                return
        start = is_fallback(node) and self.graph.call_function(note_fallback, (name_of(node),))
        copy = self._copies[node] = self.graph.node_copy(node, self._copy_of)
        if start:
            details = name_of(node), line_of_node(node), copy.all_input_nodes
            self.graph.call_function(end_fallback, (start, *details))

    def _copy_of(self, node: fx.Node) -> fx.Node | None:
        if node not in self._copies and example_of(node) is None:
            return None  # a result that its op was not asked for
        if node not in self._copies:
            size = self._symbols.encode(example_of(node))
            self._copies[node] = self.graph.call_function(evaluate, (size, self._symbol_values))
        return self._copies[node]

    def _close_segment(self) -> None:
        segment, self._segment = self._segment, Segment(self._symbols, self._executor)
        self._lowered.update(segment.members)
        returned = [
            member
            for member in segment.members
            if tensors_of(member)
            and any(user not in self._lowered and not self._is_size(user) for user in member.users)
        ]
        if not returned and not segment.mutations:
            return
        inputs = [self._copies[node] for node in segment.inputs]
        run = runner(segment.compile(returned, self._freeze))
        for name in segment.fallbacks:
            self.graph.call_function(note_fallback, (name,))
        results = self.graph.call_function(run, (inputs, self._symbol_values))
        for index, node in enumerate(returned):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, index))


def partition(module: fx.GraphModule, executor: str, freeze: bool = False) -> fx.GraphModule:
    with without_dispatch_modes():
        result = fx.GraphModule(module, Partitioner(module.graph, executor, freeze).graph)
    for node in module.graph.find_nodes(op="get_attr"):
        part = operator.attrgetter(node.target)(module)
        if isinstance(part, fx.GraphModule) and all(x.target in CONTROL_FLOW for x in node.users):
            result.add_submodule(node.target, partition(part, executor))
    return result
