import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from onnx import numpy_helper
from torch.testing import assert_close

import torch_ort
from torch_ort._writing import model as written
from torch_ort.training import (
    GraphTransformerConfiguration,
    LogLevel,
    OrtModuleGraphBuilder,
    OrtModuleGraphBuilderConfiguration,
)


def model_of(signature, body, opset=20, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g {signature} {{ {body} }}'
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(x.detach().numpy(), k) for k, x in weights.items()
    )
    return model


def weights_of(model):
    return {x.name: torch.tensor(numpy_helper.to_array(x)) for x in model.graph.initializer}


def mlp():
    body = "h = MatMul(x, w) t = Tanh(h) s = Mul(t, h) y = Gemm(s, v, b) best = ArgMax<axis=1>(y)"
    signature = "(float[n, 4] x) => (int64[n, 1] best, float[n, 3] y)"
    return model_of(signature, body, w=torch.randn(4, 8), v=torch.randn(8, 3), b=torch.randn(3))


def build(model, trained, shapes=None, **settings):
    builder = OrtModuleGraphBuilder()
    settings = {"initializer_names": trained, "initializer_names_to_train": trained, **settings}
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    builder.initialize(source, OrtModuleGraphBuilderConfiguration(**settings))
    builder.build(shapes)
    return builder


def run(model, values):
    session = onnxruntime.InferenceSession(model)
    names = [x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())]
    results = session.run(None, {k: values[k].detach().numpy() for k in names if k in values})
    return {x.name: torch.tensor(y) for x, y in zip(session.get_outputs(), results, strict=True)}


def both_passes(builder, values):
    forward = run(builder.get_forward_model(), values)
    return forward, run(builder.get_backward_model(), values | forward)


def graph_of(data):
    return onnx.load_model_from_string(data).graph


def names(values):
    return [each.name for each in values]


@pytest.mark.parametrize("recompute", [False, True])
def test_the_two_models_give_autograds_gradients(recompute):
    model = mlp()
    settings = {"initializer_names": ["v", "w"], "input_names_require_grad": ["x"]}
    builder = build(model, ["w", "v"], use_memory_efficient_gradient=recompute, **settings)
    for data in (builder.get_forward_model(), builder.get_backward_model()):
        onnx.checker.check_model(data, full_check=True)
    for batch in (1, 2, 5):
        values = weights_of(model) | {"x": torch.randn(batch, 4), "y_grad": torch.randn(batch, 3)}
        x, w, v = (values[name].requires_grad_() for name in "xwv")
        y = ((x @ w).tanh() * (x @ w)) @ v + values["b"]
        forward, backward = both_passes(builder, values)
        assert_close((forward["y"], forward["best"]), (y, y.argmax(1, keepdim=True)))
        assert list(backward) == ["x_grad", "w_grad", "v_grad"]
        assert_close(tuple(backward.values()), torch.autograd.grad(y, (x, w, v), values["y_grad"]))


@pytest.mark.parametrize("is_asked", [False, True])
def test_weights_that_stay_in_the_models_can_go_beside_them(is_asked, tmp_path, monkeypatch):
    w, v, x, seed = torch.randn(4, 50), torch.randn(50, 50), torch.randn(3, 4), torch.randn(3, 50)
    body = "h = MatMul(x, w) y = MatMul(h, v)"
    builder = build(model_of("(float[n, 4] x) => (float[n, 50] y)", body, w=w, v=v), ["w"])
    if not is_asked:
        monkeypatch.setattr(written, "PROTOBUF_LIMIT", v.nbytes)
        with pytest.raises(ValueError, match=r"2 GB .* call save_backward_model\(path\)"):
            builder.get_backward_model()
    values = {"x": x, "w": w, "y_grad": seed}
    for name in "forward", "backward":
        getattr(builder, f"save_{name}_model")(tmp_path / name, is_asked or None)
        assert (tmp_path / f"{name}.data").stat().st_size == v.nbytes
        values |= run(tmp_path / name, values)
    assert_close((values["y"], values["w_grad"]), (x @ w @ v, x.t() @ (seed @ v.t())))


