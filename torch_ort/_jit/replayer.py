"""Decides for each call of a function whether it is replayed, recorded, or just run."""

import contextlib
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torch_ort._diagnostics.explain import note_call, open_reports, user_line
from torch_ort._jit.arguments import Arguments
from torch_ort._jit.reach import Reach
from torch_ort._jit.recording import Draft, Recording, Watch, noting_modules
from torch_ort._jit.state import State
from torch_ort._jit.values import Opaque, Refusal
from torch_ort._native import classes, ops
from torch_ort._private import GLOBAL_MODULE_HOOKS, function_modes

MOST_BYTES = 64 << 20  # in the recordings and drafts of one function
_MOST_SIGNATURES = 1024
_MOST_VARIANTS = 8  # of one signature, for other states of its modules and answers to its reads
_MOST_STATES = 4
# A signature is no longer watched once its ordinary calls add up to this, and a refusal counts more
# than a call that was merely new. It gets another try after a pause, which doubles each time.
_MOST_STRIKES, _STRIKES_OF_A_REFUSAL, _FIRST_PAUSE = 16, 8, 32

_NEW = "it was being recorded"
_SEEN = "a hook, a mode, a transform or another recording must see each op"
_UNSTEADY = "its modules, its tensors or the values that it reads keep changing"
_signature_of = classes.Recording.signature_of


@dataclass
class _Signature:
    recordings: list[Recording] = field(default_factory=list)  # the last one that fitted is first
    drafts: dict[tuple[State, int], Draft] = field(default_factory=dict)  # by state and answers
    bytes: int = 0
    strikes: int = 0
    pauses: int = 0
    calls_to_skip: int = 0
    why_not: str = ""
    differing_step: int = -1


