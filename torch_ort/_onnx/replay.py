"""Records the calls of PyTorch that a run of a model makes, to make them again without the model.

That is right for a run in which no tensor was read, and for tensors with the same sizes and types.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torch_ort._onnx.interpreter import FAULTS, blamed
from torch_ort._private import tree_leaves, tree_map_only


@dataclass(frozen=True)
class _Slot:
    index: int


def _slots_in(tree: Any) -> set[int]:
    return {x.index for x in tree_leaves(tree) if isinstance(x, _Slot)}


def _filled(tree: Any, values: list[Any]) -> Any:
    """PyTorch's `tree_map` would take as long as many ops."""
    if isinstance(tree, _Slot):
        return values[tree.index]
    if type(tree) in (list, tuple):
        return type(tree)([_filled(x, values) for x in tree])
    return {k: _filled(x, values) for k, x in tree.items()} if isinstance(tree, dict) else tree


@dataclass
class _Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: int | list[int]
    description: str
    # Takes the arguments out of the values, if each tensor is a positional argument of its own.
    fetch: Callable[[list[Any]], Sequence[Any]] | None = None
    last_reads: list[int] = field(default_factory=list)


class Replay:
    """A run has a list of values: a slot for each tensor, and then the calls' other arguments."""

    def __init__(self, calls: list[_Call], outputs: Any, slot_count: int) -> None:
        self._calls, self._outputs, needed = [], outputs, _slots_in(outputs)
        self._values: list[Any] = [None] * slot_count
        for call in reversed(calls):
            if not needed.isdisjoint(tree_leaves(call.results)):
                read = _slots_in((call.arguments, call.keywords))
                nested = [x for x in call.arguments if not isinstance(x, _Slot)]
                if call.arguments and not _slots_in((nested, call.keywords)):
                    call.fetch = self._fetcher(call.arguments)
                call.last_reads = list(read - needed)
                needed |= read
                self._calls.append(call)
        self._calls.reverse()

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        values = self._values.copy()
        values[: len(inputs)] = inputs
        for call in self._calls:
            if call.fetch:
                arguments, keywords = call.fetch(values), call.keywords
            else:
                arguments, keywords = _filled((call.arguments, call.keywords), values)
            try:
                result = call.function(*arguments, **keywords)
            except FAULTS as error:
                raise blamed(error, call.description) from error
            if isinstance(call.results, int):
                values[call.results] = result
            else:
                for index, each in zip(call.results, result, strict=True):
                    values[index] = each
            for index in call.last_reads:
                values[index] = None
        return _filled(self._outputs, values)

    def _fetcher(self, arguments: Sequence[Any]) -> Callable[[list[Any]], Sequence[Any]]:
        places = []
        for x in arguments:
            places.append(x.index if isinstance(x, _Slot) else len(self._values))
            self._values += [] if isinstance(x, _Slot) else [x]
        first = slice(places[0], places[0] + 1)  # the getter of one index would give no sequence
        return itemgetter(*places) if len(places) > 1 else itemgetter(first)


class Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.description = "the model"
        self._calls: list[_Call] = []
        self._slots, self._numbers = WeakIdKeyDictionary(), itertools.count()
        for tensor in inputs:
            self._add(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_several = isinstance(result, tuple | list) and len(result) > 0
        if isinstance(result[0] if is_several else result, Tensor):
            arguments, keywords = self._abstract((args, kwargs or {}))
            results = list(map(self._add, result)) if is_several else self._add(result)
            self._calls.append(_Call(func, arguments, keywords, results, self.description))
        return result

    def replay(self, outputs: Any) -> Replay:
        return Replay(self._calls, self._abstract(outputs), next(self._numbers))

    def _add(self, tensor: Tensor) -> int:
        self._slots[tensor] = slot = _Slot(next(self._numbers))
        return slot.index

    def _abstract(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._slots.__getitem__, tree)
