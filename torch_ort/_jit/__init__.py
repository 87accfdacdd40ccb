"""`torch_ort.jit`. The recordings themselves are in backend/replay/."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from torch_ort._jit.replayer import Replayer

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function_or_module: Function) -> Function:
    """Makes a function or a module on the "ort" device run without its Python.

    The first two calls with the same sizes, dtypes and plain arguments are ordinary calls. Later
    ones replay what those did, so they do not see a Python variable that has changed since, unless
    it belongs to a module. A module comes back as one that shares the original's state and names.
    """
    target: Any = function_or_module
    if isinstance(target, nn.Module):
        return cast(Function, _jit_module(target))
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


class _Forward:
    """Keeps a jitted module's `forward` out of the dictionary that it shares with the original."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind

    def __get__(self, module: Any, _kind: Any = None) -> Any:
        return self._kind.forward if module is None else module._jit_forward

    def __set__(self, module: Any, function: Any) -> None:
        object.__setattr__(module, "_jit_forward", function)


@functools.lru_cache(maxsize=256)
def _jitted_class(kind: type[nn.Module]) -> Any:
    members = {
        "__slots__": ("_jit_forward", "_jit_original"),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__reduce_ex__": lambda self, _protocol: (jit, (self._jit_original,)),
        "__deepcopy__": lambda self, memo: jit(copy.deepcopy(self._jit_original, memo)),
        "forward": _Forward(kind),
    }
    return cast(Any, type(kind))(kind.__name__, (kind,), members)


def _jit_module(module: nn.Module) -> nn.Module:
    if isinstance(vars(type(module)).get("forward"), _Forward):
        return module

    def forward(*positional: Any, **named: Any) -> Any:
        return module.forward(*positional, **named)

    kind: Any = type(module)
    jitted: nn.Module = object.__new__(_jitted_class(kind))
    object.__setattr__(jitted, "__dict__", vars(module))
    object.__setattr__(jitted, "_jit_original", module)
    object.__setattr__(
        jitted, "forward", _replaying(forward, module.forward, type(module).__name__)
    )
    return jitted
