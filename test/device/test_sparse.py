"""Sparse tensors in the COO layout, which compute by fallback."""

import copy
import functools

import pytest
import torch
from support import count
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:torch_ort")


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.SparseAdam, torch.optim.Adagrad, functools.partial(torch.optim.SGD, momentum=0.9)],
)
def test_sparse_gradients_train_an_embedding(device, layer, optimizer):
    def train(where):
        model = copy.deepcopy(start).to(where)
        stepper = optimizer(model.parameters(), lr=0.1)
        for batch in tokens:
            stepper.zero_grad()
            for part in batch:
                model(part.to(where)).square().sum().backward()
            assert model.weight.grad.is_sparse
            stepper.step()
        return model.weight.detach().cpu(), model.weight.grad.cpu().to_dense()

    start, tokens = layer(20, 4, sparse=True), torch.randint(20, (3, 2, 3, 5))
    assert_close(train(device), train("cpu"))


def test_the_parts_are_views_and_computing_is_counted(device):
    x = torch.eye(3).to_sparse().to(device)
    x.values().mul_(2)
    assert count("fallbacks") == {}
    values = x.values()
    x.neg_()
    assert values.tolist() == [-2, -2, -2]
    assert_close(
        torch.sparse.mm(x, torch.ones(3, 2, device=device)).cpu(), torch.full((3, 2), -2.0)
    )
    assert "aten::neg_" in count("fallbacks")


def test_compressed_layouts_are_refused(device):
    with pytest.raises(NotImplementedError, match="no compressed sparse"):
        torch.eye(2).to(device).to_sparse_csr()
