"""Runs an ONNX model with PyTorch's ops, on real tensors or under a tracer."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torch_ort._onnx import known, layer_ops, math_ops, shape_ops  # noqa: F401
from torch_ort._onnx.known import Known, Value
from torch_ort._onnx.model import Model, describe
from torch_ort._onnx.table import OPS, Context, Ints

_CPU = torch.device("cpu")
_TENSORS = Tensor, Tensor | None
_TENSORS_OR_NUMBERS = Tensor | float, Tensor | float | None
_LISTS = Ints, Ints | None, Sequence[float]


def _attributes(model: Model, proto: onnx.NodeProto) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return known.from_tensor(model.read(value))
        return value.decode() if isinstance(value, bytes) else value

    return {each.name: convert(onnx.helper.get_attribute_value(each)) for each in proto.attribute}


def _constant(model: Model, proto: onnx.NodeProto) -> Value:
    [(form, value)] = _attributes(model, proto).items()
    if form == "value":
        return value  # type: ignore[no-any-return]
    if not form.startswith(("value_int", "value_float")):
        raise NotImplementedError(f"{describe(proto)} has a {form}, which is not supported")
    return known.from_tensor(torch.from_numpy(np.array(value, "i8" if "int" in form else "f4")))


def _check(model: Model, proto: onnx.NodeProto) -> None:
    if proto.domain not in ("", "ai.onnx") or proto.op_type not in {*OPS, "Constant"}:
        name = ".".join(filter(None, (proto.domain, proto.op_type)))
        raise NotImplementedError(f"the op {name}, of {describe(proto)}, is not supported")
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {proto.domain: model.opset}
    try:
        if proto.op_type != "Constant" or len(proto.attribute) != 1:  # its data may be external
            onnx.checker.check_node(proto, context)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"{describe(proto)} is malformed: {error}") from None


class Node:
    def __init__(self, model: Model, proto: onnx.NodeProto) -> None:
        self.op, self.description = proto.op_type, describe(proto)
        self.inputs, self.outputs = list(proto.input), list(proto.output)
        self.attributes = _attributes(model, proto)
        self._function = OPS[self.op]
        parameters = inspect.signature(self._function).parameters
        self._takes_context = "context" in parameters
        first, *_ = listed = list(parameters.values())
        is_variadic = first.kind == first.VAR_POSITIONAL
        self._parameters = [first] * len(self.inputs) if is_variadic else listed[: len(self.inputs)]

    def inputs_to_know(self) -> list[str]:
        """Those that give sizes or settings, and so cannot be tensors."""
        takes_tensor = (*_TENSORS, *_TENSORS_OR_NUMBERS)
        pairs = zip(self.inputs, self._parameters, strict=True)
        return [name for name, each in pairs if name and each.annotation not in takes_tensor]

    def call(self, inputs: Sequence[Value | None], context: Context) -> Sequence[Value]:
        arguments = map(
            self._argument, self.inputs, inputs, self._parameters, [context] * len(inputs)
        )
        keywords = (
            {**self.attributes, "context": context} if self._takes_context else self.attributes
        )
        results = self._function(*arguments, **keywords)
        return results if isinstance(results, tuple) else (results,)

    @staticmethod
    def _argument(
        name: str, value: Value | None, parameter: inspect.Parameter, context: Context
    ) -> Any:
        kind = parameter.annotation
        if value is None:
            return parameter.default
        if kind in _TENSORS or (kind in _TENSORS_OR_NUMBERS and value.ndim > 0):
            return known.to_tensor(value, context.device)
        if isinstance(value, Tensor):
            if kind in _TENSORS_OR_NUMBERS:
                return value
            raise NotImplementedError(
                f"'{name}' gives its {parameter.name}, so it must follow from sizes and from "
                "initializers that stay in the model"
            )
        if kind is Known:
            return value
        return value.ravel().tolist() if kind in _LISTS else value.item()


class Interpreter:
    def __init__(self, model: Model) -> None:
        for proto in model.nodes:
            _check(model, proto)
        self.model = model
        self.nodes = [Node(model, proto) for proto in model.nodes if proto.op_type != "Constant"]
        self.constants = {
            proto.output[0]: _constant(model, proto)
            for proto in model.nodes
            if proto.op_type == "Constant"
        }

    def run(
        self, given: Mapping[str, Value], device: torch.device, training: bool = True
    ) -> dict[str, Value]:
        """Every value of the model, from its inputs, initializers and constants."""
        values = dict(given)
        for node in self.nodes:
            context = Context(self.model.opset, len(node.outputs), device, training)
            try:
                results = self.run_node(
                    node, [values[x] if x else None for x in node.inputs], context
                )
                if any(node.outputs[len(results) :]):
                    raise NotImplementedError(f"only {len(results)} of its outputs can be computed")
            except (NotImplementedError, torch.OutOfMemoryError) as error:
                raise type(error)(f"in {node.description}: {error}") from error
            except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
                raise ValueError(f"in {node.description}: {error}") from error
            values.update(zip(node.outputs, results, strict=False))
        return values

    def run_node(
        self, node: Node, inputs: Sequence[Value | None], context: Context
    ) -> Sequence[Value]:
        if not any(isinstance(x, Tensor) for x in inputs) and node.op != "Dropout":
            with contextlib.suppress(known.Undecided):
                return _fold(node, inputs, context)
        return node.call(inputs, context)


def _fold(node: Node, inputs: Sequence[Any], context: Context) -> Sequence[Value]:
    """Computes what is known from what is known."""
    if not any(map(known.is_symbolic, inputs)):
        with _disable_current_modes(), torch.autocast("cpu", enabled=False):
            results = node.call(
                inputs, Context(context.opset, context.output_count, _CPU, context.training)
            )
            folded = [known.from_tensor(x) if isinstance(x, Tensor) else x for x in results]
        if any(isinstance(x, Tensor) for x in folded):
            raise known.Undecided
        return folded
    if node.op == "Cast" and node.attributes["to"] == onnx.TensorProto.INT64:
        return inputs
    if node.op == "Shape":
        return _fold(node, [np.zeros(inputs[0].shape)], context)
    if node.op not in known.MOVES:
        return [known.arithmetic(node.op, inputs)]
    moved = len(inputs) if node.op == "Concat" else 1
    if any(map(known.is_symbolic, inputs[moved:])):
        raise known.Undecided
    return known.move(lambda x: _fold(node, [*x, *inputs[moved:]], context), inputs[:moved])
