import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, copy_to, count, to_cpu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def with_gradients(function):
    """Returns the function's results, and its gradients for uneven output gradients."""

    def run(*arguments):
        results = function(*arguments)
        results = list(results) if isinstance(results, list | tuple) else [results]
        leaves = [x for x in arguments if x.requires_grad]
        gradients = []
        for result in results:
            weights = (
                torch.arange(result.numel(), device=result.device).view(result.shape) % 5 - 1.5
            )
            found = torch.autograd.grad(
                result, leaves, weights / 4, retain_graph=len(results) > 1, allow_unused=True
            )
            gradients += [gradient.contiguous() for gradient in found if gradient is not None]
        return [result.detach().contiguous() for result in results], gradients

    return run


def batch_norm(x, weight, bias, mean, variance):
    frozen = F.batch_norm(x, mean.clone(), variance.clone(), weight, bias)
    return frozen, F.batch_norm(channels_last(x), None, None, weight, None, training=True)


attend = F.scaled_dot_product_attention

CASES = {
    "linear": lambda: (F.linear, leaf(2, 3, 4), leaf(5, 4), leaf(5)),
    "activations": lambda: (
        lambda x: (
            [
                f(x)
                for f in (
                    F.relu,
                    F.gelu,
                    F.silu,
                    F.elu,
                    F.leaky_relu,
                    F.softplus,
                    F.relu6,
                    F.logsigmoid,
                    F.hardswish,
                    F.hardsigmoid,
                )
            ]
            + [x.tanh(), x.sigmoid(), F.gelu(x, approximate="tanh"), x.softmax(0), x.log_softmax(1)]
        ),
        leaf(4, 8),
    ),
    "conv": lambda: (
        lambda x, w, b: (
            F.conv2d(x, w, b, 2, 1, groups=2),
            F.conv2d(channels_last(x), w, stride=(3, 1), dilation=(2, 3), groups=2),
            F.conv1d(x[:, :2, 0], w[:, :, 0], padding=2),
            F.conv3d(x[:, None], w[:, None], stride=2),
        ),
        leaf(2, 4, 7, 8),
        leaf(6, 2, 3, 3),
        leaf(6),
    ),
    "transposed conv": lambda: (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, output_padding=(1, 0), groups=2),
        leaf(2, 4, 3, 5),
        leaf(4, 3, 3, 2),
        leaf(6),
    ),
    "output padding of more than a stride": lambda: (
        lambda x, w, b: F.conv_transpose2d(x, w, b, (1, 2), 1, (2, 3), dilation=4),
        leaf(2, 4, 3, 5),
        leaf(4, 3, 3, 2),
        leaf(3),
    ),
    "pooling": lambda: (
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x[0], (2, 3), (3, 1), 1, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, (4, 11)),
            F.adaptive_avg_pool2d(channels_last(x), 1),
        ),
        leaf(2, 3, 6, 8),
    ),
    "batch norm": lambda: (
        batch_norm,
        leaf(3, 4, 2, 5),
        leaf(4),
        leaf(4),
        torch.randn(4),
        torch.rand(4) + 1,
    ),
    "layer norm": lambda: (
        lambda x, w, b: (F.layer_norm(x, (8,), w, b), F.layer_norm(x, (3, 8))),
        leaf(2, 3, 8),
        leaf(8),
        leaf(8),
    ),
    "group norm": lambda: (
        lambda x, w, b: (F.group_norm(x, 2, w, b), F.group_norm(x.flatten(2), 3)),
        leaf(2, 6, 3, 4),
        leaf(6),
        leaf(6),
    ),
    "attention": lambda: (
        lambda q, k, v, m: (
            attend(q, k, v, enable_gqa=True, is_causal=True),
            attend(q[:, :2], k, v, m > 0, scale=0.2),
            attend(q[:, :2], k, v[..., :3], m),
        ),
        leaf(2, 4, 5, 8),
        leaf(2, 2, 5, 8),
        leaf(2, 2, 5, 8),
        torch.randn(2, 1, 5, 5).index_fill(2, torch.tensor(1), -1.0),
    ),
    "indexing": lambda: (
        lambda x, i: (
            F.embedding(i, x, padding_idx=1),
            x[i],
            x[:, i[0]],
            x.index_select(0, i[0]),
            x.gather(0, i),
            x[1:, ::2],
            F.pad(x, (1, -1, 2, 0), value=3.0),
            torch.cat([x, x[2:3]]),
        ),
        leaf(5, 4),
        torch.randint(4, (6, 3)),
    ),
    "padding": lambda: (
        lambda x: (
            F.pad(x[0], (2, 3), "reflect"),
            F.pad(x, (1, 0, 2, 3, 0, 1), "reflect"),
            x.flip(1, 3),
        ),
        leaf(2, 3, 4, 5),
    ),
    "upsampling": lambda: (
        lambda x: (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (7, 3)),
            F.interpolate(x[0], 8),
        ),
        leaf(2, 3, 4, 5),
    ),
    "cross entropy": lambda: (
        lambda x, t, w: (
            F.cross_entropy(x, t),
            F.cross_entropy(x, t, w, ignore_index=2, reduction="none"),
            F.cross_entropy(x, t, ignore_index=2, label_smoothing=0.1),
            F.cross_entropy(x[0], t[0], reduction="sum"),
            F.cross_entropy(x.t().reshape(1, 4, 2, 3), t.view(1, 2, 3), w),
        ),
        leaf(6, 4),
        torch.tensor([0, 2, 3, 1, 2, 0]),
        torch.rand(4),
    ),
    "regression losses": lambda: (
        lambda x, y: (
            F.mse_loss(x, y),
            F.mse_loss(x, y, reduction="none"),
            F.l1_loss(x, y),
            F.binary_cross_entropy(x.sigmoid(), (y > 0).float()),
            F.smooth_l1_loss(x, y, beta=0.7, reduction="sum"),
            F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        ),
        leaf(3, 4),
        torch.randn(3, 4),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients(device, name):
    function, *arguments = CASES[name]()
    assert_lowered_like_cpu(device, with_gradients(function), *arguments)


SYMBOLIC_FLOAT = pytest.mark.xfail(
    raises=AssertionError, reason="its scale is a ratio of dynamic sizes, so two ops fall back"
)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=SYMBOLIC_FLOAT if name == "upsampling" else ()) for name in CASES],
)
def test_gradients_through_torch_compile(executor, name):
    torch.compiler.reset()
    function, *arguments = CASES[name]()

    def total(*arguments):
        results = function(*arguments)
        results = results if isinstance(results, list | tuple) else [results]
        return sum((result * result).mean() for result in results)

    compiled = torch.compile(total, backend="ort", dynamic=True, options={"executor": executor})
    if executor == "cuda":
        arguments = copy_to("ort", arguments)
    expected = with_gradients(total)(*copy_to("cpu", to_leaves(arguments)))
    assert_close(to_cpu(with_gradients(compiled)(*arguments)), expected)
    assert count("fallbacks") == {}


