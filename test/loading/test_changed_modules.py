"""A change to a loaded module acts as on the module that was exported, or is refused."""

import copy
import functools
import io

import onnx
import pytest
import torch
from support import count, to_cpu
from support.loading import ORT, answers, by_torchscript, model_of
from torch import nn, randn, tensor
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import torch_ort
from torch_ort.training import ORTTrainer, optim

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(randn(4))
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.body(x * self.gain).sin())


@functools.cache
def exported():
    plain = Network()
    return by_torchscript(plain, randn(2, 4), input_names=["x"], output_names=["y"]), plain


def both():
    model, plain = exported()
    return torch_ort.load_onnx(model), copy.deepcopy(plain)


def gradients(module):
    return {name: to_cpu(x.grad) for name, x in module.named_parameters()}


def first(module):
    return module.get_submodule("body.0")


def prune_globally(m):
    chosen = [(m.get_submodule("body.2"), "weight"), (m.head, "weight"), (m, "gain")]
    prune.global_unstructured(chosen, prune.L1Unstructured, amount=0.5)


CHANGES = {
    "head": lambda m: setattr(m, "head", nn.Linear(4, 3)),
    "wider head": lambda m: m.add_module("head", nn.Linear(4, 7)),
    "pruned head": lambda m: setattr(m, "head", prune.l1_unstructured(nn.Linear(4, 3), "bias", 1)),
    "inner layer": lambda m: m.set_submodule("body.0", nn.Linear(4, 4)),
    "shared layer": lambda m: m.set_submodule("body.2", first(m)),
    "copied body": lambda m: setattr(m, "body", copy.deepcopy(m.body)),
    "parameter": lambda m: setattr(m.head, "bias", nn.Parameter(randn(3))),
    "tie": lambda m: setattr(first(m), "bias", m.gain),
    "pruning": prune_globally,
    "pruning twice": lambda m: [prune.l1_unstructured(m.head, "weight", 2) for _ in range(2)],
    "pruning removed": lambda m: prune.remove(prune.l1_unstructured(m.head, "weight", 5), "weight"),
    "weight_norm": lambda m: parametrizations.weight_norm(m.head),
    "weight_norm of the body": lambda m: parametrizations.weight_norm(first(m)),
    "older weight_norm": lambda m: nn.utils.weight_norm(m.head),
    "spectral_norm": lambda m: parametrizations.spectral_norm(m.head),
    "older spectral_norm": lambda m: nn.utils.spectral_norm(m.head),
    "parametrized root": lambda m: parametrize.register_parametrization(m, "gain", nn.Softplus()),
}


def check_change(change, device, wrap=lambda module: module):
    (loaded, plain), x = both(), randn(2, 4)
    loaded(x), loaded(x)  # so that there is a replay to go stale
    for module, where in (loaded, device), (plain, "cpu"):
        torch.manual_seed(1)
        CHANGES[change](module)
        run = wrap(module.to(where)) if module is loaded else module
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            run(x.to(where)).square().mean().backward()
            optimizer.step()
    assert_close(gradients(loaded), gradients(plain))
    saved = loaded.to_onnx()  # which must compute the weights anew, and change nothing
    assert all(each.training for each in loaded.modules() if each is not loaded.head)
    assert_close(to_cpu(dict(loaded.state_dict())), dict(plain.state_dict()))
    onnx.checker.check_model(saved, full_check=True)
    assert_close(answers(saved, x), plain.eval()(x))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_trained_and_saved(change):
    check_change(change, "cpu")


@pytest.mark.parametrize("change", ["wider head", "tie", "pruning", "weight_norm"])
def test_a_change_is_trained_on_the_device(change, device):
    check_change(change, device)
    assert count("graphs_run") > 0 and count("fallbacks") == {}


@pytest.mark.parametrize("change", ["head", "pruning", "weight_norm"])
def test_a_change_is_compiled(change):
    torch.compiler.reset()
    check_change(change, "cpu", functools.partial(torch.compile, backend="ort"))
    assert count("graphs_run") > 0


def test_a_change_after_compiling_is_seen():
    (loaded, plain), x = both(), randn(2, 4)
    torch.compiler.reset()
    compiled = torch.compile(loaded, backend="eager")
    for change in "parameter", "wider head", "weight_norm of the body", "pruning":
        for module in loaded, plain:
            torch.manual_seed(1)
            CHANGES[change](module)
        assert_close(compiled(x), plain(x))


def hooked():
    layer = nn.Linear(4, 3)
    layer.register_forward_hook(print)
    return layer


