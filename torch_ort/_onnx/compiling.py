"""Makes a program one call in Dynamo's graph, which AOTAutograd then traces into ATen ops."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_ort._onnx.known import NeedsValues
from torch_ort._onnx.program import PROGRAMS
from torch_ort._private import DataDependentOutputException


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run_program(
    key: str, tensors: list[Tensor], inputs: list[Any], device: torch.device, training: bool
) -> Any:
    return _run(key, tensors, inputs, device, training)


# After a graph break, Dynamo would step into the interpreter.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(
    key: str, tensors: list[Tensor], inputs: list[Any], device: torch.device, training: bool
) -> Any:
    # The "ort" backend has no rules for CUDA's attention ops, and cannot see them in here.
    kernels = sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else contextlib.nullcontext()
    try:
        with kernels:
            return PROGRAMS[key](tensors, inputs, device, training, guarded=True)
    except NeedsValues as error:  # Dynamo breaks the graph for this class
        raise DataDependentOutputException(torch.ops.aten._local_scalar_dense.default) from error
