"""A language model's loss is computed by blocks of rows, and its logits only if they are read."""

import copy
import io
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import count, run_python, to_cpu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ort

ROWS, WIDTH, WORDS = 1024, 16, 4099
PRODUCT = 2 * ROWS * WIDTH * WORDS
CPU = torch.device("ort", 1)
WAYS = pytest.mark.parametrize("way", ["device", "compiled"])


def operands(device, dtype=torch.float32):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(4, ROWS // 4, WIDTH),
        torch.randn(WORDS, WIDTH),
        torch.randn(WORDS),
    )
    leaves = [each.to(device, dtype).requires_grad_() for each in (x, weight / 4, bias)]
    return leaves, torch.randint(WORDS, (4, ROWS // 4)).to(device)


def plain(x, weight, bias, labels, **options):
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits.float().view(-1, WORDS), labels.view(-1), **options), logits


def capped(x, weight, _bias, labels):
    logits = torch.tanh(F.linear(x, weight) / 3.0) * 3.0
    return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1), reduction="sum") / ROWS, logits


def shifted(x, weight, bias, labels):
    logits = F.linear(x, weight, bias) * 0.5
    rows = logits[..., :-1, :].contiguous().view(-1, WORDS)
    return F.cross_entropy(rows, labels[:, 1:].flatten(), label_smoothing=0.1), logits


def on(way, function, device=CPU):
    """The function, and where its tensors are to be."""
    torch.compiler.reset()
    if way == "device":
        return function, device
    options = {"executor": torch_ort.executor(device.index)}
    compiled = torch.compile(function, backend="ort", fullgraph=True, options=options)
    return compiled, torch.ops.torch_ort.memory_device(device.index)


def outcome(function, device, after=lambda loss, logits: loss, dtype=torch.float32, kept=ROWS):
    leaves, labels = operands(device, dtype)
    labels = labels.masked_fill(torch.randperm(ROWS).view_as(labels).to(device) >= kept, -100)
    loss, logits = function(*leaves, labels)
    (3 * after(loss, logits)).backward()
    return to_cpu([loss, *(x.grad for x in leaves)]), leaves, logits


@WAYS
@pytest.mark.parametrize("function", [plain, capped, shifted])
def test_three_products_and_logits_that_are_right_later(way, function):
    expected, _, whole = outcome(function, "cpu")
    actual, leaves, logits = outcome(*on(way, function))
    assert_close(actual, expected)
    assert count("library_flops") == 3 * PRODUCT
    assert count("library_calls") == 2 * 3 + 2  # two blocks, and the search for their rows
    torch.optim.SGD(leaves, 100).step()
    assert_close(logits.detach().cpu(), whole.detach())
    assert count("fallbacks") == {}


@WAYS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_on_every_executor(device, way, dtype):
    exact, theirs = (outcome(plain, "cpu", dtype=x, kept=60)[0] for x in (torch.float32, dtype))
    ours = outcome(*on(way, plain, device), dtype=dtype, kept=60)[0]
    for a, b, c in zip(ours, theirs, exact, strict=True):
        assert a.dtype == b.dtype and (a - c).norm() <= 2 * (b - c).norm() + 1e-5 * c.norm()
    assert count("library_flops") < 0.07 * 3 * PRODUCT and count("fallbacks") == {}


@WAYS
@pytest.mark.parametrize("kept", [150, 0])
def test_rows_that_are_ignored_cost_nothing(way, kept):
    actual = outcome(*on(way, plain), kept=kept)[0]
    assert_close(actual, outcome(plain, "cpu", kept=kept)[0], equal_nan=True)
    assert count("library_flops") <= (kept + 16) / ROWS * 3 * PRODUCT


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


@WAYS
def test_logits_that_are_used_outside_pass_their_gradient_on(way):
    def after(loss, logits):
        return (
            loss
            + Reversed.apply(logits).mean()
            + logits.mul_(2).transpose_(0, 1)[1].logsumexp(-1).mean()
        )

    assert_close(outcome(*on(way, plain), after)[0], outcome(plain, "cpu", after)[0])


@WAYS
def test_logits_can_be_saved_listed_and_printed(way):
    whole, logits = outcome(plain, "cpu")[2], outcome(*on(way, plain))[2]
    torch.save(logits, file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())).cpu(), whole)
    assert logits[0, 0].tolist() == pytest.approx(whole[0, 0].tolist(), abs=1e-5)
    assert_close(torch.from_numpy(logits.numpy(force=True)), whole.detach())
    assert repr(logits)[:16] == repr(whole)[:16]


