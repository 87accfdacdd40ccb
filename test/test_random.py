import pytest
import torch
import torch.nn.functional as F
from conftest import INDICES
from support import count
from torch.testing import assert_close


def generator(device, seed):
    return torch.Generator(device).manual_seed(seed)


def test_is_philox_4x32_10(device):
    """The known answer for a zero counter and key, from the Random123 library's test vectors."""
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    drawn = torch.rand(4, device=device, generator=generator(device, 0))
    assert drawn.tolist() == [(word >> 8) / 2**24 for word in words]


@pytest.mark.parametrize("shape", [(), (7,), (16, 8), (3, 5)], ids=str)
def test_every_executor_draws_the_same(fused_device, shape):
    def draw(device):
        source = generator(device, -(2**40) - 3)
        source.set_offset(2**33 + 5)
        x = torch.empty(shape, device=device)
        return [
            x.clone().uniform_(-2, 3, generator=source).cpu(),
            x.double().uniform_(generator=source).cpu(),
            x.half().bernoulli_(0.3, generator=source).cpu(),
            x.clone().normal_(1, 2, generator=source).cpu(),
        ]

    assert_close(draw(fused_device), draw(torch.device("ort", INDICES["cpu"])))
    assert count("fallbacks") == {}


def test_distributions(device):
    size = 200_000
    uniform, normal = torch.rand(size, device=device).cpu(), torch.randn(size, device=device).cpu()
    assert (uniform.min() >= 0, uniform.max() < 1) == (True, True)
    assert (torch.histc(uniform, 10, 0, 1) / size - 0.1).abs().max() < 0.004
    moments = torch.stack([(normal**power).mean() for power in (1, 2, 3, 4)])
    assert_close(moments, torch.tensor([0.0, 1, 0, 3]), rtol=0.03, atol=0.03)
    assert torch.rand(size, device=device, dtype=torch.bfloat16).max().item() < 1
    assert count("fallbacks") == {}


def test_draws_do_not_depend_on_where_traces_are_cut(device):
    def draw(cut):
        torch.manual_seed(3)
        results = []
        for _ in range(3):
            results.append(torch.rand(6, device=device))
            if cut:
                torch.ort.synchronize(device)
        return torch.stack(results).cpu()

    assert torch.equal(draw(cut=True), draw(cut=False))


def test_a_generators_state_can_be_saved(device):
    source = generator(device, 5)
    torch.rand(3, device=device, generator=source)
    state = source.get_state()
    first = torch.randn(3, device=device, generator=source)
    again = torch.randn(3, device=device, generator=torch.Generator(device).set_state(state))
    assert first.tolist() == again.tolist()
    with pytest.raises(RuntimeError, match="Expected a 'ort' device type for generator"):
        torch.rand(3, device=device, generator=torch.Generator())


def test_dropout_and_its_gradient_share_a_mask(device):
    x = torch.ones(100, 400, device=device, requires_grad=True)
    y = F.dropout(x, 0.2)
    y.sum().backward()
    assert torch.equal(y.cpu(), x.grad.cpu())
    assert y.cpu().unique().tolist() == [0, 1.25]
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert count("fallbacks") == {}


def test_dropout_is_fused_and_new_draws_compile_nothing(fused_device):
    x = torch.ones(8, 32).to(fused_device)
    results = [F.layer_norm(F.dropout(x, p) + x, (32,)).cpu() for p in (0.5, 0.5, 0.1)]
    assert not torch.equal(results[0], results[1])
    assert (count("kernel_launches"), count("graphs_lowered")) == (3, 1)


def test_compiled_dropout_follows_manual_seed(executor):
    compiled = torch.compile(
        lambda x: F.dropout(x, 0.5), backend="ort", options={"executor": executor}
    )
    x = torch.ones(256, device="cuda" if executor == "cuda" else "cpu")
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert (torch.equal(compiled(x), first), torch.equal(first, second)) == (True, False)
    assert count("fallbacks") == {}
