"""Patches that only the calling thread sees, and only inside the `with` block.

Blocks must end in the reverse order of their starts, so the threads that patch share a lock.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def _scope() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether its caller is in this thread, and the block has not ended."""
    thread: int | None = threading.get_ident()
    try:
        yield lambda: threading.get_ident() == thread
    finally:
        thread = None


@contextlib.contextmanager
def _installed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if vars(owner).get(name) is value:  # or else another thread has set it since
            delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


def _switch(applies: Callable[[], bool], new: Any, old: Any) -> Callable[..., Any]:
    """A reference to it may outlive the block, as after `from math import sqrt`."""
    return lambda *args, **kwargs: (new if applies() else old)(*args, **kwargs)


class _Member:
    """A descriptor that stands for one of two attributes of a class."""

    def __init__(self, applies: Callable[[], bool], new: Any, old: Any) -> None:
        self._applies, self._new, self._old = applies, new, old

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        member = self._new if self._applies() else self._old
        return member.__get__(instance, owner) if hasattr(type(member), "__get__") else member


@contextlib.contextmanager
def _replaced_in_module(module: ModuleType, name: str, function: Any) -> Iterator[None]:
    kind, old = type(module), getattr(module, name)
    with _scope() as applies:
        new = _switch(applies, function, vars(module)[name])

        def look_up(self: ModuleType, key: str) -> Any:
            found = kind.__getattribute__(self, key)
            return new if key == name and found is old and applies() else found

        try:
            module.__class__ = type(kind.__name__, (kind,), {"__getattribute__": look_up})
            yield
        finally:
            module.__class__ = kind


@contextlib.contextmanager
def replaced(owner: type | ModuleType, name: str, new: Any) -> Iterator[None]:
    """Replaces `owner.name`, which in a module must be a function. Other threads get the very
    object that they got before, so the guards of their compiled functions still hold."""
    if isinstance(owner, ModuleType):
        with _replaced_in_module(owner, name, new):
            yield
    else:
        old = inspect.getattr_static(owner, name)
        with _scope() as applies, _installed(owner, name, _Member(applies, new, old)):
            yield


@contextlib.contextmanager
def redirected(module: ModuleType, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """For a function that is called by its bare name, as a builtin is. Other threads get a wrapper
    that calls the original."""
    old = getattr(module, name)
    with _scope() as applies, _installed(module, name, _switch(applies, function, old)):
        yield


@contextlib.contextmanager
def replaced_field(kind: type, name: str, value: Any) -> Iterator[None]:
    """Every instance of the class seems to have this value in the field."""
    with _scope() as applies:
        field = property(
            lambda self: value if applies() else vars(self)[name],
            lambda self, given: vars(self).update({name: given}),
        )
        with _installed(kind, name, field):
            yield
