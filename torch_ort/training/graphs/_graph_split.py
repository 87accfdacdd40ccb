"""Cuts a trace into a forward and a backward model."""

from collections.abc import Mapping

from torch import fx

from torch_ort._fx.segment import example_of
from torch_ort._writing.model import Model
from torch_ort._writing.writer import ancestors, to_model
from torch_ort.training.graphs._cast_cache import add_cast_cache
from torch_ort.training.graphs._graph_trace import Trace
from torch_ort.training.graphs._saved_values import is_cast, values_to_save

Names = dict[fx.Node, str]


def _names(nodes: Mapping[str, fx.Node]) -> Names:
    return {node: name for name, node in nodes.items()}


class Split:
    def __init__(self, trace: Trace, recomputes: bool, caches_casts: bool) -> None:
        self._trace = trace
        self._inputs, self._weights = _names(trace.inputs), _names(trace.initializers)
        outputs, returned = list(trace.outputs.values()), _names(trace.outputs)
        self.casts = {
            node: f"cast:{node.name}"
            for node in ancestors(outputs if caches_casts else ())
            if is_cast(node) and node.args[0] in self._weights
            if node not in returned and example_of(node).dim() > 0
        }
        given = {*trace.output_gradients.values(), *self.casts}
        gradients = list(trace.gradients.values())
        saved = values_to_save(self._inputs, outputs, gradients, given, recomputes)
        self._saved = {node: returned.get(node, f"saved:{node.name}") for node in saved}
        self.extra_outputs = {name: x for x, name in self._saved.items() if x not in returned}

    def forward(self) -> Model:
        inputs = self._inputs | self._weights | self.casts
        model = self._write(inputs, {}, self._trace.outputs | self.extra_outputs)
        sources = {name: self._weights[x.all_input_nodes[0]] for x, name in self.casts.items()}
        add_cast_cache(model, sources)
        return model

    def backward(self) -> Model:
        # An input with a dynamic size is taken even if only for its shape.
        dynamic = {
            node: name
            for node, name in self._inputs.items()
            if not all(type(size) is int for size in example_of(node).shape)
        }
        computed = ancestors(self._trace.gradients.values(), {*self._saved, *self.casts})
        read = {each for node in computed for each in node.all_input_nodes}
        casts = {node: name for node, name in self.casts.items() if node in read}
        inputs = dynamic | _names(self._trace.output_gradients) | self._saved | casts
        return self._write(inputs, self._inputs | self._weights, self._trace.gradients)

    def _write(self, inputs: Names, if_read: Names, outputs: Mapping[str, fx.Node]) -> Model:
        trace, read = self._trace, set(ancestors(outputs.values(), inputs))
        used = {x: name for x, name in (_names(trace.constants) | if_read).items() if x in read}
        stored = {node: x for node, x in trace.stored.items() if node in used}
        return to_model(inputs | used, outputs.items(), stored, trace.axis_names)
