"""Ops with no rule, whose kernels are steps of a plan."""

import threading

import onnx
import pytest
import torch
import torch.nn.functional as F
from support import assert_raises_like_cpu, copy_to, count, meaningful_strides, run_python, to_cpu
from torch.testing import assert_close

import torch_ort

pytestmark = pytest.mark.filterwarnings("ignore:torch_ort.*has no lowering")


def complex_(*sizes):
    return torch.randn(sizes, dtype=torch.complex64)


def positive_definite(n):
    x = torch.randn(2, n, n)
    return x @ x.mT / n + torch.eye(n)


def assert_one_graph_like_cpu(device, function, *arguments, graphs=1):
    expected = function(*copy_to("cpu", arguments))
    on_device = copy_to(device, arguments)
    torch_ort.reset_stats()
    actual = function(*on_device)
    assert_close(to_cpu(actual), to_cpu(expected), atol=2e-4, rtol=2e-4)
    assert count("graphs_run") == graphs
    assert count("fallbacks")
    if torch.ops.torch_ort.memory_device(device.index).type == "cpu":
        assert meaningful_strides(actual) == meaningful_strides(expected)


def fourier_layer(x, weight, scale):
    spectrum = torch.fft.rfft2(F.gelu(x * scale))
    kept = torch.zeros_like(spectrum)
    kept[:, :, :4, :4] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :4, :4], weight)
    kept[:, :, -4:, :4] = spectrum[:, :, -4:, :4] * weight[0].conj()
    return (torch.fft.irfft2(kept, s=x.shape[-2:]) + x).tanh() * 2


def fourier_arguments(size):
    tensors = torch.randn(2, 3, size, size), complex_(3, 3, 4, 4), torch.rand(3, 1, 1)
    return [x.requires_grad_() for x in tensors]


def with_gradients(layer):
    def run(*arguments):
        y = layer(*arguments)
        y.square().mean().backward()
        return y, [x.grad for x in arguments]

    return run


@pytest.mark.parametrize("size", [9, 96])
def test_a_fourier_layer_is_one_graph_with_its_backward_pass(device, size):
    assert_one_graph_like_cpu(device, with_gradients(fourier_layer), *fourier_arguments(size))
    fallbacks = count("fallbacks")
    assert (fallbacks["aten::_fft_r2c"], fallbacks["aten::bmm"]) == (2, 3)
    assert count("library_calls") <= sum(fallbacks.values())


