"""A model as a function of tensors alone, which `torch.compile` can take whole."""

import uuid
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor

from torch_ort._jit.replayer import Replayer
from torch_ort._jit.values import Opaque
from torch_ort._onnx import idioms, known
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.known import Known, Value
from torch_ort._onnx.model import Model
from torch_ort._private import DisableTorchFunction, base_of

PROGRAMS = weakref.WeakValueDictionary[str, "Program"]()


class Program(Opaque):
    """`names` are those of the stored tensors that a call is given. The others are `constants`."""

    def __init__(
        self, interpreter: Interpreter, constants: Mapping[str, Known], names: Sequence[str]
    ) -> None:
        self.interpreter, self.constants, self.names = interpreter, constants, names
        interpreter.graph = idioms.fuse(interpreter.graph, constants, interpreter.model.stored)
        self._replayer = Replayer(self._run, "an ONNX model", is_unasked=True)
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
        run = self._replayer if device.type == "ort" and not guarded else self._run
        return run((*tensors, *inputs), device, training, guarded)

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
