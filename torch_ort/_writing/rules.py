"""Lowers one FX node with the rule from its row in the op table."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import sympy
import torch
from onnx import helper, numpy_helper
from torch import fx

from torch_ort._fx.segment import ABSENT, FOREIGN_OPS, example_of, schema_arguments
from torch_ort._fx.symbols import NotLowerable
from torch_ort._native import classes, ops
from torch_ort._private import OpOverload, schema_of, size_functions
from torch_ort._writing.graph import CODES, Type, expression
from torch_ort._writing.sizes import SizedGraph, dtype_of

# What runtime/graph/standalone.cpp computes sizes with. Its Div leaves no remainder.
_SIZE_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": size_functions.FloorDiv,
    "Mod": size_functions.PythonMod,
    "Min": size_functions.Min,
    "Max": size_functions.Max,
}
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


def _with_tensors_for(op: OpOverload, positions: list[int]) -> OpOverload:
    """The form of an op that takes tensors where this call has numbers that change."""
    names = [each.name for each in schema_of(op).arguments]
    for form in (op, *(getattr(op.overloadpacket, x) for x in op.overloadpacket.overloads())):
        formals = schema_of(form).arguments
        if [each.name for each in formals] == names and ops.has_rule(form.name()):
            kinds = [str(each.type) for each in formals]
            is_new = [a != str(b.type) for a, b in zip(kinds, schema_of(op).arguments, strict=True)]
            if all("Tensor" in kinds[i] for i in positions) and all(
                "Tensor" in kind for kind, new in zip(kinds, is_new, strict=True) if new
            ):
                return form
    raise NotLowerable(f"its `{names[positions[0]]}` comes from a dynamic size or a tensor's value")


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _export(lowering: Any) -> onnx.GraphProto:
    try:
        return onnx.load_model_from_string(lowering.export().numpy().tobytes()).graph
    except RuntimeError as error:
        if "symbolic size" not in str(error):
            raise
        raise NotLowerable("its rule does not cover these arguments at dynamic sizes") from None


@dataclass
class _Operand:
    name: str
    kind: Type


class RuleCall:
    """The rule sees each dynamic size as a symbol of its own, whatever expression it is."""

    def __init__(self, g: SizedGraph, values: Mapping[fx.Node, Any], hint: Callable[[Any], int]):
        self._g, self._values, self._hint = g, values, hint
        self._sizes: list[sympy.Expr] = []
        self._inputs: list[tuple[str, tuple[Any, ...]]] = []

    def lower(self, node: fx.Node, wanted: list[int]) -> list[str]:
        """The values of the node's results at these positions."""
        op, arguments = node.target, list(schema_arguments(node))
        assert isinstance(op, OpOverload)
        if not ops.has_rule(FOREIGN_OPS.get(op.name(), op.name())):
            raise NotLowerable("there is no rule for it")
        value = example_of(node)
        results = [value] if isinstance(value, torch.Tensor) else value
        numbers = [i for i, x in enumerate(arguments) if _is_changing_number(x)]
        if numbers:
            op = _with_tensors_for(op, numbers)
            arguments = self._numbers_as_tensors(op, arguments, results[0].dtype)
        operands = tuple(map(self._operand, arguments))
        types = tuple(ABSENT if x is None else self._type(Type.of(x)) for x in results)

        lowering = classes.Lowering([self._hint(size) for size in self._sizes])
        for _, kind in self._inputs:
            lowering.input(kind)
        handles = lowering.call(FOREIGN_OPS.get(op.name(), op.name()), operands, types)
        if handles is None:
            cause = "these arguments at dynamic sizes" if self._sizes else "these arguments"
            raise NotLowerable(f"its rule does not cover {cause}")
        for index in wanted:
            lowering.output(handles[index], list(range(results[index].dim())))
        return self._splice(_export(lowering))

    def _numbers_as_tensors(self, op: OpOverload, arguments: list[Any], result: Any) -> list[Any]:
        converted = []
        for formal, x in zip(schema_of(op).arguments, arguments, strict=True):
            number = example_of(x) if isinstance(x, fx.Node) else x
            if "Tensor" in str(formal.type) and isinstance(number, _SYMBOLIC | int | float):
                term = expression(number)
                is_real = dtype_of(term) == torch.float64 and result.is_floating_point
                dtype = result if is_real and result.itemsize >= 4 else dtype_of(term)
                x = _Operand(self._g.scalar(term, dtype), Type(dtype, ()))
            converted.append(x)
        return converted

    def _size(self, term: sympy.Expr) -> Any:
        if term.is_Number:
            return int(term)
        if term not in self._sizes:
            self._sizes.append(term)
        return "symbol", self._sizes.index(term)

    def _type(self, kind: Type) -> tuple[Any, ...]:
        if kind.dtype not in CODES:
            raise NotLowerable(f"graphs have no {kind.dtype}")
        return kind.dtype, ("list", *map(self._size, kind.shape))

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return ("list", *map(self._operand, argument))
        if isinstance(argument, torch.device | torch.layout | torch.memory_format):
            return None  # the result's type says all that these do
        if isinstance(argument, torch.Generator | complex):
            raise NotLowerable(f"a model cannot hold a {type(argument).__name__}")
        if isinstance(argument, fx.Node):
            value = example_of(argument)
            if not isinstance(value, torch.Tensor):
                return self._size(expression(value))
            argument = _Operand(self._values[argument], Type.of(value))
        if not isinstance(argument, _Operand):
            return argument
        self._inputs.append((argument.name, self._type(argument.kind)))
        return "value", len(self._inputs) - 1  # inputs are the first nodes of a graph

    def _splice(self, part: onnx.GraphProto) -> list[str]:
        """Copies the nodes. Sizes are first made expressions again, which simplifies them."""
        g = self._g
        names = {f"input_{i}": name for i, (name, _) in enumerate(self._inputs)}
        sizes = {f"symbol_{i}": [size] for i, size in enumerate(self._sizes)}
        for tensor in part.initializer:
            array = numpy_helper.to_array(tensor)
            if array.ndim == 1:  # the other constants of a rule have no axes
                sizes[tensor.name] = [*map(sympy.Integer, array.tolist())]
            else:
                names[tensor.name] = g.constant(array.copy(), None)

        def name_of(x: str) -> str:
            return g.vector(sizes[x]) if x in sizes else names[x]

        for node in part.node:
            op, inputs, first = node.op_type, list(node.input), node.output[0]
            attributes = {each.name: _attribute(each) for each in node.attribute}
            are_sizes = all(x in sizes for x in inputs)
            if are_sizes and op == "Concat":
                sizes[first] = [size for x in inputs for size in sizes[x]]
            elif are_sizes and op in _SIZE_OPS:
                sizes[first] = [_SIZE_OPS[op](*(sizes[x][0] for x in inputs))]
            elif op == "Identity":
                names[first] = names[inputs[0]]
            elif op in ("Reshape", "Expand"):
                view = g.reshape if op == "Reshape" else g.expand
                names[first] = view(names[inputs[0]], sizes[inputs[1]])
            elif op == "Transpose":
                names[first] = g.transpose(names[inputs[0]], attributes["perm"])
            else:
                results = g.add_many(op, [*map(name_of, inputs)], len(node.output), attributes)
                names.update(zip(node.output, results, strict=True))
        return [names[output.name] for output in part.output]


def _is_changing_number(argument: Any) -> bool:
    """Rules take a dynamic integer as it is, but not a dynamic float or bool."""
    is_node = isinstance(argument, fx.Node)
    return is_node and isinstance(example_of(argument), torch.SymFloat | torch.SymBool | float)
