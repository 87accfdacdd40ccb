"""ONNX Runtime's own ops, against ONNX Runtime."""

import pytest
import torch
import torch.nn.functional as F
from support.loading import answers, assert_gives, check_node, node_model
from torch import randn

import torch_ort

MS = "com.microsoft."


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("op", "shapes", "how"),
    [
        (MS + "Gelu", [(2, 8)], {}),
        (MS + "BiasGelu", [(2, 8), (8,)], {}),
        (MS + "FastGelu", [(2, 8), (8,)], {}),
        (MS + "QuickGelu", [(2, 8)], {"alpha": 1.3}),
        (MS + "FusedMatMul", [(2, 4, 3), (2, 5, 4)], {"alpha": 0.5, "transA": 1, "transB": 1}),
        (MS + "FusedMatMul", [(3, 2, 4), (4, 2, 5)], {"transBatchA": 1, "transBatchB": 1}),
        (MS + "FusedGemm", [(2, 4), (3, 4), (3,)], {"activation": "Tanh", "transB": 1}),
        (
            MS + "FusedGemm",
            [(2, 4), (4, 3)],
            {"activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.3},
        ),
        (
            MS + "FusedConv",
            [(1, 4, 5, 5), (2, 2, 3, 3), (2,), (1, 2, 3, 3)],
            {"activation": "Clip", "activation_params": [-1.0, 2.0], "group": 2},
        ),
        (
            MS + "FusedConv",
            [(1, 2, 5), (3, 2, 2)],
            {"activation": "LeakyRelu", "activation_params": [0.3], "pads": [1, 0]},
        ),
        (MS + "SkipLayerNormalization", [(2, 3, 8), (3, 8), (8,)], {}),
        (MS + "SkipLayerNormalization", [(2, 3, 8)] * 2 + [(8,)] * 3, {"outputs": [1, 0, 0, 1]}),
        (
            MS + "SkipSimplifiedLayerNormalization",
            [(2, 3, 8), (2, 3, 8), (8,), (8,)],
            {"outputs": [1, 0, 0, 1], "epsilon": 0.1},
        ),
        ("SimplifiedLayerNormalization", [(2, 3, 8), (8,)], {"epsilon": 0.1}),
        ("LayerNormalization", [(2, 3, 8), (8,), (8,)], {"opset": 11}),
    ],
)
def test_a_fused_op(op, shapes, how):
    check_node(op, *map(randn, shapes), **how)


def test_the_ops_that_only_cuda_has_follow_their_formulas():
    def check(op, expected, *inputs, **how):
        assert_gives(expected, node_model(MS + op, inputs, **how), *inputs, atol=1e-5, rtol=1e-5)

    x, skip, a, b, w = randn(2, 3, 3, 8), randn(2, 8), randn(8), randn(8), randn(8, 2, 2, 8)
    check("GemmFastGelu", F.gelu(x @ w[0, 0].t(), approximate="tanh"), x, w[0, 0].t())
    check("BiasAdd", 2 * x + a, x, a, x)
    check("BiasSplitGelu", (x + a)[..., :4] * F.gelu((x + a)[..., 4:]), x, a)
    first = x.permute(0, 3, 1, 2)
    convolved = F.conv2d(first, w.permute(0, 3, 1, 2), a, padding=1)
    check("NhwcConv", convolved.permute(0, 2, 3, 1), x, w, a, pads=[1] * 4)
    normed = F.group_norm(first, 2, a, b)
    check("GroupNorm", F.silu(normed).permute(0, 2, 3, 1), x, a, b, groups=2, activation=1)
    total = first + skip[..., None, None]
    both = tuple(y.permute(0, 2, 3, 1) for y in (F.group_norm(total, 2, a, b), total))
    check("SkipGroupNorm", both, x, a, b, skip, groups=2, activation=0, outputs=2)


@pytest.mark.parametrize("is_full", [False, True])
def test_embedding_with_a_norm(is_full):
    ids, mask = ints([1, 5, 2], [0, 3, 3]), ints([1, 1, 1], [1, 0, 0])
    tables = randn(6, 8), randn(4, 8), randn(2, 8) if is_full else None
    rest = (mask, ints([3, 1, 0], [0, 0, 2])) if is_full else ()
    inputs = ids, ids % 2 if is_full else None, *tables, randn(8), randn(8), *rest
    check_node(MS + "EmbedLayerNormalization", *inputs, outputs=3)


