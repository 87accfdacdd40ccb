"""Opens a module that was pickled whole before its weights had a `Tree`.

Such a module's `_places` maps each weight's name in the file to a plain submodule and a name in it.
"""

from collections.abc import Mapping
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from torch_ort._onnx.saving import Refilled
from torch_ort._private import own_buffers, own_parameters

State = Mapping[str, Any]


def is_from_before_trees(state: State) -> bool:
    return "_places" in state


def file_of(state: State, weights: Mapping[str, Tensor]) -> onnx.ModelProto:
    """The model that the module was loaded from, with these weights."""
    program = state["_program"]
    small = {name: torch.tensor(x) for name, x in program.constants.items()}
    stored = {**small, **state["_constants"], **weights}
    return Refilled(program.interpreter.model.skeleton, stored).to_proto()


def weights_of(state: State) -> dict[str, Tensor]:
    """The root must have its state already, since it holds some of them."""
    return {
        name: {**own_parameters(owner), **own_buffers(owner)}[leaf]
        for name, (owner, leaf) in state["_places"].items()
    }


def carry_over(state: State, weights: Mapping[str, Tensor], module: Any) -> None:
    """Gives a module that was loaded anew the old one's mode, hooks and attributes, and the very
    tensors, which an optimizer may have been pickled with."""
    module.to(state["_device"]).train(state["training"])
    for holder, leaf, name in module._tree.places(module):
        old, parameters = weights.get(name), own_parameters(holder)
        if isinstance(old, nn.Parameter) and leaf in parameters:
            parameters[leaf] = old
        elif old is not None and leaf not in parameters:
            own_buffers(holder)[leaf] = old.detach()
    for key, value in state.items():
        if isinstance(value, dict) and "hooks" in key:
            vars(module).setdefault(key, {}).update(value)
        elif key not in ("_places", "_paths"):
            vars(module).setdefault(key, value)
