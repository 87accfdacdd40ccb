import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ort._fx.saving import is_cast, values_to_save
from torch_ort._fx.segment import example_of
from torch_ort._fx.standalone import ancestors, to_onnx
from torch_ort._fx.tracing import Tracer, gradients
from torch_ort._onnx import known
from torch_ort._onnx.casts import OPS_BY_LEVEL, CastPropagator
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.model import Model, Source, dtype_of
from torch_ort._onnx.table import OPS
from torch_ort.training._cast_cache import add_cast_cache
from torch_ort.training._graph_config import (
    GraphInfo,
    GraphTransformerConfiguration,
    OrtModuleGraphBuilderConfiguration,
)
from torch_ort.training._log import LogLevel, log

# A model has no example inputs, so these are tried for its dynamic axes: the size of the first, and
# the step to that of the next. Large ones suit images, and small ones a short table of positions.
# Equal ones suit a model that gives one size two names.
EXAMPLE_SIZES = (64, 32), (3, 2), (8, 0), (64, 0)
CPU = torch.device("cpu")


def _require_among(names: Sequence[str], valid: Collection[str], field: str, what: str) -> None:
    if isinstance(names, str):
        raise TypeError(f"{field} must be a list of names, not the string {names!r}")
    for name in names:
        if name not in valid:
            raise ValueError(f"{field} has '{name}', which is not {what}")
    if len(set(names)) != len(names):
        raise ValueError(f"{field} has a name twice")


def _interpreter(model: Model, casts: GraphTransformerConfiguration) -> Interpreter:
    level, rounds = casts.propagate_cast_ops_level, casts.allow_layer_norm_mod_precision
    if level >= len(OPS_BY_LEVEL):
        raise ValueError(f"propagate_cast_ops_level is {level}, but the highest is 2")
    _require_among(
        casts.propagate_cast_ops_allow, OPS, "propagate_cast_ops_allow", "a supported op"
    )
    ops = (
        set(casts.propagate_cast_ops_allow).union(*OPS_BY_LEVEL[: level + 1])
        if level >= 0
        else set()
    )
    if rounds:
        ops.add("LayerNormalization")
    return CastPropagator(model, ops, rounds) if ops else Interpreter(model)


@dataclass
class _Trace:
    """The forward and backward passes, as nodes of one graph, by their names."""

    inputs: dict[str, fx.Node]  # with the initializers and constants
    outputs: dict[str, fx.Node]
    output_gradients: dict[str, fx.Node]
    gradients: dict[str, fx.Node]
    axis_names: dict[str, str]


