"""Walks an FX graph, and writes each node by its rule or as ONNX's own op."""

import json
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_ort._fx.segment import example_of, is_random, schema_arguments, tensors_of
from torch_ort._fx.symbols import NotLowerable
from torch_ort._private import OpOverload, first_expression
from torch_ort._tracing.markers import ONNX_NODE
from torch_ort._tracing.refusals import refusal
from torch_ort._writing import direct_layers, direct_math, direct_shapes  # noqa: F401
from torch_ort._writing.direct import DIRECT
from torch_ort._writing.graph import CODES, Type, expression
from torch_ort._writing.rules import RuleCall
from torch_ort._writing.sizes import SizedGraph, dtype_of

aten = torch.ops.aten
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
# What the rules check a call against, for a size that depends on values.
_UNKNOWN_SIZE = 8


def _symbols_of(node: fx.Node) -> set[sympy.Symbol]:
    sizes = [example_of(node), *(size for x in tensors_of(node) for size in x.shape)]
    return {x for size in sizes if isinstance(size, _SYMBOLIC) for x in size.node.expr.free_symbols}


def _operands(node: fx.Node) -> list[fx.Node]:
    if node.target is ONNX_NODE:  # its templates only give the types of the results
        return [x for x in node.args[1] if x is not None]  # type: ignore[union-attr, misc]
    return node.all_input_nodes


def _needed(results: Collection[fx.Node], given: Collection[fx.Node]) -> list[fx.Node]:
    """As `ancestors`, with the nodes whose values decide sizes."""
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
            if tensors_of(node) or node.target is aten._local_scalar_dense.default:
                pending += _operands(node)
    return sorted(found)


class Lowering:
    def __init__(self, g: SizedGraph, prefers_direct: bool, stored: Sequence[str]) -> None:
        self.g, self._prefers_direct, self._stored = g, prefers_direct, stored
        self.values: dict[fx.Node, Any] = {}
        self._hints: dict[sympy.Expr, Any] = {}

    def take(self, inputs: Mapping[fx.Node, str]) -> None:
        axes = []
        for node, name in inputs.items():
            example = example_of(node)
            if example.dtype not in CODES:
                raise NotImplementedError(
                    f"'{name}' cannot be exported: it has a dtype that graphs do not have"
                )
            self.values[node] = self.g.typed(name, Type.of(example))
            sizes = [(n, i) for i, n in enumerate(example.shape) if not isinstance(n, int)]
            axes += [
                (x, n.node.hint, name, i)
                for n, i in sizes
                for x in (first_expression(n), n.node.expr)
            ]
        # A compound size is read only if no input provides its parts.
        for term, hint, name, axis in sorted(axes, key=lambda entry: not entry[0].is_Symbol):
            self.g.bind_axis(term, name, axis)
            self._hints[term] = sympy.Integer(hint)

    def compute(self, results: Iterable[fx.Node]) -> None:
        nodes = _needed(list(results), self.values)
        self._nodes = set(nodes)
        for node in nodes:
            self.g.origin = node
            try:
                self._lower(node)
            except NotLowerable as error:
                raise refusal(node, str(error)) from None

    def _hint(self, term: sympy.Expr) -> int:
        term = term.xreplace(self._hints)
        return int(term.xreplace(dict.fromkeys(term.free_symbols, sympy.Integer(_UNKNOWN_SIZE))))

    def _lower(self, node: fx.Node) -> None:
        g, example = self.g, example_of(node)
        if node.target is aten._local_scalar_dense.default:
            source = self.values[node.all_input_nodes[0]]
            for x in _symbols_of(node):
                g.bind(x, lambda x=x: g.cast(g.reshape(source, [1]), dtype_of(x)))  # type: ignore[misc]
        elif node.op == "get_attr":
            tensor = operator.attrgetter(str(node.target))(node.graph.owning_module)
            if tensor.dtype not in CODES:
                raise NotLowerable(f"graphs have no {tensor.dtype}")
            self.values[node] = g.store(tensor.detach(), g.fresh_name("constant"))
        elif node.target is operator.getitem and tensors_of(node):
            self.values[node] = self.values[node.all_input_nodes[0]][node.args[1]]
        elif tensors_of(node):
            is_single = isinstance(example, torch.Tensor)
            wanted = [0] if is_single else [x.args[1] for x in node.users if x in self._nodes]
            results = self._call(node, sorted({*wanted} or {0}))
            for index, name in results.items():
                kind = Type.of(example if is_single else example[index])
                g.typed(name, kind)
                for axis, size in enumerate(kind.shape):
                    g.bind_axis(size, name, axis)
            self.values[node] = results[0] if is_single else results

    def _call(self, node: fx.Node, wanted: list[Any]) -> dict[int, str]:
        if not isinstance(node.target, OpOverload):
            raise NotLowerable("of the higher-order ops, ONNX has only cond and while_loop")
        if any(x.layout != torch.strided for x in tensors_of(node)):
            raise NotLowerable("graphs have only dense tensors")
        if node.target is ONNX_NODE:
            return dict(enumerate(self._marked(node)))
        if self._prefers_direct and (results := self._directly(node, wanted)):
            return results
        try:
            names = RuleCall(self.g, self.values, self._hint).lower(node, wanted)
        except NotLowerable:
            if results := self._directly(node, wanted) or self._ahead(node, wanted):
                return results
            raise
        return dict(zip(wanted, names, strict=True))

    def _ahead(self, node: fx.Node, wanted: list[int]) -> dict[int, str] | None:
        """An op that takes only plain numbers, as a window function does, is run by PyTorch."""
        if node.all_input_nodes or is_random(node) or wanted != [0]:
            return None
        tensor = node.target(*node.args, **node.kwargs)  # type: ignore[operator]
        if tensor.dtype not in CODES:
            return None
        return {0: self.g.store(tensor, self.g.fresh_name("constant"))}

    def _argument(self, node: fx.Node) -> Any:
        return self.values[node] if tensors_of(node) else expression(example_of(node))

    def _directly(self, node: fx.Node, wanted: list[int]) -> dict[int, str] | None:
        if node.target not in DIRECT or any(x.dtype not in CODES for x in tensors_of(node)):
            return None
        kinds = [*map(Type.of, tensors_of(node))]
        arguments = (
            [*fx.map_arg(x, self._argument)] if isinstance(x, list | tuple) else x
            for x in schema_arguments(node)
        )
        results = DIRECT[node.target](
            self.g,
            kinds[0] if isinstance(example_of(node), torch.Tensor) else kinds,
            *(self._argument(x) if isinstance(x, fx.Node) else x for x in arguments),
        )
        names = [results] if isinstance(results, str) else results or []
        return dict(enumerate(names)) if max(wanted) < len(names) else None

    def _marked(self, node: fx.Node) -> list[str]:
        op, operands, attributes, templates, _ = schema_arguments(node)
        names = ["" if x is None else self.values[x] for x in operands]
        if op == "Stored":
            return [self._stored[json.loads(attributes)["index"]]]
        return self.g.add_many(op, names, len(templates), json.loads(attributes))
