"""Finds the layers that an exporter took apart, since each node costs a call from Python."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from onnx import TensorProto

from torch_ort._onnx import dtypes, phases
from torch_ort._onnx.graph import Graph, Node
from torch_ort._onnx.known import Known
from torch_ort._onnx.ops.attention import SPELLED_OUT
from torch_ort._onnx.ops.qdq import DEQUANTIZED_LAYER, LAYERS

# A pattern is an op with the patterns of its inputs, a number, or a name for any value.
Pattern = tuple[Any, ...] | float | str
Match = tuple[dict[str, str], frozenset[Node]]

_CENTRED = "Sub", "x", ("ReduceMean", "x")
_DEVIATION = "Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2.0)), "epsilon")
_TWICE_GATE = "Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0
_PRODUCT = "MatMul", "query", "keys"
_SCORES: list[Pattern] = [("Div", _PRODUCT, "divisor"), ("Mul", _PRODUCT, "factor"), _PRODUCT]
_MASKED: list[Pattern] = [("Add", scores, "mask") for scores in _SCORES]
# `export` writes a masked Softmax in ops that quantizers leave alone.
_WEIGHTS: list[Pattern] = [
    *(("Softmax", x) for x in (*_MASKED, *_SCORES)),
    *(("Exp", ("LogSoftmax", ("Sum", scores, "mask"))) for scores in _SCORES),
]
_IDIOMS: list[tuple[str, Pattern]] = [
    ("LayerNormalization", ("Add", ("Mul", ("Div", _CENTRED, _DEVIATION), "scale"), "bias")),
    ("Gelu", ("Mul", ("Mul", "x", _TWICE_GATE), 0.5)),
    ("Gelu", ("Mul", "x", ("Mul", _TWICE_GATE, 0.5))),
    ("Gelu", ("Mul", ("Mul", "x", 0.5), _TWICE_GATE)),
    ("Gemm", ("Add", ("MatMul", "x", "weight"), "bias")),
    *((SPELLED_OUT, ("MatMul", x, "value")) for x in _WEIGHTS),
]


class _Finder:
    def __init__(
        self, graph: Graph, constants: Mapping[str, Known], stored: Mapping[str, TensorProto]
    ) -> None:
        self._constants, self._stored = {**constants, **graph.constants}, stored
        self._makers = {node.outputs[0]: node for node in graph.nodes if node.binding}
        self._readers = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.reads)])

    def find(self, root: Node) -> tuple[Node, frozenset[Node]] | None:
        """The node that stands for an idiom which ends in `root`, and the idiom's nodes."""
        for op, pattern in _IDIOMS:
            for names, nodes in self._matches(root.outputs[0], pattern, ({}, frozenset())):
                inside = Counter(name for node in nodes for name in node.reads)
                made = [node.outputs[0] for node in nodes - {root}]
                is_closed = all(inside[name] == self._readers[name] for name in made)
                is_apart = {*names.values()}.isdisjoint(made)
                if is_closed and is_apart and (fused := self._fused(root, op, names)):
                    return fused, nodes
        return None

    def _fused(self, root: Node, op: str, names: dict[str, str]) -> Node | None:
        if op == "Gelu":
            return root.replaced(op, [names["x"]], {})
        if op == SPELLED_OUT:
            return self._attention(root, names)
        if op == "LayerNormalization":
            epsilon, inputs = self._number(names["epsilon"]), ["x", "scale", "bias"]
            fused = root.replaced(op, [names[x] for x in inputs], {"epsilon": epsilon})
            return None if epsilon is None else fused
        weight, bias = self._stored.get(names["weight"]), self._stored.get(names["bias"])
        if weight is None or bias is None or not dtypes.dtype_of(bias.data_type).is_floating_point:
            return None
        is_layer = len(weight.dims) == 2 and list(bias.dims) == list(weight.dims)[1:]
        inputs = [names["x"], names["weight"], names["bias"]]
        return root.replaced(op, inputs, {}) if is_layer else None

    def _attention(self, root: Node, names: dict[str, str]) -> Node | None:
        numbers = {x: self._number(names[x]) for x in ("factor", "divisor") if x in names}
        if not all(x is not None and 0 < x < math.inf for x in numbers.values()):
            return None
        inputs = [names[x] for x in ("query", "keys", "value", "mask") if x in names]
        softmax = self._makers[root.inputs[0]]
        softmax = self._makers[softmax.inputs[0]] if softmax.op == "Exp" else softmax
        return root.replaced(SPELLED_OUT, inputs, numbers | softmax.attributes)

    def _number(self, name: str) -> float | None:
        value = self._constants.get(name)
        is_number = value is not None and value.ndim == 0 and value.dtype.kind == "f"
        return float(value) if value is not None and is_number else None

    def _matches(self, name: str, pattern: Pattern, match: Match) -> Iterator[Match]:
        names, nodes = match
        if isinstance(pattern, str):
            if names.get(pattern, name) == name:
                yield {**names, pattern: name}, nodes
        elif isinstance(pattern, float):
            is_half = name in self._constants and self._constants[name].dtype == "float16"
            if math.isclose(
                self._number(name) or 0, pattern, rel_tol=2 ** (-11 if is_half else -24)
            ):
                yield match
        elif (node := self._makers.get(name)) and node.op == pattern[0]:
            for inputs in self._orders(node):
                matches = [(names, nodes | {node})] if len(inputs) == len(pattern) - 1 else []
                for each, part in zip(inputs, pattern[1:], strict=False):
                    matches = [y for x in matches for y in self._matches(each, part, x)]
                yield from matches

    def _orders(self, node: Node) -> list[list[str]]:
        if node.op != "ReduceMean":
            return [node.inputs, node.inputs[::-1]] if node.op in ("Add", "Mul") else [node.inputs]
        given = self._constants.get(node.inputs[-1]) if len(node.inputs) > 1 else None
        axes = node.attributes.get("axes") if given is None else given.ravel().tolist()
        return [node.inputs[:1]] if axes == [-1] and node.attributes.get("keepdims", 1) else []


