"""A model's graphs as lists of nodes. Each value gets a name that is unique in the whole model."""

import copy
import functools
import graphlib
import itertools
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, external_data_helper, numpy_helper

from torch_ort._onnx import dtypes, known, limits, schemas, storage
from torch_ort._onnx.binding import Binding
from torch_ort._onnx.known import Known
from torch_ort._onnx.model import domain_of
from torch_ort._onnx.ops.legacy import FIRST_USUAL_OPSET, upgraded
from torch_ort._onnx.table import UNFOLDED, require

# With one of these, a node may give a type that none of its inputs has.
_TYPE_ATTRIBUTES = {"dtype", "output_datatype", "output_dtype", "stash_type", "to", "value"}


class Scope:
    def __init__(self, opsets: Mapping[str, int], stored: Collection[str]) -> None:
        self.opsets, self.stored = opsets, stored
        self.memories: dict[Any, dict[Any, Any]] = {}  # by op and attributes
        self._names = ChainMap[str, str]()
        self._taken, self._numbers = set(stored), itertools.count(1)

    def inner(self, opsets: Mapping[str, int] | None = None) -> "Scope":
        scope = Scope({**self.opsets, **(opsets or {})}, ())
        scope.stored, scope._taken, scope._numbers = self.stored, self._taken, self._numbers
        scope._names = self._names.new_child()
        return scope

    def define(self, name: str, key: str | None = None) -> str:
        """With a key, the name is another one for that stored tensor."""
        if name in self._names.maps[0]:
            raise ValueError(f"the model defines '{name}' twice")
        unique = name if key is None else key
        while key is None and unique in self._taken:
            unique = f"{name}#{next(self._numbers)}"
        self._taken.add(unique)
        self._names[name] = unique
        return unique

    def find(self, name: str) -> str:
        if name and name not in self._names:
            raise ValueError(f"the model uses '{name}', which nothing defines")
        return name and self._names[name]


def _attribute(proto: AttributeProto, scope: Scope) -> Any:
    if proto.type == AttributeProto.GRAPH:
        return Graph(proto.g, scope.inner())
    if proto.type == AttributeProto.TENSOR:
        dtypes.name_of(proto.t.data_type)
        require(not external_data_helper.uses_external_data(proto.t), "an external attribute")
        limits.require_stored_shape(proto.t.dims)
        return numpy_helper.to_array(proto.t)
    value = onnx.helper.get_attribute_value(proto)
    if proto.type == AttributeProto.STRINGS:
        return [each.decode() for each in value]
    return value.decode() if isinstance(value, bytes) else value


class Node:
    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.description = schemas.describe(proto)
        name, self.schema = schemas.look_up(proto, scope.opsets)
        self.op, self.opset = name or proto.op_type, scope.opsets.get(domain_of(proto.domain), 1)
        self.inputs = list(map(scope.find, proto.input))
        self.outputs = list(map(scope.find, proto.output))
        try:
            self.attributes = {x.name: _attribute(x, scope) for x in proto.attribute}
            if name and self.schema and not self.schema.domain and self.opset < FIRST_USUAL_OPSET:
                self.op, self.attributes = upgraded(name, self.attributes)
            # With no binding, the op is a function of ONNX's, whose body depends on the inputs.
            self.binding = (
                Binding(self.op, self.schema, self.inputs, self.attributes) if name else None
            )
        except NotImplementedError as error:
            raise NotImplementedError(f"in {self.description}: {error}") from None
        self.proto, self.scope = proto, scope
        self.graphs = [x for x in self.attributes.values() if isinstance(x, Graph)]
        self.reads = {*filter(None, self.inputs), *(x for y in self.graphs for x in y.captured)}
        self.folds = bool(name) and name not in UNFOLDED
        self.names_a_type = bool(self.graphs) or not _TYPE_ATTRIBUTES.isdisjoint(self.attributes)
        self.last_fold: tuple[Sequence[Any], Sequence[Any]] | None = None  # inputs and results
        self.memory: dict[Any, Any] = {}  # results that were folded, or bodies
        if self.folds and not self.graphs:  # a model's layers repeat their arithmetic on sizes
            attributes = (x.SerializeToString() for x in proto.attribute)
            kind = self.op, self.opset, *map(bool, self.outputs), *attributes
            self.memory = scope.memories.setdefault(kind, {})

    def settings(self) -> list[str]:
        return self.binding.settings() if self.binding else []

    def replaced(self, op: str, inputs: list[str], attributes: dict[str, Any]) -> "Node":
        """Another way to compute the same outputs."""
        node = copy.copy(self)
        node.op, node.inputs, node.attributes, node.reads = (
            op,
            inputs,
            attributes,
            {*filter(None, inputs)},
        )
        node.binding, node.memory = Binding(op, None, inputs, attributes), {}
        node.last_fold = None
        return node


