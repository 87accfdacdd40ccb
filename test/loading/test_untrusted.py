"""Files that are malformed, or ask for too much, are refused before the work is done."""

import os
import re
from pathlib import Path

import onnx
import pytest
import torch
from onnx import TensorProto, helper
from support import count
from support.loading import ORT, answers, model_of, node_model
from torch import tensor

import torch_ort
from torch_ort._onnx import limits, storage

SIMPLE = "(float[2] x) => (float[2] y)"


def calling(count, body):
    """Functions f0, f1 and so on, whose `body` calls the next. The last is a Relu."""
    head = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    bodies = [body.replace("next", f"local.f{i + 1}") for i in range(count)] + ["y = Relu(x)"]
    functions = " ".join(f"{head} f{i} (x) => (y) {{ {x} }}" for i, x in enumerate(bodies))
    return model_of(SIMPLE, "y = local.f0(x)", functions=functions)


def nested(depth):
    body = "r0 = Neg(x)"
    for i in range(depth):
        body = f"""r{i + 1} = If(on) <then_branch = a () => (float[2] r{i}) {{ {body} }},
            else_branch = b () => (float[2] e) {{ e = Abs(x) }}>"""
    return model_of(SIMPLE, f"{body} y = Identity(r{depth})", on=tensor(True))


def test_nesting_is_read_up_to_its_limit():
    x = tensor([1.0, -2.0])
    assert torch_ort.load_onnx(nested(limits.DEPTH))(x).tolist() == [-1, 2]
    assert torch_ort.load_onnx(calling(limits.DEPTH - 1, "y = next(x)"))(x).tolist() == [1, 0]


def renamed(model, length):
    model.graph.input[0].name = model.graph.node[0].input[0] = "x" * length
    return model


def claiming(dims):
    model = model_of(SIMPLE, "y = Add(x, w)", w=torch.ones(2))
    model.graph.initializer[0].dims[:] = dims
    return model


def empty(dims, is_constant=False):
    model = model_of(SIMPLE, "y = Add(x, w)")
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims)
    if is_constant:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    else:
        model.graph.initializer.append(weight)
    return model


def duplicated(times):
    model = model_of(SIMPLE, "y = Neg(x)", w=torch.ones(2**18))
    model.producer_name = "pytorch"
    for i in range(times):
        model.graph.node.append(helper.make_node("Identity", ["w"], [f"w{i}"], f"Identity_{i}"))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(limits.DEPTH + 1), "depth of graphs is 17, and the limit is 16"),
        (lambda: calling(limits.DEPTH, "y = next(x)"), "depth of graphs and functions"),
        (lambda: calling(1, "y = local.f0(x)"), "depth of graphs and functions"),
        (lambda: calling(14, "a = next(x) b = next(a) c = next(b) y = next(c)"), "number of nodes"),
        (lambda: renamed(calling(10, "a = next(x) y = next(a)"), 2**21), "the size of the nodes"),
        (lambda: claiming([2**40, 2**20]), "the data of 'w' cannot be read"),
        (lambda: claiming([-1]), r"'w' cannot be read: its shape is \[-1\]"),
        (lambda: empty([2**30, 0]), "'w' cannot be read: .* but for the empty axes"),
        (lambda: empty([0, 2**15, 2**15], True), "'w' cannot be read: .* but for the empty axes"),
        (lambda: duplicated(300), "bytes in duplicates of weights"),
        (lambda: claiming([2] + [1] * limits.RANK), "its rank is 33"),
    ],
)
def test_a_file_past_a_limit_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        torch_ort.load_onnx(make())


def test_a_large_constant_in_a_function_is_held_once():
    values = ", ".join(["1"] * 100)
    model = calling(
        2,
        f"c = Constant<value = float[50, 2] {{{values}}}>() a = next(x) b = next(a) y = Add(b, c)",
    )
    module = torch_ort.load_onnx(model)
    assert module(tensor([1.0, -2.0]))[0].tolist() == [4, 3]
    assert [x.numel() for x in module._constants.values()] == [100, 100]