@WAYS
def test_a_bad_label_raises(way):
    function, where = on(way, plain)
    leaves, labels = operands(where)
    with pytest.raises(IndexError, match="Target is out of bounds"):
        function(*leaves, labels.index_fill(1, labels.new_ones(1), WORDS))[0].backward()
    assert [x.grad for x in leaves] == [None] * 3


def halved_as_data(x):
    x.data = x.data / 2
    return x


@WAYS
def test_writes_to_the_logits_are_seen_by_compiled_functions(way):
    whole = torch.compile(lambda x: (x * x).mean(), backend="ort", fullgraph=True)

    def after(loss, logits):
        with torch.no_grad():
            halved_as_data(logits).add_(1)
        return loss * whole(logits)

    def with_a_break(*arguments):
        loss, logits = plain(*arguments)
        torch._dynamo.graph_break()
        logits[:, :100] = -2
        return loss, logits.div_(2)

    torch.compiler.reset()
    function = with_a_break if way == "device" else torch.compile(with_a_break, backend="ort")
    outcome(function, CPU if way == "device" else "cpu")  # so that the next call only checks guards
    ours, theirs = (
        outcome(function, CPU if way == "device" else "cpu"),
        outcome(with_a_break, "cpu"),
    )
    assert_close((ours[0], to_cpu(ours[2])), (theirs[0], to_cpu(theirs[2])))
    assert_close(outcome(*on(way, plain), after)[0], outcome(plain, "cpu", after)[0])


@WAYS
def test_checkpointing_and_hooks_on_saved_tensors(way):
    def moved(x, weight, bias, labels):
        logits = F.linear(x, weight, bias).to(labels.device)
        return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1)), logits

    def checkpointed(x, weight, bias, labels):
        logits = F.linear(x, weight, bias).view(-1, WORDS)
        return checkpoint(F.cross_entropy, logits, labels.view(-1), use_reentrant=False), logits

    def after(loss, logits):
        return loss + logits.mean()

    expected = outcome(plain, "cpu", after)[0]
    assert_close(outcome(*on(way, checkpointed), after)[0], expected)
    with torch.autograd.graph.save_on_cpu():
        assert_close(outcome(*on(way, moved), after)[0], expected)


def test_a_loss_that_is_kept_holds_no_weight():
    (leaves, labels), losses, held = operands(CPU), [], []
    for _ in range(3):
        losses.append(plain(*leaves, labels)[0])
        losses[-1].backward()
        torch.ort.synchronize(CPU)
        held.append(torch.ort.memory_allocated(CPU))
    assert held[2] - held[1] < 64


@pytest.mark.parametrize(
    "change",
    [
        Reversed.apply,
        lambda x: x.detach().requires_grad_(),
        lambda x: x.div_(2),
        lambda x: x * x,
        halved_as_data,
    ],
    ids=["custom gradient", "detached", "in place", "squared", "through data"],
)
def test_other_ways_to_the_loss_are_left_as_they_are(change):
    def function(x, weight, bias, labels):
        logits = change(F.linear(x, weight, bias))
        return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1)), logits

    assert_close(outcome(function, CPU)[0], outcome(function, "cpu")[0])


def test_the_device_gives_the_logits_gradient_to_whoever_asks():
    """In a process of its own, since the next losses are then left to PyTorch."""
    printed = run_python(f"""
        import sys, torch, torch_ort.eager
        sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}
        from test_head_loss import operands, plain, to_cpu
        def gradients(device):
            runs = [(*plain(*x, labels), x) for x, labels in map(operands, [device] * 4)]
            print(torch_ort.stats()["library_flops"])
            (a, retained, _), (b, hooked, leaves), (c, asked, _), (d, _, twice) = runs
            retained.retain_grad()
            hooked.register_hook(lambda gradient: gradient * 2)
            (a + b).backward()
            [first] = torch.autograd.grad(d, twice[1], create_graph=True)
            second = torch.autograd.grad(first.square().sum(), twice)
            return to_cpu([retained.grad, leaves[1].grad, torch.autograd.grad(c, asked), second])
        torch.testing.assert_close(gradients("ort"), gradients("cpu"))
    """)
    assert int(printed.split()[0]) == 4 * 3 * PRODUCT


