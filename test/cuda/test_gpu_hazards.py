"""Captures, streams, determinism and NVRTC. test/cpp/context_test.cpp emulates more of them."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from support import count, run_python
from torch.testing import assert_close

import torch_ort

HOT_LOOP = """
    import os, torch, torch_ort.eager
    os.dup2(1, 2)  # for the warning
    torch_ort.set_device(0, "cuda-host", {options})
    weight, total = torch.eye(8).to("ort"), torch.zeros(8, 8).to("ort")
    for step in range(40):
        total.add_((weight * 2 @ weight).relu() @ weight)
        torch.ort.synchronize()
    stats = torch_ort.stats()
    print(total.sum().item(), stats["graphs_replayed"] > 0, stats["graphs_specialized"])
"""


def test_a_hot_graph_is_replayed():
    assert run_python(HOT_LOOP.format(options={})) == "640.0 True 1\n"


def test_a_failed_capture_loses_nothing_and_runs_nothing_twice():
    printed = run_python(HOT_LOOP.format(options={"captures": "fail"}))
    warning, *_, results = printed.splitlines()
    assert printed.count("torch_ort: ") == 1
    assert results == "640.0 False 0"
    assert "without replay, since capturing it failed: the option" in warning


def test_captures_can_be_turned_off():
    assert run_python(HOT_LOOP.format(options={}), TORCH_ORT_NO_CAPTURE="1") == "640.0 False 0\n"


def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(tmp_path):
    program = """
        import torch, torch_ort.eager
        torch_ort.set_device(0, "cuda-host", {"nvrtc": "sm_990"})
        print(torch.zeros(4).to("ort").exp().sum().item())
    """
    assert run_python(program, TORCH_ORT_CACHE_DIR=str(tmp_path)) == "4.0\n"
    [source] = (path for path in tmp_path.glob("*/*.cu") if path.read_text().startswith("// NVRTC"))
    ptx = source.with_suffix(".bin").read_text()
    assert (".target sm_" in ptx, ".entry ort_" in ptx, ptx[-1]) == (True, True, "\0")


def test_a_gpu_that_is_too_old_for_nvrtc_is_named():
    with pytest.raises(RuntimeError, match=r"NVRTC \d+\.\d+ cannot compile for sm_35.*oldest.*sm_"):
        torch_ort.set_device(5, "cuda-host", {"nvrtc": "sm_35"})


def test_an_embeddings_gradient_repeats_bit_for_bit(device):
    """It is read after the setting has ended."""
    rows = torch.randint(4, (4096,)).to(device)
    grad, weight = torch.randn(4096, 64).to(device), torch.zeros(4, 64, device=device)
    weight.requires_grad_()
    gradients = []
    for _ in range(8):
        torch.use_deterministic_algorithms(True)
        try:
            [gradient] = torch.autograd.grad(F.embedding(rows, weight), weight, grad)
        finally:
            torch.use_deterministic_algorithms(False)
        gradients.append(gradient.cpu())
    assert all(torch.equal(each, gradients[0]) for each in gradients)
    expected = torch.zeros(4, 64).index_add(0, rows.cpu(), grad.cpu())
    assert_close(gradients[0], expected, rtol=0, atol=1e-3)
    assert count("fallbacks") == {}


@pytest.mark.gpu
def test_tf32_is_as_it_was_at_the_call(monkeypatch):
    x = torch.randn(256, 256)
    moved, products = x.to("ort"), []
    for allowed in (True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        products.append(moved @ moved)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    rough, exact = ((each.cpu() - x @ x).abs().max() for each in products)
    assert exact < 1e-3
    assert rough > 1e-3 or torch.cuda.get_device_capability() < (8, 0)


def hot_products(size, after_each=lambda: None):
    """A size of its own makes a plan that has not been captured yet."""
    x = (torch.eye(size, 4096) / 2).to("ort")
    for step in range(12):
        assert ((x * step) @ x.t()).relu().sum().item() == size * step / 4
        after_each()


@pytest.mark.gpu
def test_a_replay_survives_the_clearing_of_cublas_workspaces():
    def reuse_the_memory():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    hot_products(24, reuse_the_memory)
    assert count("graphs_replayed") > 0


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:torch_ort. a graph will run without replay")
@pytest.mark.parametrize("whose", ["ort", "cuda"])
def test_another_thread_synchronizes_during_captures(whose):
    """CUDA refuses a plain synchronize during a capture, but that must cost the graph nothing."""
    done, errors = threading.Event(), []

    def synchronize():
        while not done.wait(1e-4):
            try:
                torch.get_device_module(whose).synchronize(0)
            except RuntimeError as error:
                errors.append(error)

    thread = threading.Thread(target=synchronize)
    thread.start()
    try:
        for size in range(1, 9):
            hot_products(size + (40 if whose == "ort" else 60))
    finally:
        done.set()
        thread.join()
    assert whose == "cuda" or errors == []
    assert torch.rand(4, device="cuda").max() < 1  # the generator is not left inside a capture


@contextlib.contextmanager
def on_a_slow_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        yield


@pytest.mark.gpu
def test_the_device_is_ordered_across_the_users_streams():
    for turn in range(1, 5):
        with on_a_slow_stream():
            x = torch.full((64 * turn, 64), float(turn), device="cuda").to("ort")
        with on_a_slow_stream():
            y = (x @ x.t()).relu() @ x
            torch.ops.torch_ort.flush(0)
        with torch.cuda.stream(torch.cuda.Stream()):
            spectrum = torch.fft.rfft(y[0]).real
        assert_close(spectrum[0].item(), 64.0**3 * turn**4)
    assert count("fallbacks") != {}


@pytest.mark.gpu
def test_compiled_graphs_share_scratch_memory_across_streams():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ((x @ x).relu() @ x).amax(), backend="ort", dynamic=True)
    torch.ort.empty_cache()
    results = {}
    for size in (64, 128, 256, 512, 64):
        with on_a_slow_stream():
            results[size] = compiled(torch.ones(size, size, device="cuda"))
    torch.cuda.synchronize()
    assert {size: x.item() for size, x in results.items()} == {size: size**2 for size in results}
