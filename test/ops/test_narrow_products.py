"""Products of int8, int4 and float8 matrices."""

import copy

import pytest
import torch
from support import assert_lowered_like_cpu, copy_to, count
from torch import nn
from torch.testing import assert_close

import torch_ort

GROUP = 32


def moved_bytes():
    return count("kernel_bytes") + count("library_bytes")


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def assert_within_a_rounding(actual, exact):
    if actual.dtype == torch.float32:
        assert_close(actual.cpu(), exact.float())
    else:
        bound = 2 * torch.finfo(actual.dtype).eps * exact.abs().max().item()
        assert_close(actual.cpu().double(), exact, rtol=0, atol=bound)
    assert count("fallbacks") == {}


@pytest.mark.parametrize(("rows", "inner", "columns"), [(32, 64, 40), (3, 7, 5), (20, 0, 8)])
def test_int_mm(any_device, rows, inner, columns):
    a, b = int8(rows, inner), int8(inner, columns)
    actual = torch._int_mm(a.to(any_device), b.to(any_device))
    assert_close(actual.cpu(), a.int() @ b.int())
    assert count("fallbacks") == {}


def test_int_mm_is_a_library_call(fused_device):
    assert_lowered_like_cpu(fused_device, torch._int_mm, int8(32, 64), int8(40, 64).T)
    assert (count("library_calls"), count("kernel_launches")) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 20])
def test_weight_int8pack_mm(device, dtype, rows):
    x, weight = torch.randn(rows, 64, dtype=dtype), int8(48, 64)
    scales = torch.rand(48, dtype=dtype) / 64
    actual = torch._weight_int8pack_mm(*copy_to(device, (x, weight, scales)))
    assert_within_a_rounding(actual, x.double() @ weight.double().T * scales.double())


class Int4Weight:
    def __init__(self, rows, columns, device, tiles=2):
        nibbles = torch.randint(16, (rows, columns), dtype=torch.uint8)
        self.pairs = nibbles[:, ::2] << 4 | nibbles[:, 1::2]
        self.packed = torch._convert_weight_to_int4pack(self.pairs.to(device), tiles)
        scales = torch.randn(columns // GROUP, rows, 2, dtype=torch.bfloat16) / 8
        scale, zero = scales.double().repeat_interleave(GROUP, 0).unbind(2)
        self.exact = (nibbles.T.double() - 8) * scale + zero
        self.scales = scales.to(device)

    def times(self, x):
        return torch._weight_int4pack_mm(x.to(self.packed.device), self.packed, GROUP, self.scales)


@pytest.mark.parametrize(("rows", "tiles"), [(1, 2), (5, 4), (20, 8)])
def test_weight_int4pack_mm(device, rows, tiles):
    weight, x = Int4Weight(24, 256, device, tiles), torch.randn(rows, 256, dtype=torch.bfloat16)
    assert_within_a_rounding(weight.times(x), x.double() @ weight.exact)


@pytest.mark.parametrize("rows", [1, 70])
def test_weight_int4pack_mm_for_cpu(any_device, rows):
    nibbles = torch.randint(16, (128, 256), dtype=torch.int32)
    packed = torch._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    scales = torch.randn(256 // GROUP, 128, 2, dtype=torch.bfloat16) / 8
    scale, zero = scales.double().repeat_interleave(GROUP, 0).unbind(2)
    x = torch.randn(rows, 256, dtype=torch.bfloat16)
    actual = torch._weight_int4pack_mm_for_cpu(*copy_to(any_device, (x, packed, GROUP, scales)))
    assert_within_a_rounding(actual, x.double() @ ((nibbles.T - 8) * scale + zero))


@pytest.mark.gpu
@pytest.mark.parametrize("tiles", [2, 4, 8])
def test_int4_weights_are_packed_as_on_cuda(tiles):
    weight = Int4Weight(24, 256, "ort", tiles)
    expected = torch._convert_weight_to_int4pack(weight.pairs.cuda(), tiles)
    assert_close(weight.packed.cpu(), expected.cpu())


def test_narrow_weights_are_read_as_they_are(fused_device):
    x = torch.randn(1, 512, dtype=torch.bfloat16)
    nibbles = Int4Weight(512, 512, fused_device)
    operands = copy_to(fused_device, (x, int8(512, 512), torch.rand(512, dtype=x.dtype)))
    for product, stored in (
        (lambda: nibbles.times(x), nibbles.packed.nbytes + nibbles.scales.nbytes),
        (lambda: torch._weight_int8pack_mm(*operands), operands[1].nbytes),
    ):
        torch.ort.synchronize(fused_device)
        torch_ort.reset_stats()
        product().cpu()
        assert count("kernel_launches") + count("library_calls") == 1
        assert moved_bytes() <= 1.1 * stored


@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
def test_torchao_int8_weights_are_read_as_they_are(fused_device, compiled):
    quantization = pytest.importorskip("torchao.quantization")
    plain = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)).bfloat16()
    model = copy.deepcopy(plain).to(fused_device)
    for each in (plain, model):
        quantization.quantize_(each, quantization.Int8WeightOnlyConfig(version=2))
    x = torch.randn(1, 512, dtype=torch.bfloat16)
    torch.compiler.reset()
    run = torch.compile(model, backend="ort") if compiled else model
    with torch.no_grad():
        torch.ort.synchronize(fused_device)
        torch_ort.reset_stats()
        assert_within_a_rounding(run(x.to(fused_device)), plain(x).double())
    assert moved_bytes() <= 1.1 * 2 * 512 * 512


FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("narrow", FLOAT8, ids=str)
def test_every_cast_to_and_from_float8(any_device, narrow):
    codes = torch.arange(256).byte().view(narrow)
    halves = torch.arange(-(2**15), 2**15).short()
    wide = torch.cat([halves.view(torch.float16).float(), halves.view(torch.bfloat16).float()])
    wide = torch.cat([wide, wide * (1 + 2**-20), wide * (1 - 2**-20)])
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    assert_close(codes.to(any_device).float().cpu(), codes.float(), **exactly)
    assert_close(wide.to(any_device).to(narrow).cpu().float(), wide.to(narrow).float(), **exactly)
    through = wide.to(any_device).to(narrow).view(3, -1)[1:, ::3].T.contiguous().double()
    assert_close(through.cpu(), wide.to(narrow).view(3, -1)[1:, ::3].T.double(), **exactly)
    assert count("fallbacks") == {}


def test_float8_has_no_arithmetic(device):
    x = torch.ones(3).to(device).to(torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match="Float8_e4m3fn"):
        (x + x).cpu()


def quantized_layer(x, weight, scale, bias, dtype):
    narrow = (x / scale[0]).to(torch.float8_e4m3fn)
    return torch._scaled_mm(narrow, weight.T, *scale, bias, out_dtype=dtype)


@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
@pytest.mark.parametrize("by_rows", [False, True], ids=["whole", "rows"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_scaled_mm(device, executor, dtype, by_rows, compiled):
    x, weight = torch.randint(-4, 5, (24, 32)).float(), torch.randint(-4, 5, (48, 32)).float()
    shapes = ((24, 1), (1, 48)) if by_rows else ((), ())
    scale = [2.0 ** torch.randint(-2, 3, shape) for shape in shapes]
    bias = None if dtype == torch.float32 else torch.randn(48, dtype=dtype)
    operands = copy_to(device, (x, weight.to(torch.float8_e4m3fn), scale, bias))
    torch.compiler.reset()
    run = torch.compile(quantized_layer, backend="ort") if compiled else quantized_layer
    exact = x @ weight.T * scale[1] + (0 if bias is None else bias)
    assert_within_a_rounding(run(*operands, dtype), exact.double())
    if executor == "cuda-host" and not by_rows:
        assert count("library_bytes") < 1.1 * (
            x.numel() + weight.numel() + 24 * 48 * dtype.itemsize
        )
