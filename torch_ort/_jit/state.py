"""Tells in microseconds whether anything about some modules has changed."""

import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
from torch import Tensor, nn

from torch_ort._jit.reach import is_iterator
from torch_ort._jit.values import (
    FUNCTIONS,
    GENERATORS,
    NAMES,
    PLAIN,
    Opaque,
    Slots,
    has_slots,
    is_same,
    is_too_large_to_watch,
    is_users,
    stamp_of,
)
from torch_ort._private import IDLE_MODULE_STATE, dict_version, hooks_of

# How many objects other than modules and containers may lie between a module and what is watched.
_DEEPEST = 3
_MOST_ITEMS = 4096  # of a container that is looked into


class State:
    """The attributes, weights, children and hooks of modules, and the objects that they hold, such
    as a configuration. It does not keep the `roots` alive, and calls `on_death` when one dies."""

    def __init__(self, roots: Sequence[nn.Module], on_death: Callable[[Any], object]) -> None:
        self.roots = [weakref.ref(root, on_death) for root in roots]
        self.ids: set[int] = set()  # of all that is watched
        self.tensors: list[Tensor] = []
        self.code: dict[int, Any] = {}  # their classes, functions, generators and iterators
        self.refusal = ""  # why these modules cannot be guarded
        self.has_own_hooks = False
        self._classes: list[tuple[weakref.ref[nn.Module], type]] = []
        self._names: dict[int, str] = {}
        self._dicts: list[dict[Any, Any]] = []
        self._empties: list[Any] = []  # most containers are, and that is the quickest to check
        self._sequences: list[Any] = []
        self._on_host: list[Any] = []  # arrays and cpu tensors
        for root in roots:
            self._add(root, type(root).__name__, 0)
        self._stamps = list(map(stamp_of, self._on_host))
        self._versions = list(map(dict_version, self._dicts))
        self._contents = [dict.copy(x) if len(x) <= _MOST_ITEMS else None for x in self._dicts]
        self._lengths = list(map(len, self._sequences))
        self._items = list(itertools.chain.from_iterable(self._sequences))

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions and (name := self._changed_dict(versions)):
            return name
        for module, kind in self._classes:
            if type(module()) is not kind:
                return kind.__name__
        if any(self._empties):
            return self._names[id(next(filter(None, self._empties), self._empties[0]))]
        if self._sequences and (name := self._changed_sequence()):
            return name
        for x, stamp in zip(self._on_host, self._stamps, strict=True):
            if stamp_of(x) != stamp:
                return self._names[id(x)]
        return None

    def _changed_dict(self, versions: list[int]) -> str | None:
        """A dict that was changed and changed back, as by `train()` and `eval()`, is as it was."""
        for now, before, a, b in zip(
            self._dicts, self._contents, versions, self._versions, strict=True
        ):
            if a == b:
                continue
            if before is None:
                return self._names[id(now)]
            for new, old in itertools.zip_longest(list(dict.items(now)), before.items()):
                if not is_same(new, old):
                    return f"{self._names[id(now)]}.{(new or old)[0]}"
        self._versions = versions
        return None

    def _changed_sequence(self) -> str | None:
        if list(map(len, self._sequences)) == self._lengths and all(
            map(operator.is_, itertools.chain.from_iterable(self._sequences), self._items)
        ):
            return None
        before = iter(self._items)
        for now, length in zip(self._sequences, self._lengths, strict=True):
            if not is_same(tuple(now), tuple(itertools.islice(before, length))):
                return self._names[id(now)]
        return None

    def _add(self, x: Any, name: str, depth: int) -> None:
        if type(x) in PLAIN or id(x) in self.ids or isinstance(x, Opaque):
            return
        if isinstance(x, (*FUNCTIONS, *GENERATORS, type)) or is_iterator(x):
            self.code[id(x)] = x
        elif isinstance(x, NAMES):
            return
        elif isinstance(x, nn.Module):
            self._add_module(x, name)
        elif isinstance(x, Tensor):
            self._note(x, name)
            self.tensors.append(x)
            self._add(vars(x), name, depth)  # a subclass keeps there the tensors that ops see
            if x.is_cpu:
                self._add_on_host(x, name)
        elif isinstance(x, numpy.ndarray):
            self._note(x, name)
            self._add_on_host(x, name)
        elif isinstance(x, dict | list | tuple | set | deque):
            self._add_container(x, name, depth)
        elif depth < _DEEPEST:
            self._add_object(x, name, depth + 1)

    def _add_on_host(self, x: Any, name: str) -> None:
        if is_too_large_to_watch(x):
            self.refusal = f"`{name}` is large, and is not on the ort device"
        else:
            self._on_host.append(x)

    def _add_object(self, x: Any, name: str, depth: int) -> None:
        self._note(x, name)
        self.code[id(type(x))] = type(x)
        if isinstance(getattr(x, "__dict__", None), dict):
            self._add(vars(x), name, depth)
        if has_slots(type(x)) and is_users(x):
            slots = Slots(x)
            self._sequences.append(values := slots.values())
            self._note(values, name)
            self._add_items(slots.items(), name, depth)

    def _add_module(self, module: nn.Module, name: str) -> None:
        self._note(module, name)
        self._classes.append((weakref.ref(module), type(module)))
        if isinstance(module, nn.parallel.DistributedDataParallel):
            self.refusal = "DistributedDataParallel must run; wrap the jitted module in it"
        self._add(getattr(type(module), "forward", None), name, 0)
        self.has_own_hooks |= any(map(is_users, hooks_of(module)))
        self.code[id(type(module))] = type(module)
        attributes = vars(module)
        if id(attributes) not in self.ids:
            self._note(attributes, name)
            self._dicts.append(attributes)
            items = (item for item in attributes.items() if item[0] not in IDLE_MODULE_STATE)
            self._add_items(items, name, 0)

    def _add_container(self, x: Any, name: str, depth: int) -> None:
        if not isinstance(x, tuple):
            self._note(x, name)
            watched = self._dicts if isinstance(x, dict) else self._sequences
            if isinstance(x, dict) or len(x) <= _MOST_ITEMS:
                (watched if x else self._empties).append(x)
        if 0 < len(x) <= _MOST_ITEMS:
            self._add_items(dict.items(x) if isinstance(x, dict) else enumerate(x), name, depth)

    def _add_items(self, items: Iterable[tuple[Any, Any]], name: str, depth: int) -> None:
        for key, value in list(items):
            if type(value) not in PLAIN:
                self._add(value, name if key == "_modules" else f"{name}.{key}", depth)

    def _note(self, x: Any, name: str) -> None:
        self.ids.add(id(x))
        self._names[id(x)] = name
