import pytest
import torch
from support import assert_raises_like_cpu, copy_to, count, run_python
from torch.testing import assert_close


def test_is_counted_and_sees_pending_values(device):
    x = torch.rand(4, 4) + torch.eye(4)
    result = torch.linalg.matrix_exp(x.to(device) / 2) + 1
    assert result.device == device
    assert_close(result.cpu(), torch.linalg.matrix_exp(x / 2) + 1)
    assert count("fallbacks") == {"aten::linalg_matrix_exp": 1}


def test_writes_through_a_view_after_earlier_reads(device):
    def program(x):
        before = x + 0
        x[:, 1].igamma_(x[:, 1] * 2)
        return before.cpu(), x.cpu()

    x = torch.rand(3, 3)
    assert_close(program(x.to(device)), program(x.clone()))
    assert sum(count("fallbacks").values()) == 1


def test_resizes_an_out_argument(device):
    out = torch.empty(0, dtype=torch.int64, device=device)
    x = torch.tensor([4, 9], device=device)
    assert torch.gcd(x, x + 2, out=out) is out
    assert (-out).tolist() == [-2, -1]
    assert count("fallbacks") == {"aten::gcd.out": 1}


def test_an_out_that_is_also_an_operand_is_not_resized(device):
    x = torch.ones(3, dtype=torch.complex64, device=device)
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        torch.mul(x, torch.ones(2, 3, device=device), out=x)
    assert x.shape == (3,)


def test_dtypes_that_graphs_lack(device):
    x = torch.randn(5, dtype=torch.complex64)
    assert_close((x.to(device) * 2j).abs().cpu(), (x * 2j).abs())
    assert count("fallbacks").keys() == {"aten::mul.Tensor", "aten::abs"}


def test_random_fallbacks_follow_the_devices_generator(device):
    rates = torch.full((50,), 9.0, device=device)
    state, cpu_state = torch.ort.get_rng_state(device), torch.get_rng_state()
    first, second = torch.poisson(rates).cpu(), torch.poisson(rates).cpu()
    torch.ort.set_rng_state(state, device)
    assert torch.equal(torch.poisson(rates).cpu(), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_warns_once_for_each_op():
    printed = run_python("""
        import warnings, torch, torch_ort.eager
        x = torch.eye(2).to("ort")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                torch.linalg.matrix_exp(x)
        print(len(caught), caught[0].message)
    """)
    assert printed.startswith("1 torch_ort: aten::linalg_matrix_exp has no lowering")


def test_strict_makes_it_an_error_that_changes_nothing():
    printed = run_python(
        """
        import torch, torch_ort.eager
        x = torch.ones(2).to("ort") * 3
        try:
            x.igamma_(x)
        except RuntimeError as error:
            print(error)
        print(x.tolist())
        """,
        TORCH_ORT_STRICT="1",
    )
    error, values = printed.splitlines()
    assert "aten::igamma" in error
    assert "TORCH_ORT_STRICT" in error
    assert values == "[3.0, 3.0]"


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x, out: torch.mean(x, 0, out=out), torch.int64),
        (lambda x, out: torch.norm(x, out=out), torch.int64),
        (lambda x, out: torch.norm(x, torch.inf, out=out), torch.int32),
        (lambda x, out: torch.cumsum(x.long(), 0, out=out), torch.bool),
    ],
    ids=["mean", "norm", "greatest", "cumsum"],
)
def test_an_out_that_cannot_hold_the_result_is_refused(device, function, dtype):
    arguments = torch.rand(3, 4), torch.empty(0, dtype=dtype)
    try:  # CUDA's own mean takes such an `out`
        expected = function(*copy_to(torch.ops.torch_ort.memory_device(device.index), arguments))
    except RuntimeError:
        assert_raises_like_cpu(device, function, *arguments)
    else:
        assert expected.is_cuda and function(*copy_to(device, arguments)).cpu().equal(
            expected.cpu()
        )


def test_a_selection_refuses_an_out_on_another_device(device):
    x = torch.rand(4, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        torch.masked_select(x, x > 0.5, out=torch.empty(0))
