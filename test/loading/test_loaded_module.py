"""What `load_onnx` returns, as a module among others."""

import copy
import io
from pathlib import Path
from urllib.parse import unquote

import onnx
import pytest
import torch
import torch.nn.functional as F
from support import count, to_cpu
from support.loading import ORT, answers, model_of
from support.training import batch, network, train, trainer_of
from torch import randn, tensor
from torch.testing import assert_close

import torch_ort
from torch_ort._writing import model as written
from torch_ort.training import ORTTrainer, optim

ODD = "w'\"]\n) #"
ESCAPED = "w%27%22]%0A) #"


def classifier():
    body = """
        h = Gemm<transB=1>(x, w, b) r = Relu(h) s = Shape(x) n = Gather(s, zero) k = Cast<to=1>(n)
        m = MatMul(r, v) picked = Gather<axis=1>(m, order) logits = Div(picked, k)"""
    weights = {"w": randn(8, 6), "b": randn(8), "v": randn(8, 70), "zero": tensor(0)}
    signature = "(float[n, 6] x) => (float[n, 70] logits)"
    model = model_of(signature, body, order=torch.randperm(70), **weights)
    for old, new in {"w": "layers.0.weight", "b": "layers.0.bias", "v": ODD}.items():
        for node in model.graph.node:
            node.input[:] = [new if name == old else name for name in node.input]
        next(x for x in model.graph.initializer if x.name == old).name = new
    model.metadata_props.add(key="labels", value="many")
    return model


def by_hand(model):
    *weights, order = (
        tensor(onnx.numpy_helper.to_array(x))
        for name in ("layers.0.weight", "layers.0.bias", ODD, "order")
        for x in model.graph.initializer
        if x.name == name
    )
    w, b, v = (x.requires_grad_() for x in weights)
    return weights, lambda x: (F.linear(x, w, b).relu() @ v)[:, order] / len(x)


def losses(function, parameters, device="cpu"):
    optimizer, found = torch.optim.RMSprop(parameters, 1e-3), []
    for step, size in enumerate((8, 8, 5, 3)):
        x, labels = (each.to(device) for each in batch(step, size))
        loss = F.cross_entropy(function(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def test_inputs_go_by_position_or_name_and_outputs_come_in_order():
    model = model_of(
        "(float[n] a, float[n] other) => (float[n] d, float[n] s)",
        "s = Add(a, other) d = Sub(a, other)",
    )
    module, a, b = torch_ort.load_onnx(model), randn(3), randn(3)
    assert (module.input_names, module.output_names) == (["a", "other"], ["d", "s"])
    for outputs in module(a, b), module(a, other=b), module(other=b, a=a):
        assert type(outputs) is tuple
        assert_close(outputs, (a - b, a + b))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: m(), TypeError, "needs the input 'x'"),
        (lambda m, x: m(x, x), TypeError, "got 2 by position"),
        (lambda m, x: m(x, x=x), TypeError, "'x', but got it twice"),
        (lambda m, x: m(z=x), TypeError, r"'z', but its inputs are \['x'\]"),
        (lambda m, x: m(x.numpy()), TypeError, "'x' must be a tensor"),
        (lambda m, x: m(x.long()), TypeError, "must be of torch.float32, not of torch.int64"),
        (lambda m, x: m(x.t()), ValueError, r"the shape \[any, 6\], not \[6, 2\]"),
    ],
)
def test_a_bad_call_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch_ort.load_onnx(classifier()), randn(2, 6))


