"""Weights are read where they are, whatever their alignment and strides."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import copy_to, count
from torch import nn
from torch.testing import assert_close

import torch_ort

ROWS, COLUMNS = 128, 64


def at_address(x, remainder):
    """A copy whose storage starts this many bytes past a multiple of 16, as in a mapped file."""
    memory = torch.empty(x.nbytes + 16, dtype=torch.uint8).numpy()[remainder:][: x.nbytes]
    moved = torch.frombuffer(memory, dtype=x.dtype).view(x.shape).copy_(x)
    assert moved.untyped_storage().data_ptr() % 16 == remainder
    return moved


LAYOUTS = {
    "mapped": lambda x: at_address(x, 8),
    "mapped and transposed": lambda x: at_address(x.T, 4).T,
    "in a flat buffer": lambda x: F.pad(x.flatten(), (3, 2))[3:-2].view(x.shape),
    "columns of a mapped one": lambda x: at_address(F.pad(x, (5, 3)), 8)[:, 5:-3],
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


def compiled(function, executor, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="ort", options={"executor": executor, **options})


def assert_not_copied(weight):
    assert (count("copied_bytes"), count("fallbacks")) == (0, {})
    assert count("library_calls") > 0 and count("kernel_bytes") < weight.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("executor", ["cpu", "cuda-host"])
def test_a_compiled_product(executor, layout, dtype):
    weight = LAYOUTS[layout](torch.randint(-3, 4, (ROWS, COLUMNS)).to(dtype))
    x, linear = torch.randint(-1, 2, (16, COLUMNS)).to(dtype), compiled(F.linear, executor)
    assert_close(linear(x, weight), F.linear(x, weight))
    assert_not_copied(weight)
    weight.view(torch.int16 if dtype.itemsize == 2 else dtype).numpy()[3] = 0
    assert_close(linear(x, weight), F.linear(x, weight))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_on_the_device(device, layout):
    weight, x = LAYOUTS[layout](torch.randn(ROWS, COLUMNS)), torch.randn(16, COLUMNS)
    moved = copy_to(device, (x, weight))
    assert_close(F.linear(*moved).cpu(), F.linear(x, weight))
    assert_not_copied(weight)


@pytest.mark.parametrize("executor", ["cpu", "cuda-host", "CPUExecutionProvider"])
def test_an_update_in_place_and_its_neighbours(executor):
    flat = at_address(torch.arange(24.0), 8)
    compiled(lambda x: x.mul_(2), executor)(flat[1:-1])
    assert flat.tolist() == [0, *range(2, 46, 2), 23]


@pytest.mark.parametrize("executor", ["cpu", "cuda-host", "CPUExecutionProvider"])
def test_mapped_weights_are_frozen_and_thawed(executor):
    model = nn.Sequential(nn.Conv2d(48, 48, 3), nn.BatchNorm2d(48)).eval().requires_grad_(False)
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = at_address(tensor, 8)
    frozen, x = compiled(model, executor, freeze=True), torch.randn(1, 48, 6, 6)
    for _ in range(6):
        assert_close(frozen(x), model(x), atol=1e-4, rtol=1e-4)
    assert count("graphs_specialized") > 0 and count("copied_bytes") == 0
    model[0].weight.neg_()
    assert_close(frozen(x), model(x), atol=1e-4, rtol=1e-4)


def test_an_ort_module_trains_a_checkpoint_in_place(tmp_path):
    reference, model = nn.Linear(COLUMNS, ROWS), nn.Linear(COLUMNS, ROWS)
    for padding in range(0, 16, 8):  # one of the two headers leaves the weights off by 8 bytes
        path = tmp_path / f"{padding}.safetensors"
        safetensors.torch.save_file(reference.state_dict(), path, {"note": "x" * padding})
        model.load_state_dict(safetensors.torch.load_file(path), assign=True)
        x = torch.randn(16, COLUMNS, requires_grad=True)
        gradients = [
            torch.autograd.grad(each(x).square().sum(), [x, *each.parameters()])
            for each in (torch_ort.ORTModule(model), reference)
        ]
        assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert count("graphs_run") == 4 and count("copied_bytes") == 0


def test_the_cpu_executor_shares_memory_at_any_address():
    native = at_address(torch.arange(5.0), 4)
    shared = torch_ort.from_native(native, index=1)
    native += 1
    assert (shared * 2).tolist() == [2, 4, 6, 8, 10]
    with pytest.raises(ValueError, match=r"aligned to 16 bytes.* 'cuda-host'"):
        torch_ort.from_native(native, index=2)


def test_packed_int4_weights_at_any_address():
    codes = torch.randint(16, (ROWS, COLUMNS), dtype=torch.int32)
    packed = at_address(torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1), 2)
    scales = at_address(torch.rand(COLUMNS // 32, ROWS, 2, dtype=torch.bfloat16), 2)
    call = torch.randn(3, COLUMNS, dtype=torch.bfloat16), packed, 32, scales
    product = torch.ops.aten._weight_int4pack_mm_for_cpu
    assert_close(compiled(lambda *x: product(*x), "cpu")(*call), product(*call))
    assert_not_copied(packed)


@pytest.mark.parametrize(("executor", "is_copied"), [("cpu", False), ("cuda-host", True)])
def test_a_copy_that_remains_is_counted(executor, is_copied):
    x = at_address(torch.arange(40.0), 1)  # no element is aligned to its own size
    assert_close(compiled(lambda x: x * 2, executor)(x), torch.arange(40.0) * 2)
    assert count("copied_bytes") == x.nbytes * is_copied
