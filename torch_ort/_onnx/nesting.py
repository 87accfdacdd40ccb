"""Walks the graphs and functions of a model, and measures what inlining would make of them."""

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx
from onnx import AttributeProto

from torch_ort._onnx import limits

FunctionName = tuple[str, str, str]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [x.g for x in node.attribute if x.type == AttributeProto.GRAPH]


def graphs_in(nodes: Iterable[onnx.NodeProto], depth: int = 1) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for graph in subgraphs(node):
            limits.require_within(depth, limits.DEPTH, "the depth of graphs")
            yield graph
            yield from graphs_in(graph.node, depth + 1)


class _Expansion:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._measured: dict[tuple[FunctionName, int], Counter[str]] = {}
        if len(self._functions) < len(model.functions):
            raise ValueError("the model defines a function twice")

    def measure(self, nodes: Iterable[onnx.NodeProto], depth: int) -> Counter[str]:
        """The nodes, their slots for names and attributes, and a bound on their bytes."""
        limits.require_within(depth, limits.DEPTH, "the depth of graphs and functions")
        total = Counter[str]()
        for node in nodes:
            total.update(self._measure_node(node, depth))
            for graph in subgraphs(node):
                total.update(self.measure(graph.node, depth + 1))
            limits.require_within(total["nodes"], limits.NODES, "the number of nodes")
            limits.require_within(total["bytes"], limits.INLINED_BYTES, "the size of the nodes")
        return total

    def _measure_node(self, node: onnx.NodeProto, depth: int) -> dict[str, int]:
        name, names = (node.domain, node.op_type, node.overload), [*node.input, *node.output]
        if name not in self._functions:
            return {"nodes": 1, "slots": len(names) + len(node.attribute), "bytes": node.ByteSize()}
        function = self._functions[name]
        attributes = [*node.attribute, *function.attribute_proto]
        if any(x.HasField("g") or x.graphs for x in attributes):
            raise NotImplementedError(
                f"a graph as an attribute of the function '{node.op_type}' is not supported"
            )
        if (name, depth) not in self._measured:
            self._measured[name, depth] = self.measure(function.node, depth + 1)
        body = self._measured[name, depth]
        # Each slot of the body may get a copy of one of the call's names or attributes.
        largest = max([0, *map(len, names), *(x.ByteSize() for x in attributes)])
        size = body["bytes"] + body["slots"] * largest
        return {"nodes": body["nodes"] + 1, "slots": body["slots"], "bytes": size}


def require_modest(model: onnx.ModelProto) -> None:
    """A few functions that each call the next one twice would inline to any size."""
    _Expansion(model).measure(model.graph.node, 0)
