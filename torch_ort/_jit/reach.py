"""Finds the modules and tensors that a function can get at, other than through its arguments."""

import contextlib
import dis
import functools
import itertools
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from torch_ort._jit.values import NAMES, PLAIN, Opaque, is_same, is_users, is_users_file

_DEEPEST = 8
_MOST_OBJECTS = 4096
_MOST_ITEMS = 1024  # of one container, from its end
_GONE, _LENGTH = object(), "len()"


class Variable(NamedTuple):
    """A global, a closure's cell, an attribute, an item or a length, with the value that it had."""

    owner: Any
    key: Any
    value: Any

    def holds(self) -> bool:
        owner, key, value = self
        try:
            if key is _LENGTH:
                return bool(len(owner) == value)
            now = owner.cell_contents if isinstance(owner, types.CellType) else owner[key]
        except (LookupError, ValueError):
            return False
        return now is value or is_same(now, value)


Path = tuple[Variable, ...]


class Reach:
    """Each module and tensor comes with the variables that lead to it. The search does not enter
    modules, nor the objects whose ids are `known`.

    If it `is_thorough`, it also enters the user's classes and Python modules, and `variables` has
    all that it met.
    """

    def __init__(
        self, roots: Iterable[Any], known: Container[int] = (), is_thorough: bool = False
    ) -> None:
        self.modules: list[tuple[nn.Module, Path]] = []
        self.tensors: list[tuple[Tensor, Path]] = []
        self.arrays: list[Any] = []
        self.variables: list[Variable] = []
        self.is_complete = True
        self._is_thorough = is_thorough
        seen: set[int] = set()
        waiting = deque[tuple[Any, Path]]((root, ()) for root in roots)
        while waiting:
            x, path = waiting.popleft()
            if isinstance(x, nn.Module):
                self.modules.append((x, path))
            elif isinstance(x, Tensor):
                self.tensors.append((x, path))
            elif isinstance(x, numpy.ndarray):
                self.arrays += [x] if is_thorough else []
            elif len(seen) == _MOST_OBJECTS or len(path) == _DEEPEST:
                self.is_complete = False
            elif type(x) not in PLAIN and id(x) not in seen and id(x) not in known:
                seen.add(id(x))
                variables = list(self._variables(x))
                self.variables += variables if is_thorough else []
                waiting += ((part, path) for part in _fixed_parts(x))
                waiting += ((y.value, (*path, y)) for y in variables if type(y.value) not in PLAIN)

    def new_tensor_name(self, earlier: "Reach") -> str | None:
        """The variable of a tensor that `earlier` did not find there."""

        def place(x: Tensor, path: Path) -> Any:
            return id(x), *((id(each.owner), repr(each.key)) for each in path)

        found = set(itertools.starmap(place, earlier.tensors))
        new = (path for x, path in self.tensors if place(x, path) not in found)
        return next((".".join(str(each.key) for each in path) for path in new), None)

    def _variables(self, x: Any) -> Iterator[Variable]:
        owner: Any = x
        if isinstance(x, types.FunctionType):
            for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    yield Variable(cell, name, cell.cell_contents)
            owner, keys = x.__globals__, _global_names(x.__code__)
        elif isinstance(x, list | deque | set):
            yield Variable(x, _LENGTH, len(x))
            keys = () if isinstance(x, set) else range(len(x))[-_MOST_ITEMS:]
        elif isinstance(x, type | types.ModuleType) and self._is_thorough and is_users(x):
            owner = vars(x)
            keys = [name for name in owner if not name.startswith("__")]
        elif isinstance(x, (*NAMES, Opaque)):
            return
        elif isinstance(owner := x if isinstance(x, dict) else getattr(x, "__dict__", None), dict):
            yield Variable(owner, _LENGTH, len(owner))
            keys = list(dict.keys(owner))[-_MOST_ITEMS:]
        else:
            return
        for key in keys:
            value = dict.get(owner, key, _GONE) if isinstance(owner, dict) else owner[key]
            if value is not _GONE:
                yield Variable(owner, key, value)


def _fixed_parts(x: Any) -> list[Any]:
    if isinstance(x, types.MethodType):
        return [x.__self__, x.__func__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, types.FunctionType):
        return [x.__defaults__, x.__kwdefaults__, getattr(x, "__wrapped__", None)]
    return list(x[-_MOST_ITEMS:]) if isinstance(x, tuple) else []


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> Any:
    """A library's globals hold no model of the user's."""
    if not is_users_file(code.co_filename):
        return ()
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    names = (each.argval for each in dis.get_instructions(code) if "_GLOBAL" in each.opname)
    return [*dict.fromkeys([*names, *(name for each in inner for name in _global_names(each))])]
