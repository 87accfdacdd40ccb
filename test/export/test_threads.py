"""Other threads notice nothing of a trace."""

import builtins
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.exporting import run
from torch import nn
from torch.testing import assert_close

import torch_ort
from torch_ort.training import export_gradient_graph

X = torch.ones(2, 3)


class Calling(nn.Linear):
    """Calls a function in the middle of each trace."""

    def __init__(self, function):
        super().__init__(3, 3)
        self.function = function

    def forward(self, x):
        self.function()
        return super().forward(x)


TRACES = {
    "export": lambda model, path: torch_ort.export(model, X, path),
    "gradient graph": lambda model, path: export_gradient_graph(model, F.mse_loss, X, X, path),
}


def in_thread(function):
    return ThreadPoolExecutor(1).submit(function).result(timeout=10)


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except Exception as error:
        return type(error)


def behaviour():
    return [
        outcome(math.pow, 2, 3),
        outcome(math.pow, -8, 0.5),
        outcome(max, torch.ones(2), torch.zeros(2)),
        outcome(min, torch.tensor(5.0), 1),
        outcome(torch.distributions.Normal, 0.0, -1.0),
        (math.sqrt, math.pow, F.scaled_dot_product_attention, torch.Tensor.set_),
        (nn.Module.__call__, nn.Module.__getattr__, torch.ScriptMethod.__call__.__name__),
        (torch.compiler.is_compiling(), torch.compiler.is_exporting()),
        (torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()),
        torch.fx.traceback.has_preserved_node_meta(),
        torch._C._get_nnpack_enabled(),
    ]


@pytest.mark.every_version
@pytest.mark.parametrize("kind", TRACES)
def test_another_thread_goes_on_as_before(path, kind):
    calls, seen = [], []

    def counting(module, _inputs):
        return lambda *inputs: calls.append(1) or module(*inputs)

    torch.compiler.reset()
    layer = nn.Linear(3, 3)
    compiled = torch.compile(lambda x: layer(F.relu(x)) / math.sqrt(2), backend=counting)
    compiled(X)
    before = behaviour()
    TRACES[kind](Calling(lambda: seen.append(in_thread(lambda: (behaviour(), compiled(X))))), path)
    assert [each for each, _ in seen] == [before] == [behaviour()]
    assert len(calls) == 2


@pytest.mark.parametrize("kind", TRACES)
def test_another_thread_may_run_the_module_that_is_traced(path, kind):
    seen = []
    model = Calling(lambda: seen.append(in_thread(lambda: nn.Linear.forward(model, X))))
    TRACES[kind](model, path)
    assert_close(seen, [nn.Linear.forward(model, X)])


def test_a_gradient_reaches_a_weight_however_the_code_finds_it(path):
    model = nn.Linear(3, 3)
    held = model.bias

    def loss_fn(y, labels):
        return (y * held).sum() + sum(x.square().sum() for x in model.parameters())

    export_gradient_graph(model, loss_fn, X, X, path)
    actual = run(path, X, X, *(x.detach() for x in model.parameters()))[2:]
    assert_close(actual, [*torch.autograd.grad(loss_fn(model(X), X), [*model.parameters()])])


def test_traces_of_one_module_at_once_take_turns(tmp_path):
    inside, overlaps = threading.Lock(), []

    def wait():
        overlaps.append(inside.locked())
        with inside:
            threading.Event().wait(0.1)

    model, before = Calling(wait), (behaviour(), builtins.max, builtins.min, type(math))
    with ThreadPoolExecutor(4) as pool:
        kinds = enumerate([*TRACES.values()] * 2)
        for each in [pool.submit(trace, model, tmp_path / f"{i}.onnx") for i, trace in kinds]:
            each.result()
    assert overlaps == [False] * 4 and type(model.weight) is nn.Parameter
    assert (behaviour(), builtins.max, builtins.min, type(math)) == before
    assert_close(run(tmp_path / "2.onnx", X), [model(X)])


def test_a_thread_that_compiles_meanwhile_gets_a_right_graph(path):
    torch.compiler.reset()
    compiled = torch.compile(lambda a, b: max(a, b), backend="ort", fullgraph=True)
    with ThreadPoolExecutor(1) as pool:
        jobs, pair = [], (torch.tensor(1.0), torch.tensor(2.0))
        torch_ort.export(Calling(lambda: jobs.append(pool.submit(compiled, *pair))), X, path)
        assert jobs[0].result() == 2


def test_verify_does_not_rewind_the_random_numbers_of_another_thread(path):
    drawn = []
    model = Calling(lambda: drawn.append(in_thread(lambda: torch.rand(()).item())))
    torch_ort.export(model, X, path, {0: [0]}, verify=True)
    assert len({*drawn}) == len(drawn) > 3


def test_a_function_that_is_kept_from_a_trace_is_the_plain_one_afterwards(path):
    kept = []
    torch_ort.export(Calling(lambda: kept.extend([max, math.pow])), X, path)
    assert outcome(kept[0], X, X) is RuntimeError and outcome(kept[1], 2, 3) == "8.0"
