import array
import copy
import pickle
import warnings
from collections import namedtuple

import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from conftest import ON_GPU
from support import count, run_python, to_cpu
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_ort
from torch_ort.training import DebugOptions, LogLevel, ORTModule

pytestmark = pytest.mark.filterwarnings("error:ORTModule")
Pair = namedtuple("Pair", "left right")


class Net(nn.Module):
    """Two layers, and a forward pass that each test supplies."""

    def __init__(self, body=lambda net, x: net.b(net.a(x).tanh())):
        super().__init__()
        self.a, self.b, self.body, self.width = nn.Linear(4, 4), nn.Linear(4, 4), body, 4

    def forward(self, *arguments, **keywords):
        return self.body(self, *arguments, **keywords)


def gradients(model):
    return {name: to_cpu(p.grad) for name, p in model.named_parameters()}


def assert_trains_like_eager(model, program, device="cpu"):
    """`program` takes a model and a batch, and calls backward()."""
    wrapped, x = ORTModule(copy.deepcopy(model).to(device)), torch.randn(3, 4)
    expected, actual = program(model, x), program(wrapped, x.to(device))
    assert_close(to_cpu(actual), expected)
    assert_close(gradients(wrapped), gradients(model))
    assert count("graphs_run") >= 2
    assert count("fallbacks") == {}


def sum_backward(model, x):
    y = model(x)
    y.sum().backward()
    return y


def losses_of(model, loss_of, optimizer, **settings):
    optimizer = optimizer(model.parameters(), **settings)
    losses = []
    for step in range(20):
        loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def assert_follows_eager(model, loss_of, optimizer, **settings):
    actual = losses_of(ORTModule(copy.deepcopy(model)), loss_of, optimizer, **settings)
    assert (count("graphs_run"), count("fallbacks")) == (40, {})
    expected = losses_of(model, loss_of, optimizer, **settings)
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert expected[-2:].sum() < expected[:2].sum()


def test_resnet18_follows_eager():
    """At a higher rate, eager itself strays from float64 by more than the tolerance."""
    images, labels = torch.randn(2, 4, 3, 64, 64), torch.randint(10, (2, 4))

    def loss_of(model, step):
        return F.cross_entropy(model(images[step % 2]), labels[step % 2])

    assert_follows_eager(
        torchvision.models.resnet18(num_classes=10), loss_of, torch.optim.SGD, lr=1e-5
    )


def test_it_trains_on_ort_tensors(device):
    assert_trains_like_eager(Net(), sum_backward, device)


@pytest.mark.parametrize("kind", ["cpu", ON_GPU])
def test_it_trains_on_native_tensors_with_no_import_of_the_device(kind):
    program = f"""
        import torch, torch_ort
        model = torch_ort.ORTModule(torch.nn.Linear(4, 1)).to("{kind}")
        model(torch.ones(3, 4, device="{kind}")).sum().backward()
        print(model.weight.grad.tolist(), torch_ort.stats()["graphs_run"])
    """
    assert run_python(program) == "[[3.0, 3.0, 3.0, 3.0]] 2\n"


def test_the_state_and_attributes_are_the_modules():
    model = Net()
    model.register_buffer("seen", torch.zeros(()))
    wrapped = torch_ort.ORTModule(model)
    assert wrapped.module is model
    assert [(k, id(p)) for k, p in wrapped.named_parameters()] == [
        (k, id(p)) for k, p in model.named_parameters()
    ]
    assert list(wrapped.state_dict()) == list(model.state_dict())
    assert list(nn.Sequential(wrapped).state_dict()) == list(nn.Sequential(model).state_dict())
    other = Net()
    wrapped.load_state_dict(other.state_dict(), strict=False)
    assert_close(model.a.weight, other.a.weight)
    wrapped.width = 5
    assert (model.width, wrapped.width, wrapped.a) == (5, 5, model.a)
    assert not wrapped.eval().training and not model.training
    assert wrapped.double().seen.dtype == model.a.weight.dtype == torch.float64


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_state(duplicate):
    wrapped, x = ORTModule(nn.Linear(4, 4)), torch.randn(3, 4)
    assert_close(sum_backward(duplicate(wrapped), x), wrapped(x))
    assert wrapped.weight.grad is None


def test_inputs_and_outputs_may_be_nested():
    def body(net, batch, *, scale, name):
        y = net.a(batch["pair"].left + batch["more"][0][0]) * scale
        return {name: [y, (net.b(batch["pair"].right), None)], "count": 3}

    def program(model, x):
        result = model({"pair": Pair(x, x + 1), "more": [(2 * x,)]}, scale=0.5, name="all")
        (result["all"][0] * result["all"][1][0]).sum().backward()
        return result

    assert_trains_like_eager(Net(body), program)


