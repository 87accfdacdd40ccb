"""ONNX's own ops for arithmetic that the rules leave to PyTorch."""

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
