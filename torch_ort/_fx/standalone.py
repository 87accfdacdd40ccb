"""Writes part of an FX graph as an ONNX model that other programs can run."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from torch_ort._fx.assumptions import assumptions
from torch_ort._fx.segment import Segment, example_of, tensors_of
from torch_ort._fx.symbols import NotLowerable, Symbols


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


def _lower(segment: Segment, inputs: Mapping[fx.Node, str], nodes: list[fx.Node]) -> None:
    for node, name in inputs.items():
        try:
            segment.handle(node)
        except NotLowerable as error:
            raise NotImplementedError(f"'{name}' cannot be exported: it has {error}") from None
    for node in nodes:
        if node.op != "get_attr" and node not in segment.members and not segment.try_add(node):
            raise NotImplementedError(f"{node.target} has no lowering to ONNX for these arguments")


def to_onnx(
    inputs: Mapping[fx.Node, str],
    outputs: Iterable[tuple[str, fx.Node]],
    weights: Mapping[fx.Node, torch.Tensor],
    axis_names: Mapping[str, str],
    opset: int | None = None,
) -> bytes:
    """The model that computes `outputs` from `inputs`, which may be any nodes.

    An input that is among `weights` is stored in the model. `axis_names` renames size symbols.
    """
    results = list(outputs)
    nodes = ancestors((node for _, node in results), inputs)
    names, stored = dict(inputs), dict(weights)
    for node in nodes:
        if node.op == "get_attr":
            names[node] = f"constant:{node.name}"
            stored[node] = operator.attrgetter(str(node.target))(node.graph.owning_module)
    for name, count in Counter([*names.values(), *(name for name, _ in results)]).items():
        if count > 1:
            raise ValueError(f"two of the model's inputs and outputs would be named '{name}'")

    with _disable_current_modes():
        symbols = Symbols(inputs)
        segment = Segment(symbols)
        _lower(segment, names, nodes)
        for _, node in results:
            segment.lowering.output(segment.handle(node), list(range(example_of(node).dim())))
        data = {node: weight.detach().cpu().contiguous() for node, weight in stored.items()}
        axes = [(str(example_of(s.placeholder).size(s.axis)), s) for s in symbols.sources]
        model: torch.Tensor = segment.lowering.export(
            tuple((names[node], data.get(node)) for node in segment.inputs),
            [name for name, _ in results],
            tuple(
                (axis_names.get(symbol, symbol), segment.inputs.index(s.placeholder), s.axis)
                for symbol, s in axes
            ),
            tuple(assumptions(symbols, axis_names)),
            opset,
        )
        return model.numpy().tobytes()
