"""The benchmark must not let a wrong answer through, or flatter a result."""

import dataclasses
import functools
import itertools
import signal
import sys
import time

import pytest
import torch
from benchmark import dry, report
from benchmark.answers import Reference
from benchmark.checking import Check, judge
from benchmark.contenders import DRY, EMULATED, OTHER_SIDES
from benchmark.job import Failure, Job
from benchmark.race import Race
from benchmark.record import Laps, Record
from benchmark.workloads import WORKLOADS, Setup
from support import run_python
from torch.optim.optimizer import register_optimizer_step_post_hook


def faults_with(wrap, name, half=False):
    eager = Setup("cpu", "tiny", half=half)
    return Reference(WORKLOADS[name], eager).compare(dataclasses.replace(eager, wrap=wrap)).wrong


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
def test_a_zeroed_gradient_fails_the_check(half):
    def wrap(model):
        model.bert.encoder.layer[1].output.dense.weight.register_hook(torch.zeros_like)
        return model

    wrong = [fault.partition(" is off")[0] for fault in faults_with(wrap, "bert_train", half)]
    name = "bert.encoder.layer.1.output.dense.weight"
    assert wrong == [f"step {step}, gradient of {name}" for step in (0, 7)]


def test_a_stale_gradient_fails_the_check():
    def wrap(model):
        earlier = []

        def lagging(gradient):
            earlier.append(gradient)
            return earlier[-2:][0]

        model[0].weight.register_hook(lagging)
        return model

    [fault] = faults_with(wrap, "tabular_train")
    assert fault.startswith("step 7, gradient of 0.weight is off")


@pytest.mark.parametrize("name", ["bert_train", "resnet_train"])
def test_an_optimizer_that_does_nothing_fails_the_check(name):
    def wrap(model):
        def undo(*_):
            hook.remove()
            model.load_state_dict(start)

        def note(*_):
            nonlocal start, hook
            start = {name: x.clone() for name, x in model.state_dict().items()}
            hook = register_optimizer_step_post_hook(undo)

        start = hook = None
        model.register_forward_hook(note)
        return model

    wrong = faults_with(wrap, name)
    assert len(wrong) > 20 and all("update of" in fault for fault in wrong)


def test_an_optimizer_without_its_weight_decay_fails_the_check(monkeypatch):
    real = sys.modules["torch.optim.adam"].adam
    models = []

    def adam(weights, *lists, weight_decay, **settings):
        is_faulty = models and weights[0] is next(models[0].parameters())
        real(weights, *lists, weight_decay=0 if is_faulty else weight_decay, **settings)

    monkeypatch.setattr(sys.modules["torch.optim.adam"], "adam", adam)
    wrong = faults_with(lambda model: models.append(model) or model, "bert_train")
    assert len(wrong) > 20 and all("update of" in fault for fault in wrong)


def test_wrong_running_statistics_fail_the_check():
    def wrap(model):
        model.bn1.momentum = 0.2
        return model

    wrong = [fault.partition(" is off")[0] for fault in faults_with(wrap, "resnet_train")]
    names = "bn1.running_mean", "bn1.running_var"
    assert wrong == [f"step {step}, buffer {name}" for step in (0, 7) for name in names]


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["add_div_argmax", "bert_infer", "resnet_infer", "vit_infer"])
def test_a_stale_input_fails_the_check(name, half):
    """It comes late, as a fault of a replay would."""

    def wrap(model):
        calls = []

        def run(*inputs):
            calls.append(inputs)
            return model(*calls[min(len(calls) - 1, 10)])

        return run

    [fault] = faults_with(wrap, name, half)
    assert fault.startswith("step 11, answer is off")


@pytest.mark.parametrize("value", [0.1, float("nan")])
def test_one_wrong_element_fails_the_check(value):
    def wrap(model):
        return lambda x: model(x).index_add(1, torch.tensor([999]), torch.tensor([[value]]))

    assert len(faults_with(wrap, "resnet_infer")) == 12


def test_a_right_answer_by_fallback_fails_the_check():
    def falling_back(setup):
        torch.linalg.matrix_exp(torch.ones(2, 2, device="ort:1"))
        return WORKLOADS["tabular_train"].builder(setup)

    workload = dataclasses.replace(WORKLOADS["tabular_train"], builder=falling_back)
    reference = Reference(workload, Setup("cpu", "tiny"))
    verdict = judge(reference, Check("tabular_train", "eager", False), EMULATED)
    assert not verdict.passed and "fell back: {'aten::linalg_matrix_exp': 1}" in verdict.detail


