"""Matches the arguments of a call to a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

# Its dtype, its fixed sizes with None for the others, and whether it is a sequence and optional.
Expected = tuple[torch.dtype, tuple[int | None, ...] | None, bool, bool]


def bind(
    expected: Mapping[str, Expected], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Any]:
    names = list(expected)
    if len(arguments) > len(names):
        raise TypeError(f"the model takes the inputs {names}, but got {len(arguments)} by position")
    for name in keywords:
        if name not in names[len(arguments) :]:
            fault = "got it twice" if name in names else f"its inputs are {names}"
            raise TypeError(f"the model got the input '{name}', but {fault}")
    inputs = [*arguments, *(keywords.get(name) for name in names[len(arguments) :])]
    for name, value in zip(names, inputs, strict=True):
        dtype, shape, is_sequence, is_optional = expected[name]
        if value is None:
            if not is_optional:
                raise TypeError(f"the model needs the input '{name}'")
        elif not is_sequence:
            _check(name, value, dtype, shape)
        elif isinstance(value, list):
            for element in value:
                _check(name, element, dtype, None)
        else:
            raise TypeError(f"the input '{name}' must be a list, not a {type(value).__name__}")
    return inputs


def _check(name: str, x: Any, dtype: torch.dtype, shape: Sequence[int | None] | None) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"the input '{name}' must be a tensor, not a {type(x).__name__}")
    # Under autocast, and after half() or double(), another floating type is as good.
    if x.dtype != dtype and not (x.is_floating_point() and dtype.is_floating_point):
        raise TypeError(f"the input '{name}' must be of {dtype}, not of {x.dtype}")
    if shape is not None and (
        x.dim() != len(shape)
        or any(size is not None and x.size(axis) != size for axis, size in enumerate(shape))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"the input '{name}' must have the shape [{wanted}], not {list(x.shape)}")
