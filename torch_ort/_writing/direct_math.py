"""ONNX's own ops for arithmetic that the rules spell out, or leave to PyTorch."""

from typing import Any

import torch

from torch_ort._writing.direct import direct
from torch_ort._writing.graph import Type
from torch_ort._writing.sizes import SizedGraph

aten = torch.ops.aten


@direct(aten.mm.default, aten.bmm.default)
def _integer_product(g: SizedGraph, result: Type, a: str, b: str) -> Any:
    return g.add("MatMul", a, b) if result.dtype in (torch.int32, torch.int64) else None


@direct(aten._linalg_det.default)
def _determinant(g: SizedGraph, results: list[Type], x: str) -> Any:
    is_plain = results[0].dtype == torch.float32 and 0 not in g.types[x].shape
    return [g.add("Det", x)] if is_plain else None


@direct(aten.add.Tensor)
def _add_nothing(g: SizedGraph, result: Type, x: str, other: Any, _: Any) -> Any:
    return x if other == 0 and g.types.get(x) == result and result.dtype == torch.int64 else None


@direct(aten.mul.Tensor)
def _multiply_by_one(g: SizedGraph, result: Type, x: str, other: Any) -> Any:
    return x if other == 1 and g.types.get(x) == result else None


@direct(aten.pow.Tensor_Scalar)
def _cube(g: SizedGraph, result: Type, x: str, exponent: Any) -> Any:
    """By this, runtimes know a GELU that a model spells out."""
    is_cube = exponent == 3 and g.types[x].dtype == torch.float32
    return g.add("Pow", x, g.constant(3, torch.float32)) if is_cube else None


@direct(aten._to_copy.default)
def _truth(g: SizedGraph, result: Type, x: str, *_: Any) -> Any:
    is_mask = (g.types[x].dtype, result.dtype) == (torch.int64, torch.bool)
    return g.cast(x, torch.bool) if is_mask else None


def _is_plain_number(g: SizedGraph, x: str) -> bool:
    """ONNX Runtime's Where turns a -0.0 from its first branch into 0.0."""
    constant = g.constants.get(x)
    return constant is not None and constant.dim() == 0 and repr(constant.item()) != "-0.0"


@direct(aten.where.self)
def _where(g: SizedGraph, result: Type, condition: str, a: str, b: str) -> Any:
    dtypes = [g.types[each].dtype for each in (condition, a, b)]
    if dtypes != [torch.bool, torch.float32, torch.float32] or 0 in result.shape:
        return None
    if g.types[condition].shape == result.shape:
        a, b = (spread.inputs[0] if (spread := g.made_by("Expand", x)) else x for x in (a, b))
    if negation := g.made_by("Not", condition):
        condition, a, b = negation.inputs[0], b, a
    if _is_plain_number(g, a):
        return g.add("Where", condition, a, b)
    # ONNX Runtime would remove a Not, and swap the branches back.
    opposite = g.add("Xor", condition, g.constant(True, torch.bool))
    if _is_plain_number(g, b):
        return g.add("Where", opposite, b, a)
    one = g.constant(1, torch.float32)
    return g.add("Mul", g.add("Where", opposite, one, a), g.add("Where", condition, one, b))


@direct(aten.masked_fill.Scalar)
def _masked_fill(g: SizedGraph, result: Type, x: str, mask: str, value: Any) -> Any:
    if not isinstance(value, int | float) or result.dtype != torch.float32:
        return None
    return _where(g, result, mask, g.constant(value, torch.float32), x)