def to_leaves(tensors):
    return [x.detach().cpu().requires_grad_(x.requires_grad) for x in tensors]


def test_batch_norm_updates_its_running_statistics(device):
    def train(x, mean, variance):
        before = mean + 0
        for momentum in (0.1, 0.5):
            F.batch_norm(x, mean, variance, training=True, momentum=momentum)
        return before, mean, variance

    assert_lowered_like_cpu(device, train, torch.randn(4, 3, 5), torch.zeros(3), torch.ones(3))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_layers(device, kind, bias):
    reference = kind(4, 8, bias=bias)

    def run(x):
        layer = copy.deepcopy(reference).to(x.device)
        y = layer(x)[0]
        return y.detach(), [
            g.contiguous() for g in torch.autograd.grad((y * y).sum(), [x, *layer.parameters()])
        ]

    assert_lowered_like_cpu(device, run, leaf(3, 2, 4))


def test_double_backward(device):
    def penalty(x, w, v):
        y = F.layer_norm(F.conv2d(x, w, padding=1).tanh().flatten(1), (32,)) @ v
        [gradient] = torch.autograd.grad(y.softmax(-1)[:, 0].sum(), x, create_graph=True)
        return [g.contiguous() for g in torch.autograd.grad(gradient.pow(2).sum(), (w, v))]

    w = (torch.randn(2, 3, 3, 3) / 5).requires_grad_()
    v = (torch.randn(32, 4) / 5).requires_grad_()
    assert_lowered_like_cpu(device, penalty, leaf(2, 3, 4, 4), w, v)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * 3 * context.saved_tensors[0] ** 2


def test_hooks_and_custom_functions(device):
    def run(x):
        seen = []
        y = Cube.apply(x)
        y.register_hook(lambda gradient: gradient * 2)
        x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.sum().item()))
        for _ in range(2):
            y.sum().backward(retain_graph=True)
        return x.grad, seen

    assert_lowered_like_cpu(device, run, leaf(5), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(device, reentrant):
    def block(x):
        return F.dropout(x.sin(), 0.5) * x

    x = torch.randn(64).to(device).requires_grad_()
    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(x).sum().backward()
        gradients.append(x.grad.cpu())
        x.grad = None
    assert_close(*gradients)
    assert count("fallbacks") == {}


def test_a_target_out_of_range_raises(device):
    loss = F.cross_entropy(torch.rand(2, 3, device=device), torch.tensor([0, 3], device=device))
    with pytest.raises(IndexError, match=r"Target is out of bounds.*nll_loss"):
        loss.item()


def test_a_probability_out_of_range_raises(device):
    x = torch.tensor([0.5, 1.5], device=device)
    with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
        F.binary_cross_entropy(x, x / 2).item()
