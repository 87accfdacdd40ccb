"""Traces a call, with examples that make the graph right for the sizes of its arguments."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch_ort._diagnostics.explain import line_that_raised
from torch_ort._export.complex_numbers import in_real_numbers
from torch_ort._export.nesting import Leaf
from torch_ort._export.signature import Call, as_real, results_of
from torch_ort._export.steering import ExportSteering
from torch_ort._fx.segment import example_of
from torch_ort._private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
)
from torch_ort._tracing.assumptions import assumptions_of, in_words
from torch_ort._tracing.markers import Stored
from torch_ort._tracing.tracer import Input, Tracer, attributes_restored

# A dynamic axis: its name, and its size in the example.
Axis = tuple[str, int]
Axes = Sequence[Mapping[int, str]]


@dataclass
class Trace:
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    results: list[Leaf]
    stored: list[Stored]
    updated: list[Tensor]
    symbols: dict[Axis, sympy.Symbol]
    assumptions: list[Any]

    @property
    def axis_names(self) -> dict[str, str]:
        """Axes of one name and different sizes are told apart: a runtime takes them as equal."""
        names: dict[str, str] = {}
        for (name, size), symbol in self.symbols.items():
            names[symbol.name] = f"{name}_{size}" if name in names.values() else name
        return names

    def broken_by(self, sizes: Mapping[Axis, int]) -> list[Any]:
        values = {self.symbols[axis]: sympy.Integer(size) for axis, size in sizes.items()}
        return [each for each in self.assumptions if not each.xreplace(values)]


def dynamic_axes_of(call: Call, axes: Axes) -> list[dict[int, Axis]]:
    pairs = zip(call.examples, axes, strict=True)
    return [{i: (name, x.size(i)) for i, name in named.items()} for x, named in pairs]


def _trace_with(call: Call, axes: Axes, hints: Mapping[Axis, int], opset: int) -> Trace:
    tracer = Tracer(functools.partial(ExportSteering, call.module, opset))
    sizes = {axis: tracer.size(axis[0], hint, key=axis) for axis, hint in hints.items()}
    examples = [
        Input([sizes[own[i]] if i in own else n for i, n in enumerate(x.shape)], x.dtype)
        for x, own in zip(call.examples, dynamic_axes_of(call, axes), strict=True)
    ]
    returned: list[list[Leaf]] = []  # by each call, of which the first is for the usual sizes

    def once(*inputs: Tensor) -> list[Tensor]:
        with attributes_restored(call.module):
            returned.append(results_of(call([x.clone() for x in inputs])))
        if not returned[-1]:
            raise ValueError("the call returns no tensor, so there is nothing to export")
        return [as_real(tracer.steering.current(leaf.tensor)) for leaf in returned[-1]]

    with torch.no_grad(), _explained():
        inputs, outputs = in_real_numbers(*tracer.trace(once, examples))
    tracer.require_dynamic_sizes()
    steering = tracer.steering
    assert isinstance(steering, ExportSteering)
    symbols = {axis: tracer.symbol(size) for axis, size in sizes.items()}
    assumptions = assumptions_of(map(example_of, inputs))
    return Trace(
        inputs, outputs, returned[0], steering.stored, steering.updated(), symbols, assumptions
    )


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
        raise NotImplementedError(
            f"the code at {line_that_raised(error)} takes a branch that depends on the values in a "
            "tensor, or needs one as a Python number; keep it a tensor, and write a branch with "
            "torch.cond, torch.while_loop or torch.where"
        ) from error
    except DynamicOutputShapeException as error:
        raise NotImplementedError(
            f"{error.func} has no lowering to ONNX: its sizes depend on values\n"
            f"  at {line_that_raised(error)}"
        ) from error


def _hints_to_try(example: Mapping[Axis, int]) -> Iterator[dict[Axis, int]]:
    """A size of 0 or 1 would be traced as a constant. Other sizes may have to grow with it, as a
    mask's does, which is the sum of two lengths. A size such as `n - 1` must not be 1 either."""
    yield {axis: max(size, 2) for axis, size in example.items()}
    if any(example.values()):
        yield {axis: max(2 * size, 2) for axis, size in example.items()}
    if 1 in example.values():
        yield {axis: max(3 * size, 3) for axis, size in example.items()}
    if 0 in example.values():
        for grown in (axis for axis, size in example.items() if size > 1):
            yield {axis: max(size, 2) + 2 * (axis == grown) for axis, size in example.items()}


def trace(call: Call, axes: Axes, opset: int) -> Trace:
    example = {axis: axis[1] for each in dynamic_axes_of(call, axes) for axis in each.values()}
    errors: list[Exception] = []
    for hints in _hints_to_try(example):
        try:
            traced = _trace_with(call, axes, hints, opset)
        except Exception as error:
            errors.append(error)
            continue
        if not (broken := traced.broken_by(example)):
            return traced
        words = in_words(broken[0], traced.axis_names)
        errors.append(
            ValueError(
                f"a model with these dynamic axes would only be for sizes with {words}, which the "
                "example's are not; give an example with 2 or more on each dynamic axis"
            )
        )
    raise errors[0]
