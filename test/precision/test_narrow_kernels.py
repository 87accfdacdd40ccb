"""Products and convolutions in bfloat16 and in integers, at odd sizes and extreme values."""

import platform
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import count
from torch.testing import assert_close

import torch_ort
from torch_ort._quantization import ops

CPU = "ort:1"
SIZES = [(5, 1, 17), (16, 384, 130), (7, 33, 65), (50, 2051, 19), (300, 70, 300), (1030, 8, 3)]
NF4 = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1]
FP4 = [sign * x / 12 for sign in (1, -1) for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)]


def again_and_again(function, *operands, device=CPU):
    """The first result, and one from weights that have been packed."""
    moved = [x.to(device) for x in operands]
    results = [function(*moved).cpu() for _ in range(6)]
    assert count("fallbacks") == {}
    return results[0], results[-1]


def assert_rounded(actual, exact, roundings=1):
    bound = roundings * torch.finfo(actual.dtype).eps * exact.abs().max().item()
    assert_close(actual.double(), exact, rtol=0, atol=bound)


def laid_out(x, is_transposed):
    return x.t().contiguous().t() if is_transposed else x


@pytest.mark.parametrize("layout", range(4))
@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_bfloat16_products(rows, depth, columns, layout):
    a = laid_out(torch.randn(rows, depth).bfloat16(), layout % 2)
    b = laid_out(torch.randn(depth, columns).bfloat16(), layout // 2)
    for actual in again_and_again(lambda a, b: -((a + 0) @ b), a, b):
        assert_rounded(actual, -a.double() @ b.double())


def test_a_weight_is_packed_once_and_stays_so_while_single_rows_read_it():
    def library_bytes_of(rows):
        before = count("library_bytes")
        assert F.linear(x[:rows] + 1, weight).neg().cpu().eq(-512).all()
        return count("library_bytes") - before

    x, weight = torch.ones(16, 256, device=CPU), torch.ones(256, 256, device=CPU)
    usual, *later = (library_bytes_of(16) for _ in range(6))
    assert sum(later) == 5 * usual + 2 * weight.nbytes and count("graphs_specialized") == 1
    for _ in range(300):
        library_bytes_of(1)
    assert library_bytes_of(16) == usual


def test_an_infinity_in_bfloat16_stays_in_its_row_and_its_column():
    a, b = torch.ones(9, 601).bfloat16(), torch.ones(601, 70).bfloat16()
    a[3, 0], b[-1, 5], a[7, -1] = torch.inf, torch.nan, 1e38
    for actual in again_and_again(lambda a, b: -(a @ b), a, b):
        assert_close(actual, -(a.float() @ b.float()).bfloat16(), equal_nan=True)


@pytest.mark.parametrize("layout", range(4))
@pytest.mark.parametrize(("rows", "depth", "columns"), [*SIZES, (1, 5000, 70)])
def test_products_of_bytes_are_exact(rows, depth, columns, layout):
    a = laid_out(torch.randint(-128, 128, (rows, depth), dtype=torch.int8), layout % 2)
    b = laid_out(torch.randint(-128, 128, (depth, columns), dtype=torch.int8), layout // 2)
    a[0], a[-1], b[:, 0], b[:, -1] = 127, -128, 127, -128
    for actual in again_and_again(torch._int_mm, a, b):
        assert_close(actual, a.int() @ b.int())


CONVOLUTIONS = [
    ((2, 3, 17, 15), (70, 3, 7, 7), 2, 3, 1),
    ((1, 64, 9, 9), (300, 64, 3, 3), 1, 1, 1),
    ((3, 37, 6, 5), (600, 37, 1, 1), 1, 0, 1),
    ((2, 1000, 11), (9, 1000, 5), 2, 4, 2),
    ((1, 6, 4, 5, 6), (5, 6, 2, 3, 1), 1, 1, 1),
]


def convolve(x, weight, stride, padding, dilation, groups=1):
    return torch.convolution(x, weight, None, [stride], [padding], [dilation], False, [0], groups)


@pytest.mark.parametrize("zero", [0, 131, 255])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions_of_bytes_are_exact(case, zero, any_device):
    x = torch.randint(256, case[0], dtype=torch.uint8)
    weight = torch.randint(-128, 128, case[1], dtype=torch.int8)
    x[0, :, :2], weight[0], weight[1] = 255, 127, -128
    window = [[setting] * (x.dim() - 2) for setting in case[2:]]
    exact = convolve(x.double() - zero, weight.double(), *case[2:]).int()
    operands = x, weight, torch.tensor(zero, dtype=torch.uint8)
    assert_close(ops.integer_convolution(*operands, *window), exact)
    if torch_ort.executor(any_device.index) != "cpu" and (zero != 131 or weight.numel() > 5e4):
        return
    run = lambda *given: -ops.integer_convolution(*given, *window)  # noqa: E731
    for actual in again_and_again(run, *operands, device=any_device):
        assert_close(actual, -exact)


@pytest.mark.parametrize(
    "case",
    [
        *CONVOLUTIONS,
        ((2, 24, 9, 9), (24, 1, 3, 3), 1, 1, 1, 24),
        ((2, 64, 5, 5), (6, 32, 3, 3), 1, 1, 1, 2),
    ],
)
def test_bfloat16_convolutions_and_their_gradients(case):
    def with_gradients(*operands):
        operands = [x.detach().requires_grad_() for x in operands]
        y = convolve(*operands, *case[2:])
        return y, *torch.autograd.grad(y, operands, y.detach().bfloat16().sign().to(y.dtype))

    x, weight = torch.randn(case[0]).bfloat16(), torch.randn(case[1]).bfloat16()
    exact = with_gradients(x.double(), weight.double())
    for actual, expected in zip(with_gradients(x.to(CPU), weight.to(CPU)), exact, strict=True):
        assert_rounded(actual.cpu(), expected)
    for actual in again_and_again(lambda *given: -convolve(*given, *case[2:]), x, weight):
        assert_rounded(actual, -exact[0])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("length", "features"), [(7, 5), (101, 32), (600, 64)])
def test_bfloat16_attention_and_its_gradients(length, features, is_causal):
    def with_gradients(*operands):
        *heads, gradient = (x.detach().requires_grad_() for x in operands)
        y = F.scaled_dot_product_attention(*heads, is_causal=is_causal)
        return y, *torch.autograd.grad(y, heads, gradient)

    operands = torch.randn(4, 1, 2, length, features).bfloat16()
    results = with_gradients(*operands.to(CPU)), with_gradients(*operands.double())
    for actual, exact in zip(*results, strict=True):
        assert_rounded(actual.cpu(), exact, roundings=2)


def coded(format, rows, depth, block, has_zeros=False, dtype=torch.float32):
    """A weight, and the numbers that it stands for."""
    codes = torch.randint(256, (rows, depth // 2 if "4" in format else depth), dtype=torch.uint8)
    halves = torch.stack([codes % 16, codes // 16], 2).long()
    if format in ("nf4", "fp4"):
        levels = torch.tensor(NF4 if format == "nf4" else FP4)[halves.flip(2)]
    else:
        levels = {"int8": codes.view(torch.int8), "uint8": codes.int() - 128}.get(
            format, halves - 8
        )
    blocks = depth // (block or depth)
    scales = (torch.randn(rows, blocks) / levels.abs().max()).to(dtype)
    zeros = torch.randint(-8, 8, (rows, blocks), dtype=torch.int8) if has_zeros else None
    levels = levels.double().view(rows, blocks, -1) - (zeros[..., None] if has_zeros else 0)
    exact = (levels * scales[..., None]).flatten(1)
    return ops.CodedWeight(codes, scales, zeros, format, block), exact


def moved(weight, device):
    return ops.CodedWeight(*(x.to(device) if isinstance(x, torch.Tensor) else x for x in weight))


WEIGHTS = [
    ("int8", 53, 7, 0),
    ("int8", 100, 1601, 0),
    ("int8", 13, 192, 64, True),
    ("uint8", 49, 96, 16),
    ("uint4", 1, 32, 32),
    ("uint4", 131, 1696, 32, False, torch.bfloat16),
    ("uint4", 50, 768, 256, True, torch.float16),
    ("uint4", 25, 48, 16, True),
    ("uint4", 9, 60, 20),
    ("nf4", 70, 576, 64),
    ("fp4", 17, 128, 128),
]


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 33, 300])
@pytest.mark.parametrize("case", WEIGHTS, ids=str)
def test_a_quantized_product(case, tokens):
    (weight, exact), x = coded(*case), torch.randn(tokens, case[2])
    on_device = moved(weight, CPU)
    assert_close(on_device.dequantize().cpu(), exact.float())
    assert_rounded(ops.linear(x.to(CPU), on_device).cpu(), x.double() @ exact.T, 16)
    half = x.bfloat16()
    assert_rounded(ops.linear(half.to(CPU), on_device).cpu(), half.double() @ exact.T, 2)
    # Each group has a 127, so these tokens are rounded without loss.
    whole = torch.randint(-127, 128, x.shape).float()
    whole[:, ::8] = 127
    whole *= 2.0 ** torch.randint(-20, 20, (tokens, 1))
    actual = ops.linear(whole.to(CPU), on_device, may_round=True).cpu()
    size = whole.abs().double() @ exact.abs().T
    assert ((actual - whole.double() @ exact.T).abs() <= 1e-6 * size).all()
    assert count("fallbacks") == {}


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("case", [WEIGHTS[i] for i in (0, 2, 7, 10)], ids=str)
def test_every_executor_has_the_quantized_product(case, tokens, any_device):
    (weight, exact), x, bias = coded(*case), torch.randn(tokens, case[2]), torch.randn(case[1])
    actual = ops.linear(x.to(any_device), moved(weight, any_device), bias.to(any_device))
    assert_rounded(actual.cpu(), x.double() @ exact.T + bias, 16)
    assert count("fallbacks") == {}


def test_operands_of_a_quantized_product_may_have_any_strides():
    (weight, exact), x = coded("uint4", 20, 64, 16, True), torch.randn(6, 64)
    crosswise = (laid_out(x.to(CPU), True) for x in weight[:3])
    actual = ops.linear(laid_out(x.to(CPU), True), ops.CodedWeight(*crosswise, *weight[3:]))
    assert_rounded(actual.cpu(), x.double() @ exact.T, 16)


@pytest.mark.parametrize("case", [("int8", 30, 512, 0), ("uint4", 30, 512, 32)], ids=str)
def test_an_outlier_spoils_only_its_group_and_nan_only_its_token(case):
    (weight, exact), x = coded(*case), torch.randn(20, 512)
    x[0, 0], x[1, 5], x[2], x[3, 7], x[4] = 1e4, torch.nan, 0, torch.inf, x[4] * 1e-40
    x[0, 1:64] = 0
    actual, expected = ops.linear(x, weight, may_round=True), x.double() @ exact.T
    assert actual[1].isnan().all() and not actual[3].isfinite().any() and not actual[2].any()
    others = [0, 2, *range(4, 20)]
    assert (actual - expected)[others].abs().max() < 0.05 * expected[5:].abs().max()


@pytest.mark.parametrize("tokens", [4, 20])
@pytest.mark.parametrize("format, block", [("int8", 0), ("uint8", 64), ("uint4", 32), ("uint4", 0)])
def test_no_sum_of_extreme_codes_saturates(format, block, tokens):
    codes = torch.tensor([0x00, 0xFF, 0x7F, 0x80], dtype=torch.uint8)[:, None].repeat(1, 256)
    scales = torch.ones(4, codes.size(1) * (2 if format == "uint4" else 1) // block if block else 1)
    weight = ops.CodedWeight(codes, scales, None, format, block)
    exact = weight.dequantize()
    x = torch.tensor([127.0, -127.0]).repeat(tokens // 2)[:, None].repeat(1, exact.size(1))
    assert_close(ops.linear(x, weight, may_round=True), x @ exact.T, rtol=1e-6, atol=0)


def test_a_few_tokens_keep_14_bits_for_int8_weights():
    (weight, exact), x = coded("int8", 30, 512, 0), torch.randn(4, 512)
    x[0] *= 1e30
    x[1] *= 1e-30
    x[2, 5], x[3, 7] = torch.nan, torch.inf
    actual = ops.linear(x, weight, may_round=True)
    peaks = x[:2].view(2, -1, 4).abs().amax(2).repeat_interleave(4, 1).double()
    assert ((actual[:2] - x[:2].double() @ exact.T).abs() <= 2**-14 * peaks @ exact.abs().T).all()
    assert actual[2].isnan().all() and not actual[3].isfinite().any()


@pytest.mark.parametrize("tokens", [2, 37])
def test_a_rounded_product_is_written_in_its_results_layout(tokens):
    weight, x = moved(coded("int8", 70, 64, 0)[0], CPU), torch.randn(tokens, 64).to(CPU)
    plain = ops.linear(x, weight, may_round=True).cpu()
    assert torch.equal(ops.linear(x, weight, may_round=True).t().contiguous().cpu(), plain.t())


@pytest.mark.parametrize("compiles", [False, True])
def test_medium_precision_rounds_only_the_operands_and_only_while_it_is_set(compiles):
    def layers(x, weight, images, filters):
        return F.linear(x, weight), F.conv2d(images, filters)

    operands = [torch.randn(x) for x in [(16, 256), (128, 256), (1, 8, 6, 6), (16, 8, 3, 3)]]
    exact = layers(*(x.double() for x in operands))
    rounded = layers(*(x.bfloat16().double() for x in operands))
    narrows = torch.backends.cpu.get_cpu_capability() == "AVX512" and (
        torch.cpu.get_capabilities()["avx512_bf16"] and not torch.cpu.get_capabilities()["amx_bf16"]
    )
    run = torch.compile(layers, backend="ort") if compiles else layers
    on_device = [x.to(CPU) for x in operands]
    for precision in "none", "bf16", "none":
        with torch.backends.mkldnn.flags(enabled=True, fp32_precision=precision):
            results = [[x.cpu() for x in run(*on_device)] for _ in range(5)]
        expected = rounded if precision == "bf16" and narrows else exact
        for actual in results[0], results[-1]:
            assert_close(actual, [x.float() for x in expected], rtol=1e-5, atol=1e-4)


def test_medium_precision_leaves_positions_alone():
    frequencies, positions = torch.rand(16, 1), torch.arange(2048.0)[None]
    with torch.backends.mkldnn.flags(enabled=True, fp32_precision="bf16"):
        angles = frequencies.to(CPU) @ positions.to(CPU)
    assert_close(angles.cpu(), frequencies * positions)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="there is one instruction set")
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_the_other_instruction_sets(capability, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", capability)
    chosen = "not instruction_sets and not host and not standard and not medium"
    command = [sys.executable, "-m", "pytest", "-qx", __file__, "-k", chosen]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
