"""Finds the formulas that models spell out, and for which ONNX has one op."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_ort._writing.graph import Graph, Node

# A pattern is (op, operands...), a number, or a name that stands for the same value throughout.
Bindings = dict[str, str]

_MEAN_SQUARE = ("ReduceMean", ("Mul", "x", "x"), "axes")
_RMS_NORM = (
    "Mul",
    ("Mul", "x", ("Div", 1, ("Sqrt", ("Add", _MEAN_SQUARE, "epsilon")))),
    "weight",
)
_SIGMOID = ("Div", 1, ("Add", 1, ("Exp", ("Neg", "x"))))


def _number(g: Graph, value: str) -> Any:
    constant = g.constants.get(value)
    return constant.item() if constant is not None and constant.dim() == 0 else None


def _matches(g: Graph, pattern: Any, value: str, bound: Bindings) -> Iterator[Bindings]:
    if isinstance(pattern, str):
        if bound.get(pattern, value) == value:
            yield {**bound, pattern: value}
    elif not isinstance(pattern, tuple):
        if _number(g, value) == pattern:
            yield bound
    elif value not in g.constants and (node := g.made_by(pattern[0], value)):
        orders = [node.inputs, node.inputs[::-1]] if node.op in ("Add", "Mul") else [node.inputs]
        for inputs in orders:
            found = [bound] if node.attributes.get("keepdims", 1) else []
            for part, operand in zip(pattern[1:], inputs, strict=True):
                found = [more for each in found for more in _matches(g, part, operand, each)]
            yield from found


def _is_float32(g: Graph, value: str) -> bool:
    return value in g.types and g.types[value].dtype == torch.float32


def _fuse_rms_norm(g: Graph, node: Node) -> None:
    for found in _matches(g, _RMS_NORM, node.outputs[0], {}):
        x, weight, epsilon = found["x"], found["weight"], _number(g, found["epsilon"])
        if (
            epsilon is not None
            and g.constants[found["axes"]].tolist() == [-1]
            and _is_float32(g, x)
            and _is_float32(g, weight)
            and g.types[weight].shape == g.types[x].shape[-1:]
        ):
            node.op, node.inputs = "RMSNormalization", [x, weight]
            node.attributes = {"epsilon": float(epsilon)}
            return


def _fuse_sigmoid(g: Graph, node: Node) -> None:
    for found in _matches(g, _SIGMOID, node.outputs[0], {}):
        if _is_float32(g, node.outputs[0]):
            node.op, node.inputs = "Sigmoid", [found["x"]]


def fuse_patterns(g: Graph, roots: Sequence[str]) -> None:
    # ONNX Runtime's Sigmoid is right to 1e-7, which will do for a gate, but not for a logarithm.
    more_than_gates = {*roots, *(x for node in g.nodes if node.op != "Mul" for x in node.inputs)}
    for node in g.nodes:
        if node.op == "Mul" and g.opset >= 23:
            _fuse_rms_norm(g, node)
        if node.op == "Div" and node.outputs[0] not in more_than_gates:
            _fuse_sigmoid(g, node)
