"""Makes the phase of a spectrum that of `torch.angle`, where an exporter took `atan2` apart.

    a = Atan(Div(y, x))
    phase = Where(Less(x, 0), Where(Greater(y, 0), Add(a, pi), Sub(a, pi)), a)

This is NaN for an empty bin, and -pi for a negative real one, where PyTorch has 0 and pi. Such
files work in ONNX Runtime because its transform leaves rounding noise in place of exact zeros.
"""

from torch_ort._onnx import sizes
from torch_ort._onnx.graph import Graph, Node
from torch_ort._onnx.ops.signals import PHASE_TANGENT

_MOVES = sizes.MOVES | {"Cast", "Transpose"}


def as_angles(graph: Graph) -> Graph:
    spectra, tangents = set[str](), set[str]()
    for node in graph.nodes:
        if node.op in ("DFT", "STFT") or (node.op in _MOVES and node.inputs[0] in spectra):
            spectra.update(node.outputs)
    if not spectra:
        return graph
    for node in reversed(graph.nodes):
        if node.op == "Atan" or (node.op in _MOVES and node.outputs[0] in tangents):
            tangents.add(node.inputs[0])
    makers = {name: node for node in graph.nodes for name in node.outputs}

    def uncast(name: str) -> str:
        while name in makers and makers[name].op == "Cast":
            name = makers[name].inputs[0]
        return name

    def made_by(name: str, op: str) -> Node | None:
        node = makers.get(uncast(name))
        return node if node and node.op == op else None

    changes = {
        x: x.replaced(PHASE_TANGENT, x.inputs, {})
        for x in graph.nodes
        if x.op == "Div" and x.outputs[0] in tangents and spectra.issuperset(x.inputs)
    }
    for choice in (x for x in graph.nodes if x.op == "Where"):
        test, turned = made_by(choice.inputs[0], "Greater"), made_by(choice.inputs[1], "Add")
        angle = turned and made_by(turned.inputs[0], "Atan")
        tangent = angle and made_by(angle.inputs[0], "Div")
        if not (test and tangent and tangent in changes):
            continue
        if uncast(test.inputs[0]) == uncast(tangent.inputs[0]):
            changes[test] = test.replaced("GreaterOrEqual", test.inputs, {})
    return graph.with_nodes([changes.get(x, x) for x in graph.nodes])
