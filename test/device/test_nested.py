"""Nested tensors of the strided layout, which compute by fallback."""

import pytest
import torch
import torch.nn.functional as F
from support import count, to_cpu
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:torch_ort", "ignore:The PyTorch API of nested")


def nested(where):
    rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)).split([3, 5])
    return torch.nested.nested_tensor(list(rows), device=where)


@pytest.mark.every_version
def test_views_copies_and_padding_have_no_fallback(device):
    def rearrange(x):
        x[1].mul_(2)
        views = x.transpose(1, 2), x.reshape(2, -1, 2, 2), x.chunk(2, -1)[1]
        wholes = x.cpu().to(x.device), x.double(), x.clone(), *views
        return x.to_padded_tensor(0.0).cpu(), [each.cpu().unbind() for each in wholes]

    assert_close(rearrange(nested(device)), rearrange(nested("cpu")))
    assert str(device) in str(nested(device))
    assert count("fallbacks") == {}


@pytest.mark.every_version
def test_layers_and_their_gradients(device):
    def run(where):
        x, matrix = nested(where).requires_grad_(), weight.detach().to(where).requires_grad_()
        y = F.layer_norm(F.gelu(F.linear(x, matrix)) + x, [4], matrix[0], matrix[1])
        heads = y.reshape(2, -1, 2, 2).transpose(1, 2).contiguous()
        result = F.scaled_dot_product_attention(heads, heads, heads).contiguous()
        padded = result.to_padded_tensor(0.0)
        padded.square().sum().backward()
        return to_cpu([padded, x.grad.unbind(), matrix.grad])

    weight = torch.randn(4, 4)
    assert_close(run(device), run("cpu"), rtol=1e-4, atol=1e-4)
    assert "aten::linear" in count("fallbacks")


def test_an_op_in_place_writes_the_pending_memory_of_a_dense_tensor(device):
    dense = torch.ones(2, 3, device=device) * 2
    torch.nested.as_nested_tensor(dense).neg_()
    assert dense.tolist() == [[-2] * 3] * 2


@pytest.mark.every_version
@torch.no_grad()
def test_an_encoder_takes_a_padded_batch_as_a_graph_and_a_nested_one_by_fallback(device):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval()
    expected = encoder(nested("cpu")).unbind()
    encoder, x = encoder.to(device), nested(device)

    is_padding = torch.arange(5, device=device) >= torch.tensor([[3], [5]], device=device)
    short, full = encoder(x.to_padded_tensor(0.0), src_key_padding_mask=is_padding).cpu()
    assert_close((short[:3], full), expected)
    assert count("fallbacks") == {}

    assert_close(encoder(x).cpu().unbind(), expected)
    assert count("fallbacks")["aten::_native_multi_head_attention"] == 2
