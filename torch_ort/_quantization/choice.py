"""Finds the layers of a model that can be quantized, and says why the others cannot."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_ort._quantization.layers import CONVOLUTIONS, Quantized, base_of, is_transposed

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_HEAD_NAMES = "head", "lm_head", "classifier"


@dataclass
class Choice:
    groups: list[dict[str, Any]]  # the layers that share each weight, by name
    left: dict[str, str]  # why, by a layer's name

    def leave(self, group: dict[str, Any], culprit: str, reason: str) -> None:
        self.groups.remove(group)
        for name in group:
            self.left[name] = reason if name == culprit else f"it is tied to {culprit}"


def _reads_weight(layer: nn.Module) -> bool:
    """Whether a subclass computes with the weight itself, and not by `super().forward`."""
    kinds = type(layer).__mro__[: type(layer).__mro__.index(base_of(type(layer)))]
    members = (x for kind in kinds for name, x in vars(kind).items() if "forward" in name)
    names = (x.__code__.co_names for x in members if hasattr(x, "__code__"))
    return any("weight" in each and "super" not in each for each in names)


def _obstacle(name: str, layer: Any) -> str:
    if isinstance(layer, Quantized):
        return "it is quantized already"
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is None:
        return "its weight is computed"
    if type(weight) is not nn.Parameter or weight.dtype not in _DTYPES or weight.numel() == 0:
        return "its weight is empty, or no plain parameter in float32, bfloat16 or float16"
    if _reads_weight(layer) or isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "other code than the layer's multiplies its weight"
    if "lora_" in name or "modules_to_save" in name:
        return "it is an adapter"
    if isinstance(layer, nn.Embedding) and layer.max_norm is not None:
        return "it changes its weight as it runs"
    if isinstance(layer, CONVOLUTIONS):
        if layer.groups != 1:
            return "it has groups"
        if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
            return "its padding is no number of zeros"
    is_finite = weight.is_meta or all(x.isfinite() for x in torch.aminmax(weight.detach()))
    return "" if is_finite else "its weight is not finite"


def choose(model: nn.Module) -> Choice:
    modules = {name or type(x).__name__: x for name, x in model.named_modules()}
    holders = defaultdict[Tensor, dict[str, Any]](dict)
    for name, module in modules.items():
        for leaf, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            is_layer = leaf == "weight" and base_of(type(module))
            holders[weight][name if is_layer else f"{name}.{leaf}"] = module if is_layer else None
    layers = {name: x for name, x in modules.items() if base_of(type(x))}
    obstacles = {name: _obstacle(name, x) for name, x in layers.items()}
    choice = Choice([], {name: reason for name, reason in obstacles.items() if reason})
    for group in holders.values():
        good = {name: x for name, x in group.items() if obstacles.get(name) == ""}
        forms = {name: is_transposed(base_of(type(x))) for name, x in good.items()}
        others = [x for x in group if x not in good or forms[x] != next(iter(forms.values()))]
        if others:
            choice.left |= dict.fromkeys(good, f"it is tied to {others[0]}")
        else:
            choice.groups.append(group)
    return choice


def needs_eight_bits(group: dict[str, Any], model: nn.Module) -> bool:
    """Embeddings, heads and convolutions lose too much in four."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return any(
        isinstance(layer, (nn.Embedding, *CONVOLUTIONS))
        or layer is head
        or name.rpartition(".")[2] in _HEAD_NAMES
        for name, layer in group.items()
    )