class Replayer(Opaque):
    """If `is_unasked`, the user has not agreed to the contract of `jit`. Then every variable that
    the function can reach is guarded, a user's hook forbids a replay, and nothing warns."""

    def __init__(self, function: Callable[..., Any], name: str, is_unasked: bool = False) -> None:
        self._function, self._name, self._is_unasked = function, name, is_unasked
        self._lock = threading.RLock()
        self._signatures = OrderedDict[Any, _Signature]()
        self._states: dict[tuple[int, ...], list[State]] = {}  # by the ids of their roots
        # The modules that have run, but that a search from the function does not find.
        self._strays = weakref.WeakValueDictionary[int, nn.Module]()
        self._last_refusal = ""
        self._warned: set[str] = set()

    def __reduce__(self) -> Any:
        return Replayer, (self._function, self._name, self._is_unasked)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._function(*positional, **named)
        try:
            arguments = Arguments(positional, named)
        except Refusal as refusal:
            self._report(str(refusal))
            return self._function(*positional, **named)
        modes = function_modes()
        layouts = (
            modes is not None and not any(GLOBAL_MODULE_HOOKS) and _signature_of(arguments.tensors)
        )
        if not layouts:
            note_call(self._name, _SEEN)
            return self._function(*positional, **named)
        key = layouts, modes, arguments.structure
        signature = self._signatures.get(key)
        for recording in signature.recordings if signature else ():
            if recording.state.change() or not recording.has_its_variables():
                continue
            if (tensors := recording.replay(arguments.tensors)) is not None:
                self._note_replay(key, signature, recording)
                return recording.fill(tensors, arguments.objects)
        return self._run(self._signature(key), arguments, positional, named)

    def _note_replay(self, key: Any, signature: Any, recording: Recording) -> None:
        with contextlib.suppress(KeyError):  # another thread has dropped it
            self._signatures.move_to_end(key)
        if signature.strikes:
            signature.strikes -= 1
        if signature.recordings and signature.recordings[0] is not recording:
            signature.recordings = [
                recording,
                *(x for x in signature.recordings if x is not recording),
            ]
        if open_reports:
            note_call(self._name, "")

    def _signature(self, key: Any) -> _Signature:
        with self._lock:
            signature = self._signatures.pop(key, None) or _Signature()
            self._signatures[key] = signature
            return signature

    def _run(self, signature: _Signature, arguments: Arguments, positional: Any, named: Any) -> Any:
        if signature.calls_to_skip:
            signature.calls_to_skip -= 1
            note_call(self._name, signature.why_not)
            return self._function(*positional, **named)
        roots, is_first = [self._function, *arguments.code], not self._states
        state, may_agree = self._state(roots), bool(signature.drafts)
        try:
            if state.refusal:
                raise Refusal(state.refusal)
            if self._is_unasked and state.has_own_hooks:
                raise Refusal("a module has a hook")
            searched = roots if may_agree else []
            watch = Watch(arguments, state, searched, self._is_unasked, signature.differing_step)
        except Refusal as refusal:
            self._strike(signature, str(refusal))
            return self._function(*positional, **named)
        called = weakref.WeakValueDictionary[int, nn.Module]()
        with noting_modules(called) if is_first or may_agree else contextlib.nullcontext():
            try:
                result = self._function(*positional, **named)
            finally:
                watch.stop()
        strays = {number: x for number, x in called.items() if number not in state.ids}
        self._strays.update(strays)
        why_not = ""
        try:
            if kind := arguments.changed_type(Arguments(positional, named)):
                raise Refusal(f"it changed a {kind} among its arguments")
            draft = watch.draft(result)
            change = state.change()
            if change or strays or not may_agree:
                # A first call may set something up, and the next can still agree with it.
                key = self._state(roots), draft.native.answers()
                signature.drafts[key] = draft
                why_not = f"it changed `{change}`" if change else ""
            else:
                self._compare(signature, watch, state, draft)
            watch.watch_results()
        except Refusal as refusal:
            why_not = str(refusal)
        self._count_bytes(signature)
        self._strike(signature, why_not)
        return result

    def _compare(self, signature: _Signature, watch: Watch, state: State, draft: Draft) -> None:
        key = state, draft.native.answers()
        earlier, signature.drafts[key] = signature.drafts.get(key), draft
        if earlier is None:
            return
        step = draft.native.difference(earlier.native)
        if step >= 0:
            line, signature.differing_step = watch.watched_line(), step
            raise Refusal(
                "two calls differ in their ops, their numbers or the data that they load"
                + (f", at {line}" if line else "")
            )
        if not draft.template.is_like(earlier.template):
            raise Refusal("two calls differ in the Python values that they return")
        recording = watch.recording(draft, earlier)
        kept = [x for x in signature.recordings if x.has_its_variables()]
        signature.recordings = [recording, *kept][:_MOST_VARIANTS]

    def _state(self, roots: list[Any]) -> State:
        """That of the modules which the function can call, as they are now."""
        with self._lock:
            found = [*(x for x, _ in Reach(roots).modules), *self._strays.values()]
            modules = {id(x): x for x in found}
            states = self._states.get(tuple(modules), [])
            state = next((each for each in states if not each.change()), None)
            if state is None:
                forget = weakref.WeakMethod(self._forget)
                state = State([*modules.values()], lambda _: (x := forget()) and x())
                # The others must not keep replaced weights alive.
                kept = [x for x in states if state.ids.issuperset(map(id, x.tensors))]
                self._states[tuple(modules)] = [state, *kept][:_MOST_STATES]
                self._drop_other_states()
            return state

    def _drop_other_states(self) -> None:
        while len(self._states) > _MOST_SIGNATURES:
            del self._states[next(iter(self._states))]
        states = {state for each in list(self._states.values()) for state in each}
        for signature in list(self._signatures.values()):
            signature.recordings = [x for x in signature.recordings if x.state in states]
            drafts = list(signature.drafts.items())
            signature.drafts = {key: draft for key, draft in drafts if key[0] in states}

    def _forget(self) -> None:
        """Drops what belongs to a module that has died. The garbage collector may call this."""
        alive = {
            key: states
            for key, states in list(self._states.items())
            if all(root() is not None for root in states[0].roots)
        }
        self._states = alive
        self._drop_other_states()

    def _count_bytes(self, signature: _Signature) -> None:
        with self._lock:
            signature.drafts = dict(list(signature.drafts.items())[-_MOST_VARIANTS:])
            signature.bytes = sum(x.bytes for x in signature.recordings) + sum(
                x.native.bytes() for x in list(signature.drafts.values())
            )
            total = sum(x.bytes for x in list(self._signatures.values()))
            while total > MOST_BYTES or len(self._signatures) > _MOST_SIGNATURES:
                total -= self._signatures.popitem(last=False)[1].bytes

    def _strike(self, signature: _Signature, why_not: str) -> None:
        signature.strikes += _STRIKES_OF_A_REFUSAL if why_not else 1
        if signature.strikes < _MOST_STRIKES:
            self._report(why_not)
            return
        signature.why_not, signature.strikes = why_not or _UNSTEADY, 0
        self._report(signature.why_not, is_final=True)
        signature.drafts, signature.recordings = {}, signature.recordings if why_not else []
        signature.calls_to_skip = _FIRST_PAUSE << signature.pauses
        signature.pauses += 1

    def _report(self, why_not: str, is_final: bool = False) -> None:
        """One refusal may be due to the setting up that a first call does, so two are awaited."""
        note_call(self._name, why_not or _NEW)
        is_repeated, self._last_refusal = why_not == self._last_refusal, why_not
        if self._is_unasked or not (is_final or (why_not and is_repeated)):
            return
        message = f"torch_ort.jit cannot replay {self._name}, called at {user_line()}: {why_not}"
        if ops.is_strict():
            raise RuntimeError(f"{message}; TORCH_ORT_STRICT=1 forbids running it as it is")
        if why_not not in self._warned:
            self._warned.add(why_not)
            warnings.warn(f"{message}. It runs as it would without jit.", stacklevel=2)
