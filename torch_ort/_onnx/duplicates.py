"""Separates the weights that torch.onnx merged because their values were equal.

All layer norms of a new model have the same weight, and so has batch norm's variance. The file
keeps one, and training that would tie them all. Weights that were really tied have one name in
the exported module already, and stay tied.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx
from torch import Tensor

from torch_ort._onnx import limits, origins, storage

# These take their weights in the order of the PyTorch op that they stand for.
_IN_ORDER = {
    *("Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "LayerNormalization", "Mul"),
    "RMSNormalization",
}


@dataclass
class Duplicate:
    source: str  # the initializer that was kept
    # The nodes that read the source in its place, with the positions among their inputs.
    # Those that read an Identity node of its name need not be listed.
    reads: list[tuple[int, int]] = field(default_factory=list)


def is_uniform(x: Tensor) -> bool:
    return x.numel() == 0 or bool(x.amin() == x.amax())


def _layer_of(node: onnx.NodeProto) -> str:
    """A module's second call has a suffix: `/block/fc_1/MatMul` after `/block/fc/MatMul`."""
    return re.sub(r"_\d+(?=/|$)", "", node.name)


def _by_identity(graph: onnx.GraphProto, floats: Mapping[str, Tensor]) -> dict[str, Duplicate]:
    """The TorchScript exporter writes `norm2.weight = Identity(norm1.weight)`.

    It also folds a weight once for each use, and merges those. So a tensor without a name of its
    own is a duplicate only in another layer, and where equal values are no sign of a tie.
    """
    outputs = {x.name for x in graph.output}
    sources = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Identity"
        and re.fullmatch(r"Identity_\d+", node.name)
        and node.input[0] in floats
        and node.output[0] not in outputs
    }
    uniform = {name for name in set(sources.values()) if is_uniform(floats[name])}
    found = {name: Duplicate(x) for name, x in sources.items() if not origins.is_anonymous(name)}
    has_cloned_layers = any(x.source not in uniform for x in found.values())
    reads = [(i, j, x) for i, node in enumerate(graph.node) for j, x in enumerate(node.input)]
    firsts = {(x, _layer_of(graph.node[i])): x for i, _, x in reads if x in floats}
    for index, position, name in reads:
        if name in sources and origins.is_anonymous(name):
            source = sources[name]
            first = firsts.setdefault((source, _layer_of(graph.node[index])), name)
            if first != source and (has_cloned_layers or source in uniform):
                found.setdefault(first, Duplicate(source)).reads.append((index, position))
    return found


def _by_signature(graph: onnx.GraphProto, floats: Mapping[str, Tensor]) -> dict[str, Duplicate]:
    """The Dynamo exporter reads `norm1.weight` directly, and notes the argument that was meant."""
    signature, found = origins.signature_of(graph), dict[str, Duplicate]()
    kept = floats.keys() & {x.name for x in signature.values()}
    taken = {x.name for x in graph.input} | {name for x in graph.node for name in x.output}
    taken |= {x.name for x in graph.initializer}
    for index, node in enumerate(graph.node if kept else ()):
        positions = [i for i, name in enumerate(node.input) if name in floats]
        meant = [signature[x].name for x in origins.arguments_of(node) if x in signature]
        meant = meant[-1:] if node.op_type == "Add" else meant  # the bias of a linear layer
        if node.op_type in _IN_ORDER and len(positions) == len(meant):
            for position, name in zip(positions, meant, strict=True):
                source = node.input[position]
                is_merged = source in kept and name not in taken
                if is_merged and found.setdefault(name, Duplicate(source)).source == source:
                    found[name].reads.append((index, position))
    return found


def find(skeleton: onnx.ModelProto, stored: Mapping[str, Tensor]) -> dict[str, Duplicate]:
    """By their names in the exported module. The skeleton's nodes must have been checked."""
    if skeleton.producer_name != "pytorch":
        return {}
    graph = skeleton.graph
    floats = {
        x.name: stored[x.name] for x in graph.initializer if stored[x.name].is_floating_point()
    }
    found = _by_identity(graph, floats) | _by_signature(graph, floats)
    found = {name: x for name, x in found.items() if name not in stored}
    most = max(limits.DUPLICATES * sum(x.nbytes for x in stored.values()), limits.DUPLICATE_BYTES)
    size = sum(stored[x.source].nbytes for x in found.values())
    limits.require_within(size, most, "the number of bytes in duplicates of weights")
    return found


def separated(skeleton: onnx.ModelProto, duplicates: Mapping[str, Duplicate]) -> onnx.ModelProto:
    """A copy in which each duplicate is an initializer, with its name as its key."""
    skeleton = copy.deepcopy(skeleton)
    graph = skeleton.graph
    initializers, inputs = ({x.name: x for x in each} for each in (graph.initializer, graph.input))
    for name, duplicate in duplicates.items():
        graph.initializer.append(initializers[duplicate.source])
        graph.initializer[-1].name = name
        storage.point_to(graph.initializer[-1], location=f"#{name}")
        if duplicate.source in inputs:  # as all initializers must be before IR version 4
            graph.input.append(inputs[duplicate.source])
            graph.input[-1].name = name
        for index, position in duplicate.reads:
            graph.node[index].input[position] = name
    for index in reversed(range(len(graph.node))):
        if any(name in duplicates for name in graph.node[index].output):
            del graph.node[index]
    return skeleton
