"""What torch.onnx's files record about the parameters and buffers that they were made from."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx

EXPORTERS = "pytorch", "torch_ort"  # the producers whose tensors keep their names in a module
_SIGNATURE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^'\n]+)'", re.M)
_ANONYMOUS = re.compile(r"[:/]|^(val_)?\d+$")


class Origin(NamedTuple):
    name: str  # in the module that was exported
    is_parameter: bool


def is_anonymous(name: str) -> bool:
    """Whether an exporter made the name up, as for a folded tensor: `onnx::MatMul_82`, `val_59`."""
    return bool(_ANONYMOUS.search(name))


def _note(proto: Any, key: str) -> str:
    return next((str(x.value) for x in proto.metadata_props if x.key == key), "")


def signature_of(graph: onnx.GraphProto) -> dict[str, Origin]:
    """By the names of the FX graph's placeholders. Only the exporter with `dynamo=True` has one."""
    rows = _SIGNATURE.findall(_note(graph, "pkg.torch.export.ExportedProgram.graph_signature"))
    return {placeholder: Origin(name, kind == "PARAMETER") for placeholder, kind, name in rows}


def arguments_of(node: onnx.NodeProto) -> Iterable[str]:
    """The FX nodes that the PyTorch op behind this node read, in order."""
    return re.findall(r"%(\w+)", _note(node, "pkg.torch.onnx.fx_node").partition("(args")[2])


def learned_in(graph: onnx.GraphProto) -> dict[str, bool]:
    """For the tensors whose origin is recorded: whether they are parameters, or folded from one."""
    found = dict(signature_of(graph).values())
    parameters = {name for name, is_parameter in found.items() if is_parameter}
    for value in graph.value_info if found else ():
        if sources := _note(value, "pkg.onnxscript.optimizer.folded_from"):
            is_learned = not parameters.isdisjoint(re.findall(r"'([^']*)'", sources))
            found.setdefault(value.name, is_learned)
    return found
