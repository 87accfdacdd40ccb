import pytest
import torch
import torch.nn.functional as F
from support import count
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
