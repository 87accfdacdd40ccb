"""Grouped products, and the mixtures of experts that are made of them."""

import copy

import pytest
import torch
import transformers as hf
from support import copy_to, count
from torch.testing import assert_close


def ends_of(*lengths):
    return torch.tensor(lengths).cumsum(0).int()


@pytest.mark.parametrize("lengths", [(5, 0, 20, 7), (0, 1, 0, 1), (0, 0, 0, 9), (3, 3, 3, 3)])
def test_grouped_product_and_its_gradients(any_device, lengths):
    x = torch.randn(sum(lengths), 16, requires_grad=True)
    weights = torch.randn(4, 8, 16, requires_grad=True)
    grad = torch.randn(len(x), 8)
    expected = torch.cat([a @ b.T for a, b in zip(x.split(lengths), weights, strict=True)])
    operands = copy_to(any_device, (x, weights))
    actual = torch._grouped_mm(operands[0], operands[1].mT, ends_of(*lengths).to(any_device))
    gradients = torch.autograd.grad(actual, operands, grad.to(any_device))
    assert_close(
        [each.cpu() for each in (actual, *gradients)],
        [expected, *torch.autograd.grad(expected, (x, weights), grad)],
    )
    assert count("fallbacks") == {}


@pytest.mark.parametrize("by_columns", [False, True])
def test_groups_of_odd_lengths_in_bfloat16(fused_device, by_columns):
    lengths = (5, 0, 20, 7)
    x, weights = (torch.randint(-2, 3, shape).bfloat16() for shape in ((32, 16), (4, 8, 16)))
    x = x.T.contiguous().T if by_columns else x
    plain = x.requires_grad_(), weights.requires_grad_()
    expected = torch.cat([a @ b.T for a, b in zip(x.split(lengths), weights, strict=True)])
    ours = copy_to(fused_device, plain)
    actual = torch._grouped_mm(ours[0], ours[1].mT, ends_of(*lengths).to(fused_device))
    assert_close(
        [each.cpu() for each in (actual, *torch.autograd.grad(actual.sum(), ours))],
        [expected, *torch.autograd.grad(expected.sum(), plain)],
    )
    assert (count("library_calls"), count("fallbacks")) == (3, {})


def test_rows_past_the_last_group_are_zeros(device):
    x, weights = torch.randn(12, 8), torch.randn(2, 8, 8)
    actual = torch._grouped_mm(*copy_to(device, (x, weights, ends_of(4, 5))))
    assert_close(actual.cpu(), torch.cat([x[:4] @ weights[0], x[4:9] @ weights[1], 0 * x[9:]]))


@pytest.mark.parametrize("ends", [(6, 3), (-1, 4)])
def test_offsets_that_make_no_groups_are_an_error(device, ends):
    operands = torch.randn(12, 8), torch.randn(2, 8, 8), torch.tensor(ends).int()
    with pytest.raises(RuntimeError, match="offsets are negative or decrease"):
        torch._grouped_mm(*copy_to(device, operands)).cpu()


def mixtral():
    config = hf.MixtralConfig(
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=1,
        num_local_experts=4,
        vocab_size=50,
    )
    return hf.MixtralForCausalLM(config)


@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
def test_mixtral_trains(device, compiled):
    plain, ids = mixtral(), torch.randint(50, (2, 9))
    model = copy.deepcopy(plain).to(device)
    if compiled and not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        pytest.xfail("this Transformers branches on values in its experts' gradient")
    torch.compiler.reset()
    run = torch.compile(model, backend="ort", fullgraph=True) if compiled else model
    plain(input_ids=ids, labels=ids).loss.backward()
    run(input_ids=ids.to(device), labels=ids.to(device)).loss.backward()
    assert_close([x.grad.cpu() for x in model.parameters()], [x.grad for x in plain.parameters()])
    assert count("fallbacks") == {}


def test_mixtral_decodes_in_generated_kernels(fused_device):
    plain, ids = mixtral().eval(), torch.randint(50, (1, 1))
    model = copy.deepcopy(plain).to(fused_device)
    with torch.no_grad():
        assert_close(model(ids.to(fused_device)).logits.cpu(), plain(ids).logits)
    assert count("library_flops") == 0
    assert count("fallbacks") == {}
