"""The trainer's description of a model's inputs and outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_ort.training._checks import require_known, require_type


class Entry(NamedTuple):
    name: str
    shape: Sequence[int | str]  # a str names a dynamic axis
    is_loss: bool = False


def _entry(kind: str, given: Any) -> Entry:
    kinds = (str, list | tuple, bool) if kind == "outputs" else (str, list | tuple)
    if not (
        isinstance(given, list | tuple)
        and 2 <= len(given) <= len(kinds)
        and all(map(isinstance, given, kinds))
        and given[0]
        and all(
            size >= 0 if type(size) is int else isinstance(size, str) and size for size in given[1]
        )
    ):
        form = "(name, shape[, is_loss])" if kind == "outputs" else "(name, shape)"
        raise ValueError(
            f"the entry {given!r} of model_desc['{kind}'] must be {form}, "
            "with a shape that lists sizes and names of axes"
        )
    return Entry(*given)


def _entries(description: Mapping[str, Any], kind: str) -> list[Entry]:
    given = description.get(kind)
    if not isinstance(given, list | tuple) or not given:
        raise ValueError(f"model_desc['{kind}'] must be a list of entries, not {given!r}")
    return [_entry(kind, each) for each in given]


class ModelDescription:
    def __init__(self, description: Mapping[str, Any]) -> None:
        require_type("model_desc", description, Mapping)
        for key in description:
            require_known("model_desc key", key, ("inputs", "outputs"))
        self.inputs, self.outputs = (
            _entries(description, "inputs"),
            _entries(description, "outputs"),
        )
        for name, count in Counter(x.name for x in (*self.inputs, *self.outputs)).items():
            if count > 1:
                raise ValueError(f"model_desc has the name '{name}' twice")
        losses = [x.name for x in self.outputs if x.is_loss]
        if len(losses) != 1:
            raise ValueError(
                f"exactly one of model_desc['outputs'] must be the loss, but these are: {losses}"
            )
        self.loss_name = losses[0]

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[torch.Tensor]:
        """A step's inputs, in order."""
        if len(arguments) == 1 and isinstance(arguments[0], list | tuple):
            arguments = arguments[0]
        names = [x.name for x in self.inputs]
        if len(arguments) > len(names) or set(keywords) != set(names[len(arguments) :]):
            raise TypeError(
                f"a step takes the inputs {names}, but got {len(arguments)} by position "
                f"and {list(keywords)} by name"
            )
        given = [*arguments, *(keywords[name] for name in names[len(arguments) :])]
        tensors = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in given]
        sizes: dict[str, int] = {}
        for (name, shape, _), tensor in zip(self.inputs, tensors, strict=True):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(
                    f"the input '{name}' must be a tensor, not a {type(tensor).__name__}"
                )
            pairs = zip(shape, tensor.shape, strict=False)
            expected = [sizes.setdefault(x, size) if isinstance(x, str) else x for x, size in pairs]
            if len(shape) != tensor.dim() or expected != list(tensor.shape):
                raise ValueError(
                    f"the input '{name}' has the shape {list(tensor.shape)}, but model_desc says "
                    f"{list(shape)}"
                    + "".join(f", and {x} is {sizes[x]}" for x in shape if x in sizes)
                )
        return tensors
