"""TORCH_ORT_CHECK for torch.compile."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_ort._fx.partition import partition
from torch_ort._fx.segment import is_random
from torch_ort._native import ops
from torch_ort._private import OpOverload, tree_leaves, tree_map_only


def _on_cpu(tree: Any) -> Any:
    """The reference for ort tensors is computed on the CPU."""
    tree = tree_map_only(torch.Tensor, lambda x: x.cpu() if x.device.type == "ort" else x, tree)
    return tree_map_only(
        torch.device, lambda d: torch.device("cpu") if d.type == "ort" else d, tree
    )


def _real(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _difference(actual: Any, expected: Any) -> str | None:
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
            difference = ops.describe_difference(_real(ours.to(theirs.device)), _real(theirs))
            if difference is not None:
                return str(difference)
    return None


class _Reference(fx.Interpreter):
    """Runs a graph in PyTorch, and each of its ops alone through the rules, on the same inputs."""

    def __init__(self, module: fx.GraphModule, executor: str) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.first_difference: str | None = None
        self._executor = executor
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._single_ops: dict[fx.Node, tuple[fx.GraphModule, list[fx.Node]]] = {}

    def run_node(self, node: fx.Node) -> Any:
        if not isinstance(node.target, OpOverload):
            return super().run_node(node)
        arguments, keywords = _on_cpu(self.fetch_args_kwargs_from_env(node))
        expected = node.target(*arguments, **keywords)
        comparable = ops.has_rule(node.target.name()) and "empty" not in node.target.name()
        if self.first_difference is None and comparable and not is_random(node):
            difference = _difference(*self._run_alone(node, expected))
            if difference is not None:
                self.first_difference = f"{node.target.name()} differs from PyTorch in {difference}"
        return expected

    def _run_alone(self, node: fx.Node, expected: Any) -> tuple[Any, Any]:
        picks = [node] if isinstance(expected, torch.Tensor) else list(node.users)
        if node not in self._single_ops:
            # The graph's own inputs come along, since its symbols are read from them.
            inputs = list(dict.fromkeys([*self._placeholders, *node.all_input_nodes]))
            graph = fx.Graph()
            copies = {each: graph.placeholder(each.name) for each in inputs}
            for each in inputs:
                copies[each].meta = each.meta
            for each in dict.fromkeys([node, *picks]):
                copies[each] = graph.node_copy(each, copies.__getitem__)
            graph.output([copies[each] for each in picks])
            self._single_ops[node] = partition(fx.GraphModule({}, graph), self._executor), inputs
        module, inputs = self._single_ops[node]
        actual = module(*(self._on_its_device(each) for each in inputs))
        return actual, [expected if each is node else expected[each.args[1]] for each in picks]

    def _on_its_device(self, node: fx.Node) -> Any:
        value, example = self.env[node], node.meta.get("val")
        return value.to(example.device) if isinstance(example, torch.Tensor) else value


def checked(
    module: fx.GraphModule, compiled: Callable[..., Any], executor: str
) -> Callable[..., Any]:
    reference = _Reference(module, executor)
    is_repeatable = not any(map(is_random, module.graph.nodes))

    def run(*inputs: Any) -> Any:
        actual = compiled(*inputs)
        reference.first_difference = None
        # The reference's draws must not change what the program draws next.
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            expected = reference.run(*inputs)
        report = reference.first_difference
        if report is None and is_repeatable and (difference := _difference(actual, expected)):
            report = f"each op agrees with PyTorch alone, but their graph differs in {difference}"
        if report is not None:
            warnings.warn(f"TORCH_ORT_CHECK: {report}", stacklevel=1)
        return actual

    return run
