"""A model says which of its initializers are not to be trained."""

import onnx
import torch
import torch.nn.functional as F
from support.exporting import assert_exported_like_eager, ops_in
from torch import nn

from torch_ort.training import export_gradient_graph


def learned(path):
    """The sorted sizes of those that may be trained."""
    floats = (x for x in onnx.load(path).graph.initializer if x.data_type == x.FLOAT and x.dims)
    return sorted(torch.Size(x.dims).numel() for x in floats if x.doc_string != "not learned")


def test_frozen_parameters_and_plain_tensors_are_not_learned(path):
    model, table = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5)), torch.randn(5)
    model[0].requires_grad_(False)
    assert_exported_like_eager(path, lambda x: model(x).tanh() * table, [(torch.randn(1, 2, 3),)])
    assert learned(path) == [5, 20]


def test_a_frozen_parameter_is_not_folded_into_a_learned_one(path):
    frozen, change = nn.Parameter(torch.randn(2, 3), False), nn.Parameter(torch.randn(3))
    assert_exported_like_eager(path, lambda x: x * (frozen * 2 + change), [(torch.randn(2, 3),)])
    assert learned(path) == [3]


def test_a_folded_batch_norm_is_learned_as_far_as_its_sources_are(path):
    model = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3)).eval()
    for trains, sizes in [((1, 1), [3, 6]), ((1, 0), [6]), ((0, 0), []), ((0, 1), [3, 3])]:
        for layer, flag in zip(model, trains, strict=True):
            layer.requires_grad_(bool(flag))
        assert_exported_like_eager(path, model, [(torch.randn(1, 2, 2, 2),)])
        assert learned(path) == sizes
        assert ("BatchNormalization" in ops_in(path)) == (trains == (0, 1))


def test_the_buffers_of_a_gradient_graph_are_not_learned(path):
    x = torch.randn(4, 3)
    export_gradient_graph(nn.BatchNorm1d(3).eval(), F.mse_loss, x, x, path)
    assert learned(path) == []