def _in_order(nodes: list[Node]) -> list[Node]:
    makers = {name: i for i, node in enumerate(nodes) for name in node.outputs}
    needs = {i: [makers[x] for x in node.reads if x in makers] for i, node in enumerate(nodes)}
    if all(maker < i for i, each in needs.items() for maker in each):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        culprit = nodes[error.args[1][0]].description
        raise ValueError(f"the model has a cycle through {culprit}") from None


def _stored_key(node: onnx.NodeProto, scope: Scope) -> str | None:
    is_constant = node.op_type == "Constant" and not domain_of(node.domain)
    key = storage.key_of(node.attribute[0].t) if is_constant and len(node.attribute) == 1 else None
    return key if key in scope.stored else None


class Graph:
    def __init__(self, proto: onnx.GraphProto, scope: Scope) -> None:
        for tensor in proto.initializer:
            scope.define(tensor.name, storage.key_of(tensor))
        given = {x.name for x in proto.initializer}
        self.inputs = [scope.define(x.name) for x in proto.input if x.name not in given]
        computing = []
        for each in proto.node:
            key = _stored_key(each, scope)
            computing += [each] if key is None else []
            for name in filter(None, each.output):
                scope.define(name, key)
        self.constants: dict[str, Known] = {}
        nodes = [Node(each, scope) for each in computing]
        self.nodes = _in_order([node for node in nodes if not self._takes_in(node)])
        self.outputs = [scope.find(x.name) for x in proto.output]
        self.output_types = [x.type for x in proto.output]
        # From batch norm's statistics to their new values.
        self.updates = {
            old: new
            for node in self.nodes
            if node.op == "BatchNormalization"
            for old, new in zip(node.inputs[3:], node.outputs[1:], strict=False)
            if new and old in scope.stored
        }
        made = {name for node in self.nodes for name in node.outputs}
        read = {*self.outputs, *(name for node in self.nodes for name in node.reads)}
        self.captured: set[str] = read - made - {*self.inputs, *self.constants}
        self.steps = self._schedule()  # each node, and the values that it is the last to read

    @functools.cached_property
    def wide_constants(self) -> dict[str, Known]:
        return {name: known.without_float16(x) for name, x in self.constants.items()}

    def with_nodes(self, nodes: list[Node]) -> "Graph":
        graph = copy.copy(self)
        graph.nodes = nodes
        graph.steps = graph._schedule()
        return graph

    def all_nodes(self) -> list[Node]:
        """With those of the graphs inside it."""
        inner = (x for node in self.nodes for graph in node.graphs for x in graph.all_nodes())
        return [*self.nodes, *inner]

    def _takes_in(self, node: Node) -> bool:
        value = node.attributes.get("value") if node.op == "Constant" else None
        if not isinstance(value, np.ndarray) or not known.fits(value):
            return False
        self.constants[node.outputs[0]] = value
        return True

    def _schedule(self) -> list[tuple[Node, list[str]]]:
        """The device stores only the values that a tensor still refers to."""
        intermediates = {name for node in self.nodes for name in node.outputs}
        intermediates -= {*self.outputs, *self.updates.values()}
        steps = []
        for node in reversed(self.nodes):
            steps.append((node, list(node.reads & intermediates)))
            intermediates -= node.reads
        return steps[::-1]