def test_a_file_that_is_too_long_or_no_file_is_not_read(tmp_path):
    with (tmp_path / "long.onnx").open("wb") as file:
        file.truncate(2**40)
    os.mkfifo(tmp_path / "pipe.onnx")
    for name, message in ("long.onnx", "size of the file"), ("pipe.onnx", "not a regular file"):
        with pytest.raises(ValueError, match=message):
            torch_ort.load_onnx(tmp_path / name)


@pytest.mark.parametrize(
    "body",
    [
        "y = ConstantOfShape(huge)",
        "y = Expand(x, huge2)",
        "y = Tile(x, huge)",
        "y = Pad(x, huge2)",
        'y = Pad<mode="edge">(x, huge2)',
        "y = Resize(x, , , huge)",
        "n = Squeeze(huge) y = Range(one, n, one)",
        "y = OneHot(x, huge, x)",
        "y = ConstantOfShape(hollow)",
        "e = ConstantOfShape(none) y = Reshape<allowzero=1>(e, hollow)",
        "y = Reshape(x, wrapping)",
        "y = RandomNormal<shape=[1099511627776]>()",
    ],
)
def test_a_tensor_from_sizes_alone_has_a_limit(body):
    sizes = {"huge": tensor([2**40]), "huge2": tensor([2**40, 2]), "one": tensor(1)}
    sizes |= {"hollow": tensor([2**40, 0]), "none": tensor([0]), "wrapping": tensor([2**62 + 1, 4])}
    with pytest.raises(ValueError, match=r"node 'y': the number of elements.* is .* the limit"):
        torch_ort.load_onnx(model_of(SIMPLE, body, **sizes))(torch.ones(2))


IMAGE, FILTERS, MOST = torch.ones(1, 8, 4, 4), torch.ones(8, 1, 3, 3), 2**63 - 1
POOL = {"kernel_shape": [2, 2]}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("Conv", [IMAGE, FILTERS], {"group": 8, "pads": [2**31 - 1] * 4}, "its pads must be"),
        ("Conv", [IMAGE, FILTERS], {"group": 8, "pads": [2**15] * 4}, "the size of a channel"),
        ("Conv", [IMAGE, FILTERS], {"group": 8, "pads": [1] * 3}, "it needs 4 pads"),
        ("Conv", [IMAGE, FILTERS], {"group": 8, "strides": [2**32, 1]}, "its strides must be"),
        ("Conv", [IMAGE, FILTERS], {"group": 8, "dilations": [MOST, 1]}, "its dilations must be"),
        ("Conv", [IMAGE, FILTERS], {"group": 8, "dilations": [9, 1]}, "its window spans"),
        ("Conv", [IMAGE, FILTERS], {"group": 8, **POOL}, "its kernel_shape is"),
        ("Conv", [IMAGE, FILTERS], {"group": 2**61}, "its number of groups"),
        ("ConvTranspose", [IMAGE, FILTERS], {"strides": [2**15] * 2}, "the size of a channel"),
        ("MaxPool", [IMAGE], {**POOL, "strides": [0, 0]}, "its strides must be"),
        ("MaxPool", [IMAGE], {"kernel_shape": [2**20] * 2, "auto_pad": "SAME_UPPER"}, "channel"),
        ("AveragePool", [IMAGE], {"kernel_shape": [2**31, 1]}, "its window's sizes"),
        ("LRN", [IMAGE], {"size": 2**27}, "its size must be"),
        ("SpaceToDepth", [IMAGE], {"blocksize": 2**32}, "its blocksize must be"),
        ("GroupNormalization", [IMAGE, *torch.ones(2, 8)], {"num_groups": 0}, "its num_groups"),
        ("Attention", [IMAGE, IMAGE[:, :0], IMAGE[:, :0]], {}, "its number of heads"),
        ("Attention", [IMAGE, IMAGE, IMAGE[:, :, :1]], {}, "as many keys as values"),
        ("Split", [torch.ones(4), tensor([MOST, MOST, 6])], {"outputs": 3}, "number of elements"),
        ("SplitToSequence", [torch.ones(2**30, 0)], {}, "the number of pieces"),
        ("RNN", [torch.ones(2**30, 0, 1), *torch.ones(2, 1, 1, 1)], {}, "the number of steps"),
    ],
)
@pytest.mark.parametrize("where", ["cpu", ORT])
def test_a_wild_setting_reaches_no_kernel(op, inputs, attributes, cause, where):
    module = torch_ort.load_onnx(node_model(op, inputs, opset=23, **attributes)).to(where)
    with pytest.raises(ValueError, match=f"in the {op} node .*{cause}"):
        module(*(x.to(where) for x in inputs))
    assert count("fallbacks") == {}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_least_integer_over_minus_one_wraps(dtype):
    least = torch.iinfo(dtype).min
    inputs = tensor([least, 7, -7], dtype=dtype), tensor([-1, -1, 2], dtype=dtype)
    assert torch_ort.load_onnx(node_model("Div", inputs))(*inputs).tolist() == [least, -7, -3]


