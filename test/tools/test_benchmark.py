"""The benchmark must not let a wrong answer through, or flatter a result."""

import dataclasses
import functools
import itertools
import signal
import sys
import time

import pytest
import torch
import transformers as hf
from benchmark import cache, dry, entries, report, results
from benchmark.answers import Reference
from benchmark.baseline import compute
from benchmark.chart import draw_chart
from benchmark.checking import Check, judge
from benchmark.contenders import CPU, DRY, EMULATED, GPU, LABELS, OTHER_SIDES
from benchmark.generation import TransformersGenerator
from benchmark.job import Failure, Job
from benchmark.measure import Entry, measure
from benchmark.peaks import peak_rate
from benchmark.race import Race
from benchmark.record import Absence, Laps, Record
from benchmark.results import Row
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
    verdict = judge(reference, Check("tabular_train", "eager", "float32"), EMULATED)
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


def row_of(name, precision="float32", **outcomes):
    """An outcome is a step's seconds, those with an error, or what became of the contender."""

    def outcome(contender, given):
        if given in ("failed", "timed out"):
            return Failure(given, "its log")
        if isinstance(given, str):
            return Absence(given)
        step, error = given if isinstance(given, tuple) else (given, None)
        return Record(name, precision, contender, Laps([step] * 3, {}), 0, 0, error=error)

    return Row(name, precision, {key: outcome(key, each) for key, each in outcomes.items()})