def test_a_compiled_call_refuses_to_give_part_of_the_logits_gradient():
    function, where = on("compiled", plain)
    leaves, labels = operands(where)
    loss, logits = function(*leaves, labels)
    with pytest.raises(RuntimeError, match="stays inside the graph"):
        torch.autograd.grad(loss + logits.sum(), logits)


@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_transformers_train_unchanged(family, compiled):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    config = hf.AutoConfig.for_model(
        family, vocab_size=WORDS, use_cache=False, **sizes, **(more if family == "gemma2" else {})
    )
    theirs, ids = hf.AutoModelForCausalLM.from_config(config).eval(), torch.randint(WORDS, (64, 16))
    ours = copy.deepcopy(theirs).to(CPU)
    torch.compiler.reset()
    run = torch.compile(ours, backend="ort") if compiled else ours
    with torch_ort.explain() as report:
        outputs = run(input_ids=ids.to(CPU), labels=ids.to(CPU)), theirs(input_ids=ids, labels=ids)
        for each in outputs:
            each.loss.backward()
        torch.ort.synchronize(CPU)
    assert_close([x.grad.cpu() for x in ours.parameters()], [x.grad for x in theirs.parameters()])
    assert count("library_flops") < 3.5 * PRODUCT
    assert max(x.bytes for graph in report.graphs for x in graph.buffers) <= 4 * ROWS * WORDS / 2
    assert_close(outputs[0].logits.cpu(), outputs[1].logits)
    assert count("fallbacks") == {}


@pytest.mark.parametrize("where", ["ort", "cpu"])
def test_the_logits_of_a_large_vocabulary_are_never_whole(where):
    printed = run_python(
        f"""
        import resource, torch, torch.nn.functional as F, torch_ort.eager
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        def forward(x, labels):
            logits = head(x)
            return F.cross_entropy(logits.float(), labels), logits
        head = torch.nn.Linear(64, 60000).to("{where}")
        run = forward if "{where}" == "ort" else torch.compile(forward, backend="ort")
        x, labels = torch.randn(4096, 64).to("{where}"), torch.randint(60000, (4096,)).to("{where}")
        optimizer, before = torch.optim.SGD(head.parameters(), 0.1), peak()
        for _ in range(2):
            loss, logits = run(x, labels)
            loss.backward()
            optimizer.step()
        print((peak() - before) / logits.nbytes)
        """,
        TORCH_ORT_EXECUTOR="cpu",
    )
    assert float(printed) < 0.75  # eager PyTorch holds three times the logits


@pytest.mark.parametrize("autocast", [False, True])
def test_gpt2s_gelu_is_one_op_that_saves_only_its_input(autocast):
    activation, saved = hf.activations.NewGELUActivation(), []
    x = torch.randn(64).to(torch.bfloat16 if autocast else torch.float32)
    with (
        torch.autocast("ort", torch.bfloat16, enabled=autocast),
        torch.autograd.graph.saved_tensors_hooks(saved.append, id),
    ):
        actual = activation(x.to(CPU).requires_grad_())
    assert_close(actual.detach().cpu(), activation(x.float()).to(x.dtype).float())
    assert len(saved) == 1


def test_the_budget_of_gpt2_at_full_size():
    printed = run_python(
        """
        import torch, torch_ort.eager
        from benchmark.workloads import WORKLOADS, Setup
        torch_ort.set_device(0, "cuda-host", {"run": "dry"})
        step = WORKLOADS["gpt2_train"].build(Setup("ort", "full", half=True))
        step.run()
        torch_ort.reset_stats()
        before = torch.ops.torch_ort.dry_totals()["library_nanoseconds"]
        with torch_ort.explain() as report:
            step.run()
        own = [[x for x in graph.buffers if x.role == "intermediate"] for graph in report.graphs]
        scratch = max(
            sum(y.bytes for y in each if y.first_step <= x.first_step <= y.last_step)
            for each in own for x in each
        )
        stats, totals = torch_ort.stats(), torch.ops.torch_ort.dry_totals()
        floors = stats["library_bytes"] / 3350, stats["library_flops"] / 989e3
        print(max(floors) < totals["library_nanoseconds"] - before < sum(floors))
        print(stats["kernel_bytes"], torch.ort.max_memory_allocated() + scratch)
    """,
        PYTHONPATH=str(Path(__file__).parents[2] / "tools")
        + os.pathsep
        + os.environ.get("PYTHONPATH", ""),
    )
    floor_is_a_sum, moved, peak = printed.split()
    assert (floor_is_a_sum, int(moved) < 20e9, int(peak) < 6e9) == ("True", True, True), printed