def test_an_empty_weight_of_modest_shape_is_read():
    y = torch_ort.load_onnx(empty([limits.EMPTY_ELEMENTS, 0, 1]))(torch.ones(2))
    assert y.shape == (limits.EMPTY_ELEMENTS, 0, 2)


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "TRIPS", 50)
    body = """y = Loop(, on, x) <body = b (int64 i, bool a, float[2] h) => (bool c, float[2] g) {
        c = Identity(a) g = Neg(h) }>"""
    with pytest.raises(ValueError, match="Loop node 'y': the number of trips is 51"):
        torch_ort.load_onnx(model_of(SIMPLE, body, on=tensor(True)))(torch.ones(2))


def external(location, where="initializer", **entries):
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2])
    storage.point_to(weight, location=location, **entries)
    model = nested(1)
    graph = model.graph.node[0].attribute[0].g if where == "branch" else model.graph
    if where == "constant":
        graph.node.append(helper.make_node("Constant", [], ["w"], value=weight))
    elif where == "attribute":
        graph.node.append(helper.make_node("ConstantOfShape", ["x"], ["w"], value=weight))
    else:
        graph.initializer.append(weight)
    return model


@pytest.fixture
def load_beside_data(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in tmp_path / "secret", folder / "data":
        path.write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")

    def load(model):
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return torch_ort.load_onnx(folder / "model.onnx")

    return load


@pytest.mark.parametrize("where", ["initializer", "branch", "constant"])
@pytest.mark.parametrize("location", ["../secret", "{root}/secret", "link", "up/secret"])
def test_external_data_stays_in_the_folder(location, where, load_beside_data, tmp_path):
    load_beside_data(external("data", where))
    with pytest.raises(ValueError, match="outside the model's folder"):
        load_beside_data(external(location.format(root=tmp_path), where))


def lay_out(root, location, model, links, **data):
    """A model that adds its external weight, files of such weights by their value, and links."""
    proto, x = model_of(SIMPLE, "y = Add(x, w)", w=torch.ones(2)), torch.ones(2)
    storage.point_to(proto.graph.initializer[0], location=location)
    files = {path: (x * int(name[1:])).numpy().tobytes() for name, path in data.items()}
    for path in (model, *files, *links):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
    for path, contents in {model: proto.SerializeToString(), **files}.items():
        (root / path).write_bytes(contents)
    for path, target in links.items():
        (root / path).symlink_to(os.path.relpath(root / target, (root / path).parent))


@pytest.mark.parametrize("location", ["m.data", "weights/m.data"])
def test_a_model_in_hugging_faces_cache_is_read(location, tmp_path):
    links = {"snapshots/a/m.onnx": "blobs/1f", f"snapshots/a/{location}": "blobs/2e"}
    lay_out(tmp_path, location, "blobs/1f", links, w3="blobs/2e")
    path, x = tmp_path / "snapshots/a/m.onnx", torch.zeros(2)
    assert torch_ort.load_onnx(path)(x).tolist() == answers(path, x).tolist() == [3, 3]


@pytest.mark.parametrize("others", [{}, {"w5": "m.onnx.data"}])
def test_data_beside_the_target_of_a_link_is_read(others, tmp_path):
    links = {"latest.onnx": "current.onnx", "current.onnx": "v1/m.onnx"}
    lay_out(tmp_path, "m.onnx.data", "v1/m.onnx", links, w3="v1/m.onnx.data", **others)
    assert torch_ort.load_onnx(tmp_path / "latest.onnx")(torch.zeros(2)).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("location", "links", "data", "message"),
    [
        ("data", {"a/data": "secret"}, {}, "outside the model's folder"),
        ("data", {"blobs/data": "secret"}, {}, "outside the model's folder"),
        ("../secret", {}, {}, "outside the model's folder"),
        ("{root}/blobs/data", {}, {"w3": "blobs/data"}, "an absolute path"),
        ("data", {"a/data": "a/data"}, {}, "there is no file"),
        ("data", {}, {"w3": "a/data", "w5": "blobs/data"}, "which differ"),
    ],
)
def test_a_model_that_is_a_link_reads_nothing_else(location, links, data, message, tmp_path):
    links = {"a/m.onnx": "blobs/1f", **links}
    lay_out(tmp_path, location.format(root=tmp_path), "blobs/1f", links, w9="secret", **data)
    with pytest.raises(ValueError, match=message):
        torch_ort.load_onnx(tmp_path / "a/m.onnx")


