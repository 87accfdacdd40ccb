"""Graphs that AOTAutograd has kept on disk, and artifacts of `aot_compile`."""

import pytest
import torch
import torch.nn.functional as F
from support import count, run_python, to_cpu
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.testing import assert_close

from torch_ort._fx import caching

pytestmark = pytest.mark.every_version


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(caching, "FEWEST_CALLS", 0)
    counters.clear()
    with fresh_cache():
        yield
    torch.compiler.reset()


def compiled(function, **settings):
    """As a new process would have it."""
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "ort", **settings})


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def attend(x, weight):
    heads = F.linear(x, weight).unflatten(-1, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True), x[:, 1:].log()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("where", ["cpu", "ort:1"])
def test_a_stored_graph_trains_as_a_new_one_does(where, dynamic):
    def run(function, where, length):
        torch.manual_seed(0)
        x, weight = (torch.randn(x).to(where).requires_grad_() for x in [(3, length, 8), (8, 8)])
        y = function(x, weight)[0]  # the other result's gradient would be NaN
        return to_cpu([y, torch.autograd.grad(y.sum(), (x, weight))])

    for length in (5, 6 if dynamic else 5):
        function = compiled(attend, dynamic=dynamic)
        assert_close(run(function, where, length), run(attend, "cpu", length), rtol=1e-4, atol=1e-4)
    assert (hits(), count("fallbacks")) == (1, {})


def test_another_autocast_type_or_backend_is_no_hit():
    x = torch.randn(4, 4)
    for dtype, where in [(x, y) for y in ("cpu", "ort:1") for x in (torch.bfloat16, torch.float16)]:
        with torch.autocast(torch.device(where).type, dtype):
            assert compiled(torch.mm)(x.to(where), x.to(where)).dtype == dtype
    assert hits() == 0
    compiled(torch.neg)(x)
    for settings in {"backend": "aot_eager"}, {"options": {"executor": "CPUExecutionProvider"}}:
        assert_close(compiled(torch.neg, **settings)(x), -x)
    assert hits() == 0


def test_a_custom_op_whose_derivative_has_changed_is_traced_again():
    for slope in (1, 2):
        op = torch.library.custom_op(
            "stored::copy", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        op.register_fake(torch.empty_like)
        op.register_autograd(lambda _, gradient, slope=slope: gradient * slope)
        x = torch.ones((), requires_grad=True)
        compiled(lambda x: torch.ops.stored.copy(x))(x).backward()
        assert x.grad.item() == slope


ARTIFACT = """
    import torch, torch_ort

    torch._dynamo.config.enable_aot_compile = True  # which PyTorch 2.11 needs

    def function(x, weight):
        hidden = (x @ weight).tanh()
        return hidden.sum(), hidden.log()

    torch.manual_seed(0)
    x, weight = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    if {saves}:
        compiler = torch.compile(function, backend="ort", fullgraph=True)
        compiled = compiler.aot_compile(((x, weight), {{}}))
        compiled.save_compiled_function({path!r})
    else:
        with open({path!r}, "rb") as file:
            compiled = torch.compiler.load_compiled_function(file)
    gradients = [torch.autograd.grad(f(x, weight)[0], weight) for f in (compiled, function)]
    torch.testing.assert_close(*gradients)
    print(torch_ort.stats()["graphs_run"], torch._dynamo.utils.counters["aot_autograd"]["total"])
"""


def test_another_process_runs_a_saved_artifact_without_tracing(tmp_path):
    path = str(tmp_path / "function.bin")
    printed = [run_python(ARTIFACT.format(saves=x, path=path)).split() for x in (True, False)]
    assert printed == [["2", "1"], ["2", "0"]]
