"""Sparse tensors, which compute by fallback."""

import copy
import functools
import io

import pytest
import torch
from support import count, to_cpu
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:torch_ort", "ignore:Sparse", "ignore:Validating")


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


COMPRESSED = {
    torch.sparse_csr: None,
    torch.sparse_csc: None,
    torch.sparse_bsr: (2, 2),
    torch.sparse_bsc: (2, 2),
}


@pytest.mark.every_version
@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
def test_a_compressed_layout_is_moved_saved_and_printed_with_no_fallback(device, layout):
    expected = torch.randn(4, 6).relu().to_sparse(layout=layout, blocksize=COMPRESSED[layout])
    x, file = expected.to(device), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for same in (x, x.clone(), x.double().float(), x.mT.mT, x.to("ort:4"), torch.load(file)):
        assert same.is_ort
        assert_close(same.cpu(), expected)
    assert str(layout) in str(x) and str(device) in str(x)
    x.values().mul_(2)
    assert_close(x.cpu(), expected * 2)
    assert count("fallbacks") == {}


@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
def test_a_compressed_layout_is_converted_by_fallback(device, layout):
    def convert(dense):
        x = dense.to_sparse(layout=layout, blocksize=COMPRESSED[layout])
        return x, x.to_dense(), x.to_sparse(), x.clone().neg_()

    dense = torch.randn(4, 6).relu()
    assert_close(to_cpu(convert(dense.to(device))), convert(dense))
    assert {"aten::_to_dense", "aten::neg_"} <= count("fallbacks").keys()


@pytest.mark.every_version
def test_csr_products_and_their_gradients(device):
    def multiply(where):
        a, x = (each.detach().to(where).requires_grad_() for each in (matrix, features))
        y = torch.sparse.mm(a, x.relu()) + a.detach() @ x
        sampled = torch.sparse.sampled_addmm(a.detach(), y, y.T)
        loss = y.square().sum() + sampled.values().sum()
        return to_cpu([y, sampled, *torch.autograd.grad(loss, [a, x])])

    matrix, features = torch.randn(5, 5).relu().to_sparse_csr(), torch.randn(5, 3)
    assert_close(multiply(device), multiply("cpu"))
    assert "aten::sparse_sampled_addmm" in count("fallbacks")


def test_the_gradient_of_a_product_that_takes_maxima():
    """Only the CPU has this product."""

    def gradient(where):
        x = features.detach().to(where).requires_grad_()
        return torch.autograd.grad(torch.sparse.mm(matrix.to(where), x, "amax").sum(), x)[0].cpu()

    matrix, features = torch.randn(5, 5).relu().to_sparse_csr(), torch.randn(5, 3)
    assert_close(gradient("ort:1"), gradient("cpu"))


def test_an_op_in_place_may_add_elements_to_a_csr_tensor(device):
    a, b = torch.eye(3).to_sparse_csr(), torch.ones(3, 3).tril().to_sparse_csr()
    assert_close(a.to(device).add_(b.to(device)).cpu(), a + b)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_tensor_of_qint8_is_refused_by_name(device):
    x = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    with pytest.raises(NotImplementedError, match=r"torch\.qint8.*torch_ort\.quantize"):
        x.to(device)