def cells(table):
    lines = [line for line in table.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_means_leave_out_what_would_flatter():
    rows = [
        row_of("add_div_argmax", eager=100, device=1, compile=1, inductor=1),
        row_of("bert_infer", eager=8, device=1, compile=2, inductor=4, onnx=0.5),
        row_of("vit_infer", eager=8, device=4, compile=1, inductor="timed out"),
        row_of("lstm_train", eager=4, device=8, compile=1, inductor=4),
        row_of("tabular_train", eager=4, device=2, compile=4, inductor="failed"),
    ]
    assert ["; ".join(line[2:]) for line in cells(report.headline(rows))] == [
        "2.00 (0.50); 0.50 to 8.00; 1 of 2; ; 1.00 (0.50); ; 4.00 (2.00); 2.00, 1 of 2 rows",
        "1.00 (0.50); 0.50 to 2.00; 1 of 2; ; 1.00 (0.50); ; 1.00 (0.50); peer failed",
    ]
    lines = cells(report.against_the_best(rows))
    assert lines[3][5].startswith('"ort" device')  # backend="ort" left the LSTM to eager PyTorch
    assert cells(report.against_pytorch(rows))[2][2:] == ["", "2.00", "peer timed out"]
    ratios = [line[2] for line in lines]
    assert ratios == ["1.00", "0.50", "8.00 without Inductor", "0.50", "2.00 without Inductor"]


@pytest.mark.parametrize("error", [0.9, float("nan"), float("inf")])
def test_a_wrong_answer_is_never_the_best(error):
    right = {"onnx": (0.004, 0.1), "device": (0.008, 0.03)}
    row = row_of("minilm_query", "int8", openvino=(0.001, error), compile=(0.001, error), **right)
    [line] = cells(report.against_the_best([row]))
    assert line[2] == "0.50 without OpenVINO"
    assert line[5:8] == ['"ort" device, 8.00', "ONNX Runtime, 4.00", "3.0% / 10.0%"]
    assert report.steps([row]).count("(wrong)") == 2


def test_a_model_that_amplifies_rounding_does_not_disqualify_a_peer():
    [baseline] = compute("bert_infer", "tiny", ["float32", "bfloat16", "int8"])
    assert 0 < baseline.noise["float32"] < 1e-5 < baseline.noise["bfloat16"] < 0.05
    row = row_of("bert_infer", onnx=(1, 0.008))
    assert row.fault("onnx") == "wrong"
    assert dataclasses.replace(row, noise=0.01).fault("onnx") is None


def test_what_is_absent_is_shown():
    absent = {"device": "missing", "openvino": "not installed"}
    row = row_of("resnet18_image", "int8", onnx=1, load_onnx=4, **absent)
    assert cells(report.against_the_best([row]))[0][2:5] == ["0.25", "", "missing"]
    assert cells(report.headline([row]))[0][6] == "missing"
    assert "The best peer is without OpenVINO (not installed)." in report.summary([row])


@pytest.mark.parametrize(
    ("name", "precision", "shares"),
    [
        ("smollm_prompt", "bfloat16", "40% / 80% of BF16"),
        ("smollm_decode", "bfloat16", "40% / 80% of memory"),
        ("smollm_decode", "int4", "10% / 20% of memory"),
        ("llama_chat", "float32", ""),  # its steps differ, so there is no one count
    ],
)
def test_the_share_is_of_the_peak_that_bounds_the_row(name, precision, shares):
    row = dataclasses.replace(row_of(name, precision, eager=1, device=2), flops=8, peak=10)
    assert cells(report.against_the_best([row]))[0][-1] == shares


def test_saved_runs_give_the_same_report_and_a_later_row_replaces_an_earlier(tmp_path):
    stale = row_of("minilm_query", "int8", onnx=0.1, device=9)
    rows = [
        row_of("minilm_query", "int8", onnx=(1, 0.1), openvino="failed", device=(4, 0.2)),
        row_of("resnet18_image", "int8", onnx=1, device="missing"),
    ]
    results.save(tmp_path / "run.json", "a machine", [stale, *rows])
    machine, loaded = results.load(tmp_path / "run.json")
    assert (machine, report.summary(loaded)) == ("a machine", report.summary(rows))
    draw_chart(loaded, tmp_path / "speed.svg")
    drawn = (tmp_path / "speed.svg").read_text()
    assert drawn.count(">0.25<") >= 2 and drawn.count(">missing<") == 2


@pytest.mark.parametrize(
    ("name", "precision", "machine", "expected"),
    [
        ("minilm_query", "float32", CPU, "eager inductor zentorch onnx openvino compile device"),
        ("minilm_query", "bfloat16", CPU, "eager inductor zentorch openvino compile device"),
        ("minilm_query", "int4", CPU, "onnx openvino compile load_onnx device"),
        ("smollm_decode", "float32", CPU, "eager llama.cpp device"),
        ("bert_train", "bfloat16", CPU, "eager inductor compile device"),
        ("bert_infer", "bfloat16", GPU, "eager inductor inductor-graphs compile device"),
    ],
)
def test_who_is_raced_by_default(name, precision, machine, expected):
    entered = [each for each in LABELS if entries.enters(each, name, precision, machine)]
    quick = [each for each in entered if not entries.is_slow_to_race(each, name, precision)]
    assert quick == [*expected.split(), "jit"]


@pytest.mark.parametrize(
    ("pytorch", "zentorch", "expected"),
    [
        ("2.11.0+cu130", "2.11.0.3", None),
        ("2.11.0", None, Absence("not installed")),
        ("2.11.0", "2.14.0.1", Absence("no build for this PyTorch")),
        ("9.0.0", None, Absence("no build for this PyTorch")),
    ],
)
def test_zentorch_needs_a_build_for_this_pytorch(pytorch, zentorch, expected, monkeypatch):
    monkeypatch.setattr(torch, "__version__", pytorch)
    monkeypatch.setattr(entries, "installed", {"zentorch": zentorch}.get)
    assert entries.absence("zentorch", "bert_infer", "float32") == expected


def test_a_row_with_no_one_to_start_is_still_reported(monkeypatch):
    monkeypatch.setattr(entries, "installed", lambda _: None)
    race = Race(CPU, 1, 60)
    [row] = race.run(["resnet18_image"], ["openvino", "eager"], ["int8", "int4"])
    assert row.outcomes == {"openvino": Absence("not installed"), "eager": Absence("missing")}


def test_a_cached_file_is_made_again_only_for_another_key(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDER", tmp_path)
    count = itertools.count()

    def made_for(weight, fails=False):
        def write(path):
            path.write_text(str(next(count)))
            if fails:
                raise OSError("half written")

        return cache.cached("file", write, ["torch"], cache.fingerprint([weight])).read_text()

    ones = torch.ones(2, 2)
    with pytest.raises(OSError, match="half written"):
        made_for(ones, fails=True)
    assert [made_for(x) for x in (ones, ones + 1, ones.clone(), ones.flatten())] == list("1213")
    monkeypatch.setattr(cache, "version", lambda _: "newer")
    assert made_for(ones) == "4"


@pytest.mark.parametrize("name", ["bert_infer", "bert_ragged"])
def test_the_error_is_against_float32_on_the_same_inputs(name):
    [baseline] = compute(name, "tiny")
    tiny = dataclasses.replace(CPU, size="tiny")
    errors = []
    for precision in ("float32", "bfloat16"):
        *_, record = measure(Entry(name, precision, "eager"), tiny, 1e-3, baseline, False)
        errors.append(record.error)
    assert errors[0] < 1e-6 and 1e-3 < errors[1] < 0.05


def test_the_count_of_arithmetic_has_attention_and_grouped_convolutions_right():
    [bert] = compute("bert_infer", "tiny")
    layer = 128 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * 128 * 128 * 16
    assert bert.flops == 2 * (6 * layer + 16 * 16)
    # Twice the images, and two gradients for each product but the first convolution.
    [forward], [training] = (compute(f"efficientnet_{x}", "tiny") for x in ("infer", "train"))
    assert training.flops == 2 * 3 * forward.flops - 2 * 4 * 16 * 16 * 8 * 27


def test_decoding_from_the_kept_prompt_is_the_same_as_reading_it_again():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)).eval()
    generator, prompt, reply = TransformersGenerator(model), [5, 6, 7, 8], [9, 2, 11]
    tokens = generator.generate(prompt, 0, 3)
    fed = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: fed.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    assert torch.equal(generator.generate(prompt, 3, 3), tokens) and fed == [1, 1, 1]
    expected = model(input_ids=torch.tensor([prompt + reply])).logits[0, 3:-1]
    torch.testing.assert_close(generator.logits(prompt, 3, reply), expected)


