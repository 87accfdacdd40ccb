"""Runs an ONNX model with PyTorch's ops, on real tensors or under a tracer."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor

from torch_ort._onnx import dtypes, folding, gradients, known, ops, schemas  # noqa: F401
from torch_ort._onnx.graph import Graph, Node, Scope
from torch_ort._onnx.known import Value
from torch_ort._onnx.model import Model
from torch_ort._onnx.table import Context

FAULTS = RuntimeError, TypeError, ValueError, LookupError, AssertionError, ArithmeticError
_MOST_BODIES = 64


def blamed(error: Exception, description: str) -> Exception:
    keeps_class = isinstance(error, NotImplementedError | torch.OutOfMemoryError)
    return (type(error) if keeps_class else ValueError)(f"in {description}: {error}")


@dataclass
class Frame:
    """The state of one run."""

    values: dict[str, Value]
    device: torch.device
    training: bool
    guarded: bool
    widens: bool
    run: Any = None


class Interpreter:
    def __init__(self, model: Model) -> None:
        self.model, self.graph = model, Graph(model.graph, Scope(model.opsets, model.stored))
        gradients.guard_softmaxes(self.graph.all_nodes())
        types = {name: dtypes.name_of(x.data_type) for name, x in model.stored.items()}
        types |= {name: x.type for name, x in model.inputs.items()}
        self._carried = {name: x for name, x in types.items() if x in dtypes.CARRIED}

    def run(
        self,
        given: Mapping[str, Value],
        device: torch.device,
        training: bool = True,
        guarded: bool = False,
        widens: bool = False,
    ) -> tuple[list[Value], dict[str, Value]]:
        """From the inputs and the stored tensors, the outputs, and batch norm's new statistics.

        `guarded` says that the caller traces again wherever sizes would compare otherwise.
        `widens` keeps each float16 value in float32, as the given ones must already be.
        """
        frame = Frame({**given, "": None}, device, training, guarded, widens)
        for name, kind in self._carried.items():
            if name in given:
                frame.values[name] = _carry(given[name], kind, device)
        frame.run = functools.partial(self._run_graph, frame)
        try:
            outputs = frame.run(self.graph, [frame.values[name] for name in self.model.inputs])
        finally:
            frame.run = None  # a cycle would keep the tensors alive
        return outputs, {old: frame.values[new] for old, new in self.graph.updates.items()}

    def run_node(self, node: Node, inputs: Sequence[Value], frame: Frame) -> Sequence[Value]:
        if not node.binding:
            return self._run_body(node, inputs, frame)
        if node.last_fold and (recalled := folding.recall(node, inputs)):
            return recalled
        context = Context(node.opset, node.outputs, frame.device, frame.training, frame.run)
        folded = folding.fold(node, inputs, context, frame.guarded) if node.folds else None
        return node.binding.call(inputs, context) if folded is None else folded

    def _run_graph(self, frame: Frame, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        values = frame.values
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"its graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        values.update(graph.wide_constants if frame.widens else graph.constants)
        values.update(zip(graph.inputs, inputs, strict=True))
        for node, last_reads in graph.steps:
            try:
                results = self.run_node(node, [values[name] for name in node.inputs], frame)
                if any(node.outputs[len(results) :]):
                    raise NotImplementedError(f"only {len(results)} of its outputs can be computed")
            except FAULTS as error:
                raise blamed(error, node.description) from error
            if frame.widens and node.names_a_type:
                results = list(map(known.without_float16, results))
            values.update(zip(node.outputs, results, strict=False))
            values[""] = None
            for name in last_reads:
                del values[name]
        return [values[name] for name in graph.outputs]

    def _run_body(self, node: Node, inputs: Sequence[Value], frame: Frame) -> list[Value]:
        assert node.schema is not None
        types = [_type_proto(x, frame.device) for x in inputs]
        key = tuple(x.SerializeToString() for x in types)
        if key not in node.memory:
            body, opsets = schemas.body_of(node.proto, node.schema, node.opset, types)
            if len(node.memory) >= _MOST_BODIES:
                node.memory.clear()
            node.memory[key] = Graph(body, node.scope.inner(opsets))
        named = [x for x, name in zip(inputs, node.inputs, strict=True) if name]
        results = iter(self._run_graph(frame, node.memory[key], named))
        return [next(results) if name else None for name in node.outputs]


def _carry(value: Value, kind: str, device: torch.device) -> Value:
    if isinstance(value, list):
        return [_carry(x, kind, device) for x in value]
    return value if value is None else dtypes.typed(known.to_tensor(value, device), kind)


def _type_proto(value: Value, device: torch.device) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        element = value[0] if value else np.zeros(0, np.float32)
        return helper.make_sequence_type_proto(_type_proto(element, device))
    x: Tensor | dtypes.Carried = known.to_typed(value, device)
    code = onnx.TensorProto.DataType.Value(dtypes.type_of(x))
    sizes = [size if type(size) is int else None for size in dtypes.bare(x).shape]
    return helper.make_tensor_type_proto(code, sizes)