@pytest.mark.parametrize("compiles", [False, True])
def test_it_trains_on_the_device_as_the_same_formula_does(device, compiles):
    model = classifier()
    weights, formula = by_hand(model)
    module = torch_ort.load_onnx(model).to(device)
    torch._dynamo.reset()
    run = torch.compile(module, backend="ort", fullgraph=True) if compiles else module
    assert losses(run, module.parameters(), device) == pytest.approx(losses(formula, weights), 1e-4)
    assert count("graphs_run") > 0 and count("fallbacks") == {}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_compiles_once_for_all_sizes(where):
    model = classifier()
    module, graphs = torch_ort.load_onnx(model).to(where), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch_ort.compiler.compile_graph(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for x in randn(3, 6), randn(9, 6), randn(4, 6):
            assert_close(compiled(x=x.to(where)).cpu(), answers(model, x), atol=1e-4, rtol=1e-4)
    runs = 3 if where == "cpu" else 6  # on a GPU, the checks run ahead as a graph of their own
    assert (len(graphs), count("graphs_run"), count("fallbacks")) == (1, runs, {})


def test_two_compiled_files_are_told_apart():
    x = randn(2)
    for op, function in ("Sin", torch.sin), ("Cos", torch.cos):
        module = torch_ort.load_onnx(model_of("(float[2] x) => (float[2] y)", f"y = {op}(x)"))
        assert_close(torch.compile(module, backend="ort")(x), function(x))


def test_its_state_is_the_files_weights():
    module, other, x = (
        torch_ort.load_onnx(classifier()),
        torch_ort.load_onnx(classifier()),
        randn(2, 6),
    )
    assert set(module.state_dict()) == {"layers.0.weight", "layers.0.bias", ESCAPED}
    other.load_state_dict(module.state_dict())
    assert torch.equal(
        other.get_parameter("layers.0.weight"), module.get_parameter("layers.0.weight")
    )
    zeros = {name: torch.zeros_like(p) for name, p in module.named_parameters()}
    assert not torch.func.functional_call(module, zeros, (x,)).any()


def test_a_copy_has_weights_of_its_own():
    module, x, file = torch_ort.load_onnx(classifier()), randn(2, 6), io.BytesIO()
    expected = module(x)
    torch.save(module, file)
    twins = copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    module.get_parameter(ESCAPED).data.zero_()
    for twin in twins:
        assert_close(to_cpu(twin.to(ORT)(x.to(ORT))), expected, atol=1e-4, rtol=1e-4)


def test_a_module_that_the_first_release_pickled_opens():
    """It was trained for a step, and saved with its optimizer, an input and the answer."""
    saved = torch.load(Path(__file__).parents[1] / "data/loaded_module.pt", weights_only=False)
    module, x = saved["module"], saved["x"]
    assert_close(module.state_dict(), saved["state"], rtol=0, atol=0)
    assert_close(module(x), saved["y"])
    assert not module.training and not module.b.requires_grad and module.labels == ["no", "yes"]
    module(x).sum().backward()
    saved["optimizer"].step()
    assert not torch.equal(module.dense.weight, saved["state"]["dense.weight"])
    assert_close(to_cpu(copy.deepcopy(module).to(ORT)(x.to(ORT))), module(x))


@pytest.mark.parametrize("compiles", [False, True])
def test_dropout_and_statistics_follow_the_modules_mode(compiles):
    body = "h, m, v = BatchNormalization<training_mode=1>(x, g, b, mean, var) y = Dropout(h, p, on)"
    ones, zeros = torch.ones(2), torch.zeros(2)
    weights = {
        "g": ones,
        "b": zeros,
        "mean": zeros,
        "var": ones,
        "p": tensor(0.5),
        "on": tensor(True),
    }
    module = torch_ort.load_onnx(model_of("(float[n, 2] x) => (float[n, 2] y)", body, **weights))
    run, x = torch.compile(module, backend="ort") if compiles else module, randn(50, 2) + 3
    assert 20 < (run(x) == 0).sum() < 80
    mean, variance = 0.1 * x.mean(0), 0.9 + 0.1 * x.var(0, correction=0)
    module.eval()
    assert_close(run(x), (x - mean) / (variance + 1e-5).sqrt())
    assert_close(dict(module.named_buffers()), {"mean": mean, "var": variance})


def test_a_model_that_was_not_changed_is_saved_as_it_was():
    model = classifier()
    before = copy.deepcopy(model)
    assert torch_ort.load_onnx(model).to_onnx() == before == model


@pytest.mark.parametrize("external_data", [None, True])
def test_it_is_saved_with_its_new_weights(external_data, tmp_path):
    model, path, x = classifier(), tmp_path / "model.onnx", randn(3, 6)
    module = torch_ort.load_onnx(model).to(ORT)
    for _ in range(2):
        losses(module, module.parameters(), ORT)
        module.save_onnx(path, external_data)
    names = {each.name for each in tmp_path.iterdir()}
    assert names == {"model.onnx", "model.onnx.data" if external_data else "model.onnx"}
    onnx.checker.check_model(path, full_check=True)
    saved = onnx.load(path)
    assert (saved.graph.input, saved.graph.output) == (model.graph.input, model.graph.output)
    assert (saved.graph.node, saved.metadata_props) == (model.graph.node, model.metadata_props)
    expected = to_cpu(module(x.to(ORT)))
    assert (expected - answers(model, x)).abs().max() > 0.01
    for actual in answers(path, x), torch_ort.load_onnx(path)(x):
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_weights_that_one_file_cannot_hold_go_beside_it(tmp_path, monkeypatch):
    module = torch_ort.load_onnx(classifier())
    monkeypatch.setattr(written, "PROTOBUF_LIMIT", 2000)
    module.save_onnx(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").stat().st_size == 8 * 70 * 4


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("kind", ["INT4", "UINT16", "BFLOAT16", "FLOAT8E4M3FNUZ", "FLOAT4E2M1"])
def test_a_tensor_of_any_type_is_saved_in_its_own_place(kind, external_data, tmp_path):
    body = """
        y = If(on) <then_branch = a () => (float[n] r) { r = Cast<to=1>(w) },
                    else_branch = b () => (float[n] r) { r = Cast<to=1>(c) }>"""
    model, path = model_of("(bool on) => (float[n] y)", body), tmp_path / "model.onnx"
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(kind))
    first, second = (torch.randint(5, [3001]).float() for _ in range(2))
    w, c = (onnx.numpy_helper.from_array(x.numpy().astype(dtype), "w") for x in (first, second))
    then, otherwise = (x.g for x in model.graph.node[0].attribute)
    then.initializer.append(w)
    otherwise.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=c))
    torch_ort.load_onnx(model).to(ORT).save_onnx(path, external_data)
    assert (path.stat().st_size < 1000) == external_data
    saved = torch_ort.load_onnx(path)
    assert_close((saved(tensor(True)), saved(tensor(False))), (first, second))
    assert saved.to_onnx() == model


