import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import _config as shapes_config
from torch.utils._pytree import tree_leaves

from torch_ort._files import FilePath, replace_file
from torch_ort._fx.attention import unify_attention
from torch_ort._fx.preparation import decompositions, plain_cpu_ops, split_composites
from torch_ort._fx.segment import example_of, is_random, tensors_of
from torch_ort._fx.standalone import ancestors, to_onnx
from torch_ort._native import ops

DynamicAxes = Mapping[int, Mapping[int, str]]


class _Call(torch.nn.Module):
    """Gives any callable a flat list of results, so that its classes need no registration."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, *arguments: Any) -> list[torch.Tensor]:
        return [x for x in tree_leaves(self.model(*arguments)) if isinstance(x, torch.Tensor)]


def _argument_names(model: Callable[..., Any], count: int) -> list[str]:
    function = model.forward if isinstance(model, torch.nn.Module) else model
    parameters = (
        [] if inspect.isbuiltin(function) else inspect.signature(function).parameters.values()
    )
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"input_{i}" for i in range(count)]


def _normalized(arguments: Sequence[Any], dynamic_axes: DynamicAxes) -> DynamicAxes:
    for position, argument in enumerate(arguments):
        is_nested = any(isinstance(x, torch.Tensor) for x in tree_leaves(argument))
        if is_nested and not isinstance(argument, torch.Tensor):
            raise ValueError(
                f"argument {position} holds tensors; pass each as an argument of its own"
            )
    for position, axes in dynamic_axes.items():
        if position not in range(len(arguments)) or not torch.is_tensor(arguments[position]):
            raise ValueError(
                f"dynamic_axes has the key {position!r}, which is no tensor's position"
            )
        rank = arguments[position].dim()
        for axis in axes:
            if axis not in range(-rank, rank):
                raise ValueError(f"dynamic_axes names axis {axis} of an argument with {rank} axes")
    return {
        position: {axis % arguments[position].dim(): name for axis, name in axes.items()}
        for position, axes in dynamic_axes.items()
    }


def _trace(
    model: Callable[..., Any], arguments: Sequence[Any], axes: DynamicAxes
) -> ExportedProgram:
    dense = tuple(x.clone().contiguous() if torch.is_tensor(x) else x for x in arguments)
    shapes = tuple(
        dict.fromkeys(axes[position], torch.export.Dim.DYNAMIC) if axes.get(position) else None
        for position in range(len(arguments))
    )
    # Otherwise an example with a batch of one would fix that size.
    with shapes_config.patch(backed_size_oblivious=True), torch.no_grad():  # type: ignore[attr-defined]
        program = torch.export.export(
            _Call(model), dense, dynamic_shapes=(shapes,) if axes else None
        )
        unify_attention(program.graph_module)
        split_composites(program.graph_module)
        table = torch.export.default_decompositions()
        for op in [op for op in table.keys() if ops.has_rule(op.name())]:  # noqa: SIM118
            del table[op]
        table.update(decompositions())
        decomposed: ExportedProgram = program.run_decompositions(table)
    return decomposed


def _model_bytes(program: ExportedProgram, names: list[str], axes: DynamicAxes) -> bytes:
    graph, signature = program.graph, program.graph_signature
    specs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    passed = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    inputs = {node: name for node, name in zip(passed, names, strict=True) if tensors_of(node)}
    results = zip(graph.output_node().args[0], signature.output_specs, strict=True)
    outputs = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    if not outputs:
        raise ValueError("the call returns no tensor, so there is nothing to export")
    needed = ancestors(outputs)
    for node in filter(is_random, needed):
        raise ValueError(
            f"the random op {node.target} cannot be exported; "
            "if it is dropout, call eval() on the module first"
        )
    stored = {
        node: str(specs[node].target) for node in needed if node in specs and node not in inputs
    }
    state: dict[str, Any] = {**program.constants, **program.state_dict}
    output_names = ["output"] if len(outputs) == 1 else [f"output_{i}" for i in range(len(outputs))]
    return to_onnx(
        inputs | stored,
        zip((f"{name}_" if name in names else name for name in output_names), outputs, strict=True),
        {node: state[name] for node, name in stored.items()},
        {
            str(example_of(passed[position]).size(axis)): name
            for position, named in axes.items()
            for axis, name in named.items()
        },
    )


def export(
    fn_or_module: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    path: FilePath,
    dynamic_axes: DynamicAxes | None = None,
) -> None:
    """Writes what `fn_or_module(*args)` computes as a standard ONNX model.

    `dynamic_axes` maps an argument's position to `{axis: name}`.
    """
    arguments = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    axes = _normalized(arguments, dynamic_axes or {})
    with plain_cpu_ops():
        program = _trace(fn_or_module, arguments, axes)
    replace_file(path, _model_bytes(program, _argument_names(fn_or_module, len(arguments)), axes))
