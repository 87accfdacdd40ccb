"""Hands SymPy's expressions in dynamic sizes to the C++ writer.

Integer arithmetic becomes a size of the graph, as in `torch.compile`. Anything else, such as a
comparison or `ceil(0.3 * n)`, is computed by ONNX's ops on vectors of one element.
"""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from onnx import helper

from torch_ort._fx.symbols import Encoded, NotLowerable, Symbols
from torch_ort._private import size_functions

# The ops that take their operands in the type of their result.
_ARITHMETIC = {
    **{name: name for name in ("Add", "Mul", "Min", "Max", "Abs", "Pow", "And", "Or", "Not")},
    **dict.fromkeys(("PowByNatural", "FloatPow"), "Pow"),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "Div"),
}
# Those that take one float64.
_OF_A_FLOAT = {
    **dict.fromkeys(("FloorToInt", "floor"), "Floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "Ceil"),
    "RoundToInt": "Round",
    **{f"OpaqueUnaryFn_{name.lower()}": name for name in ("Sqrt", "Exp", "Log")},
}
_COMPARISONS = {"<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_PLAIN = {torch.bool: bool, torch.int64: int, torch.float64: float}
_ONE_ELEMENT = ("list", 1)
# What a call is checked with, in place of a size that depends on values.
_UNKNOWN = 8


def dtype_of(term: Any) -> torch.dtype:
    if not isinstance(term, sympy.Expr):
        return torch.bool
    if term.is_Add or term.is_Mul:
        is_whole = all(dtype_of(each) == torch.int64 for each in term.args)
        return torch.int64 if is_whole else torch.float64
    return torch.int64 if term.is_integer and not term.is_Float else torch.float64


def add_node(lowering: Any, op: str, inputs: list[Any], types: Any, **fields: Any) -> list[int]:
    """`fields` are the node's attributes, and perhaps its name."""
    proto = helper.make_node("", [], [], **fields)
    proto.ClearField("op_type")
    data = torch.tensor([*proto.SerializeToString()], dtype=torch.uint8, device="cpu")
    return list(lowering.add_node(op, inputs, tuple(types), data))


class ModelSizes(Symbols):
    def __init__(self, lowering: Any) -> None:
        super().__init__([])
        self._lowering = lowering
        self._vectors: dict[Any, int] = {}  # of the numbers that are read from tensors
        self._examples: dict[Any, sympy.Integer] = {}
        self._expected: list[tuple[int, int, int]] = []

    def expect_axis(self, term: sympy.Expr, index: int, axis: int, example: int = _UNKNOWN) -> None:
        """Makes a symbol of a size, unless it follows from those that are known. It will be read
        from an axis of the value at this index among those that `settle` is given next."""
        known = self._indices.keys() | self._vectors.keys()
        if term not in known and not term.free_symbols <= known:
            self._indices[term] = self._lowering.add_symbol(example)
            self._examples[term] = sympy.Integer(example)
            self._expected.append((self._indices[term], index, axis))

    def settle(self, handles: Sequence[int]) -> None:
        for symbol, index, axis in self._expected:
            self._lowering.bind(symbol, handles[index], axis)
        self._expected.clear()

    def bind_element(self, symbol: sympy.Symbol, handle: int) -> None:
        """Says that a symbol is the only element of a tensor."""
        self._vectors.setdefault(symbol, self._vector(("value", handle), dtype_of(symbol)))

    def encode_expression(self, expression: sympy.Expr) -> Encoded:
        if dtype_of(expression) != torch.int64:
            raise NotLowerable(f"ONNX has no ops for the dynamic size {expression}")
        try:
            return super().encode_expression(expression)
        except NotLowerable:
            vector = self._compute(expression, torch.int64)
        # PyTorch 2.11 does not evaluate through the Identity that keeps floats in their order.
        plain = expression.replace(size_functions.Identity, lambda x: x)
        example = plain.xreplace(self._examples)
        unknown = dict.fromkeys(example.free_symbols, sympy.Integer(_UNKNOWN))
        self._indices[expression] = self._lowering.add_symbol(int(example.xreplace(unknown)))
        self._lowering.bind(self._indices[expression], vector, None)
        return "symbol", self._indices[expression]

    def operand(self, term: Any) -> Any:
        """For an op that takes a Python number."""
        dtype = dtype_of(term)
        if dtype == torch.int64:
            return self.encode_expression(term)
        if not term.free_symbols:
            return _PLAIN[dtype](term)
        scalar = self._lowering.add_number(("value", self.number(term)), (dtype, ("list",)))
        return "number", scalar, _PLAIN[dtype](1)

    def number(self, term: Any, dtype: torch.dtype | None = None) -> int:
        """The handle of a vector of one element."""
        own = dtype_of(term)
        if own == torch.int64 or not term.free_symbols:
            return self._vector(self.operand(term), dtype or own)
        return self._vector(("value", self._compute(term, own)), dtype or own)

    def _vector(self, operand: Any, dtype: torch.dtype) -> int:
        return int(self._lowering.add_number(operand, (dtype, _ONE_ELEMENT)))

    def _node(self, op: str, dtype: torch.dtype, *operands: int) -> int:
        return add_node(self._lowering, op, [*operands], [(dtype, _ONE_ELEMENT)])[0]

    def _compute(self, term: Any, dtype: torch.dtype) -> int:
        if term in self._vectors:
            return self._vectors[term]
        kind, args = type(term).__name__, term.args
        if term.is_Relational:
            common = torch.int64 if {*map(dtype_of, args)} == {torch.int64} else torch.float64
            op = _COMPARISONS.get(term.rel_op, "Equal")
            result = self._node(op, dtype, *(self.number(each, common) for each in args))
            return self._node("Not", dtype, result) if term.rel_op == "!=" else result
        if kind in _ARITHMETIC:
            apply = functools.partial(self._node, _ARITHMETIC[kind], dtype)
            operands = [self.number(each, dtype) for each in args]
            return apply(*operands) if len(operands) == 1 else functools.reduce(apply, operands)
        if kind in _OF_A_FLOAT:
            real = self._node(_OF_A_FLOAT[kind], torch.float64, self.number(args[0], torch.float64))
            return self._vector(("value", real), dtype)
        if kind in ("ToFloat", "TruncToInt", "Identity"):
            return self.number(args[0], dtype)
        if kind == "Piecewise":
            result = self.number(args[-1].expr, dtype)
            for value, condition in reversed(args[:-1]):
                choices = self.number(value, dtype), result
                result = self._node("Where", dtype, self.number(condition), *choices)
            return result
        if term.is_Symbol:
            raise NotLowerable(
                "one of its sizes depends on values in a way that ONNX cannot follow"
            )
        raise NotLowerable(f"ONNX has no ops for the dynamic size {term}")
