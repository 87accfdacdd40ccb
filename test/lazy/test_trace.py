"""When traces are cut, and when they are lowered and compiled."""

import pytest
import torch
from conftest import INDICES
from support import count, run_python
from torch.testing import assert_close

import torch_ort


def test_new_scalars_reuse_the_graph(device):
    x = torch.rand(8)
    moved = x.to(device)

    def compute(x, a, b):
        return (x * a).add(x, alpha=b).clamp(max=b)

    compute(moved, 2.0, 2.0).cpu()  # equal values must not be merged
    torch_ort.reset_stats()
    for a, b in [(3.0, 0.25), (-1e-3, 7.0)]:
        assert_close(compute(moved, a, b).cpu(), compute(x, a, b))
    assert (count("graphs_run"), count("graphs_lowered"), count("graphs_compiled")) == (2, 0, 0)


def test_new_sizes_are_not_compiled(any_device):
    device = any_device

    def compute(x):
        return (x[1:, 4:] * 2).t().softmax(0).mean(1)

    compute(torch.rand(7, 12).to(device)).cpu()
    torch_ort.reset_stats()
    for shape in [(11, 36), (43, 804)]:
        x = torch.rand(shape)
        assert_close(compute(x.to(device)).cpu(), compute(x))
    lowered = 2 if device.index == INDICES["standard"] else 1  # a second plan serves all sizes
    assert (count("graphs_lowered"), count("graphs_compiled")) == (lowered, 0)


def test_only_referenced_values_get_memory(device):
    x = torch.ones(1000).to(device)
    before = torch.ort.memory_allocated(device)
    result = ((x + 1) * 2) - 3
    assert torch.ort.memory_allocated(device) == before
    torch.ort.synchronize(device)
    assert torch.ort.memory_allocated(device) == before + result.nbytes


def test_a_kept_intermediate_is_another_graph(device):
    x = torch.ones(3).to(device)
    assert ((x + 1) * 2).tolist() == [4] * 3
    kept = x + 1
    assert ((kept * 2).tolist(), kept.tolist()) == ([4] * 3, [2] * 3)
    assert count("graphs_run") == 2


def test_reading_a_finished_tensor_does_not_cut(device):
    x = torch.ones(3).to(device)
    pending = x + 1
    assert (x.tolist(), count("graphs_run")) == ([1] * 3, 0)
    assert pending.tolist() == [2] * 3


def test_a_loop_that_never_reads_is_cut_into_repeating_graphs(device):
    x = torch.zeros(4, device=device)
    for _ in range(20_000):
        x = x + 1
    assert count("graphs_run") >= 9
    assert count("graphs_lowered") <= 8
    assert x.tolist() == [20_000] * 4


def test_uploads_that_pending_ops_hold_are_bounded(device):
    chunk = torch.ones(2**25)
    total = torch.zeros((), device=device)
    torch.ort.reset_peak_memory_stats(device)
    before = torch.ort.memory_allocated(device)
    for _ in range(20):
        total += chunk.to(device)[5]
    assert total.item() == 20
    assert torch.ort.max_memory_allocated(device) - before < 11 * chunk.nbytes


def test_an_optimizer_step_is_a_graph_of_its_own(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, foreach=False).step()
    assert count("graphs_run") == 2  # what came before it, and the step
    assert (weight.tolist(), count("graphs_run")) == ([0.5] * 3, 2)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_readers_mode_does_not_change_the_result(device, mode):
    x = torch.rand(8, 8)
    pending = (x.to(device) @ x.to(device)).relu()
    with mode():
        value = pending.cpu()
    assert_close(value, x @ x)


def test_sync_runs_each_op_and_raises_at_the_call():
    printed = run_python(
        """
        import torch, torch_ort.eager
        x = torch.ones(3).to("ort") + 1 + 1
        print(torch_ort.stats()["graphs_run"])
        try:
            x[torch.tensor([5])]
        except IndexError as error:
            print(error)
        """,
        TORCH_ORT_SYNC="1",
    )
    assert printed.splitlines() == [
        "2",
        "index is out of bounds for dimension (in aten::index.Tensor)",
    ]
