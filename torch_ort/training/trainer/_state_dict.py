"""The contents of a checkpoint as nested dicts, in the layout that onnxruntime-training had."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_ort.training._checks import require_type
from torch_ort.training._stateful import Property
from torch_ort.training.checkpoint import Contents, Stored
from torch_ort.training.trainer._state import MOMENTS, WEIGHT_KINDS


def nest(contents: Contents) -> dict[str, Any]:
    """Its tensors are copies, on the CPU."""
    state: dict[str, Any] = {"model": {"full_precision": {}, "frozen": []}, "optimizer": {}}
    for key, stored in contents.tensors.items():
        kind, _, name = key.partition("/")
        tensor = stored.read().detach().to("cpu", copy=True)
        if kind in WEIGHT_KINDS:
            state["model"]["full_precision"][name] = tensor
            state["model"]["frozen"] += [name] if kind == "frozen" else []
        elif kind in ("Step", *MOMENTS):
            state["optimizer"].setdefault(name, {})[kind] = tensor
        else:
            state.setdefault(kind, {})[name] = tensor
    for key, value in contents.properties.items():
        section, _, name = key.partition("/")
        state.setdefault(section, {})[name] = value
    return state


def flatten(state: Mapping[str, Any]) -> Contents:
    """It also takes a module's own `state_dict()`."""
    require_type("the state", state, Mapping)
    if not isinstance(state.get("model"), Mapping):
        state = {"model": {"full_precision": state}}
    items: dict[str, Any] = {}
    for section, values in state.items():
        require_type(f"the state's '{section}'", values, Mapping)
        if section == "model":
            for name, x in values.get("full_precision", {}).items():
                items[f"{WEIGHT_KINDS[name in values.get('frozen', ())]}/{name}"] = x
        elif section == "optimizer":
            items |= {
                f"{kind}/{name}": x for name, own in values.items() for kind, x in own.items()
            }
        else:
            items |= {f"{section}/{name}": x for name, x in values.items()}
    contents = Contents()
    for key, value in items.items():
        if isinstance(value, Property) and not key.startswith(("trainable/", "frozen/", "Step/")):
            contents.properties[key] = value
        else:
            contents.tensors[key] = Stored.of(torch.as_tensor(value))
    if not state.get("optimizer"):
        contents.properties.pop("trainer_options/optimizer_name", None)
    return contents
