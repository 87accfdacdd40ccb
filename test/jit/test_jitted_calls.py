"""What a jitted function takes, returns and does."""

import collections
import dataclasses
import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import count, to_cpu
from support.replaying import replaying
from torch import nn
from torch.testing import assert_close

import torch_ort
from torch_ort._jit import replayer

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor
    name: str


@pytest.mark.every_version
def test_a_third_call_runs_no_python_and_earlier_results_stay(any_device):
    calls, weight = [], torch.randn(8, 8)
    moved = weight.to(any_device)

    @torch_ort.jit
    def function(x):
        calls.append(1)
        return (x @ moved).relu().sum(1)

    inputs = torch.randn(6, 4, 8).unbind()
    with replaying(4):
        results = [function(x.to(any_device)) for x in inputs]
    assert_close(to_cpu(results), [(x @ weight).relu().sum(1) for x in inputs])
    assert (len(calls), count("fallbacks")) == (2, {})


def test_a_replay_is_lazy_and_shares_the_plans_of_ordinary_calls(device):
    function, x = torch_ort.jit(lambda x: (x.sin() * 2).cumsum(0)), torch.ones(5, device=device) + 0
    x.cpu()
    expected = [(function(x) + 1).cpu() for _ in range(2)][-1]
    torch_ort.reset_stats()
    y = function(x) + 1
    assert (count("calls_replayed"), count("ops_recorded"), count("graphs_run")) == (1, 1, 0)
    assert torch.equal(y.cpu(), expected)
    assert (count("graphs_run"), count("graphs_lowered")) == (1, 0)


def test_nested_and_keyword_arguments_and_results(device):
    def function(pair, *, batch, options):
        total = pair.left + pair.right[0] * options["factor"] + batch.rows
        return {
            "pair": Pair(total, [total, None, "text"]),
            "peak": total.max(0),
            "batch": Batch(-total, batch.name),
            "same": batch,
            "sizes": (total.shape, total.dtype, 0.5),
        }

    jitted = torch_ort.jit(function)
    with replaying(2):
        for _ in range(4):
            a, b, c = (torch.randn(3, device=device) for _ in range(3))
            named = {"batch": Batch(c, "first"), "options": {"factor": 2.0}}
            actual, expected = jitted(Pair(a, [b]), **named), function(Pair(a, [b]), **named)
            assert actual["same"] is named["batch"]
            assert actual["pair"].left is actual["pair"].right[0]
            assert type(actual["peak"]) is type(expected["peak"])
            assert repr(actual) == repr(expected)


@pytest.mark.parametrize("values", [(1, 2), (1, True), (1, 1.0), (0.0, -0.0), ("a", "b")])
def test_each_plain_value_has_its_own_recording(values, device):
    def function(x, value):
        return x + len(value) + ord(value) if isinstance(value, str) else 1 / (x * value)

    jitted, x = torch_ort.jit(function), torch.ones(2, dtype=torch.bool, device=device)
    with replaying(4):
        for value in values * 4:
            assert_close(jitted(x, value).cpu(), function(x.cpu(), value))


def test_each_layout_has_its_own_recording(device):
    jitted = torch_ort.jit(lambda x: x.flatten()[1:] * x.is_contiguous())
    base = torch.arange(16.0).view(4, 4)
    views = [lambda x: x, torch.t, lambda x: x[:3], torch.Tensor.double, lambda x: x[:0]]
    with replaying(len(views)):
        for view in views * 3:
            assert_close(jitted(view(base.to(device))).cpu(), jitted.__wrapped__(view(base)))


def test_slices_of_one_tensor_share_a_recording(device):
    data = torch.arange(64.0).view(16, 4)
    moved, jitted = data.to(device), torch_ort.jit(lambda x: (x[1] + x.sum(0), x[:, 1:]))
    with replaying(6):
        for start in range(0, 16, 2):
            rows = slice(start, start + 2)
            assert_close(to_cpu(jitted(moved[rows])), jitted.__wrapped__(data[rows]))


