"""Changes another library's functions, whether it is imported before us or after."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by the decorated one, which gets the old one as its first argument.

    A version of the library without that function is left alone, so that it can still be imported.
    """

    def replace(wrapper: Callable[..., Any]) -> None:
        if old := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(old)(lambda *a, **k: wrapper(old, *a, **k)))

    return replace


_waiting: dict[str, Patch] = {}


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _waiting[self.name](module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is None or spec.origin is None:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())


def after_import(name: str, patch: Patch) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        _waiting[name] = patch