MASKS = {
    "none": lambda keys: None,
    "ends": lambda keys: ints(keys, 2),
    "ends and starts": lambda keys: ints(keys, keys - 1, 0, 0),
    "keys": lambda keys: (torch.arange(keys) != ints([1], [2])).int(),
    "pairs": lambda keys: (torch.rand(2, 3, keys) < 0.7).int().index_fill(2, torch.tensor(0), 1),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_its_projections(mask, causal):
    x, how = (
        (randn(2, 3, 6), randn(6, 24) / 2, randn(24)),
        {"num_heads": 2, "unidirectional": causal},
    )
    check_node(MS + "Attention", *x, MASKS[mask](5), randn(2, 2, 2, 2, 4), outputs=2, **how)
    how |= {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.3, "mask_filter_value": -3.0}
    check_node(MS + "Attention", *x, MASKS[mask](3), None, randn(1, 2, 3, 3), **how)


@pytest.mark.parametrize("causal", [0, 1])
def test_a_query_whose_keys_are_all_masked(causal):
    x, mask = (randn(2, 3, 6), randn(6, 24) / 2, randn(24)), ints([0, 0, 1], [0, 0, 0])
    # The penalty of 10,000 leaves the scores 3 decimals.
    check_node(MS + "Attention", *x, mask, num_heads=2, unidirectional=causal, tolerance=3e-3)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
def test_multi_head_attention(mask):
    op, query, past = (
        MS + "MultiHeadAttention",
        randn(2, 3, 8),
        (randn(2, 2, 2, 4), randn(2, 2, 2, 4)),
    )
    inputs = query, randn(2, 3, 8), randn(2, 3, 8), randn(24), MASKS[mask](5), randn(2, 2, 3, 5)
    check_node(op, *inputs, *past, num_heads=2, unidirectional=1, outputs=3)
    check_node(op, query, randn(2, 5, 8), randn(2, 5, 12), None, MASKS[mask](5), num_heads=2)
    bias = F.pad(randn(8), (0, 16))
    check_node(op, query, randn(2, 2, 5, 4), randn(2, 2, 5, 4), bias, MASKS[mask](5), num_heads=2)


def test_packed_heads_are_the_same_as_separate_ones():
    op, packed = MS + "MultiHeadAttention", randn(2, 3, 2, 3, 4)
    parts = [x.flatten(2) for x in packed.unbind(3)]
    expected = answers(node_model(op, parts, num_heads=2), *parts)
    for inputs in [packed], [parts[0], packed[:, :, :, 1:]]:
        assert_gives(expected, node_model(op, inputs, num_heads=2), *inputs)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"do_rotary": 1, "scale": 0.4},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 0.7},
        {"local_window_size": 2},
    ],
)
@pytest.mark.parametrize(
    ("count", "lengths", "room"), [(4, [4, 4], 0), (1, [5, 3], 4), (1, [3, 2], 6), (3, [5], 2)]
)
def test_grouped_attention(count, lengths, room, how):
    batch, tables = len(lengths), [randn(8, 8), randn(8, 8)] if "do_rotary" in how else []
    parts = [randn(batch, count, heads * 16) for heads in (4, 2, 2)]
    past = [randn(batch, 2, room, 16) for _ in range(2)]
    rest = *past, ints(*lengths) - 1, ints(max(lengths))[0], *tables
    how = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **how}
    check_node(MS + "GroupQueryAttention", *parts, *rest, **how)
    check_node(MS + "GroupQueryAttention", torch.cat(parts, 2), None, None, *rest, **how)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [[2], [[0, 4, 1], [5, 5, 2]]])
def test_rotary_embedding(positions, interleaved):
    op, rest = MS + "RotaryEmbedding", (torch.tensor(positions), randn(6, 2), randn(6, 2))
    check_node(op, randn(2, 3, 8), *rest, interleaved=interleaved)
    check_node(op, randn(2, 5, 3, 4), *rest, interleaved=interleaved)
    check_node(
        op, randn(2, 3, 12), *rest, interleaved=interleaved, num_heads=2, rotary_embedding_dim=4
    )


@pytest.mark.parametrize(
    ("op", "count", "how", "cause"),
    [
        ("Gelu", 1, {"mystery": 1}, "Gelu node 'y0': its attribute 'mystery'"),
        ("FastGelu", 3, {}, "FastGelu node 'y0': its input 'x2'"),
        ("Attention", 2, {"num_heads": 1, "do_rotary": 1}, "Attention node 'y0': do_rotary"),
        ("SkipLayerNormalization", 3, {"outputs": 2}, "an output of statistics"),
        ("GroupQueryAttention", 10, {}, "its input position_ids"),
        ("MoE", 1, {}, "the op com.microsoft.MoE, of the MoE node 'y0'"),
    ],
)
def test_what_is_not_implemented_is_refused(op, count, how, cause):
    inputs = [randn(1, 3, 3)] * count
    with pytest.raises(NotImplementedError, match=cause):
        torch_ort.load_onnx(node_model(MS + op, inputs, **how))(*inputs)