def test_the_peaks_compile_and_run(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDER", tmp_path)
    assert peak_rate("FMA") > 0 and peak_rate("memory") > 0
    monkeypatch.setenv("PATH", "")
    assert peak_rate("FMA") is None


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
        rows = Race(machine, 2, 600, cold=False).run(["bert_ragged", "resnet_infer"], ["device"])
        return {row.workload: row for row in rows}

    real, estimated = race(EMULATED), race(dataclasses.replace(DRY, size="tiny"))
    names = "graphs_run", "kernel_launches", "kernel_bytes", "library_calls", "library_flops"
    for workload, name in itertools.product(real, names):
        counts = (
            each[workload].outcomes["device"].laps.counters[name] for each in (real, estimated)
        )
        assert len(set(counts)) == 1, (workload, name)
    new, seen = (
        getattr(estimated["bert_ragged"].outcomes["device"], x) for x in ("laps", "repeated")
    )
    # At a new size, only a graph without library calls is replayed.
    assert 0 < new.counters["launches_issued"] < new.counters["kernel_launches"]
    assert seen.counters["graphs_lowered"] == 0
    steady = estimated["resnet_infer"].outcomes["device"].laps
    assert (steady.counters["graphs_replayed"], steady.counters["launches_issued"]) == (1, 0)
    assert dry.host_seconds(steady) == pytest.approx(steady.step + 10e-6)
    assert dry.estimates(estimated.values()).startswith("An estimate")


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
