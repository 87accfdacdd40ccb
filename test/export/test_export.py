import re
import resource

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from support.exporting import assert_exported_like_eager, run
from torch.testing import assert_close

import torch_ort


def test_a_function_with_size_arithmetic(path):
    def function(x, scale):
        flat = x.view(x.size(0), -1)[:, 1::2]
        return (flat * scale / x.size(0)).argmax(-1), flat.amax(0) + torch.arange(flat.size(1))

    examples = [(torch.rand(n, 3, m), torch.rand(())) for n, m in [(1, 4), (2, 5), (7, 9)]]
    examples[1][0][0, 0, 1] = float("nan")
    assert_exported_like_eager(path, function, examples, {0: {0: "batch", -1: "width"}})
    session = onnxruntime.InferenceSession(path)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [
        ("x", ["batch", 3, "width"]),
        ("scale", []),
    ]
    assert [x.name for x in session.get_outputs()] == ["output_0", "output_1"]


def test_resnet(path):
    examples = [(torch.randn(n, 3, 64, 64),) for n in (2, 1, 5)]
    model = torchvision.models.resnet18().eval()
    assert_exported_like_eager(path, model, examples, {0: {0: "batch"}}, rtol=1e-3, atol=1e-4)


def test_bert(path):
    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    shapes = [(2, 9), (1, 4), (5, 30)]
    examples = [(torch.randint(1000, s), (torch.rand(s) < 0.8).long()) for s in shapes]
    axes = {0: "batch", 1: "length"}
    model = transformers.BertModel(config).eval()
    assert_exported_like_eager(path, model, examples, {0: axes, 1: axes}, rtol=1e-4, atol=1e-4)


def test_a_module_on_the_device(path, device):
    model, x = torch.nn.Linear(3, 2), torch.rand(4, 3)
    expected = model(x).detach()
    torch_ort.export(model.to(device), x.to(device), str(path))
    assert_close(run(path, x), [expected])


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_on_the_device(path, device, kind):
    model, x = kind(3, 2), torch.rand(5, 4, 3)
    expected = model(x)[0].detach()
    torch_ort.export(model.to(device), x.to(device), path)
    assert_close(run(path, x)[0], expected)


def test_an_index_out_of_range_fails_the_run(path):
    torch_ort.export(torch.nn.Embedding(4, 2), torch.tensor([1, 3]), path)
    with pytest.raises(Exception, match="out of data bounds"):
        run(path, torch.tensor([1, -1]))


@pytest.mark.parametrize(
    ("function", "axes", "error", "message"),
    [
        (torch.linalg.matrix_exp, None, NotImplementedError, "linalg_matrix_exp.* has no lowering"),
        (lambda x: F.dropout(x), None, ValueError, r"call eval\(\)"),
        (lambda x: x + 1, {1: {0: "n"}}, ValueError, "key 1"),
        (lambda x: x + 1, {0: {2: "n"}}, ValueError, "axis 2"),
        (lambda x: None, None, ValueError, "returns no tensor"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_old_file(path, function, axes, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        torch_ort.export(function, (torch.eye(3),), path, axes)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x * 2 if x.size(0) % 2 else x + 1, (2, 8), 3),
        (lambda x: x * 2 if x.size(0) // 4 < 3 else x + 1, (1, 11), 12),
    ],
)
def test_a_size_that_takes_another_branch_is_right_or_an_error(function, good, bad, tmp_path):
    path = tmp_path / "model.onnx"
    torch_ort.export(function, (torch.randn(6, 2),), path, {0: {0: "rows"}})
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for x in (torch.randn(rows, 2) for rows in (*good, bad)):
        try:
            assert_close(torch.tensor(session.run(None, {"x": x.numpy()})[0]), function(x))
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument as error:
            assert len(x) == bad and re.search("only for sizes with .*rows", str(error))


def test_a_write_that_fails_keeps_the_old_file(path):
    model, example = torch.nn.Linear(64, 64), (torch.ones(1, 64),)
    torch_ort.export(model, example, path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            torch_ort.export(model, example, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_hooks_that_a_trace_installs_are_removed(path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    model, tokens = transformers.BertModel(config).eval(), torch.tensor([[1, 2]])
    torch_ort.export(model, tokens, path, kwargs={"output_hidden_states": True})
    assert len(model(tokens, output_hidden_states=True).hidden_states) == 3
