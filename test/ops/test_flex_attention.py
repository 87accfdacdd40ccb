"""flex_attention on the device, against its definition."""

import math

import pytest
import torch
from support import count, meaningful_strides, to_cpu
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing import assert_close

import torch_ort

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
BATCH, HEADS, QUERIES, KEYS = 2, 4, 20, 24


@pytest.fixture
def cpu_device():
    return torch.device("ort", 1)


def causal(_batch, _head, query, key):
    return query >= key


def window(batch, _head, query, key):
    """The first queries see no key."""
    return (query - 3 >= key) & (query - key < 8 + batch)


# Each makes a score_mod from a table of [HEADS, KEYS].
def plain(_table):
    return None


def biased(table):
    return lambda score, _b, head, query, key: score + table[head][key] - (query - key) / 8


def capped(table):
    return lambda score, _b, head, _q, key: (
        (score / 2).tanh() * 2 * table[head, key] + table[0, key]
    )


def definition(query, key, value, score_mod, mask_mod):
    """The result, the logsumexp and the largest score."""
    key, value = (x.repeat_interleave(HEADS // x.size(1), 1) for x in (key, value))
    scores = query @ key.mT / math.sqrt(query.size(3))
    batch, head, row, column = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod is not None:
        heads = [score_mod(scores[:, h], batch[:, h], h, row[:, h], column[:, h]) for h in range(4)]
        scores = torch.stack(heads, 1)
    visible = mask_mod(batch, head, row, column) if mask_mod else torch.ones_like(row, dtype=bool)
    sees = visible.any(3)
    scores = scores.masked_fill(~visible & sees[..., None], -math.inf)
    statistics = (x.where(sees, -math.inf) for x in (scores.logsumexp(3), scores.detach().amax(3)))
    return scores.softmax(3) * sees[..., None] @ value, *statistics


def operands(queries=QUERIES):
    query = torch.randn(BATCH, queries, HEADS, 8).transpose(1, 2)
    return query, torch.randn(BATCH, 2, KEYS, 8), torch.randn(BATCH, 2, KEYS, 8)


def leaves(tensors, where):
    return [x.detach().to(where).requires_grad_() for x in tensors]


def with_gradients(result, logsumexp, inputs):
    loss = result.square().sum() + logsumexp.clamp(min=-50).sin().sum()
    return to_cpu([result, logsumexp, *torch.autograd.grad(loss, inputs)])


def blocks_of(mask_mod, where, queries=QUERIES):
    return mask_mod and create_block_mask(mask_mod, BATCH, None, queries, KEYS, where, 8)


def check(attend, device, make_mod, mask_mod, learns=False, queries=QUERIES):
    def run(where):
        *inputs, table = leaves(tensors, where)
        score_mod = make_mod(table.requires_grad_(learns))
        if where == "cpu":
            result, logsumexp, _ = definition(*inputs, score_mod, mask_mod)
        else:
            mask, wanted = blocks_of(mask_mod, where, queries), AuxRequest(lse=True)
            result, aux = attend(*inputs, score_mod, mask, enable_gqa=True, return_aux=wanted)
            logsumexp = aux.lse
            assert meaningful_strides(result) == meaningful_strides(inputs[0])
        return with_gradients(result, logsumexp, inputs + [table] * learns)

    tensors = *operands(queries), torch.randn(HEADS, KEYS)
    assert_close(run(device), run("cpu"), rtol=1e-4, atol=1e-4)
    assert count("fallbacks") == {}


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("make_mod", "mask_mod", "learns"),
    [(plain, causal, False), (biased, window, False), (biased, None, True), (capped, window, True)],
)
def test_results_and_gradients(cpu_device, make_mod, mask_mod, learns):
    check(flex_attention, cpu_device, make_mod, mask_mod, learns)


def test_on_the_cuda_executor(fused_device):
    check(flex_attention, fused_device, biased, window)


@pytest.mark.every_version
@pytest.mark.parametrize(("make_mod", "learns"), [(biased, False), (capped, True)])
def test_compiled(cpu_device, make_mod, learns):
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, backend="ort", fullgraph=True)
    check(compiled, cpu_device, make_mod, window, learns)
    if not learns:  # A second length is traced as a symbol.
        check(compiled, cpu_device, make_mod, window, learns, queries=11)


def test_compiled_for_cpu_tensors_it_reads_the_lists_of_blocks():
    def listed(_batch, _head, query, key):
        return (query // 8 == key // 8) & (query >= key) | (query // 8 == 2) & (key // 8 == 0)

    partial = torch.ones(1, 1, 3).int(), torch.tensor([[[[0, 1, 2], [1, 0, 2], [2, 0, 1]]]]).int()
    full = torch.tensor([[[0, 0, 1]]]).int(), torch.arange(3).repeat(1, 1, 3, 1).int()
    mask = BlockMask.from_kv_blocks(*partial, *full, 8, causal, (QUERIES, KEYS))
    inputs = operands()
    actual = torch.compile(flex_attention, backend="ort")(*inputs, None, mask, enable_gqa=True)
    assert_close(actual, definition(*inputs, None, listed)[0])
    assert count("fallbacks") == {}


@pytest.mark.parametrize("make_mod", [plain, biased])
def test_a_mask_or_a_bias_goes_to_the_fused_attention(cpu_device, make_mod):
    inputs = [x.to(cpu_device) for x in operands()]
    score_mod = make_mod(torch.randn(HEADS, KEYS, device=cpu_device))
    mask = blocks_of(window, cpu_device)
    torch.ort.synchronize(cpu_device)
    torch_ort.reset_stats()
    flex_attention(*inputs, score_mod, mask, enable_gqa=True).cpu()
    assert (count("graphs_run"), count("library_calls")) == (1, 1)  # and not two products


def test_largest_scores_under_autocast_with_one_batch_of_narrower_values(cpu_device):
    query, key, value = (x.bfloat16().float() for x in operands())
    inputs = query, key[:1], value[:1, ..., :4]
    with torch.autocast("ort", torch.bfloat16):
        result, aux = flex_attention(
            *(x.to(cpu_device) for x in inputs),
            block_mask=blocks_of(window, cpu_device),
            enable_gqa=True,
            return_aux=AuxRequest(lse=True, max_scores=True),
        )
    expected, *statistics = definition(*inputs, None, window)
    assert_close(result.cpu(), expected.bfloat16(), rtol=0.02, atol=0.02)
    assert_close(to_cpu([*aux]), statistics)


def test_jit_replays_it_with_each_calls_tensors(cpu_device):
    mask = blocks_of(window, cpu_device)

    @torch_ort.jit
    def attend(query, key, value, table):
        return flex_attention(query, key, value, capped(table), mask, enable_gqa=True)

    for _ in range(5):
        *inputs, table = tensors = *operands(), torch.randn(HEADS, KEYS)
        with torch.inference_mode():
            actual = attend(*(x.to(cpu_device) for x in tensors))
        assert_close(actual.cpu(), definition(*inputs, capped(table), window)[0])
    assert count("calls_replayed") >= 2, count("not_replayed")
    assert count("fallbacks") == {}
