"""Lets a model without state reuse the casts of its weights."""

from collections.abc import Mapping

import onnx
from onnx import helper


def _branch(node: onnx.NodeProto, like: onnx.ValueInfoProto) -> onnx.GraphProto:
    return helper.make_graph(
        [node], node.output[0], [], [helper.make_value_info(node.output[0], like.type)]
    )


def add_cast_cache(model_bytes: bytes, weight_of_cast: Mapping[str, str]) -> bytes:
    """Turns each of these inputs into an output, and adds the optional input `<name>:cached`.

    The output is that input if it is given, and otherwise the cast of its weight.
    """
    model = onnx.load_model_from_string(model_bytes)
    graph = model.graph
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
        graph.initializer.append(helper.make_tensor(cached, dtype, [0] * rank, []))
    nodes += graph.node
    graph.ClearField("node")
    graph.node.extend(nodes)
    data: bytes = model.SerializeToString()
    return data
