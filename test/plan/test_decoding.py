"""Decoding on the CUDA executor: its answers, and its budgets of launches, bytes and replays."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import copy_to, count
from torch.testing import assert_close

import torch_ort

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
WIDTH, INNER, HEADS, SHARED_HEADS = 256, 1024, 8, 2


def steps():
    return count("kernel_launches") + count("library_calls")


def assert_as_exact_as_cpu(device, function, *arguments):
    """Against float64, it may err twice as much as PyTorch does, plus one rounding."""
    wide = [x.double() if x.is_floating_point() else x for x in arguments]
    exact, plain = function(*wide), function(*arguments)
    actual = function(*copy_to(device, arguments)).cpu()
    assert (actual.dtype, actual.shape) == (plain.dtype, plain.shape)
    allowed = 2 * (plain - exact).abs().max() + torch.finfo(plain.dtype).eps * exact.abs().max()
    assert (actual - exact).abs().max() <= allowed
    assert count("fallbacks") == {}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_thin_product_is_one_kernel_with_its_neighbours(fused_device, dtype, rows):
    def gated(x, gate, up, bias):
        return F.silu(F.linear(x, gate, bias)) * F.linear(x, up)

    x, gate, up = (torch.randn(n, 96, dtype=dtype) / 4 for n in (rows, 200, 200))
    assert_as_exact_as_cpu(fused_device, gated, x, gate, up, torch.randn(200, dtype=dtype))
    assert (count("kernel_launches"), count("library_calls")) == (1, 0)


@pytest.mark.parametrize(
    ("left", "right"),
    [((1, 70), (70, 33)), ((50, 70), (70, 2)), ((5, 2, 9), (5, 9, 40)), ((1, 5000), (5000, 64))],
)
def test_thin_products_of_any_layout(fused_device, left, right):
    a, b = torch.randn(left), torch.randn(right)
    for operands in ((a, b), (a.mT.contiguous().mT, b.mT.contiguous().mT)):
        assert_as_exact_as_cpu(fused_device, torch.matmul, *operands)
    assert count("library_calls") == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "launches"), [(1, 37, 1), (4, 64, 1), (1, 700, 1), (1, 4200, 3)]
)
def test_attention_for_few_queries_reads_shared_heads_in_place(
    fused_device, dtype, queries, keys, launches
):
    def attend(query, key, value, mask):
        # No other test has this scale, so no plan for more queries serves the call.
        return F.scaled_dot_product_attention(
            query, key, value, mask, scale=0.1875, enable_gqa=True
        )

    query = torch.randn(2, HEADS, queries, 32, dtype=dtype)
    key, value = torch.randn(2, 2, SHARED_HEADS, keys, 32, dtype=dtype)
    mask = torch.rand(2, 1, queries, keys).lt(0.7).to(dtype).log()
    assert_as_exact_as_cpu(fused_device, attend, query, key, value, mask)
    assert (count("kernel_launches"), count("library_calls")) == (launches, 0)


@pytest.mark.parametrize("keys", [5, 600])
def test_a_query_that_may_see_no_key_gives_zeros(fused_device, keys):
    query, key = torch.randn(1, 2, 2, 8), torch.randn(1, 2, keys, 8)
    mask = torch.zeros(2, keys)
    mask[0] = mask[1, 3:] = -math.inf
    expected = F.scaled_dot_product_attention(query, key, key, mask)
    actual = F.scaled_dot_product_attention(*copy_to(fused_device, (query, key, key, mask)))
    assert_close(actual.cpu(), expected)
    assert count("library_calls") == 0


class Decoder:
    def __init__(self, model, device, static, compiled=False):
        self.model, self.device, self.position = copy.deepcopy(model).to(device), device, 0
        config = model.config
        self.cache = hf.StaticCache(config, max_cache_len=48) if static else hf.DynamicCache()
        torch.compiler.reset()
        self.run = torch.compile(self.model, backend="ort") if compiled else self.model

    @torch.no_grad()
    def feed(self, tokens=1):
        ids = torch.arange(self.position, self.position + tokens)[None].to(self.device)
        self.position += tokens
        return self.run(input_ids=ids, past_key_values=self.cache).logits[:, -1].cpu()


def llama(layers, dtype=torch.float32):
    config = hf.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_attention_heads=HEADS,
        num_key_value_heads=SHARED_HEADS,
        num_hidden_layers=layers,
        vocab_size=64,
    )
    return hf.LlamaForCausalLM(config).to(dtype).eval()


def cost_of_a_token(decoder):
    decoder.feed(8)
    for _ in range(4):
        decoder.feed()
    torch_ort.reset_stats()
    decoder.feed()
    assert count("fallbacks") == {}
    # Each cut of a trace may part a product from its neighbour.
    return steps() - count("graphs_run"), count("kernel_bytes") + count("library_bytes")


@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
@pytest.mark.parametrize("static", [False, True], ids=["growing", "static"])
def test_a_llama_layer_keeps_to_its_budget(fused_device, static, compiled):
    models = llama(1, torch.bfloat16), llama(5, torch.bfloat16)
    few, many = (cost_of_a_token(Decoder(x, fused_device, static, compiled)) for x in models)
    launches, moved = ((b - a) / 4 for a, b in zip(few, many, strict=True))
    weights = sum(x.nbytes for x in models[0].model.layers[0].parameters())
    cache = 2 * 2 * (48 if static else 13) * SHARED_HEADS * WIDTH // HEADS
    assert launches <= 6
    assert moved <= 1.1 * (weights + cache) + (0 if static else 2 * cache)


@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
@pytest.mark.parametrize("static", [False, True], ids=["growing", "static"])
def test_every_token_after_the_first_few_is_replayed(fused_device, static, compiled):
    model = llama(2)
    ours, theirs = Decoder(model, fused_device, static, compiled), Decoder(model, "cpu", static)
    for turn, tokens in enumerate([8, *[1] * 24]):
        if turn == 12:
            torch_ort.reset_stats()
        assert_close(ours.feed(tokens), theirs.feed(tokens))
    assert count("graphs_lowered") == count("library_calls") == 0
    assert count("graphs_replayed") >= 13
    assert count("graphs_specialized") == 0
    assert count("launches_updated") > 0


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_decoding_in_half_precision(fused_device, dtype):
    model = llama(2, dtype)
    wide = copy.deepcopy(model).double()
    decoders = [Decoder(*x, static=False) for x in ((model, fused_device), (model, "cpu"))]
    decoders.append(Decoder(wide, "cpu", static=False))
    ours, plain, exact = (torch.cat([x.feed(n) for n in (8, *[1] * 12)]) for x in decoders)
    assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()
    assert count("graphs_replayed") > 0
