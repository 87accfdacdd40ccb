"""The products, convolutions and recurrences of cpu-native. Small integers make every sum exact."""

import pytest
import torch
import torch.nn.functional as F
from conftest import INDICES
from support import assert_lowered_like_cpu, copy_to, count
from test_tiles import small_integers, threads  # noqa: F401
from torch.testing import assert_close

DEVICE = torch.device("ort", INDICES["cpu-native"])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 7), (7, 9)),
        ((1100, 40), (40, 300)),
        ((70, 1536), (1536, 131)),
        ((9, 30_000), (30_000, 17)),
        ((3, 1, 50, 33), (2, 33, 65)),
        ((3, 7, 20_000), (3, 20_000, 9)),
    ],
    ids=str,
)
def test_products_of_any_layout(left, right):
    a, b = small_integers(*left), small_integers(*right)
    for x in (a, a.mT.contiguous().mT):
        for y in (b, b.mT.contiguous().mT):
            assert_lowered_like_cpu(DEVICE, torch.matmul, x, y, rtol=0, atol=0)
    assert count("library_calls") == 4


# The input's shape, the weight's, and then stride, padding, dilation and groups.
CONVOLUTIONS = {
    "plain": ((2, 19, 23, 17), (70, 19, 3, 3), 1, 1, 1, 1),
    "stem": ((2, 3, 33, 31), (16, 3, 7, 7), 2, 3, 1, 1),
    "pointwise": ((2, 40, 9, 9), (300, 40, 1, 1), 1, 0, 1, 1),
    "pointwise with gaps": ((2, 8, 10, 9), (24, 8, 1, 1), (2, 3), (0, 2), 1, 1),
    "dilated and strided": ((1, 5, 20, 21), (6, 5, 3, 4), (2, 4), (5, 1), (3, 2), 1),
    "deep": ((2, 200, 3, 3), (130, 200, 3, 3), 1, 1, 1, 1),
    "grouped": ((2, 12, 9, 8), (18, 4, 3, 2), 2, 1, 1, 3),
    "depthwise": ((3, 115, 14, 13), (115, 1, 5, 5), 2, 2, 1, 115),
    "depthwise in one axis": ((2, 20, 700), (20, 1, 4), 1, 3, 2, 20),
    "one axis": ((2, 10, 100), (33, 10, 5), 3, 2, 1, 1),
    "three axes": ((1, 4, 6, 7, 5), (9, 4, 2, 3, 3), (1, 2, 1), 1, 1, 1),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(name, channels_last):
    image, kernel, *options = CONVOLUTIONS[name]
    convolve = getattr(F, f"conv{len(image) - 2}d")

    def compute(x, weight):
        y = convolve(x, weight, None, *options)
        results = y, *torch.autograd.grad(y, (x, weight), y.detach() % 3)
        # Only for images does the device promise the strides that the CPU gives.
        return [each if x.dim() == 4 else each.contiguous() for each in results]

    operands = small_integers(*image), small_integers(*kernel)
    if channels_last:
        operands = (x.movedim(1, -1).contiguous().movedim(-1, 1) for x in operands)
    assert_lowered_like_cpu(
        DEVICE, compute, *(x.requires_grad_() for x in operands), rtol=0, atol=0
    )
    assert count("library_calls") == 3


@torch.no_grad()
def test_a_packed_weight_serves_every_size():
    def layer(x, weight):
        # Each case needs a graph of its own, since one that has thawed is slower to freeze again.
        for _ in range(torch.get_num_threads()):
            x = x + 1
        return F.max_pool2d(F.conv2d(x, weight, padding=1), 3, 2, 1, ceil_mode=True)

    weight = small_integers(70, 130, 3, 3)
    ours = weight.to(DEVICE)
    for side in (5, 5, 5, 5, 5, 5, 9, 12, 14):
        x = small_integers(2, 130, side, 6)
        assert_close(layer(x.to(DEVICE), ours).cpu(), layer(x, weight), rtol=0, atol=0)
    assert count("graphs_specialized") > 0


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("batch", [1, 23])
def test_recurrences_on_packed_sequences(kind, batch):
    def results(model, x):
        lengths = torch.arange(batch) % 9 + 3
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        output, state = model(packed)
        loss = output.data.sin().mean() + state[-1].mean()
        return [each.cpu() for each in (loss, *torch.autograd.grad(loss, [x, *model.parameters()]))]

    model, x = kind(9, 75, bidirectional=True), torch.randn(11, batch, 9, requires_grad=True)
    expected = results(model, x)
    assert_close(results(model.to(DEVICE), *copy_to(DEVICE, (x,))), expected)
