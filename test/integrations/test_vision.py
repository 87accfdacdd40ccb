"""torchvision's own ops, and the detectors that use them."""

import copy

import pytest
import torch
import torchvision
import transformers as hf
from support import assert_lowered_like_cpu, count, to_cpu
from torch.testing import assert_close


def boxes_of(number, side=40):
    corners = torch.rand(number, 2) * side
    return torch.cat([corners, corners + torch.rand(number, 2) * side / 2], 1)


@pytest.mark.parametrize("number", [0, 1, 30, 700])
def test_nms(device, number):
    scores = torch.rand(number).round(decimals=2)  # with ties
    assert_lowered_like_cpu(device, torchvision.ops.nms, boxes_of(number), scores, 0.3)


def test_nms_settles_a_chain_of_boxes(device):
    boxes = torch.tensor([0.0, 0, 3, 1]) + torch.arange(21.0)[:, None] * torch.tensor([1, 0, 1, 0])
    kept = torchvision.ops.nms(boxes.to(device), -torch.arange(21.0).to(device), 0.4)
    assert kept.tolist() == list(range(0, 21, 2)) and count("fallbacks") == {}


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("samples", [-1, 2])
@pytest.mark.parametrize("number", [0, 6])
def test_roi_align_and_its_gradient(device, number, samples, aligned):
    def pool(x, regions):
        y = torchvision.ops.roi_align(x, regions, (3, 2), 0.5, samples, aligned)
        return y, *torch.autograd.grad(y.square().sum(), x)

    # Some reach past the image on each side.
    regions = torch.cat([torch.randint(2, (number, 1)), boxes_of(number, 24) - 4], 1)
    assert_lowered_like_cpu(device, pool, torch.rand(2, 3, 9, 11, requires_grad=True), regions)


def test_wrong_sizes_are_named(device):
    with pytest.raises(RuntimeError, match=r"nms takes .* but got \[3, 5\] and \[3\]"):
        torchvision.ops.nms(torch.ones(3, 5).to(device), torch.ones(3).to(device), 0.5)


@pytest.fixture(params=[1, pytest.param(0, marks=pytest.mark.gpu, id="gpu")])
def default_device(request):
    return torch.device("ort", request.param)


@torch.no_grad()
def test_faster_r_cnn_has_no_fallback(default_device):
    detection = torchvision.models.detection
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 8
    model = detection.FasterRCNN(
        backbone,
        num_classes=3,
        min_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1.0),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_detections_per_img=5,
    ).eval()
    image = torch.rand(3, 48, 64)
    expected = model([image])
    actual = model.to(default_device)([image.to(default_device)])
    assert len(expected[0]["boxes"]) == 5
    assert_close(to_cpu(actual), expected, atol=1e-3, rtol=1e-4)
    assert count("fallbacks") == {}


@torch.no_grad()
def test_detr(default_device):
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    layers = {"encoder_layers": 1, "decoder_layers": 1, "num_queries": 5, "d_model": 32}
    model = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, **layers)).eval()
    pixels = torch.rand(2, 3, 32, 48)
    expected = model(pixels)
    actual = copy.deepcopy(model).to(default_device)(pixels.to(default_device))
    for name in "logits", "pred_boxes":
        assert_close(actual[name].cpu(), expected[name])
    assert count("fallbacks") == {}