def test_a_job_that_dies_or_hangs_says_so():
    dying = Job(functools.partial(map, signal.raise_signal, [signal.SIGURG, signal.SIGSEGV]))
    hanging = Job(functools.partial(map, time.sleep, [600]))
    assert dying.receive(120) is None
    dying.resume()
    with pytest.raises(Failure, match=r"(?s)failed.*Segmentation fault.*status -11"):
        dying.receive(120)
    with pytest.raises(Failure, match="timed out"):
        hanging.receive(0.1)
    dying.close()
    hanging.close()


def test_the_means_leave_out_what_would_flatter():
    def row(name, **steps):
        return name, {
            contender: Record(name, contender, Laps([step] * 3, {}), 0, 0)
            if isinstance(step, int)
            else Failure(step, "")
            for contender, step in steps.items()
        }

    results = [
        row("add_div_argmax", eager=100, device=1, compile=1, inductor=1),
        row("bert_infer", eager=8, device=1, compile=2, inductor=4, onnx=1),
        row("vit_infer", eager=8, device=4, compile=16, inductor="timed out"),
        row("lstm_train", eager=4, device=8, compile=1, inductor=4),
        row("tabular_train", eager=4, device=2, compile=4, inductor="failed"),
    ]
    assert report.speeds(dict(results)).splitlines()[-8:] == [
        "| bert_infer | 8.00 | 4.00 | 2.00 | 1.00 | 0.50 |",
        "| vit_infer | 2.00 | 0.50 | peer timed out | 2.00 without Inductor | "
        "0.50 without Inductor |",
        "| lstm_train | 0.50 | in eager | in eager | 0.50 | in eager |",
        "| tabular_train | 2.00 | 1.00 | peer failed | 2.00 without Inductor | "
        "1.00 without Inductor |",
        "| **inference** | 4.00 (2) | 1.41 (2) | 2.00 (1) | 1.41 (2) | 0.50 (2) |",
        "| without its best row | 2.00 (1) | 0.50 (1) |  | 1.00 (1) | 0.50 (1) |",
        "| **training** | 1.00 (2) | 1.00 (1) |  | 1.00 (2) | 1.00 (1) |",
        "| without its best row | 0.50 (1) |  |  | 0.50 (1) |  |",
    ]


def test_a_dry_run_keeps_integers_real_and_computes_no_product():
    program = """
        import torch, torch_ort.eager
        torch_ort.set_device(0, "cuda-host", {"run": "dry"})
        mask, x = (torch.arange(6) < 4).to("ort"), torch.ones(512, 512).to("ort")
        positions, product = mask.cumsum(0) - 1, x @ x
        torch.ort.synchronize()
        positions.add_(10)
        print(positions.tolist(), mask.all().item(), (x.sum() > 9).item(), product.sum().item())
        print(torch_ort.stats()["library_flops"], torch_ort.stats()["library_bytes"] >> 20)
    """
    assert run_python(program) == f"[10, 11, 12, 13, 13, 13] False True 0.0\n{2 * 512**3} 3\n"


def test_a_dry_run_takes_the_steps_of_a_real_one():
    def race(machine):
        return dict(
            Race(machine, 2, 600, cold=False).run(["bert_ragged", "resnet_infer"], ["device"])
        )

    real, estimated = race(EMULATED), race(dataclasses.replace(DRY, size="tiny"))
    names = "graphs_run", "kernel_launches", "kernel_bytes", "library_calls", "library_flops"
    for workload, name in itertools.product(real, names):
        counts = (each[workload]["device"].laps.counters[name] for each in (real, estimated))
        assert len(set(counts)) == 1, (workload, name)
    new, seen = (getattr(estimated["bert_ragged"]["device"], x) for x in ("laps", "repeated"))
    # At a new size, only a graph without library calls is replayed.
    assert 0 < new.counters["launches_issued"] < new.counters["kernel_launches"]
    assert seen.counters["graphs_lowered"] == 0
    steady = estimated["resnet_infer"]["device"].laps
    assert (steady.counters["graphs_replayed"], steady.counters["launches_issued"]) == (1, 0)
    assert dry.host_seconds(steady) == pytest.approx(steady.step + 10e-6)
    assert dry.estimates(estimated).startswith("An estimate")


def test_every_other_side_is_an_option_of_the_executor():
    printed = run_python(f"""
        import torch_ort.eager
        for side in {list(OTHER_SIDES)}:
            torch_ort.set_device(0, "cuda-host", dict([side.split("=")]))
            print(side)
    """)
    assert printed.split() == list(OTHER_SIDES)
    for workloads in OTHER_SIDES.values():
        assert set(workloads) <= set(WORKLOADS)
