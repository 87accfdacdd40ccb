"""Where AOTAutograd's defaults, or its tracing, differ from eager PyTorch."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support import count, run_python
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch.testing import assert_close

compiled = functools.partial(torch.compile, backend="ort")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_a_float32_region_has_float32_gradients():
    def island(x, weight):
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    x, weight = torch.randn(8, 32), torch.randn(32, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = compiled(island)(x, weight), island(x, weight)
    gradient = torch.randn(8, 16)
    assert_close(*(torch.autograd.grad(y, weight, gradient) for y in outputs))


@pytest.mark.parametrize("rows", [3, 2**19], ids=["small", "freed_on_the_way"])
def test_a_graph_may_be_retained_after_a_plain_backward(rows):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2)).double()
    twin, x = copy.deepcopy(model), torch.randn(rows, 4, dtype=torch.double)
    for function in (compiled(twin), model):
        function(x).mean().backward()
        loss = function(x).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close(*([x.grad for x in each.parameters()] for each in (twin, model)))
    assert count("fallbacks") == {}


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.roll(1, 2),
        lambda x: x.roll((1, 2), (0, 3))[1:],
        lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: F.pad(x, (1, 1, 0, 1), "replicate"),
        lambda x: F.pad(x, (1, 1)),
        lambda x: x.flip(1),
        lambda x: x.cumsum(1),
        lambda x: x.tril(),
    ],
)
def test_as_strided_reads_eager_pytorchs_layout(make):
    def window(x):
        return make(x).as_strided((4, 5), (7, 2)) + 1

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    outputs = compiled(window, fullgraph=True)(x), window(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outputs))


def test_as_strided_with_the_tensors_own_strides():
    def window(x):
        rolled = x.roll(1, 2)
        return rolled.as_strided((2, 5), (rolled.stride(2), 3)) + 1

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_close(compiled(window)(x), window(x))
    assert count("fallbacks") == {"aten::as_strided": 1}


def test_as_strided_after_ops_whose_results_are_not_used():
    def window(x, index):
        index = index.clone()
        index[index > 3] = 0
        with torch.autocast("cpu", torch.bfloat16):
            y = F.embedding(index, x) @ x.T.bfloat16()
        y.unsqueeze_(0)
        return y.as_strided((2, 2), (1, 2)) + y.permute(0, 2, 1).as_strided((2, 2), (1, 2))

    arguments = torch.randn(4, 3), torch.tensor([1, 99])
    assert_close(compiled(window, fullgraph=True)(*arguments), window(*arguments))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((h := x.sin()), x.cos().type_as(h)),
        lambda x: ((h := x.sin()), x * h.detach()),
        lambda x: ((h := x.contiguous()), h.cos()),
    ],
)
def test_retain_grad_works_where_no_gradient_stays_in_the_graph(function):
    gradients = []
    for run in (compiled(function), function):
        kept, other = run(torch.ones(3, requires_grad=True) * 2)
        kept.retain_grad()
        (kept + other).sum().backward()
        gradients.append(kept.grad)
    assert_close(*gradients)


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.erf(), lambda x: x.cos() * 2, (x,))


def loop(x):
    start = torch.zeros((), dtype=torch.int64), x
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.erf()), start)[1]


@pytest.mark.parametrize("function", [branch, loop])
def test_the_parts_of_control_flow_are_graphs(function):
    run = compiled(function, fullgraph=True)
    for x in (torch.rand(4, 4), -torch.rand(4, 4), torch.rand(5, 3)):
        run(x)
        with torch.profiler.profile() as profile:
            actual = run(x)
        assert not {"aten::erf", "aten::cos"} & {event.key for event in profile.key_averages()}
        assert_close(actual, function(x))
    assert count("fallbacks") == {}


def test_a_branch_has_gradients():
    for x in (torch.rand(4, requires_grad=True), torch.full((4,), -1.0, requires_grad=True)):
        outputs = compiled(branch, fullgraph=True)(x), x.erf() if x.sum() > 0 else x.cos() * 2
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))
    assert count("fallbacks") == {}


def test_other_higher_order_ops_are_counted():
    x = torch.randn(3, 4)
    assert_close(compiled(lambda x: map_rows(lambda row: row.cos(), x))(x), x.cos())
    assert count("fallbacks") == {"higher_order::map_impl": 1}


def test_strict_mode_refuses_them():
    program = """
        import torch
        from torch._higher_order_ops.map import map
        try:
            torch.compile(lambda x: map(lambda row: row.cos(), x), backend="ort")(torch.ones(3, 4))
        except RuntimeError as error:
            print("map_impl" in str(error), "TORCH_ORT_STRICT" in str(error))
    """
    assert run_python(program, TORCH_ORT_STRICT="1") == "True True\n"


def test_a_custom_op_that_mutates_is_counted_by_its_name():
    @torch.library.custom_op("like_eager::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x):
        y = x + 1
        double_(y)
        return y + 1

    assert compiled(function)(torch.ones(2)).tolist() == [5, 5]
    assert count("fallbacks") == {"like_eager::double_": 1}


def test_a_quotient_of_changing_floats_has_no_fallback():
    """It is the bias correction of an optimizer, such as one of bitsandbytes."""

    def corrected(x, rate, step):
        return x * (rate / (1 - 0.9**step))

    compiled, x = torch.compile(corrected, backend="ort"), torch.randn(3)
    for rate, step in (0.1, 1), (0.2, 2), (0.3, 3):
        assert_close(compiled(x, rate, step), corrected(x, rate, step))
    assert count("fallbacks") == {}
