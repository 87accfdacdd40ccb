"""Traces an ONNX model's forward and backward passes into one graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ort._onnx import known
from torch_ort._onnx.dtypes import dtype_of
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._tracing.tracer import Input, Tracer, gradients

# A model has no example inputs, so these are tried for its dynamic axes: the size of the first, and
# the step to that of the next. Large ones suit images, and small ones a short table of positions.
# Equal ones suit a model that gives one size two names.
EXAMPLE_SIZES = (64, 32), (3, 2), (8, 0), (64, 0)
CPU = torch.device("cpu")

Shapes = Mapping[str, Sequence[int | str | None]]


@dataclass
class Trace:
    """Its nodes, by their names."""

    inputs: dict[str, fx.Node]
    initializers: dict[str, fx.Node]
    constants: dict[str, fx.Node]
    outputs: dict[str, fx.Node]
    output_gradients: dict[str, fx.Node]
    gradients: dict[str, fx.Node]
    stored: dict[fx.Node, Tensor]  # the values of the constants
    axis_names: dict[str, str]


class Passes:
    def __init__(
        self,
        interpreter: Interpreter,
        stored: Mapping[str, Tensor],
        exposed: list[str],
        leaves: list[str],
    ) -> None:
        """The `exposed` initializers become inputs, and the `leaves` get gradients."""
        self.model = interpreter.model
        self._interpreter, self._exposed, self._leaves = interpreter, exposed, leaves
        self._constants = {
            name: known.from_tensor(x) for name, x in stored.items() if name not in exposed
        }
        self._stored = {name: x for name, x in self._constants.items() if isinstance(x, Tensor)}

    def trace(self, shapes: Shapes) -> Trace:
        is_dynamic = any(not isinstance(size, int) for shape in shapes.values() for size in shape)
        errors = []
        for first, step in EXAMPLE_SIZES if is_dynamic else EXAMPLE_SIZES[:1]:
            tracer = Tracer(has_branches=False)  # an If could not be cut into two models
            try:
                return self._trace(tracer, self._examples(tracer, shapes, first, step))
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _examples(self, tracer: Tracer, shapes: Shapes, first: int, step: int) -> dict[str, Input]:
        examples, ranks = {}, dict[Any, int]()
        for name, shape in shapes.items():
            sizes: list[Any] = list(shape)
            for axis, size in enumerate(shape):
                if not isinstance(size, int):  # Unnamed sizes may turn out to be equal.
                    rank = ranks.setdefault(size or axis, len(ranks))
                    sizes[axis] = tracer.size(size or f"{name}_axis_{axis}", first + rank * step)
            examples[name] = Input(sizes, self.model.inputs[name].dtype)
        for name in self._exposed:
            proto = self.model.initializers[name]
            examples[name] = Input(list(proto.dims), dtype_of(proto.data_type))
        return examples | {name: tracer.like(x) for name, x in self._stored.items()}

    def _trace(self, tracer: Tracer, examples: dict[str, Input]) -> Trace:
        differentiable: list[list[str]] = []  # of each trace, of which the first is kept

        def both_passes(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(examples, tensors, strict=True))
            sources = [given[name].requires_grad_() for name in self._leaves]
            # The interpreter's own questions on sizes only choose among equal formulas.
            with tracer.steering.decisions.recording(False):
                values, _ = self._interpreter.run(self._constants | given, CPU)
            pairs = zip(self.model.outputs, values, strict=True)
            outputs = {name: known.to_tensor(x, CPU) for name, x in pairs}
            differentiable.append([name for name, x in outputs.items() if x.requires_grad])
            roots = [outputs[name] for name in differentiable[-1]]
            seeds = [torch.empty(x.shape, dtype=x.dtype, device=CPU) for x in roots]
            return [*outputs.values(), *seeds, *gradients(roots, sources, seeds)]

        with torch.enable_grad():
            inputs, results = tracer.trace(both_passes, list(examples.values()))
        tracer.require_dynamic_sizes()
        given, nodes = dict(zip(examples, inputs, strict=True)), iter(results)
        return Trace(
            inputs={name: given[name] for name in self.model.inputs},
            initializers={name: given[name] for name in self._exposed},
            constants={name: given[name] for name in self._stored},
            outputs={name: next(nodes) for name in self.model.outputs},
            output_gradients={f"{name}_grad": next(nodes) for name in differentiable[0]},
            gradients={f"{name}_grad": next(nodes) for name in self._leaves},
            stored={given[name]: x for name, x in self._stored.items()},
            axis_names=tracer.axis_names,
        )
