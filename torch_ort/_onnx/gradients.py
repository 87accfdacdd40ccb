"""Finds where autograd, run over a file's nodes as they are, would give a wrong gradient."""

from collections import defaultdict
from collections.abc import Sequence

from torch_ort._onnx.graph import Node

_PASSING_OPS = "Cast", "CastLike", "Dropout", "Identity", "Reshape", "Transpose"
# The ends of the names of the ops that round their first input to integers.
_QUANTIZERS = "QuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"


def guard_softmaxes(nodes: Sequence[Node]) -> None:
    """Marks each softmax whose result a `Where` may replace.

    Exporters write attention as `Where(IsNaN(w), 0, w)` of `w = Softmax(scores)`, for the queries
    whose every key is masked. The softmax's backward pass would still multiply by those NaNs.
    """
    selected = {name for node in nodes if node.op == "Where" for name in node.inputs[1:]}
    for node in reversed(nodes):
        if node.op in _PASSING_OPS and node.outputs[0] in selected:
            selected.add(node.inputs[0])
        elif node.op in ("Softmax", "LogSoftmax") and node.outputs[0] in selected:
            node.attributes["is_guarded"] = True


def before_quantizers(nodes: Sequence[Node]) -> dict[str, str]:
    """The values that lose their gradient, or part of it, to a quantizer, with its description."""
    found = {x.inputs[0]: x.description for x in nodes if x.op.endswith(_QUANTIZERS) and x.inputs}
    sources = defaultdict[str, list[set[str]]](list)
    for node in nodes if found else ():
        if node.op not in ("Shape", "Size"):
            reads = node.reads.union(*(graph.outputs for graph in node.graphs))
            for name in (*node.outputs, *(x for graph in node.graphs for x in graph.inputs)):
                sources[name].append(reads)
    waiting = list(found)
    for name in waiting:
        new = set[str]().union(*sources[name]).difference(found)
        found |= dict.fromkeys(new, found[name])
        waiting += new
    return found
