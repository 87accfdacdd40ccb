"""The ops that a model may have, against the examples in ONNX's own test suite."""

import warnings

import numpy as np
import onnx
import torch
from onnx.backend.test.case.node import collect_testcases

from torch_ort._onnx import known
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.model import OPSETS, Model
from torch_ort._onnx.table import OPS

CPU = torch.device("cpu")
RANDOM = "test_training_dropout", "test_training_dropout_default"


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def is_plain(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype.isbuiltin == 1


def evaluate(case, inputs):
    for opset in case.model.opset_import:
        opset.version = min(max(opset.version, OPSETS[0]), OPSETS[-1])
    interpreter = Interpreter(model := Model(case.model))
    settings = {name for node in interpreter.nodes for name in node.inputs_to_know()}
    given = {
        name: np.asarray(x) if name in settings else torch.tensor(x)
        for name, x in zip(model.inputs, inputs, strict=True)
    }
    values = interpreter.run(interpreter.constants | given, CPU)
    return [known.to_tensor(values[name], CPU).numpy() for name in model.outputs]


def test_each_example_gives_its_answer_or_is_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    passed, wrong = [], {}
    for case in cases:
        ops = {node.op_type for node in case.model.graph.node}
        if len(case.model.graph.node) > 1 or not ops <= OPS.keys():
            continue
        inputs, expected = (list(map(as_array, values)) for values in case.data_sets[0])
        if case.name.removesuffix("_mask") in RANDOM or not all(
            map(is_plain, (*inputs, *expected))
        ):
            continue
        try:
            for actual, wanted in zip(evaluate(case, inputs), expected, strict=True):
                atol = 1e-3 if wanted.dtype == np.float16 else 1e-6
                np.testing.assert_allclose(actual, wanted, case.rtol, atol, strict=True)
            passed += ops
        except NotImplementedError:
            pass
        except Exception as error:
            wrong[case.name] = str(error)[:200]
    assert wrong == {}, "\n".join(map(str, wrong.items()))
    assert set(passed) == OPS.keys()
    assert len(passed) > 700