def test_the_graph_info_describes_the_models():
    builder = build(mlp(), ["w"], initializer_names=["v", "w"], input_names_require_grad=["x"])
    info, forward = builder.get_graph_info(), graph_of(builder.get_forward_model())
    assert (info.user_input_names, info.user_input_grad_names) == (["x"], ["x_grad"])
    assert (info.initializer_names, info.initializer_names_to_train) == (["v", "w"], ["w"])
    assert info.initializer_grad_names_to_train == ["w_grad"]
    assert info.user_output_names == ["best", "y"]
    assert (info.output_grad_indices_non_differentiable, info.required_grad) == ([0], [1])
    assert names(forward.input) == ["x", "v", "w"]
    assert names(forward.output) == ["best", "y", *info.saved_names]
    assert "best_grad" not in names(graph_of(builder.get_backward_model()).input)


def test_a_dynamic_length_is_right_or_an_error():
    body = (
        "h = Mul(x, w) p = MaxPool<kernel_shape=[3], strides=[2]>(h) y = Slice(p, from, to, axis)"
    )
    bounds = {"from": torch.tensor([0]), "to": torch.tensor([99]), "axis": torch.tensor([2])}
    model = model_of("(float[1, 1, n] x) => (float[1, 1, m] y)", body, w=torch.ones(1), **bounds)
    forward, w = build(model, ["w"]).get_forward_model(), torch.ones(1)
    for x in (torch.randn(1, 1, length) for length in (3, 10, 197)):
        assert_close(run(forward, {"x": x, "w": w})["y"], F.max_pool1d(x, 3, 2))
    with pytest.raises(Exception, match="only for sizes with"):
        run(forward, {"x": torch.randn(1, 1, 201), "w": w})
    fixed = model_of("(float[n] x) => (float[64] y)", "y = Add(x, w)", w=torch.ones(64))
    with pytest.raises(ValueError, match="'n' cannot be dynamic"):
        build(fixed, ["w"])


def test_it_can_build_the_forward_model_alone(capsys):
    builder = build(mlp(), ["w"], [[6, 4]], build_gradient_graph=False, loglevel=LogLevel.INFO)
    forward = graph_of(builder.get_forward_model())
    assert names(forward.output) == ["best", "y"]
    assert forward.input[0].type.tensor_type.shape.dim[0].dim_value == 6
    assert "saves 0 tensors" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="build_gradient_graph is off"):
        builder.get_backward_model()


def test_recomputation_saves_only_the_products():
    def saved(recompute):
        builder = build(mlp(), ["w", "v"], use_memory_efficient_gradient=recompute)
        has_tanh = "Tanh" in [x.op_type for x in graph_of(builder.get_backward_model()).node]
        return len(builder.get_graph_info().saved_names), has_tanh

    assert (saved(False), saved(True)) == ((3, False), (1, True))


def input_type(data, op):
    graph = onnx.shape_inference.infer_shapes(onnx.load_model_from_string(data)).graph
    values = *graph.input, *graph.value_info, *graph.output
    types = {x.name: x.type.tensor_type.elem_type for x in values}
    [found] = {types[node.input[0]] for node in graph.node if node.op_type == op}
    return onnx.TensorProto.DataType.Name(found)


