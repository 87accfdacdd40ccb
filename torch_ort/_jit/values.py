"""The kinds of Python value that a recording can tell apart, and make again."""

import enum
import functools
import numbers
import os
import pickle
import random
import sys
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from torch_ort._diagnostics.explain import is_library_file


class Refusal(Exception):
    """Why a call cannot be replayed."""


# Two of one of these types are interchangeable if they are equal. 0.0 and -0.0 are not.
PLAIN = frozenset(
    {types.NoneType, types.EllipsisType, bool, int, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
NUMBERS = numbers.Number, slice  # which their text tells apart
TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
FUNCTIONS = types.FunctionType, types.MethodType, functools.partial
# These stand for themselves: they are neither looked into nor copied.
NAMES = (
    *FUNCTIONS,
    type,
    enum.Enum,
    types.BuiltinFunctionType,
    types.ModuleType,
    torch.Generator,
)
FEW_ELEMENTS = 64
_MOST_HOST_BYTES = 1 << 20
GENERATORS = random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator


class Opaque:
    """An object of ours that a model may hold, and whose changes do not matter to it."""


@functools.lru_cache(maxsize=1024)
def base_of_type(kind: type) -> type | None:
    """The built-in type whose items, together with `vars()`, are an object's whole state."""
    if issubclass(kind, tuple):
        return tuple
    if kind in (list, dict, set, frozenset):
        return kind
    bases = OrderedDict, dict, list, types.SimpleNamespace, object
    base = next(each for each in bases if issubclass(kind, each))
    has_more = kind.__basicsize__ > type("Subclass", (base,), {}).__basicsize__ or kind.__itemsize__
    return None if has_more or has_slots(kind) or not kind.__dictoffset__ else base


def is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    if type(a) in PLAIN or isinstance(a, types.MethodType):
        return bool(a == b)
    return isinstance(a, NUMBERS) and repr(a) == repr(b)


def is_users_file(name: str) -> bool:
    return not is_library_file(name) and "site-packages" not in name and "dist-packages" not in name


def is_users(x: Any) -> bool:
    """Whether a function, a class, a Python module or an object's class comes from no library."""
    if isinstance(x, functools.partial):
        return is_users(x.func)
    module = x if isinstance(x, types.ModuleType) else sys.modules.get(getattr(x, "__module__", ""))
    if module is None or module.__name__ == "__main__":
        return True
    return is_users_file(getattr(module, "__file__", None) or os.__file__)


def stamp_of(x: Any) -> object:
    """It changes with the contents of an array or a cpu tensor, which a recording may have used."""
    if isinstance(x, numpy.ndarray):
        return x.shape, x.dtype, x.tobytes()
    if not x.is_cpu or type(x) not in TENSORS or x.layout != torch.strided or x.is_nested:
        return x.device
    plain = x.detach().resolve_conj().resolve_neg().contiguous()
    return x.shape, x.dtype, plain.as_strided([x.numel()], [1]).view(torch.uint8).numpy().tobytes()


def is_too_large_to_watch(x: Any) -> bool:
    return bool(x.nbytes > _MOST_HOST_BYTES)


class Slots(Mapping[str, Any]):
    """What `vars()` would be for the slots of an object."""

    def __init__(self, owner: Any) -> None:
        members = (item for kind in type(owner).__mro__ for item in vars(kind).items())
        self._owner = owner
        self._names = [name for name, x in members if isinstance(x, types.MemberDescriptorType)]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def has_slots(kind: type) -> bool:
    return any(vars(each).get("__slots__") for each in kind.__mro__)


def state_of_generator(x: Any) -> object:
    """Of one of `GENERATORS`. That of a generator on the device is None, since replays draw too."""
    if isinstance(x, torch.Generator):
        return None if x.device.type == "ort" else x.get_state().numpy().tobytes()
    return object() if isinstance(x, random.SystemRandom) else pickle.dumps(x)
