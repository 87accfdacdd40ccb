"""torch_geometric's layers, on edge lists and on sparse adjacency matrices."""

import copy

import pytest
import torch
from support import count, to_cpu
from torch.testing import assert_close

with pytest.MonkeyPatch.context() as patch:
    if not hasattr(torch.jit, "script"):  # which torch_geometric calls as it is imported
        patch.setattr(torch.jit, "script", lambda x: x, raising=False)
    from torch_geometric import nn, utils
    from torch_geometric.data import Batch, Data

pytestmark = pytest.mark.filterwarnings("ignore:torch_ort", "ignore:.*[sS]parse")
ORT = "ort:1"
LAYERS = {
    "gcn": lambda: nn.GCNConv(8, 4),
    "gat": lambda: nn.GATConv(8, 4, heads=2),
    "sage": lambda: nn.SAGEConv(8, 4, aggr="max"),
}


def assert_like_cpu(layer, adjacency_of):
    """A batch of two graphs goes through the layer and a pooling, and back."""

    def run(where):
        model, batch = copy.deepcopy(layer).to(where), graphs.clone().to(where)
        x = batch.x.requires_grad_()
        y = nn.global_mean_pool(model(x, adjacency_of(batch.edge_index)).relu(), batch.batch)
        return to_cpu([y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])])

    graphs = Batch.from_data_list(
        [Data(torch.randn(n, 8), utils.to_undirected(torch.randint(n, (2, 12)))) for n in (5, 7)]
    )
    assert_close(run(ORT), run("cpu"))


@pytest.mark.parametrize("name", LAYERS)
def test_an_edge_list_has_no_fallback(name):
    assert_like_cpu(LAYERS[name](), lambda edges: edges)
    assert count("graphs_run") > 0 and count("fallbacks") == {}


@pytest.mark.parametrize("name", LAYERS)
def test_a_csr_matrix_is_multiplied_by_fallback(name):
    assert_like_cpu(LAYERS[name](), lambda edges: utils.to_torch_csr_tensor(edges, size=12))
    product = {"gcn": "addmm", "gat": "segment_reduce", "sage": "_sparse_mm_reduce_impl"}[name]
    assert count("fallbacks")[f"aten::{product}"] > 0


def test_a_coo_matrix_becomes_a_csr_one():
    assert_like_cpu(LAYERS["gcn"](), lambda edges: utils.to_torch_coo_tensor(edges, size=12))
    assert count("fallbacks")["aten::_to_sparse_csr"] == 1
