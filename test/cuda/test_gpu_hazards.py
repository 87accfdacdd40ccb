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


def test_emptying_the_cache_drops_captures(fused_device):
    weight = torch.eye(9).to(fused_device)

    def replays_in(steps):
        torch_ort.reset_stats()
        for _ in range(steps):
            total = ((weight * 2 @ weight).relu() @ weight).sum().item()
            assert total == 18
        return count("graphs_replayed")

    assert replays_in(8) > 0
    torch.ort.empty_cache()
    assert replays_in(2) == 0
    assert replays_in(8) > 0 and count("graphs_specialized") > 0


CONVOLUTIONS = """
    import torch, torch.nn.functional as F, torch_ort.eager
    x, weight = torch.randn(64, 64, 128, 128).to("ort"), torch.randn(64, 64, 1, 1).to("ort")
    def steps(count):
        torch_ort.reset_stats()
        for _ in range(count):
            F.conv2d(F.conv2d(x, weight).relu(), weight).amax().item()
        return torch_ort.stats()["graphs_replayed"] > 0, torch.cuda.memory_reserved() / x.nbytes
"""


@pytest.mark.gpu
def test_the_capture_pool_is_not_a_second_copy_and_goes_back():
    printed = run_python(f"""{CONVOLUTIONS}
    (_, before), (is_replayed, after) = steps(3), steps(12)
    torch.ort.empty_cache()
    print(is_replayed, after < before + 0.5, torch.cuda.memory_reserved() < 1.5 * x.nbytes)
    """)
    assert printed.split() == ["True"] * 3


@pytest.mark.gpu
def test_an_upload_from_pinned_memory_does_not_wait():
    warm = torch.ones(1 << 20).pin_memory().to("ort", non_blocking=True)
    torch.ort.synchronize()
    sources, busy = [torch.ones(1 << 20).pin_memory() for _ in range(2)], torch.cuda.Event()
    del warm
    torch.cuda._sleep(2_000_000_000)
    busy.record()
    moved = sources.pop().to("ort", non_blocking=True)
    assert not busy.query()
    reused = [torch.zeros(1 << 20).pin_memory() for _ in range(4)]
    assert (moved.sum().item(), sum(reused).sum()) == (1 << 20, 0)


@pytest.mark.gpu
def test_inference_avoids_cudnn_once_its_lengths_move():
    def kernels_at(length):
        query, key = (torch.randn(2, heads, length, 40).half() for heads in (4, 2))
        mask = torch.rand(length, length) < 0.8
        mask[:, 0] = True
        with torch.profiler.profile() as profile:
            moved = [x.to("ort") for x in (query, key, key, mask)]
            actual = F.scaled_dot_product_attention(*moved, enable_gqa=True).cpu()
        wide = (x.float() for x in (query, key, key))
        expected = F.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
        assert_close(actual.float(), expected, atol=4e-3, rtol=0)
        return " ".join(event.name for event in profile.events())

    assert not any("cudnn" in names for names in [*map(kernels_at, range(20, 26))][1:])


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["aten", "cudnn"])
def test_the_gradient_of_attention_drops_what_its_forward_pass_did(kernels):
    """With the identity as its values, the output is the weights that were kept."""
    printed = run_python(f"""
        import itertools, torch, torch.nn.functional as F, torch_ort.eager
        torch_ort.set_device(0, "cuda", {{"attention": "{kernels}"}})
        for length, masked, _ in itertools.product((64, 50), (False, True), range(8)):
            query = torch.randn(2, 2, length, 64).to("ort", torch.bfloat16) / 8
            mask = torch.rand(2, 1, 1, length).lt(0.9).to("ort") if masked else None
            value = torch.eye(length, 64).repeat(2, 2, 1, 1).to(query).requires_grad_()
            kept = F.scaled_dot_product_attention(query, query.cos(), value, mask, dropout_p=0.5)
            torch.ort.synchronize()
            [transposed] = torch.autograd.grad(kept, value, value.detach())
            kept, transposed = (x[..., :length].cpu().ne(0) for x in (kept, transposed))
            print(0.3 < kept.float().mean().item() < 0.6 and kept.equal(transposed.mT))
    """)
    assert printed.split() == ["True"] * 32


@pytest.mark.gpu
def test_a_grouped_product_in_bfloat16_is_inside_a_replay():
    weights = torch.randint(3, (3, 16, 8)).bfloat16()
    moved = weights.to("ort")
    for turn in range(12):
        torch_ort.reset_stats()
        x, ends = torch.randint(3, (32, 16)).bfloat16(), torch.tensor([turn, 2 * turn, 32]).int()
        actual = torch._grouped_mm(x.to("ort") * 2, moved, ends.to("ort")).relu().cpu()
        assert_close(actual, torch._grouped_mm(x * 2, weights, ends))
        del actual
    is_on_the_gpu = torch.cuda.get_device_capability()[0] in (9, 10)
    assert count("graphs_replayed") == is_on_the_gpu
