"""Rewrites a graph of the newest opset for an older one."""

import math

import onnx
import torch

from torch_ort._tracing.refusals import refusal
from torch_ort._writing.graph import Graph, Node

NEWEST_OPSET = 23
OPSETS = range(17, NEWEST_OPSET + 1)


def checked_opset(opset: int | None) -> int:
    if opset is not None and (not isinstance(opset, int) or opset not in OPSETS):
        raise ValueError(
            f"opset {opset!r} cannot be written; choose one from {OPSETS[0]} to {OPSETS[-1]}"
        )
    return opset or NEWEST_OPSET


def _spell_out_gelu(g: Graph, node: Node) -> None:
    """In the order of operations that runtimes fuse again."""

    def real(number: float) -> str:
        return g.constant(number, torch.float32)

    [x] = node.inputs
    if node.attributes["approximate"] == "none":
        curve = g.add("Erf", g.add("Div", x, real(math.sqrt(2))))
        node.inputs = [g.add("Mul", x, real(0.5)), g.add("Add", curve, real(1))]
    else:
        cubic = g.add("Add", x, g.add("Mul", g.add("Pow", x, real(3)), real(0.044715)))
        curve = g.add("Tanh", g.add("Mul", cubic, real(math.sqrt(2 / math.pi))))
        # Here ONNX Runtime's fusion would remove an `x * 0.5` even if another formula reads it.
        node.inputs = [x, g.add("Mul", real(0.5), g.add("Add", curve, real(1)))]
    node.op, node.attributes = "Mul", {}


def _exists(node: Node, opset: int) -> bool:
    if node.op in ("If", "Loop", "LoopVariable"):
        return True
    if node.attributes.get("reduction") in ("max", "min") and opset < 18:
        return False
    try:
        return node.attributes.keys() <= onnx.defs.get_schema(node.op, opset).attributes.keys()
    except onnx.defs.SchemaError:
        return False


def fit_opset(g: Graph) -> None:
    nodes, g.nodes = g.nodes, []
    for node in nodes:
        if node.op == "Gelu" and g.opset < 20:
            _spell_out_gelu(g, node)
        elif node.op == "DFT" and g.opset < 20:
            node.attributes["axis"] = g.constants[node.inputs.pop()].item()
        elif node.op in ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceMean") and g.opset < 18:
            node.attributes["axes"] = g.constants[node.inputs.pop()].tolist()
        if g.opset < NEWEST_OPSET and not _exists(node, g.opset):
            first = next(opset for opset in OPSETS if opset > g.opset and _exists(node, opset))
            raise refusal(node.origin, f"it needs a {node.op} of opset {first}, not {g.opset}")
        g.nodes.append(node)