def test_an_offset_that_the_function_names_does_not_move_with_a_slice(device):
    data = torch.arange(8.0).to(device)
    jitted = torch_ort.jit(lambda x: x.as_strided([2], [1], 0) + 1)
    with replaying(1):
        assert [jitted(data[i : i + 4]).tolist() for i in (0, 0, 0, 4)] == [[1, 2]] * 4


def test_arguments_that_share_memory(device):
    def function(a, b):
        a.add_(1)
        return a * b

    jitted = torch_ort.jit(function)
    pairs = [lambda x: (x[:2], x[2:]), lambda x: (x[:2], x[:2]), lambda x: (x[2:], x[:2].clone())]
    for pair in [*pairs[:1] * 3, *pairs[1:2] * 3, *pairs[2:] * 3, *pairs]:
        x = torch.arange(4.0)
        moved = x.to(device)
        assert_close((jitted(*pair(moved)).cpu(), moved.cpu()), (function(*pair(x)), x))
    assert count("calls_replayed") >= 5


def test_writes_in_place_are_replayed(device):
    total = torch.zeros(3, device=device)

    @torch_ort.jit
    def add(x):
        total.add_(x)
        x[1:].zero_()
        return x, total[:2]

    with replaying(3):
        for step in range(1, 6):
            x = torch.ones(3, device=device)
            version = x._version
            same, view = add(x)
            assert (same is x, x._version > version) == (True, True)
            assert (x.tolist(), total.tolist()) == ([1, 0, 0], [step] * 3)
    total.zero_()
    assert view.tolist() == [0, 0]


@pytest.mark.parametrize("own_generator", [False, True])
def test_random_ops_draw_what_ordinary_calls_would(own_generator, device):
    generator = torch.Generator(device) if own_generator else None

    def function(x):
        return F.dropout(x) + torch.rand(64, device=device, generator=generator)

    def results(function):
        (generator or torch).manual_seed(1), torch.manual_seed(1)
        return torch.stack([function(torch.ones(64, device=device)) for _ in range(5)]).cpu()

    with replaying(3):
        actual = results(torch_ort.jit(function))
    assert torch.equal(actual, results(function))
    assert len(actual.unique(dim=0)) == 5


def test_uploaded_constants_are_not_spoiled_by_writes(device):
    jitted = torch_ort.jit(lambda x: torch.tensor([1.0, 2.0], device=device).mul_(x))
    with replaying(3):
        results = [jitted(torch.full((2,), i, device=device)) for i in range(5)]
    assert [x.tolist() for x in results] == [[i, 2 * i] for i in range(5)]


def test_small_cpu_tensors_count_by_their_values(device):
    jitted = torch_ort.jit(lambda x, lengths: x[: int(lengths.max())] * lengths[0])
    with replaying(2):
        for length in (2, 2, 2, 3, 2):
            y = jitted(torch.ones(4, device=device), torch.tensor([length, 1]))
            assert y.tolist() == [length] * length


def test_a_read_of_a_mask_chooses_the_recording(device):
    def function(x, mask):
        x = F.dropout(x)
        return x.sum() if mask.all() else (x * mask).sum() + int(mask.sum())

    def results(function):
        torch.manual_seed(2)
        masks = [[1, 1], [1, 1], [1, 0], [1, 1], [0, 1], [1, 0], [0, 0], [1, 1]]
        x = torch.ones(50, 2, device=device)
        return [function(x, torch.tensor(mask, device=device)).item() for mask in masks]

    with replaying(3):
        assert results(torch_ort.jit(function)) == results(function)


def test_kernel_steps_and_ops_on_lists_are_replayed(device):
    def function(x):
        return torch._foreach_mul([torch.fft.rfft(x).abs(), x], 2.0)

    jitted = torch_ort.jit(function)
    for x in torch.randn(4, 8):
        assert_close(to_cpu(jitted(x.to(device))), function(x))
    assert count("calls_replayed") == 2


def test_a_long_call_is_cut_as_it_is_replayed(device):
    @torch_ort.jit
    def function(x):
        first = x + 1
        for _ in range(2100):
            x = -x
        return x + first

    with replaying(1):
        for value in (1.0, 2.0, 3.0):
            assert function(torch.full((2,), value, device=device)).tolist() == [2 * value + 1] * 2


