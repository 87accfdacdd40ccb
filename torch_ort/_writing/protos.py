"""Turns nodes into protobuf, and gives each If and Loop its subgraphs.

A trace runs through both branches, and once through a loop's body, so those nodes stand among all
the others, before one of these:

    If(condition, results of one branch..., results of the other...)
    Loop(first condition, next condition, variables..., their next values...)

Each variable is the result of a LoopVariable(first value). A node moves into a subgraph if
nothing outside needs it. The subgraph reads all other values from the scopes around it.
"""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper
from torch import Tensor

from torch_ort._writing.graph import CODES, Graph, Node, bytes_of, needed


def tensor_proto(name: str, tensor: Tensor, with_data: bool = True) -> onnx.TensorProto:
    proto = onnx.TensorProto(name=name, dims=tensor.shape, data_type=CODES[tensor.dtype])
    if with_data:
        proto.raw_data = bytes(bytes_of(tensor))
    return proto


def node_proto(node: Node, names: Mapping[str, str] | None = None) -> onnx.NodeProto:
    inputs, outputs = ([(names or {}).get(x, x) for x in xs] for xs in (node.inputs, node.outputs))
    name = node.name or f"/{node.outputs[0]}"
    return helper.make_node(node.op, inputs, outputs, name, **node.attributes)


class Scopes:
    def __init__(self, g: Graph, names: Mapping[str, str]) -> None:
        self._g, self._names = g, names

    def write(self, nodes: Sequence[Node], roots: Sequence[str]) -> list[onnx.NodeProto]:
        pending, written = list(nodes), []
        wanted = set(roots)  # by the nodes that come later
        while pending:
            node = pending.pop()
            if node.op in ("If", "Loop"):
                nest = self._nest_branches if node.op == "If" else self._nest_body
                inner = set(node.inputs)
                node = nest(node, pending, wanted)
                wanted |= inner
            wanted.update(node.inputs)
            written.append(node_proto(node, self._names))
        return written[::-1]

    def _nest_branches(self, node: Node, pending: list[Node], wanted: set[str]) -> Node:
        condition, count = node.inputs[0], len(node.outputs)
        results = node.inputs[1 : 1 + count], node.inputs[1 + count :]
        branches = {}
        for key, own, other in (("then_branch", *results), ("else_branch", *results[::-1])):
            outside = set(needed(pending, [*wanted, condition, *other]))
            inside = [each for each in needed(pending, own) if each not in outside]
            branches[key] = self._subgraph(inside, pending, wanted, [], own)
        return Node("If", [condition], node.outputs, branches)

    def _nest_body(self, node: Node, pending: list[Node], wanted: set[str]) -> Node:
        g, count = self._g, len(node.outputs)
        first, again, *rest = node.inputs
        variables = [g.producers[x] for x in rest[:count]]
        starts, results = [each.inputs[0] for each in variables], [again, *rest[count:]]
        # What came before the loop stays there: it may be costly, or random.
        later = pending[pending.index(variables[-1]) + 1 :]
        outside = set(needed(pending, [*wanted, first]))
        inside = [each for each in needed(later, results) if each not in outside]
        pending[:] = [each for each in pending if each not in variables]
        inputs = [
            helper.make_tensor_value_info(g.fresh_name("iteration"), onnx.TensorProto.INT64, []),
            helper.make_tensor_value_info(g.fresh_name("condition"), onnx.TensorProto.BOOL, []),
            *(self._declare(x, x) for x in rest[:count]),
        ]
        body = self._subgraph(inside, pending, wanted, inputs, results)
        return Node("Loop", ["", first, *starts], node.outputs, {"body": body})

    def _declare(self, name: str, like: str) -> onnx.ValueInfoProto:
        kind = self._g.types[like]
        return helper.make_tensor_value_info(name, CODES[kind.dtype], [None] * kind.rank)

    def _subgraph(
        self,
        inside: list[Node],
        pending: list[Node],
        wanted: set[str],
        inputs: list[onnx.ValueInfoProto],
        results: Sequence[str],
    ) -> onnx.GraphProto:
        """Takes the nodes out of `pending`, and adds what they read to `wanted`."""
        moved = set(inside)
        pending[:] = [each for each in pending if each not in moved]
        wanted.update(x for each in inside for x in each.inputs)
        copies = [Node("Identity", [x], [self._g.fresh_name("result")]) for x in results]
        outputs = [self._declare(each.outputs[0], each.inputs[0]) for each in copies]
        nodes = self.write([*inside, *copies], [])
        return helper.make_graph(nodes, self._g.fresh_name("scope"), inputs, outputs)
