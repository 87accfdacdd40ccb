"""Gives a file's weights the ties that they had in PyTorch, and undoes that for saving."""

from collections.abc import Mapping

import onnx
import torch
from onnx import helper
from torch import Tensor

from torch_ort._onnx import duplicates, origins
from torch_ort._onnx.duplicates import is_uniform


def _transposed_tables(graph: onnx.GraphProto, stored: Mapping[str, Tensor]) -> dict[str, str]:
    """For a head that is tied to an embedding, exporters store the table's transpose as well."""
    notes = {x.name: x.doc_string for x in graph.initializer}

    def matrices(op: str, position: int) -> list[str]:
        names = (x.input[position] for x in graph.node if x.op_type == op and x.input[position:])
        given = [name for name in dict.fromkeys(names) if name in notes]
        return [x for x in given if stored[x].dim() == 2 and stored[x].is_floating_point()]

    def key_of(name: str, matrix: Tensor) -> object:
        return notes[name], matrix.dtype, matrix.shape, tuple(matrix[-4:, -4:].flatten().tolist())

    tables = {key_of(x, stored[x].t()): x for x in matrices("Gather", 0)}
    found: dict[str, str] = {}
    for name in filter(origins.is_anonymous, matrices("MatMul", 1) if tables else ()):
        table = tables.get(key_of(name, head := stored[name]), name)
        if not origins.is_anonymous(table) and not is_uniform(head):
            found |= {name: table} if torch.equal(head, stored[table].t()) else {}
    return found


class Sharing:
    def __init__(self, skeleton: onnx.ModelProto, stored: Mapping[str, Tensor]) -> None:
        """The skeleton's nodes must have been checked."""
        self._skeleton, self._duplicates = skeleton, duplicates.find(skeleton, stored)
        is_exported = skeleton.producer_name in origins.EXPORTERS
        self._transposed = _transposed_tables(skeleton.graph, stored) if is_exported else {}
        for each in self._duplicates.values():
            self._transposed.pop(each.source, None)

    def __bool__(self) -> bool:
        return bool(self._duplicates or self._transposed)

    def to_run(self, stored: dict[str, Tensor]) -> onnx.ModelProto:
        """The skeleton with one initializer for each of PyTorch's weights. Changes `stored` too."""
        stored |= {name: stored[x.source].clone() for name, x in self._duplicates.items()}
        skeleton = duplicates.separated(self._skeleton, self._duplicates)
        graph = skeleton.graph
        for values in graph.initializer, graph.input:
            for index in reversed(range(len(values))):
                if values[index].name in self._transposed:
                    del values[index]
        for name, table in self._transposed.items():
            graph.node.insert(0, helper.make_node("Transpose", [table], [name]))
            del stored[name]
        return skeleton

    def to_save(self, stored: dict[str, Tensor]) -> onnx.ModelProto:
        """The file's skeleton, with only those duplicates separated that now differ."""
        stored |= {name: stored[table].t() for name, table in self._transposed.items()}
        changed = {
            name: x
            for name, x in self._duplicates.items()
            if not torch.equal(stored[name].cpu(), stored[x.source].cpu())
        }
        return duplicates.separated(self._skeleton, changed)
