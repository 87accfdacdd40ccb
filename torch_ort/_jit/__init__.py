"""`torch_ort.jit`. The recordings themselves are in backend/replay/."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from torch_ort._jit.replayer import Replayer
from torch_ort._jit.twins import is_twin, twin_of

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function_or_module: Function) -> Function:
    """Makes a function or a module on the "ort" device run without its Python.

    The first two calls with the same sizes, dtypes and plain arguments are ordinary calls. Later
    ones replay what those did, so they do not see a Python variable that has changed since, unless
    it belongs to a module. A module comes back as one that shares the original's state and names.
    """
    target: Any = function_or_module
    if isinstance(target, nn.Module):
        return cast(Function, target if is_twin(target) else _jit_module(target))
    if isinstance(target, type) or not callable(target):
        raise TypeError(f"jit takes a function or a module, but got {target!r:.80}")
    name = getattr(target, "__qualname__", type(target).__name__)
    return cast(Function, _replaying(target, target, name))


def _replaying(function: Callable[..., Any], like: Any, name: str) -> Callable[..., Any]:
    """A plain function, so that it can be a method."""
    replayer = Replayer(function, name)

    @functools.wraps(like, updated=())
    def call(*positional: Any, **named: Any) -> Any:
        return replayer(*positional, **named)

    return call


def _jit_module(module: nn.Module) -> nn.Module:
    def forward(*positional: Any, **named: Any) -> Any:
        return module.forward(*positional, **named)

    return twin_of(module, _replaying(forward, module.forward, type(module).__name__), jit)