def test_a_bad_index_raises_and_loses_nothing(device):
    table, seen = torch.arange(4.0, device=device), torch.zeros(2, device=device)

    @torch_ort.jit
    def look_up(indices):
        seen.add_(table[indices])
        return seen + 1

    for _ in range(3):
        look_up(torch.tensor([1, 2], device=device))
    with replaying(2):
        with pytest.raises(IndexError):
            look_up(torch.tensor([1, 4], device=device)).cpu()
        assert look_up(torch.tensor([1, 2], device=device)).tolist() == [5, 9]


def test_several_threads_may_call_it(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).requires_grad_(False)
    inputs = torch.randn(200, 3, 8)
    expected, jitted = model(inputs), torch_ort.jit(model.to(device))
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: jitted(x.to(device)).cpu(), inputs))
    assert_close(torch.stack(actual), expected)
    assert count("calls_replayed") > 100


def test_it_decorates_a_method_and_keeps_no_instance_alive(device):
    class Scaled(nn.Linear):
        @torch_ort.jit
        def forward(self, x, factor=2):
            return super().forward(x) * factor

    layers, x = [Scaled(2, 2, device=device) for _ in range(6)], torch.ones(2, device=device)
    assert [*inspect.signature(layers[0].forward).parameters] == ["x", "factor"]
    with replaying(6), torch.no_grad():
        for layer in layers * 3:
            assert_close(layer(x).cpu(), 2 * F.linear(x, layer.weight, layer.bias).cpu())
    weight = weakref.ref(layers[0].weight)
    del layers[0]
    assert weight() is None


def test_one_jitted_function_inside_another(device):
    layer = nn.Linear(2, 2, device=device).requires_grad_(False)
    inner = torch_ort.jit(layer)
    outer, x = torch_ort.jit(lambda x: inner(inner(x))), torch.ones(2, device=device)
    for _ in range(2):
        layer.bias = nn.Parameter(torch.randn(2, device=device), False)
        with replaying(1):
            results = [outer(x) for _ in range(3)]
        assert_close(results[-1].cpu(), layer(layer(x)).cpu())


def test_a_recording_keeps_no_activation_and_no_argument(device):
    weight = torch.ones(256, 256, device=device, requires_grad=True)
    jitted = torch_ort.jit(lambda x: (x @ weight).tanh().sum())
    weight.cpu(), gc.collect()
    before = torch.accelerator.memory_allocated(device)
    with replaying(2):
        for _ in range(4):
            jitted(torch.ones(256, 256).to(device)).item()
    assert torch.accelerator.memory_allocated(device) == before


def test_recordings_are_bounded_in_bytes(device, monkeypatch):
    monkeypatch.setattr(replayer, "MOST_BYTES", 100_000)
    table = torch.ones(10_000)
    jitted = torch_ort.jit(lambda x: table.to(device)[: len(x)] + x)
    for size in range(2, 12):
        with replaying(1):
            assert [jitted(torch.ones(size, device=device)).sum().item() for _ in range(3)] == [
                2 * size
            ] * 3
    with replaying(0):
        jitted(torch.ones(2, device=device))


def test_explain_and_stats_tell_of_each_call(device):
    def double(x):
        return x * 2

    jitted = torch_ort.jit(double)
    with torch_ort.explain() as report:
        for _ in range(3):
            jitted(torch.ones(2, device=device)).cpu()
    assert [x.why_not_replayed for x in report.calls] == ["it was being recorded"] * 2 + [""]
    assert all(x.source_line.startswith(__file__) for x in report.calls)
    assert "double, replayed" in str(report) and len(report.graphs) == 3
    assert count("not_replayed") == {"it was being recorded": 2}


@pytest.mark.parametrize("target", [None, 3, nn.Linear])
def test_what_is_no_function_is_an_error(target):
    with pytest.raises(TypeError, match="jit takes a function or a module"):
        torch_ort.jit(target)
