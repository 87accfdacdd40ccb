"""Writes part of an FX graph as an ONNX model that other programs can run."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx
import sympy
import torch
from onnx import helper
from torch import fx

from torch_ort._fx.segment import example_of, tensors_of
from torch_ort._fx.symbols import NotLowerable
from torch_ort._private import first_expression, without_dispatch_modes
from torch_ort._tracing.assumptions import assumptions_of, in_words
from torch_ort._writing.folding import Folder
from torch_ort._writing.graph import CODES, Node, Stored, Type
from torch_ort._writing.lowering import Lowering
from torch_ort._writing.model import Model
from torch_ort._writing.opsets import checked_opset, fit_opset
from torch_ort._writing.patterns import fuse_patterns
from torch_ort._writing.protos import Scopes
from torch_ort._writing.sizes import SizedGraph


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
        self._for_inference = for_inference
        self.g = SizedGraph(checked_opset(opset), names)

    def write(self, assumptions: Iterable[Any], stored: Iterable[Stored] = ()) -> Model:
        """`stored` has the tensor of each Stored node."""
        g = self.g
        names = []
        for x in stored:
            names.append(g.store(x.tensor, g.fresh_name(x.name, numbered=False), x.is_learned))
            if x.is_frozen:
                g.frozen.add(names[-1])
        lowering = Lowering(g, self._for_inference, names)
        kept = [] if self._for_inference else list(g.constants)
        with without_dispatch_modes(), torch.no_grad():
            lowering.take(self._inputs)
            checks = [self._check(each) for each in assumptions]
            lowering.compute(node for _, node in self._outputs)
            results = [lowering.values[node] for _, node in self._outputs]
            roots = [*checks, *results]
            Folder(g, roots, kept).run()
            if self._for_inference:
                fuse_patterns(g, roots)
            g.prune(roots)
            fit_opset(g)
            uses = g.prune(roots)
        weights = {name: x for name, x in g.constants.items() if uses[name] or name in kept}
        return Model(self._outline(results, checks), weights, weights.keys() - g.learned)

    def _check(self, assumption: Any) -> str:
        """ONNX has no assertion, but an index out of range is an error that names its node."""
        g, words = self.g, in_words(assumption, self._axis_names)
        try:
            breach = g.number(sympy.Not(assumption), torch.int64)
        except NotLowerable:
            raise NotImplementedError(
                f"the axes cannot be dynamic: the model needs {words}"
            ) from None
        result = g.add("Gather", g.constant([0]), breach)
        g.producers[result].name = f"this model is only for sizes with {words}"
        return result

    def _declare(self, name: str, node: fx.Node) -> onnx.ValueInfoProto:
        example = example_of(node)
        sizes: list[int | str | None] = []
        for size, term in zip(example.shape, Type.of(example).shape, strict=True):
            is_own = node in self._inputs and not term.is_Number
            symbol = str(first_expression(size) if is_own else term)
            unnamed = str(term) if term.is_Symbol and is_own else None
            named = self._axis_names.get(symbol) or self._axis_names.get(str(term), unnamed)
            sizes.append(int(term) if term.is_Number else named)
        return helper.make_tensor_value_info(name, CODES[example.dtype], sizes)

    def _outline(self, results: Sequence[str], checks: Sequence[str]) -> onnx.ModelProto:
        g, renamed = self.g, dict[str, str]()
        computed = {x for node in g.nodes for x in node.outputs}
        for (name, _), result in zip(self._outputs, results, strict=True):
            if result in computed and result not in renamed:
                renamed[result] = name
            else:
                g.nodes.append(Node("Identity", [result], [name]))
        graph = helper.make_graph(
            Scopes(g, renamed).write(g.nodes, [*checks, *results]),
            "torch_ort",
            [self._declare(x, node) for node, x in self._inputs.items() if x not in g.constants],
            [self._declare(name, node) for name, node in self._outputs],
        )
        return helper.make_model(
            graph,
            producer_name="torch_ort",
            opset_imports=[helper.make_opsetid("", g.opset)],
            ir_version={17: 8, 18: 8, 19: 9}.get(g.opset, 10),
        )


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
    for node, name in inputs.items():
        if node in weights:
            writer.g.store(weights[node].detach(), name, weights[node].requires_grad)
    return writer.write(assumptions_of(map(example_of, inputs)))
