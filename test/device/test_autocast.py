import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import count, to_cpu
from torch.testing import assert_close


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ops_run_in_the_dtypes_that_they_do_on_cuda(device, dtype):
    x, weight = torch.randn(4, 8), torch.randn(8, 8)
    moved, parameter = x.to(device), weight.to(device).requires_grad_()
    with torch.autocast("ort", dtype):
        y = F.linear(moved, parameter)
        low = [
            y,
            y.relu(),
            F.scaled_dot_product_attention(*[moved[None, None]] * 3),
            y.sum(dtype=dtype),
        ]
        full = [y.softmax(-1), y.sum(), y.norm(), F.layer_norm(y, (8,)), y.addcmul(moved, y)]
        assert (moved.double() @ parameter.double()).dtype == torch.float64
    assert ({each.dtype for each in low}, {each.dtype for each in full}) == (
        {dtype},
        {torch.float32},
    )
    assert_close(y.cpu(), F.linear(x.to(dtype), weight.to(dtype)))
    full[1].backward()
    assert_close(parameter.grad.cpu(), x.to(dtype).float().sum(0).to(dtype).float().expand(8, 8))
    assert count("fallbacks") == {}


def test_binary_cross_entropy_is_refused(device):
    x = torch.rand(3, device=device)
    with torch.autocast("ort"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_an_overflow_and_grows_again(device, fused):
    def train(where):
        weight = torch.ones(4, device=where, requires_grad=True)
        optimizer = torch.optim.Adam([weight], 0.1, fused=fused)
        scaler = torch.amp.GradScaler(torch.device(where).type, 1024.0, growth_interval=2)
        history = []
        for factor in (1.0, 1000.0, 1.0, 2.0, 1.0):
            scaler.scale((weight.half() * factor).float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            history.append((scaler.get_scale(), weight.detach().cpu().clone()))
        return history

    history = train(device)
    assert [scale for scale, _ in history] == [1024, 512, 512, 1024, 1024]
    assert_close(history, train("cpu"))
    assert count("fallbacks") == {}


def test_another_librarys_op_is_cast_as_it_is_on_the_cpu(device):
    def run(where):
        x = image.to(where).requires_grad_()
        with torch.autocast(torch.device(where).type, torch.bfloat16):
            pooled = torchvision.ops.roi_align(x, [boxes.to(where)], 2)
            kept = torchvision.ops.nms(boxes.to(where), scores.to(where), 0.5)
        return to_cpu([pooled, kept, *torch.autograd.grad(pooled.sum(), x)])

    image, scores = torch.randn(1, 2, 6, 6).bfloat16(), torch.rand(5).bfloat16()
    boxes = torch.rand(5, 4).cumsum(1)
    assert_close(run(device), run("cpu"))


def test_a_rule_that_is_registered_in_python_is_followed(device):
    @torch.library.custom_op(f"autocast_{device.index}::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    x = torch.ones(2, device=device)
    with torch.autocast("ort"):
        assert twice(x).dtype == torch.float32
        for native in ("cpu", "cuda"):
            twice.register_autocast(native, torch.bfloat16)
        assert torch.compile(lambda x: twice(x) + 1, backend="ort")(x).dtype == torch.bfloat16
        assert twice(x).dtype == torch.bfloat16
    assert twice(x).dtype == torch.float32
