"""Runs a product of floats and a dequantized weight on the weight's codes, as MatMulNBits does.

    MatMul(x, DequantizeLinear(w, scale, zero))  ->  ops.linear(x, CodedWeight(...))

The kernel wants a row for each output, so the codes are rearranged once, at loading.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from torch_ort._onnx import dtypes
from torch_ort._onnx.graph import Graph, Node
from torch_ort._onnx.ops.qdq import CODED_LAYER

# What is taken from a code, to make it a signed number.
_CENTERS = {"INT8": 0, "UINT8": 128, "INT4": 0, "UINT4": 8}
_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0}


def _layers(graph: Graph) -> Iterator[tuple[Node, Node, list[str]]]:
    """Each product, the node that dequantizes its weight, and names for codes, scales and zeros."""
    sources = {x.outputs[0]: x for x in graph.nodes if x.op.endswith("DequantizeLinear")}
    for node in graph.nodes if sources else ():
        if node.op not in ("MatMul", "Gemm") or node.inputs[0] in sources:
            continue
        is_plain = all(node.attributes.get(key, x) == x for key, x in _PLAIN_GEMM.items())
        if is_plain and (source := sources.get(node.inputs[1])):
            side = "rows" if node.attributes.get("transB") else "columns"
            parts = "codes", "scales", "zeros"
            yield node, source, [f"the {x} of the {side} of {node.inputs[1]}" for x in parts]


def _recoded(
    kind: str, is_by_rows: bool, attributes: Mapping[str, Any], weight: Tensor, *factors: Tensor
) -> list[Tensor]:
    """The codes, scales and any zero points, or nothing if the kernel does not take them."""
    axis, block = attributes.get("axis", 1) % 2, attributes.get("block_size", 0)
    if not is_by_rows:
        weight, axis = weight.t(), 1 - axis
        factors = tuple(x.t() if x.dim() == 2 else x for x in factors)
    (rows, columns), is_packed = weight.shape, kind.endswith("4")
    if block:
        fits = axis == 1 and block > 0 and block % 2 == 0 and columns % block == 0
        fits = fits and all(x.shape == (rows, columns // block) for x in factors)
    else:
        fits = all(x.numel() == 1 or (axis, x.shape) == (0, (rows,)) for x in factors)
        factors = tuple(x.reshape(-1, 1).expand(rows, 1) for x in factors) if fits else ()
    if not fits or (is_packed and columns % 2):
        return []
    codes = weight.short() - _CENTERS[kind]
    if is_packed:
        codes = (codes[:, ::2] + 8) + 16 * (codes[:, 1::2] + 8)
    points = factors[1].short() if len(factors) > 1 else torch.zeros_like(factors[0])
    zeros = (points - _CENTERS[kind]).to(torch.int8)
    found = [codes.to(torch.uint8 if is_packed else torch.int8), factors[0], zeros]
    return [x.contiguous() for x in found[: 3 if zeros.any() else 2]]


def recode(
    graph: Graph, protos: Mapping[str, TensorProto], constants: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The new constants, whose names tell `fuse` which products to replace."""
    found: dict[str, Tensor] = {}
    for node, source, names in _layers(graph):
        inputs = [name for name in source.inputs if name]
        if names[0] in found or len(inputs) < 2 or not all(name in constants for name in inputs):
            continue
        weight, *factors = (constants[name] for name in inputs)
        kind = dtypes.name_of(protos[inputs[0]].data_type)
        is_usual = kind in _CENTERS and not source.attributes.get("output_dtype")
        is_usual &= factors[0].dtype in (torch.float32, torch.float16, torch.bfloat16)
        if is_usual and weight.dim() == 2 and weight.numel() > 0:
            is_by_rows = bool(node.attributes.get("transB"))
            tensors = _recoded(kind, is_by_rows, source.attributes, weight, *factors)
            found.update(zip(names, tensors, strict=False))
    return found


def fuse(graph: Graph, stored: Collection[str]) -> Graph:
    changes, sources = {}, set()
    for node, source, names in _layers(graph):
        if names[0] in stored:
            parts = [name if name in stored else "" for name in names]
            inputs = [node.inputs[0], *parts, *node.inputs[2:]]
            changes[node] = node.replaced(CODED_LAYER, inputs, {})
            sources.add(source)
    if not changes:
        return graph
    nodes = [changes.get(x, x) for x in graph.nodes]
    read = {*graph.outputs, *(name for x in nodes for name in x.reads)}
    return graph.with_nodes([x for x in nodes if x not in sources or x.outputs[0] in read])
