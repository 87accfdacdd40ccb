"""One ordinary call that is watched, and the recording that two such calls lead to."""

import contextlib
import gc
import pickle
import random
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torch_ort._jit.arguments import Arguments
from torch_ort._jit.reach import Reach, Variable
from torch_ort._jit.results import Template
from torch_ort._jit.state import State
from torch_ort._jit.values import Refusal, is_too_large_to_watch, stamp_of, state_of_generator
from torch_ort._native import classes
from torch_ort._private import gradient_hooks


@dataclass(frozen=True)
class Draft:
    """What one call did. The next call must agree with it."""

    native: Any
    template: Template


class Recording:
    def __init__(self, draft: Draft, state: State, reach: Reach, uses: list[bool]) -> None:
        used = [each for each, is_used in zip(reach.tensors, uses, strict=True) if is_used]
        paths = (path for _, path in [*reach.modules, *used])
        self._variables = reach.variables or [each for path in paths for each in path]
        self._stamps = _stamps_of(reach)
        self.state, self.bytes = state, draft.native.bytes()
        self.replay, self.fill = draft.native.replay, draft.template.fill

    def has_its_variables(self) -> bool:
        """Whether the function would still find the modules and tensors that it used."""
        return all(map(Variable.holds, self._variables)) and (
            not self._stamps or all(stamp_of(x) == stamp for x, stamp in self._stamps)
        )


def _states_of(generators: list[Any]) -> Any:
    """Also those of the global generators."""
    states = map(state_of_generator, [torch.default_generator, *generators])
    return random.getstate(), pickle.dumps(numpy.random.get_state(legacy=False)), *states


def _on_host(reach: Reach) -> list[Any]:
    return [*reach.arrays, *(x for x, _ in reach.tensors if x.is_cpu)]


def _stamps_of(reach: Reach) -> list[tuple[Any, object]]:
    return [(x, stamp_of(x)) for x in _on_host(reach) if not is_too_large_to_watch(x)]


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from C++, or from a backward function of the user's
        raise Refusal(str(error).partition("\n")[0]) from None


@contextlib.contextmanager
def noting_modules(found: "weakref.WeakValueDictionary[int, nn.Module]") -> Iterator[None]:
    """Adds each module that this thread calls, as long as it lives."""
    thread = threading.get_ident()

    def note(module: nn.Module, _arguments: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            found[id(module)] = module

    with register_module_forward_pre_hook(note):
        yield


class Watch:
    """Captures the ops of a call. If the call may lead to a recording, then `roots` are the
    function and its like, and all else that the call could change is noted too."""

    def __init__(
        self, arguments: Arguments, state: State, roots: list[Any], is_thorough: bool, step: int
    ) -> None:
        self._arguments, self._state, self._roots = arguments, state, roots
        self._is_thorough = is_thorough
        known: list[Tensor] = []
        if roots:
            self._reach = self._search()
            self._draws, self._stamps = _states_of(self._reach.generators), _stamps_of(self._reach)
            known = [*state.tensors, *(x for x, _ in self._reach.tensors)]
            self._trained = [x for x in (*arguments.tensors, *known) if x.requires_grad]
            self._hooks = list(map(gradient_hooks, self._trained))
        with _as_refusal():
            self._recorder = classes.Recorder(arguments.tensors, known, step)

    def stop(self) -> None:
        self._recorder.stop()

    def watched_line(self) -> str:
        return str(self._recorder.watched_line())

    def draft(self, result: Any) -> Draft:
        template = Template()
        tensors = template.take_apart(result, self._arguments.objects, self._state.ids)
        old = self._state.ids | set(map(id, self._arguments.tensors))
        if any(vars(x) and id(x) not in old for x in tensors):
            raise Refusal("a tensor among its results has attributes")
        with _as_refusal():
            return Draft(self._recorder.finish(tensors), template)

    def recording(self, draft: Draft, earlier: Draft) -> Recording:
        if self._draws != _states_of(self._reach.generators):
            raise Refusal("random numbers were drawn on the host")
        if name := self._search().new_tensor_name(self._reach):
            raise Refusal(f"it stored a tensor in `{name}`")
        if changed := next((x for x in self._reach.variables if not x.holds()), None):
            raise Refusal(f"it changed `{changed.key}`")
        if any(stamp_of(x) != stamp for x, stamp in self._stamps):
            raise Refusal("it changed a cpu tensor or an array")
        is_all_watched = self._reach.is_complete and len(self._stamps) == len(_on_host(self._reach))
        if self._is_thorough and not is_all_watched:
            raise Refusal("it can reach an iterator, or more data than can be watched")
        if self._hooks != list(map(gradient_hooks, self._trained)):
            raise Refusal("a backward hook was registered inside the call")
        if self._recorder.has_survivors():
            gc.collect()  # they may be garbage
        if self._recorder.has_survivors():
            raise Refusal("it stored a tensor that it does not return")
        with _as_refusal():
            self._recorder.complete(earlier.native)
        uses = self._recorder.uses([x for x, _ in self._reach.tensors])
        return Recording(draft, self._state, self._reach, uses)

    def watch_results(self) -> None:
        self._recorder.watch_results()

    def _search(self) -> Reach:
        return Reach([*self._roots, *self._state.code.values()], self._state.ids, self._is_thorough)