@pytest.mark.parametrize(
    ("node", "level", "allowed", "is_half"),
    [
        ("Transpose(up)", -1, ["Transpose"], False),
        ("Transpose(up)", 0, [], False),
        ("Transpose(up)", 0, ["Transpose"], True),
        ("Transpose(up)", 1, [], True),
        ("Gelu(up)", 0, [], False),
        ("Gelu(up)", 1, [], True),
        ("Relu(up)", 2, [], False),
        ("Relu(up)", 0, ["Relu"], True),
        ("LayerNormalization(up, g)", 1, [], False),
        ("LayerNormalization(up, g)", 2, [], True),
        ("Dropout(up, p, on)", 1, [], False),
        ("Dropout(up, p, on)", 2, [], True),
    ],
)
def test_cast_propagation_keeps_values_in_half_precision(node, level, allowed, is_half):
    body = f"h = MatMul(x, w) up = Cast<to=1>(h) m = {node} y = Mul(m, c)"
    weights = {"w": torch.randn(4, 4).half(), "g": torch.randn(4), "c": torch.randn(4, 4)}
    model = model_of(
        "(float16[4, 4] x) => (float[4, 4] y)",
        body,
        **weights,
        p=torch.tensor(1e-9),
        on=torch.tensor(True),
    )
    casts = GraphTransformerConfiguration(level, allowed)
    builder = build(model, ["w", "c"], graph_transformer_config=casts)
    values = weights | {"x": torch.randn(4, 4).half(), "y_grad": torch.randn(4, 4)}
    forward, backward = both_passes(builder, values)
    saved = [forward[name] for name in builder.get_graph_info().saved_names]
    assert (
        all(x.dtype != torch.float32 for x in saved if x.shape == (4, 4)) == is_half
        or "Transpose" in node
    )
    if "Transpose" in node:
        assert (input_type(builder.get_forward_model(), "Transpose") == "FLOAT16") == is_half
    plain_forward, plain_backward = both_passes(build(model, ["w", "c"]), values)
    assert_close(
        (forward["y"], backward), (plain_forward["y"], plain_backward), atol=0.03, rtol=0.01
    )


@pytest.mark.parametrize("allowed", [False, True])
def test_layer_norm_may_have_its_weights_rounded(allowed):
    body = "up = Cast<to=1>(x) n = LayerNormalization(up, g) y = Cast<to=10>(n)"
    model = model_of("(float16[n, 4] x) => (float16[n, 4] y)", body, g=torch.randn(4))
    casts = GraphTransformerConfiguration(allow_layer_norm_mod_precision=allowed)
    builder = build(model, ["g"], graph_transformer_config=casts)
    nodes = graph_of(builder.get_forward_model()).node
    casts = [x.attribute[0].i for x in nodes if x.op_type == "Cast" and "g" in x.input]
    assert casts == ([onnx.TensorProto.FLOAT16] if allowed else [])
    x, g = torch.randn(3, 4).half(), torch.randn(4)
    actual = run(builder.get_forward_model(), {"x": x, "g": g})["y"]
    assert_close(actual, F.layer_norm(x.float(), [4], g).half(), atol=4e-3, rtol=4e-3)


def test_cached_casts_are_reused_until_they_are_left_out():
    body = "half = Cast<to=10>(w) y = MatMul(x, half)"
    model = model_of("(float16[n, 4] x) => (float16[n, 4] y)", body, w=torch.eye(4))
    assert build(model, ["w"]).get_graph_info().cached_node_arg_names == []
    builder = build(model, ["w"], input_names_require_grad=["x"], enable_caching=True)
    onnx.checker.check_model(builder.get_forward_model(), full_check=True)
    [name] = builder.get_graph_info().cached_node_arg_names
    x = torch.ones(2, 4).half()
    first, gradients = both_passes(builder, {"x": x, "w": 2 * torch.eye(4), "y_grad": x})
    assert_close(
        (first["y"], gradients), (2 * x, {"x_grad": 2 * x, "w_grad": torch.full((4, 4), 2.0)})
    )
    assert name in names(graph_of(builder.get_backward_model()).input)
    changed = {"x": x, "w": 3 * torch.eye(4)}
    assert_close(
        run(builder.get_forward_model(), changed | {f"{name}:cached": first[name]})["y"], 2 * x
    )
    assert_close(run(builder.get_forward_model(), changed)["y"], 3 * x)


def assert_gradients_match(actual, expected):
    assert list(actual) == list(expected)
    floor = 1e-6 * max(x.abs().max() for x in expected.values())
    for name, gradient in expected.items():
        assert (actual[name] - gradient).abs().max() <= 1e-3 * gradient.abs().max() + floor, name


