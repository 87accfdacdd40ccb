"""nn.LSTM and nn.GRU against the CPU. The fused executor runs a layer as one library call."""

import copy

import onnxruntime
import pytest
import torch
from support import count, run_python, to_cpu
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ort

KINDS = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
SETTINGS = {
    "plain": {},
    "deep": {"num_layers": 2, "bidirectional": True, "batch_first": True},
    "no bias": {"bias": False},
    "double": {"dtype": torch.float64},
}


def results_and_gradients(model, x, device, lengths=None, order=1):
    model = copy.deepcopy(model).to(device)
    x = x.to(device, copy=True).requires_grad_()
    layers, batch = model.num_layers * (1 + model.bidirectional), x.size(1 - model.batch_first)
    states = torch.linspace(-1, 1, 2 * layers * batch * model.hidden_size, dtype=x.dtype)
    states = states.view(2, layers, batch, -1).to(device).requires_grad_()
    given = x
    if lengths:
        given = pack_padded_sequence(x, lengths, model.batch_first, enforce_sorted=False)
    output, last = model(given, tuple(states) if isinstance(model, nn.LSTM) else states[0])
    results = [output.data if lengths else output, *tree_leaves(last)]
    sources = [x, states, *model.parameters()]
    for remaining in reversed(range(order)):
        loss = sum(each.sin().sum() for each in results[-len(sources) :])
        results += torch.autograd.grad(loss, sources, create_graph=remaining > 0)
    return to_cpu(results)


@KINDS
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("steps", [1, 5])
def test_values_and_gradients(fused_device, kind, setting, steps):
    model = kind(4, 6, **SETTINGS[setting])
    x = torch.randn(steps, 3, 4, dtype=model.weight_hh_l0.dtype)
    x = x.transpose(0, 1) if model.batch_first else x
    expected = results_and_gradients(model, x, "cpu")
    assert_close(results_and_gradients(model, x, fused_device), expected)
    assert count("library_calls") == 2 * len(model.all_weights) and count("fallbacks") == {}


@KINDS
def test_packed_sequences(fused_device, kind):
    model, x = kind(4, 6, 2, bidirectional=True), torch.randn(40, 4, 4)
    expected = results_and_gradients(model, x, "cpu", [3, 40, 1, 3])
    actual = results_and_gradients(model, x, fused_device, [3, 40, 1, 3])
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert count("library_calls") < 20 and count("fallbacks") == {}


@KINDS
def test_second_derivatives(fused_device, kind):
    model, x = kind(3, 2, dtype=torch.float64), torch.randn(3, 2, 3, dtype=torch.float64)
    expected = results_and_gradients(model, x, "cpu", order=2)
    assert_close(results_and_gradients(model, x, fused_device, order=2), expected)


@KINDS
def test_an_unbatched_sequence_in_inference_mode(fused_device, kind):
    model, x = kind(4, 6), torch.randn(9, 4)
    expected = to_cpu(model(x))
    model.to(fused_device)
    with torch.inference_mode():
        assert_close(to_cpu(model(x.to(fused_device))), expected)
    assert count("library_calls") == 1


@KINDS
def test_half_precision_keeps_its_dtype(fused_device, kind):
    model, x = kind(4, 6).bfloat16(), torch.randn(30, 2, 4).bfloat16()
    expected = copy.deepcopy(model).float()(x.float())[0].bfloat16()
    assert_close(model.to(fused_device)(x.to(fused_device))[0].cpu(), expected)


@KINDS
def test_autocast_gives_its_dtype(device, kind):
    model, x = kind(4, 6), torch.randn(5, 2, 4)
    expected = model(x)[0].bfloat16()
    with torch.autocast("ort", torch.bfloat16):
        actual = model.to(device)(x.to(device))[0]
    assert_close(actual.cpu(), expected, rtol=0, atol=0.02)


@KINDS
def test_a_batch_of_gradients(fused_device, kind):
    def jacobian(model, x):
        return torch.autograd.functional.jacobian(lambda x: model(x)[0], x, vectorize=True).cpu()

    model, x = kind(4, 5), torch.randn(3, 2, 4)
    expected = jacobian(model, x)
    assert_close(jacobian(model.to(fused_device), x.to(fused_device)), expected)


@KINDS
def test_a_checkpoint_is_computed_again_under_a_dispatch_mode(fused_device, kind):
    model, x = kind(4, 5), torch.randn(3, 2, 4)
    [expected] = torch.autograd.grad(model(x)[0].sum(), model.weight_hh_l0)
    model.to(fused_device)
    y = checkpoint(lambda x: model(x)[0], x.to(fused_device), use_reentrant=False).sum()
    with FlopCounterMode(display=False) as counter:
        y.backward()
    assert_close(model.weight_hh_l0.grad.cpu(), expected)
    assert counter.get_total_flops() > 0


def test_a_flop_counter_sees_each_product_of_the_forward_pass_once(fused_device):
    model, x = nn.GRU(8, 16).to(fused_device), torch.randn(4, 3, 8).to(fused_device)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() == 2 * 4 * 3 * 48 * (8 + 16)


def test_dropout_acts_between_layers_and_only_in_training(fused_device):
    model, x = nn.GRU(4, 6, 2, dropout=0.5), torch.randn(5, 3, 4)
    expected, last = model.eval()(x)
    model.to(fused_device)
    assert_close(model(x.to(fused_device))[0].cpu(), expected)
    dropped = model.train()(x.to(fused_device))[1].cpu()
    assert_close(dropped[0], last[0])
    assert not torch.allclose(dropped[1], last[1])


def test_projections_are_left_to_pytorchs_loop(fused_device):
    model, x = nn.LSTM(4, 6, proj_size=3), torch.randn(3, 2, 4)
    expected = to_cpu(model(x))
    assert_close(to_cpu(model.to(fused_device)(x.to(fused_device))), expected)
    assert count("fallbacks") == {}


@KINDS
def test_the_model_that_explain_gives_has_standard_ops(fused_device, kind):
    model = kind(4, 6).to(fused_device)
    with torch_ort.explain() as report:
        model(torch.randn(3, 2, 4).to(fused_device))[0].sum().backward()
        model.weight_hh_l0.grad.cpu()
    (graph,) = report.graphs
    assert len(onnxruntime.InferenceSession(graph.model).get_outputs()) == 4


def test_the_checker_finds_no_difference():
    program = """
        import warnings, torch, torch_ort.eager
        warnings.filterwarnings("error", "TORCH_ORT_CHECK")
        model = torch.nn.LSTM(4, 6).to("ort")
        model(torch.randn(3, 2, 4).to("ort"))[0].sum().backward()
        print(model.weight_hh_l0.grad.isfinite().all().item())
    """
    assert run_python(program, TORCH_ORT_CHECK="1", TORCH_ORT_EXECUTOR="cuda-host") == "True\n"
