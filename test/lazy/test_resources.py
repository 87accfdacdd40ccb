"""Memory goes back by itself, no graph runs for long, and no call follows a storage's address."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support import count, run_python
from torch import nn
from torch.testing import assert_close

import torch_ort

MEASURES = """
import ctypes, torch, torch.nn.functional as F, torch_ort.eager
from torch import nn

def mebibytes(name):
    ctypes.CDLL(None).malloc_trim(0)
    return int(open("/proc/self/status").read().split(name + ":")[1].split()[0]) >> 10
"""

FOLDS = {
    "a row": lambda total, product: total + product[-1],
    "a row in place": lambda total, product: total.add_(product[-1]),
    "an element": lambda total, product: total + product[0, 0].exp(),
    "a short sum": lambda total, product: total.maximum(product[:2].sum(0)),
    "a column": lambda total, product: total * product[:, 3].tanh(),
}


@pytest.mark.parametrize("fold", FOLDS)
def test_a_loop_holds_one_product_at_a_time(device, fold):
    def loop(x):
        total = x.new_ones(len(x))
        for i in range(8):
            total = FOLDS[fold](total, (x + i / 100) @ x.T)
        return total.cpu()

    x = torch.randn(400, 8) / 4
    with torch_ort.explain() as report:
        actual = loop(x.to(device))
    assert_close(actual, loop(x), rtol=1e-4, atol=1e-4)
    [graph] = report.graphs
    for step in range(max(each.last_step for each in graph.buffers)):
        alive = (each.bytes for each in graph.buffers if each.first_step <= step <= each.last_step)
        assert sum(alive) < 1.3 * 400 * 400 * 4


def test_padding_is_not_materialized():
    program = """
x = torch.ones(1, 16, 16, 16).to("ort").requires_grad_()
before = mebibytes("VmHWM")
for groups, spacing in (1, "dilation"), (16, "dilation"), (1, "stride"):
    weight = torch.ones(16, 16 // groups, 3, 3).to("ort").requires_grad_()
    for _ in range(5):
        y = F.conv2d(x, weight, padding=1500, groups=groups, **{spacing: 1500})
        gradients = torch.autograd.grad(y.sum(), [x, weight])
        total = sum(each.sum() for each in (y, *gradients)).item()
    print(total)
print(mebibytes("VmHWM") - before, torch_ort.stats()["fallbacks"])
"""
    *totals, grown, fallbacks = run_python(MEASURES + program, TORCH_ORT_EXECUTOR="cpu").split()
    assert totals == ["196608.0", "12288.0", "6912.0"] and fallbacks == "{}" and int(grown) < 100


def test_scratch_memory_and_frozen_copies_go_back():
    program = """
torch.set_grad_enabled(False)
model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 3)).to("ort")
before = mebibytes("VmRSS")
for size in [384] + [8] * 100:
    model(torch.ones(4, 32, size, size).to("ort")).sum().item()
print(mebibytes("VmRSS") - before)

model, x = nn.Linear(4096, 8192).to("ort"), torch.ones(16, 4096).to("ort")
for _ in range(5):
    with torch.autocast("ort", torch.float16):
        model(x).sum().item()
before = mebibytes("VmRSS")
del model
print(before - mebibytes("VmRSS"))
"""
    kept, freed = map(int, run_python(MEASURES + program, TORCH_ORT_EXECUTOR="cpu").split())
    assert kept < 40 and freed > 128 + 60


@pytest.mark.parametrize("index", [1, 2, 4])
def test_each_new_model_freezes_soon(index):
    x = torch.randn(1, 64, 5, 3).to(f"ort:{index}")
    for _ in range(5):
        model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64))
        model[1].running_var.uniform_(0.3, 3)
        model.eval().requires_grad_(False).to(x.device)
        first = model(x).cpu()  # folding changes the last bits
        assert any(not model(x).cpu().equal(first) for _ in range(40))


@pytest.mark.parametrize(
    ("step", "size"), [(lambda x: x @ x, 1200), (lambda x: x.sort().values, 700)]
)
def test_a_trace_is_cut_by_its_work(step, size):
    threads, x = torch.get_num_threads(), torch.eye(size).to("ort:1")
    torch.set_num_threads(1)
    try:
        for _ in range(16):
            x = step(x)
    finally:
        torch.set_num_threads(threads)
    assert count("graphs_run") == 1 and x.sum().item() == size


def test_many_tensors_are_pickled_in_any_order(device):
    tensors = [torch.full((2,), i).to(device) for i in range(300)]
    for chosen in tensors[::-1], [*tensors[::7], torch.ones(2).to(device)]:
        loaded = pickle.loads(pickle.dumps(chosen))
        assert [x.tolist() for x in loaded] == [x.tolist() for x in chosen]
        del tensors[::2]


@pytest.mark.parametrize(
    "use", [lambda x: x.sum().item(), lambda x: x.cpu(), lambda x: x.fill_(2).cpu()]
)
def test_a_native_storage_that_was_freed_is_named(any_device, use):
    x = torch.ones(1 << 12, device=any_device)
    native = torch_ort.to_native(x)
    native.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="whose storage was resized to 0"):
        use(x)


def test_bytes_are_swapped(device):
    x = torch.tensor([1, 2], dtype=torch.int16).to(device) + 1
    x.untyped_storage().byteswap(torch.int16)
    assert x.tolist() == [512, 768]


def test_a_tensor_goes_through_a_queue_as_a_copy(device):
    queue, x = torch.multiprocessing.get_context("spawn").Queue(), torch.arange(6.0).to(device)
    queue.put([(x * 2)[1::2], nn.Parameter(x)])
    view, weight = queue.get(timeout=30)
    assert (view.tolist(), view.device, weight.requires_grad) == ([2, 6, 10], device, True)
    with pytest.raises(RuntimeError, match="cannot be shared with another process"):
        x.share_memory_()


@pytest.mark.parametrize("executor", ["cpu", "cuda-host", "CPUExecutionProvider"])
def test_freezing_sees_writes_that_are_no_ops(executor):
    def frozen_after_six_runs(model):
        torch.compiler.reset()
        torch_ort.reset_stats()
        frozen = torch.compile(model, backend="ort", options={"freeze": True, "executor": executor})
        for _ in range(6):
            frozen(x)
        return frozen

    model, x = nn.Conv2d(48, 48, 3).requires_grad_(False), torch.randn(1, 48, 6, 6)
    model = nn.Sequential(model, nn.ReLU())
    frozen = frozen_after_six_runs(model)
    assert count("graphs_specialized") > 0
    model[0].weight.numpy()[:] *= 2
    assert_close(frozen(x), model(x), atol=1e-4, rtol=1e-4)

    frozen = frozen_after_six_runs(model.share_memory())
    model[0].weight.numpy()[1, 2, 1, 1] = 50  # which no sample has
    assert_close(frozen(x), F.relu(model[0](x)), atol=1e-4, rtol=1e-4)
