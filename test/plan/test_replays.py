"""A replay follows new sizes and addresses, and goes around what it cannot hold."""

import pytest
import torch
import torch.nn.functional as F
from support import count, run_python
from torch.testing import assert_close

import torch_ort


def three_kernels(x):
    rows = x - x.mean(1, keepdim=True)
    columns = rows * rows.amax(0, keepdim=True)
    return (columns / columns.abs().sum(1, keepdim=True)).T.softmax(1)


def test_a_replay_takes_new_lengths_and_addresses(fused_device):
    kept = []
    for length in range(40, 70):
        if length == 50:
            torch_ort.reset_stats()
        x = torch.randn(length, 24)
        kept.append((three_kernels(x.to(fused_device)), three_kernels(x)))
        torch.ort.synchronize(fused_device)
    assert count("graphs_replayed") == count("graphs_run") == 20
    assert count("launches_updated") >= 20
    for actual, expected in kept:
        assert_close(actual.cpu(), expected)


def test_a_library_call_is_never_replayed_at_another_length(fused_device):
    weight = torch.randn(24, 24)
    on_device = weight.to(fused_device)
    for length in [*range(40, 50), *[44, 45] * 10]:
        x = torch.randn(length, 24)
        actual = (three_kernels(x.to(fused_device)).T @ on_device).tanh()
        assert_close(actual.cpu(), (three_kernels(x).T @ weight).tanh())
    assert count("graphs_replayed") > 0


@pytest.mark.gpu
def test_the_steps_around_attention_with_dropout_are_replayed():
    x = torch.randn(64, 64).to("ort")
    answers = set()
    for _ in range(10):
        heads = three_kernels(x).half().view(1, 1, 64, 64)
        dropped = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
        answers.add(three_kernels(dropped[0, 0].float()).square().sum().item())
    assert count("graphs_replayed") >= 4
    assert len(answers) == 10


def test_the_steps_around_a_call_that_needs_the_host_are_replayed(fused_device):
    def experts(x, weights, ends):
        mixed = torch._grouped_mm(three_kernels(x).T.contiguous(), weights, ends)
        return three_kernels(mixed)

    weights = torch.randn(3, 16, 8)
    on_device = weights.to(fused_device)
    for turn in range(12):
        if turn == 10:
            torch_ort.reset_stats()
        x, ends = torch.randn(32, 16), torch.tensor([turn, 2 * turn, 32], dtype=torch.int32)
        actual = experts(x.to(fused_device), on_device, ends.to(fused_device))
        assert_close(actual.cpu(), experts(x, weights, ends))
    assert (count("graphs_run"), count("graphs_replayed"), count("library_calls")) == (2, 4, 2)


@pytest.mark.parametrize(
    ("option", "warnings"), [({"updates": "fail"}, 1), ({"replays": "fixed"}, 0)], ids=str
)
def test_without_updates_only_what_repeats_is_replayed(option, warnings):
    printed = run_python(f"""
        import warnings, torch, torch_ort.eager
        torch_ort.set_device(0, "cuda-host", {option})
        def f(x):
            rows = x - x.mean(1, keepdim=True)
            return (rows * rows.amax(0, keepdim=True)).softmax(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for length in range(40, 60):
                x = torch.randn(length, 24)
                torch.testing.assert_close(f(x.to("ort")).cpu(), f(x))
        stats = torch_ort.stats()
        failures = sum("updating a replay failed" in str(each.message) for each in caught)
        print(failures, stats["graphs_replayed"], stats["launches_updated"])
    """)
    assert printed.split() == [str(warnings), "0", "0"]