def test_training_and_evaluation_have_their_own_graphs():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    wrapped, x = ORTModule(copy.deepcopy(model)), torch.randn(64, 4)
    for round in range(3):
        torch_ort.reset_stats()
        model.train()(x)
        assert 64 < wrapped.train()(x).count_nonzero() < 192
        assert_close(wrapped.eval()(x), model.eval()(x))
        assert count("graphs_lowered") == (0 if round else 2)
    assert_close(wrapped.state_dict(), model.state_dict())


def test_it_is_rebuilt_for_another_input_structure():
    def program(model, x):
        return [sum_backward(model, parts) for parts in ([x], [x, x + 1], (x,), {"x": x})]

    assert_trains_like_eager(Net(lambda net, parts: net.a(sum(tree_leaves(parts)))), program)


def test_it_is_rebuilt_when_requires_grad_changes():
    def program(model, x):
        sum_backward(model, x)
        model.a.requires_grad_(False)
        sum_backward(model, x)
        leaf = x.clone().requires_grad_()
        sum_backward(model, leaf)
        return leaf.grad

    assert_trains_like_eager(Net(), program)


def test_many_modules_and_sizes_stay_graphs():
    for width in range(1, 11):
        ORTModule(nn.Linear(4, width))(torch.ones(width, 4))
    assert count("graphs_run") == 10


def test_an_unused_parameter_gets_no_gradient():
    model = Net(lambda net, x: net.a(x))
    assert_trains_like_eager(model, sum_backward)
    assert model.b.weight.grad is None


OUTPUTS = {
    "non-differentiable": lambda net, x: (y := net.a(x), y.argmax(-1), net.b(y).detach()),
    "unused": lambda net, x: (net.a(x), net.b(x)),
    "unused and infinitely steep": lambda net, x: (y := net.a(x), (y * 0).sqrt()),
    "duplicated": lambda net, x: (y := net.a(x), y, y),
    "used inside": lambda net, x: (y := net.a(x), net.b(y.exp())),
    "views of each other": lambda net, x: (y := net.a(x), y[0], y.t()),
    "an input": lambda net, x: (net.a(x), x, net.b.weight),
}


@pytest.mark.parametrize("used", [slice(1), slice(None)], ids=["first", "all"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_each_kind_of_output_gets_the_right_gradients(kind, used):
    def program(model, x):
        outputs = model(x)
        terms = [y.sin().sum() for y in outputs[used] if "steep" not in kind or y is outputs[0]]
        sum(terms).backward()
        return outputs, [y.requires_grad for y in outputs]

    assert_trains_like_eager(Net(OUTPUTS[kind]), program)


def test_the_backward_graph_takes_only_the_gradients_that_it_needs():
    wrapped = ORTModule(Net(lambda net, x: (net.a(x), net.b(x))))

    def backward_inputs(used):
        outputs = wrapped(torch.ones(3, 4))
        with torch_ort.explain() as report:
            sum(y.sum() for y in outputs[:used]).backward()
        [graph] = report.graphs
        return len(onnx.load_model_from_string(graph.model).graph.input)

    assert backward_inputs(1) == backward_inputs(2) - 1


def test_two_forwards_before_one_backward():
    def program(model, x):
        first, second = model(x), model(2 * x + 1)
        (first * second).sum().backward()
        return first, second

    assert_trains_like_eager(Net(), program)


def test_gradients_accumulate():
    assert_trains_like_eager(Net(), lambda model, x: [sum_backward(model, x + i) for i in range(4)])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -3


class Untraceable(Reversed):
    @staticmethod
    def forward(ctx, x):
        return torch.tensor(array.array("f", x.detach().numpy().tobytes()).tolist()).view_as(x)


def test_a_custom_function_is_part_of_the_graph():
    assert_trains_like_eager(Net(lambda net, x: net.b(Reversed.apply(net.a(x)))), sum_backward)
    assert count("graphs_run") == 2


def branching(net, x):
    y = net.a(x)
    if y.sum() > 0:
        y = -y
    return net.b(y)


@pytest.mark.parametrize(
    ("body", "named"),
    [(branching, "if y.sum"), (lambda net, x: net.b(Untraceable.apply(net.a(x))), "tobytes")],
)
def test_what_cannot_be_captured_runs_in_pytorch_and_is_named_once(body, named):
    def program(model, x):
        return [sum_backward(model, each) for each in (x, -x, 9 * x, -9 * x)]

    with pytest.warns(UserWarning, match="ORTModule") as caught:
        assert_trains_like_eager(Net(body), program)
    [message] = [str(each.message) for each in caught if "ORTModule" in str(each.message)]
    assert "cannot capture Net whole" in message and named in message and __file__ in message


def test_the_modules_own_error_comes_through():
    wrapped = ORTModule(Net())
    with pytest.raises(RuntimeError, match=r"same reduction dim, but got \[3, 5\] X \[4, 4\]"):
        wrapped(torch.ones(3, 5))
    assert wrapped(torch.ones(3, 4)).shape == (3, 4)


@pytest.mark.parametrize("level", LogLevel)
def test_the_log_level_chooses_what_is_said(level, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sum_backward(ORTModule(Net(branching), DebugOptions(level)), torch.ones(3, 4))
    printed = capsys.readouterr().err
    assert any("ORTModule" in str(x.message) for x in caught) == (level <= LogLevel.WARNING)
    assert ("ORTModule built the graph backward_0" in printed) == (level <= LogLevel.INFO)
    assert ("cut because" in printed) == (level == LogLevel.VERBOSE)


def test_the_graphs_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrapped = ORTModule(Net(), DebugOptions(save_onnx=True, onnx_prefix="net"))
    for _ in range(2):
        sum_backward(wrapped, torch.ones(3, 4))
        with torch.no_grad():
            wrapped(torch.ones(3, 4))
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["net_backward_0.onnx", "net_forward_0.onnx", "net_inference_0.onnx"]
    for name in names:
        onnx.checker.check_model(name)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"log_level": 2}, TypeError),
        ({"save_onnx": "yes"}, TypeError),
        ({"onnx_prefix": "../up"}, ValueError),
    ],
)
def test_a_bad_debug_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        DebugOptions(**options)