def test_the_work_around_a_kernel_fuses(device):
    def program(x):
        spectrum = torch.fft.rfft((x * 2 + 1).sin().tanh())
        return (spectrum.real.square() + spectrum.imag.square() + 1).log()

    assert_one_graph_like_cpu(device, program, torch.randn(8, 64))
    assert count("fallbacks") == {"aten::_fft_r2c": 1}
    assert (count("kernel_launches"), count("library_calls")) == (2, 1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_a_compiled_fourier_layer_is_one_graph_each_way(device, executor, on_device, dynamic):
    torch.compiler.reset()
    where = device if on_device else torch.ops.torch_ort.memory_device(device.index)
    options = {"executor": executor}
    compiled = torch.compile(fourier_layer, backend="ort", dynamic=dynamic, options=options)
    for size in (10, 12):
        arguments = fourier_arguments(size)
        moved = copy_to(where, arguments)
        gradient = torch.randn(arguments[0].shape)
        seed = gradient.to(where)
        torch_ort.reset_stats()
        y = compiled(*moved)
        actual = y, torch.autograd.grad(y, moved, seed)
        assert count("graphs_run") == 2
        assert count("fallbacks")["aten::_fft_r2c"] == 2
        y = fourier_layer(*arguments)
        expected = y, torch.autograd.grad(y, arguments, gradient)
        assert_close(to_cpu(actual), to_cpu(expected), atol=2e-4, rtol=2e-4)


def test_a_compiled_graph_takes_and_returns_views_of_complex_tensors():
    def program(z, x):
        w = z * (1 + 2j) + torch.view_as_complex(x)
        return w.conj()[1:], w.imag, z.mH, torch.view_as_complex(x)[1], torch.cat([z, x[..., 0]])

    compiled = torch.compile(program, backend="ort")
    for z in (complex_(5, 4)[2:], complex_(4, 3).mH):
        x = torch.randn(4, 4, 2)[1:]
        torch_ort.reset_stats()
        assert_close(compiled(z, x), program(z, x))
        assert count("graphs_run") == 1


def ctc(scores, targets):
    loss = F.ctc_loss(scores.log_softmax(2), targets, [12, 9], [4, 3])
    return loss, torch.autograd.grad(loss, scores)


def in_place(z, w):
    z[1:, ::2].mul_(w[1:, ::2]).add_(1j)
    z.real.add_(1)
    return z, torch.exp(w.t(), out=z.new_empty(0))


CASES = {
    "numbers": (lambda z: ((z * 2j + 1.5) / (1 - 1j)).pow(2).abs(), lambda n: [complex_(n, 5)]),
    "conjugates": (lambda z: z.mH @ z + z.conj().sum(), lambda n: [complex_(n, 6) / n]),
    "broadcasts": (lambda z, x: z.t() * x, lambda n: [complex_(n, 7), torch.randn(3, 1, n)]),
    "polar": (lambda x: torch.polar(x.exp(), x).angle(), lambda n: [torch.rand(n, 4).t()]),
    "in-place": (in_place, lambda n: [complex_(n, 6), complex_(n, 6)]),
    "fftn": (torch.fft.fftn, lambda n: [complex_(4, 5, n).permute(2, 0, 1)]),
    "irfft2": (torch.fft.irfft2, lambda n: [complex_(3, n, 5, 4).permute(3, 2, 1, 0)]),
    "odd-irfft": (lambda z: torch.fft.irfft(z, 9, dim=0), lambda n: [complex_(5, n)]),
    "shift": (lambda x: torch.fft.fftshift(torch.fft.fft(x)), lambda n: [torch.randn(200, n)]),
    "cholesky": (lambda x: torch.linalg.cholesky_ex(x * 2), lambda n: [positive_definite(n)]),
    "qr": (lambda x: torch.linalg.qr(x + 1)[1].abs(), lambda n: [torch.randn(n, 3)]),
    "eigenvalues": (lambda x: torch.linalg.eigvalsh(x * 2), lambda n: [positive_definite(n)]),
    "singular-values": (lambda x: torch.linalg.svdvals(x * 2), lambda n: [torch.randn(n, 7)]),
    "float64": (lambda x: (x * 2).erf() + 1, lambda n: [torch.randn(n, 9).double()]),
    "gather": (lambda z, i: z[i + 1] * 2, lambda n: [complex_(n, 3), torch.tensor([2, 0, 2])]),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_cpu_in_one_graph(device, name):
    function, arguments = CASES[name]
    for n in (4, 6, 200):
        assert_one_graph_like_cpu(device, function, *arguments(n))


def test_ctc_is_one_graph(device):
    scores = torch.randn(12, 2, 5).requires_grad_()
    assert_one_graph_like_cpu(device, ctc, scores, torch.randint(1, 5, (2, 4)))
    assert count("fallbacks") == {"aten::_ctc_loss": 1, "aten::_ctc_loss_backward": 1}


def test_new_sizes_and_numbers_share_a_plan(device):
    for n in range(20, 32):
        if n == 26:
            torch_ort.reset_stats()
        x = torch.randn(3, 2 * n)
        assert_close(
            (torch.fft.rfft(x.to(device) + 1) * (n + 1j)).cpu(),
            torch.fft.rfft(x + 1) * (n + 1j),
            atol=1e-3,
            rtol=1e-4,
        )
    assert (count("graphs_run"), count("graphs_lowered")) == (6, 0)


@pytest.mark.parametrize("n", [3, 300])
@pytest.mark.parametrize(
    "function",
    [lambda z: z + z[1:], lambda z: z @ z[1:], lambda z: z.clamp_(0, 1), lambda z: z.real.mul_(z)],
    ids=["broadcast", "product", "dtype", "cast"],
)
def test_bad_arguments_raise_at_the_call(device, function, n):
    assert_raises_like_cpu(device, function, complex_(n, n))


def not_finite(device):
    return torch.full((3, 3), torch.nan, device=device)


@pytest.mark.parametrize("executor", ["cpu", "cuda-host"])
def test_a_kernel_that_raises_loses_only_its_results(device):
    with pytest.raises(torch.linalg.LinAlgError) as expected:
        torch.linalg.svdvals(not_finite("cpu"))
    kept = torch.ones(3, device=device)
    for x, fails in ((not_finite(device), True), (torch.eye(3).to(device), False)) * 2:
        values, other = torch.linalg.svdvals(x) + 1, torch.fft.fft(kept * 2)
        assert other.tolist() == [6, 0, 0]
        if fails:
            with pytest.raises(torch.linalg.LinAlgError) as raised:
                values.cpu()
            assert str(raised.value) == str(expected.value)
        else:
            assert values.tolist() == [2, 2, 2]


@pytest.mark.parametrize("executor", ["cpu", "cuda-host"])
def test_a_failure_is_raised_even_if_dropped_and_spoils_no_update(device):
    torch.linalg.svdvals(not_finite(device))
    with pytest.raises(torch.linalg.LinAlgError):
        torch.ort.synchronize(device)
    kept = torch.ones(3).to(device)
    kept += torch.linalg.svdvals(not_finite(device))
    with pytest.raises(torch.linalg.LinAlgError):
        torch.ort.synchronize(device)
    assert kept.tolist() == [1, 1, 1]


@pytest.mark.parametrize("executor", ["cpu", "cuda-host"])
def test_a_compiled_call_whose_kernel_raises_changes_nothing(executor):
    def program(x, calls):
        calls += 1
        return torch.linalg.svdvals(x * 2)

    torch.compiler.reset()
    compiled = torch.compile(program, backend="ort", options={"executor": executor})
    calls = torch.zeros(4)
    with pytest.raises(torch.linalg.LinAlgError, match="non-finite"):
        compiled(not_finite("cpu"), calls)
    assert compiled(torch.eye(3), calls).tolist() == [2, 2, 2]
    assert (calls.tolist(), count("graphs_run")) == ([1] * 4, 2)


def test_random_kernels_are_not_merged(device):
    rates = torch.full((200,), 9.0, device=device)
    difference = torch.poisson(rates) - torch.poisson(rates)
    assert difference.cpu().any()
    assert (count("graphs_run"), count("library_calls")) == (1, 2)


def test_a_kernel_in_python_runs_at_its_call(device):
    calls = []

    @torch.library.custom_op(
        f"steps::logged_{device.index}", mutates_args=(), device_types=("cpu", "cuda")
    )
    def logged(x: torch.Tensor) -> torch.Tensor:
        calls.append(threading.get_ident())
        return x + 1

    logged.register_fake(torch.empty_like)
    y = logged(torch.ones(2, device=device) * 2)
    assert calls == [threading.get_ident()]
    assert y.tolist() == [3, 3]


def test_another_librarys_op_is_a_step(device):
    vision = pytest.importorskip("torchvision.ops")

    def program(image, boxes):
        return vision.ps_roi_align(image.mT * 2, boxes, 2) + 1

    boxes = torch.tensor([[0.0, 1, 1, 5, 6], [0, 0, 2, 4, 4]])
    assert_one_graph_like_cpu(device, program, torch.randn(1, 4, 8, 8), boxes)
    assert count("fallbacks") == {"torchvision::ps_roi_align": 1}


def test_a_meta_function_that_lies_gives_an_error():
    printed = run_python("""
        import warnings, torch, torch_ort.eager
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        z = torch.ones(4, 2, dtype=torch.cfloat).to("ort")
        indices = torch.tensor([0, 1, 1]).to("ort")
        for count, lie in [(3, lambda x, _: x[:2].clone()), (2, lambda x, _: x[:2].real.clone())]:
            library.impl("index.Tensor", lie, "Meta", allow_override=True)
            try:
                z[indices[:count]].cpu()
            except RuntimeError as error:
                print(str(error).splitlines()[0])
        print(z.sum().item())
    """)
    sizes, dtype, rest = printed.splitlines()
    assert "of sizes [3, 2] where its meta function promised ComplexFloat and [2, 2]" in sizes
    assert (
        "gave a ComplexFloat tensor of sizes [2, 2] where its meta function promised Float" in dtype
    )
    assert rest == "(8+0j)"


def test_explain_saves_the_graph_around_a_kernel(device, tmp_path):
    x = torch.randn(4, 8).to(device)
    with torch_ort.explain() as report:
        (torch.fft.rfft(x.sin()).real + 1).cpu()
    assert "aten::_fft_r2c" in str(report)
    report.save(tmp_path)
    (path,) = tmp_path.glob("*.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert {"Sin", "Add"} <= {node.op_type for node in onnx.load(path).graph.node}


def test_checking_finds_no_difference():
    printed = run_python(
        """
        import warnings, torch, torch_ort.eager
        def program(x):
            z = torch.fft.fft2(x * 2)
            z[1:].mul_(z[:1].conj().clone())
            return torch.linalg.svdvals(z.mH @ z + 1j), z
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            x = torch.randn(4, 4)
            program(x.to("ort"))[0].cpu()
            torch.compile(program, backend="ort")(x)
        print([str(each.message) for each in caught if "CHECK" in str(each.message)])
        print(sum(n for op, n in torch_ort.stats()["fallbacks"].items() if "_linalg_svd" in op))
        """,
        TORCH_ORT_CHECK="1",
    )
    assert printed.split() == ["[]", "2"]


@pytest.mark.parametrize(
    "binding", ['"CPUExecutionProvider"', '"cuda-host", {"run": "dry"}'], ids=["ort", "dry"]
)
def test_an_executor_without_kernels_cuts_the_trace(binding):
    printed = run_python(f"""
        import torch, torch_ort.eager
        torch_ort.set_device(0, {binding})
        x = torch.ones(4).to("ort")
        print((torch.fft.rfft(x * 2).real + 1).tolist(), torch_ort.stats()["graphs_run"])
    """)
    assert printed.strip() == "[9.0, 1.0, 1.0] 2"


@pytest.mark.every_version
def test_a_kernel_that_writes_several_results():
    x = torch.randn(4, 3)
    assert_one_graph_like_cpu(torch.device("ort", 1), lambda x: tuple(torch.linalg.qr(x)), x)