def test_the_gradients_of_an_exported_resnet18_with_external_data_are_pytorchs(tmp_path):
    reference, path = torchvision.models.resnet18(num_classes=10).eval(), tmp_path / "resnet.onnx"
    shapes, example = {"x": {0: "batch"}}, (torch.randn(2, 3, 64, 64),)
    torch.onnx.export(
        reference,
        example,
        path,
        output_names=["y"],
        dynamic_shapes=shapes,
        optimize=False,
        verbose=False,
    )
    assert path.stat().st_size < 2**20
    parameters = dict(reference.named_parameters())
    builder = build(path, list(parameters), input_names_require_grad=["x"])
    x, seed = torch.randn(3, 3, 64, 64, requires_grad=True), torch.randn(3, 10)
    forward, actual = both_passes(builder, parameters | {"x": x, "y_grad": seed})
    assert_close(forward["y"], reference(x), atol=1e-4, rtol=1e-4)
    found = torch.autograd.grad(reference(x), [x, *parameters.values()], seed)
    assert_gradients_match(
        actual, {f"{k}_grad": g for k, g in zip(["x", *parameters], found, strict=True)}
    )


SIMPLE = "(float[2] x) => (float[2] y)"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: b"<html>not found</html>", ValueError, "not ONNX"),
        (lambda: b"", ValueError, "not ONNX"),
        (lambda: None, TypeError, "expected an ONNX model"),
        (lambda: model_of(SIMPLE, "a = Add(x, y) y = Relu(a)"), ValueError, "cycle through"),
        (lambda: model_of(SIMPLE, "y = Relu(lost)"), ValueError, "'lost', which nothing defines"),
        (lambda: model_of(SIMPLE, "y = Relu(x) y = Neg(x)"), ValueError, "'y' twice"),
        (lambda: model_of(SIMPLE, "y = Relu(x, x)"), ValueError, "Relu node 'y' is malformed"),
        (lambda: model_of(SIMPLE, "y = StringSplit(x)"), NotImplementedError, "op StringSp"),
        (lambda: model_of(SIMPLE, "y = mine.Relu(x)"), NotImplementedError, "the op mine.Relu"),
        (lambda: model_of(SIMPLE, "y = Relu(x)", 99), NotImplementedError, "opset 99"),
        (lambda: model_of(SIMPLE, "y = Add(x, w)", w=torch.ones(3)), ValueError, "Add node 'y'"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(make, error, message):
    with pytest.raises(error, match=message):
        build(make(), [])


def test_every_truncation_is_refused():
    data = mlp().SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ValueError, match="truncated"):
            build(data[:length], [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"initializer_names": ["w", "nope"]}, "'nope', which is not an initializer"),
        ({"initializer_names_to_train": ["v"]}, "'v', which is not a floating one of"),
        ({"input_names_require_grad": ["w"]}, "'w', which is not a floating input"),
        ({"graph_transformer_config": GraphTransformerConfiguration(3)}, "the highest is 2"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        build(mlp(), ["w"], **settings)


@pytest.mark.parametrize("location", ["../secret", "{root}/secret", "link"])
def test_external_data_outside_the_folder_is_refused(location, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "secret").write_bytes(np.ones(2, np.float32).tobytes())
    (folder / "link").symlink_to(tmp_path / "secret")
    model = model_of(SIMPLE, "y = Add(x, w)", w=torch.ones(2))
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location.format(root=tmp_path)
    )
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        build(folder / "model.onnx", [])


def test_names_reach_neither_kernels_nor_paths(fused_device, tmp_path):
    odd = '../"; */ #error\n{x}'
    model = model_of(
        "(float[2] x) => (float y)", "h = Mul(x, w) y = ReduceSum<keepdims=0>(h)", w=torch.ones(2)
    )
    model.graph.initializer[0].name = model.graph.node[0].input[1] = model.graph.node[0].name = odd
    values = {"x": torch.tensor([2.0, 3.0]), odd: torch.ones(2), "y_grad": torch.ones(())}
    assert_close(both_passes(build(model, [odd]), values)[1], {f"{odd}_grad": values["x"]})

    description = {"inputs": [("x", [2])], "outputs": [("y", [], True)]}
    config, options = torch_ort.training.optim.SGDConfig(), {"device": {"id": str(fused_device)}}
    with torch_ort.explain() as report:
        torch_ort.training.ORTTrainer(model, description, config, options=options).train_step(
            values["x"]
        )
    report.save(tmp_path / "report")
    kernels = [source for graph in report.graphs for source in graph.kernels]
    assert kernels and not any("#error" in source for source in kernels)
    assert [path.name for path in tmp_path.iterdir()] == ["report"]
