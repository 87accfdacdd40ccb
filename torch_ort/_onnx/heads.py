"""Finds a file's linear layers, which an `nn.Linear` may replace, and resizes the last ones."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import onnx
from torch import Tensor

from torch_ort._onnx.graph import Graph, Node

_AS_LINEAR = {"alpha": 1.0, "beta": 1.0, "transA": 0}


class Layer(NamedTuple):
    weights: list[str]  # the weight, and then the bias if there is one
    outputs: list[str]  # those of the model that it gives. Empty if a node reads one of its results


def linear_layers(graph: Graph) -> dict[str, Layer]:
    """By their weights: the `Gemm` nodes like `F.linear` whose weights nothing else reads."""
    readers = defaultdict[str, list[Node]](list)
    for node in graph.nodes:
        for name in node.reads:
            readers[name].append(node)

    def is_linear(node: Node, weights: list[str]) -> bool:
        is_plain = _AS_LINEAR | node.attributes == _AS_LINEAR | {"transB": 1}
        return node.op == "Gemm" and is_plain and node.inputs[1:] == weights

    layers = {}
    for weight, *bias in {tuple(x.inputs[1:]) for x in graph.nodes if x.op == "Gemm"}:
        weights = [weight, *bias]
        if all(is_linear(node, weights) for name in weights for node in readers[name]):
            results = [node.outputs[0] for node in readers[weight]]
            is_last = not any(readers[name] for name in results)
            layers[weight] = Layer(weights, results if is_last else [])
    return layers


def resized(
    skeleton: onnx.ModelProto, heads: list[Layer], stored: Mapping[str, Tensor]
) -> onnx.ModelProto:
    """A copy whose declared shapes follow the number of rows that each head's weight now has."""
    skeleton = copy.deepcopy(skeleton)
    graph = skeleton.graph
    pointers = {x.name: x for x in graph.initializer}
    for weights, outputs in heads:
        new = len(stored[weights[0]])
        changed = [pointers[x] for x in weights if x in pointers and pointers[x].dims[0] != new]
        for pointer in changed:
            pointer.dims[0] = new
        for value in (*graph.input, *graph.value_info, *graph.output) if changed else ():
            if value.name in (*weights, *outputs) and value.type.tensor_type.shape.dim:
                value.type.tensor_type.shape.dim[0 if value.name in weights else -1].dim_value = new
    return skeleton
