"""Computes ahead what depends on constants alone, so that weights stand next to their ops."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

import onnx
import onnxruntime
import torch
from onnx import helper
from torch import Tensor

from torch_ort._writing.graph import CODES, DTYPES, UNREPEATABLE, Graph, Node
from torch_ort._writing.opsets import NEWEST_OPSET
from torch_ort._writing.protos import node_proto, tensor_proto

_SMALL = 1 << 16  # bytes that a result may add to the file
_MOST_COPIED = 1 << 28  # bytes of memory for all new weights, since the old ones stay
_IN_NUMPY = CODES.keys() - {torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}


def _as_view(node: Node, x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """These take no memory until they are written."""
    if node.op == "Transpose":
        return x.permute(node.attributes["perm"])
    if node.op == "Reshape" and x.is_contiguous():
        return x.view(operands[0].tolist())
    if node.op == "Squeeze" and not operands:
        return x.squeeze()
    if node.op == "Slice":
        index = [slice(None)] * x.dim()
        for start, end, axis, step in zip(*(each.tolist() for each in operands), strict=True):
            index[axis] = slice(start, end, step)
        return x[tuple(index)]
    return None


def _run(node: Node, operands: dict[str, Tensor], limit: int) -> list[Tensor] | None:
    """ONNX Runtime's results, if it has them and they take no more bytes than the limit."""
    stored = [tensor_proto(name, x) for name, x in operands.items()]
    results = [onnx.ValueInfoProto(name=name) for name in node.outputs]
    model = helper.make_model(
        helper.make_graph([node_proto(node)], "constant", [], results, stored),
        opset_imports=[helper.make_opsetid("", NEWEST_OPSET)],
        ir_version=10,
    )
    size = 0
    for output in onnx.shape_inference.infer_shapes(model).graph.output:
        kind = output.type.tensor_type
        if DTYPES.get(kind.elem_type) not in _IN_NUMPY:
            return None
        size += math.prod(x.dim_value for x in kind.shape.dim) * DTYPES[kind.elem_type].itemsize
    if size > limit:
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    try:
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
        return [torch.from_numpy(x) for x in session.run(None, {})]
    except Exception:  # ONNX Runtime's errors have no base class. The model's run raises it again.
        return None


class Folder:
    def __init__(self, g: Graph, roots: Sequence[str], kept: Collection[str]) -> None:
        """The `kept` constants stay as they are, so that they can be trained or replaced."""
        self._g, self._kept = g, kept
        self._uses: Counter[str] = g.prune(roots)
        self._room = _MOST_COPIED

    def run(self) -> None:
        self._g.nodes = [node for node in self._g.nodes if not self._fold(node)]

    def _constants(self, names: Sequence[str]) -> list[Tensor] | None:
        constants = self._g.constants
        if all(x in constants and x not in self._kept for x in names):
            return [constants[x] for x in names]
        return None

    def _fold(self, node: Node) -> bool:
        if node.op == "BatchNormalization":
            return self._fold_into_convolution(node)
        names = [x for x in node.inputs if x]
        operands = self._constants(names)
        if not operands or node.op in (*UNREPEATABLE, "If") or node.name:
            return False
        sources = [kind for kind in (self._g.learned, self._g.frozen) if not kind.isdisjoint(names)]
        if len(sources) > 1:  # Training the result would train the frozen parameter too.
            return False
        # A weight that has other uses, as a tied one has, would be stored twice.
        named = dict(zip(names, operands, strict=True))
        freed = sum(x.nbytes for name, x in named.items() if self._uses[name] == names.count(name))
        limit = max(freed, _SMALL)
        view = _as_view(node, operands[0], operands[1:])
        if view is not None:
            results = [view] if view.nbytes <= limit or node.op == "Slice" else None
        elif sum(x.nbytes for x in operands) <= max(self._room // 4, _SMALL):
            results = _run(node, named, limit)
            self._room -= sum(x.nbytes for x in results or ())
        else:
            results = None
        if results is None:
            return False
        self._g.constants.update(zip(node.outputs, results, strict=True))
        for kind in sources:
            kind.update(node.outputs)
        self._uses.subtract(names)
        return True

    def _fold_into_convolution(self, norm: Node) -> bool:
        g, convolution = self._g, self._g.made_by("Conv", norm.inputs[0])
        if convolution is None or self._uses[norm.inputs[0]] > 1:
            return False
        operands = self._constants([*norm.inputs[1:], *convolution.inputs[1:]])
        if operands is None or operands[4].nbytes > self._room:
            return False
        stem, offsets = convolution.inputs[1], [norm.inputs[2], *convolution.inputs[2:]]
        if norm.inputs[1] in g.learned and stem not in g.learned:  # the gain is still to be trained
            return False
        gain, shift, mean, variance, weight, *bias = (x.cpu().double() for x in operands)
        scale = gain / (variance + norm.attributes["epsilon"]).sqrt()
        folded = {
            f"{stem}:normalized": weight * scale.view(-1, *[1] * (weight.dim() - 1)),
            f"{stem}:shift": (sum(bias) - mean) * scale + shift,
        }
        are_learned = stem in g.learned, not g.learned.isdisjoint(offsets)
        convolution.inputs[1:] = [
            g.store(x.float(), g.fresh_name(name), is_learned)
            for (name, x), is_learned in zip(folded.items(), are_learned, strict=True)
        ]
        convolution.outputs = norm.outputs
        g.producers[norm.outputs[0]] = convolution
        self._room -= operands[4].nbytes
        return True
