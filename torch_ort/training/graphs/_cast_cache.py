"""Lets a model without state reuse the casts of its weights."""

from collections.abc import Mapping

import onnx
import torch
from onnx import helper

from torch_ort._writing.model import Model
from torch_ort._writing.tensors import DTYPES


def _branch(node: onnx.NodeProto, like: onnx.ValueInfoProto) -> onnx.GraphProto:
    return helper.make_graph(
        [node], node.output[0], [], [helper.make_value_info(node.output[0], like.type)]
    )


def add_cast_cache(model: Model, weight_of_cast: Mapping[str, str]) -> None:
    """Turns each of these inputs into an output, and adds the optional input `<name>:cached`.

    The output is that input if it is given, and otherwise the cast of its weight.
    """
    graph = model.outline.graph
    nodes = []
    for value in graph.input:
        if value.name not in weight_of_cast:
            continue
        name, dtype = value.name, value.type.tensor_type.elem_type
        cached = f"{name}:cached"
        reuse = helper.make_node("Identity", [cached], [f"{name}:old"])
        cast = helper.make_node("Cast", [weight_of_cast[name]], [f"{name}:new"], to=dtype)
        nodes += [
            helper.make_node("Size", [cached], [f"{name}:size"]),
            helper.make_node("Cast", [f"{name}:size"], [f"{name}:given"], to=onnx.TensorProto.BOOL),
            helper.make_node(
                "If",
                [f"{name}:given"],
                [name],
                then_branch=_branch(reuse, value),
                else_branch=_branch(cast, value),
            ),
        ]
        graph.output.append(value)
        rank = len(value.type.tensor_type.shape.dim)
        value.CopyFrom(helper.make_tensor_value_info(cached, dtype, [None] * rank))
        model.weights[cached] = torch.empty([0] * rank, dtype=DTYPES[dtype], device="cpu")
    nodes += graph.node
    graph.ClearField("node")
    graph.node.extend(nodes)
