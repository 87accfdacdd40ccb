"""Records the calls of PyTorch that a run of a model makes, to make them again without the model.

That is right for a run in which no tensor was read, and for tensors with the same sizes and types.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from torch_ort._onnx.interpreter import FAULTS, blamed


@dataclass(frozen=True)
class _Slot:
    index: int


def _slots_in(tree: Any) -> set[int]:
    return {x.index for x in tree_leaves(tree) if isinstance(x, _Slot)}


def _filled(tree: Any, tensors: dict[int, Tensor]) -> Any:
    return tree_map_only(_Slot, lambda slot: tensors[slot.index], tree)


@dataclass
class _Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: int | list[int]
    description: str
    is_flat: bool = False  # whether each tensor is a positional argument of its own
    last_reads: list[int] = field(default_factory=list)


class Replay:
    def __init__(self, calls: list[_Call], outputs: Any) -> None:
        self._calls, self._outputs, needed = [], outputs, _slots_in(outputs)
        for call in reversed(calls):
            if not needed.isdisjoint(tree_leaves(call.results)):
                read = _slots_in((call.arguments, call.keywords))
                nested = [x for x in call.arguments if not isinstance(x, _Slot)]
                call.is_flat = not _slots_in((nested, call.keywords))
                call.last_reads = list(read - needed)
                needed |= read
                self._calls.append(call)
        self._calls.reverse()

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        tensors = dict(enumerate(inputs))
        for call in self._calls:
            if call.is_flat:
                arguments = [tensors[x.index] if type(x) is _Slot else x for x in call.arguments]
                keywords = call.keywords
            else:
                arguments, keywords = _filled((call.arguments, call.keywords), tensors)
            try:
                result = call.function(*arguments, **keywords)
            except FAULTS as error:
                raise blamed(error, call.description) from error
            if isinstance(call.results, int):
                tensors[call.results] = result
            else:
                tensors.update(zip(call.results, result, strict=True))
            for index in call.last_reads:
                del tensors[index]
        return _filled(self._outputs, tensors)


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
        return Replay(self._calls, self._abstract(outputs))

    def _add(self, tensor: Tensor) -> int:
        self._slots[tensor] = slot = _Slot(next(self._numbers))
        return slot.index

    def _abstract(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._slots.__getitem__, tree)
