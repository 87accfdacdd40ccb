"""The table of ONNX ops.

An op is a function of its inputs, in order, and of its attributes, by name. A parameter that is
annotated as a tensor gets one, and any other needs a value that is known, and gets Python numbers.
So it is all the same to an op that later opsets turned some attributes into inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Ints = Sequence[int]
Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Context:
    """What an op gets if it has a parameter named `context`."""

    opset: int
    output_count: int
    device: torch.device
    training: bool  # if False, dropout and batch statistics are off whatever the model says


def op(name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPS[name] = function
        return function

    return register


def require(condition: Any, unsupported: str) -> None:
    if not condition:
        raise NotImplementedError(f"{unsupported} is not supported")
