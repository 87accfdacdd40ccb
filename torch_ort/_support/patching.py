"""Changes another library's functions, whether it is imported before us or after."""

import functools
import importlib.abc
import importlib.machinery
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


def _changed(owner: Any, name: str, how: str) -> RuntimeError:
    place = owner.__name__ if isinstance(owner, ModuleType) else repr(owner)
    return RuntimeError(
        f"torch_ort has to adapt `{name}` of {place}, which {how} in the installed version. "
        "Install another version of that library, or a newer torch_ort."
    )


def target(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _changed(owner, name, "is missing")
    return getattr(owner, name)


def _stands_in_for(wrapper: Callable[..., Any], old: Callable[..., Any]) -> bool:
    """Whether the wrapper's parameters after its first are those of the old function. One that is
    positional only may have any name, and `**keywords` stands for all the rest."""
    ours = [*inspect.signature(wrapper).parameters.values()][1:]
    theirs = [*inspect.signature(old).parameters.values()]
    if ours and ours[-1].kind is ours[-1].VAR_KEYWORD:
        ours.pop()
        theirs = theirs[: len(ours)]
    return len(ours) == len(theirs) and all(
        a.kind is a.POSITIONAL_ONLY or a.name == b.name for a, b in zip(ours, theirs, strict=True)
    )


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by the decorated one, which gets the old one as its first argument.

    It raises if that function is missing or has other parameters. Without the patch, a library
    could go on with a wrong device, or with ranks that train apart.
    """

    def replace(wrapper: Callable[..., Any]) -> None:
        old = target(owner, name)
        if not _stands_in_for(wrapper, old):
            raise _changed(owner, name, f"takes {inspect.signature(old)}")
        setattr(owner, name, functools.wraps(old)(lambda *a, **k: wrapper(old, *a, **k)))

    return replace


_waiting: dict[str, list[Patch]] = {}


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for patch in _waiting[self.name]:
            patch(module)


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
        _waiting.setdefault(name, []).append(patch)
