import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.testing import assert_close

from torch_ort._writing import model as written
from torch_ort.training import export_gradient_graph


def mlp():
    model = nn.Sequential(
        nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)
    )
    model[2].requires_grad_(False)
    return model, lambda batch: torch.randn(batch, 6)


def cnn():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Conv2d(4, 4, 3, stride=2), nn.Flatten(), nn.Linear(16, 3))
    return model, lambda batch: torch.randn(batch, 2, 10, 10)


class Bert(hf.BertForSequenceClassification):
    def forward(self, ids):
        return super().forward(ids).logits


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = hf.BertConfig(vocab_size=50, num_hidden_layers=2, num_labels=3, **sizes)
    return Bert(config).eval(), lambda batch: torch.randint(50, (batch, 9))


class Recurrent(nn.LSTM):
    mask = None

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.ones(3, 3).tril()
        return super().forward(x)[0][:, -1] @ self.mask


def lstm():
    return Recurrent(6, 3, batch_first=True), lambda batch: torch.randn(batch, 4, 6)


def run(path, model, x, labels):
    session = onnxruntime.InferenceSession(path)
    given = {"input": x, "labels": labels, **dict(model.named_parameters())}
    assert [each.name for each in session.get_inputs()] == list(given)
    results = session.run(None, {name: value.detach().numpy() for name, value in given.items()})
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, results), strict=True))


@pytest.mark.parametrize("build", [mlp, cnn, bert, lstm])
def test_a_stock_session_gives_autograds_gradients(build, tmp_path):
    model, make_input = build()
    path = tmp_path / "gradients.onnx"
    export_gradient_graph(model, F.cross_entropy, make_input(1), torch.tensor([1]), path)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    for value in (*graph.input[:2], graph.output[0]):
        assert value.type.tensor_type.shape.dim[0].dim_param == "batch_size"
    for batch in (1, 2, 17):
        x, labels = make_input(batch), torch.randint(3, (batch,))
        model.zero_grad()
        output = model(x)
        loss = F.cross_entropy(output, labels)
        loss.backward()
        gradients = {f"{k}_grad": p.grad for k, p in model.named_parameters() if p.requires_grad}
        actual = run(path, model, x, labels)
        assert list(actual) == ["output", "loss", *gradients]
        assert_close(actual, {"output": output, "loss": loss, **gradients}, atol=2e-5, rtol=1e-4)


def test_exporting_leaves_the_model_alone(tmp_path):
    model, make_input = cnn()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    export_gradient_graph(
        model, F.cross_entropy, make_input(4), torch.ones(4).long(), tmp_path / "g"
    )
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(p.grad is None for p in model.parameters())


def test_dropout_uses_one_mask_in_both_passes_and_a_new_one_each_run(tmp_path):
    model = nn.Sequential(nn.Linear(1, 200), nn.Dropout())
    x, path = torch.ones(1, 1), str(tmp_path / "gradients.onnx")
    export_gradient_graph(model, lambda y, labels: (y * labels).sum(), x, x, path)
    results = run(path, model, x, x)
    assert_close(results["0.bias_grad"], 2.0 * (results["output"][0] != 0))
    assert 60 < results["0.bias_grad"].count_nonzero() < 140
    session = onnxruntime.InferenceSession(path)
    feeds = {
        k: p.detach().numpy() for k, p in [("input", x), ("labels", x), *model.named_parameters()]
    }
    assert (session.run(None, feeds)[0] != session.run(None, feeds)[0]).any()


@pytest.mark.parametrize("opset", [20, 21, 22, 23])
def test_the_opset_can_be_chosen(opset, tmp_path):
    model, make_input = cnn()
    x, labels, path = make_input(3), torch.tensor([0, 1, 2]), tmp_path / "gradients.onnx"
    export_gradient_graph(model, F.cross_entropy, x, labels, path, opset)
    onnx.checker.check_model(path, full_check=True)
    assert [each.version for each in onnx.load(path).opset_import] == [opset]
    assert_close(run(path, model, x, labels)["loss"], F.cross_entropy(model(x), labels))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"opset_version": 12}, "opset"),
        ({"example_labels": torch.ones(3).long()}, "batch of 4"),
        ({"example_input": [1.0]}, "example_input must be a tensor"),
        ({"loss_fn": lambda y, labels: y}, "one number"),
        ({"loss_fn": lambda y, labels: y.view(12).sum()}, "cannot be dynamic"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(changes, message, tmp_path):
    model, make_input = mlp()
    arguments = {
        "loss_fn": F.cross_entropy,
        "example_input": make_input(4),
        "example_labels": torch.ones(4).long(),
    }
    with pytest.raises(ValueError, match=message):
        export_gradient_graph(model, **arguments | changes, gradient_graph_path=tmp_path / "g")
    assert not list(tmp_path.iterdir())


def test_the_example_trains_without_pytorch(tmp_path):
    examples, path = Path(__file__).parents[2] / "examples", tmp_path / "classifier"
    subprocess.run([sys.executable, examples / "export_gradients.py", path], check=True)
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, examples / "train_with_numpy.py", path]
    printed = subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path)}, text=True)
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize(
    ("model", "make"),
    [
        (nn.Embedding(5, 3, scale_grad_by_freq=True), lambda n: torch.randint(5, (n, 4))),
        (nn.Sequential(nn.Conv1d(2, 3, 1), nn.MaxPool1d(2)), lambda n: torch.randn(n, 2, 7)),
        (nn.Sequential(nn.Conv2d(2, 3, 1), nn.Upsample(5)), lambda n: torch.randn(n, 2, 3, 4)),
    ],
)
def test_layers_whose_gradients_have_no_rule_of_their_own(model, make, tmp_path):
    batches = [(x, torch.randn(model(x).shape)) for x in map(make, (3, 6, 1))]
    export_gradient_graph(model, F.mse_loss, *batches[0], tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    weights = dict(model.named_parameters())
    for x, labels in batches:
        values = {"input": x, "labels": labels, **weights}
        feed = {name: each.detach().numpy() for name, each in values.items()}
        actual = session.run([f"{name}_grad" for name in weights], feed)
        expected = torch.autograd.grad(F.mse_loss(model(x), labels), list(weights.values()))
        assert_close(tuple(map(torch.from_numpy, actual)), expected)


def test_buffers_that_one_file_cannot_hold_go_beside_it(tmp_path, monkeypatch):
    model, (x, labels) = nn.BatchNorm1d(4096).eval(), torch.randn(2, 3, 4096)
    model.running_mean.normal_()
    monkeypatch.setattr(written, "PROTOBUF_LIMIT", model.running_mean.nbytes)
    export_gradient_graph(model, F.mse_loss, x, labels, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").stat().st_size >= 2 * model.running_mean.nbytes
    values = {"input": x, "labels": labels, **dict(model.named_parameters())}
    feed = {name: each.detach().numpy() for name, each in values.items()}
    [output] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["output"], feed)
    assert_close(torch.from_numpy(output), model(x))