def _in_integers(graph: Graph, stored: Mapping[str, TensorProto]) -> Graph:
    """Gives each layer of a QDQ model the integers that its operands were dequantized from."""
    sources = {
        x.outputs[0]: x
        for x in graph.nodes
        if x.op.endswith("DequantizeLinear")
        and not any(y for name, y in x.attributes.items() if name != "axis")
    }
    nodes, read = [], set(graph.outputs)
    for node in reversed(graph.nodes):
        pair = [sources[x] for x in node.inputs[:2] if x in sources] if node.op in LAYERS else []
        if len(pair) == 2 and pair[1].inputs[0] in stored:
            inputs = [name for x in pair for name in [*x.inputs, ""][:3]] + node.inputs[2:]
            axes = tuple(x.attributes.get("axis", 1) for x in pair)
            settings = {"layer": node.op, "axes": axes, "how": node.attributes}
            node = node.replaced(DEQUANTIZED_LAYER, inputs, settings)
        if not sources.keys().isdisjoint(node.outputs) and node.outputs[0] not in read:
            continue
        nodes.append(node)
        read |= node.reads
    return graph.with_nodes(nodes[::-1]) if sources else graph


def fuse(graph: Graph, constants: Mapping[str, Known], stored: Mapping[str, TensorProto]) -> Graph:
    graph = _in_integers(phases.as_angles(graph), stored)
    finder, nodes, gone = _Finder(graph, constants, stored), [], set[Node]()
    for node in reversed(graph.nodes):
        if node not in gone:
            found = finder.find(node) if node.op in ("Add", "Mul", "MatMul") else None
            fused, parts = found or (node, frozenset())
            nodes.append(fused)
            gone |= parts
    return graph.with_nodes(nodes[::-1])
