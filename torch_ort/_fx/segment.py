"""A run of FX nodes that becomes one graph."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from torch_ort._fx.symbols import NotLowerable, Symbols
from torch_ort._native import classes, ops
from torch_ort._private import OpOverload, schema_of

# The type of a result that the op was not asked for.
ABSENT = (torch.float32, ("list", 0))

# Ops of other libraries, each with the row of the op table that computes the same.
FOREIGN_OPS = {
    "transformers::grouped_mm_fallback": "torch_ort::experts_mm",
    "transformers::grouped_mm_fallback_backward": "torch_ort::experts_mm_backward",
}


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = example_of(node)
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, torch.Tensor)]


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and bool(node.target.is_view)


def is_random(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or "attention_for_cpu" in node.target.name():
        return False
    return torch.Tag.nondeterministic_seeded in node.target.tags


def can_read_gaps(graph: fx.Graph) -> bool:
    readers = torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_scatter.default
    return any(graph.find_nodes(op="call_function", target=op, sort=False) for op in readers)


def schema_arguments(node: fx.Node) -> Iterable[Any]:
    """A node's arguments in the order of its schema, with the defaults filled in."""
    assert isinstance(node.target, OpOverload)
    for position, formal in enumerate(schema_of(node.target).arguments):
        given = position < len(node.args)
        yield node.args[position] if given else node.kwargs.get(formal.name, formal.default_value)


class Segment:
    def __init__(self, symbols: Symbols) -> None:
        self.lowering = classes.Lowering(symbols.hints)
        self.inputs: list[fx.Node] = []
        self.device: torch.device | None = None
        # For each node that it computes, the handle of its value, or None if it has several.
        self.members: dict[fx.Node, Any] = {}
        self._symbols = symbols
        self._input_handles: dict[fx.Node, int] = {}
        # Each input that it changes, with the handle of its new value.
        self.mutations: dict[fx.Node, int] = {}

    def try_add(self, node: fx.Node) -> bool:
        if not isinstance(node.target, OpOverload):
            return False
        name = FOREIGN_OPS.get(node.target.name(), node.target.name())
        if not ops.has_rule(name):
            return False
        try:
            self._add(node, name)
        except NotLowerable:
            return False
        return True

    def try_mutate(self, node: fx.Node) -> bool:
        """Takes a `copy_` into an input. These come last in a graph, after all that reads it."""
        target = node.all_input_nodes[0]
        try:
            self.memory_order(example_of(target))
            self._add(node, "aten::copy")
        except NotLowerable:
            return False
        self.mutations[target] = self.members.pop(node)
        return True

    def handle(self, node: fx.Node) -> Any:
        """The handle of a tensor, which becomes an input unless the segment computes it."""
        if node in self.members:
            return self.members[node]
        if node not in self._input_handles:
            handle = self.lowering.input(self._type(example_of(node)))
            if handle is None:
                raise NotLowerable("a dtype that graphs do not have")
            self.inputs.append(node)
            self._input_handles[node] = handle
        return self._input_handles[node]

    def compile(self, returned: list[fx.Node], executor: str, freeze: bool) -> Any:
        """A `CompiledGraph` that returns these members. Views among them are not copied."""
        bases = list(self.inputs)
        returns = []
        for node in returned:
            base = node
            while base in self.members and is_view(base):
                base = base.all_input_nodes[0]
            if base not in bases:
                bases.append(base)
                self._output(self.members[base], example_of(base))
            returns.append((bases.index(base), *self._view(example_of(node), example_of(base))))
        for target, handle in self.mutations.items():
            order = self.memory_order(example_of(target))
            self.lowering.overwrite(self.inputs.index(target), handle, order)
        return classes.CompiledGraph(self.lowering, tuple(returns), self.device, executor, freeze)

    def memory_order(self, tensor: torch.Tensor) -> list[int]:
        """The axes from outermost to innermost. No two elements may share their memory."""
        sizes, strides = self._example_layout(tensor)
        order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
        extent = 1
        for axis in reversed(order):
            if sizes[axis] != 1 and strides[axis] < extent and 0 not in sizes:
                raise NotLowerable("a result whose elements overlap")
            extent += (sizes[axis] - 1) * strides[axis]
        return order

    def _example_layout(self, tensor: torch.Tensor) -> tuple[list[int], list[int]]:
        example = self._symbols.example
        return [example(size) for size in tensor.shape], [example(n) for n in tensor.stride()]

    def _has_gaps(self, tensor: torch.Tensor) -> bool:
        """The changed copy of a view, which stands for a write, has the view's gaps."""
        sizes, strides = self._example_layout(tensor)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return 0 not in sizes and extent != math.prod(sizes)

    def _output(self, handle: int, tensor: torch.Tensor) -> None:
        if self._has_gaps(tensor):
            self.lowering.output_with_gaps(handle, self._symbols.encode_all(tensor.stride()))
        else:
            self.lowering.output(handle, self.memory_order(tensor))

    def _add(self, node: fx.Node, name: str) -> None:
        results = tensors_of(node)
        device = results[0].device
        if device != (self.device or device) or device.type not in ("cpu", "cuda", "ort"):
            raise NotLowerable("another device")
        for result in results:
            self._symbols.encode_all([*result.stride(), result.storage_offset()])  # or raises
            if not is_view(node):
                self.memory_order(result)
                if self._has_gaps(result) and can_read_gaps(node.graph):
                    raise NotLowerable("a result with gaps in its memory")
        operands = tuple(self._operand(argument, device) for argument in schema_arguments(node))
        value = example_of(node)
        values = [value] if isinstance(value, torch.Tensor) else value
        types = tuple(ABSENT if item is None else self._type(item) for item in values)
        handles = self.lowering.call(name, operands, types)
        if handles is None:
            raise NotLowerable("arguments that the rule does not cover")
        self.device = device
        if isinstance(value, torch.Tensor):
            self.members[node] = handles[0]
            return
        # The nodes that pick out its results come along, wherever they stand.
        self.members[node] = None
        for user in node.users:
            self.members[user] = handles[user.args[1]]

    def _type(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.layout != torch.strided or tensor.is_neg():
            raise NotLowerable("a tensor that is not plain")
        return tensor.dtype, self._symbols.encode_all(tensor.shape)

    def _view(self, view: torch.Tensor, base: torch.Tensor) -> tuple[Any, ...]:
        symbols = self._symbols
        offset = symbols.encode(view.storage_offset() - base.storage_offset())
        strides = symbols.encode_all(view.stride())
        return *self._type(view), strides, offset, symbols.encode_all(base.stride())

    def _operand(self, argument: Any, device: torch.device) -> Any:
        if isinstance(argument, list | tuple):
            return ("list", *(self._operand(item, device) for item in argument))
        if isinstance(argument, torch.device | torch.layout | torch.memory_format):
            return None  # the result's type says all that these do
        if not isinstance(argument, fx.Node):
            return argument
        value = example_of(argument)
        if isinstance(value, torch.Tensor):
            if value.device != device and not (value.is_cpu and value.dim() == 0):
                raise NotLowerable("an operand on another device")
            return ("value", self.handle(argument))
        if isinstance(value, int | torch.SymInt):
            return self._symbols.encode(value)
        raise NotLowerable("a number that is not a size")
