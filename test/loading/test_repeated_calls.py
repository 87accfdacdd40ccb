"""What makes a call quick: idioms that become one op, and replays."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import count, to_cpu
from support.loading import ORT, answers, model_of
from torch import randn, tensor
from torch.testing import assert_close

import torch_ort
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.ops.attention import SPELLED_OUT

BLOCK = """
    p = MatMul(x, w) q = Add(b, p)
    d = Div(q, root) e = Erf(d) f = Add(e, one) g = Mul(q, f) h = Mul(g, half)
    m = ReduceMean<axes=[-1]>(h) c = Sub(h, m) s = Pow(c, two) v = ReduceMean<axes=[-1]>(s)
    u = Add(v, tiny) r = Sqrt(u) n = Div(c, r) k = Mul(n, b) y = Add(k, b)"""


def block(body=BLOCK, outputs="float[a, b, 8] y", **changes):
    numbers = {"root": 2**0.5, "one": 1.0, "half": 0.5, "two": 2.0, "tiny": 0.01, **changes}
    weights = {"w": randn(8, 8), "b": randn(8), **{k: tensor(x) for k, x in numbers.items()}}
    return model_of(f"(float[a, b, 8] x) => ({outputs})", body, 13, **weights)


@pytest.mark.parametrize(
    ("make", "ops"),
    [
        (block, {"Gemm", "Gelu", "LayerNormalization"}),
        (lambda: block(root=1.414), {"Gemm", "LayerNormalization"}),
        (lambda: block(two=4.0), {"Gemm", "Gelu"}),
        (lambda: block(BLOCK.replace("[-1]>(s)", "[1]>(s)")), {"Gemm", "Gelu"}),
        (lambda: block(BLOCK.replace("Div(c, r)", "Div(h, r)")), {"Gemm", "Gelu"}),
        (lambda: block(BLOCK.replace("Add(k, b)", "Add(k, c)")), {"Gemm", "Gelu"}),
        (lambda: block(outputs="float[a, b, 8] y, float[a, b, 8] p, float[a, b, 1] r"), {"Gelu"}),
    ],
)
def test_only_a_whole_idiom_becomes_one_op(make, ops):
    model, x = make(), randn(2, 3, 8)
    module = torch_ort.load_onnx(model)
    found = {node.op for node in module._program.interpreter.graph.nodes}
    assert found & {"Gemm", "Gelu", "LayerNormalization"} == ops
    assert_close(module(x), answers(model, x), atol=1e-4, rtol=1e-4)


def attention(scores="s = Div(p, c) m = Add(s, mask)", axis="<axis=3>", opset=11, c=2.5):
    body = f"p = MatMul(q, k) {scores} w = Softmax{axis}(m) y = MatMul(w, v)"
    inputs = ", ".join(f"float[?, ?, ?, ?] {name}" for name in ("q", "k", "v", "mask"))
    return model_of(f"({inputs}) => (float[?, ?, ?, ?] y)", body, opset, c=tensor(c))


@pytest.mark.parametrize(
    ("make", "heads", "is_idiom", "is_kernel"),
    [
        (attention, 3, True, True),
        (attention, 1, True, False),
        (lambda: attention("s = Mul(c, p) m = Add(mask, s)", "", 13), 3, True, True),
        (lambda: attention("m = Add(p, mask)"), 3, True, True),
        (lambda: attention("m = Mul(p, c)"), 3, True, True),
        (lambda: attention(axis=""), 3, True, False),
        (lambda: attention(axis="<axis=2>", opset=13), 3, True, False),
        (lambda: attention(c=-2.5), 3, False, False),
        (lambda: attention("s = Div(c, p) m = Add(s, mask)"), 3, False, False),
    ],
)
@torch.no_grad()
def test_attention_in_pieces_keeps_its_meaning(make, heads, is_idiom, is_kernel, device):
    """Of the sequences, one is hidden in part, one by a finite mask, and one by an infinite one."""
    model, mask = make(), torch.zeros(3, 1, 1, 5)
    mask[0, ..., 3:], mask[1], mask[2] = -math.inf, torch.finfo().min, -math.inf
    inputs = randn(3, 3, 4, 8), randn(3, heads, 8, 5), randn(3, heads, 5, 6), mask
    module, on_cpu = torch_ort.load_onnx(model).to(device), torch_ort.load_onnx(model)
    assert ([x.op for x in module._program.interpreter.graph.nodes] == [SPELLED_OUT]) == is_idiom
    attend = F.scaled_dot_product_attention
    with mock.patch.object(F, attend.__name__, side_effect=attend) as kernel:
        y = to_cpu(module(*(x.to(device) for x in inputs)))
    for actual in y, on_cpu(*inputs):
        assert_close(actual, answers(model, *inputs), atol=1e-4, rtol=1e-4, equal_nan=True)
    assert (kernel.called, count("fallbacks")) == (is_kernel, {})


@pytest.fixture
def runs(monkeypatch):
    found, run = [], Interpreter.run
    monkeypatch.setattr(Interpreter, "run", lambda *x: found.append(1) or run(*x))
    return found


def test_a_third_call_is_replayed_on_its_own_values(runs, device):
    body = "s = Shape(x) n = Cast<to=1>(s) a = Mul(x, n) b = Sub(a, z) y = Concat<axis=0>(b, x)"
    module = torch_ort.load_onnx(model_of("(float[n] x, float[n] z) => (float[m] y)", body))
    for size in (3, 3, 2, 3, 3):
        x, z = randn(size).to(device).requires_grad_(), randn(size).to(device)
        y = module(x, z)
        assert_close(to_cpu(y), to_cpu(torch.cat([size * x - z, x])))
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [size + 1] * size
    assert (len(runs), count("calls_replayed")) == (3, 2)
    for a, b in (x[:2], x[1:]), *[(z[:1],) * 2] * 3, (z[:1], z[1:2]):
        assert_close(to_cpu(module(a, b)), to_cpu(torch.cat([len(a) * a - b, a])))


def test_a_model_that_reads_a_tensor_is_replayed_only_for_the_same_answer(runs, device):
    module = torch_ort.load_onnx(model_of("(int64[1] n) => (float[m] y)", "y = ConstantOfShape(n)"))
    sizes = [0, 1, 2, 2, 2, 3, 2]
    assert [len(module(tensor([size], device=device))) for size in sizes] == sizes
    assert len(runs) == 5


def test_a_replay_follows_the_mode_and_reports_a_bad_index(device):
    body = "g = Gather(w, i) y = Dropout(g, p, on)"
    weights = {"w": torch.ones(2, 100), "p": tensor(0.5), "on": tensor(True)}
    module = torch_ort.load_onnx(model_of("(int64 i) => (float[100] y)", body, **weights))
    with pytest.raises(ValueError, match="in the Gather node 'g': index out of range"):
        module(tensor(2))
    module.to(device)
    assert len({tuple(module(tensor(0, device=device)).tolist()) for _ in range(4)}) == 4
    assert all(module.eval()(tensor(1, device=device)).tolist() == [1] * 100 for _ in range(3))
    with pytest.raises(IndexError):
        module(tensor(2, device=device)).cpu()
    assert count("calls_replayed") == 4


@torch.no_grad()
def test_a_weight_is_seen_to_change():
    model = model_of(
        "(float[n, 256] x) => (float[n, 256] y)", "h = MatMul(x, w) y = Relu(h)", w=randn(256, 256)
    )
    module, x = torch_ort.load_onnx(model).to(ORT), randn(16, 256)
    for factor in (1, 2):
        module.w.data.mul_(factor)
        for _ in range(6):
            y = to_cpu(module(x.to(ORT)))
            assert_close(y, factor * answers(model, x), atol=1e-4, rtol=1e-4)
    assert count("fallbacks") == {}


def test_arithmetic_on_sizes_is_shared_between_nodes_and_follows_each_call():
    body = """
        a = Shape(x) b = Mul(a, two) p = ConstantOfShape(b)
        c = Shape(y) d = Mul(c, two) q = ConstantOfShape(d)
        e = Concat<axis=0>(b, d) r = Cast<to=1>(e) s = Cast<to=6>(e)"""
    signature = "(float[n] x, float[m] y) => (float[i] p, float[j] q, float[2] r, int32[2] s)"
    model = model_of(signature, body, two=torch.tensor([2]))
    module = torch_ort.load_onnx(model)
    for sizes in (2, 2), (2, 3), (3, 2), (3, 2), (40, 2), (2, 2):
        inputs = list(map(torch.randn, sizes))
        results = module(*inputs)
        assert_close(results, answers(model, *inputs))
        for result in results:
            result.add_(1)
