from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from torch_ort._files import FilePath
from torch_ort._onnx import arguments, known, weights
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.model import Input, Source, load
from torch_ort._onnx.program import Program
from torch_ort._onnx.saving import Refilled
from torch_ort._private import own_buffers, own_parameters


def _expected(x: Input) -> arguments.Expected:
    sizes = [size if isinstance(size, int) else None for size in x.shape or ()]
    return x.dtype, None if x.shape is None else tuple(sizes), x.is_sequence, x.is_optional


class OnnxModule(nn.Module):
    """An ONNX model as a module. `torch_ort.load_onnx` makes one.

    Floating initializers are parameters, under their own names, except for batch norm's statistics,
    which are buffers, and for settings, masks, scales and lone factors, which are constants.
    """

    def __init__(self, source: Source, flat: bool = False) -> None:
        """If `flat`, the weights are the module's own, and their names are never changed."""
        super().__init__()
        model, stored = load(source)
        interpreter = Interpreter(model)
        self.input_names, self.output_names = list(model.inputs), list(model.outputs)
        self._expected = {name: _expected(x) for name, x in model.inputs.items()}
        self._updated = list(interpreter.graph.updates)
        parameters, buffers = weights.classify(interpreter, stored)
        learned = {name: nn.Parameter(stored.pop(name)) for name in parameters}
        state = learned | {name: stored.pop(name) for name in buffers}

        constants = {name: known.from_tensor(x) for name, x in stored.items()}
        self._constants = {name: x for name, x in constants.items() if isinstance(x, Tensor)}
        self._device, self._moved_constants = torch.device("cpu"), list(self._constants.values())
        small = {name: x for name, x in constants.items() if not isinstance(x, Tensor)}
        self._program = Program(interpreter, small, [*state, *self._constants])

        self._paths: dict[str, list[str]] = {}
        self._places: dict[str, tuple[nn.Module, str]] = {}
        reserved = set(dir(self))
        for name, tensor in state.items():
            self._paths[name] = [name] if flat else weights.path_of(name, state, reserved)
            self._places[name] = owner, leaf = self._place(self._paths[name])
            # register_parameter() would refuse the dots in a flat name.
            if name in learned:
                own_parameters(owner)[leaf] = learned[name]
            else:
                own_buffers(owner)[leaf] = tensor

    def forward(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        outputs = self._run(self._weights(), arguments.bind(self._expected, inputs, named_inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, weights: Mapping[str, Tensor], *inputs: Tensor) -> dict[str, Tensor]:
        """The outputs by name, with these tensors in place of the parameters and buffers."""
        given = {name: weights[".".join(path)] for name, path in self._paths.items()}
        return dict(zip(self.output_names, self._run(given, inputs), strict=True))

    def to_onnx(self) -> onnx.ModelProto:
        """The model that was loaded, with the present values of its weights."""
        return self._refilled().to_proto()

    def save_onnx(self, path: FilePath, external_data: bool | None = None) -> None:
        """Writes `to_onnx()`. With `external_data`, as past 2 GB, weights go to `<path>.data`."""
        self._refilled().save(path, external_data)

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}"

    def _place(self, path: list[str]) -> tuple[nn.Module, str]:
        owner: Any = self
        for part in path[:-1]:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        return owner, path[-1]

    def _weights(self) -> dict[str, Any]:
        def find(owner: nn.Module, leaf: str) -> Any:
            learned = own_parameters(owner)
            return learned[leaf] if leaf in learned else own_buffers(owner)[leaf]

        return {name: find(*place) for name, place in self._places.items()}

    def _refilled(self) -> Refilled:
        small = {name: torch.tensor(x) for name, x in self._program.constants.items()}
        stored = small | self._constants | self._weights()
        return Refilled(self._program.interpreter.model.skeleton, stored)

    def _run(self, weights: dict[str, Tensor], inputs: Sequence[Any]) -> list[Any]:
        tensors = [x for x in (*inputs, *weights.values()) if isinstance(x, Tensor)]
        device = tensors[0].device if tensors else self._device
        constants = self._constants.values() if device.type == "cpu" else self._moved_constants
        call = [*weights.values(), *constants], list(inputs), device, self.training
        if torch.compiler.is_dynamo_compiling():
            from torch_ort._onnx.compiling import run_program  # which imports Dynamo

            outputs, statistics = run_program(self._program.key, *call)
        else:
            outputs, statistics = self._program(*call)
        if self.training:
            for name, value in zip(self._updated, statistics, strict=True):
                if name in weights:
                    weights[name].data.copy_(value)
        return outputs  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The constants follow the module to its device. They are no part of its state."""
        with torch.inference_mode(False):
            device = fn(torch.empty(0, device=self._device)).device
            if device != self._device:
                self._moved_constants = [x.to(device) for x in self._constants.values()]
                self._device = device
        return super()._apply(fn, recurse)
