"""Lets traced code ask for one ONNX node, where a composite op would be traced as its pieces."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

torch.library.define(
    "torch_ort::onnx_node",
    "(str op, Tensor?[] operands, str attributes, Tensor[] like, str unknown) -> Tensor[]",
)
ONNX_NODE = torch.ops.torch_ort.onnx_node.default


class Stored(NamedTuple):
    """A real tensor that traced code uses. A node with the op "Stored" has its index."""

    name: str  # the one to prefer
    tensor: Tensor
    is_learned: bool  # it requires a gradient
    is_frozen: bool  # it is a parameter that requires none


def _results(op: str, operands: Any, attributes: str, like: Any, unknown: str) -> list[Tensor]:
    results = [torch.empty_like(x) for x in like]
    for index, axes in enumerate(json.loads(unknown)):
        new_size, sizes = torch.library.get_ctx().new_dynamic_size, enumerate(like[index].shape)
        results[index] = like[index].new_empty([new_size() if i in axes else n for i, n in sizes])
    return results


torch.library.register_fake("torch_ort::onnx_node", _results)


def onnx_node(
    op: str,
    operands: Sequence[Tensor | None],
    like: Sequence[Tensor],
    unknown: Sequence[Sequence[int]] = (),
    **attributes: Any,
) -> list[Tensor]:
    """Its results are like the tensors in `like`, but for each one's `unknown` axes."""
    with torch.no_grad():
        results = ONNX_NODE(op, [*operands], json.dumps(attributes), [*like], json.dumps(unknown))
    return list(results)


def template(shape: Sequence[Any], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(list(shape), dtype=dtype, device="cpu")


def have_one_type(a: Sequence[Tensor], b: Sequence[Tensor]) -> bool:
    return [(x.dtype, x.dim()) for x in a] == [(x.dtype, x.dim()) for x in b]
