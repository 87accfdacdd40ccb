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


SAMPLERS = {
    "exponential": lambda x: x.exponential_(3),
    "cauchy": lambda x: x.cauchy_(1, 2),
    "log_normal": lambda x: x.log_normal_(0.5, 0.7),
    "geometric": lambda x: x.geometric_(0.3),
    "randint": lambda x: torch.randint_like(x, -3, 4),
    "normal": lambda x: torch.normal(x + 2, x * 3) + torch.normal(x, 2) * torch.normal(1, x),
    "bernoulli": lambda x: torch.bernoulli(x * 0.2),
    "with replacement": lambda x: x[:5].cumsum(0).sub(1).multinomial(len(x), True),
    "one of each row": lambda x: x[:5].cumsum(0).sub(1).expand(len(x), 5).multinomial(1),
    "second without": lambda x: x[:4].cumsum(0).expand(len(x), 4).multinomial(2)[:, 1],
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_are_distributed_as_on_the_cpu(device, name):
    """By the Kolmogorov-Smirnov distance, which exceeds this about once in a million."""
    ours, theirs = (
        SAMPLERS[name](torch.ones(20_000, device=where)).cpu().flatten().sort().values
        for where in (device, "cpu")
    )
    both = torch.cat([ours, theirs])
    below = [torch.searchsorted(drawn, both, right=True) / 20_000 for drawn in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() < 0.027
    assert count("fallbacks") == {}


def test_randperm_is_a_new_permutation_each_time(device):
    first, second = (torch.randperm(50, device=device).tolist() for _ in range(2))
    assert (sorted(first), first != second, count("fallbacks")) == (list(range(50)), True, {})
