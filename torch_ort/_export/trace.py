"""Traces a call so that the graph is right for every size of its dynamic axes, 1 included."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch_ort._explain import line_that_raised
from torch_ort._export import control_flow
from torch_ort._export.complex_numbers import in_real_numbers
from torch_ort._export.decisions import Decisions
from torch_ort._export.nesting import Leaf
from torch_ort._export.signature import Call, as_real, results_of
from torch_ort._export.steering import ExportSteering
from torch_ort._fx.assumptions import assumptions_of, in_words
from torch_ort._fx.segment import example_of, tensors_of
from torch_ort._fx.tracing import Tracer, attributes_restored
from torch_ort._private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    first_expression,
)
from torch_ort._writing.graph import Stored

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
    asked_if_one: set[str]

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

    def text(self) -> list[str]:
        """Of all that the outputs are computed with."""
        live = {*self.outputs}
        for node in reversed(self.outputs[0].graph.nodes):
            live.update(node.all_input_nodes if node in live else ())
        numbers = {node: i for i, node in enumerate(sorted(x for x in live if tensors_of(x)))}

        def describe(node: fx.Node) -> Any:
            return ("node", numbers[node]) if node in numbers else example_of(node)

        calls = (
            (x.target, fx.map_arg((x.args, x.kwargs), describe), example_of(x)) for x in numbers
        )
        return [*map(str, calls), str([*map(describe, self.outputs)]), str(self.assumptions)]


def dynamic_axes_of(call: Call, axes: Axes) -> list[dict[int, Axis]]:
    pairs = zip(call.examples, axes, strict=True)
    return [{i: (name, x.size(i)) for i, name in named.items()} for x, named in pairs]


class _Tracing:
    def __init__(self, call: Call, axes: Axes, hints: Mapping[Axis, int], opset: int) -> None:
        self._opset = opset
        self._call, self._axes, self._hints = call, dynamic_axes_of(call, axes), hints

    def run(self, as_one: Collection[str] = (), apart: Collection[str] = ()) -> Trace:
        """With the symbols in `as_one` said to be 1, and a branch for each of `apart` being 1."""
        decisions = Decisions(as_one)
        steering = ExportSteering(self._call.module, self._opset, decisions)
        tracer = Tracer(decisions, steering)
        sizes = {axis: tracer.size(str(axis), hint) for axis, hint in self._hints.items()}
        symbols = {axis: size.node.expr for axis, size in sizes.items()}
        fakes = [
            tracer.tensor(
                [sizes[axes[i]] if i in axes else n for i, n in enumerate(x.shape)], x.dtype
            )
            for x, axes in zip(self._call.examples, self._axes, strict=True)
        ]
        special = [axis for axis, symbol in symbols.items() if symbol.name in apart]
        self._steering, self._not_one = steering, set[Axis]()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _explained():
            inputs, outputs = tracer.trace(lambda *xs: self._branches(xs, special), fakes)
            inputs, outputs = in_real_numbers(inputs, outputs)
        for (name, _), size in sizes.items():
            if size.node.expr.is_number:
                place = decisions.fixed_at.get(first_expression(size).name)
                raise ValueError(
                    f"the axis '{name}' cannot be dynamic: the model needs {size} there"
                    + (f", at {place}" if place else "")
                )
        assumed = [*decisions.assumed, *assumptions_of(fakes)]
        assumed += [sympy.Ne(symbols[axis], 1) for axis in sorted(self._not_one)]
        unique = list(
            dict.fromkeys(each.canonical if each.is_Relational else each for each in assumed)
        )
        asked = decisions.asked_if_one
        return Trace(
            inputs,
            outputs,
            self._results,
            steering.stored,
            steering.updated(),
            symbols,
            unique,
            asked,
        )

    def _once(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._steering.forget_updates()
        with attributes_restored(self._call.module):
            self._results = results_of(self._call([x.clone() for x in inputs]))
        if not self._results:
            raise ValueError("the call returns no tensor, so there is nothing to export")
        return [as_real(self._steering.current(leaf.tensor)) for leaf in self._results]

    def _branches(self, inputs: Sequence[Tensor], special: Sequence[Axis]) -> list[Tensor]:
        if not special:
            return self._once(inputs)
        axis, *others = special
        places = [(i, k) for i, axes in enumerate(self._axes) for k, x in axes.items() if x == axis]
        single = list(inputs)
        for i, k in places:
            single[i] = single[i].index_select(k, torch.zeros(1, dtype=torch.int64))
        try:
            if_one = self._branches(single, others)
        except Exception:  # The code refuses that size, so the model does too.
            if_one = []
        otherwise = self._branches(inputs, others)
        if not control_flow.have_one_type(if_one, otherwise):
            self._not_one.add(axis)
            return otherwise
        size = inputs[places[0][0]].size(places[0][1])
        return control_flow.choose(
            torch.scalar_tensor(size, dtype=torch.int64) == 1, if_one, otherwise
        )

    def _treated_apart(self, general: Trace) -> set[str]:
        """The symbols for which the code does something else if it is told that they are 1."""
        apart: set[str] = set()
        pending, seen = [frozenset({x}) for x in sorted(general.asked_if_one)], set()
        while pending:
            ones = pending.pop(0)
            if ones in seen or not apart.isdisjoint(ones):
                continue
            seen.add(ones)
            try:
                other = self.run(as_one=ones)
            except Exception:
                other = None
            if other is None or other.text() != general.text():
                apart |= ones
            else:
                pending += [ones | {x} for x in sorted(other.asked_if_one)]
        return apart

    def for_all_sizes(self, example: Mapping[Axis, int]) -> Trace:
        general = self.run()
        if general.broken_by(example):  # which makes it of no use
            return general
        apart = self._treated_apart(general)
        return self.run(apart=apart) if apart else general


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
            traced = _Tracing(call, axes, hints, opset).for_all_sizes(example)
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
