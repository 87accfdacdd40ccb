"""Writes the expressions in dynamic sizes as arithmetic on the shapes of values."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
import torch

from torch_ort._fx.symbols import NotLowerable
from torch_ort._private import size_functions
from torch_ort._writing.graph import Graph, Type

# The ops that take their operands in the type of their result.
_ARITHMETIC = {
    "Add": "Add",
    "Mul": "Mul",
    "Min": "Min",
    "Max": "Max",
    "Abs": "Abs",
    "Mod": "Mod",
    "PythonMod": "Mod",
    "PowByNatural": "Pow",
    "FloatPow": "Pow",
    "FloatTrueDiv": "Div",
    "IntTrueDiv": "Div",
    "And": "And",
    "Or": "Or",
    "Not": "Not",
}
# Those that take one float64.
_OF_A_FLOAT = {
    "FloorToInt": "Floor",
    "floor": "Floor",
    "CeilToInt": "Ceil",
    "ceiling": "Ceil",
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "OpaqueUnaryFn_exp": "Exp",
    "OpaqueUnaryFn_log": "Log",
}
_COMPARISONS = {
    "==": "Equal",
    "<": "Less",
    "<=": "LessOrEqual",
    ">": "Greater",
    ">=": "GreaterOrEqual",
}


def dtype_of(term: Any) -> torch.dtype:
    if not isinstance(term, sympy.Expr):
        return torch.bool
    if term.is_Add or term.is_Mul:
        is_whole = all(dtype_of(each) == torch.int64 for each in term.args)
        return torch.int64 if is_whole else torch.float64
    return torch.int64 if term.is_integer else torch.float64


def _merged_quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    """Strided layers nest these: `((n - 1) // 2 - 1) // 2` is `(n + 1) // 4 - 1`, whose dividend
    is never negative."""
    offset, rest = a.as_coeff_Add()
    if not (b.is_Integer and b > 0 and offset.is_Integer):
        return size_functions.FloorDiv(a, b)
    if isinstance(rest, size_functions.FloorDiv) and rest.args[1].is_Integer and rest.args[1] > 0:
        return _merged_quotient(rest.args[0] + offset * rest.args[1], b * rest.args[1])
    return size_functions.FloorDiv(rest + offset % b, b) + offset // b


class SizedGraph(Graph):
    def __init__(self, opset: int, reserved: Collection[str]) -> None:
        super().__init__(opset, reserved)
        self._sources: dict[sympy.Expr, Callable[[], str]] = {}

    def bind(self, term: sympy.Expr, source: Callable[[], str]) -> None:
        """Says where a size can be read, unless it follows from those that are known."""
        if term not in self._sources and not term.free_symbols <= self._sources.keys():
            self._sources[term] = source

    def bind_axis(self, term: sympy.Expr, value: str, axis: int) -> None:
        self.bind(term, lambda: self.add("Shape", value, start=axis, end=axis + 1))

    def number(self, term: Any, dtype: torch.dtype | None = None) -> str:
        """A vector of one element."""
        own = dtype_of(term)
        if term not in self._sources and term.free_symbols <= self._sources.keys():
            term = term.replace(size_functions.FloorDiv, _merged_quotient)
        if term.is_Number or term in (sympy.true, sympy.false):
            kind = {torch.bool: bool, torch.int64: int, torch.float64: float}[own]
            return self.constant([kind(term)], dtype or own)
        value = self._compute(term, own)
        return value if dtype in (None, own) else self.cast(value, dtype or own)

    def scalar(self, term: Any, dtype: torch.dtype) -> str:
        return self.add("Squeeze", self.number(term, dtype))

    def vector(self, terms: Sequence[Any]) -> str:
        parts: list[str] = []
        for is_static, run in itertools.groupby(map(sympy.sympify, terms), lambda x: x.is_Number):
            sizes = list(run)
            parts += [self.constant([*map(int, sizes)])] if is_static else map(self.number, sizes)
        if len(parts) > 1:
            return self.add("Concat", *parts, axis=0)
        return parts[0] if parts else self.constant([])

    def reshape(self, x: str, shape: Sequence[Any]) -> str:
        shape = tuple(map(sympy.sympify, shape))
        while not self._has_shape(x, shape):
            earlier = self.producers.get(x)
            if earlier is None or earlier.op not in ("Reshape", "Unsqueeze", "Squeeze"):
                break
            x = earlier.inputs[0]
        if self._has_shape(x, shape):
            return x
        if sum(not size.is_Number for size in shape) == 1 and 0 not in shape:
            shape = tuple(size if size.is_Number else -1 for size in shape)
        has_zeros = any(size == 0 or not sympy.sympify(size).is_Number for size in shape)
        return self.add("Reshape", x, self.vector(shape), allowzero=int(has_zeros))

    def expand(self, x: str, shape: Sequence[Any]) -> str:
        if self._has_shape(x, shape):
            return x
        if earlier := self.made_by("Expand", x):
            x = earlier.inputs[0]
        return self.add("Expand", x, self.vector(shape))

    def typed(self, x: str, kind: Type) -> str:
        self.types.setdefault(x, kind)
        return x

    def _has_shape(self, x: str, shape: Sequence[Any]) -> bool:
        return x in self.types and self.types[x].shape == tuple(shape)

    def _compute(self, term: Any, dtype: torch.dtype) -> str:
        if term in self._sources:
            return self._sources[term]()
        kind, args = type(term).__name__, term.args
        if term.is_Relational:
            common = torch.int64 if {*map(dtype_of, args)} == {torch.int64} else torch.float64
            op = _COMPARISONS.get(term.rel_op, "Equal")
            result = self.add(op, *(self.number(each, common) for each in args))
            return self.add("Not", result) if term.rel_op == "!=" else result
        if isinstance(term, size_functions.FloorDiv):
            return self._floor_divide(*args)
        if term.is_Pow:
            return self.add("Pow", *(self.number(each, dtype) for each in args))
        if kind in _ARITHMETIC:
            op, operands = _ARITHMETIC[kind], [self.number(each, dtype) for each in args]
            if len(operands) == 1:
                return self.add(op, *operands)
            return functools.reduce(lambda a, b: self.add(op, a, b), operands)
        if kind in _OF_A_FLOAT:
            result = self.add(_OF_A_FLOAT[kind], self.number(args[0], torch.float64))
            return result if dtype == torch.float64 else self.cast(result, dtype)
        if kind in ("ToFloat", "TruncToInt", "Identity"):
            return self.number(args[0], dtype)
        if kind == "Piecewise":
            result = self.number(args[-1].expr, dtype)
            for value, condition in reversed(args[:-1]):
                result = self.add(
                    "Where", self.number(condition), self.number(value, dtype), result
                )
            return result
        if term.is_Symbol:
            raise NotLowerable(
                "one of its sizes depends on values in a way that ONNX cannot follow"
            )
        raise NotLowerable(f"ONNX has no ops for the dynamic size {term}")

    def _floor_divide(self, a: sympy.Expr, b: sympy.Expr) -> str:
        """ONNX's Div rounds toward zero. Any size may be 0 when the model runs."""
        dividend, divisor = self.number(a), self.number(b)
        sizes = {x: sympy.Dummy(integer=True, nonnegative=x.is_nonnegative) for x in a.free_symbols}
        if not (a.xreplace(sizes).is_nonnegative and b.is_nonnegative):
            dividend = self.add("Sub", dividend, self.add("Mod", dividend, divisor))
        return self.add("Div", dividend, divisor)
