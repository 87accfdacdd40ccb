"""Ops that only old files have: the forms before opset 7, and ONNX's former experimental ops."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from torch_ort._onnx.ops.indexing import along
from torch_ort._onnx.ops.shapes import pad_last, sliced
from torch_ort._onnx.table import OPS, Floats, Ints, contrib, op

FIRST_USUAL_OPSET = 7
# These were hints to a runtime. From opset 7 on, is_test is always true.
_DROPPED = "broadcast", "consumed_inputs", "is_test", "output_sequence"
_BINARY = "Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"


def upgraded(name: str, attributes: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The op in the table, and its attributes, for a node of an opset before the seventh."""
    kept = {key: x for key, x in attributes.items() if key not in _DROPPED}
    if name in _BINARY and not attributes.get("broadcast"):
        return name, {}
    if name == "PRelu" or (name in _BINARY and "axis" in kept):
        return f"{name} from an axis", {"axis": 1} | kept
    if name == "Cast" and isinstance(kept["to"], str):
        kept["to"] = TensorProto.DataType.Value(kept["to"].upper())
    elif name == "Concat":
        kept.setdefault("axis", 1)
    elif name == "Pad" and "paddings" in kept:
        kept["pads"] = kept.pop("paddings")
    elif name == "Upsample":
        kept["scales"] = [1.0, 1.0, kept.pop("height_scale"), kept.pop("width_scale")]
    return name, kept


def _from_an_axis(name: str) -> Callable[..., Any]:
    def run(a: Tensor, b: Tensor, *, axis: int) -> Any:
        """The axes of `b` match those of `a` from `axis` on."""
        missing = a.dim() - b.dim() - axis % max(a.dim(), 1)
        return OPS[name](a, b.reshape([*b.shape, *[1] * missing]))

    return run


for _name in (*_BINARY, "PRelu"):
    op(f"{_name} from an axis")(_from_an_axis(_name))

contrib("DynamicSlice")(sliced)


@contrib("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


@contrib("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return scale * x


@contrib("ImageScaler")
def scale_image(x: Tensor, *, scale: float = 1.0, bias: Floats = (0.0,)) -> Tensor:
    return scale * x + along(x.new_tensor(bias), 1, x.dim())


@contrib("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * (beta * x).tanh()


@contrib("ParametricSoftplus")
def scaled_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * F.softplus(beta * x)


@contrib("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@contrib("Crop")
def crop(x: Tensor, *, border: Ints, scale: Ints = ()) -> Tensor:
    left, top, right, bottom = border
    if scale:
        return x.narrow(2, top, scale[0]).narrow(3, left, scale[1])
    return pad_last(x, [-top, -left], [-bottom, -right])


@contrib("MeanVarianceNormalization")
def standardize(x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1) -> Tensor:
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    centred = x - x.mean(axes, keepdim=True)
    return centred / centred.square().mean(axes, True).sqrt() if normalize_variance else centred
