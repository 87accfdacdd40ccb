"""One plan serves all sizes: what is counted while lengths, batches and offsets move."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import count, run_python
from torch import nn
from torch.testing import assert_close

import torch_ort

MOST_NEW_PLANS = 8


@pytest.fixture(params=["device", "compiled"])
def place(request, fused_device):
    """Gives a module or a function as it is to be called, and the device of its tensors."""
    torch._dynamo.reset()
    if request.param == "device":
        return lambda function: function, fused_device
    return lambda function: torch.compile(function, backend="ort"), fused_device


def tiny_llama():
    config = hf.LlamaConfig(
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=2,
        vocab_size=97,
    )
    return hf.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("is_static", [False, True], ids=["growing", "static"])
@torch.no_grad()
def test_a_thousand_tokens_need_few_plans(place, is_static):
    wrap, device = place
    model, text = tiny_llama(), torch.randint(97, (1, 1020))
    expected = model(text).logits
    run = wrap(model.to(device))
    cache = hf.StaticCache(model.config, max_cache_len=1024) if is_static else hf.DynamicCache()

    def logits(start, end):
        ids = text[:, start:end].clone().to(device)
        return run(input_ids=ids, past_key_values=cache, use_cache=True).logits.cpu()

    answers = [logits(0, 12), *(logits(i, i + 1) for i in range(12, 20))]
    torch_ort.reset_stats()
    answers += [logits(i, i + 1) for i in range(20, 1020)]
    assert count("graphs_lowered") <= MOST_NEW_PLANS
    assert count("graphs_run") >= 1000 and count("fallbacks") == {}
    assert_close(torch.cat(answers, 1), expected, rtol=1e-4, atol=1e-5)


def test_padded_batches_of_ever_new_sizes_need_few_plans(place):
    wrap, device = place
    config = hf.BertConfig(
        hidden_size=16,
        intermediate_size=24,
        num_attention_heads=2,
        num_hidden_layers=1,
        vocab_size=50,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    reference, model = (hf.BertForMaskedLM(config) for _ in range(2))
    model.load_state_dict(reference.state_dict())
    run = wrap(model.to(device))
    sizes = random.Random(0).sample([(b, n) for b in range(2, 9) for n in range(5, 50)], 208)

    def gradients(function, module, where, ids, mask):
        module.zero_grad()
        ids = ids.to(where)
        function(input_ids=ids, attention_mask=mask.to(where), labels=ids).loss.backward()
        return [p.grad.cpu() for p in module.parameters()]

    for index, (batch, length) in enumerate(sizes):
        if index == 8:
            torch_ort.reset_stats()
        ids = torch.randint(50, (batch, length))
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None] % 4).long()
        expected = gradients(reference, reference, "cpu", ids, mask)
        assert_close(gradients(run, model, device, ids, mask), expected, rtol=1e-3, atol=1e-5)
    assert count("graphs_lowered") <= MOST_NEW_PLANS
    assert count("graphs_bound") >= 190 and count("fallbacks") == {}


SQUARE = torch.arange(200 * 64.0).view(200, 64).sin()
MOVING = {
    "slice": lambda x, n: x[n : n + 7, 3:] * 2,
    "row": lambda x, n: x[n] + x[0],
    "columns": lambda x, n: x[:, : n // 3].softmax(-1),
    "write": lambda x, n: x.clone().index_fill_(0, torch.arange(n, device=x.device), 1),
    "scan": lambda x, n: x[:n].cummax(0).values + x[:n].cumsum(0),
    "search": lambda x, n: torch.searchsorted(x[:n, 0].sort().values, x[0]),
    "roll": lambda x, n: x.roll(-n, 0),
    "triangle": lambda x, n: x.triu(-n),
    "pad": lambda x, n: F.pad(x[:n], (0, 0, 0, 200 - n)),
    "top": lambda x, n: x.topk(n, 0).values,
    "image": lambda x, n: F.avg_pool2d(F.conv2d(x[None, None, :n], x[None, None, :3, :3]), 2),
    "long sum": lambda x, n: x.repeat(n, 1).sum(),
    "long columns": lambda x, n: x.repeat(n, 1).amax(0) + x.repeat(n, 1).mean(0),
}


@pytest.mark.parametrize("name", MOVING)
def test_no_op_fixes_a_size_that_moves(fused_device, name):
    x = SQUARE.to(fused_device)
    for index, n in enumerate([31, 58, 45, 110, *range(20, 120, 3)]):
        if index == 4:
            torch_ort.reset_stats()
        assert_close(MOVING[name](x, n).cpu(), MOVING[name](SQUARE, n), rtol=1e-4, atol=1e-3)
    assert count("graphs_lowered") <= 1 and count("fallbacks") == {}


def test_explain_names_the_guard_that_made_a_sibling(fused_device):
    with torch_ort.explain() as report:
        for length in (8, 16, 24, 27, 29):
            (torch.ones(length).to(fused_device).atan().erf() - 0.125).cpu()
    _, general, bound, sibling, last = (graph.why_compiled for graph in report.graphs)
    assert general.endswith("the guard that a size stays 8 failed: it is 16")
    assert sibling.endswith("the guard ((s0 // 4) * 4) == s0 failed, with s0 = 27")
    assert bound == last == "reused from the cache, and bound to these sizes"


def test_sizes_that_were_equal_by_chance_may_part(fused_device):
    with torch_ort.explain() as report:
        for rows, columns in [(3, 3), (5, 5), (7, 7), (5, 7), (9, 3)]:
            a, b = torch.randn(rows, 1), torch.randn(columns)
            assert_close(a.to(fused_device).hypot(b.to(fused_device)).cpu(), a.hypot(b))
    assert "two sizes stay equal failed: they are 5 and 7" in report.graphs[3].why_compiled
    assert count("graphs_lowered") == 3


def test_deterministic_results_do_not_depend_on_earlier_sizes(fused_device):
    torch.use_deterministic_algorithms(True)
    try:
        for length in (30_000, 30_001, 30_002):
            torch.ones(2, length).to(fused_device).cos().sum().item()
    finally:
        torch.use_deterministic_algorithms(False)
    assert (count("graphs_lowered"), count("graphs_bound")) == (3, 0)


def test_bindings_are_dropped_before_they_fill_the_memory(fused_device):
    x = torch.ones(1000).to(fused_device)

    def run(length):
        y = x[:length]
        for _ in range(40):
            y = y.flip(0)
        y.cpu()

    for length in range(3, 700):
        run(length)
    torch_ort.reset_stats()
    run(699)
    assert count("graphs_bound") == 0
    run(51)
    assert (count("graphs_lowered"), count("graphs_bound")) == (0, 1)


def test_the_debug_setting_runs_a_fresh_plan_beside_each_bound_one():
    program = """
        import torch, torch_ort.eager
        for length in (5, 7, 9):
            torch_ort.reset_stats()
            x = torch.ones(length).to("ort")
            print(x.add_(1).cpu().sum().item(), torch_ort.stats()["kernel_launches"])
    """
    printed = run_python(program, TORCH_ORT_CHECK_PLANS="1", TORCH_ORT_EXECUTOR="cuda-host")
    assert printed.split() == ["10.0", "1", "14.0", "2", "18.0", "2"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_length_of_a_sequence_is_a_size_like_any_other(fused_device, kind):
    model = kind(6, 8).to(fused_device)
    optimizer = torch.optim.Adam(model.parameters())
    for index, length in enumerate(random.Random(0).sample(range(20, 200), 40)):
        if index == 4:
            torch_ort.reset_stats()
        model(torch.randn(length, 3, 6).to(fused_device))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.ort.synchronize(fused_device.index)
    assert count("graphs_lowered") <= 2 and count("fallbacks") == {}
    assert count("library_calls") == 2 * 36 and count("ops_recorded") < 100 * 36
