"""A model and its loss, as one module that follows the trainer's description."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor

from torch_ort._jit.replayer import Replayer
from torch_ort._onnx.module import OnnxModule
from torch_ort._private import NormWithStatistics, tree_leaves
from torch_ort._tracing.tracer import Tracer, attributes_restored
from torch_ort._writing.model import Model as Written
from torch_ort._writing.writer import to_model
from torch_ort.training._checks import require_known
from torch_ort.training.trainer._model_desc import ModelDescription

LossFunction = Callable[[Any, Tensor], Tensor]
_UNNAMED = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL


class Objective(torch.nn.Module):
    def __init__(
        self,
        model: torch.nn.Module | onnx.ModelProto,
        description: ModelDescription,
        loss_fn: LossFunction | None,
    ) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module | onnx.ModelProto):
            raise TypeError(
                f"the model must be a Module or a ModelProto, not a {type(model).__name__}"
            )
        self.model = model if isinstance(model, torch.nn.Module) else OnnxModule(model, flat=True)
        self.loss_fn, self._description = loss_fn, description
        self._inputs = [x.name for x in description.inputs]
        self._outputs = [x.name for x in description.outputs]
        if loss_fn is not None:
            if not callable(loss_fn):
                raise TypeError(f"loss_fn must be a function, not {loss_fn!r}")
            if len(self._inputs) < 2 or not description.outputs[0].is_loss:
                raise ValueError(
                    "with a loss_fn, model_desc must have the label as its last input, "
                    "and the loss as its first output"
                )
            if isinstance(loss_fn, torch.nn.Module) and any(
                x.requires_grad for x in loss_fn.parameters()
            ):
                raise ValueError(
                    "loss_fn has parameters; to train them, compute the loss in the model"
                )
            del self._inputs[-1], self._outputs[0]
        if isinstance(self.model, OnnxModule):
            self._check_names(self.model.input_names, self.model.output_names)
        parameters = inspect.signature(self.model.forward).parameters
        self._takes_names = all(
            name in parameters and parameters[name].kind not in _UNNAMED for name in self._inputs
        )
        self._replayer = Replayer(Objective._evaluate, "the trainer's model", is_unasked=True)

    def forward(self, *inputs: Tensor) -> Any:
        return self._replayer(self, inputs)

    def tensors(self) -> dict[str, Tensor]:
        """The model's parameters and buffers, each under its first name."""
        return {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}

    def statistics(self) -> list[Tensor]:
        """The buffers that a forward pass is known to update."""
        owners = (x for x in self.model.modules() if isinstance(x, NormWithStatistics | OnnxModule))
        return [
            buffer for owner in owners for buffer in owner.buffers(isinstance(owner, OnnxModule))
        ]

    def to_onnx(self, examples: Sequence[Tensor], opset: int) -> Written:
        weights, tracer, count = self.tensors(), Tracer(), len(examples)
        fakes = [
            tracer.like(
                x, {axis: size for axis, size in enumerate(entry.shape) if isinstance(size, str)}
            )
            for x, entry in zip(examples, self._description.inputs, strict=True)
        ]

        def evaluate(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(weights, tensors[count:], strict=True))
            with tracer.steering.substituting(zip(weights.values(), tensors[count:], strict=True)):
                return list(self._evaluate(tensors[:count], given).values())

        with attributes_restored(self):
            inputs, outputs = tracer.trace(evaluate, [*fakes, *map(tracer.like, weights.values())])
        tracer.require_dynamic_sizes()
        return to_model(
            dict(zip(inputs, [*(x.name for x in self._description.inputs), *weights], strict=True)),
            zip((x.name for x in self._description.outputs), outputs, strict=True),
            dict(zip(inputs[count:], weights.values(), strict=True)),
            tracer.axis_names,
            opset,
        )

    def _check_names(self, inputs: Any, outputs: list[str]) -> None:
        if sorted(inputs) != sorted(self._inputs):
            raise ValueError(
                f"the ONNX model takes {inputs}, but model_desc gives it {self._inputs}"
            )
        for name in self._outputs:
            require_known("output of the ONNX model named", name, outputs)

    def _call(self, inputs: Sequence[Tensor], weights: dict[str, Tensor] | None) -> Any:
        named = dict(zip(self._inputs, inputs, strict=False))
        if isinstance(self.model, OnnxModule):
            outputs = self.model.run(
                weights or self.tensors(), *map(named.__getitem__, self.model.input_names)
            )
            chosen = tuple(outputs[name] for name in self._outputs or outputs)
            return chosen[0] if len(chosen) == 1 else chosen
        arguments, keywords = ((), named) if self._takes_names else (tuple(named.values()), {})
        return self.model(*arguments, **keywords)

    def _named(self, prediction: Any) -> dict[str, Tensor]:
        names = self._outputs
        keys = list(prediction) if isinstance(prediction, Mapping) else []
        if all(name in keys for name in names):
            return {name: prediction[name] for name in names}
        if any(name in keys and keys.index(name) != place for place, name in enumerate(names)):
            raise ValueError(
                f"the model returned {keys}, which match {names} neither by name nor in order"
            )
        results = [x for x in tree_leaves(prediction) if isinstance(x, Tensor)]
        if len(results) < len(names):
            raise ValueError(
                f"the model returned {len(results)} tensors, but model_desc has {names}"
            )
        return dict(zip(names, results, strict=False))

    def _evaluate(
        self, inputs: Sequence[Tensor], weights: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        prediction = self._call(inputs, weights)
        outputs = self._named(prediction)
        name = self._description.loss_name
        if self.loss_fn is not None:
            outputs = {name: self.loss_fn(prediction, inputs[-1]), **outputs}
        loss = outputs[name]
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"has the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
            )
            raise ValueError(f"the loss '{name}' must be a tensor of one number, but it {found}")
        # DistributedDataParallel expects a gradient for whatever an output is attached to.
        return {key: x if key == name else x.detach() for key, x in outputs.items()}
