"""What programs that were written for Inductor ask of a backend."""

import copy

import pytest
import torch
import transformers as hf
from support import count, to_cpu
from support.training import batch, network
from torch.testing import assert_close

import torch_ort


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
)
@torch.no_grad()
def test_a_mode_says_whether_graphs_are_replayed(fused_device, mode):
    def function(x):
        return ((x @ x).relu() @ x).tanh().sum(0)

    compiled, x = torch.compile(function, backend="ort", mode=mode), torch.randn(64, 64) / 8
    moved = x.to(fused_device)
    for _ in range(20):
        assert_close(compiled(moved).cpu(), function(x))
    assert (count("graphs_replayed") == 0) == mode.endswith("no-cudagraphs")
    assert count("fallbacks") == {}


def test_an_unknown_mode_is_refused():
    with pytest.raises(Exception, match="no mode 'fast'; its modes are default, reduce-overhead"):
        torch.compile(lambda x: x + 1, backend="ort", mode="fast")(torch.ones(2))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_default_backend_means_ours_on_the_device(device, mode):
    model, x = network(), batch(0)[0]
    moved = copy.deepcopy(model).to(device)
    with torch_ort.explain() as report:
        torch.compile(moved, mode=mode)(x.to(device)).sum().backward()
    model(x).sum().backward()
    assert_close(moved[0].weight.grad.cpu(), model[0].weight.grad)
    assert sum("torch.compile" in graph.why_cut for graph in report.graphs) == 2
    assert count("fallbacks") == {}


@pytest.mark.parametrize("where", ["cpu", "ort"])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "RMSprop"])
def test_a_compiled_optimizer_step_has_no_fallback(kind, foreach, where):
    def train(device, wrap):
        model = network().to(device)
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.01, foreach=foreach)
        step = wrap(optimizer.step)
        for number in range(3):
            x, labels = (each.to(device) for each in batch(number))
            torch.nn.functional.cross_entropy(model(x), labels).backward()
            step()
            optimizer.zero_grad()
        return to_cpu(list(model.parameters()))

    with torch_ort.explain() as report:
        actual = train(where, torch.compile(backend="ort"))
    assert_close(actual, train("cpu", lambda step: step))
    assert sum("torch.compile" in graph.why_cut for graph in report.graphs) >= 3
    assert count("fallbacks") == {}


@pytest.mark.parametrize("dynamic", [False, True])
def test_foreach_ops_are_lowered(dynamic):
    def function(xs, ys):
        norms = torch._foreach_norm(torch._foreach_lerp(xs, ys, [0.25, 0.5]))
        torch._foreach_copy_(xs, torch._foreach_pow(2.0, ys))
        torch._foreach_zero_(ys)
        return norms, xs, ys

    lists = [[torch.rand(3, 5).T, torch.rand(7)] for _ in range(2)]
    compiled = torch.compile(function, backend="ort", dynamic=dynamic, fullgraph=True)
    assert_close(compiled(*copy.deepcopy(lists)), function(*lists))
    assert count("graphs_run") == 1 and count("fallbacks") == {}


@pytest.mark.parametrize("where", ["cpu", "ort"])
def test_transformers_generates_with_a_compile_config(where):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)).eval()
    ids, options = torch.randint(3, 99, (1, 5)), {"max_new_tokens": 5, "min_new_tokens": 5}
    expected = model.generate(ids, **options)
    config = hf.CompileConfig(backend="ort")
    config._compile_all_devices = True  # else it compiles only for devices on its own list
    with torch_ort.explain() as report:
        actual = model.to(where).generate(
            ids.to(where), cache_implementation="static", compile_config=config, **options
        )
    assert actual.tolist() == expected.tolist()
    assert sum("torch.compile" in graph.why_cut for graph in report.graphs) >= 4
    assert count("fallbacks") == {}
