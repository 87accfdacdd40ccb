"""Code that reaches tensors by other ways than PyTorch's functions."""

import collections

import onnx
import pytest
import torch
import torch.nn.functional as F
from support.exporting import assert_exported_like_eager, names_in, run
from torch import nn
from torch.testing import assert_close

import torch_ort
from torch_ort.training import export_gradient_graph

WEIGHT = torch.randn(2, 3)
ARRAY = WEIGHT.numpy()


def with_data(x):
    y = x.clone()
    old = y[0]
    y.data = x.sign()
    y.data = y[1:] * 3
    return y, y + 1, old


def with_set(x):
    y, source = x.clone(), x * 2
    y.set_(source).add_(1)
    return y, source


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * sum(x[0].tolist()),
        lambda x: x * x.tolist()[1][2],
        lambda x: x * x.sum().tolist(),
        lambda x: x * WEIGHT[1].tolist()[0],
        lambda x: torch.stack([x[0] * n for n in torch.arange(3).tolist()]),
        lambda x: torch.stack([x[0, :n].sum() for n in (x > 0).sum(1).tolist()]),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.tensor([[x[0, 0], x[1, 1]], [1.0, x[0, 2]]]),
        lambda x: x + torch.Tensor([1, 2, 3]) * torch.from_numpy(ARRAY),
        lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x * 2),
        lambda x: x.to_dense() * 2,
        lambda x: torch.masked.softmax(x, 1, mask=x > x.min()),
        with_data,
        with_set,
    ],
)
def test_values_that_pass_through_python(path, function):
    assert_exported_like_eager(path, function, [(torch.randn(2, 3),) for _ in range(3)])


class Binary(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.sign()
        return super().forward(x)


class Doubled(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.set_(self.weight * 2)
        return super().forward(x)


@pytest.mark.parametrize("kind", [Binary, Doubled])
def test_a_weight_whose_data_is_set_is_exported_so_and_left_as_it_was(path, kind):
    layer, x = kind(3, 2), torch.randn(4, 3)
    before, address = layer.weight.clone(), layer.weight.data_ptr()
    torch_ort.export(layer, x, path, verify=True)
    assert torch.equal(layer.weight, before) and layer.weight.data_ptr() == address
    assert_close(run(path, x), [layer(x)])


def test_a_gradient_graph_refuses_that(path):
    with pytest.raises(NotImplementedError, match=r"test_python.py:\d+ sets the data"):
        export_gradient_graph(Binary(3, 2), F.mse_loss, torch.randn(4, 3), torch.randn(4, 2), path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.every_version
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch has no TorchScript")
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("how", ["trace", "script", "load"])
def test_torchscript(path, how, is_nested):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.LayerNorm(4), nn.Linear(4, 2)).eval()
    model = torch.jit.trace(model, torch.randn(2, 3)) if how == "trace" else torch.jit.script(model)
    if how == "load":
        model.save(path)
        model = torch.jit.load(path)
    model = nn.Sequential(model, nn.Tanh()) if is_nested else model
    examples = [(torch.randn(n, 3),) for n in (2, 5, 1)]
    assert_exported_like_eager(path, model, examples, {0: {0: "batch"}})
    biases = {name for name in model.state_dict() if name.endswith("bias")}
    assert biases <= {x.name for x in onnx.load(path).graph.initializer}


def test_inference_mode(path):
    layer = nn.Linear(3, 2)
    with torch.inference_mode():
        x, own = torch.randn(4, 3), nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval()
        for model in (layer, own):
            torch_ort.export(model, x, path, {0: [0]}, verify=True)
            assert_close(run(path, x), [model(x)])


def packed(x):
    return nn.utils.rnn.pack_padded_sequence(x[..., None], [2, 1, 1]).data


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: torch.vmap(torch.sin)(x), "uses torch.func"),
        (lambda x: torch.func.grad(lambda y: y.sin().sum())(x), "uses torch.func"),
        (packed, "cannot be exported; pass the padded one"),
        (lambda x: x.clone().set_(x, 1, (2,)), "can only be given a tensor"),
        (lambda x: x * float(x.max()), ".* needs one as a Python number"),
    ],
)
def test_a_refusal_names_the_line(path, function, message):
    with pytest.raises(NotImplementedError, match=rf"test_python.py:\d+ {message}"):
        torch_ort.export(function, torch.randn(2, 3), path)


def test_a_lazy_module_is_refused_and_still_works(path):
    layer, x = nn.LazyLinear(2), torch.randn(4, 3)
    with pytest.raises(ValueError, match="has no weights yet"):
        torch_ort.export(layer, x, path)
    assert layer(x).isfinite().all()


def test_the_tensors_in_a_view_of_a_dict_are_outputs(path):
    torch_ort.export(lambda x: (x, {"next": x + 1}.values()), WEIGHT, path)
    assert_close(run(path, WEIGHT), [WEIGHT, WEIGHT + 1])


def test_a_generator_is_refused(path):
    with pytest.raises(TypeError, match="in a generator cannot be found"):
        torch_ort.export(lambda x: (x, (row for row in x)), WEIGHT, path)


def test_what_a_module_collects_is_taken_out_again(path):
    class Collector(nn.Module):
        def forward(self, x):
            self.all.append(x)
            self.last.append(x)
            return x + 1

    model = Collector()
    model.all, model.last = ["first"], collections.deque(["first"], maxlen=1)
    torch_ort.export(model, WEIGHT, path, verify=True)
    assert [*model.all, *model.last] == ["first"] * 2 and names_in(path) == (["x"], ["output"])
