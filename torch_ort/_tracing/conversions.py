"""Lets `int(n * 0.7)`, `float(n)` and `len(x)` follow a dynamic size.

Python insists that these return plain numbers, so no method of a size can make them symbolic. Nor
can the builtins be replaced, since `int` is also a type that code compares with. So the functions
of a module that needs it get bytecode in which only the calls lead elsewhere.
"""

import contextlib
import dis
import gc
import itertools
import math
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from torch_ort._diagnostics.explain import is_library
from torch_ort._support.thread_patches import replaced

Namespace = dict[str, Any]  # the globals of a module


def _int(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat):
        return args[0] if isinstance(args[0], torch.SymInt) else math.trunc(args[0])
    return int(*args, **kwargs)


def _float(*args: Any) -> Any:
    is_dynamic = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
    return torch.sym_float(args[0]) if is_dynamic else float(*args)


def _len(x: Any) -> Any:
    is_tensor = type(x).__len__ is torch.Tensor.__len__ if isinstance(x, torch.Tensor) else False
    return x.size(0) if is_tensor and x.dim() else len(x)


_SYMBOLIC: dict[str, Any] = {"int": _int, "float": _float, "len": _len}


def _calls(code: CodeType, shadowed: Collection[str]) -> list[tuple[str, int, int]]:
    """The name and the byte range of each instruction that loads one of them in order to call it.
    The lowest bit of its argument says so, from Python 3.11 on."""
    if sys.version_info < (3, 11) or _SYMBOLIC.keys().isdisjoint(code.co_names):
        return []
    steps = list(dis.get_instructions(code))
    return [
        (step.argval, step.offset, after.offset)
        for step, after in itertools.pairwise(steps)
        if step.opname == "LOAD_GLOBAL"
        and step.argval in _SYMBOLIC
        and step.argval not in shadowed
        and step.arg in range(1, 256, 2)
        and after.opname != "LOAD_ATTR"  # as in `int.from_bytes(*arguments)`
    ]


def _loading(index: int, length: int) -> bytes:
    """Instructions of this many bytes that load a constant in order to call it."""
    load = [("EXTENDED_ARG", index >> 8), ("LOAD_CONST", index & 255)]
    null = [("PUSH_NULL", 0)]
    steps = null + load if sys.version_info < (3, 13) else load + null
    steps += [("NOP", 0)] * (length // 2 - len(steps))
    return bytes(byte for name, argument in steps for byte in (dis.opmap[name], argument))


def _redirected(code: CodeType, shadowed: Collection[str]) -> CodeType:
    constants = [_redirected(x, shadowed) if isinstance(x, CodeType) else x for x in code.co_consts]
    text = bytearray(code.co_code)
    for name, start, end in _calls(code, shadowed):
        text[start:end] = _loading(len(constants), end - start)
        constants.append(_SYMBOLIC[name])
    if [*map(id, constants)] == [*map(id, code.co_consts)]:
        return code
    return code.replace(co_code=bytes(text), co_consts=tuple(constants))


def converting_module() -> Namespace | None:
    """That of the user's innermost function that is running, if it calls one of the builtins."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library(frame):
        frame = frame.f_back
    return frame.f_globals if frame and _calls(frame.f_code, frame.f_globals) else None


def _get_attribute(number: Any, name: str) -> Any:
    if name == "__class__":
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == "abc" and caller.f_back:  # for `numbers.Real`
            caller = caller.f_back
        if not is_library(caller):
            return int if type(number) is torch.SymInt else float
    return object.__getattribute__(number, name)


@contextlib.contextmanager
def passing_for_numbers() -> Iterator[None]:
    """Keeps `isinstance(int(n), int)` true in the user's code, which may branch on it.
    `isinstance` falls back on an object's `__class__` attribute."""
    with (
        replaced(torch.SymInt, "__getattribute__", _get_attribute),
        replaced(torch.SymFloat, "__getattribute__", _get_attribute),
    ):
        yield


@contextlib.contextmanager
def symbolic_conversions(module: Namespace) -> Iterator[None]:
    """Other threads run the new bytecode too, which does the same for plain numbers."""
    functions = (x for x in gc.get_referrers(module) if type(x) is FunctionType)
    originals = [(x, x.__code__) for x in functions if x.__globals__ is module]
    try:
        for function, code in originals:
            function.__code__ = _redirected(code, module)
        yield
    finally:
        for function, code in originals:
            function.__code__ = code