def test_other_external_data_is_refused(load_beside_data):
    with pytest.raises((ValueError, NotImplementedError), match="ConstantOfShape node 'w'"):
        load_beside_data(external("../secret", "attribute"))
    for model in external("pipe"), external("#on"):
        with pytest.raises(ValueError, match="there is no file"):
            load_beside_data(model)
    with pytest.raises(ValueError, match="its length in bytes"):
        load_beside_data(external("data", length=2**50))
    with pytest.raises(ValueError, match="pass the model's path"):
        torch_ort.load_onnx(external("data"))
    model = external("data")
    for name in "uv":
        model.graph.initializer.add().CopyFrom(model.graph.initializer[1])
        model.graph.initializer[-1].name = name
    with pytest.raises(ValueError, match="bytes that tensors take from 'data' is 24"):
        load_beside_data(model)


def test_a_damaged_file_is_read_or_refused():
    data, refused = nested(1).SerializeToString(), 0
    for position in range(len(data)):
        try:
            torch_ort.load_onnx(
                data[:position] + bytes([data[position] ^ 0x81]) + data[position + 1 :]
            )
        except (ValueError, NotImplementedError):
            refused += 1
    assert refused > len(data) / 2


def test_a_file_needs_no_opset_for_a_domain_that_it_does_not_use():
    model = model_of(SIMPLE, "y = com.microsoft.QuickGelu<alpha=0.0>(x)")
    del model.opset_import[0]
    assert torch_ort.load_onnx(model)(torch.ones(2)).tolist() == [0.5, 0.5]
    model.graph.node[0].CopyFrom(helper.make_node("Scaler", ["x"], ["y"], domain="ai.onnx.ml"))
    model.opset_import[0].domain = "ai.onnx.ml"
    with pytest.raises(NotImplementedError, match=r"the op ai\.onnx\.ml\.Scaler"):
        torch_ort.load_onnx(model)


def test_an_opset_from_the_future_is_refused():
    opset = onnx.defs.onnx_opset_version() + 1
    with pytest.raises(NotImplementedError, match=f"opset {opset}"):
        torch_ort.load_onnx(model_of(SIMPLE, "y = Add(x, x)", opset))


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text("utf-8")
    stated = set(re.findall(r"\d[\d,]*\d|\d", page.partition("## Untrusted files")[2]))
    assert {f"{value:,}" for name, value in vars(limits).items() if name.isupper()} <= stated
