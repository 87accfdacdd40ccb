"""Hands the nodes of an FX graph to backend/export/model_lowering.h, which writes them as ONNX."""

import json
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_ort._fx.segment import (
    ABSENT,
    example_of,
    is_random,
    row_of,
    schema_arguments,
    tensors_of,
)
from torch_ort._fx.symbols import NotLowerable, expression
from torch_ort._native import classes, ops
from torch_ort._private import OpOverload, first_expression
from torch_ort._tracing.markers import ONNX_NODE, Stored
from torch_ort._tracing.refusals import refusal
from torch_ort._writing.sizes import ModelSizes, add_node
from torch_ort._writing.tensors import CODES

_READ = torch.ops.aten._local_scalar_dense.default
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


def _symbols_of(node: fx.Node) -> set[sympy.Symbol]:
    sizes = [example_of(node), *(size for x in tensors_of(node) for size in x.shape)]
    return {x for size in sizes if isinstance(size, _SYMBOLIC) for x in size.node.expr.free_symbols}


def _operands(node: fx.Node) -> list[fx.Node]:
    if node.target is ONNX_NODE:  # its templates only give the types of the results
        return [x for x in node.args[1] if x is not None]  # type: ignore[union-attr, misc]
    return node.all_input_nodes


def _needed(results: Collection[fx.Node], given: Collection[fx.Node]) -> list[fx.Node]:
    """The nodes that compute the results from the given ones, and those that decide their sizes."""
    sources: dict[sympy.Symbol, fx.Node] = {}
    for node in [*given, *(x for graph in {each.graph for each in results} for x in graph.nodes)]:
        for symbol in _symbols_of(node):
            sources.setdefault(symbol, node)
    found: set[fx.Node] = set()
    pending = list(results)
    while pending:
        node = pending.pop()
        if node not in found and node not in given:
            found.add(node)
            pending += [sources[x] for x in _symbols_of(node) if free_unbacked_symbols(x)]
            if tensors_of(node) or node.target is _READ:
                pending += _operands(node)
    return sorted(found)