def test_a_save_that_fails_leaves_the_old_files(tmp_path):
    module, path = torch_ort.load_onnx(classifier()), tmp_path / "model.onnx"
    module.save_onnx(path, external_data=True)
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    module.get_parameter(ESCAPED).data = torch.ones(500)
    with pytest.raises(ValueError, match=r"the shape \[500\], but the model needs \[8, 70\]"):
        module.save_onnx(path, external_data=True)
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before


@pytest.mark.parametrize("loads", [False, True])
def test_the_trainer_saves_the_files_own_form(loads, tmp_path):
    model, path, (x, labels) = classifier(), tmp_path / "model.onnx", batch(0)
    trainer = trainer_of(torch_ort.load_onnx(model) if loads else model)
    train(trainer, range(2))
    trainer.save_as_onnx(path, as_loaded=True)
    assert onnx.load(path).graph.output == model.graph.output
    assert_close(answers(path, x), trainer.eval_step(x, labels)[1].cpu(), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="was given an ONNX model"):
        trainer_of(network()).save_as_onnx(path, as_loaded=True)


def test_a_loaded_module_exports(tmp_path):
    model, path, x = classifier(), tmp_path / "model.onnx", randn(3, 6)
    torch_ort.export(torch.nn.Sequential(torch_ort.load_onnx(model), torch.nn.Tanh()), (x,), path)
    assert_close(answers(path, x), answers(model, x).tanh(), atol=1e-4, rtol=1e-4)


def test_any_name_makes_a_parameter_that_pytorch_can_find():
    names = ["a", "a.b", ".c", "d..e", "training", "f.type", "in.forward", "g%2Eh", "onnx::Mul_7"]
    model = model_of("(float[2] x) => (float[2] y)", "y = Sum(x)", **dict.fromkeys(names, randn(2)))
    model.graph.node[0].input.extend(names)
    module, x = torch_ort.load_onnx(model).eval(), randn(2)
    assert sorted(unquote(name) for name in module.state_dict()) == sorted(names)
    assert all(module.get_parameter(name) is p for name, p in module.named_parameters())
    module.load_state_dict(module.state_dict())
    assert_close(torch.export.export(module, (x,)).module()(x), answers(model, x))
    description = {"inputs": [("x", [2])], "outputs": [("y", [2], True)]}
    trainer = ORTTrainer(model, description, optim.SGDConfig(), options={"device": {"id": ORT}})
    assert list(trainer.state_dict(pytorch_format=True)) == names


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", randn(2, 1, 1))

    def forward(self, x):
        return x * self.table + torch.linspace(0, 1, x.size(-1))


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.Upsample(scale_factor=1.5, mode="bilinear"),
        torch.nn.AdaptiveAvgPool2d(3),
        torch.nn.LayerNorm(5, elementwise_affine=False),
        torch.nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
        Scaled(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_an_exported_model_trains_what_pytorch_trains(path, layer):
    model, x = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), layer).eval(), randn(4, 2, 5, 5)
    torch_ort.export(model, x, path, {0: [0]})
    torch_ort.load_onnx(path).save_onnx(path)
    loaded = torch_ort.load_onnx(path)
    for each in (model, loaded):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        each(x).sin().mean().backward()
        optimizer.step()
    assert_close(loaded(x), model(x), atol=1e-5, rtol=1e-4)


def test_statistics_that_are_computed_or_repeated():
    weights = {"w": randn(2), "mean": randn(1), "signed": torch.rand(2) + 1, "two": tensor([2])}
    body = "m = Tile(mean, two) v = Abs(signed) y = BatchNormalization(x, w, w, m, v)"
    model, x = model_of("(float[3, 2, 4] x) => (y)", body, **weights), randn(3, 2, 4)
    module = torch_ort.load_onnx(model)
    assert [name for name, _ in module.named_buffers()] == ["mean"]
    assert_close(module(x), answers(model, x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("device", ["cpu", ORT])
def test_a_write_to_a_result_leaves_the_model_as_it_was(device, mode):
    weights = {"w": randn(2, 3), "table": torch.arange(100), "small": tensor([1, 2])}
    body = "a = Identity(w) b = Flatten<axis = 0>(w) c = Identity(table) d = Identity(small)"
    model = model_of("(float[1] x) => (a, b, c, d)", body, **weights)
    module, x = torch_ort.load_onnx(model).to(device), randn(1)
    with mode():
        for _ in range(4):  # the later calls are replayed
            results = module(x.to(device))
            assert_close(to_cpu(results), answers(model, x))
            for each in results:
                each.add_(1)
