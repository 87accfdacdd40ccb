"""Nodes with sizes and attributes at the edges, against ONNX Runtime.

ONNX_DRAWS=2000 in the environment makes a longer search.
"""

import os
import warnings

import pytest
import torch
from onnx import numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime
from support import to_cpu
from support.drawn_nodes import FAMILIES, Dice
from support.loading import ORT, answers, node_model
from torch.testing import assert_close

import torch_ort

DRAWS = int(os.environ.get("ONNX_DRAWS", "40"))
REFUSALS = tuple(
    getattr(runtime, name)
    for name in ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException")
)


def drawn_model(family, seed):
    """In every other model, the inputs after the first are initializers."""
    torch.manual_seed(seed)
    drawn = FAMILIES[family](Dice(seed))
    model = node_model(drawn.op, drawn.inputs, drawn.outputs, drawn.opset, **drawn.attributes)
    inputs = [x for x in drawn.inputs if x is not None]
    if seed % 2:
        for declared, x in zip(model.graph.input[1:], inputs[1:], strict=True):
            model.graph.initializer.append(numpy_helper.from_array(x.numpy(), declared.name))
        del model.graph.input[1:], inputs[1:]
    return drawn, model, inputs


def compare(family, seed):
    """Returns whether ONNX Runtime takes the node."""
    drawn, model, inputs = drawn_model(family, seed)
    try:
        expected = answers(model, *inputs)
    except REFUSALS:
        return False
    for device in "cpu", ORT:
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch_ort: .* has no lowering")
                actual = torch_ort.load_onnx(model).to(device)(*(x.to(device) for x in inputs))
            limits = {"atol": drawn.tolerance or 1e-4, "rtol": 1e-5, "equal_nan": True}
            assert_close(to_cpu(actual), expected, **limits)
        except Exception as error:
            raise AssertionError(f"seed {seed} on {device}: {drawn}") from error
    return True


@pytest.mark.parametrize("family", FAMILIES)
def test_drawn_nodes_give_onnxruntimes_answers(family):
    assert sum(compare(family, seed) for seed in range(DRAWS)) >= DRAWS / 4