class OrtModuleGraphBuilder:
    """Makes a forward and a backward ONNX model from an ONNX model."""

    def __init__(self) -> None:
        self._interpreter: Interpreter | None = None
        self._built: tuple[bytes, bytes | None, GraphInfo] | None = None

    def initialize(self, model_bytes: Source, config: OrtModuleGraphBuilderConfiguration) -> None:
        """The model may also be a `ModelProto`, or a path, which one with external data needs."""
        model = Model(model_bytes)
        interpreter = _interpreter(model, config.graph_transformer_config)
        exposed, trained = config.initializer_names, config.initializer_names_to_train
        _require_among(
            exposed, model.initializers, "initializer_names", "an initializer of the model"
        )
        floats = {x for x in exposed if dtype_of(model.initializers[x].data_type).is_floating_point}
        _require_among(
            trained, floats, "initializer_names_to_train", "a floating one of initializer_names"
        )
        floats = {name for name, x in model.inputs.items() if x.dtype.is_floating_point}
        _require_among(
            config.input_names_require_grad, floats, "input_names_require_grad", "a floating input"
        )
        self._constants = interpreter.constants | {
            name: known.from_tensor(model.read(tensor))
            for name, tensor in model.initializers.items()
            if name not in exposed
        }
        self._model, self._interpreter, self._config = model, interpreter, copy.deepcopy(config)
        self._built = None

    def build(self, input_shapes: Sequence[Sequence[int]] | None = None) -> None:
        """`input_shapes` fixes the shapes of the user's inputs, which otherwise stay dynamic."""
        if self._interpreter is None:
            raise RuntimeError("call initialize() before build()")
        shapes: dict[str, Any] = {name: x.shape for name, x in self._model.inputs.items()}
        if input_shapes is not None:
            if len(input_shapes) != len(shapes):
                raise ValueError(f"input_shapes needs one shape for each of {list(shapes)}")
            shapes = dict(zip(shapes, input_shapes, strict=True))
        for name, shape in shapes.items():
            if shape is None:
                raise ValueError(f"the input '{name}' has no rank, so pass input_shapes")
        is_dynamic = any(not isinstance(size, int) for shape in shapes.values() for size in shape)
        errors = []
        for first, step in EXAMPLE_SIZES if is_dynamic else EXAMPLE_SIZES[:1]:
            try:
                trace = self._trace(self._interpreter, shapes, first, step)
                break
            except ValueError as error:
                errors.append(error)
        else:
            raise errors[0]
        self._built = self._split(trace)

    def get_forward_model(self) -> bytes:
        return self._results()[0]

    def get_backward_model(self) -> bytes:
        model = self._results()[1]
        if model is None:
            raise RuntimeError(
                "there is no backward model: build_gradient_graph is off, or nothing is trained"
            )
        return model

    def get_graph_info(self) -> GraphInfo:
        return self._results()[2]

    def _results(self) -> tuple[bytes, bytes | None, GraphInfo]:
        if self._built is None:
            raise RuntimeError("call initialize() and build() first")
        return self._built

    def _leaves(self) -> tuple[list[str], list[str]]:
        """The inputs and the initializers that get gradients."""
        config = self._config
        if not config.build_gradient_graph:
            return [], []
        inputs = [name for name in self._model.inputs if name in config.input_names_require_grad]
        return inputs, config.initializer_names_to_train

    def _examples(
        self, tracer: Tracer, shapes: Mapping[str, Any], first: int, step: int
    ) -> dict[str, Tensor]:
        examples, ranks = {}, dict[Any, int]()
        for name, shape in shapes.items():
            sizes = list(shape)
            for axis, size in enumerate(shape):
                if not isinstance(size, int):  # Unnamed sizes may turn out to be equal.
                    rank = ranks.setdefault(size or axis, len(ranks))
                    sizes[axis] = tracer.size(size or f"{name}_axis_{axis}", first + rank * step)
            examples[name] = tracer.tensor(sizes, self._model.inputs[name].dtype)
        for name in self._config.initializer_names:
            proto = self._model.initializers[name]
            examples[name] = tracer.tensor(list(proto.dims), dtype_of(proto.data_type))
        stored = {name: x for name, x in self._constants.items() if isinstance(x, Tensor)}
        return examples | {name: tracer.like(x) for name, x in stored.items()}

    def _trace(
        self, interpreter: Interpreter, shapes: Mapping[str, Any], first: int, step: int
    ) -> _Trace:
        tracer = Tracer()
        examples = self._examples(tracer, shapes, first, step)
        leaves = [name for names in self._leaves() for name in names]
        differentiable: list[str] = []

        def both_passes(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(examples, tensors, strict=True))
            sources = [given[name].requires_grad_() for name in leaves]
            values = interpreter.run(self._constants | given, CPU)
            outputs = {name: known.to_tensor(values[name], CPU) for name in self._model.outputs}
            differentiable.extend(name for name, x in outputs.items() if x.requires_grad)
            roots = [outputs[name] for name in differentiable]
            seeds = [torch.empty(x.shape, dtype=x.dtype, device=CPU) for x in roots]
            return [*outputs.values(), *seeds, *gradients(roots, sources, seeds)]

        with torch.enable_grad():
            inputs, results = tracer.trace(both_passes, list(examples.values()))
        nodes = iter(results)
        return _Trace(
            dict(zip(examples, inputs, strict=True)),
            {name: next(nodes) for name in self._model.outputs},
            {f"{name}_grad": next(nodes) for name in differentiable},
            {f"{name}_grad": next(nodes) for name in leaves},
            tracer.axis_names,
        )

    def _split(self, trace: _Trace) -> tuple[bytes, bytes | None, GraphInfo]:
        config, inputs = self._config, trace.inputs
        user = {inputs[name]: name for name in self._model.inputs}
        exposed = {inputs[name]: name for name in config.initializer_names}
        stored = {inputs[name]: x for name, x in self._constants.items() if isinstance(x, Tensor)}
        outputs, gradient_nodes = list(trace.outputs.values()), list(trace.gradients.values())
        seeds = {node: name for name, node in trace.output_gradients.items()}
        casts = {
            node: f"cast:{node.name}"
            for node in (ancestors(outputs) if config.enable_caching else ())
            if is_cast(node)
            and node.args[0] in exposed
            and node not in outputs
            and example_of(node).dim() > 0
        }
        to_save = values_to_save(
            user, outputs, gradient_nodes, {*seeds, *casts}, config.use_memory_efficient_gradient
        )
        returned = {node: name for name, node in trace.outputs.items()}
        saved = {node: returned.get(node, f"saved:{node.name}") for node in to_save}
        extras = {name: node for node, name in saved.items() if node not in returned}

        def write(
            always: Mapping[fx.Node, str],
            optional: Mapping[fx.Node, str],
            results: Mapping[str, fx.Node],
        ) -> bytes:
            read = set(ancestors(results.values(), always))
            names = {node: name for name, node in inputs.items() if node in stored} | dict(optional)
            used = {node: name for node, name in names.items() if node in read}
            return to_onnx(
                {**always, **used},
                results.items(),
                {x: stored[x] for x in used if x in stored},
                trace.axis_names,
            )

        forward = write(user | exposed | casts, {}, trace.outputs | extras)
        if casts:
            forward = add_cast_cache(
                forward, {name: exposed[x.all_input_nodes[0]] for x, name in casts.items()}
            )
        backward = None
        if gradient_nodes:
            # An input with a dynamic size is taken even if only for its shape.
            dynamic = {
                x: name
                for x, name in user.items()
                if not all(type(n) is int for n in example_of(x).shape)
            }
            read = {
                each
                for node in ancestors(gradient_nodes, {*saved, *casts})
                for each in node.all_input_nodes
            }
            needed = {node: name for node, name in casts.items() if node in read}
            backward = write(dynamic | seeds | saved | needed, user | exposed, trace.gradients)
        log(
            config.loglevel,
            LogLevel.INFO,
            f"The forward model saves {len(extras)} tensors, and caches {len(casts)} casts.",
        )
        return (
            forward,
            backward,
            self._info(trace, [*extras, *casts.values()], list(casts.values())),
        )

    def _info(self, trace: _Trace, saved: list[str], cached: list[str]) -> GraphInfo:
        inputs, trained = self._leaves()
        has_gradient = [f"{name}_grad" in trace.output_gradients for name in trace.outputs]
        return GraphInfo(
            user_input_names=list(self._model.inputs),
            user_input_grad_names=[f"{name}_grad" for name in inputs],
            initializer_names=list(self._config.initializer_names),
            initializer_names_to_train=list(self._config.initializer_names_to_train),
            initializer_grad_names_to_train=[f"{name}_grad" for name in trained],
            user_output_names=list(trace.outputs),
            output_grad_indices_non_differentiable=[i for i, x in enumerate(has_gradient) if not x],
            required_grad=[i for i, x in enumerate(has_gradient) if x],
            saved_names=saved,
            cached_node_arg_names=cached,
        )
