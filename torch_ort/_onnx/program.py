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
from torch_ort._onnx import halves, idioms, known, weight_only
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.known import Known, Value
from torch_ort._onnx.model import Model
from torch_ort._private import DisableTorchFunction, base_of

PROGRAMS = weakref.WeakValueDictionary[str, "Program"]()


class Program(Opaque):
    """A call is given the `weights`, and then those of the `fixed` tensors that the nodes read."""

    def __init__(
        self,
        interpreter: Interpreter,
        constants: Mapping[str, Known],
        weights: Sequence[str],
        fixed: Sequence[str] = (),
    ) -> None:
        self.interpreter, self.constants, self.weights = interpreter, constants, weights
        graph = weight_only.fuse(interpreter.graph, set(fixed))
        graph = interpreter.graph = idioms.fuse(graph, constants, interpreter.model.stored)
        read = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
        self.fixed = [name for name in fixed if name in read]
        self.names = [*weights, *self.fixed]
        self._may_widen = halves.may_widen(graph)
        self._wide_constants = {name: known.without_float16(x) for name, x in constants.items()}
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
        self, arguments: Sequence[Any], device: torch.device, training: bool, guarded: bool
    ) -> tuple[list[Any], list[Tensor]]:
        widens = self._may_widen and not guarded and halves.are_slow(arguments, device)
        if widens:
            count = len(self.names)
            wide_weights = map(halves.widened_weight, arguments[:count])
            arguments = [*wide_weights, *map(known.without_float16, arguments[count:])]
        given: dict[str, Value] = dict(self._wide_constants if widens else self.constants)
        given.update(zip([*self.names, *self.interpreter.model.inputs], arguments, strict=True))
        outputs, updates = self.interpreter.run(given, device, training, guarded, widens)
        if widens:
            outputs = halves.narrowed(outputs, self.interpreter.graph, device)
        stored = set(map(_memory_of, arguments[: len(self.names)]))
        return _plain(outputs, device, stored), _plain(list(updates.values()), device, ())

    def __deepcopy__(self, _memo: Any) -> "Program":
        return self

    def __reduce__(self) -> Any:
        return _restored, (
            self.interpreter.model.skeleton,
            self.constants,
            self.weights,
            self.fixed,
        )


def _restored(skeleton: onnx.ModelProto, *rest: Any) -> Program:
    return Program(Interpreter(Model(skeleton)), *rest)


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