def wrapped_and_plain(model):
    return ORTModule(copy.deepcopy(model)), model


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda layer: layer.register_forward_hook(lambda _layer, _x, y: y * 2),
        lambda layer: layer.register_forward_pre_hook(lambda _layer, x: x[0] + 1),
    ],
    ids=["after", "before"],
)
def test_a_hook_may_come_and_go_after_the_first_call(add_hook):
    models, x = wrapped_and_plain(Net()), torch.randn(3, 4)
    assert_close(*(model(x) for model in models))
    hooks = [add_hook(model.a) for model in models]
    assert_close(*(model(x) for model in models))
    for hook in hooks:
        hook.remove()
    assert_close(*(model(x) for model in models))


def keeping_hidden(net, x):
    net.hidden = net.a(x)
    return net.b(net.hidden.tanh())


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])
def test_a_gradient_that_stays_in_the_graph_is_not_lost_in_silence(shape):
    model, x = ORTModule(Net(keeping_hidden)), torch.randn(shape)
    output = model(x)
    model.hidden.retain_grad()
    with pytest.raises(RuntimeError, match="retain_grad"):
        output.sum().backward()
    output = model(x)
    model.hidden.register_hook(lambda gradient: gradient)
    with pytest.raises(RuntimeError, match="There is a hook"):
        output.sum().backward()
    model(x)
    model.hidden.retain_grad()
    model.hidden.sum().backward()
    assert model.hidden.grad.eq(1).all()


def test_retain_grad_in_forward_gives_the_gradient():
    def body(net, x):
        net.hidden = net.a(x)
        net.hidden.retain_grad()
        return net.b(net.hidden.tanh())

    models, x = wrapped_and_plain(Net(body)), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="cannot capture Net whole"):
        sum(model(x).sum() for model in models).backward()
    assert_close(*(model.hidden.grad for model in models))


def test_a_second_derivative_is_refused_by_name():
    model, x = ORTModule(Net()), torch.randn(3, 4, requires_grad=True)
    model(x).sum().backward()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        slope.norm().backward()


def test_a_container_stays_one():
    layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    wrapped = ORTModule(layers)
    assert (len(wrapped), wrapped[-1], list(wrapped)) == (3, layers[-1], list(layers))
    assert len(pickle.loads(pickle.dumps(wrapped))) == 3
    wrapped[2] = nn.Linear(8, 5)
    assert wrapped(torch.ones(1, 4)).shape == (1, 5)
    assert "key" in ORTModule(nn.ModuleDict({"key": layers}))
    assert not hasattr(ORTModule(Net()), "__len__")


def test_sizes_may_depend_on_values():
    def body(net, x, labels):
        counts = labels.unique(return_counts=True)[1].tolist()
        return torch.stack([part.mean(0) for part in net.a(x).split(counts)])

    models, x = wrapped_and_plain(Net(body)), torch.randn(5, 4)
    with pytest.warns(UserWarning, match="cannot capture Net whole"):
        models[0](x, torch.arange(5) // 2)
    for labels in ([0, 0, 1, 1, 1], [0, 0, 0, 0, 1], [0, 1, 1, 2, 2]):
        outputs = [model(x, torch.tensor(labels)) for model in models]
        assert_close(*outputs)
        sum(y.square().sum() for y in outputs).backward()
        assert_close(*map(gradients, models))
