"""Small ONNX models from text, and ONNX Runtime as the judge of their answers."""

import collections
import io
import warnings

import onnx
import onnx.parser
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.testing import assert_close

import torch_ort
from support import count, to_cpu

ORT = "ort:1"


def model_of(signature, body, opset=20, functions="", **weights):
    opsets = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: {opsets}> g {signature} {{ {body} }} {functions}"
    )
    used = {"", *(node.domain for node in model.graph.node)}
    for each in [x for x in model.opset_import if x.domain not in used]:
        model.opset_import.remove(each)
    model.graph.initializer.extend(
        numpy_helper.from_array(x.detach().numpy(), k) for k, x in weights.items()
    )
    return model


def declared(name, x):
    kind = helper.np_dtype_to_tensor_dtype(x.numpy().dtype)
    return helper.make_tensor_value_info(name, kind, x.shape)


def node_model(op, inputs, outputs=1, opset=20, **attributes):
    """One node. An input that is None is left out, and so is an output that is 0 in a list."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    wanted = [1] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{i}" if is_wanted else "" for i, is_wanted in enumerate(wanted)]
    given = [declared(name, x) for name, x in zip(names, inputs, strict=True) if name]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], "g", given, [onnx.ValueInfoProto(name=x) for x in results if x]
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def by_torchscript(module, *inputs, **options):
    """The file that torch.onnx's older exporter writes."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, inputs, file, opset_version=17, dynamo=False, **options)
    return onnx.load_model_from_string(file.getvalue())


def session_of(model, optimizes=False):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def answers(model, *inputs, optimizes=False):
    """ONNX Runtime's, in the form that a loaded module returns."""
    session = session_of(model, optimizes)
    feed = {x.name: y.detach().numpy() for x, y in zip(session.get_inputs(), inputs, strict=True)}
    results = tuple(map(torch.tensor, session.run(None, feed)))
    return results[0] if len(results) == 1 else results


def assert_gives(expected, model, *inputs, **tolerances):
    """On the CPU, and on the device with no fallback."""
    module = torch_ort.load_onnx(model)
    with torch.no_grad():
        assert_close(module(*inputs), expected, **tolerances)
        assert_close(to_cpu(module.to(ORT)(*(x.to(ORT) for x in inputs))), expected, **tolerances)
    assert count("fallbacks") == {}


def assert_like_onnxruntime(model, *inputs, **tolerances):
    assert_gives(answers(model, *inputs), model, *inputs, **tolerances)


def check_node(op, *inputs, tolerance=1e-5, **how):
    given = [x for x in inputs if x is not None]
    assert_like_onnxruntime(node_model(op, inputs, **how), *given, atol=tolerance, rtol=tolerance)


def ops_run(module, *inputs):
    """How often a call runs each op."""
    with torch.profiler.profile() as profile:
        module(*inputs)
    return collections.Counter(event.name for event in profile.events())
