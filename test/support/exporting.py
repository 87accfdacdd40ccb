import onnx
import onnxruntime
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_ort


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x)]


def run(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    feeds = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(x) for x in session.run(None, feeds)]


def ops_in(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def names_in(path):
    graph = onnx.load(path, load_external_data=False).graph
    return [x.name for x in graph.input], [x.name for x in graph.output]


@torch.no_grad()
def assert_exported_like_eager(path, model, examples, axes=None, opset=None, **tolerances):
    """It is exported from the first of the examples."""
    torch_ort.export(model, examples[0], path, axes, opset_version=opset)
    onnx.checker.check_model(path, full_check=True)
    for inputs in examples:
        actual = run(path, *tensors_in(inputs))
        assert_close(actual, tensors_in(model(*inputs)), equal_nan=True, **tolerances)
