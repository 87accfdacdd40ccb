"""A twin of a module shares its dictionary and follows its class, but has its own `forward`."""

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from torch import nn


@dataclass
class _Own:
    """What a twin does not share."""

    original: Any
    forward: Callable[..., Any]
    make: Callable[[Any], Any]  # another twin, of a copy of the original


_own: dict[int, _Own] = {}  # by the twin's id; slots would forbid a change of class
_set_class = vars(object)["__class__"].__set__


class _Forward:
    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind

    def __get__(self, twin: Any, _kind: Any = None) -> Any:
        return self._kind.forward if twin is None else _own[id(twin)].forward

    def __set__(self, twin: Any, function: Any) -> None:
        _own[id(twin)].forward = function


def _change_class(twin: Any, kind: type) -> None:
    """As lazy modules and parametrizations do."""
    _own[id(twin)].original.__class__ = kind
    _set_class(twin, _twin_class(kind))


def _copy(twin: Any, memo: Any) -> Any:
    own = _own[id(twin)]
    return own.make(copy.deepcopy(own.original, memo))


@functools.lru_cache(maxsize=256)
def _twin_class(kind: Any) -> Any:
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__class__": property(lambda twin: type(_own[id(twin)].original), _change_class),
        "__new__": lambda _twin_class, /, *positional, **named: kind(*positional, **named),
        "__getattr__": lambda twin, name: getattr(_own[id(twin)].original, name),
        "__reduce_ex__": lambda twin, _: (_own[id(twin)].make, (_own[id(twin)].original,)),
        "__deepcopy__": _copy,
        "forward": _Forward(kind),
    }
    return cast(Any, type(kind))(kind.__name__, (kind,), members)


def is_twin(module: nn.Module) -> bool:
    return id(module) in _own


def twin_of(module: Any, forward: Callable[..., Any], make: Callable[[Any], Any]) -> nn.Module:
    twin: nn.Module = object.__new__(_twin_class(module.__class__))
    _own[id(twin)] = _Own(module, forward, make)
    weakref.finalize(twin, _own.pop, id(twin)).atexit = False
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
