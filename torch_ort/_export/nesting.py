"""Finds the tensors in arguments and results: in containers, and in objects such as a cache."""

import copy
import dataclasses
import types
from collections.abc import (
    Callable,
    ItemsView,
    Iterator,
    KeysView,
    Mapping,
    MappingView,
    ValuesView,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ort._integrations import caches
from torch_ort._private import container_kind

Path = tuple[str, ...]
# What these hold is part of the code, and no value that is passed.
_CODE = type, types.ModuleType, types.FunctionType, types.MethodType, torch.nn.Module
# What these hold belongs to the tracer.
_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool


class Leaf(NamedTuple):
    path: Path
    tensor: Tensor
    is_hidden: bool  # in an object that PyTorch's own flattening does not look into


class _Parts(NamedTuple):
    items: list[tuple[str, Any]]
    assemble: Callable[[list[Any]], Any]
    is_hidden: bool


def _key(entry: Any) -> str:
    return str(getattr(entry, dataclasses.fields(entry)[0].name))


def _attributes(x: Any) -> dict[str, Any]:
    slots = (name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ()))
    names = [*getattr(x, "__dict__", ()), *(name for name in slots if not name.startswith("__"))]
    if dataclasses.is_dataclass(x):
        names = [*(field.name for field in dataclasses.fields(x)), *names]
    return {
        name: getattr(x, name) for name in names if hasattr(x, name) and caches.is_state(x, name)
    }


def _parts(x: Any) -> _Parts | None:
    if isinstance(x, (Tensor, *_CODE, *_NUMBERS)):
        return None
    if (kind := container_kind(x)) is not None:
        children, context = kind.flatten_fn(x)
        keyed = kind.flatten_with_keys_fn
        keys = [_key(key) for key, _ in keyed(x)[0]] if keyed else map(str, range(len(children)))
        items = list(zip(keys, children, strict=True))
        return _Parts(items, lambda new: kind.unflatten_fn(new, context), False)
    if isinstance(x, tuple | set | frozenset | KeysView | ValuesView | ItemsView):
        container = list if isinstance(x, MappingView) else type(x)
        return _Parts([(str(i), each) for i, each in enumerate(x)], container, True)
    is_indexed = isinstance(x, Mapping | list)
    entries = dict(enumerate(x) if isinstance(x, list) else x) if is_indexed else _attributes(x)

    def assemble(values: list[Any]) -> Any:
        twin = copy.copy(x)
        put: Any = type(x).__setitem__ if is_indexed else object.__setattr__
        for key, value in zip(entries, values, strict=True):
            put(twin, key, value)
        return twin

    return _Parts([(str(key), each) for key, each in entries.items()], assemble, True)


def leaves(x: Any, path: Path = (), is_hidden: bool = False, above: Any = ()) -> Iterator[Leaf]:
    if isinstance(x, Tensor):
        yield Leaf(path, x, is_hidden)
    elif isinstance(x, Iterator) and not is_hidden:
        raise TypeError(f"the tensors in a {type(x).__name__} cannot be found; make it a list")
    elif id(x) not in above and (parts := _parts(x)):
        for key, each in parts.items:
            yield from leaves(each, (*path, key), is_hidden or parts.is_hidden, (*above, id(x)))


def rebuilt(x: Any, tensors: Iterator[Tensor], above: Any = ()) -> Any:
    """A copy with other tensors in the place of its leaves, which a call is free to change."""
    if isinstance(x, Tensor):
        return next(tensors)
    parts = None if id(x) in above else _parts(x)
    if parts is None:
        return x
    values = [rebuilt(each, tensors, (*above, id(x))) for _, each in parts.items]
    is_same = all(new is old for new, (_, old) in zip(values, parts.items, strict=True))
    if is_same and parts.is_hidden and not caches.is_cache(x):
        return x
    twin = parts.assemble(values)
    caches.count_entries(twin, x)
    return twin
