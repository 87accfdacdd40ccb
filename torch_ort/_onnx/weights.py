"""Chooses a model's parameters, since ONNX does not say what was learned, and names them."""

import itertools
import keyword
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from torch_ort._onnx import dtypes
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._writing.model import NOT_LEARNED

# The ends of the names of the ops whose weight or bias may be a single number.
_WEIGHING_OPS = "Add", "Conv", "ConvTranspose", "Gemm", "MatMul", "Normalization", "PRelu"
_SPREADING_OPS = "Cast", "Expand", "Identity", "Reshape", "Tile", "Unsqueeze"
_LEAST_MASK_VALUE = 1e4
_MOST_PARTS = 32
_TRAINABLE = "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"
# The floating inputs that are scales, zero points or tables of angles, by the end of an op's name.
_FIXED_INPUTS = {
    "uantizeLinear": slice(1, None),
    "MatMulNBits": slice(1, 4),
    "MatMulIntegerToFloat": slice(2, 4),
    "DynamicQuantizeMatMul": slice(2, 3),
    "GatherBlockQuantized": slice(2, 3),
    "QAttention": slice(3, 5),
    "QGemm": slice(None),
    "OneHot": slice(1, None),
    "STFT": slice(1, None),
    "RotaryEmbedding": slice(1, None),
    "GroupQueryAttention": slice(7, 9),
}


def _is_weight(tensor: Tensor, is_weighed: bool) -> bool:
    if tensor.dim() == 0 or not (is_weighed or tensor.numel() > 1):
        return False
    extremes = torch.aminmax(tensor) if tensor.numel() else ()
    return all(x.abs() < _LEAST_MASK_VALUE for x in extremes)


def classify(interpreter: Interpreter, stored: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """The names of the parameters, and those of the buffers, which are batch norm's statistics."""
    nodes, initializers = interpreter.graph.all_nodes(), interpreter.model.initializers
    statistics = {name for x in nodes if x.op == "BatchNormalization" for name in x.inputs[3:]}
    for node in reversed(nodes):  # an instance norm's are repeated for each sample
        if node.op in _SPREADING_OPS and not statistics.isdisjoint(node.outputs):
            statistics.add(node.inputs[0])
    weighed = {name for x in nodes if x.op.endswith(_WEIGHING_OPS) for name in x.inputs}
    fixed = statistics | {name for x in nodes for name in x.settings()}
    fixed.update(name for x in nodes if "QLinear" in x.op for name in x.inputs)
    for ending, places in _FIXED_INPUTS.items():
        fixed.update(name for x in nodes if x.op.endswith(ending) for name in x.inputs[places])
    parameters = [
        name
        for name, proto in initializers.items()
        if name not in fixed
        and proto.doc_string != NOT_LEARNED
        and dtypes.name_of(proto.data_type) in _TRAINABLE
        and _is_weight(stored[name], name in weighed)
    ]
    return parameters, [name for name in initializers if name in statistics]


def path_of(name: str, names: Collection[str], reserved: Collection[str]) -> list[str]:
    """The submodules of a weight, and its name in the last one, from the dots in its name.

    `torch.export` writes these into Python source as they are, so what is unsafe there is
    escaped as in a URL. So is a word that Python or a module has its own use for.
    """
    parts = name.split(".", _MOST_PARTS)
    prefixes = itertools.accumulate(parts[:-1], "{}.{}".format)
    if not all(parts) or any(prefix in names for prefix in prefixes):
        parts = [name]

    def escaped(part: str) -> str:
        is_taken = part in reserved or keyword.iskeyword(part)
        return "".join(
            "".join(f"%{byte:02X}" for byte in x.encode())
            if x in "%.\"'\\" or not x.isprintable() or (is_taken and i == 0)
            else x
            for i, x in enumerate(part)
        )

    return list(map(escaped, parts))
