"""The table of ONNX ops.

An op is a function of its inputs, in order, and of its attributes, by name. A parameter that is
annotated as a tensor gets one, and a `Value` gets the input as it is. Any other gets Python
numbers. So it is all the same to an op that later opsets turned some attributes into inputs.
A tuple is several outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from torch_ort._onnx.known import Value

Ints = Sequence[int]
Floats = Sequence[float]
Function = TypeVar("Function", bound=Callable[..., Any])

NEWEST_OPSET = 29  # a later version of an op may mean something else
CONTRIB = "com.microsoft"
OPS: dict[str, Callable[..., Any]] = {}
UNFOLDED: set[str] = set()


class Context(NamedTuple):
    """What an op gets if it has a parameter named `context`."""

    opset: int
    outputs: Sequence[str]  # one that is left out has no name
    device: torch.device
    training: bool  # if False, dropout and batch statistics are off whatever the model says
    run: Callable[[Any, Sequence[Value]], list[Value]]  # a graph among the node's attributes


def op(*names: str, folds: bool = True) -> Callable[[Function], Function]:
    """An op that `folds` gives the same results whenever its inputs are the same."""

    def register(function: Function) -> Function:
        OPS.update(dict.fromkeys(names, function))
        UNFOLDED.update(() if folds else names)
        return function

    return register


def contrib(*names: str) -> Callable[[Function], Function]:
    """Registers an op of ONNX Runtime's."""
    return op(*(f"{CONTRIB}.{name}" for name in names))


def require(condition: Any, unsupported: str) -> None:
    if not condition:
        raise NotImplementedError(f"{unsupported} is not supported")


def one_of(what: str, name: Any, choices: Any) -> None:
    require(name in choices, f"the {what} {name!r}")
