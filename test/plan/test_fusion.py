"""What the CUDA executor fuses, and shapes that strain its kernels."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, count
from torch.testing import assert_close

import torch_ort


def outputs_and_sums(x, y):
    shared = (x * y).exp()
    return shared, shared.sum(-1), (shared * x).sum(-1) + 1


LAUNCHES = {
    "pointwise chain": (lambda x, y: (x * y + 1).relu().sigmoid() * x, 1),
    "views": (lambda x, y: (x.transpose(0, 1)[1:] * 2).reshape(4, -1)[:, ::2] + 1, 1),
    "softmax": (lambda x, y: (x * 0.5 + y[0]).softmax(-1).half(), 1),
    "residual layer norm": (lambda x, y: F.layer_norm(x + y, (64,), y[0, 0], y[0, 1]).relu(), 1),
    "rms norm": (lambda x, y: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * y, 1),
    "column reduction": (lambda x, y: (x * y).sum((0, 1)) / 2, 1),
    "reductions of the same data": (lambda x, y: (x.sum(0), (x * y).amax(0), y.argmax(0)), 1),
    "embedding": (lambda x, y: F.layer_norm(F.embedding((y[0, :, 0] > 0).long(), x[0]), (64,)), 1),
    "several outputs": (outputs_and_sums, 1),
    "concatenation": (lambda x, y: torch.cat([x * 2, y * 3, x[:, :2] * 4], 1), 1),
    "two axes": (lambda x, y: (x - x.mean(0)).sum(-1), 2),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_launch_count(fused_device, name):
    function, launches = LAUNCHES[name]
    x, y = torch.rand(4, 6, 64), torch.randn(4, 6, 64)
    assert_lowered_like_cpu(fused_device, function, x, y)
    assert (count("kernel_launches"), count("library_calls")) == (launches, 0)


def test_a_broadcast_value_that_regroups_axes_is_stored(fused_device):
    """Fused, it would cut the rows of the softmax into runs of 7."""

    def shifted_windows(scores, image):
        regions = image.view(8, 7, 8, 7).transpose(1, 2).reshape(64, 49)
        return (scores + (regions[:, None] - regions[:, :, None])).softmax(-1)

    scores, image = torch.randn(8, 64, 49, 49), torch.randn(56, 56)
    assert_lowered_like_cpu(fused_device, shifted_windows, scores, image)
    assert count("kernel_launches") > 1


def test_a_fused_kernel_moves_each_operand_once(fused_device):
    x, row = torch.rand(32, 64).to(fused_device), torch.rand(64).half().to(fused_device)
    ((x + row) * x).softmax(1).argmax(1).cpu()
    assert count("kernel_bytes") == x.nbytes + row.nbytes + 32 * 8


# Compiled, 4 of the bytes copy the logits, which the caller may change before the backward pass.
@pytest.mark.parametrize(("compiled", "most_bytes"), [(False, 13), (True, 7 + 4)])
def test_cross_entropy_stores_no_one_hot_gradient(fused_device, compiled, most_bytes):
    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    logits, labels = torch.randn(64, 1000).bfloat16().requires_grad_(), torch.randint(1000, (64,))
    moved = logits.detach().to(fused_device).requires_grad_()
    run = torch.compile(loss, backend="ort", disable=not compiled)
    total = run(moved, labels.to(fused_device))
    total.item()
    [actual] = torch.autograd.grad(total, moved)
    assert_close(actual.cpu(), torch.autograd.grad(loss(logits, labels), logits)[0])
    assert count("kernel_bytes") < most_bytes * logits.numel()


def test_many_tensors_share_a_launch(fused_device):
    tensors = [torch.rand(4 * size) for size in range(1, 300, 5)]
    assert_lowered_like_cpu(fused_device, lambda xs: [x.mul_(2).sqrt_() for x in xs], tensors)
    assert count("kernel_launches") == 1


def test_library_calls_read_views_and_write_outputs_directly(fused_device):
    x, weight = torch.rand(2, 3, 8), torch.rand(10, 8)
    assert_lowered_like_cpu(fused_device, lambda x, w: F.linear(x, w[2:], w[0]), x, weight)
    assert (count("kernel_launches"), count("library_calls")) == (0, 1)


def test_large_products_with_unaligned_rows_are_padded(fused_device):
    def layer(x, weight, bias, grad):
        return F.linear(x, weight, bias), grad @ weight, grad.t() @ x

    shapes = (1024, 256), (1027, 256), (1027,), (1024, 1027)
    operands = [torch.randint(-1, 2, shape).bfloat16() for shape in shapes]
    actual = layer(*(x.to(fused_device) for x in operands))
    assert_close([x.cpu().float() for x in actual], layer(*(x.float() for x in operands)))
    # One launch pads the weight and the bias, one the gradient, and one cuts two results.
    assert (count("kernel_launches"), count("library_calls")) == (3, 3)


def test_channels_last_needs_no_layout_copies(fused_device):
    def block(x, w, m):
        y = F.batch_norm(F.conv2d(x, w, padding=1), m, m).relu()
        return (F.conv2d(y, w, padding=1) + x).relu()

    x, w = (
        torch.rand(n, 8, s, s).to(memory_format=torch.channels_last) for n, s in [(2, 6), (8, 3)]
    )
    assert_lowered_like_cpu(fused_device, block, x, w, torch.rand(8) + 1)
    assert (count("kernel_launches"), count("library_calls")) == (2, 2)


@pytest.mark.parametrize(
    "shape", [(70_001, 3), (3, 70_001), (600, 1024), (1, 1), (33, 257)], ids=str
)
def test_long_and_odd_axes(device, shape):
    def compute(x):
        return (
            x.sum(0),
            x.sum(1),
            x.sum(),
            x.argmax(0),
            x.argmax(1),
            x.t().contiguous(),
            x.softmax(1),
        )

    assert_lowered_like_cpu(device, compute, torch.randint(-8, 9, shape).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(5, 8), (300, 24), (1100, 1000)], ids=str)
def test_column_reductions_take_several_rows_in_each_thread(fused_device, shape, dtype):
    def compute(x, row):
        centered = x.float() - x.amax(0) * row
        return centered, centered.sum(0), x.argmin(0), x[:, :1].expand_as(x).amax(0) + x.amin(0)

    x, row = (torch.randint(-8, 9, size).to(dtype) for size in (shape, shape[1:]))
    assert_lowered_like_cpu(fused_device, compute, x, row)


def test_a_product_is_rounded_before_it_is_added(fused_device):
    x = torch.randn(2, 64)
    x[1] = torch.finfo(x.dtype).min
    assert_lowered_like_cpu(fused_device, lambda x: (x * 0.3).softmax(1), x)


def test_misaligned_views_are_not_loaded_as_vectors(fused_device):
    x = torch.rand(8, 36)
    assert_lowered_like_cpu(fused_device, lambda x: (x[:, 1:33] + x[:, 4:]).sum(1), x)


def test_a_hot_graph_is_replayed_with_new_values(fused_device):
    def step(x, weight, scale):
        return (((x * scale) @ weight).relu() @ weight + scale).sum(1)

    weight = torch.rand(8, 8)
    moved = weight.to(fused_device)
    inputs = [torch.rand(12, 8) for _ in range(2)]
    moved_inputs = [x.to(fused_device) for x in inputs]
    torch_ort.reset_stats()
    for i in range(200):
        actual = step(moved_inputs[i % 2], moved, i + 2.0).cpu()
        assert_close(actual, step(inputs[i % 2], weight, i + 2.0))
    assert (count("graphs_specialized"), count("graphs_lowered")) == (1, 1)
    assert (count("kernel_launches"), count("library_calls")) == (600, 400)


@pytest.mark.gpu
def test_gpu_graphs_refuse_a_users_capture():
    compiled, x = torch.compile(lambda x: x + 1, backend="ort"), torch.zeros(4, device="cuda")
    compiled(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)  # so that the capture is not empty
        with pytest.raises(RuntimeError, match="inside a CUDA graph capture"):
            compiled(x)
    assert compiled(x).tolist() == [1] * 4
