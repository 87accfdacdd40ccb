"""Chooses a model's parameters and buffers, since ONNX does not say what was learned."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import torch
from onnx import TensorProto
from torch import Tensor

from torch_ort._onnx import dtypes, origins
from torch_ort._onnx.graph import Node
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._writing.model import NOT_LEARNED

Role = Literal["parameter", "buffer", "constant"]

# The ends of ops' names. The operands of a product are weights whatever their values.
_PRODUCTS = "Conv", "ConvTranspose", "Gemm", "MatMul", "GRU", "LSTM", "RNN"
_WEIGHING_OPS = *_PRODUCTS, "Add", "Normalization", "PRelu"  # whose weight may be a single number
_SPREADING_OPS = "Cast", "Expand", "Identity", "Reshape", "Tile", "Unsqueeze"
_MOVING_OPS = *_SPREADING_OPS, "Concat", "Slice", "Squeeze", "Transpose"
_ANGLE_OPS = *_MOVING_OPS, "Einsum", "MatMul", "Mul"
_LEAST_MASK_VALUE = 1e4
_TRAINABLE = "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"
# The floating inputs that are scales, zero points or tables of angles, by the end of an op's name.
_FIXED_INPUTS = {
    "uantizeLinear": slice(1, None),
    "MatMulNBits": slice(1, 4),
    "MatMulBnb4": slice(1, 3),
    "MatMulIntegerToFloat": slice(2, 4),
    "DynamicQuantizeMatMul": slice(2, 3),
    "DynamicQuantizeLSTM": slice(8, None),
    "QEmbedLayerNormalization": slice(None),
    "GatherBlockQuantized": slice(2, 3),
    "QAttention": slice(3, 5),
    "QGemm": slice(None),
    "OneHot": slice(1, None),
    "STFT": slice(1, None),
    "RotaryEmbedding": slice(1, None),
    "GroupQueryAttention": slice(7, 9),
}
# An optimizer makes initializers of torch.onnx's Constant nodes, under their outputs' names.
_CONSTANT_NODE = re.compile(r"/Constant(_\d+)?_output_0$")
# The last part of a name, as PyTorch's models spell those of parameters and of buffers.
_PARAMETER_NAME = re.compile(r"(.*_)?(weight|bias|gain|gamma|gate)|log(it)?_.*")
_BUFFER_NAME = re.compile(
    r"(running|moving|ema|cached|cos|sin|freqs|inv_freq|alibi)_.*|pe|fb|weight_u|masked_bias"
    r"|(.*_)?(mean|std|var|variance|mask|tril|triu|inv_freq|freqs|cos|sin|cache|cached|buf|buffer"
    r"|window|alibi|anchors|grid|coords_table|mel_filters|mel_basis|filterbank|eps|epsilon)"
)


def _sources(names: Iterable[str], nodes: Sequence[Node], through: Collection[str]) -> set[str]:
    """The names, and the values that they are computed from by those ops alone."""
    found = set(names)
    for node in reversed(nodes):
        if node.op in through and not found.isdisjoint(node.outputs):
            found.update(node.inputs[:1] if node.op in _SPREADING_OPS else node.inputs)
    return found


def _standardizing(nodes: Sequence[Node], stored: Collection[str]) -> set[str]:
    """The mean and the deviation of each `(x - mean) / deviation` in which both are stored."""
    roots = {name: name for name in stored}
    means, found = dict[str, str](), set[str]()
    for node in nodes:
        if node.op in _SPREADING_OPS and node.inputs[0] in roots:
            roots[node.outputs[0]] = roots[node.inputs[0]]
        elif node.op == "Sub" and node.inputs[1] in roots:
            means[node.outputs[0]] = roots[node.inputs[1]]
        elif node.op == "Div" and node.inputs[0] in means and node.inputs[1] in roots:
            found |= {means[node.inputs[0]], roots[node.inputs[1]]}
    return found


class _Uses:
    """The values that reach each kind of input."""

    def __init__(self, nodes: Sequence[Node], stored: Collection[str]) -> None:
        def inputs(ending: str | tuple[str, ...], places: slice = slice(None)) -> set[str]:
            return {name for x in nodes if x.op.endswith(ending) for name in x.inputs[places]}

        # An instance norm's statistics are repeated for each sample.
        statistics = inputs("BatchNormalization", slice(3, None))
        self.statistics = _sources(statistics, nodes, _SPREADING_OPS)
        self.fixed = {name for x in nodes for name in x.settings()}
        self.fixed.update(name for x in nodes if "QLinear" in x.op for name in x.inputs)
        self.fixed.update(*(inputs(ending, places) for ending, places in _FIXED_INPUTS.items()))
        self.multiplied = _sources(inputs(_PRODUCTS), nodes, _MOVING_OPS)
        self.weighed = inputs(_WEIGHING_OPS)
        self.gating = _sources(inputs("Mul"), nodes, _MOVING_OPS) - self.weighed - self.multiplied
        sines, cosines = (_sources(inputs(op), nodes, _ANGLE_OPS) for op in ("Sin", "Cos"))
        self.angles = sines & cosines
        self.standardizing = _standardizing(nodes, stored)


def _is_additive_mask(name: str, leaf: str, x: Tensor, uses: _Uses) -> bool:
    if name in uses.multiplied or leaf == "weight" or x.numel() == 0:
        return False
    least = math.inf if leaf == "bias" and x.dim() == 1 else _LEAST_MASK_VALUE
    return not all(extreme.abs() < least for extreme in torch.aminmax(x))


def _is_sinusoid(x: Tensor) -> bool:
    """A table of positions has pairs of a sine and a cosine, so a row's squares average 1/2."""
    if x.dim() < 2 or not 2 <= x.size(-1) < x.numel():
        return False
    rows = x.flatten(0, -2)
    return all(((y.float().square().mean(1) - 0.5).abs() < 1e-3).all() for y in (rows[:2], rows))


