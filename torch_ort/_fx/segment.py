"""A run of FX nodes that becomes one graph."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_ort._diagnostics.explain import line_of_node
from torch_ort._fx.complex_values import MOVES_ELEMENTS, Complex, lower
from torch_ort._fx.symbols import NotLowerable, Symbols
from torch_ort._native import classes, ops
from torch_ort._private import OpOverload, schema_of

aten = torch.ops.aten

# Gives a tensor as an operand, in the terms of backend/compile/fx_lowering.h.
Describe = Callable[[fx.Node], tuple[Any, ...]]

# The type of a result that the op was not asked for.
ABSENT = (torch.float32, ("list", 0))

# Ops of other libraries, each with the row of the op table that computes the same.
FOREIGN_OPS = {
    "transformers::grouped_mm_fallback": "torch_ort::experts_mm",
    "transformers::grouped_mm_fallback_backward": "torch_ort::experts_mm_backward",
    "torch_ort::traced_resize": "torch_ort::resize",
}


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def results_of(node: fx.Node) -> list[Any]:
    value = example_of(node)
    return list(value) if isinstance(value, list | tuple) else [value]


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [item for item in results_of(node) if isinstance(item, torch.Tensor)]


def row_of(node: fx.Node) -> str:
    assert isinstance(node.target, OpOverload)
    name: str = node.target.name()
    return FOREIGN_OPS.get(name, name)


def is_mutation(node: fx.Node) -> bool:
    """Whether the node is how a functional graph hands an input its new value."""
    return node.target is aten.copy_.default


def has_complex(node: fx.Node) -> bool:
    tensors = (x for each in (node, *node.all_input_nodes) for x in tensors_of(each))
    numbers = (*node.args, *node.kwargs.values())
    return any(x.is_complex() for x in tensors) or any(isinstance(x, complex) for x in numbers)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    # A derivative may conjugate a Python number.
    return isinstance(node.target, OpOverload) and bool(
        node.target.is_view and node.all_input_nodes
    )


def is_random(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or "attention_for_cpu" in node.target.name():
        return False
    return torch.Tag.nondeterministic_seeded in node.target.tags


def can_read_gaps(graph: fx.Graph) -> bool:
    readers = aten.as_strided.default, aten.as_strided_scatter.default
    return any(graph.find_nodes(op="call_function", target=op, sort=False) for op in readers)


def schema_arguments(node: fx.Node) -> Iterable[Any]:
    """A node's arguments in the order of its schema, with the defaults filled in."""
    assert isinstance(node.target, OpOverload)
    for position, formal in enumerate(schema_of(node.target).arguments):
        given = position < len(node.args)
        yield node.args[position] if given else node.kwargs.get(formal.name, formal.default_value)


def only_moves_elements(node: fx.Node) -> bool:
    """Whether a rule can treat the real and the imaginary parts of the node's tensors alike."""
    assert isinstance(node.target, OpOverload)
    if not (is_view(node) or row_of(node) in MOVES_ELEMENTS) or not ops.has_rule(row_of(node)):
        return False
    pairs = zip(schema_of(node.target).arguments, schema_arguments(node), strict=True)
    numbers = (value for formal, value in pairs if formal.type.kind() == "NumberType")
    return all(isinstance(number, int | float) and number == 0 for number in numbers)


def in_pairs(handle: int | Complex) -> int:
    return handle.pairs() if isinstance(handle, Complex) else handle


