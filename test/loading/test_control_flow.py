import pytest
import torch
from support import count
from support.loading import answers, assert_like_onnxruntime, model_of
from torch import randn, tensor
from torch.testing import assert_close

import torch_ort


def branching():
    """Each branch has a weight named w, and one a constant that is too large to be known."""
    twos = ", ".join(["2"] * 70)
    body = f"""
        total = ReduceSum<keepdims=0>(x) zero = Constant<value_float=0.0>()
        up = Greater(total, zero)
        y = If(up) <
            then_branch = a () => (float[70] r) <float[70] w = {{{twos}}}> {{ r = Mul(late, w) }},
            else_branch = b () => (float[70] r) <float[70] w = {{{twos}}}> {{
                c = Constant<value = float[70] {{{twos}}}>() s = Add(late, w) r = Div(s, c)
            }}>
        late = Mul(x, outer)"""
    return model_of("(float[70] x) => (float[70] y)", body, outer=torch.rand(70))


def repeating():
    body = """
        y, steps = Loop(most, on, x) <body = b (int64 i, bool going, float[n, 2] h)
                => (bool more, float[n, 2] next, float size) {
            p = MatMul(h, w) k = Cast<to=1>(i) next = Add(p, k)
            size = ReduceL1<keepdims=0>(next) more = Less(size, limit)
        }>"""
    weights = {"w": 2 * torch.eye(2), "limit": tensor(50.0)}
    signature = "(float[n, 2] x, int64 most, bool on) => (float[n, 2] y, float[m] steps)"
    return model_of(signature, body, **weights)


def scanning():
    body = """
        last, ys = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
            scan_input_directions=[1], scan_output_directions=[1],
            body = b (float[2] h, float[2] row) => (float[2] next, float[2] out) {
                p = Mul(h, w) q = Add(p, row) next = Tanh(q) out = Neg(next)
            }>"""
    signature = "(float[2] start, float[2, n] x) => (float[2] last, float[2, n] ys)"
    return model_of(signature, body, w=randn(2))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_reads_outer_values_and_trains_its_own_weights(sign):
    model, x = branching(), sign * torch.rand(70)
    assert_like_onnxruntime(model, x)
    module = torch_ort.load_onnx(model)
    module(x).sum().backward()
    taken = {name for name, p in module.named_parameters() if p.grad is not None}
    assert len(list(module.parameters())) == 3
    assert taken == {"outer", "w" if sign > 0 else "w#1"}
    torch.optim.SGD(module.parameters(), 0.1).step()
    for y in x, -x:
        assert_close(answers(module.to_onnx(), y), module(y))


@pytest.mark.parametrize(("most", "on"), [(2, True), (99, True), (0, True), (5, False)])
def test_a_loop_ends_by_its_count_or_its_condition(most, on):
    assert_like_onnxruntime(repeating(), torch.ones(3, 2), tensor(most), tensor(on))


def test_a_scan_follows_its_axes_and_directions():
    assert_like_onnxruntime(scanning(), randn(2), randn(2, 5))


def test_gradients_pass_through_a_loop():
    module, x = torch_ort.load_onnx(repeating()), torch.ones(1, 2, requires_grad=True)
    module(x, tensor(3), tensor(True))[0].sum().backward()
    assert x.grad.tolist() == [[8, 8]]


def test_a_loop_builds_a_sequence():
    body = """
        none = SequenceEmpty() n = Size(x)
        all = Loop(n, , none) <body = b (int64 i, bool on, seq(float) some)
                => (bool still, seq(float) more) {
            still = Identity(on) e = Gather(x, i) f = Mul(e, e) more = SequenceInsert(some, f)
        }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)"""
    assert_like_onnxruntime(model_of("(float[n] x) => (float[n] y)", body), randn(4))


def test_the_body_stops_a_loop_that_has_no_condition():
    body = """y = Loop(most, , x) <body = b (int64 i, bool on, float h) => (bool off, float next) {
        off = Not(on) next = Add(h, h) }>"""
    model = model_of("(float x) => (float y)", body, most=tensor(3))
    assert answers(model, tensor(1.0)) == 2  # and ONNX says 8
    assert_like_onnxruntime(model, tensor(1.0))


def test_a_scan_and_a_branch_on_sizes_compile_whole():
    body = """
        n = Size(x) is_long = Greater(n, three)
        y = If(is_long) <then_branch = a () => (float[n] r) { r = Exp(x) },
                         else_branch = b () => (float[n] r) { r = Neg(x) }>"""
    module = torch_ort.load_onnx(model_of("(float[n] x) => (float[n] y)", body, three=tensor(3)))
    compiled = torch.compile(module, backend="ort", fullgraph=True, dynamic=True)
    for x in map(randn, (5, 2, 7, 1)):
        assert_close(compiled(x), x.exp() if len(x) > 3 else -x)
    module, inputs = torch_ort.load_onnx(scanning()), (randn(2), randn(2, 3))
    assert_close(torch.compile(module, backend="ort", fullgraph=True)(*inputs), module(*inputs))
    assert count("graphs_run") == 5 and count("fallbacks") == {}


def test_a_branch_on_values_is_left_out_of_a_compiled_graph():
    module = torch_ort.load_onnx(branching())
    compiled = torch.compile(lambda x: module(x.sin()).cos(), backend="ort")
    for x in torch.rand(70), -torch.rand(70):
        assert_close(compiled(x), module(x.sin()).cos())
    assert count("graphs_run") == 4
