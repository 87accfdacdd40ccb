"""The seven workloads, with narrower models than the benchmarks' and with dropout off."""

import functools

import pytest
import torch
import torchvision
import transformers
import workloads
from support import count, run_python
from torch.testing import assert_close

import torch_ort

NO_DROPOUT = {
    "BertConfig": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "GPT2Config": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
NARROW = {
    "BertConfig": {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32},
    "GPT2Config": {"n_embd": 16, "n_head": 2},
    "LlamaConfig": {"hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 2},
}
VOCABULARY = 500


class Narrowed:
    """Stands in for transformers in workloads.py."""

    def __init__(self, dropout):
        self.dropout = dropout

    def __getattr__(self, name):
        found = getattr(transformers, name)
        if name not in NARROW:
            return found
        changes = {**NARROW[name], **({} if self.dropout else NO_DROPOUT.get(name, {}))}
        return lambda **given: found(**{**given, **changes, "vocab_size": VOCABULARY})


def narrow_resnet():
    resnet = torchvision.models.resnet
    model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 1000)
    return model


@pytest.fixture
def build(monkeypatch):
    randint = torch.randint

    def small_tokens(*arguments):
        return randint(*arguments) % VOCABULARY

    def build_workload(name, device, wrap=lambda model: model, dropout=False):
        torch.manual_seed(0)
        with monkeypatch.context() as patch:
            patch.setattr(workloads, "hf", Narrowed(dropout))
            patch.setattr(torch, "randint", small_tokens)
            patch.setattr(torchvision.models, "resnet18", narrow_resnet)
            return workloads.WORKLOADS[name](device, wrap, small=True)

    torch.compiler.reset()
    return build_workload


def results(step, name):
    return [step().cpu() for _ in range(20 if name.endswith("train") else 2)]


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_on_the_device(build, device, name):
    assert_close(
        results(build(name, device), name), results(build(name, "cpu"), name), rtol=0, atol=1e-3
    )
    assert count("fallbacks") == {}


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_through_torch_compile(build, executor, device, name):
    wrap = functools.partial(torch.compile, backend="ort", options={"executor": executor})
    # Where the device is claimed, CUDA tensors cannot train.
    step = build(name, device if executor == "cuda" else "cpu", wrap)
    assert_close(results(step, name), results(build(name, "cpu"), name), rtol=0, atol=1e-3)
    assert (count("graphs_run") > 0, count("fallbacks")) == (True, {})


@pytest.mark.parametrize("name", ["bert_train", "gpt2_train"])
@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
def test_with_dropout_and_autocast(build, device, name, compiled, monkeypatch):
    monkeypatch.setattr(workloads, "_autocast", lambda *_: torch.autocast("ort", torch.bfloat16))
    wrap = functools.partial(torch.compile, backend="ort", disable=not compiled)
    loss = build(name, device, wrap, dropout=True)().cpu()
    monkeypatch.undo()
    assert_close(loss, build(name, "cpu")(), rtol=0.01, atol=0)
    assert count("fallbacks") == {}


# Launches, library calls and MiB through kernels. Lower them when fusion improves.
BUDGETS = {
    "add_div_argmax": (1, 0, 48.1),
    "bert_infer": (21, 42, 0.6),
    "resnet_infer": (5, 8, 11.5),
    "bert_train": (53, 57, 6.1),
    "gpt2_train": (51, 42, 7.1),
}


@pytest.mark.parametrize("name", BUDGETS)
def test_a_steady_step_stays_within_its_budget(build, fused_device, name):
    step = build(name, fused_device)
    step().cpu()
    torch_ort.reset_stats()
    step().cpu()
    assert count("kernel_bytes") > 0
    used = count("kernel_launches"), count("library_calls"), count("kernel_bytes") / 2**20
    assert all(n <= most for n, most in zip(used, BUDGETS[name], strict=True)), used


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_training_on_cuda_tensors_needs_no_claim():
    printed = run_python("""
        import torch, torch_ort

        model = torch.nn.Linear(4, 4).cuda()
        x = torch.rand(2, 4, device="cuda")
        gradients = []
        for run in (model, torch.compile(model, backend="ort"), model):
            gradients.append(torch.autograd.grad(run(x).tanh().sum(), model.weight))
        torch.testing.assert_close(gradients[1:], [gradients[0]] * 2)
        print(hasattr(torch, "ort"), torch_ort.stats()["graphs_run"])
    """)
    assert printed.split() == ["False", "2"]