def _is_binary_mask(x: Tensor) -> bool:
    return bool(x.any() and not x.all() and ((x == 0) | (x == 1)).all())


def _are_frequencies(x: Tensor) -> bool:
    return bool(x.numel() > 1 and (x > 0).all() and (x.flatten().diff() < 0).all())


def _is_buffer(name: str, leaf: str, x: Tensor, uses: _Uses) -> bool:
    """Whether its name tells, or its values and its use."""
    return (
        bool(_BUFFER_NAME.fullmatch(leaf) and not leaf.startswith("log_"))
        or bool(_CONSTANT_NODE.search(name) and name not in uses.multiplied)
        or (name in uses.standardizing and not _PARAMETER_NAME.fullmatch(leaf))
        or (name in uses.gating and leaf != "weight" and _is_binary_mask(x))
        or (name in uses.angles and _are_frequencies(x))
        or _is_sinusoid(x)
    )


class _Judge:
    def __init__(self, interpreter: Interpreter) -> None:
        model = interpreter.model
        self._uses = _Uses(interpreter.graph.all_nodes(), model.initializers)
        self._recorded = origins.learned_in(model.skeleton.graph)
        self._records_folding = any(map(origins.is_anonymous, self._recorded))
        self._producer = model.skeleton.producer_name

    def role_of(self, name: str, proto: TensorProto, x: Tensor) -> Role:
        uses = self._uses
        if name in uses.statistics:
            return "buffer"
        is_marked = proto.doc_string == NOT_LEARNED
        if is_marked or name in uses.fixed or dtypes.name_of(proto.data_type) not in _TRAINABLE:
            return "constant"
        is_named, leaf = not origins.is_anonymous(name), name.rpartition(".")[2].lower()
        if is_named and self._recorded.get(name):
            return "parameter"
        is_mask = _is_additive_mask(name, leaf, x, uses)
        if is_named and self._producer == "torch_ort" and x.dim() > 0:  # which marks the others
            return "constant" if is_mask and x.min() <= -_LEAST_MASK_VALUE else "parameter"
        if is_mask:
            return "constant"
        if x.dim() == 0 or (x.numel() <= 1 and name not in uses.weighed):
            if not is_named or self._producer not in origins.EXPORTERS:
                return "constant"
            is_learned = bool(_PARAMETER_NAME.fullmatch(leaf)) and not _BUFFER_NAME.fullmatch(leaf)
        elif self._records_folding and not is_named and name not in uses.multiplied:
            is_learned = False  # unless it was folded from a parameter, the exporter made it
        else:
            is_learned = not _is_buffer(name, leaf, x, uses)
        return "parameter" if self._recorded.get(name, is_learned) else "buffer"


def classify(interpreter: Interpreter, stored: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """The names of the parameters, and those of the buffers. The other tensors are constants."""
    judge, initializers = _Judge(interpreter), interpreter.model.initializers
    roles = {name: judge.role_of(name, x, stored[name]) for name, x in initializers.items()}
    return [x for x in roles if roles[x] == "parameter"], [x for x in roles if roles[x] == "buffer"]
