"""Writes what a call computes as an ONNX model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_ort._export.signature import Call, DynamicAxes, OutputNames, label_outputs, name_outputs
from torch_ort._support.files import FilePath

# The first that has the model's ops is written. ONNX Runtime's tools infer no shape for most
# reductions from opset 18 on, and take the Attention of opset 23 for another op.
_DEFAULT_OPSETS = [17, 18, 19]


@torch.inference_mode(False)  # its tensors do not count their writes
def export(
    fn_or_module: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    path: FilePath,
    dynamic_axes: DynamicAxes | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: OutputNames = None,
    opset_version: int | None = None,
    external_data: bool | None = None,
    verify: bool = False,
) -> None:
    """Writes what `fn_or_module(*args, **kwargs)` computes as a standard ONNX model.

    Each tensor in the arguments is an input, and each in the result an output, however nested.
    `dynamic_axes` maps an input's name, or an argument's name or position, to `{axis: name}`.
    `output_names="auto"` names the outputs after their places in the result. The default opset is
    17, or the first later one that has the model's ops. The weights go to `<path>.data` if
    `external_data` says so, and by default if they exceed 2 GB. With `verify`, the model is first
    compared with PyTorch, at the example's sizes and at others.
    """
    # These take seconds to import.
    from torch_ort._export.trace import trace
    from torch_ort._export.verification import Verifier
    from torch_ort._writing.writer import Writer, checked_opset

    opsets = _DEFAULT_OPSETS if opset_version is None else [checked_opset(opset_version)]
    call = Call(fn_or_module, args, kwargs or {}, input_names)
    axes, labels = call.axes(dynamic_axes or {})
    traced = trace(call, axes, opsets[-1])
    names = name_outputs(traced.results, output_names, call.names)
    inputs = dict(zip(traced.inputs, call.names, strict=True))
    outputs = list(zip(names, traced.outputs, strict=True))
    for opset in opsets:
        writer = Writer(inputs, outputs, traced.axis_names, opset, for_inference=True)
        try:
            model = writer.write(traced.assumptions, traced.stored, {})
            break
        except NotImplementedError:
            if opset == opsets[-1]:
                raise
    label_outputs(model.outline.graph, labels)
    model.save(path, external_data, Verifier(call, axes, traced, names) if verify else None)