def hook_a_new_head(m):
    m.head = layer = nn.Linear(4, 3)
    layer.register_forward_hook(print)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "head", nn.Identity()), "replacing 'head' by .*Identity"),
        (lambda m: setattr(m, "head", nn.Sequential(m.head, nn.ReLU())), "by .*Sequential"),
        (lambda m: setattr(m, "head", m.body), "replacing 'head'"),
        (lambda m: setattr(m, "head", nn.Linear(4, 3, bias=False)), "drops the bias"),
        (lambda m: setattr(m, "head", hooked()), "a layer with hooks"),
        (lambda m: m.set_submodule("body.0", nn.Linear(4, 5)), "of 4 to 4"),
        (lambda m: m.body.add_module("1", nn.ReLU()), "adding the submodule '1'"),
        (lambda m: setattr(m, "fc", nn.Linear(3, 3)), "adding the submodule 'fc'"),
        (lambda m: setattr(m.body, "weight", nn.Parameter(randn(4))), "the parameter 'weight'"),
        (lambda m: m._modules.update(head=nn.Linear(4, 3)), "removing or replacing 'head'"),
        (lambda m: delattr(m.body, "2"), "removing or replacing 'body.2'"),
        (lambda m: setattr(m.head, "bias", None), "removing the weight 'head.bias'"),
        (lambda m: setattr(m.head, "forward", print), "the forward"),
        (lambda m: m.head.register_forward_hook(print), "a hook"),
        (lambda m: m.body.register_forward_pre_hook(print), "a hook"),
        (lambda m: m.head.register_full_backward_hook(print), "a hook"),
        (hook_a_new_head, "a hook"),
        (lambda m: m.head(randn(4)), "calling a submodule"),
    ],
)
def test_a_change_that_would_not_run_is_refused(change, message):
    for use in lambda m: m(randn(2, 4)), lambda m: m.to_onnx():
        loaded, _ = both()
        with pytest.raises(NotImplementedError, match=message):
            change(loaded)
            use(loaded)


def test_only_what_the_file_uses_as_a_linear_layer_takes_one():
    body = "h = Gemm(x, w, b) y = Gemm<transB=1, alpha=2.0>(h, v)"
    model = model_of("(float[2, 4] x) => (y)", body, w=randn(4, 4), b=randn(4), v=randn(4, 4))
    names = {"w": "a.weight", "b": "a.bias", "v": "c.weight"}
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    for each in model.graph.initializer:
        each.name = names[each.name]
    for name, layer in ("a", nn.Linear(4, 4)), ("c", nn.Linear(4, 4, bias=False)):
        with pytest.raises(NotImplementedError, match=f"replacing '{name}' by"):
            setattr(torch_ort.load_onnx(model), name, layer)


def test_a_submodule_cannot_have_a_mode_of_its_own_where_that_matters():
    plain, x = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), randn(4, 2)
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    fixed, following = (torch_ort.load_onnx(by_torchscript(plain, x, **o)) for o in ({}, training))
    for module in fixed, following:
        module.get_submodule("0").eval()
    fixed(x)
    with pytest.raises(NotImplementedError, match=r"eval\(\) of a submodule alone"):
        following(x)


@pytest.mark.parametrize("change", ["wider head", "pruned head", "weight_norm"])
def test_a_changed_module_is_copied_and_called_with_other_weights(change):
    (loaded, plain), x = both(), randn(2, 4)
    with torch.no_grad():  # or a pruned weight would be no leaf, and could not be copied
        for module in loaded, plain:
            torch.manual_seed(1)
            CHANGES[change](module)
    twins = [copy.deepcopy(loaded)]
    if change != "weight_norm":  # PyTorch pickles no parametrization
        torch.save(loaded, file := io.BytesIO())
        twins.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    others = {name: torch.randn_like(p) for name, p in plain.named_parameters()}
    expected = torch.func.functional_call(plain, others, x)
    assert_close(torch.func.functional_call(loaded, others, x), expected)
    for twin in twins:
        twin.load_state_dict(others, strict=False)
        assert_close((twin(x), loaded(x)), (expected, plain(x)))


@pytest.mark.parametrize("change", ["tie", "pruning"])
def test_the_trainer_takes_a_changed_module(change, path):
    description = {"inputs": [("x", [2, 4]), ("z", [2])], "outputs": [("loss", [], True)]}
    x, labels, losses = randn(2, 4), tensor([0, 2]), []
    for module in reversed(both()):
        CHANGES[change](module)
        how = optim.SGDConfig(lr=0.1), nn.CrossEntropyLoss(), {"device": {"id": ORT}}
        trainer = ORTTrainer(module, description, *how)
        losses.append([trainer.train_step(x, labels).item() for _ in range(3)])
    assert losses[1] == pytest.approx(losses[0], 1e-5) and count("fallbacks") == {}
    trainer.save_as_onnx(path)
    assert_close(answers(path, x, labels), trainer.eval_step(x, labels).cpu())
