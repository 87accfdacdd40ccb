"""A model as a function of tensors alone, which `torch.compile` can take whole."""

import uuid
import weakref
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import onnx
import torch
from torch import Tensor

from torch_ort._onnx import idioms, known
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.known import Known, Value
from torch_ort._onnx.model import Model
from torch_ort._onnx.replay import Recorder, Replay
from torch_ort._private import DisableTorchFunction, base_of

PROGRAMS = weakref.WeakValueDictionary[str, "Program"]()
_MOST_REPLAYS = 256
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")


class Program:
    """`names` are those of the stored tensors that a call is given. The others are `constants`."""

    def __init__(
        self, interpreter: Interpreter, constants: Mapping[str, Known], names: Sequence[str]
    ) -> None:
        self.interpreter, self.constants, self.names = interpreter, constants, names
        interpreter.graph = idioms.fuse(interpreter.graph, constants, interpreter.model.stored)
        self._replays: dict[Any, Replay | None] = {}
        self.key = uuid.uuid4().hex
        PROGRAMS[self.key] = self

    def __call__(
        self,
        tensors: Sequence[Tensor],
        inputs: Sequence[Any],
        device: torch.device,
        training: bool,
        guarded: bool = False,
    ) -> tuple[list[Any], list[Tensor]]:
        """The outputs, and the new values of the statistics in the graph's `updates`."""
        arguments = [*tensors, *inputs]
        signature = None if guarded else _signature(arguments, device, training)
        if (replay := self._replays.get(signature)) is not None:
            return replay(arguments)  # type: ignore[no-any-return]
        if signature not in self._replays:
            reads, results = known.read_count(), self._run(arguments, device, training, guarded)
            if signature is not None and reads == known.read_count():
                if len(self._replays) >= _MOST_REPLAYS:
                    self._replays.clear()
                self._replays[signature] = None  # recording is slow, so it waits for a second call
            return results
        with Recorder(arguments) as recorder:
            results = self._run(arguments, device, training, guarded, recorder)
        self._replays[signature] = recorder.replay(results)
        return results

    def _run(
        self, arguments: Sequence[Any], device: torch.device, *how: Any
    ) -> tuple[list[Any], list[Tensor]]:
        given: dict[str, Value] = dict(self.constants)
        given.update(zip([*self.names, *self.interpreter.model.inputs], arguments, strict=True))
        outputs, updates = self.interpreter.run(given, device, *how)
        stored = set(map(_memory_of, arguments[: len(self.names)]))
        return _plain(outputs, device, stored), _plain(list(updates.values()), device, ())

    def __deepcopy__(self, _memo: Any) -> "Program":
        return self

    def __reduce__(self) -> Any:
        return _restored, (self.interpreter.model.skeleton, self.constants, self.names)


def _restored(
    skeleton: onnx.ModelProto, constants: Mapping[str, Known], names: Sequence[str]
) -> Program:
    return Program(Interpreter(Model(skeleton)), constants, names)


def _signature(arguments: Sequence[Any], device: torch.device, training: bool) -> Any:
    """All that an op may branch on. None for a trace, a list, or a tensor that is given twice."""
    kinds = tuple(map(type, arguments))
    if not {*kinds} <= {Tensor, torch.nn.Parameter} or len({*map(id, arguments)}) < len(kinds):
        return None
    casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
    modes = training, torch.is_grad_enabled(), casts and torch.get_autocast_dtype(device.type)
    return device, modes, kinds, tuple(map(_SHAPE, arguments)), tuple(map(_DTYPE, arguments))


def _memory_of(x: Tensor) -> int:
    with DisableTorchFunction():
        return id(base_of(x))


def _plain(value: Value, device: torch.device, stored: Collection[int]) -> Any:
    """A stored tensor is copied, since the caller may write to a result."""
    if isinstance(value, list):
        return [_plain(x, device, stored) for x in value]
    if value is None:
        return None
    tensor = known.to_tensor(value, device).contiguous()
    return tensor.clone() if _memory_of(tensor) in stored else tensor
