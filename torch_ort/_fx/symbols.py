"""Symbolic sizes, in the form that backend/compile/fx_lowering.h describes."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from torch_ort._private import size_functions

Size = int | torch.SymInt
Encoded = int | tuple[Any, ...]

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
}
TAGS = (
    (sympy.Add, "add"),
    (sympy.Mul, "mul"),
    (size_functions.FloorDiv, "floordiv"),
    ((sympy.Min, size_functions.Min), "min"),
    ((sympy.Max, size_functions.Max), "max"),
)


class NotLowerable(Exception):
    """A node has something that a graph cannot express, so PyTorch has to run it."""


@dataclass(frozen=True)
class Source:
    """Where a symbol gets its value: an integer input, or a size or stride of a tensor input."""

    placeholder: fx.Node
    method: str | None = None
    axis: int = 0


def expression(number: Any) -> Any:
    """A plain or symbolic number, as SymPy has it."""
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.expr if is_symbolic else sympy.sympify(number, strict=True)


def evaluate(size: Encoded, symbols: Sequence[int]) -> int:
    if isinstance(size, int):
        return size
    if size[0] == "symbol":
        return int(symbols[size[1]])
    return OPERATORS[size[0]](evaluate(size[1], symbols), evaluate(size[2], symbols))


def _sizes_in(placeholder: fx.Node) -> Iterable[tuple[Any, Source]]:
    value = placeholder.meta.get("val")
    if not isinstance(value, torch.Tensor):
        yield value, Source(placeholder)
    elif value.layout == torch.strided:
        for method in ("size", "stride"):
            for axis, size in enumerate(getattr(value, method)()):
                yield size, Source(placeholder, method, axis)


class Symbols:
    """The integers that a graph's inputs provide, from which its other sizes are computed."""

    def __init__(self, placeholders: Iterable[fx.Node]) -> None:
        self.sources: list[Source] = []
        self.hints: list[int] = []
        self._indices: dict[sympy.Expr, int] = {}
        found: list[tuple[Any, Source]] = [
            (size.node, source)
            for placeholder in placeholders
            for size, source in _sizes_in(placeholder)
            if isinstance(size, torch.SymInt) and size.node.has_hint()
        ]
        # A compound size becomes a symbol only if no input provides its parts.
        for size, source in sorted(found, key=lambda entry: not entry[0].expr.is_Symbol):
            try:
                self.encode_expression(size.expr)
            except NotLowerable:
                self._indices[size.expr] = len(self.sources)
                self.sources.append(source)
                self.hints.append(int(size.hint))

    def encode(self, size: Size) -> Encoded:
        return size if isinstance(size, int) else self.encode_expression(size.node.expr)

    def encode_all(self, sizes: Iterable[Size]) -> tuple[Any, ...]:
        return ("list", *map(self.encode, sizes))

    def example(self, size: Size) -> int:
        return evaluate(self.encode(size), self.hints)

    def encode_expression(self, expression: sympy.Expr) -> Encoded:
        if expression.is_Integer:
            return int(expression)
        if expression in self._indices:
            return ("symbol", self._indices[expression])
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return self._fold("mul", [expression.base] * int(expression.exp))
        if isinstance(expression, sympy.Mod | size_functions.Mod | size_functions.PythonMod):
            a, b = map(self.encode_expression, expression.args)
            return ("add", a, ("mul", ("mul", ("floordiv", a, b), b), -1))
        if isinstance(expression, size_functions.CeilToInt):
            (quotient,) = expression.args
            if isinstance(quotient, size_functions.IntTrueDiv):
                a, b = quotient.args
                return ("mul", self._fold("floordiv", [-a, b]), -1)
        for kinds, tag in TAGS:
            if isinstance(expression, kinds):
                return self._fold(tag, expression.args)
        raise NotLowerable(f"the size {expression}")

    def _fold(self, tag: str, terms: Iterable[sympy.Expr]) -> Encoded:
        return functools.reduce(lambda a, b: (tag, a, b), map(self.encode_expression, terms))
