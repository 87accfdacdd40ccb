"""What goes into a library call, and the options that choose among them."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, copy_to, count, run_python
from torch.testing import assert_close

import torch_ort


def test_the_kernel_after_a_convolution_adds_its_bias(fused_device):
    def layer(x, weight, bias):
        return F.conv2d(x, weight, bias).relu()

    x, weight = torch.randn(2, 4, 6, 6), torch.randn(8, 4, 3, 3)
    assert_lowered_like_cpu(fused_device, layer, x, weight, torch.randn(8))
    assert (count("kernel_launches"), count("library_calls")) == (1, 1)
    assert count("library_bytes") == x.nbytes + weight.nbytes + 2 * 8 * 4 * 4 * 4


def test_the_gradient_of_max_pooling_stays_channels_last(fused_device):
    def gradient(x):
        return torch.autograd.grad(F.max_pool2d(x.tanh(), 3, 2, 1).square().sum(), x)[0]

    x = torch.randn(2, 8, 9, 9).to(memory_format=torch.channels_last).requires_grad_()
    assert_lowered_like_cpu(fused_device, gradient, x)
    assert (count("kernel_launches"), count("library_calls")) == (3, 2)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_epilogues_in_the_library(fused_device, dtype):
    executor = torch_ort.executor(fused_device.index)
    printed = run_python(f"""
        import torch, torch.nn.functional as F, torch_ort.eager
        torch_ort.set_device(0, "{executor}", {{"epilogues": "library"}})
        torch.backends.cudnn.allow_tf32 = False
        torch.manual_seed(0)
        def check(function, *shapes):
            operands = [torch.randint(-2, 3, shape).to(torch.{dtype}) / 4 for shape in shapes]
            operands[0].view(-1)[0] = torch.nan
            torch_ort.reset_stats()
            actual = function(*(x.to("ort") for x in operands)).cpu()
            torch.testing.assert_close(actual, function(*operands), equal_nan=True)
            print(torch_ort.stats()["kernel_launches"])
        layer = (2, 9, 16), (24, 16), (24,)
        check(lambda x, w, b: F.linear(x, w, b).relu(), *layer)
        check(lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"), *layer)
        check(lambda x, w, b: F.conv2d(x, w, b).relu(), (2, 8, 5, 5), (8, 8, 3, 3), (8,))
        check(lambda x, w, b: F.gelu(F.linear(x, w, b)), *layer)
        check(lambda x, w, b: (y := F.linear(x, w, b)).relu() + y, *layer)
    """)
    assert printed.split() == ["0", "0", "0", "1", "1"]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.gpu
def test_recurrences_on_cudnn(kind):
    printed = run_python(f"""
        import copy, torch
        torch.backends.cudnn.allow_tf32 = False
        torch.manual_seed(0)
        plain = torch.nn.{kind}(8, 16, 2, bidirectional=True)
        x = torch.randn(17, 3, 8)
        def results(to):
            model, inputs = copy.deepcopy(plain).to(to), x.to(to, copy=True).requires_grad_()
            outputs = torch.utils._pytree.tree_leaves(model(inputs))
            sum(each.sin().sum() for each in outputs).backward()
            gradients = [each.grad for each in (inputs, *model.parameters())]
            return [each.detach().cpu() for each in outputs + gradients]
        expected = results("cuda")
        import torch_ort.eager
        with torch.profiler.profile() as profile:
            actual = results("ort")
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        print(sum(event.name == "aten::_cudnn_rnn_backward" for event in profile.events()))
    """)
    assert printed.split() == ["4"]


def test_an_option_names_its_values():
    with pytest.raises(ValueError, match="'weights' must be 'frozen' or 'plain', but it is 'on'"):
        torch_ort.set_device(7, "cuda-host", {"weights": "on"})


def causal(x):
    return torch.ones(16, 16, dtype=torch.bool, device=x.device).tril()


MASKS = {
    "bool": (causal, 0.5),
    "additive": (lambda x: torch.full((16, 16), -math.inf, device=x.device).triu(1), 0.5),
    "lowest": (lambda x: torch.where(causal(x), 0, torch.finfo(x.dtype).min)[None, None], 0.5),
    "open": (lambda x: causal(x) | True, 1),
    "window": (lambda x: causal(x).triu(-3), 1),
    "soft": (lambda x: causal(x).logical_not() * -3.0, 1),
    "from values": (lambda x: causal(x) | (x[0, 0, :, :1] > 0), 1),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_a_compiled_mask_that_is_only_causal_becomes_the_flag(fused_device, kind, trains):
    make_mask, share_of_work = MASKS[kind]

    def attend(x):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), make_mask(x))

    def results(function, x):
        y = function(x)
        return (
            [y.cpu(), *(each.cpu() for each in torch.autograd.grad(y.sum(), x))]
            if trains
            else y.cpu()
        )

    x = torch.randn(2, 2, 16, 8, requires_grad=trains)
    torch.compiler.reset()
    actual = results(torch.compile(attend, backend="ort"), copy_to(fused_device, x))
    assert_close(actual, results(attend, x))
    assert count("library_flops") == share_of_work * (12 if trains else 4) * x.numel() * 16
    assert count("fallbacks") == {}
