"""Makes an exported model fail on sizes for which its trace would be wrong.

A trace takes one side of each branch on a size: in the user's code, and in ops such as a slice that
may reach past the end. PyTorch notes each as a guard.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import onnx
import sympy
from onnx import helper
from torch import fx
from torch.utils._sympy import functions

from torch_ort._fx.segment import example_of
from torch_ort._fx.symbols import Encoded, NotLowerable, Symbols

_ARITHMETIC = {"add": "Add", "mul": "Mul", "min": "Min", "max": "Max"}
_RELATIONS = {
    "==": "Equal",
    "<": "Less",
    "<=": "LessOrEqual",
    ">": "Greater",
    ">=": "GreaterOrEqual",
}
# Layouts and broadcasting ask these of nearly every size, and give the same values either way.
_ABOUT_0_AND_1 = {("!=", 0), ("!=", 1), (">", 0), (">", 1), (">=", 1), (">=", 2)}
# The places in PyTorch whose branches choose only strides, or one of two equal formulas.
_HARMLESS_PLACES = re.compile(r" in (div_rtn|_reshape_view_helper)|_prims_common")


def _matters(guard: Any) -> bool:
    if isinstance(guard, sympy.And | sympy.Or):
        return (any if isinstance(guard, sympy.And) else all)(map(_matters, guard.args))
    if not guard.is_Relational:
        return guard is not sympy.true
    has_remainder = guard.has(sympy.Mod, functions.Mod, functions.PythonMod)
    return has_remainder or (guard.canonical.rel_op, guard.canonical.rhs) not in _ABOUT_0_AND_1


class _Writer:
    def __init__(self, symbols: Symbols, inputs: Mapping[fx.Node, str]) -> None:
        self.graph = onnx.GraphProto()
        self._symbols, self._inputs = symbols, inputs
        self._names = (f"assumption::{number}" for number in itertools.count())

    def require(self, guard: Any, message: str) -> None:
        """ONNX has no assertion, but an index out of range is an error that names its node."""
        index = self._node("Cast", self._node("Not", self._truth(guard)), to=onnx.TensorProto.INT64)
        self._node("Gather", self._size(0), index, name=message)

    def _node(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.graph.node.append(helper.make_node(op, inputs, [next(self._names)], **attributes))
        return str(self.graph.node[-1].output[0])

    def _truth(self, guard: Any) -> str:
        if isinstance(guard, sympy.And | sympy.Or):
            first, *rest = guard.args
            return self._node(
                type(guard).__name__, self._truth(first), self._truth(guard.func(*rest))
            )
        if isinstance(guard, sympy.Ne):
            return self._node("Not", self._truth(sympy.Eq(*guard.args)))
        if not guard.is_Relational:
            raise NotLowerable(str(guard))
        sides = (self._size(self._symbols.encode_expression(side)) for side in guard.args)
        return self._node(_RELATIONS[guard.rel_op], *sides)

    def _size(self, size: Encoded) -> str:
        if isinstance(size, int):
            return self._node("Constant", value_ints=[size])
        if size[0] == "symbol":
            source = self._symbols.sources[size[1]]
            axes = {"start": source.axis, "end": source.axis + 1}
            return self._node("Shape", self._inputs[source.placeholder], **axes)
        a, b = map(self._size, size[1:])
        if size[0] == "floordiv":
            return self._node("Div", self._node("Sub", a, self._node("Mod", a, b)), b)
        return self._node(_ARITHMETIC[size[0]], a, b)


def assertions(
    symbols: Symbols, inputs: Mapping[fx.Node, str], axis_names: Mapping[str, str]
) -> bytes:
    """Nodes, as bytes to append to a model's, since protobuf merges messages that are joined."""
    sizes = [example_of(each.placeholder).size(each.axis).node for each in symbols.sources]
    if not sizes:
        return b""
    shapes, known = sizes[0].shape_env, {x for size in sizes for x in size.expr.free_symbols}
    writer = _Writer(symbols, inputs)
    noted = (each.expr for each in shapes.guards if not _HARMLESS_PLACES.search(str(each.sloc)))
    for guard in dict.fromkeys(map(shapes.replace, noted)):
        if guard.free_symbols <= known and _matters(guard):
            named = guard.xreplace({x: sympy.Symbol(axis_names.get(x.name, x.name)) for x in known})
            try:
                writer.require(guard, f"this model is only for sizes with {named}")
            except NotLowerable:
                raise NotImplementedError(
                    f"the axes cannot be dynamic: the model needs {named}"
                ) from None
    return onnx.ModelProto(graph=writer.graph).SerializeToString() if writer.graph.node else b""
