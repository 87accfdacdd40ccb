"""`torch_ort.quantize`."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from torch_ort._quantization import calibration, libraries, rounding
from torch_ort._quantization.choice import Choice, choose, needs_eight_bits
from torch_ort._quantization.layers import CONVOLUTIONS, base_of, is_transposed, quantized_class

Model = TypeVar("Model", bound=nn.Module)
_ROUNDINGS = {"int8": rounding.to_int8, "int4": rounding.to_int4}


def quantize(
    model: Model,
    scheme: Literal["int8", "int4"],
    calibrate: Callable[[Model], object] | None = None,
) -> Model:
    """Replaces the weights of a model's layers by integers, in place, and returns the model.

    Linear layers and embeddings are quantized, and so are convolutions if there is a `calibrate`,
    which is given the model and runs it on samples. One warning lists the layers that are left.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"torch_ort.quantize takes a module, not a {type(model).__name__}")
    if not isinstance(scheme, str) or scheme not in _ROUNDINGS:
        raise ValueError(f"the scheme must be 'int8' or 'int4', not {scheme!r}")
    if calibrate is not None and not callable(calibrate):
        raise TypeError("calibrate must be a function that runs the model on samples")
    choice = choose(model)
    inputs = _calibrate(model, choice, calibrate)
    if choice.left:
        warnings.warn(_listing(choice.left), stacklevel=2)
    schemes = ["int8" if needs_eight_bits(group, model) else scheme for group in choice.groups]
    with torch.inference_mode(False), torch.no_grad():
        for group, own_scheme in zip(choice.groups, schemes, strict=True):
            _convert(list(group.values()), own_scheme, inputs)
    libraries.adapt(model)
    return model


def _calibrate(model: Any, choice: Choice, calibrate: Any) -> dict[nn.Module, tuple[float, int]]:
    groups = [x for x in choice.groups if any(isinstance(y, CONVOLUTIONS) for y in x.values())]
    layers = [layer for group in groups for layer in group.values()]
    inputs = calibration.observe(model, layers, calibrate) if calibrate and layers else {}
    reason = "`calibrate` gave it no finite input but 0" if calibrate else "it needs `calibrate`"
    for group in groups:
        if culprit := next((name for name, x in group.items() if x not in inputs), None):
            choice.leave(group, culprit, reason)
    return inputs


def _listing(left: dict[str, str]) -> str:
    names = defaultdict[str, list[str]](list)
    for name, reason in left.items():
        names[reason].append(name)
    lines = (f"\n  {', '.join(each)}: {reason}" for reason, each in names.items())
    return f"torch_ort.quantize leaves these layers as they are:{''.join(lines)}"


def _convert(layers: list[Any], scheme: str, inputs: dict[nn.Module, tuple[float, int]]) -> None:
    """The first of the layers that share a weight gets its codes."""
    owner, weight = layers[0], layers[0].weight
    rows = weight.t() if is_transposed(base_of(type(owner))) else weight.flatten(1)
    codes, scales = _ROUNDINGS[scheme](rows)
    if weight.device.type == "ort":
        torch.ort.synchronize(weight.device)  # type: ignore[attr-defined]  # which frees the pieces
    owner.register_buffer("codes", codes.view(weight.shape) if weight.dim() > 2 else codes)
    owner.register_buffer("scales", scales)
    if scheme == "int4":
        owner.register_buffer("like", weight.new_empty(0), persistent=False)
    for layer in layers:
        if layer in inputs:
            scale, zero = inputs[layer]
            layer.register_buffer("input_scale", weight.new_tensor(scale, dtype=torch.float32))
            layer.register_buffer("input_zero", weight.new_tensor(zero, dtype=torch.uint8))
        del layer.weight
        tied_to = None if layer is owner else owner
        vars(layer).update(scheme=scheme, weight_shape=tuple(weight.shape), tied_to=tied_to)
        layer.__class__ = quantized_class(layer.__class__)
