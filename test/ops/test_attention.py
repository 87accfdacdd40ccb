"""Attention in training, which the CUDA executor leaves to fused kernels."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support import copy_to, count, to_cpu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ort

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
KEYS = 16


def operands(dtype, queries=13, key_heads=4):
    """The query is a misaligned view."""
    query = torch.randn(2, queries, 4, KEYS + 1).to(dtype)[..., 1:].transpose(1, 2)
    return [query, *torch.randn(2, 2, key_heads, KEYS, KEYS).to(dtype)]


def mask_with_an_empty_row():
    return (torch.rand(2, 1, 13, KEYS) > 0.3).index_fill(2, torch.tensor(1), False)


def with_gradients(attend, tensors, grad):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = attend(*leaves)
    return to_cpu([output, *torch.autograd.grad(output, leaves, grad)])


def assert_near(actual, exact):
    """As near as the dtype's rounding of the weights allows."""
    allowed = 2e-2 if actual[0].dtype == torch.bfloat16 else 1e-5
    for ours, theirs in zip(actual, exact, strict=True):
        assert_close(ours.double(), theirs, rtol=0, atol=allowed * theirs.abs().max().item())


CASES = {
    "plain": lambda dtype: (operands(dtype), {"scale": 0.3}),
    "causal": lambda dtype: (operands(dtype, KEYS), {"is_causal": True}),
    "causal with more keys": lambda dtype: (operands(dtype), {"is_causal": True}),
    "masked": lambda dtype: (operands(dtype), {"attn_mask": mask_with_an_empty_row()}),
}


@DTYPES
@pytest.mark.parametrize("name", CASES)
def test_each_pass_is_one_library_call(fused_device, name, dtype):
    tensors, settings = CASES[name](dtype)
    grad = torch.randn(tensors[0].shape).to(dtype)
    attend = functools.partial(F.scaled_dot_product_attention, **copy_to(fused_device, settings))
    actual = with_gradients(attend, *copy_to(fused_device, (tensors, grad)))
    attend = functools.partial(F.scaled_dot_product_attention, **settings)
    assert_near(actual, with_gradients(attend, [x.double() for x in tensors], grad.double()))
    assert (count("library_calls"), count("fallbacks")) == (2, {})


@DTYPES
def test_shared_heads(device, dtype):
    tensors = operands(dtype, key_heads=2)
    grad = torch.randn(tensors[0].shape).to(dtype)
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    actual = with_gradients(attend, *copy_to(device, (tensors, grad)))
    assert_near(actual, with_gradients(attend, [x.double() for x in tensors], grad.double()))
    assert count("fallbacks") == {}


def test_shared_heads_with_dropout_compile(fused_device):
    def attend(*leaves):
        return F.scaled_dot_product_attention(*leaves, dropout_p=1e-9, enable_gqa=True)

    tensors = operands(torch.float32, key_heads=2)
    grad = torch.randn(tensors[0].shape)
    compiled = torch.compile(attend, backend="ort")
    actual = with_gradients(compiled, *copy_to(fused_device, (tensors, grad)))
    assert_near(actual, with_gradients(attend, [x.double() for x in tensors], grad.double()))
    assert count("fallbacks") == {}


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_dropout_under_vmap(fused_device, randomness):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=1e-9)

    mapped, x = torch.vmap(attend, randomness=randomness), torch.randn(3, 2, 2, 5, 8)
    actual = with_gradients(mapped, *copy_to(fused_device, ([x], x)))
    assert_near(actual, with_gradients(mapped, [x.double()], x.double()))


def attend_without(dropped, bias, query, key, value):
    weights = (query @ key.mT / math.sqrt(KEYS) + bias).softmax(-1)
    return (weights.masked_fill(dropped, 0) / 0.75) @ value


@DTYPES
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
def test_backward_drops_what_forward_dropped(fused_device, compiled, masked, dtype):
    """The values are an identity, so the output shows the weights. Later turns are replays."""
    query, key, _ = operands(dtype, queries=40)
    tensors = [query, key, torch.eye(KEYS, dtype=dtype).repeat(2, 4, 1, 1)]
    grad, bias = torch.randn(query.shape).to(dtype), torch.randn(40, KEYS).to(dtype) * masked
    mask = bias.to(fused_device) if masked else None

    def attend(*leaves):
        return F.scaled_dot_product_attention(*leaves, mask, dropout_p=0.25)

    torch.compiler.reset()
    attend = torch.compile(attend, backend="ort", dynamic=True, disable=not compiled)
    moved, patterns = copy_to(fused_device, (tensors, grad)), set()
    for _ in range(8):
        torch_ort.reset_stats()
        actual = with_gradients(attend, *moved)
        dropped = actual[0] == 0
        reference = functools.partial(attend_without, dropped, bias.double())
        assert_near(actual, with_gradients(reference, [x.double() for x in tensors], grad.double()))
        assert 0.2 < dropped.float().mean() < 0.3
        patterns.add(dropped.numpy().tobytes())
    assert (len(patterns), count("fallbacks")) == (8, {})
    # The CPU's fused kernel has no dropout, so cuda-host runs the bodies.
    assert (count("library_calls") == 2) == (torch_ort.executor(fused_device.index) == "cuda")


@DTYPES
def test_dropout_follows_the_devices_generator(fused_device, dtype):
    tensors = copy_to(fused_device, operands(dtype))
    grad = torch.ones_like(tensors[0])
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=0.5)
    state = torch.ort.get_rng_state(fused_device)
    first = with_gradients(attend, tensors, grad)
    torch.ort.set_rng_state(state, fused_device)
    again = functools.partial(checkpoint, attend, use_reentrant=False)
    assert_close(with_gradients(again, tensors, grad), first)


def test_multi_head_attention_compiles_whole(device):
    layer, x = torch.nn.MultiheadAttention(16, 2, batch_first=True), torch.randn(2, 5, 16)

    def attend(x):
        return layer(x, x, x, need_weights=False)[0]

    expected = with_gradients(attend, [x], x)
    layer.to(device)
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="ort", fullgraph=True)
    assert_close(with_gradients(compiled, *copy_to(device, ([x], x))), expected)
    assert count("fallbacks") == {}
