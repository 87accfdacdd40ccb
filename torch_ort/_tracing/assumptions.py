"""Finds the conditions on sizes without which a trace would be wrong.

A trace takes one side of each branch on a size: in the user's code, and in ops such as a slice that
may reach past the end. PyTorch notes each as a guard.
"""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from torch_ort._private import (
    ConstantSource,
    FakeTensorMode,
    first_expression,
    is_choosing_strides,
    size_functions,
)

# Layouts and broadcasting ask these of nearly every size, and give the same values either way.
_ABOUT_0_AND_1 = {("!=", 0), ("!=", 1), (">", 0), (">", 1), (">=", 1), (">=", 2)}
_REMAINDERS = sympy.Mod, size_functions.Mod, size_functions.PythonMod


class _Guards(list[Any]):
    """A list that knows which of its guards only chose strides."""

    def __init__(self, shapes: ShapeEnv) -> None:
        self._shapes = shapes
        self.harmless: set[int] = set()

    def append(self, guard: Any) -> None:
        if is_choosing_strides(self._shapes, inspect.currentframe()):
            self.harmless.add(len(self))
        super().append(guard)


class Shapes(ShapeEnv):
    """The symbolic sizes of one trace."""

    guards: _Guards

    def __init__(self) -> None:
        super().__init__(duck_shape=False)
        self.guards = _Guards(self)
        self.assumed: dict[Any, None] = {}  # the conditions that count, whatever their form

    def size(self, example: int) -> Any:
        """A new symbolic size. Python code that branches on it sees the example."""
        hint = max(example, 2)  # 0 and 1 would be taken for constants
        source = ConstantSource(f"size_{len(self.var_to_range)}")
        symbol = self.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return self.create_symintnode(symbol, hint=hint)

    def fake_mode(self, kind: type[FakeTensorMode] = FakeTensorMode) -> Any:
        return kind(shape_env=self, allow_non_fake_inputs=True)

    def evaluate_sym_node(self, *arguments: Any, **keywords: Any) -> Any:
        count, ranges = len(self.guards), dict(self.var_to_range)
        answer = super().evaluate_sym_node(*arguments, **keywords)
        if ranges != self.var_to_range:  # a guard that narrows a range may answer later questions
            self.guards.harmless.difference_update(range(count, len(self.guards)))
        return answer


def _matters(guard: Any) -> bool:
    if isinstance(guard, sympy.And | sympy.Or):
        return (any if isinstance(guard, sympy.And) else all)(map(_matters, guard.args))
    if not guard.is_Relational:
        return guard is not sympy.true
    left, right = guard.canonical.args
    # A quotient is a size, even if it is that of a length that was padded by a remainder.
    is_remainder = left.has(*_REMAINDERS) and not isinstance(left, size_functions.FloorDiv)
    return is_remainder or (guard.canonical.rel_op, right) not in _ABOUT_0_AND_1


def assumptions_of(examples: Iterable[torch.Tensor]) -> list[Any]:
    """Those on the sizes of these inputs."""
    sizes: list[Any] = [n for x in examples for n in x.shape if isinstance(n, torch.SymInt)]
    if not sizes:
        return []
    shapes = sizes[0].node.shape_env
    known = {x for n in sizes for x in n.node.expr.free_symbols | first_expression(n).free_symbols}
    noted = (each.expr for i, each in enumerate(shapes.guards) if i not in shapes.guards.harmless)
    conditions = [*shapes.assumed, *filter(_matters, map(shapes.replace, noted))]
    unique = dict.fromkeys(x.canonical if x.is_Relational else x for x in conditions)
    return [x for x in unique if x.free_symbols <= known]


def in_words(term: Any, axis_names: Mapping[str, str]) -> str:
    names = {x: sympy.Symbol(axis_names.get(x.name, x.name)) for x in term.free_symbols}
    with sympy.evaluate(False):
        return str(term.xreplace(names))