class Lowering:
    def __init__(self, opset: int, for_inference: bool, stored: Sequence[Stored]) -> None:
        """`stored` has the tensor of each Stored marker."""
        self._native = classes.ModelLowering(opset, for_inference)
        self._sizes = ModelSizes(self._native)
        self._stored = [self._store(each) for each in stored]
        self._handles: dict[fx.Node, Any] = {}
        self._checks: list[int] = []
        self._nodes: list[fx.Node] = []

    def take(self, inputs: Mapping[fx.Node, str], weights: Mapping[fx.Node, Tensor]) -> None:
        """An input that is among the `weights` is stored as it is."""
        axes = []
        for index, (node, name) in enumerate(inputs.items()):
            example = example_of(node)
            if example.dtype not in CODES:
                raise NotImplementedError(
                    f"'{name}' cannot be exported: it has a dtype that graphs do not have"
                )
            sizes = [(n, i) for i, n in enumerate(example.shape) if not isinstance(n, int)]
            terms = ((x, n, i) for n, i in sizes for x in (first_expression(n), n.node.expr))
            axes += [(x, index, i, int(n.node.hint)) for x, n, i in terms]
        # A compound size is read only if no input provides its parts.
        for entry in sorted(axes, key=lambda entry: not entry[0].is_Symbol):
            self._sizes.expect_axis(*entry)
        for node, name in inputs.items():
            weight = weights[node].detach() if node in weights else None
            training = int(node in weights and weights[node].requires_grad)
            kind = self._type(example_of(node))
            self._handles[node] = self._native.add_input(name, kind, weight, training, True)
        self._sizes.settle([self._handles[node] for node in inputs])

    def require(self, condition: Any, message: str) -> None:
        """ONNX has no assertion, but an index out of range is an error that names its node."""
        kind = torch.int64, ("list", 1)
        breach = self._sizes.number(sympy.Not(condition), torch.int64)
        operands = [self._native.add_number(0, kind), breach]
        self._checks += add_node(self._native, "Gather", operands, [kind], name=message)

    def write(
        self, outputs: Mapping[str, fx.Node]
    ) -> tuple[onnx.GraphProto, Sequence[tuple[str, Tensor, bool]]]:
        """The nodes, and the name of each weight with its tensor and whether it is learned."""
        self._nodes = _needed(outputs.values(), self._handles)
        for number, node in enumerate(self._nodes):
            self._native.begin_op(number)
            try:
                self._lower(node)
            except NotLowerable as error:
                raise refusal(node, str(error)) from None
        results = [self._handles[node] for node in outputs.values()]
        written, weights = self._native.write([*outputs], results, self._checks)
        if isinstance(written, int):
            raise refusal(self._nodes[written], weights)
        return onnx.GraphProto.FromString(written.numpy().tobytes()), weights

    def _store(self, stored: Stored) -> int:
        name, tensor, is_learned, is_frozen = stored
        training = 1 if is_learned else 2 * is_frozen
        kind = (tensor.dtype, ("list", *tensor.shape)) if tensor.dtype in CODES else ABSENT
        return int(self._native.add_input(name, kind, tensor, training, False))

    def _constant(self, tensor: Tensor) -> int:
        kind = self._type(tensor)
        if tensor.dim() == 0:
            return int(self._native.add_number(tensor.item(), kind))
        return self._store(Stored("constant", tensor.detach(), False, False))

    def _type(self, tensor: Tensor) -> tuple[Any, ...]:
        if tensor.dtype not in CODES:
            raise NotLowerable(f"graphs have no {tensor.dtype}")
        if tensor.layout != torch.strided:
            raise NotLowerable("graphs have only dense tensors")
        return tensor.dtype, self._sizes.encode_all(tensor.shape)

    def _lower(self, node: fx.Node) -> None:
        if node.target is _READ:
            for symbol in _symbols_of(node):
                self._sizes.bind_element(symbol, self._handles[node.all_input_nodes[0]])
        elif node.op == "get_attr":
            tensor = operator.attrgetter(str(node.target))(node.graph.owning_module)
            self._handles[node] = self._constant(tensor)
        elif node.target is operator.getitem and tensors_of(node):
            source = node.all_input_nodes[0]
            if node.args[1] >= len(self._handles[source]):  # type: ignore[operator]
                raise refusal(source, "ONNX has only its first result")
            self._handles[node] = self._handles[source][node.args[1]]
        elif tensors_of(node):
            example = example_of(node)
            results = [example] if isinstance(example, Tensor) else example
            types = self._declare(results)
            handles = self._call(node, types)
            self._sizes.settle(handles)
            self._handles[node] = handles[0] if isinstance(example, Tensor) else handles

    def _declare(self, results: Sequence[Tensor | None]) -> tuple[Any, ...]:
        """The types of an op's results. A size that the op decides becomes a new symbol."""
        for index, result in enumerate(results):
            for axis, size in enumerate(() if result is None else result.shape):
                self._sizes.expect_axis(expression(size), index, axis)
        return tuple(ABSENT if x is None else self._type(x) for x in results)

    def _call(self, node: fx.Node, types: tuple[Any, ...]) -> list[int]:
        if not isinstance(node.target, OpOverload):
            raise NotLowerable("of the higher-order ops, ONNX has only cond and while_loop")
        if node.target is ONNX_NODE:
            op, inputs, attributes, *_ = schema_arguments(node)
            if op == "Stored":
                return [self._stored[json.loads(attributes)["index"]]]
            handles = [None if x is None else self._handles[x] for x in inputs]
            return add_node(self._native, op, handles, types, **json.loads(attributes))
        name = row_of(node)
        operands = tuple(map(self._operand, schema_arguments(node)))
        if (handles := self._native.add_call(name, operands, types)) is not None:
            return list(handles)
        if not node.all_input_nodes and not is_random(node) and len(types) == 1:
            # An op that takes only plain numbers, as a window function does, is run by PyTorch.
            return [self._constant(node.target(*node.args, **node.kwargs))]
        if not ops.has_rule(name):
            raise NotLowerable("there is no rule for it")
        is_dynamic = any(map(_symbols_of, (node, *node.all_input_nodes)))
        cause = "these arguments at dynamic sizes" if is_dynamic else "these arguments"
        raise NotLowerable(f"its rule does not cover {cause}")

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return ("list", *map(self._operand, argument))
        if isinstance(argument, torch.device | torch.layout | torch.memory_format):
            return None  # the result's type says all that these do
        if isinstance(argument, torch.Generator | complex):
            raise NotLowerable(f"a model cannot hold a {type(argument).__name__}")
        if not isinstance(argument, fx.Node):
            return argument
        if isinstance(example_of(argument), Tensor):
            return "value", self._handles[argument]
        return self._sizes.operand(expression(example_of(argument)))
