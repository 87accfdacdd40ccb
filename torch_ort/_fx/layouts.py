"""Gives `as_strided` the memory that it would see in eager PyTorch.

Tracing takes strides from fake kernels. Some of those, such as roll's and padding's, choose another
layout than the real kernel does. Only an op that reads memory by position can tell.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from torch_ort._native import ops
from torch_ort._private import (
    clone_preserve_strides,
    dynamo_errors,
    traced_code,
    without_dispatch_modes,
)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _hint(size: int | torch.SymInt) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _reads_memory(node: fx.Node) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).startswith("as_strided")


def _maker(node: fx.Node) -> fx.Node:
    """The node whose result first had this one's storage."""
    for source in node.all_input_nodes:
        x = _example(source)
        if isinstance(x, torch.Tensor) and x.untyped_storage() is _example(node).untyped_storage():
            return _maker(source)
    return node


class _Rehearsal(fx.Interpreter):
    """Runs the graph on copies of its inputs, and keeps some results with their first strides."""

    def __init__(self, module: fx.GraphModule, wanted: Sequence[fx.Node]) -> None:
        super().__init__(module)
        self._wanted = wanted
        self.results: dict[fx.Node, tuple[torch.Tensor, tuple[int, ...]]] = {}

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "placeholder" and isinstance(value, torch.Tensor):
            return clone_preserve_strides(value)
        if node in self._wanted:
            self.results[node] = value, value.stride()
        return _hint(value)


def _differs(x: torch.Tensor, strides: Sequence[int]) -> bool:
    axes = zip(x.shape, x.stride(), strides, strict=True)
    return any(_hint(size) > 1 and _hint(traced) != real for size, traced, real in axes)


def _laid_out(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def _keeping_random_state(module: fx.GraphModule) -> Any:
    """A context that puts back the generators of the CPU and of the graph's devices."""
    devices = {
        x.device
        for x in map(_example, module.graph.nodes)
        if isinstance(x, torch.Tensor) and x.device.type in ("cuda", "ort")
    }
    kind = next((device.type for device in devices), "cuda")
    return torch.random.fork_rng(list(devices), device_type=kind)


def _leave_to_pytorch(reason: str) -> NoReturn:
    ops.note_fallback("aten::as_strided")
    raise dynamo_errors.SkipFrame(f"as_strided cannot be compiled here: {reason}")


def pin_layouts(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    read = {_maker(node.all_input_nodes[0]) for node in module.graph.nodes if _reads_memory(node)}
    made = [node for node in read if node.op.startswith("call")]
    if not made:
        return
    rehearsal = _Rehearsal(module, made)
    try:
        with without_dispatch_modes(), torch.no_grad(), _keeping_random_state(module):
            rehearsal.run(*inputs)
    except (RuntimeError, IndexError):
        _leave_to_pytorch("the real strides are unknown, since the call raises")
    for node in made:
        real, strides = rehearsal.results[node]
        if not _differs(_example(node), real.stride()):
            continue
        if any("stride" in code.co_names for code in traced_code()):
            _leave_to_pytorch("wrong strides may have become constants of the graph")
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        with module.graph.inserting_after(node):
            pinned = module.graph.call_function(_laid_out, (node, order))
        node.replace_all_uses_with(pinned, lambda user: user is not pinned)  # noqa: B023
    module.recompile()
