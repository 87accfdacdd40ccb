"""Hands a node's inputs and attributes to its function in the table."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
from onnx.defs import OpSchema
from torch import Tensor

from torch_ort._onnx import dtypes, known
from torch_ort._onnx.dtypes import Carried
from torch_ort._onnx.known import Known, Value
from torch_ort._onnx.sizes import MOVES
from torch_ort._onnx.table import OPS, Context, Floats, Ints, require

_KINDS: dict[Any, str] = {
    Tensor: "tensor",
    Tensor | None: "tensor",
    Tensor | float: "tensor or number",
    Tensor | float | None: "tensor or number",
    Value: "value",
    Known: "array",
    Ints: "list",
    Ints | None: "list",
    Floats: "list",
}
_SETTINGS = "array", "list", "number"
# These give the same bits whether an integer has a sign or not.
_SIGNLESS = MOVES | {
    *("Add", "Sub", "Mul", "Equal", "Where", "Shape", "Size", "Transpose", "Flatten", "Tile"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "GatherElements", "GatherND"),
}

_signature: Callable[[Any], inspect.Signature] = functools.cache(inspect.signature)


def _type_at(formals: Sequence[OpSchema.FormalParameter], position: int) -> str:
    return formals[min(position, len(formals) - 1)].type_str


class Binding:
    def __init__(
        self, op: str, schema: OpSchema | None, inputs: list[str], attributes: Mapping[str, Any]
    ) -> None:
        self._op, self._schema, self._attributes = op, schema, attributes
        self._function = OPS[op]
        parameters = _signature(self._function).parameters
        self._takes_context = "context" in parameters
        places = [x for x in parameters.values() if x.kind < Parameter.KEYWORD_ONLY]
        if places and places[-1].kind == Parameter.VAR_POSITIONAL:
            places += places[-1:] * len(inputs)
        for name in inputs[len(places) :]:
            require(not name, f"its input '{name}'")
        self._inputs = [
            (name, _KINDS.get(x.annotation, "number"), x)
            for name, x in zip(inputs, places, strict=False)
        ]
        takes_any = any(x.kind == Parameter.VAR_KEYWORD for x in parameters.values())
        for name in attributes:
            # Where there is a schema, the attributes have been checked against it.
            is_taken = name in parameters and name != "context"
            require(is_taken or (takes_any and schema is not None), f"its attribute '{name}'")
        # An input that an op does not implement is a parameter that is annotated as None.
        for name, _, parameter in self._inputs:
            require(not name or parameter.annotation is not None, f"its input {parameter.name}")

    def settings(self) -> list[str]:
        """The inputs that give sizes or settings, and so are read as numbers."""
        return [name for name, kind, _ in self._inputs if name and kind in _SETTINGS]

    def call(self, inputs: Sequence[Value], context: Context) -> Sequence[Value]:
        arguments: list[Any] = []
        carried: dict[str, str] = {}
        for value, (name, kind, parameter) in zip(inputs, self._inputs, strict=False):
            if kind == "value" or (kind == "tensor" and isinstance(value, Tensor)):
                arguments.append(value)
            elif value is None:
                if parameter.default is Parameter.empty:
                    raise ValueError(f"its input {parameter.name} is missing")
                arguments.append(parameter.default)
            elif kind in _SETTINGS:
                if not isinstance(value, np.ndarray):
                    value = known.read(value, f"'{name}', which gives its {parameter.name},")
                numbers = value.ravel().tolist() if kind == "list" else value
                arguments.append(value.item() if kind == "number" else numbers)
            elif isinstance(value, Carried):
                arguments.append(self._unwrapped(value, len(arguments), carried))
            elif kind == "tensor or number" and getattr(value, "shape", None) == ():
                arguments.append(value if isinstance(value, Tensor) else value.item())  # type: ignore[union-attr]
            else:
                arguments.append(known.to_tensor(value, context.device))
        if self._takes_context:
            results = self._function(*arguments, **self._attributes, context=context)
        else:
            results = self._function(*arguments, **self._attributes)
        results = results if isinstance(results, tuple) else (results,)
        return self._rewrapped(results, carried, context) if carried else results

    def _unwrapped(self, value: Carried, position: int, carried: dict[str, str]) -> Tensor:
        if self._schema is None:
            raise NotImplementedError(f"the type {value.type} is not supported")
        carried[_type_at(self._schema.inputs, position)] = value.type
        if value.type == "UINT64" and self._op not in _SIGNLESS:
            known.require_values(value.tensor, "a UINT64 operand")
            is_small = value.tensor.numel() > 0 and bool(value.tensor.min() >= 0)
            require(is_small, "a UINT64 operand that is empty, or has values from 2**63 on,")
        return value.tensor

    def _rewrapped(
        self, results: Sequence[Value], carried: dict[str, str], context: Context
    ) -> list[Value]:
        assert self._schema is not None
        types = [carried.get(_type_at(self._schema.outputs, i)) for i in range(len(results))]
        wrap = dtypes.typed if self._op in MOVES else dtypes.wrapped
        return [
            x if name is None else wrap(known.to_tensor(x, context.device), name)
            for x, name in zip(results, types, strict=True)
        ]
