"""The benchmark's workloads, at their tiny sizes."""

import functools

import pytest
import torch
from benchmark.answers import Reference, Run
from benchmark.workloads import WORKLOADS, Setup
from support import count, run_python
from support.fake_cuda import fake_cuda
from torch.testing import assert_close

import torch_ort

EAGER = Setup("cpu", "tiny")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@functools.cache
def reference(name):
    return Reference(WORKLOADS[name], EAGER)


def assert_like_eager(name, device, executor=None):
    """Given an executor, it is compiled."""
    options = {"executor": executor, "freeze": not WORKLOADS[name].trains}
    wrap = functools.partial(torch.compile, backend="ort", options=options)
    setup = Setup(device, "tiny", wrap) if executor else Setup(device, "tiny")
    comparison = reference(name).compare(setup)
    assert comparison.wrong == []
    assert comparison.undecided < comparison.tensors / 4
    assert count("graphs_run") > 0 or (executor and not WORKLOADS[name].compiles)
    assert count("fallbacks") == {}


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_the_device(device, name):
    assert_like_eager(name, device)


@pytest.mark.parametrize("name", WORKLOADS)
def test_through_torch_compile(executor, device, name):
    # Where the device is claimed, CUDA tensors cannot train.
    assert_like_eager(name, device if executor == "cuda" else "cpu", executor)


@pytest.mark.parametrize("name", [name for name, each in WORKLOADS.items() if each.compiles])
def test_traced_as_for_a_gpu(name, monkeypatch):
    # A cache remembers its device, and only inside the trace is that cuda.
    monkeypatch.setattr("transformers.StaticCache.early_initialization", lambda *_: None)
    with fake_cuda():
        assert_like_eager(name, "cpu", "cuda")


@pytest.mark.parametrize("name", ["bert_train", "gpt2_train"])
@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
def test_with_dropout_and_autocast(device, name, compiled):
    wrap = functools.partial(torch.compile, backend="ort", disable=not compiled)
    loss = WORKLOADS[name].build(Setup(device, "tiny", wrap, half=True)).run().cpu()
    assert_close(loss, Run(WORKLOADS[name], EAGER).step.run(), rtol=0.01, atol=0)
    assert count("fallbacks") == {}


# Launches, library calls and MiB through kernels. Lower them when fusion improves.
BUDGETS = {
    "add_div_argmax": (1, 0, 48.1),
    "bert_infer": (21, 42, 0.6),
    "resnet_infer": (6, 7, 12.0),
    "bert_train": (53, 57, 6.1),
    "gpt2_train": (51, 42, 7.1),
}


@pytest.mark.parametrize("name", BUDGETS)
def test_a_steady_step_stays_within_its_budget(fused_device, name):
    step = Run(WORKLOADS[name], Setup(fused_device, "tiny")).step.run
    step().cpu()
    torch_ort.reset_stats()
    step().cpu()
    assert count("kernel_bytes") > 0
    used = count("kernel_launches"), count("library_calls"), count("kernel_bytes") / 2**20
    assert all(n <= most for n, most in zip(used, BUDGETS[name], strict=True)), used


@pytest.mark.gpu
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
