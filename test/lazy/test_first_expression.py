"""((a + b) / c).argmax(-1), through every layer."""

import pytest
import torch
from support import assert_lowered_like_cpu, assert_raises_like_cpu, count, run_python
from torch.testing import assert_close


def expression(a, b, c):
    return ((a + b) / c).argmax(-1)


def operands(*shape, dtype=torch.float32):
    return [(torch.rand(shape) + 0.5).to(dtype) for _ in range(3)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_is_one_graph(device, dtype):
    assert_lowered_like_cpu(device, expression, *operands(37, 200, dtype=dtype))
    assert count("graphs_run") == 1


@pytest.mark.parametrize("shape", [(37, 200), (3, 5, 7), (2, 8192)])
def test_is_one_kernel(fused_device, shape):
    assert_lowered_like_cpu(fused_device, expression, *operands(*shape))
    assert (count("kernel_launches"), count("library_calls")) == (1, 0)


def test_nothing_runs_until_a_value_is_read(device):
    result = expression(*(x.to(device) for x in operands(4, 8)))
    assert (count("ops_recorded"), count("graphs_run")) == (3, 0)
    assert (result.shape, result.dtype, result.device) == ((4,), torch.int64, device)


OUT_CALLS = {
    "add": (lambda a, b, out: torch.add(a, b, alpha=3, out=out), (3, 4), torch.float32),
    "add-upcast": (lambda a, b, out: torch.add(a, b, out=out), (3, 4), torch.float64),
    "div": (lambda a, b, out: torch.div(a, b, out=out), (3, 4), torch.float32),
    "floor": (
        lambda a, b, out: torch.div(a, b, rounding_mode="floor", out=out),
        (3, 4),
        torch.float32,
    ),
    "argmax": (lambda a, b, out: torch.argmax(a, 0, keepdim=True, out=out), (1, 4), torch.int64),
}


@pytest.mark.parametrize("name", OUT_CALLS)
def test_out_is_written_in_place_and_seen_by_its_views(device, name):
    call, shape, dtype = OUT_CALLS[name]

    def write_into_part(a, b, base):
        out = base[1 : 1 + shape[0], ::2]
        flat, address = base.view(-1), out.data_ptr()
        assert call(a, b, out) is out
        assert out.data_ptr() == address
        return out, flat

    assert_lowered_like_cpu(
        device, write_into_part, *operands(3, 4)[:2], torch.ones(5, 8, dtype=dtype)
    )


@pytest.mark.parametrize("name", OUT_CALLS)
def test_out_is_resized(device, name):
    call, _, dtype = OUT_CALLS[name]
    a, b, _ = operands(3, 4)
    assert_lowered_like_cpu(device, call, a, b, torch.empty(0, dtype=dtype))
    with pytest.warns(UserWarning, match="was resized"):
        result = call(a.to(device), b.to(device), torch.empty(2, dtype=dtype, device=device))
    assert_close(result.cpu(), call(a, b, torch.empty(0, dtype=dtype)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.add(x, x[:2], out=torch.empty_like(x)),
        lambda x: torch.add(x, x, out=x.long()),
        lambda x: torch.add(x, x, out=x[:1].expand(3, 4)),
        lambda x: torch.add(x.view(-1)[1:], 1, out=x.view(-1)[:-1]),
        lambda x: torch.pow(2, x.view(-1)[1:], out=x.view(-1)[:-1]),
        lambda x: torch.add(x.long(), x.long(), alpha=0.5, out=x.long()),
        lambda x: torch.div(x.long(), x.long(), out=x.long()),
        lambda x: torch.div(x, x, rounding_mode="up", out=x.clone()),
        lambda x: torch.argmax(x, 1, out=x[:, 0].clone()),
        lambda x: torch.argmax(x, 2, out=x[:, 0].long()),
        lambda x: torch.argmax(x[:, :0], 1, out=x[:, 0].long()),
        lambda x: torch.argmax(x > 0, 1, out=x[:, 0].long()),
    ],
)
def test_out_errors_are_those_of_the_cpu(device, call):
    assert_raises_like_cpu(device, call, torch.ones(3, 4))


def test_compiles_once_for_three_batch_sizes(executor):
    printed = run_python(f"""
        import torch

        def expression(a, b, c):
            return ((a.view(a.size(0), -1) + b) / c).argmax(-1)

        options = {{"executor": "{executor}"}}
        compiled = torch.compile(expression, backend="ort", dynamic=True, options=options)
        device = "cuda" if "{executor}" == "cuda" else "cpu"
        for batch in (3, 17, 64):
            shapes = (batch, 4, 6), (batch, 24), (batch, 24)
            a, b, c = (torch.rand(shape, device=device) + 0.5 for shape in shapes)
            assert torch.equal(compiled(a, b, c), expression(a, b, c))

        import torch_ort

        stats = torch_ort.stats()
        traced = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        print(traced, stats["graphs_compiled"], stats["graphs_run"], stats["fallbacks"])
    """)
    assert printed.split() == ["1", "1", "3", "{}"]
