import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import _config as shapes_config
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from torch_ort._fx.preparation import decompositions, unify_attention
from torch_ort._fx.segment import Segment, example_of, tensors_of
from torch_ort._fx.symbols import Symbols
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
        table = torch.export.default_decompositions()
        for op in [op for op in table.keys() if ops.has_rule(op.name())]:  # noqa: SIM118
            del table[op]
        table.update(decompositions())
        decomposed: ExportedProgram = program.run_decompositions(table)
    return decomposed


class _Exporter:
    def __init__(self, program: ExportedProgram, names: list[str], axes: DynamicAxes) -> None:
        self._program = program
        placeholders = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        passed = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        self._names = dict(zip(passed, names, strict=True))
        self._axes = {node: axes.get(position, {}) for position, node in enumerate(passed)}
        self._stored = {node: str(spec.target) for node, spec in specs.items() if spec.target}
        self._symbols = Symbols(passed)
        self._segment = Segment(self._symbols)

    def model_bytes(self) -> torch.Tensor:
        segment = self._segment
        for node in self._names:
            if tensors_of(node):
                segment.handle(node)  # an input that is not used is an input all the same
        for node in self._program.graph.nodes:
            computes = (
                node.op == "call_function" and tensors_of(node) and node not in segment.members
            )
            if computes and not segment.try_add(node):
                raise NotImplementedError(
                    f"{node.target} has no lowering to ONNX for these arguments"
                )
        results = zip(
            self._program.graph.output_node().args[0],
            self._program.graph_signature.output_specs,
            strict=True,
        )
        outputs = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
        if not outputs:
            raise ValueError("the call returns no tensor, so there is nothing to export")
        for node in outputs:
            segment.lowering.output(segment.handle(node), list(range(example_of(node).dim())))
        names = ["output"] if len(outputs) == 1 else [f"output_{i}" for i in range(len(outputs))]
        names = [f"{name}_" if name in self._names.values() else name for name in names]
        symbols = tuple(
            (self._axes[s.placeholder][s.axis], segment.inputs.index(s.placeholder), s.axis)
            for s in self._symbols.sources
        )
        data: torch.Tensor = segment.lowering.export(
            tuple(map(self._input, segment.inputs)), names, symbols
        )
        return data

    def _input(self, node: fx.Node) -> tuple[str, torch.Tensor | None]:
        if node in self._names:
            return self._names[node], None
        name = self._stored[node]
        weight = {**self._program.constants, **self._program.state_dict}[name]
        assert isinstance(weight, torch.Tensor)
        return name, weight.detach().cpu().contiguous()


def export(
    fn_or_module: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    path: str | os.PathLike[str],
    dynamic_axes: DynamicAxes | None = None,
) -> None:
    """Writes what `fn_or_module(*args)` computes as a standard ONNX model.

    `dynamic_axes` maps an argument's position to `{axis: name}`.
    """
    arguments = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    axes = _normalized(arguments, dynamic_axes or {})
    program = _trace(fn_or_module, arguments, axes)
    with _disable_current_modes():
        data = _Exporter(program, _argument_names(fn_or_module, len(arguments)), axes).model_bytes()
    Path(path).write_bytes(data.numpy().data)
