"""The schedules that only large kernels get: their answers, and the source that shows each."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, copy_to, count
from torch.testing import assert_close

import torch_ort

RANKS = itertools.count(1)


def with_a_plan_of_its_own(function):
    """Another test's sizes would otherwise make these count as moving."""
    rank = next(RANKS)

    def marked(first, *rest):
        first.new_ones([1] * (rank % 8)).new_ones([1] * (rank // 8))
        return function(first, *rest)

    return marked


def kernels_of(device, function, *arguments, **tolerances):
    with torch_ort.explain() as report:
        assert_lowered_like_cpu(device, with_a_plan_of_its_own(function), *arguments, **tolerances)
    return "".join(source for graph in report.graphs for source in graph.kernels)


def small_integers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("length", [1 << 17, 65537])
@pytest.mark.parametrize("op", [torch.argmax, torch.argmin])
def test_the_index_in_a_long_row_is_found_by_many_blocks(fused_device, op, length):
    x = small_integers(3, length)
    x[0, [length // 3, -1]] = 9 if op is torch.argmax else -9
    x[1, [length // 2, -2]] = torch.nan
    x[2] = -torch.inf if op is torch.argmax else torch.inf
    kernels_of(fused_device, lambda x: op(x, 1), x)
    assert count("kernel_launches") == 2
    assert count("kernel_bytes") < 1.1 * x.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.amax(1, keepdim=True), x.argmax(1)),
        lambda x: x[1:, 3:].float().sum(1),
        lambda x: x * x[:, :1] + x[0],
        lambda x: x.flatten()[1:-1] * 2,
    ],
    ids=["two passes", "a slice", "pointwise", "flat"],
)
def test_rows_of_an_odd_length_move_in_vectors(fused_device, function, dtype):
    source = kernels_of(fused_device, function, small_integers(67, 1001, dtype=dtype))
    assert "phase" in source and f"kLanes = {16 // dtype.itemsize}," in source


def test_random_numbers_do_not_depend_on_where_vectors_start(fused_device):
    def draw(device):
        torch.manual_seed(1)
        return (torch.rand(67, 1001, device=device) * torch.ones(67, 1, device=device)).cpu()

    assert draw(fused_device).equal(draw("ort:1"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(264, 300), (3, 131, 173), (2, 40, 5, 168)])
def test_a_transpose_is_tiled(fused_device, shape, dtype):
    def swapped(x):
        return x.transpose(-1, int(len(shape) > 2)).contiguous()

    assert "across" in kernels_of(fused_device, swapped, small_integers(*shape, dtype=dtype))


@pytest.mark.parametrize("shape", [(5, 132), (3, 768), (2, 4000), (700, 768)])
def test_a_norm_reads_its_row_once(fused_device, shape):
    def norm(x, y, weight):
        return x + y, F.layer_norm(x + y, weight.shape, weight), (x + y).log_softmax(1)

    x, y = torch.randn(2, *shape)
    source = kernels_of(fused_device, norm, x, y, torch.rand(shape[1]))
    assert "held" in source and source.count("load_constant<kLanes>") == 3


@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize("by_rows", [True, False])
def test_a_thin_product_loads_its_weight_once_for_all_rows(fused_device, rows, by_rows):
    weight = small_integers(512, 256).T if by_rows else small_integers(256, 512)
    x = small_integers(rows, 256)
    source = kernels_of(fused_device, torch.matmul, x, weight)
    loads, products = source.count("load_constant<kLanes>"), source.count("fmaf(")
    assert (loads, products) == ((rows + 4, rows * 4) if by_rows else (1, rows))


def test_int8_weights_load_sixteen_at_a_time(fused_device):
    x, weight = small_integers(1, 256), torch.randint(-128, 128, (1024, 256), dtype=torch.int8)
    source = kernels_of(fused_device, torch._weight_int8pack_mm, x, weight, torch.ones(1024))
    assert "kLanes = 16," in source and "byte_to_float" in source


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
@pytest.mark.parametrize(("width", "outputs"), [(24, 10), (256, 512)])
def test_a_norm_is_folded_into_the_thin_product_after_it(fused_device, norm, width, outputs):
    def gated(x, scale, gate, up):
        x = norm(x + 1, scale.shape, scale)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    gate, up = torch.randn(2, outputs, width) / width**0.5
    kernels_of(fused_device, gated, torch.randn(1, 1, width), torch.rand(width), gate, up)
    assert count("kernel_launches") == 1
    assert count("kernel_bytes") < 1.2 * (gate.nbytes + up.nbytes)


@pytest.mark.parametrize(("features", "is_causal"), [(8, True), (80, False), (256, False)])
def test_attention_in_one_pass_takes_any_strides(fused_device, features, is_causal):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query[..., 1:], key.mT, value, is_causal=is_causal)

    query, key = torch.randn(2, 2, 3, features + 1), torch.randn(2, 2, features, 70)
    arguments = query, key, torch.randn(2, 2, 70, features)
    assert_close(attend(*copy_to(fused_device, arguments)).cpu(), attend(*arguments))


@pytest.mark.parametrize("where", ["cuda-host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_call_holds_back_its_writes_on_the_device(where):
    """So it is launched before its checks are seen, and one plan serves good and bad calls."""

    def step(cache, length, table, index):
        row = (table[index] @ table).tanh()
        cache.index_copy_(0, length, row)
        length.add_(1)
        return cache.sum(0)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="ort", options={"executor": where})
    memory = "cuda" if where == "cuda" else "cpu"
    plain = torch.zeros(6, 8), torch.tensor([0]), torch.randn(8, 8)
    ours = copy_to(memory, plain)
    for index in (1, 99, 2, 3):
        if index == 99:
            with pytest.raises(IndexError):
                compiled(*ours, torch.tensor([index], device=memory))
        else:
            actual = compiled(*ours, torch.tensor([index], device=memory))
            assert_close(actual.cpu(), step(*plain, torch.tensor([index])))
        assert_close([x.cpu() for x in ours], plain)
    assert (count("graphs_lowered"), count("library_calls")) == (2, 0)
