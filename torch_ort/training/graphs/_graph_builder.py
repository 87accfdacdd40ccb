import copy
from collections.abc import Collection, Sequence
from typing import Any

from torch_ort._onnx.casts import OPS_BY_LEVEL, CastPropagator
from torch_ort._onnx.dtypes import dtype_of
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.model import Model, Source, load
from torch_ort._onnx.table import OPS, require
from torch_ort._support.files import FilePath
from torch_ort._writing.model import Model as Written
from torch_ort.training._log import LogLevel, log
from torch_ort.training.graphs._graph_config import (
    GraphInfo,
    GraphTransformerConfiguration,
    OrtModuleGraphBuilderConfiguration,
)
from torch_ort.training.graphs._graph_split import Split
from torch_ort.training.graphs._graph_trace import Passes, Trace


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
    ops: set[str] = set()
    if level >= 0:
        ops.update(casts.propagate_cast_ops_allow, *OPS_BY_LEVEL[: level + 1])
    if rounds:
        ops.add("LayerNormalization")
    return CastPropagator(model, ops, rounds) if ops else Interpreter(model)


def _as_bytes(model: Written, saver: str) -> bytes:
    if not model.fits_one_file():
        raise ValueError(f"the model exceeds the 2 GB that bytes can hold, so call {saver}(path)")
    return model.to_bytes()


class OrtModuleGraphBuilder:
    """Makes a forward and a backward ONNX model from an ONNX model."""

    def __init__(self) -> None:
        self._passes: Passes | None = None
        self._built: tuple[Written, Written | None, GraphInfo] | None = None

    def initialize(self, model_bytes: Source, config: OrtModuleGraphBuilderConfiguration) -> None:
        """The model may also be a `ModelProto`, or a path, which one with external data needs."""
        model, stored = load(model_bytes)
        for name, x in model.inputs.items():
            require(
                not (x.is_sequence or x.is_optional), f"the input '{name}', which is no tensor,"
            )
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
        self._config = config = copy.deepcopy(config)
        inputs = [name for name in model.inputs if name in config.input_names_require_grad]
        self._leaves = (inputs, list(trained)) if config.build_gradient_graph else ([], [])
        leaves = [*self._leaves[0], *self._leaves[1]]
        self._passes = Passes(interpreter, stored, list(exposed), leaves)
        self._built = None

    def build(self, input_shapes: Sequence[Sequence[int]] | None = None) -> None:
        """`input_shapes` fixes the shapes of the user's inputs, which otherwise stay dynamic."""
        if self._passes is None:
            raise RuntimeError("call initialize() before build()")
        shapes: dict[str, Any] = {name: x.shape for name, x in self._passes.model.inputs.items()}
        if input_shapes is not None:
            if len(input_shapes) != len(shapes):
                raise ValueError(f"input_shapes needs one shape for each of {list(shapes)}")
            shapes = dict(zip(shapes, input_shapes, strict=True))
        for name, shape in shapes.items():
            if shape is None:
                raise ValueError(f"the input '{name}' has no rank, so pass input_shapes")
        config, trace = self._config, self._passes.trace(shapes)
        split = Split(trace, config.use_memory_efficient_gradient, config.enable_caching)
        backward = split.backward() if trace.gradients else None
        self._built = split.forward(), backward, self._info(trace, split)
        counts = f"saves {len(split.extra_outputs)} tensors, and caches {len(split.casts)} casts"
        log(config.loglevel, LogLevel.INFO, f"The forward model {counts}.")

    def get_forward_model(self) -> bytes:
        return _as_bytes(self._results()[0], "save_forward_model")

    def get_backward_model(self) -> bytes:
        return _as_bytes(self._backward(), "save_backward_model")

    def save_forward_model(self, path: FilePath, external_data: bool | None = None) -> None:
        """With `external_data`, as past 2 GB, the weights that it holds go to `<path>.data`."""
        self._results()[0].save(path, external_data)

    def save_backward_model(self, path: FilePath, external_data: bool | None = None) -> None:
        """With `external_data`, as past 2 GB, the weights that it holds go to `<path>.data`."""
        self._backward().save(path, external_data)

    def get_graph_info(self) -> GraphInfo:
        return self._results()[2]

    def _backward(self) -> Written:
        model = self._results()[1]
        if model is None:
            raise RuntimeError(
                "there is no backward model: build_gradient_graph is off, or nothing is trained"
            )
        return model

    def _results(self) -> tuple[Written, Written | None, GraphInfo]:
        if self._built is None:
            raise RuntimeError("call initialize() and build() first")
        return self._built

    def _info(self, trace: Trace, split: Split) -> GraphInfo:
        inputs, trained = self._leaves
        has_gradient = [f"{name}_grad" in trace.output_gradients for name in trace.outputs]
        return GraphInfo(
            user_input_names=list(trace.inputs),
            user_input_grad_names=[f"{name}_grad" for name in inputs],
            initializer_names=list(self._config.initializer_names),
            initializer_names_to_train=list(self._config.initializer_names_to_train),
            initializer_grad_names_to_train=[f"{name}_grad" for name in trained],
            user_output_names=list(trace.outputs),
            output_grad_indices_non_differentiable=[i for i, x in enumerate(has_gradient) if not x],
            required_grad=[i for i, x in enumerate(has_gradient) if x],
            saved_names=[*split.extra_outputs, *split.casts.values()],
            cached_node_arg_names=list(split.casts.values()),
        )
