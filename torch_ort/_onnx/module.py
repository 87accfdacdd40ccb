from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from torch_ort._onnx import arguments, gradients, heads, known, pickles, tree, weight_only, weights
from torch_ort._onnx.graph import Graph
from torch_ort._onnx.holders import Holder, refuse
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.model import Input, Model, Source, load
from torch_ort._onnx.program import Program
from torch_ort._onnx.saving import Refilled
from torch_ort._onnx.sharing import Sharing
from torch_ort._support.files import FilePath


def _expected(x: Input) -> arguments.Expected:
    sizes = [size if isinstance(size, int) else None for size in x.shape or ()]
    return x.dtype, None if x.shape is None else tuple(sizes), x.is_sequence, x.is_optional


def _follows_mode(graph: Graph, constants: Mapping[str, known.Known]) -> bool:
    """Whether a dropout or a batch norm may act otherwise in training mode."""
    nodes, constants = graph.all_nodes(), {**constants, **graph.constants}
    switches = [name for x in nodes if x.op == "Dropout" for name in x.inputs[2:] if name]
    drops = any(name not in constants or constants[name].any() for name in switches)
    return drops or any(x.attributes.get("training_mode") for x in nodes)


class OnnxModule(Holder):
    """An ONNX model as a module. `torch_ort.load_onnx` makes one.

    Floating initializers are parameters, under their own names, except for statistics and tables,
    which are buffers, and for settings, masks, scales and lone factors, which are constants.
    """

    def __init__(self, source: Source, flat: bool = False) -> None:
        """If `flat`, the weights are the module's own, and their names are never changed."""
        super().__init__()
        model, stored = load(source)
        interpreter = Interpreter(model)
        self._sharing = Sharing(model.skeleton, stored)
        if self._sharing:
            interpreter = Interpreter(Model(self._sharing.to_run(stored)))
        graph = interpreter.graph
        self.input_names, self.output_names = list(model.inputs), list(model.outputs)
        self._expected = {name: _expected(x) for name, x in model.inputs.items()}
        self._updated, self._is_flat = list(graph.updates), flat

        parameters, buffers = weights.classify(interpreter, stored)
        cut = gradients.before_quantizers(graph.all_nodes())
        self._cut_off = {x: cut[x] for x in (*parameters, *buffers, *model.inputs) if x in cut}
        state: dict[str, Tensor] = {
            x: nn.Parameter(stored.pop(x), x not in cut) for x in parameters
        }
        state |= {name: stored.pop(name) for name in buffers}

        constants = {name: known.from_constant(x) for name, x in stored.items()}
        self._constants = {name: x for name, x in constants.items() if isinstance(x, Tensor)}
        self._constants |= weight_only.recode(graph, interpreter.model.stored, stored)
        self._device = torch.device("cpu")
        small = {name: x for name, x in constants.items() if not isinstance(x, Tensor)}
        self._follows_mode = _follows_mode(graph, small)
        reserved = None if flat else {*dir(self), "_tree", "_program", "_read", "_moved_constants"}
        self._tree = tree.plant(self, state, heads.linear_layers(graph), reserved)
        self._program = Program(interpreter, small, self._tree.names, list(self._constants))
        self._moved_constants = self._read = [self._constants[x] for x in self._program.fixed]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if pickles.is_from_before_trees(state):
            old_weights = pickles.weights_of(state)
            vars(self).clear()
            OnnxModule.__init__(self, pickles.file_of(state, old_weights))
            pickles.carry_over(state, old_weights, self)

    def forward(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        given = arguments.bind(self._expected, inputs, named_inputs)
        holders = self._tree.holders(self)
        if self._follows_mode and len({x.training for x in holders if not x._is_linear}) > 1:
            refuse("train() or eval() of a submodule alone")
        outputs = self._run(self._tree.weights(holders), given)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, weights: Mapping[str, Tensor], *inputs: Tensor) -> dict[str, Tensor]:
        """The outputs by name, with these tensors in place of the parameters and buffers."""
        if self._is_flat:  # functional_call() would take the dots in a name for submodules
            outputs = self._run({name: weights[name] for name in self._tree.names}, inputs)
        else:
            own = {**dict(self.named_parameters()), **dict(self.named_buffers())}
            others = {name: x for name, x in weights.items() if own.get(name) is not x}
            y = torch.func.functional_call(self, others, inputs) if others else self(*inputs)
            outputs = [y] if len(self.output_names) == 1 else y
        return dict(zip(self.output_names, outputs, strict=True))

    def to_onnx(self) -> onnx.ModelProto:
        """The model that was loaded, with the present values of its weights."""
        return self._refilled().to_proto()

    def save_onnx(self, path: FilePath, external_data: bool | None = None) -> None:
        """Writes `to_onnx()`. With `external_data`, as past 2 GB, weights go to `<path>.data`."""
        self._refilled().save(path, external_data)

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}"

    def _weights_to_save(self) -> dict[str, Tensor]:
        """As in eval mode, where a spectral norm takes no step and a parametrization drops none."""
        holders = self._tree.holders(self)
        computing = [x for x in self.modules() if not isinstance(x, Holder) or x._pre_hooks]
        training = [x for x in computing if x.training]
        try:
            for module in training:
                module.training = False
            self._compute_weights()
            return self._tree.weights(holders)
        finally:
            for module in training:
                module.training = True

    def _refilled(self) -> Refilled:
        small = {name: torch.tensor(x) for name, x in self._program.constants.items()}
        stored = small | self._constants | self._weights_to_save()
        skeleton = self._sharing.to_save(stored)
        return Refilled(heads.resized(skeleton, self._tree.heads, stored), stored)

    def _require_whole_gradients(self, weights: dict[str, Tensor], inputs: Sequence[Any]) -> None:
        given = weights | dict(zip(self.input_names, inputs, strict=True))
        for name, quantizer in self._cut_off.items():
            values = given[name] if isinstance(given[name], list) else [given[name]]
            if any(x is not None and x.requires_grad for x in values):
                raise NotImplementedError(
                    f"'{name}' requires a gradient, and none passes through {quantizer}; "
                    "detach or freeze it, or call the model under torch.no_grad()"
                )

    def _run(self, weights: dict[str, Tensor], inputs: Sequence[Any]) -> list[Any]:
        if self._cut_off and torch.is_grad_enabled():
            self._require_whole_gradients(weights, inputs)
        tensors = [x for x in inputs if isinstance(x, Tensor)] or list(weights.values())
        device = tensors[0].device if tensors else self._device
        constants = self._read if device.type == "cpu" else self._moved_constants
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
                self._moved_constants = [x.to(device) for x in self._read]
                self._device = device
        return super()._apply(fn, recurse)