class Segment:
    def __init__(self, symbols: Symbols, executor: str) -> None:
        self.lowering = classes.Lowering(symbols.hints)
        self.inputs: list[fx.Node] = []
        self.device: torch.device | None = None
        # For each node that it computes, the handle of its value, or None if it has several.
        self.members: dict[fx.Node, Any] = {}
        self._symbols = symbols
        self._executor = executor
        self._input_handles: dict[fx.Node, Any] = {}
        # Each input that it changes, with the handle of its new value.
        self.mutations: dict[fx.Node, int] = {}
        # The ops in it that PyTorch's kernels compute.
        self.fallbacks: list[str] = []

    def try_add(self, node: fx.Node) -> bool:
        if not isinstance(node.target, OpOverload) or not tensors_of(node):
            return False
        if has_complex(node):
            is_lowered = self._try(node, self._by_parts)
        else:
            is_lowered = ops.has_rule(row_of(node)) and self._try(node, self._by_rule)
        has_effects = node.is_impure() and not is_random(node)
        return is_lowered or (not has_effects and self._try(node, self._by_kernel))

    def try_mutate(self, node: fx.Node) -> bool:
        """Takes a `copy_` into an input. These come last in a graph, after all that reads it."""
        target = node.all_input_nodes[0]
        try:
            self.memory_order(example_of(target))
        except NotLowerable:
            return False
        if has_complex(node) or not self._try(node, self._by_rule):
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
            self._input_handles[node] = self._wrap(example_of(node), handle)
        return self._input_handles[node]

    def compile(self, returned: list[fx.Node], freeze: bool) -> Any:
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
        return classes.CompiledGraph(
            self.lowering, tuple(returns), self.device, self._executor, freeze
        )

    def memory_order(self, tensor: torch.Tensor) -> list[int]:
        """The axes from outermost to innermost. No two elements may share their memory."""
        sizes, strides = self._example_layout(tensor)
        order = self._stride_order(tensor)
        extent = 1
        for axis in reversed(order):
            if sizes[axis] != 1 and strides[axis] < extent and 0 not in sizes:
                raise NotLowerable("a result whose elements overlap")
            extent += (sizes[axis] - 1) * strides[axis]
        return order

    def _stride_order(self, tensor: torch.Tensor) -> list[int]:
        strides = self._example_layout(tensor)[1]
        return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])

    def _example_layout(self, tensor: torch.Tensor) -> tuple[list[int], list[int]]:
        example = self._symbols.example
        return [example(size) for size in tensor.shape], [example(n) for n in tensor.stride()]

    def _has_gaps(self, tensor: torch.Tensor) -> bool:
        """The changed copy of a view, which stands for a write, has the view's gaps."""
        sizes, strides = self._example_layout(tensor)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return 0 not in sizes and extent != math.prod(sizes)

    def _output(self, handle: int | Complex, tensor: torch.Tensor) -> None:
        order, strides = self.memory_order(tensor), list(tensor.stride())
        if tensor.is_complex():
            order, strides = [*order, tensor.dim()], [*(2 * step for step in strides), 1]
        if self._has_gaps(tensor):
            self.lowering.output_with_gaps(in_pairs(handle), self._symbols.encode_all(strides))
        else:
            self.lowering.output(in_pairs(handle), order)

    def _try(self, node: fx.Node, way: Callable[[fx.Node, torch.device], list[Any]]) -> bool:
        """Adds the node, if `way` gives the handles of its results."""
        try:
            device = self._check_results(node)
            handles = way(node, device)
        except NotLowerable:
            return False
        self.lowering.note_line(line_of_node(node))
        self.device = device
        if isinstance(example_of(node), torch.Tensor):
            self.members[node] = handles[0]
            return True
        # The nodes that pick out its results come along, wherever they stand.
        self.members[node] = None
        for user in node.users:
            position: Any = user.args[1]
            self.members[user] = handles[position]
        return True

    def _check_results(self, node: fx.Node) -> torch.device:
        results = tensors_of(node)
        device = results[0].device
        if device != (self.device or device) or device.type not in ("cpu", "cuda", "ort"):
            raise NotLowerable("another device")
        for result in results:
            self._part_type(result)  # or raises
            self._symbols.encode_all([*result.stride(), result.storage_offset()])  # or raises
            if not is_view(node):
                self.memory_order(result)
                if self._has_gaps(result) and can_read_gaps(node.graph):
                    raise NotLowerable("a result with gaps in its memory")
        return device

    def _by_rule(
        self, node: fx.Node, device: torch.device, tensor: Describe | None = None
    ) -> list[Any]:
        operands = self._operands(node, device, tensor or (lambda x: ("value", self.handle(x))))
        types = (ABSENT if x is None else self._part_type(x) for x in results_of(node))
        return lower(
            self.lowering, "aten::copy" if is_mutation(node) else row_of(node), operands, *types
        )

    def _by_parts(self, node: fx.Node, device: torch.device) -> list[Any]:
        """Lowers a view or a copy of complex tensors."""
        if not node.all_input_nodes and node.target is aten._conj.default:
            raise NotLowerable("the conjugate of a number")
        if node.target is aten.view_as_real.default:
            return [self.handle(node.all_input_nodes[0]).pairs()]
        if node.target is aten.view_as_complex.default:
            return [self._wrap(example_of(node), self.handle(node.all_input_nodes[0]))]
        if node.target in (aten._conj.default, aten._conj_physical.default):
            return [self.handle(node.all_input_nodes[0]).conjugate()]
        if not only_moves_elements(node) or not all(x.is_complex() for x in tensors_of(node)):
            raise NotLowerable("complex arithmetic")
        reals, imags = (self._by_rule(node, device, partial(self._part, i)) for i in (0, 1))
        return list(map(self._wrap, tensors_of(node), zip(reals, imags, strict=True)))

    def _part(self, index: int, node: fx.Node) -> tuple[str, int]:
        handle = self.handle(node)
        if isinstance(handle, Complex):
            return "value", handle.parts()[index]
        if index == 0:
            return "value", handle
        operands = ("value", handle), *[None] * 5
        part_type = self._part_type(example_of(node))
        return "value", lower(self.lowering, "aten::zeros_like", operands, part_type)[0]

    def _by_kernel(self, node: fx.Node, device: torch.device) -> list[Any]:
        """Makes PyTorch's kernel a step of the plan."""
        assert isinstance(node.target, OpOverload)
        name, results = node.target.name(), results_of(node)
        if not all(x is None or isinstance(x, torch.Tensor) for x in results):
            raise NotLowerable("a result that is no tensor")
        if not any(map(self._has_elements, tensors_of(node))):
            raise NotLowerable("nothing to compute")

        def tensor(operand: fx.Node) -> tuple[Any, ...]:
            x = example_of(operand)
            if not self._has_elements(x) or (x.device != device and not name.startswith("aten::")):
                raise NotLowerable("an operand that a graph cannot give to a kernel")
            return "value", in_pairs(self.handle(operand)), self._form(x)

        described = tuple(
            (ABSENT, (False, ("list", 0))) if x is None else (self._type(x), self._form(x))
            for x in results
        )
        operands = self._operands(node, device, tensor)
        handles = self.lowering.call_kernel(name, operands, described, device, self._executor)
        if handles is None:
            raise NotLowerable("a kernel that must run by itself")
        self.fallbacks.append(name)
        return list(map(self._wrap, results, handles))

    def _has_elements(self, tensor: torch.Tensor) -> bool:
        return 0 not in self._example_layout(tensor)[0]

    def _form(self, tensor: torch.Tensor) -> tuple[bool, tuple[Any, ...]]:
        return tensor.is_complex(), ("list", *self._stride_order(tensor))

    def _wrap(self, tensor: torch.Tensor | None, handles: Any) -> Any:
        if tensor is None or not tensor.is_complex():
            return handles
        return Complex(self.lowering, self._part_type(tensor), handles)

    def _part_type(self, tensor: torch.Tensor) -> tuple[torch.dtype, Any]:
        """The type of a real tensor, or of one part of a complex one."""
        if tensor.layout != torch.strided or tensor.is_neg() or tensor.dtype == torch.complex32:
            raise NotLowerable("a tensor that is not plain")
        return tensor.dtype.to_real(), self._symbols.encode_all(tensor.shape)

    def _type(self, tensor: torch.Tensor) -> tuple[torch.dtype, Any]:
        dtype, sizes = self._part_type(tensor)
        return dtype, (*sizes, 2) if tensor.is_complex() else sizes

    def _view(self, view: torch.Tensor, base: torch.Tensor) -> tuple[Any, ...]:
        encode_all = self._symbols.encode_all
        start = base.storage_offset()
        if view.is_complex() != base.is_complex():
            start = start * 2 if base.is_complex() else start // 2
        offset = self._symbols.encode(view.storage_offset() - start)
        layout = encode_all(view.shape), encode_all(view.stride()), offset
        return view.dtype, *layout, encode_all(base.stride()), view.is_conj() != base.is_conj()

    def _operands(self, node: fx.Node, device: torch.device, tensor: Describe) -> tuple[Any, ...]:
        return tuple(self._operand(each, device, tensor) for each in schema_arguments(node))

    def _operand(self, argument: Any, device: torch.device, tensor: Describe) -> Any:
        if isinstance(argument, list | tuple):
            return ("list", *(self._operand(item, device, tensor) for item in argument))
        if isinstance(argument, torch.device | torch.layout | torch.memory_format):
            return None  # the result's type says all that these do
        if isinstance(argument, complex):
            return "complex", argument.real, argument.imag
        if not isinstance(argument, fx.Node):
            return argument
        value = example_of(argument)
        if isinstance(value, torch.Tensor):
            if value.device != device and not (value.is_cpu and value.dim() == 0):
                raise NotLowerable("an operand on another device")
            return tensor(argument)
        if isinstance(value, int | torch.SymInt):
            return self._symbols.encode(value)
        raise NotLowerable("a number that is not a size")
