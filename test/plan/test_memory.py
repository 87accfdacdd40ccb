"""Memory follows the program: what plans move and hold, in bytes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import copy_to, count, to_cpu
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ort

MIB = 2**20


def moved_bytes():
    return count("kernel_bytes") + count("library_bytes")


def peak_of(report):
    """The most that the intermediates of any one graph take at once."""
    return max(
        sum(
            b.bytes
            for b in g.buffers
            if b.role == "intermediate" and b.first_step <= step <= b.last_step
        )
        for g in report.graphs
        for step in {b.first_step for b in g.buffers}
    )


def write_row(cache, new, index):
    cache[2][:, 5] = new[:, 0]


def write_slice(cache, new, index):
    cache[:, :, 7:8] = new


def add_to_slice(cache, new, index):
    cache[1, :, 3:4] += new


def shift(cache, new, index):
    cache[:, :, 1] = cache[:, :, 0]


def swap(cache, new, index):
    old = cache[0, 0, 0].clone()
    cache[0, 0, 0] = cache[0, 0, 1]
    cache[0, 0, 1] = old


def copy_at_index(cache, new, index):
    cache.index_copy_(2, index, new.expand(4, -1, -1, -1))


def copy_at_index_of_view(cache, new, index):
    cache[3].index_copy_(1, index, new)


def put(cache, new, index):
    cache[:, :, index] = new


def put_apart(cache, new, index):
    cache[index % 4, :, index] = new.transpose(0, 1)


def accumulate(cache, new, index):
    cache[1:3].index_put_((index % 2, index % 3, index), new[0], accumulate=True)


def scatter(cache, new, index):
    cache[0].scatter_(1, index.expand(8, 1, 16), new)


def fill_at_index(cache, new, index):
    cache.index_fill_(2, index, 3)


def read_then_write(cache, new, index):
    before = cache[0, :, :4] * 2
    cache[0, :, 1:2] = new
    cache[0, :, 8:12] = before + cache[0, :, :4]


WRITES = [
    *(write_row, write_slice, add_to_slice, shift, swap, copy_at_index, copy_at_index_of_view),
    *(put, put_apart, accumulate, scatter, fill_at_index, read_then_write),
]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["device", "compiled"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_costs_what_it_writes(fused_device, write, is_compiled):
    torch._dynamo.reset()
    expected = torch.randn(4, 8, 512, 16), torch.randn(8, 1, 16), torch.tensor([77])
    actual = copy_to(fused_device, expected)
    write(*expected)
    (torch.compile(write, backend="ort", fullgraph=True) if is_compiled else write)(*actual)
    assert_close(to_cpu(actual), expected)
    assert 0 < moved_bytes() < expected[0].nbytes / 32 and count("fallbacks") == {}


@pytest.mark.parametrize("write", WRITES)
def test_the_old_value_is_whole_for_those_who_need_it(device, write):
    def program(cache, new, index):
        whole, doubled, part = cache.clone(), cache * 2, cache[:, :, :9].clone()
        write(cache, new, index)
        return cache, whole - cache, doubled + cache, part + cache[:, :, :9]

    arguments = torch.randn(4, 8, 80, 16), torch.randn(8, 1, 16), torch.tensor([77])
    assert_close(to_cpu(program(*copy_to(device, arguments))), program(*arguments))
    assert count("fallbacks") == {}


def test_a_value_that_is_used_after_a_write_is_computed_before_it(fused_device):
    def program(x):
        late = x[:, :3].t().reshape(-1).exp()
        x[2] = 0
        x[:, 1] = 7
        return late + x.flatten()[: len(late)], x

    x = torch.randn(6, 8)
    assert_close(to_cpu(program(x.to(fused_device))), program(x))


def test_rows_are_written_one_by_one_at_their_own_cost(fused_device):
    row, out = torch.ones(256, device=fused_device), torch.zeros(4000, 256, device=fused_device)
    for i in range(len(out)):
        out[i] = row * i
    assert_close(out.cpu(), torch.arange(4000.0)[:, None].expand(-1, 256))
    assert moved_bytes() < 4 * out.nbytes


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_gradients_of_slices_cost_what_the_slices_do(fused_device, axis):
    def gradient(x):
        state = 0
        for step in range(x.size(axis) - 1):
            state = (x.narrow(axis, step, 2).sum(axis) + state).tanh()
        return torch.autograd.grad(state.sum(), x)[0].cpu()

    x = torch.randn(48, 48, 48, requires_grad=True)
    assert_close(gradient(*copy_to(fused_device, (x,))), gradient(x))
    assert moved_bytes() < 40 * x.nbytes


def test_a_sum_with_a_padded_slice_leaves_its_operand_whole(fused_device):
    def program(x, y):
        total = x.exp()
        padded = torch.zeros_like(x)
        padded[1:, 2] = y
        return padded + total, total, x.T + padded.T, x + padded

    x, y = torch.randn(6, 8), torch.randn(5)
    assert_close(to_cpu(program(*copy_to(fused_device, (x, y)))), program(x, y))


@pytest.mark.parametrize("layout", ["dense", "channels last", "with gaps", "also another input"])
def test_a_compiled_graph_updates_an_input_in_any_layout(executor, layout):
    def update(x, other):
        x[:, 1] += other[:, 0]
        return other.sum(0)

    def run(function, device):
        base = torch.arange(240.0, device=device).view(2, 4, 5, 6)
        x = {
            "channels last": base.contiguous(memory_format=torch.channels_last),
            "with gaps": base[..., ::2],
        }.get(layout, base)
        other = x.flip(0) if layout != "also another input" else x
        return function(x, other).cpu(), x.cpu(), base.cpu()

    torch._dynamo.reset()
    compiled = torch.compile(update, backend="ort", options={"executor": executor})
    assert_close(run(compiled, "cuda" if executor == "cuda" else "cpu"), run(update, "cpu"))
    assert count("fallbacks") == {}


@pytest.mark.parametrize("name", ["cpu", "cuda-host"])
def test_a_compiled_write_spares_another_storage_on_the_same_memory(name):
    torch._dynamo.reset()
    add = torch.compile(lambda x, y: x.add_(y * 2), backend="ort", options={"executor": name})
    numbers = torch.arange(5000.0).numpy()
    add(torch.from_numpy(numbers[16:4112]), torch.from_numpy(numbers[:4096]))
    assert_close(torch.from_numpy(numbers[16:4112]), 3 * torch.arange(4096.0) + 16)


@pytest.mark.parametrize("reads_gaps", [False, True])
def test_a_compiled_result_keeps_its_gaps(reads_gaps):
    def program(a, b):
        changed = torch.slice_scatter((a * 2)[:, ::2], b[:1, ::2], 0, 0, 1)
        return changed.as_strided((2, 2), (2, 1)) + 1 if reads_gaps else changed

    torch._dynamo.reset()
    a, b = torch.randn(2, 4, 6)
    assert_close(torch.compile(program, backend="ort")(a, b), program(a, b), check_stride=True)
    assert count("fallbacks") == ({"aten::slice_scatter": 1} if reads_gaps else {})


def test_a_compiled_graph_that_raises_leaves_its_input_as_it_was(device):
    torch._dynamo.reset()
    write = torch.compile(lambda x, index, new: x.index_copy_(0, index, new).sum(), backend="ort")
    x, new = torch.zeros(5, 2, device=device), torch.ones(1, 2, device=device)
    with pytest.raises(IndexError, match="out of range"):
        write(x, torch.tensor([5], device=device), new)
    assert not x.cpu().any()
    assert write(x, torch.tensor([4], device=device), new).item() == 2 == x.cpu()[4].sum()


def test_ops_that_were_recorded_before_a_compiled_write_see_the_old_value(device):
    torch._dynamo.reset()
    x = torch.arange(8.0).to(device)
    before = x * 2
    torch.compile(lambda x: x[2:4].zero_(), backend="ort")(x)
    assert before.tolist() == [2.0 * i for i in range(8)] and x.tolist() == [0, 1, 0, 0, 4, 5, 6, 7]


def peak_of_blocks(device, depth, call):
    blocks = [
        nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 16)) for _ in range(depth)
    ]
    y = torch.randn(256, 16).to(device)
    blocks = [block.to(device) for block in blocks]
    torch.ort.synchronize(device.index)
    torch.ort.reset_peak_memory_stats(device)
    held = torch.ort.memory_allocated(device)
    with torch_ort.explain() as report:
        for block in blocks:
            y = y + call(block, y)
        y.sum().backward()
        blocks[0][0].weight.grad.cpu()
    gradients = sum(p.nbytes for block in blocks for p in block.parameters())
    return peak_of(report) + torch.ort.max_memory_allocated(device) - held - gradients


def test_checkpointing_keeps_only_the_inputs_of_the_blocks(fused_device):
    activation = 256 * 512 * 4
    plain = peak_of_blocks(fused_device, 12, lambda block, y: block(y))
    saving = peak_of_blocks(fused_device, 12, lambda f, y: checkpoint(f, y, use_reentrant=False))
    assert plain >= 12 * activation and saving <= 5 * activation


@pytest.mark.parametrize(
    ("rows", "width"), [(512, 128), (8, 2048)], ids=["large activations", "large gradients"]
)
def test_accumulating_takes_no_more_memory_for_more_batches(fused_device, rows, width):
    def peak(batches):
        model = nn.Sequential(nn.Linear(width, 512), nn.Tanh(), nn.Linear(512, 1)).to(fused_device)
        with torch_ort.explain() as report:
            for _ in range(batches):
                model(torch.randn(rows, width).to(fused_device)).square().mean().backward()
            model[0].weight.grad.cpu()
        return peak_of(report)

    assert peak(16) <= 1.1 * peak(3)


def test_independent_chains_are_not_all_alive_at_once(fused_device):
    def peak(chains):
        xs = [torch.randn(512, 256).to(fused_device) for _ in range(chains)]
        with torch_ort.explain() as report:
            sums = [torch.cat([x.exp(), x], 1).sum(0) for x in xs]
            sums[0].cpu()
        return peak_of(report)

    assert peak(12) <= 1.1 * peak(1)


def test_inputs_that_nothing_refers_to_are_freed_at_their_last_use(fused_device):
    weight = torch.eye(64).to(fused_device)
    with torch.profiler.profile(profile_memory=True) as profile:
        xs = [torch.full((16384, 64), float(i)).to(fused_device) for i in range(12)]
        kept = xs[3]
        xs = [F.linear(x, weight) for x in xs]
        torch.ort.synchronize(fused_device.index)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    assert 12 * 4 * MIB <= peak <= 15 * 4 * MIB
    assert [x[-1, -1].item() for x in xs] == list(range(12)) and kept[0, 0].item() == 3
