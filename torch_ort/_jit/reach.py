"""Finds the modules and tensors that a function can get at, other than through its arguments."""

import contextlib
import dis
import functools
import itertools
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from torch_ort._jit.values import (
    GENERATORS,
    NAMES,
    PLAIN,
    Opaque,
    Slots,
    has_slots,
    is_same,
    is_users,
    is_users_file,
)

_DEEPEST = 12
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

    If it `is_thorough`, `variables` has all that it met, and `arrays` too.
    """

    def __init__(
        self, roots: Iterable[Any], known: Container[int] = (), is_thorough: bool = False
    ) -> None:
        self.modules: list[tuple[nn.Module, Path]] = []
        self.tensors: list[tuple[Tensor, Path]] = []
        self.generators: list[Any] = []
        self.arrays: list[Any] = []
        self.variables: list[Variable] = []
        self.is_complete = True  # it met no iterator, and nothing too deep or too large
        self._names: set[str] = set()  # that the code which it has met uses
        seen: set[Any] = set()
        waiting = deque[tuple[Any, Path]]((root, ()) for root in roots)
        while waiting:
            x, path = waiting.popleft()
            if isinstance(x, nn.Module):
                self.modules.append((x, path))
            elif isinstance(x, Tensor):
                self.tensors.append((x, path))
            elif isinstance(x, GENERATORS):
                self.generators.append(x)
            elif isinstance(x, numpy.ndarray):
                self.arrays += [x] if is_thorough else []
            elif len(seen) == _MOST_OBJECTS or len(path) == _DEEPEST or is_iterator(x):
                self.is_complete = False
            elif type(x) not in PLAIN and id(x) not in known and self._mark(x) not in seen:
                seen.add(self._mark(x))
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

    def _mark(self, x: Any) -> Any:
        """A Python module is entered again once more code may have named its variables."""
        return (id(x), len(self._names)) if isinstance(x, types.ModuleType) else id(x)

    def _variables(self, x: Any) -> Iterator[Variable]:
        if isinstance(x, types.FunctionType):
            for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    yield Variable(cell, name, cell.cell_contents)
        owner, keys = self._namespace(x)
        if keys is None:
            yield Variable(owner, _LENGTH, len(owner))
            self.is_complete &= len(owner) <= _MOST_ITEMS
            every = list(owner) if isinstance(owner, Mapping) else range(len(owner))
            keys = () if isinstance(owner, set) else every[-_MOST_ITEMS:]
        for key in keys:
            value = dict.get(owner, key, _GONE) if isinstance(owner, dict) else owner[key]
            if value is not _GONE:
                yield Variable(owner, key, value)

    def _namespace(self, x: Any) -> tuple[Any, Iterable[Any] | None]:
        """Where the variables of `x` are, and which of them count. None stands for all."""
        if isinstance(x, types.FunctionType):
            self._names.update(x.__code__.co_names if is_users(x) else ())
            return x.__globals__, _global_names(x.__code__)
        if isinstance(x, types.ModuleType) and is_users(x):
            return vars(x), sorted(self._names & vars(x).keys())
        if isinstance(x, type) and is_users(x):
            has_code = (name for name, y in vars(x).items() if isinstance(y, types.FunctionType))
            return vars(x), [*has_code, *(name for name in vars(x) if not name.startswith("__"))]
        if isinstance(x, list | deque | set | dict):
            return x, None
        if isinstance(x, (*NAMES, Opaque)):
            return None, ()
        if has_slots(type(x)) and is_users(x):
            return Slots(x), None
        return (vars(x), None) if isinstance(getattr(x, "__dict__", None), dict) else (None, ())


def is_iterator(x: Any) -> bool:
    """A file is none, as a logger may have one."""
    return isinstance(x, Iterator) and not hasattr(x, "write")


def _fixed_parts(x: Any) -> list[Any]:
    if isinstance(x, types.MethodType):
        return [x.__self__, x.__func__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, types.FunctionType):
        return [x.__defaults__, x.__kwdefaults__, getattr(x, "__wrapped__", None)]
    if isinstance(x, staticmethod | classmethod):
        return [x.__func__]
    if isinstance(x, property):
        return [x.fget]
    if isinstance(x, type):
        return list(x.__bases__) if is_users(x) else []
    if isinstance(x, tuple):
        return list(x[-_MOST_ITEMS:])
    return [] if isinstance(x, (*NAMES, Opaque)) else [type(x)]


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> Any:
    """A library's globals hold no model of the user's."""
    if not is_users_file(code.co_filename):
        return ()
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    names = (each.argval for each in dis.get_instructions(code) if "_GLOBAL" in each.opname)
    return [*dict.fromkeys([*names, *(name for each in inner for name in _global_names(each))])]
