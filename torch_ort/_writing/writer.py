"""Writes part of an FX graph as an ONNX model that other programs can run."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from torch import fx

from torch_ort._fx.segment import example_of, tensors_of
from torch_ort._fx.symbols import NotLowerable, expression
from torch_ort._private import first_expression, without_dispatch_modes
from torch_ort._tracing.assumptions import assumptions_of, in_words
from torch_ort._tracing.markers import Stored
from torch_ort._writing.lowering import Lowering
from torch_ort._writing.model import Model
from torch_ort._writing.tensors import CODES

OPSETS = range(17, 24)


def _domains(graph: onnx.GraphProto) -> set[str]:
    inner = (x.g for node in graph.node for x in node.attribute if x.HasField("g"))
    return {node.domain for node in graph.node}.union(*map(_domains, inner))


def checked_opset(opset: int | None) -> int:
    if opset is not None and (not isinstance(opset, int) or opset not in OPSETS):
        raise ValueError(
            f"opset {opset!r} cannot be written; choose one from {OPSETS[0]} to {OPSETS[-1]}"
        )
    return opset or OPSETS[-1]


def ancestors(nodes: Iterable[fx.Node], given: Collection[fx.Node] = ()) -> list[fx.Node]:
    """The tensor nodes that it takes to compute `nodes` from the `given` ones, in graph order."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and node not in given and tensors_of(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


class Writer:
    def __init__(
        self,
        inputs: Mapping[fx.Node, str],
        outputs: Iterable[tuple[str, fx.Node]],
        axis_names: Mapping[str, str],
        opset: int | None,
        for_inference: bool,
    ) -> None:
        """A model for inference has its weights folded, and ONNX's own ops for whole layers."""
        self._inputs, self._outputs, self._axis_names = inputs, list(outputs), axis_names
        names = [*inputs.values(), *(name for name, _ in self._outputs)]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"two of the model's inputs and outputs would be named '{name}'")
        self._opset, self._for_inference = checked_opset(opset), for_inference

    def write(
        self,
        assumptions: Iterable[Any],
        stored: Sequence[Stored],
        weights: Mapping[fx.Node, torch.Tensor],
    ) -> Model:
        """`stored` has the tensor of each Stored marker, and `weights` those of some inputs."""
        with without_dispatch_modes(), torch.no_grad():
            lowering = Lowering(self._opset, self._for_inference, stored)
            lowering.take(self._inputs, weights)
            for assumption in assumptions:
                words = in_words(assumption, self._axis_names)
                try:
                    lowering.require(assumption, f"this model is only for sizes with {words}")
                except NotLowerable:
                    raise NotImplementedError(
                        f"the axes cannot be dynamic: the model needs {words}"
                    ) from None
            graph, tensors = lowering.write(dict(self._outputs))
        graph.name = "torch_ort"
        graph.input.extend(
            self._declare(name, x) for x, name in self._inputs.items() if x not in weights
        )
        graph.output.extend(self._declare(name, node) for name, node in self._outputs)
        outline = helper.make_model(
            graph,
            producer_name="torch_ort",
            opset_imports=[
                helper.make_opsetid(x, 1 if x else self._opset)
                for x in sorted({"", *_domains(graph)})
            ],
            ir_version={17: 8, 18: 8, 19: 9}.get(self._opset, 10),
        )
        fixed = {name for name, _, is_learned in tensors if not is_learned}
        return Model(outline, {name: tensor for name, tensor, _ in tensors}, fixed)

    def _declare(self, name: str, node: fx.Node) -> onnx.ValueInfoProto:
        example = example_of(node)
        sizes: list[int | str | None] = []
        for size in example.shape:
            term = expression(size)
            is_own = node in self._inputs and not term.is_Number
            symbol = str(first_expression(size) if is_own else term)
            unnamed = str(term) if term.is_Symbol and is_own else None
            named = self._axis_names.get(symbol) or self._axis_names.get(str(term), unnamed)
            sizes.append(int(term) if term.is_Number else named)
        return helper.make_tensor_value_info(name, CODES[example.dtype], sizes)


def to_model(
    inputs: Mapping[fx.Node, str],
    outputs: Iterable[tuple[str, fx.Node]],
    weights: Mapping[fx.Node, torch.Tensor],
    axis_names: Mapping[str, str],
    opset: int | None = None,
) -> Model:
    """The model that computes `outputs` from `inputs`, which may be any nodes.

    An input that is among `weights` is stored in the model as it is, under its name. `axis_names`
    renames size symbols.
    """
    writer = Writer(inputs, outputs, axis_names, opset, for_inference=False)
    return writer.write(assumptions_of(map(example_of, inputs)), (), weights)
